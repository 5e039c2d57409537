"""Everything that defines an optimizer, as one immutable value."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from functional_optim.base.types import Hyperparameter, Pattern, PyTree
from functional_optim.engine.groups import Member
from functional_optim.engine.options import ByValue, Options, evaluate
from functional_optim.engine.schedule import Scheduler
from functional_optim.engine.storage import Storage
from functional_optim.gradients.slices import CheckedStacked


class _Array:
    """Marks the place of an array that `Config.split` took out."""


@dataclasses.dataclass(frozen=True, eq=False)
class Config(ByValue):
    """An optimizer's checked arguments. `members` has one entry for each group, and last one for the rest."""

    members: tuple[Member, ...]
    scheduler: Scheduler | None = None
    max_grad_norm: Hyperparameter | None = None
    skip_nonfinite: bool = False
    fused: bool | None = None
    master_weights: bool | Literal["compact"] = False
    moment_dtype: np.dtype | None = None
    set_to_none: bool = True
    frozen: Pattern | None = None
    stacked: CheckedStacked = ()
    hold_schedule_on_skip: bool = False
    axis_name: tuple[str, ...] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the later fields."""
        vars(self).update(vars(Config(state["members"])) | state)

    def storage_of(self, member: Member) -> Storage:
        """How a group's slots are stored."""
        return Storage(self.moment_dtype, self.master_weights)._replace(**member.storage)

    def unscheduled(self, count: jax.Array) -> list[Options]:
        """Each member's options at `count`, before the scheduler acts."""
        evaluated: dict[int, Any] = {}  # by the value's id, since groups often share a schedule
        groups: list[Options] = []
        for member in self.members:
            for name, value in member.options.items():
                if id(value) not in evaluated:
                    evaluated[id(value)] = evaluate(name, value, count, stacked=bool(self.stacked))
            groups.append({name: evaluated[id(value)] for name, value in member.options.items()})
        return groups

    def options_at(
        self, indices: Sequence[int], count: jax.Array, scheduler_state: PyTree
    ) -> dict[int, Options]:
        """The options that the members at `indices` use for the step that follows `count` others."""
        return self.scheduled(self.unscheduled(count), indices, count, scheduler_state)

    def scheduled(
        self, groups: Sequence[Options], indices: Sequence[int], count: jax.Array, scheduler_state: PyTree
    ) -> dict[int, Options]:
        """`options_at`, for a caller that has `unscheduled(count)` at hand."""
        if self.scheduler is None:
            return {index: groups[index] for index in indices}
        indices = sorted(set(indices))
        overrides = self.scheduler.overrides(groups, indices, count, scheduler_state)
        return {index: {**groups[index], **new} for index, new in zip(indices, overrides, strict=True)}

    def split(self) -> tuple[list[jax.Array], "Config"]:
        """Takes out the hyperparameters that are arrays, which `jit` can then treat as arguments."""
        arrays: list[jax.Array] = []

        def take(value: object) -> object:
            if not isinstance(value, jax.Array):
                return value
            arrays.append(value)
            return _Array

        return arrays, self._map(take)

    def join(self, arrays: Sequence[jax.Array]) -> "Config":
        """Undoes `split`."""
        if not arrays:
            return self
        supply = iter(arrays)
        return self._map(lambda value: next(supply) if value is _Array else value)

    def _map(self, function: Callable[[object], object]) -> "Config":
        options, max_grad_norm = jax.tree.map(
            function, ([m.options for m in self.members], self.max_grad_norm)
        )
        members = (dataclasses.replace(m, options=new) for m, new in zip(self.members, options, strict=True))
        scheduler = None if self.scheduler is None else self.scheduler.map_arguments(function)
        return dataclasses.replace(
            self, members=tuple(members), scheduler=scheduler, max_grad_norm=max_grad_norm
        )
