"""What the caller says about the batches of a training loop, which no tool saves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from functional_optim.schedulers.arguments import optional, steps


class DeclaredLoop(NamedTuple):
    """The arguments of these names, or `None` for each that was not given."""

    steps_per_epoch: int | None
    batches_per_epoch: int | None
    accumulate_grad_batches: int | Mapping[int, int] | None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> DeclaredLoop:
        """Takes them from the keyword arguments of a call, and checks them."""

        def positive(name: str) -> int | None:
            return optional(steps(1))(name, arguments.get(name))

        lengths = positive("steps_per_epoch"), positive("batches_per_epoch")
        given = arguments.get("accumulate_grad_batches")
        if not isinstance(given, Mapping):
            return cls(*lengths, positive("accumulate_grad_batches"))
        by_epoch = {}
        for epoch, batches in given.items():
            first_epoch = steps(0)("An epoch in accumulate_grad_batches", epoch)
            by_epoch[first_epoch] = steps(1)(f"accumulate_grad_batches[{epoch}]", batches)
        return cls(*lengths, by_epoch)

    def arguments(self) -> str:
        """Those that were given, as they would be written in a call."""
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items() if value is not None)

    def constant_accumulation(self, tool: str) -> int | None:
        """`accumulate_grad_batches`, for a tool that has one number for the whole run."""
        if isinstance(self.accumulate_grad_batches, Mapping):
            raise TypeError(
                f"accumulate_grad_batches is {self.accumulate_grad_batches}; expected one number for {tool}."
            )
        return self.accumulate_grad_batches
