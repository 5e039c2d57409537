"""The counters in a Lightning file's `fit_loop`: where they say that the run stands, and setting them."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

_BATCHES = "epoch_loop.batch_progress"
_SCHEDULER = "epoch_loop.scheduler_progress"
_AUTOMATIC = "epoch_loop.automatic_optimization.optim_progress"
_MANUAL = "epoch_loop.manual_optimization.optim_step_progress"
_EPOCHS, _LOGGED = "epoch_progress", "epoch_loop.state_dict"
COUNTERS = (_BATCHES, _SCHEDULER, _AUTOMATIC, _MANUAL, _EPOCHS, _LOGGED)
VALIDATION = "epoch_loop.val_loop.batch_progress"
_STAGES = ("ready", "started", "processed", "completed")


class Count(NamedTuple):
    """What a counter had reached when the current epoch began, and what it has gained since."""

    earlier: int
    current: int

    @property
    def total(self) -> int:
        return self.earlier + self.current


class Progress(NamedTuple):
    """Where a run stands. `epochs` counts those before the current one, and `is_end` says if that is over."""

    epochs: int
    steps: Count
    batches: Count
    is_end: bool

    @property
    def finished_epochs(self) -> int:
        return self.epochs + self.is_end


class Counters:
    """A file's counters, of which each follows its events through several stages.

    Attributes:
        progress: Where the run stood when the file was saved, with the steps of one optimizer.
        scheduler_steps: How often Lightning itself had stepped a scheduler.
        global_step: The steps of all optimizers together.
        is_manual: Whether the module steps its optimizers and schedulers itself.
        is_accumulating: Whether batches may have been taken since the last step.
        is_cut_short: Whether `fit` was left before the epoch's last batch was done.
    """

    def __init__(self, loop: dict[str, Any], optimizers: int) -> None:
        self._loop, self._optimizers = loop, optimizers
        try:
            self._read()
        except KeyError as error:
            raise ValueError(
                f"A counter in the file's loops lacks {error}; expected all that Lightning saves."
            ) from None

    def _read(self) -> None:
        loop = self._loop
        self.is_manual = bool(loop[_MANUAL]["total"]["ready"])
        steps = _count(self._step_counters()[0], "completed")
        batches = _count(loop[_BATCHES], "processed")
        self.global_step = steps.total
        self.scheduler_steps = _count(loop[_SCHEDULER], "completed")
        # Lightning clears the gradients with the first batch of each step.
        self.is_accumulating = _count(self._step_counters()[-1], "completed").current != steps.current
        # Manual optimization sums over the optimizers, and never starts its count anew with an epoch.
        if self.is_manual and steps.total == batches.total * self._optimizers:
            steps = batches
        epochs = loop[_EPOCHS]["total"]
        self._is_within_batch = loop[_BATCHES]["current"]["ready"] != batches.current
        self._has_left_epoch = epochs["processed"] >= epochs["started"]
        is_end = loop[_BATCHES]["is_last_batch"] and not self._is_within_batch
        has_stopped = self._has_left_epoch and not is_end and batches.current > 0
        self.is_cut_short = has_stopped or self._is_within_batch
        self.progress = Progress(max(epochs["started"] - 1, 0), steps, batches, is_end)

    def _step_counters(self) -> list[dict[str, Any]]:
        if self.is_manual:
            return [self._loop[_MANUAL]]
        return [self._loop[_AUTOMATIC]["optimizer"][name] for name in ("step", "zero_grad")]

    def check_stages(self) -> None:
        """Raises unless the epochs' stages are in order. Otherwise Lightning skips or repeats an epoch."""
        reached = {stage: self._loop[_EPOCHS].get("current", {}).get(stage) for stage in _STAGES}
        counts = list(reached.values())
        if None in counts or counts != sorted(counts, reverse=True) or counts[0] - counts[-1] > 1:
            raise ValueError(
                f"The current {_EPOCHS} in the file's loops is {reached}; expected one epoch on its way "
                "through those stages. Load the file, correct it, and pass the dict."
            )

    @property
    def current_epoch(self) -> int:
        """Lightning's `trainer.current_epoch`."""
        return self._loop[_EPOCHS]["current"]["completed"]

    def move(self, new: Progress, scheduler_steps: Count) -> None:
        """Sets them to what Lightning saves at `new`, from `on_train_batch_end`, which runs after every step.

        Only a file from between two epochs stays one, if `new` is there too. The stages of any other hook
        could be wrong at `new`: after those of validation, Lightning takes a batch too many if none is due.
        """
        loop, old = self._loop, self.progress
        has_left_epoch = self._has_left_epoch and old.is_end and new.is_end
        if has_left_epoch:
            _shift(loop[_BATCHES], old.batches, new.batches)
            _shift(loop[_EPOCHS], Count(0, old.epochs), Count(0, new.epochs))
        else:
            _put(loop[_BATCHES], new.batches, behind=["completed"])
            _put(loop[_EPOCHS], Count(0, new.epochs + 1), behind=["processed", "completed"])
            self._restart_validation()
        loop[_BATCHES]["is_last_batch"] = new.is_end
        # This one counts a step only after the batch's hooks and its validation.
        loop[_LOGGED]["_batches_that_stepped"] = max(new.steps.total - (not has_left_epoch), 0)
        for counter in self._step_counters():
            _put(counter, Count(0, new.steps.total * self._optimizers) if self.is_manual else new.steps)
        _put(loop[_SCHEDULER], scheduler_steps)

    def _restart_validation(self) -> None:
        """Lightning counts the batches of validation anew in each epoch."""
        if VALIDATION in self._loop:
            self._loop[VALIDATION]["total"] = dict.fromkeys(self._loop[VALIDATION]["total"], 0)


def _count(counter: Mapping[str, Any], stage: str) -> Count:
    total, current = counter["total"][stage], counter["current"][stage]
    return Count(total - current, current)


def _put(counter: dict[str, Any], count: Count, behind: Collection[str] = ()) -> None:
    """Sets each stage of a counter. Those that are `behind` have yet to count the last event."""
    for span, value in (("total", count.total), ("current", count.current)):
        counter[span] = {stage: max(value - (stage in behind), 0) for stage in counter[span]}


def _shift(counter: dict[str, Any], old: Count, new: Count) -> None:
    """Moves all stages of a counter alike, so that those which were behind stay behind."""
    for span, gain in (("total", new.total - old.total), ("current", new.current - old.current)):
        counter[span] = {stage: max(value + gain, 0) for stage, value in counter[span].items()}
