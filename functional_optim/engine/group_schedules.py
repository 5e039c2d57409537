"""Several schedulers in one optimizer, each with its own groups."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from functional_optim.base.types import PyTree
from functional_optim.engine.options import Options
from functional_optim.engine.schedule import Scheduled, Scheduler


class Share(NamedTuple):
    """One scheduler with the indices of its groups. `prefix` starts the keys of its state."""

    scheduler: Scheduler
    members: list[int]
    prefix: str

    def groups_in(self, groups: Sequence[Options]) -> list[Options]:
        """Its own among all groups."""
        return [groups[index] for index in self.members]

    def state_in(self, state: PyTree) -> PyTree:
        """Its own part of the whole state, under the keys that it knows."""
        unprefixed = {}
        for key, value in state.items():
            start, colon, name = key.rpartition(":")
            if start + colon == self.prefix:
                unprefixed[name] = value
        return unprefixed

    def prefixed(self, unprefixed: PyTree) -> PyTree:
        """Undoes `state_in`."""
        return {self.prefix + name: value for name, value in unprefixed.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class GroupSchedulers(Scheduler):
    """Shows each scheduler its own groups, as if they were a whole optimizer.

    Attributes:
        schedulers: The schedulers. The groups of one that is `None` keep their options.
        owners: For each group, and last for the remaining leaves, an index into `schedulers`.
    """

    schedulers: tuple[Scheduler | None, ...]
    owners: tuple[int, ...]

    def share(self, part: int) -> Share | None:
        """The scheduler at `part`, unless there is none or it has no group."""
        scheduler = self.schedulers[part]
        members = [index for index, owner in enumerate(self.owners) if owner == part]
        if scheduler is None or not members:
            return None
        # Adding a group changes neither prefix, so `extend` finds each scheduler's state where it was.
        return Share(scheduler, members, "" if part == self.owners[-1] else f"group{members[0]}:")

    def _shares(self) -> Iterator[Share]:
        return filter(None, map(self.share, range(len(self.schedulers))))

    def _new_state(self, of_share: Callable[[Share], PyTree]) -> PyTree:
        state: dict[str, PyTree] = {}
        for share in self._shares():
            state |= share.prefixed(of_share(share))
        return state

    @property
    def is_stepped_by_hand(self) -> bool:
        return any(share.scheduler.is_stepped_by_hand for share in self._shares())

    @property
    def takes_metric(self) -> bool:
        return any(share.scheduler.takes_metric for share in self._shares())

    def part_of(self, index: int) -> int:
        return self.owners[index]

    def check(self, groups: Sequence[Options]) -> None:
        for share in self._shares():
            share.scheduler.check(share.groups_in(groups))

    def init(self, groups: Sequence[Options]) -> PyTree:
        return self._new_state(lambda share: share.scheduler.init(share.groups_in(groups)))

    def act_on(
        self, targets: Sequence[Scheduled], groups: Sequence[Options], count: jax.Array, state: PyTree
    ) -> list[Options]:
        overrides: list[Options] = [{} for _ in targets]
        parts = [self.owners[np.min(target.which)] for target in targets]
        for part in sorted(set(parts)):
            if (share := self.share(part)) is None:
                continue
            places = [place for place, owner in enumerate(parts) if owner == part]
            renumbered = []
            for place in places:
                which = np.searchsorted(share.members, targets[place].which)
                renumbered.append(Scheduled(which if which.ndim else int(which), targets[place].options))
            results = share.scheduler.act_on(
                renumbered, share.groups_in(groups), count, share.state_in(state)
            )
            for place, result in zip(places, results, strict=True):
                overrides[place] = result
        return overrides

    def advance(self, groups: Sequence[Options], count: jax.Array, state: PyTree) -> PyTree:
        return self._new_state(
            lambda share: share.scheduler.advance(share.groups_in(groups), count, share.state_in(state))
        )

    def step(
        self, groups: Sequence[Options], count: jax.Array, state: PyTree, metric: jax.typing.ArrayLike | None
    ) -> PyTree:
        if not self.is_stepped_by_hand:
            return super().step(groups, count, state, metric)
        if metric is not None and not self.takes_metric:
            raise TypeError("step_scheduler got a metric; only ReduceLROnPlateau takes one.")

        def stepped(share: Share) -> PyTree:
            scheduler, its_state = share.scheduler, share.state_in(state)
            if not scheduler.is_stepped_by_hand:
                return its_state
            return scheduler.step(
                share.groups_in(groups), count, its_state, metric if scheduler.takes_metric else None
            )

        return self._new_state(stepped)

    def extend(self, groups: Sequence[Options], count: jax.Array, state: PyTree) -> PyTree:
        prefixes = {share.prefix for share in self._shares()}
        for key in state:
            start, colon, _ = key.rpartition(":")
            if colon and start + colon not in prefixes:
                raise ValueError(
                    f"state.scheduler holds {key!r}, and that group has no scheduler of its own now; "
                    "expected such groups to keep their places. Rename or delete those entries first."
                )
        return self._new_state(
            lambda share: share.scheduler.extend(share.groups_in(groups), count, share.state_in(state))
        )
