"""Taking over a torch run's schedules: which they are, what advances them, and how far they have come."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from functional_optim.base.messages import listing
from functional_optim.engine.group_schedules import GroupSchedulers
from functional_optim.engine.options import Options
from functional_optim.engine.schedule import Scheduler
from functional_optim.interop.refusals import Ignore, check_ignored
from functional_optim.interop.schedules import torch_schedulers, translation
from functional_optim.interop.schedules.consistency import check_agreement, check_is_consistent
from functional_optim.interop.schedules.pairing import has_other_scheduler, have_had_one
from functional_optim.interop.schedules.strided import OnTimetable, Strided
from functional_optim.interop.schedules.timetable import Timetable
from functional_optim.interop.schedules.torch_schedulers import (
    PLATEAU_FIELDS,
    AnyScheduler,
    Resumed,
    is_plateau,
    position,
)
from functional_optim.interop.schedules.transformers_functions import is_of_transformers
from functional_optim.interop.state.optimizer_options import plain
from functional_optim.interop.state.optimizer_state import steps_of
from functional_optim.interop.state.param_groups import TorchGroup
from functional_optim.interop.tensors import in_place_of
from functional_optim.interop.torch_types import SchedulerSource
from functional_optim.schedulers import CyclicLR, OneCycleLR, PerEpoch, ReduceLROnPlateau
from functional_optim.schedulers.curve import Curve


class Request(NamedTuple):
    """The arguments of `from_torch` that concern one torch optimizer's schedule."""

    scheduler: AnyScheduler | None
    interval: Literal["step", "epoch"] | Timetable | None
    steps_per_epoch: int | None
    stride: int | None


class _Steps(NamedTuple):
    """The largest step count in a run, and whether any of its optimizers counts steps at all."""

    largest: int
    are_counted: bool


def first_rate(request: Request, group: TorchGroup, current: float) -> float:
    """The `lr` to build a group with: the one that its scheduler started from."""
    if request.scheduler is None or is_plateau(request.scheduler):
        return current
    return translation.first_rate(request.scheduler, group.options, current)


def check_needs_no_scheduler(groups: Sequence[TorchGroup], options: Options) -> None:
    """Raises if a scheduler has moved an option of the groups, and `options` do not replace it."""
    scheduled = have_had_one(groups)
    for index, group in enumerate(groups):
        moved = ["lr"] if scheduled[index] else []
        if "max_momentum" in group.options:
            moved.append("betas" if "betas" in group.options else "momentum")
        unscheduled = [name for name in moved if name not in options]
        if unscheduled:
            name = unscheduled[0]
            raise ValueError(
                f"The torch optimizer has had a scheduler, and none was passed or found, so the {name} of "
                f"group {index} would stay at {plain(group.options.get(name))}. Pass it as scheduler=, or a "
                f"schedule as {name}=, or scheduler=None to keep the current value."
            )


def check_schedulers_act_alone(
    requests: Sequence[Request], groups: Sequence[TorchGroup], ignore: Ignore
) -> None:
    """Raises for a second scheduler: a live one, or the mark of one on a group of `ReduceLROnPlateau`."""
    for group in groups:
        scheduler = requests[group.place].scheduler
        if not isinstance(scheduler, Scheduler | None) and is_plateau(scheduler):
            problem = (
                "A group has {}, so another scheduler than ReduceLROnPlateau has acted on it, and may again."
            )
            check_ignored(group.options.keys() & {"initial_lr"}, ignore, problem)
    theirs = {
        place: request.scheduler
        for place, request in enumerate(requests)
        if not isinstance(request.scheduler, Scheduler | Resumed | None)
    }
    if has_other_scheduler(theirs, groups):
        problem = (
            "The optimizer has {} than the one that was passed, which may act on it later. If your loop "
            "steps them all, pass their joint schedule from fo.schedulers."
        )
        check_ignored(["other schedulers"], ignore, problem)


class ReadSchedules:
    """Our one scheduler for those of a torch run, and the run's position.

    Args:
        requests: What the user passed for each torch optimizer.
        groups: The groups of all of them.
        origins: For each member of our optimizer, the indices of the torch groups that it comes from.
        count: The user's `count=`.
        options: The user's arguments for the constructor.

    Attributes:
        scheduler: The scheduler to give our optimizer.
        count: The steps so far.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        groups: Sequence[TorchGroup],
        origins: Sequence[Sequence[int]],
        count: int | None,
        options: Options,
    ) -> None:
        self._groups, self._options = groups, options
        largest = max(step for group in groups for step in steps_of(group))
        steps = _Steps(largest, any(group.record.keeps_steps for group in groups))
        self._parts = _part_of_each_group(requests, groups)

        def owner_of(origin: Sequence[int]) -> int:
            return _one_part({self._parts[index] for index in origin})

        owners = tuple(map(owner_of, origins))
        self._schedules: dict[int, _Schedule] = {}
        for part in sorted(set(owners)):
            indices = [index for index, group_part in enumerate(self._parts) if group_part == part]
            renumbered = {index: place for place, index in enumerate(indices)}
            members = []
            for origin, owner in zip(origins, owners, strict=True):
                if owner == part:
                    members.append([renumbered[index] for index in origin])
            self._schedules[part] = _Schedule(
                requests[part],
                [groups[index] for index in indices],
                members,
                steps if count is None else _Steps(count, True),
                count is not None,
            )
        self.count = self._inferred_count(steps) if count is None else count
        for schedule in self._schedules.values():
            schedule.check_epoch(self.count)
        each = {part: schedule.scheduler for part, schedule in self._schedules.items()}
        self._shares = GroupSchedulers(tuple(each.get(part) for part in range(len(requests))), owners)
        self.scheduler = self._shares if len(each) > 1 and any(each.values()) else each[owners[0]]

    def _inferred_count(self, steps: _Steps) -> int:
        counts = sorted(
            {schedule.count for schedule in self._schedules.values() if schedule.count is not None}
        )
        if len(counts) > 1:
            raise ValueError(
                f"The schedulers' last_epoch stands for the steps {counts}; expected one position, since "
                'they all follow state.count. Give interval= a list with "epoch" for each that is stepped '
                "at other times, or read the optimizers one by one."
            )
        if counts:
            return counts[0]
        follows_count = any(schedule.follows_count for schedule in self._schedules.values())
        has_function = any(map(callable, jax.tree.leaves(dict(self._options))))
        if (follows_count or has_function) and steps.largest and not steps.are_counted:
            raise ValueError(
                "This optimizer does not count its steps, and the schedule needs them. Pass count=."
            )
        return steps.largest

    def state(
        self, fresh: Mapping[str, jax.Array], options: Sequence[Options], count: jax.Array
    ) -> dict[str, jax.Array]:
        """The scheduler's state at torch's position, given its first state and each member's own options."""
        if self.scheduler is None:
            return dict(fresh)
        entries: dict[str, Any] = dict(fresh)
        for part, schedule in self._schedules.items():
            if share := self._shares.share(part):
                entries |= share.prefixed(schedule.saved_state())
        # A recursive scheduler catches up with the count.
        entries = self.scheduler.advance(options, count, entries)
        return {name: in_place_of(old, np.array(entries[name])) for name, old in fresh.items()}

    @property
    def is_comparable(self) -> bool:
        """Whether there is a schedule, and the user has replaced none of the options that it moves."""
        return self.scheduler is not None and not self._options.keys() & {"lr", "momentum", "betas"}

    def check_rate(self, ours: Options, index: int) -> None:
        """Raises unless our current options are those of torch's group at `index`."""
        theirs, scheduler = self._groups[index].options, self._schedules[self._parts[index]].scheduler
        if "initial_lr" not in theirs:
            return
        advice = (
            "Either the schedule or its position differs, or something else has changed the rate. Pass "
            "scheduler= and count= the schedule and the position that give it, or scheduler=None to keep it."
        )
        if isinstance(scheduler, Curve) and scheduler.scales and len(self._groups) == 1 and plain(ours["lr"]):
            base = plain(theirs["initial_lr"]) * plain(theirs["lr"]) / plain(ours["lr"])
            advice += f" This schedule passes through torch's rate with lr={base:.12g}."
        check_agreement(ours, theirs, f"In group {index} at count {self.count}", advice)


def _part_of_each_group(requests: Sequence[Request], groups: Sequence[TorchGroup]) -> list[int]:
    """The request that governs each group. One of our schedulers, or none, may serve all the optimizers."""
    first = requests[0]
    is_shared = isinstance(first.scheduler, Scheduler | None) and all(
        request.scheduler is first.scheduler and request[1:] == first[1:] for request in requests
    )
    if not is_shared:
        return [group.place for group in groups]
    if first.scheduler is not None and len(requests) > 1 and len(set(have_had_one(groups))) > 1:
        raise ValueError(
            "Only some of the torch optimizers have had a scheduler, and this one would act on them all. "
            "Pass scheduler= a list, with a scheduler or None for each optimizer."
        )
    return [0] * len(groups)


def _one_part(parts: set[int]) -> int:
    if len(parts) > 1:
        raise ValueError(
            f"A leaf holds tensors of the optimizers {sorted(parts)}, which have schedulers of their own; "
            "expected one. Give them separate leaves."
        )
    return parts.pop()


class _Schedule:
    """Our scheduler for one of torch's, with the arguments of `ReadSchedules` for its groups alone.

    Attributes:
        scheduler: Our scheduler.
        follows_count: Whether `state.count` advances it.
        count: The count that torch's position stands for, if the scheduler is stepped with each step.
    """

    def __init__(
        self,
        request: Request,
        groups: Sequence[TorchGroup],
        origins: Sequence[Sequence[int]],
        steps: _Steps,
        has_count: bool,
    ) -> None:
        given: Any = request.scheduler
        saved = None
        if isinstance(given, Resumed):
            given, saved = given.scheduler, given.saved
        elif not isinstance(given, Scheduler):
            saved = given
        self._saved: SchedulerSource | None = saved  # what holds the position in torch
        self._is_torchs = not isinstance(given, Scheduler | None)
        stride = request.stride or torch_schedulers.declared_stride(given)
        interval = request.interval if request.steps_per_epoch is None else "epoch"

        ours: Any = given
        if not isinstance(given, Scheduler | None):
            assert saved is not None
            options = [group.options for group in groups]
            ours = translation.convert(given, options, origins)
            if isinstance(ours, Curve):
                check_is_consistent(saved, options)
                if interval is None:
                    _check_stepped_each_step(ours, position(saved), steps, stride)
        if interval == "epoch" and isinstance(ours, Curve) and not isinstance(ours, PerEpoch):
            ours = PerEpoch(ours, request.steps_per_epoch)
        if isinstance(interval, Timetable):
            ours = OnTimetable(ours, interval)
        ours = translation.with_swa_start(ours, saved, steps.largest)
        self.follows_count = isinstance(ours, Curve) and not ours.is_stepped_by_hand
        self.count: int | None = None
        if isinstance(ours, Curve) and not isinstance(ours, PerEpoch) and saved is not None and not has_count:
            self.count, odd = divmod(max(position(saved) - ours.start, 0), stride)
            if odd:
                raise ValueError(
                    f"The scheduler has been stepped {position(saved)} times; expected a multiple of "
                    f"scheduler_stride={stride}."
                )
        if stride > 1 and ours is not None:
            if not isinstance(ours, Curve) or isinstance(ours, PerEpoch):
                raise ValueError(
                    f"The scheduler takes {stride} steps at a time, which can be followed only with each of "
                    "the optimizer's steps. Pass scheduler_stride=1, with a schedule that is that much "
                    "shorter."
                )
            ours = Strided(ours, stride)
        self.scheduler: Scheduler | None = ours

    def check_epoch(self, count: int) -> None:
        """Raises if epochs of the given length would not have brought torch's scheduler to its position."""
        ours = self.scheduler
        if not (self._is_torchs and self._saved and isinstance(ours, PerEpoch) and ours.steps_per_epoch):
            return
        if count // ours.steps_per_epoch + ours.inner.start != position(self._saved):
            raise ValueError(
                f"The scheduler has been stepped {position(self._saved)} times, but {count} steps are "
                f"{count // ours.steps_per_epoch} epochs of steps_per_epoch={ours.steps_per_epoch}. Correct "
                'that or count=, or pass interval="epoch" and end each epoch with opt.step_scheduler.'
            )

    def saved_state(self) -> dict[str, Any]:
        """The entries of our scheduler's state that do not follow from the count."""
        if self._saved is None or self.scheduler is None or not self.scheduler.is_stepped_by_hand:
            return {}
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            return {"epoch": np.int32(position(self._saved))}
        theirs = torch_schedulers.fields(self._saved)
        if missing := [name for name in PLATEAU_FIELDS if name not in theirs]:
            raise ValueError(f"The saved scheduler lacks {listing(missing)}; expected a ReduceLROnPlateau.")
        return {name: plain(theirs[name]) for name in PLATEAU_FIELDS}


def _check_stepped_each_step(ours: Curve, index: int, steps: _Steps, stride: int) -> None:
    """Raises unless the run shows that its scheduler goes with the optimizer's steps."""
    counts_batches = isinstance(ours, CyclicLR | OneCycleLR) or is_of_transformers(ours)
    if index == steps.largest == 0 and counts_batches:
        return
    # One that is ahead may have counted steps that a scaler skipped, but also the batches of an accumulation.
    if steps.are_counted and index == steps.largest * stride > 0:
        return
    evidence = f"the optimizer {steps.largest} times"
    if not steps.are_counted:
        evidence = "this optimizer does not count its steps"
    raise ValueError(
        f"The scheduler has been stepped {index} times and {evidence}. Say when the scheduler is stepped: "
        'interval="step" or interval="epoch". If it takes several steps at a time, add scheduler_stride=. '
        'One that is only ahead, as after skipped steps or with last_epoch=, goes on with interval="step".'
    )
