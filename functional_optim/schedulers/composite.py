"""Schedulers made of others: one after another, or all at once."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self, cast

import jax.numpy as jnp

from functional_optim.base.types import Scalar
from functional_optim.engine.options import Domain, Options
from functional_optim.engine.schedule import Scheduler, Which
from functional_optim.schedulers.arguments import LONGEST, several, steps
from functional_optim.schedulers.arithmetic import Index
from functional_optim.schedulers.curve import Curve, Values, select
from functional_optim.schedulers.epochs import part


class _Composite(Curve):
    schedulers: Sequence[Scheduler]

    @property
    def parts(self) -> Sequence[Curve]:
        """`schedulers`, each of which has been checked to be a `Curve`."""
        return cast(Sequence[Curve], self.schedulers)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.parts:
            raise ValueError(f"{type(self).__name__}'s schedulers is empty; expected at least one.")

    @property
    def separable(self) -> bool:
        return False

    def check(self, groups: Sequence[Options]) -> None:
        for scheduler in self.parts:
            scheduler.check(groups)

    def check_covers(self, index: int) -> None:
        for scheduler in self.parts:
            scheduler.check_covers(index)

    def bind(self, which: Which, notes: Values) -> Self:
        parts = tuple(scheduler.bind(which, notes) for scheduler in self.parts)
        return self.evolve(schedulers=parts, base=notes["initial_lr"])

    def construct(self, values: Values) -> Values:
        return functools.reduce(lambda values, each: each.construct(values), self.parts, values)

    def restart(self, values: Values) -> Values:
        return self.construct({**values, "lr": self.base})


@dataclasses.dataclass(frozen=True, eq=False)
class ChainedScheduler(_Composite):
    """Steps all of `schedulers` at every step, each on the rate that the one before it left.

    Args:
        schedulers: The schedulers, in the order in which they act.

    Examples:
        >>> warm_up = fo.schedulers.LinearLR(start_factor=0.1, total_iters=10)
        >>> decay = fo.schedulers.ExponentialLR(gamma=0.99)
        >>> scheduler = fo.schedulers.ChainedScheduler([warm_up, decay])
        >>> opt = fo.sgd(lr=0.1, scheduler=scheduler)
    """

    schedulers: Sequence[Scheduler]

    domains: ClassVar[Mapping[str, Domain]] = {"schedulers": several(part)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(found := [each.last_epoch for each in self.parts])) > 1:
            raise ValueError(
                f"The chained schedulers have the last_epoch {found}; expected the same for all."
            )

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        """The `last_epoch` that all the parts have."""
        return self.parts[0].last_epoch

    @property
    def scales(self) -> bool:
        return all(each.scales for each in self.parts)

    @property
    def closed(self) -> bool:
        return self.scales

    def multiplier(self, epoch: Index) -> Scalar:
        return math.prod(each.multiplier(epoch) for each in self.parts)

    def follow(self, values: Values, epoch: Index) -> Values:
        return functools.reduce(lambda values, each: each.follow(values, epoch), self.parts, values)

    def ahead(self) -> Self:
        return self.evolve(schedulers=tuple(each.ahead() for each in self.parts))


@dataclasses.dataclass(frozen=True, eq=False)
class SequentialLR(_Composite):
    """Runs `schedulers` one after another. At each of `milestones`, the next one starts from its index 0.

    Args:
        schedulers: The schedulers, in the order in which they run.
        milestones: The step at which each scheduler but the first takes over.
        last_epoch: The index before the first step.

    Examples:
        >>> warm_up = fo.schedulers.LinearLR(start_factor=0.1, total_iters=10)
        >>> decay = fo.schedulers.ExponentialLR(gamma=0.99)
        >>> scheduler = fo.schedulers.SequentialLR([warm_up, decay], milestones=[10])
        >>> opt = fo.sgd(lr=0.1, scheduler=scheduler)
    """

    schedulers: Sequence[Scheduler]
    milestones: Sequence[int]
    last_epoch: int = -1

    domains: ClassVar[Mapping[str, Domain]] = {"schedulers": several(part), "milestones": several(steps(0))}
    lead: ClassVar[int] = 0  # see `ahead`

    def __post_init__(self) -> None:
        super().__post_init__()
        milestones = list(self.milestones)
        if len(milestones) != len(self.parts) - 1 or milestones != sorted(milestones):
            raise ValueError(
                f"SequentialLR's milestones is {milestones}; expected {len(self.parts) - 1} in rising "
                f"order, for its {len(self.parts)} schedulers."
            )
        if self.last_epoch == -1 and (found := self.parts[self._first].last_epoch) != -1:
            raise ValueError(
                f"SequentialLR's first scheduler has last_epoch {found}; expected it on the SequentialLR."
            )

    @property
    def closed(self) -> bool:
        return all(each.separable for each in self.parts)

    @property
    def _first(self) -> int:
        return bisect.bisect_right(self.milestones, self.lead)

    def _turns(self) -> list[tuple[Curve, int, int, bool]]:
        """The parts that run for at least one step.

        Each comes with its first index, its length, and whether it starts at a milestone, where it takes over
        from the part before it.
        """
        bounds = [0, *(max(milestone - self.lead, 0) for milestone in self.milestones), LONGEST]
        return [
            (
                each,
                bounds[i],
                bounds[i + 1] - bounds[i],
                i > 0 and self.milestones[i - 1] >= max(self.lead, 1),
            )
            for i, each in enumerate(self.parts)
            if bounds[i + 1] > bounds[i]
        ]

    def _with_first_ahead(self) -> Self:
        if self._turns()[0][3]:
            return self
        parts = (each.ahead() if i == self._first else each for i, each in enumerate(self.parts))
        return self.evolve(schedulers=tuple(parts))

    def bind(self, which: Which, notes: Values) -> Self:
        return super().bind(which, notes)._with_first_ahead()

    def ahead(self) -> Self:
        # When this is the first part of another `SequentialLR`, torch resets the indices of our parts, but
        # not our own. So our milestones come one step early.
        return self.evolve(lead=self.lead + 1)._with_first_ahead()

    def at(self, epoch: Index) -> Values:
        values: Values = {}
        for each, first, length, _ in self._turns():
            own = each.at(jnp.clip(epoch - first, 0, length - 1))
            values = select(epoch >= first, own, values) if values else own
        return values

    def construct(self, values: Values) -> Values:
        return self.parts[self._first].begin({**super().construct(values), "lr": self.base})

    def follow(self, values: Values, epoch: Index) -> Values:
        result = values
        for each, first, length, handed_over in self._turns():
            own = each.follow(values, jnp.clip(epoch - first, min(int(handed_over), length - 1), length - 1))
            if handed_over:
                own = select(epoch == first, each.restart(values), own)
            result = select(epoch >= first, own, result)
        return result
