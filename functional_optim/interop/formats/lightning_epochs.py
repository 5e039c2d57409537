"""How a Lightning run's batches fall into steps and epochs, as far as its file and the caller tell.

Lightning saves its counters, but neither the length of its data nor its accumulation. So every plan that
fits is worked out, and a question is answered only if they all agree on it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeVar

from functional_optim.interop.formats.declared_loop import DeclaredLoop
from functional_optim.interop.formats.lightning_counters import Count, Counters, Progress
from functional_optim.interop.schedules.timetable import Season, Timetable

Answer = TypeVar("Answer")


class _Stretch(NamedTuple):
    """Successive epochs with the same batches and accumulation, and the counters before the first."""

    first_epoch: int
    first_step: int
    first_batch: int
    batches: int
    accumulation: int

    @property
    def steps(self) -> int:
        """The steps of an epoch. Its last batch ends a step, however few batches that has."""
        return math.ceil(self.batches / self.accumulation)

    def from_epoch(self, epoch: int) -> _Stretch:
        passed = epoch - self.first_epoch
        return self._replace(
            first_epoch=epoch,
            first_step=self.first_step + passed * self.steps,
            first_batch=self.first_batch + passed * self.batches,
        )


class Plan:
    """The epochs from `start` on. `accumulation` has a step's batches under the epoch that sets them."""

    def __init__(self, start: tuple[int, int, int], batches: int, accumulation: Mapping[int, int]) -> None:
        self.batches = batches
        self._stretches = [_Stretch(*start, batches, _accumulation_in(start[0], accumulation))]
        for epoch in sorted(accumulation):
            if epoch > start[0]:
                following = self._stretches[-1].from_epoch(epoch)
                self._stretches.append(following._replace(accumulation=accumulation[epoch]))

    def epoch(self, number: int) -> _Stretch:
        """The stretch that begins with this epoch."""
        begun = [stretch for stretch in self._stretches if stretch.first_epoch <= number]
        return begun[-1].from_epoch(number)

    def progress_at(self, count: int) -> Progress:
        """Where the run stands right after step `count`."""
        first = self._stretches[0]
        if count <= first.first_step and first.first_epoch:
            raise ValueError(
                f"The run is at step {count}, before the epochs whose length is known; expected an earlier "
                "like=."
            )
        begun = [stretch for stretch in self._stretches if stretch.first_step < count]
        stretch = begun[-1] if begun else first
        passed = max(count - stretch.first_step - 1, 0) // stretch.steps
        epoch = stretch.from_epoch(stretch.first_epoch + passed)
        steps = Count(epoch.first_step, count - epoch.first_step)
        batches = Count(epoch.first_batch, min(steps.current * epoch.accumulation, epoch.batches))
        return Progress(epoch.first_epoch, steps, batches, is_end=steps.current == epoch.steps)

    def timetable(self, interval: Literal["step", "epoch"], frequency: int) -> Timetable:
        """When Lightning steps a scheduler with this `interval` and `frequency`."""
        if interval == "epoch":
            seasons = [Season(x.first_step, x.first_epoch, x.steps, 1, x.steps) for x in self._stretches]
            return Timetable(tuple(seasons), frequency)
        seasons = []
        ticks = self._stretches[0].first_step if frequency == 1 else 0
        for stretch, following in itertools.zip_longest(self._stretches, self._stretches[1:]):
            # A batch must end a step, and its number within the epoch must be a multiple of the frequency.
            batches_per_tick = math.lcm(stretch.accumulation, frequency)
            per_epoch = stretch.batches // batches_per_tick
            if stretch.batches % stretch.accumulation and not stretch.batches % frequency:
                per_epoch += 1  # the epoch's last step, which is short
            steps_per_tick = min(batches_per_tick // stretch.accumulation, stretch.steps)
            seasons.append(Season(stretch.first_step, ticks, stretch.steps, per_epoch, steps_per_tick))
            if following is not None:
                ticks += per_epoch * (following.first_epoch - stretch.first_epoch)
        return Timetable(tuple(seasons))


def agreed(counters: Counters, declared: DeclaredLoop, question: Callable[[Plan], Answer]) -> Answer:
    """The answer to `question`, if every plan that fits the file and the arguments gives the same."""
    first, *others = _plans(counters, declared)
    answer = question(first)
    for other in others:
        if question(other) == answer:
            continue
        if other.batches != first.batches:
            raise ValueError(
                f"The file does not show how many batches an epoch has: {first.batches} and {other.batches} "
                "both fit. Pass batches_per_epoch=."
            )
        raise ValueError(
            "The file does not show how many batches make a step: several numbers fit its loops. Pass "
            "accumulate_grad_batches=."
        )
    return answer


def _plans(counters: Counters, declared: DeclaredLoop) -> list[Plan]:
    old = counters.progress
    if counters.is_cut_short and not (declared.steps_per_epoch or declared.batches_per_epoch):
        raise ValueError(
            f"The file's loops show that fit was left after {old.batches.current} batches of an epoch. "
            "Where Lightning then goes on depends on max_steps, which it does "
            "not save. If the epoch goes on, pass its length as steps_per_epoch= or batches_per_epoch=."
        )
    start = old.epochs, old.steps.earlier, old.batches.earlier
    if old.is_end:
        start = old.epochs + 1, old.steps.total, old.batches.total
    whole_runs, from_here = [], []
    for batches, accumulation in _settings(counters, declared):
        rest = Plan(start, batches, accumulation)
        coming = rest.epoch(start[0])
        if declared.steps_per_epoch not in (None, coming.steps):
            continue
        goes_on = old.batches.current < batches and _fits_steps_so_far(counters, coming.accumulation)
        if not (old.is_end or goes_on):
            continue
        from_here.append(rest)
        whole = Plan((0, 0, 0), batches, accumulation)
        if whole.epoch(start[0]) == coming:
            whole_runs.append(whole)
    if whole_runs:
        return whole_runs
    # A dict tells of the earlier epochs too, so it must fit them, unless they had other data.
    must_fit_past = isinstance(declared.accumulate_grad_batches, Mapping) and not declared.batches_per_epoch
    if from_here and declared.arguments() and not must_fit_past:
        return from_here
    counted = (
        f"{old.steps.earlier} steps and {old.batches.earlier} batches in {old.epochs} earlier epoch(s), and "
        f"{old.steps.current} and {old.batches.current} in the last"
    )
    if declared.arguments():
        raise ValueError(
            f"The file's loops have {counted}; expected counters that follow from {declared.arguments()}. "
            "Correct that, or say what has changed, with batches_per_epoch= or accumulate_grad_batches=."
        )
    raise _several_lengths(counted)


def _several_lengths(counted: str) -> ValueError:
    return ValueError(
        f"The file's loops show epochs of several lengths: {counted}. Say what the coming ones are, with "
        "batches_per_epoch= or accumulate_grad_batches=, which also takes the dict of a "
        "GradientAccumulationScheduler. For saving, steps_per_epoch= may be enough."
    )


def _settings(counters: Counters, declared: DeclaredLoop) -> Iterator[tuple[int, Mapping[int, int]]]:
    """Yields each pair of an epoch's batches and an accumulation that may be the run's."""
    old = counters.progress
    batches = declared.batches_per_epoch or _shown_batches(old)
    if batches is None and declared.steps_per_epoch is None:
        if old.epochs:
            raise _several_lengths(f"{old.batches.total} batches in {old.epochs + 1} epochs")
        raise ValueError(
            "The file does not show how long an epoch is, since it is from within the first. Pass "
            "steps_per_epoch= or batches_per_epoch=."
        )
    for accumulation in _accumulations(counters, declared):
        if batches is not None:
            yield batches, accumulation
        elif declared.steps_per_epoch is not None:
            per_step = _accumulation_in(old.finished_epochs, accumulation)
            for missing in range(per_step):  # from the epoch's last step
                yield declared.steps_per_epoch * per_step - missing, accumulation


def _shown_batches(old: Progress) -> int | None:
    """The batches of an epoch, if the file shows that all epochs so far have had the same."""
    batches = old.batches.current if old.is_end else old.batches.earlier // max(old.epochs, 1)
    return batches if batches and old.batches.earlier == batches * old.epochs else None


def _accumulations(counters: Counters, declared: DeclaredLoop) -> list[Mapping[int, int]]:
    given, old = declared.accumulate_grad_batches, counters.progress
    if given is not None:
        return [given if isinstance(given, Mapping) else {0: given}]
    if not old.steps.current:
        raise ValueError(
            "The file does not show how many batches make a step, since its epoch has had none. Pass "
            "accumulate_grad_batches=."
        )
    # An epoch's last step may be short, so the number may be above the average, but not above twice that.
    candidates = range(1, 2 * old.batches.current // old.steps.current + 1)
    if old.is_end:
        return [{0: n} for n in candidates if math.ceil(old.batches.current / n) == old.steps.current]
    return [{0: n} for n in candidates if _fits_steps_so_far(counters, n)]


def _fits_steps_so_far(counters: Counters, accumulation: int) -> bool:
    """Whether an epoch that is not over would have come to the file's counters."""
    old = counters.progress
    steps, waiting = divmod(old.batches.current, accumulation)
    return steps == old.steps.current and (counters.is_accumulating or not waiting)


def _accumulation_in(epoch: int, accumulation: Mapping[int, int]) -> int:
    """As in `GradientAccumulationScheduler`, it is 1 before the first epoch that is listed."""
    begun = [first for first in accumulation if first <= epoch]
    return accumulation[max(begun)] if begun else 1
