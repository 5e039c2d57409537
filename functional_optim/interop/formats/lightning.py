"""The entries of a Lightning file: what they say about the run, and moving its counters to another step."""

import copy
from collections.abc import Mapping
from typing import Any

from functional_optim.engine.schedule import Scheduler
from functional_optim.interop.formats import lightning_schedulers
from functional_optim.interop.formats.declared_loop import DeclaredLoop
from functional_optim.interop.formats.interface import Format, Run
from functional_optim.interop.formats.lightning_counters import COUNTERS, VALIDATION, Counters, Progress
from functional_optim.interop.formats.lightning_epochs import Plan, agreed
from functional_optim.interop.formats.lightning_schedulers import LOOP_ARGUMENTS, Timing, describes_loop
from functional_optim.interop.refusals import Ignore, check_ignored, is_ignored
from functional_optim.interop.schedules import torch_schedulers
from functional_optim.interop.schedules.pairing import scheduler_of_each
from functional_optim.interop.state.param_groups import by_key
from functional_optim.schedulers import PerEpoch

# These hold nothing, apart from the data's position in the first, or count the batches of validation.
_OTHER_LOOPS = {
    "state_dict",
    "epoch_loop.automatic_optimization.state_dict",
    "epoch_loop.manual_optimization.state_dict",
    "epoch_loop.val_loop.state_dict",
    VALIDATION,
}
# The keys of the state of ModelCheckpoint, EarlyStopping, Timer and WeightAveraging. A subclass has another
# name.
_KNOWN_CALLBACKS = (
    {"best_model_path", "best_k_models"},
    {"wait_count", "patience"},
    {"time_elapsed"},
    {"latest_update_step"},
)


class LightningFile(Format):
    """Its `hyper_parameters`, and whatever else the user's hooks have added, are left alone."""

    reading_arguments = LOOP_ARGUMENTS

    @staticmethod
    def detect(source: Mapping[str, Any]) -> bool:
        loops = source.get("loops")
        return "pytorch-lightning_version" in source or (isinstance(loops, Mapping) and "fit_loop" in loops)

    @property
    def _loop(self) -> dict[str, Any]:
        return self.content.get("loops", {}).get("fit_loop", {})

    @property
    def _optimizers(self) -> int:
        return len(self.content.get("optimizer_states", ()))

    def _counters(self) -> Counters | None:
        """The loop's counters, if they are all there."""
        if "global_step" not in self.content or any(key not in self._loop for key in COUNTERS):
            return None
        return Counters(self._loop, self._optimizers)

    def _is_in_step(self, progress: Progress) -> bool:
        """Whether `global_step`, which sums over the optimizers, tells the steps of each."""
        return self._optimizers == 1 or progress.steps == progress.batches

    def check(self, arguments: Mapping[str, Any], ignore: Ignore, *, writing: bool) -> None:
        self._check_callbacks(ignore, writing)
        counters = self._counters()
        if counters is None:
            missing = [key for key in COUNTERS if key not in self._loop] or ["global_step", *COUNTERS]
            problem = f"The file's {{}} are not those of Lightning 2; expected counters in all of {missing}."
            check_ignored(["loops"], ignore, problem)
            return
        problem = "The file's loop also holds {}, which may affect training."
        check_ignored(self._loop.keys() - {*COUNTERS, *_OTHER_LOOPS}, ignore, problem)
        if writing:
            problem = "The data's position in {} would stay where it is."
            check_ignored(self._loop.get("state_dict", {}), ignore, problem)
        counters.check_stages()
        if counters.global_step != self.content["global_step"]:
            raise ValueError(
                f"The file's global_step is {self.content['global_step']}; expected the "
                f"{counters.global_step} steps that its loops have counted, by which Lightning resumes. Load "
                "the file, correct it, and pass the dict."
            )

    def _check_callbacks(self, ignore: Ignore, writing: bool) -> None:
        unknown, waiting = [], []
        for name, state in self.content.get("callbacks", {}).items():
            if not isinstance(state, Mapping):
                unknown.append(name)
            elif "latest_update_epoch" in state:  # StochasticWeightAveraging
                waiting += [name] if state.get("scheduler_state") is None and not writing else []
            elif state and not any(keys <= state.keys() for keys in _KNOWN_CALLBACKS):
                unknown.append(name)
        check_ignored(unknown, ignore, "The file has the state of the callback {}, which JAX does not run.")
        check_ignored(
            waiting, ignore, "The callback {} has yet to replace the scheduler, and JAX does not run it."
        )

    def _swa_callbacks(self) -> list[dict[str, Any]]:
        """The state of `StochasticWeightAveraging`, in the phase where it steps its own scheduler."""
        return [state for state in self.content.get("callbacks", {}).values() if state.get("scheduler_state")]

    def settings(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        counters = self._counters()
        if counters is None or not self._is_in_step(counters.progress):
            if describes_loop(parts):
                raise ValueError(
                    f"The file's loops do not count each optimizer's steps, which {LOOP_ARGUMENTS} need. "
                    "Pass interval= or steps_per_epoch= instead."
                )
            return {}
        steps = counters.progress.steps.total
        settings: dict[str, Any] = {} if "count" in parts else {"count": steps}
        schedulers = scheduler_of_each(parts.get("scheduler"), parts["optimizer"])
        if describes_loop(parts) or not parts.keys() & {"interval", "steps_per_epoch"}:
            timings = [self._timing(scheduler, counters, parts) for scheduler in schedulers]
            settings["interval"] = [timing.interval for timing in timings]
            settings["steps_per_epoch"] = [timing.steps_per_epoch for timing in timings]
        elif parts.get("interval") == "step":
            if not (counters.is_manual or parts.keys() & {"count", "scheduler_stride"}):
                _check_stepped_each_step(schedulers, steps)
            return {}  # the scheduler's position is the count
        return settings

    def _timing(self, scheduler: Any, counters: Counters, arguments: Mapping[str, Any]) -> Timing:
        given = scheduler.scheduler if isinstance(scheduler, torch_schedulers.Resumed) else scheduler
        position = _position(scheduler)
        if position is None or isinstance(given, PerEpoch):
            if arguments.get("scheduler_frequency") is not None:
                raise ValueError(
                    f"scheduler_frequency is {arguments['scheduler_frequency']!r}; expected none, since no "
                    "saved scheduler is left for it to advance. Step a ReduceLROnPlateau yourself, with "
                    "opt.step_scheduler."
                )
            return Timing()
        if self._swa_callbacks():
            return lightning_schedulers.timing_of_swa(counters, arguments)
        is_ours = isinstance(given, Scheduler)
        try:
            return lightning_schedulers.timing_of(position, counters, arguments)
        except ValueError:
            if is_ours and not describes_loop(arguments):
                return Timing()  # the caller's schedule counts steps, and its rate is checked against torch's
            raise

    def record(self, run: Run) -> None:
        scheduler = run.parts.get("scheduler")
        self._position_before = torch_schedulers.position(scheduler) if isinstance(scheduler, dict) else None

    def finish(self, run: Run) -> None:
        for state in self._swa_callbacks():  # Lightning resumes SWALR from this copy
            state["scheduler_state"] = copy.deepcopy(self.content["lr_schedulers"][0])
        counters = self._counters()
        if counters is None or is_ignored("loops", run.arguments.get("ignore", ())):
            return
        if not self._is_in_step(counters.progress) or run.steps != counters.progress.steps.total:
            self._move_counters(run, counters)

    def _move_counters(self, run: Run, counters: Counters) -> None:
        is_irregular = counters.is_manual and counters.progress.steps != counters.progress.batches
        if len(by_key(run.parts["optimizer"])) != self._optimizers or is_irregular:
            raise ValueError(
                f"Lightning's global_step sums the steps of {self._optimizers} optimizer(s), and under "
                "manual optimization follows from the count only if all are written and each steps with "
                "every batch. Use to_checkpoint with ignore=['loops'], and set the counters yourself."
            )
        gained = None  # the steps that Lightning would have given the scheduler since
        if self._position_before is not None and not counters.is_manual:
            gained = torch_schedulers.position(run.parts["scheduler"]) - self._position_before

        def progress(plan: Plan) -> Progress:
            if gained is not None:
                lightning_schedulers.check_same_epochs(run.scheduler, gained, counters, plan, run.steps)
            return plan.progress_at(run.steps)

        new = agreed(counters, DeclaredLoop.among(run.arguments), progress)
        scheduler_steps = counters.scheduler_steps
        if gained is not None:
            epochs = new.epochs - counters.progress.finished_epochs
            ignore = run.arguments.get("ignore", ())
            lightning_schedulers.check_got_metric(run.scheduler, gained, epochs, ignore)
            scheduler_steps = lightning_schedulers.scheduler_steps_at(run.scheduler, gained, counters, new)
        counters.move(new, scheduler_steps)
        self.content.update(epoch=counters.current_epoch, global_step=run.steps * self._optimizers)


def _position(scheduler: Any) -> int | None:
    """The position of a saved scheduler that advances by itself, or `None` for anything else."""
    saved = scheduler.saved if isinstance(scheduler, torch_schedulers.Resumed) else scheduler
    if not isinstance(saved, dict) or torch_schedulers.is_plateau(saved):
        return None
    return torch_schedulers.position(saved)


def _check_stepped_each_step(schedulers: list[Any], steps: int) -> None:
    for position in map(_position, schedulers):
        if position not in (None, steps):
            raise ValueError(
                f'The scheduler has been stepped {position} times; expected {steps} for interval="step". If '
                "it has a frequency, pass that as scheduler_frequency=. If it has joined the run later, pass "
                f"count={position}."
            )
