"""When Lightning steps a scheduler. It saves neither `interval` nor `frequency`, but it counts the steps."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from functional_optim.engine.options import one_of
from functional_optim.engine.schedule import Scheduler
from functional_optim.interop.formats.declared_loop import DeclaredLoop
from functional_optim.interop.formats.lightning_counters import Count, Counters, Progress
from functional_optim.interop.formats.lightning_epochs import Plan, agreed
from functional_optim.interop.refusals import Ignore, check_ignored
from functional_optim.interop.schedules.strided import OnTimetable
from functional_optim.interop.schedules.timetable import Timetable
from functional_optim.schedulers import PerEpoch
from functional_optim.schedulers.arguments import optional, steps

# With any of these, the caller describes Lightning's loop, and the timing is worked out from that.
LOOP_ARGUMENTS = ("scheduler_frequency", "accumulate_grad_batches", "batches_per_epoch")
_ADVICE = (
    "Say when it is stepped: scheduler_frequency= with the frequency from configure_optimizers, "
    'steps_per_epoch= for steps that are evenly spaced, or interval="epoch" to call opt.step_scheduler '
    "yourself."
)


class Timing(NamedTuple):
    """The arguments of these names for `from_torch`."""

    interval: Literal["step", "epoch"] | Timetable | None = None
    steps_per_epoch: int | None = None


def describes_loop(arguments: Mapping[str, Any]) -> bool:
    """Whether the caller has given any of `LOOP_ARGUMENTS`."""
    return any(arguments.get(name) is not None for name in LOOP_ARGUMENTS)


def timing_of(position: int, counters: Counters, arguments: Mapping[str, Any]) -> Timing:
    """The one timing that brings a scheduler to `position`, and to the counters of Lightning's loop."""
    progress = counters.progress
    stepped = f"The scheduler has been stepped {position} times in {progress.steps.total} steps"
    if position and position == progress.steps.total and not describes_loop(arguments):
        return Timing("step")
    if counters.is_manual or position != counters.scheduler_steps.total:
        raise ValueError(
            f"{stepped}, but Lightning's loops count {counters.scheduler_steps.total} of its last_epoch, so "
            'the module steps it. Say when: steps_per_epoch=, interval="step" or interval="epoch".'
        )
    frequency = optional(steps(1))("scheduler_frequency", arguments.get("scheduler_frequency")) or 1
    interval: Any = arguments.get("interval") if describes_loop(arguments) else "epoch"
    one_of(None, "step", "epoch")("interval", interval)
    intervals: list[Literal["step", "epoch"]] = ["epoch", "step"] if interval is None else [interval]

    def fitting(plan: Plan) -> set[Timetable]:
        timetables = {plan.timetable(interval, frequency) for interval in intervals}
        return {timetable for timetable in timetables if _fits(timetable, counters)}

    try:
        timetables = agreed(counters, DeclaredLoop.among(arguments), fitting)
    except ValueError as error:
        by_hand = 'Or pass only interval="epoch", and call opt.step_scheduler yourself.'
        raise ValueError(f"{stepped}, so its timing depends on the epochs. {error} {by_hand}") from None
    if not timetables:
        raise ValueError(
            f"{stepped}, and the file's loops count {counters.scheduler_steps.current} of them in the last "
            f"epoch; expected a last_epoch that follows from a frequency of {frequency}. {_ADVICE}"
        )
    if len(timetables) > 1:
        raise ValueError(
            f'{stepped}, which fits both of Lightning\'s intervals. Pass interval="step" or interval="epoch".'
        )
    (timetable,) = timetables
    if describes_loop(arguments):
        return Timing(timetable)
    return Timing("epoch", timetable.seasons[0].steps_per_epoch)


def timing_of_swa(counters: Counters, arguments: Mapping[str, Any]) -> Timing:
    """`StochasticWeightAveraging` steps its scheduler with each epoch, from the one in which it began."""

    timetable = agreed(counters, DeclaredLoop.among(arguments), lambda plan: plan.timetable("epoch", 1))
    season, *later_seasons = timetable.seasons
    if season.first_step or later_seasons or arguments.get("scheduler_frequency") not in (None, 1):
        raise ValueError(
            "The scheduler is that of StochasticWeightAveraging; expected epochs of one length, and no "
            'scheduler_frequency. Pass only interval="epoch", and end each epoch with opt.step_scheduler.'
        )
    return Timing("epoch", season.steps_per_epoch)


def _fits(timetable: Timetable, counters: Counters) -> bool:
    steps, counted = counters.progress.steps, counters.scheduler_steps
    if timetable.position(steps.total) != counted.total:
        return False
    # A timetable for epochs that have changed may begin only after the one that has just ended.
    return counters.progress.is_end or bool(timetable.position(steps.earlier) == counted.earlier)


def check_same_epochs(
    ours: Scheduler | None, gained: int, counters: Counters, plan: Plan, count: int
) -> None:
    """Raises if the run's scheduler, after `gained` steps, has gone by other epochs than `plan`."""
    old, new = counters.progress, plan.progress_at(count)
    if isinstance(ours, OnTimetable):
        first = max(old.steps.total, ours.timetable.seasons[0].first_step)
        by_scheduler = ours.timetable.epochs_between(first, count)
        by_plan = plan.timetable("epoch", 1).epochs_between(first, count)
    elif isinstance(ours, PerEpoch) and 0 < old.finished_epochs == counters.scheduler_steps.total:
        by_scheduler, by_plan = Fraction(gained), Fraction(new.finished_epochs - old.finished_epochs)
    else:
        return
    if by_scheduler != by_plan:
        raise ValueError(
            f"The scheduler has gone through {by_scheduler} epoch(s) since like; expected the {by_plan} that "
            f"Lightning counts up to step {count}. Say what the epochs have been, with steps_per_epoch=, "
            "batches_per_epoch= or accumulate_grad_batches=. If you call opt.step_scheduler, call it before "
            "you save at an epoch's end."
        )


def check_got_metric(ours: Scheduler | None, gained: int, epochs: int, ignore: Ignore) -> None:
    """Raises for a `ReduceLROnPlateau` that has stood still, while `epochs` have been left behind in JAX."""
    if ours is not None and ours.takes_metric and epochs > 0 and not gained:
        problem = (
            f"The ReduceLROnPlateau in {{}} has got no metric since like, though {epochs} epoch(s) have "
            "ended. Lightning steps it by itself; in JAX, call opt.step_scheduler(state, metric)."
        )
        check_ignored(["lr_schedulers"], ignore, problem)


def scheduler_steps_at(ours: Scheduler | None, gained: int, counters: Counters, new: Progress) -> Count:
    """Lightning's count of the scheduler's steps at `new`, after it has `gained` some in JAX."""
    old, counted = counters.progress, counters.scheduler_steps
    total = counted.total + gained
    if isinstance(ours, OnTimetable):
        current = int(ours.position(new.steps.total) - ours.position(new.steps.earlier))
    elif isinstance(ours, PerEpoch) and ours.steps_per_epoch:
        current = new.steps.total // ours.steps_per_epoch - new.steps.earlier // ours.steps_per_epoch
    elif gained == new.steps.total - old.steps.total:  # with each step
        current = counted.current + new.steps.current - old.steps.current
    else:  # with each epoch. Lightning may save before it steps a ReduceLROnPlateau
        current = total - counted.earlier - (new.epochs - old.epochs)
    current = min(max(current, 0), total)
    return Count(total - current, current)
