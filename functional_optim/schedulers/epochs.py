"""Advancing a scheduler once per epoch."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from functional_optim.engine.options import Domain, Options
from functional_optim.engine.step import saturating_add
from functional_optim.schedulers.arguments import optional, steps
from functional_optim.schedulers.curve import Curve, Values, select
from functional_optim.schedulers.plateau import ReduceLROnPlateau


def part(name: str, value: Any) -> Curve:
    """The domain of a scheduler inside another."""
    if isinstance(value, ReduceLROnPlateau):
        raise ValueError(
            f"{name} is a ReduceLROnPlateau, which advances only with its metric; expected it on its own. "
            "For a warm-up before it, make the optimizer's lr a function of the count."
        )
    if not isinstance(value, Curve):
        raise TypeError(f"{name} is {value!r}; expected one of fo.schedulers.")
    if isinstance(value, PerEpoch) and value.steps_per_epoch is None:
        raise ValueError(f"{name} is a PerEpoch with no steps_per_epoch; expected that only outermost.")
    return value


@dataclasses.dataclass(frozen=True, eq=False)
class PerEpoch(Curve):
    """Advances `scheduler` once per epoch rather than with every step.

    Args:
        scheduler: Any scheduler but `ReduceLROnPlateau`. Its lengths and milestones now count epochs.
        steps_per_epoch: The steps in an epoch. If this is left out, an epoch ends with each call of
            `state = opt.step_scheduler(state)`, and `state.scheduler["epoch"]` counts them.

    Examples:
        >>> from functional_optim.schedulers import PerEpoch, StepLR
        >>> every_thirty_epochs = PerEpoch(StepLR(step_size=30), steps_per_epoch=391)
    """

    scheduler: Curve
    steps_per_epoch: int | None = None

    domains: ClassVar[Mapping[str, Domain]] = {"scheduler": part, "steps_per_epoch": optional(steps(1))}

    # The engine's calls go to the wrapped scheduler, with the epoch in place of the count.

    def _epoch(self, count: jax.Array, state: Any) -> jax.Array:
        if self.steps_per_epoch is not None:
            return count // self.steps_per_epoch
        if "epoch" not in state:
            self.check_state(state, {"epoch": ()})
        return state["epoch"]

    def _on_clock(self, method: Any, groups: Sequence[Options], count: jax.Array, state: Any) -> Any:
        epoch = self._epoch(count, state)
        inner = method(groups, epoch, _inner(state))
        return {**inner, "epoch": epoch} if self.steps_per_epoch is None else inner

    def check(self, groups: Sequence[Options]) -> None:
        self.scheduler.check(groups)

    def overrides(
        self, groups: Sequence[Options], indices: Sequence[int], count: jax.Array, state: Any
    ) -> list[Options]:
        return self.scheduler.overrides(groups, indices, self._epoch(count, state), _inner(state))

    def advance(self, groups: Sequence[Options], count: jax.Array, state: Any) -> Any:
        return self._on_clock(self.scheduler.advance, groups, count, state)

    def step(self, groups: Sequence[Options], count: jax.Array, state: Any, metric: Any) -> Any:
        if self.steps_per_epoch is not None:
            return super().step(groups, count, state, metric)
        if metric is not None:
            raise TypeError("step_scheduler got a metric; only ReduceLROnPlateau takes one.")
        return self.advance(
            groups, count, {**state, "epoch": saturating_add(self._epoch(count, state), True)}
        )

    def extend(self, groups: Sequence[Options], count: jax.Array, state: Any) -> Any:
        state = {"epoch": jnp.zeros((), jnp.int32), **state}
        return self._on_clock(self.scheduler.extend, groups, count, state)

    # As a part of another scheduler, this is a curve whose value changes once in `steps_per_epoch` indices.

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        """The last step of the scheduler's `last_epoch`."""
        return (self.scheduler.last_epoch + 1) * (self.steps_per_epoch or 1) - 1

    @property
    def closed(self) -> bool:
        return self.scheduler.closed

    @property
    def separable(self) -> bool:
        return self.scheduler.separable

    @property
    def scales(self) -> bool:
        return self.scheduler.scales

    def check_covers(self, index: int) -> None:
        self.scheduler.check_covers(index)

    def bind(self, index: int, notes: dict[str, Any]) -> Self:
        return self.evolve(scheduler=self.scheduler.bind(index, notes), base=notes["initial_lr"])

    def multiplier(self, epoch: Any) -> Any:
        return self.scheduler.multiplier(epoch // self.steps_per_epoch)

    def at(self, epoch: Any) -> Values:
        return self.scheduler.at(epoch // self.steps_per_epoch)

    def follow(self, values: Values, epoch: Any) -> Values:
        moved = self.scheduler.follow(values, epoch // self.steps_per_epoch)
        return select(epoch % self.steps_per_epoch == 0, moved, values)

    def begin(self, values: Values) -> Values:
        return self.scheduler.begin(values)

    def construct(self, values: Values) -> Values:
        return self.scheduler.construct(values)

    def restart(self, values: Values) -> Values:
        return self.scheduler.restart(values)

    def ahead(self) -> Self:
        return self.evolve(scheduler=self.scheduler.ahead())


def _inner(state: Any) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name != "epoch"}
