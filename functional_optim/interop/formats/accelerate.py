"""The folders of Accelerate's `save_state`, and those that a user's loop has filled in the same way."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from functional_optim.base.messages import listing
from functional_optim.engine.schedule import Scheduler
from functional_optim.interop.formats.accelerate_batches import batches_at, load_random_states
from functional_optim.interop.formats.interface import Run
from functional_optim.interop.formats.part_folders import PartFolder, has_optimizer
from functional_optim.interop.refusals import Ignore, check_ignored, is_ignored
from functional_optim.interop.saved.tensor_files import save_file
from functional_optim.interop.schedules import torch_schedulers
from functional_optim.interop.schedules.pairing import scheduler_of_each
from functional_optim.interop.schedules.torch_schedulers import Resumed
from functional_optim.interop.state.optimizer_state import steps_of
from functional_optim.interop.state.param_groups import groups_of
from functional_optim.interop.weights import Loaded

_PART = re.compile(
    r"((?:optimizer|scheduler|scaler)(?:_\d+)?)\.(?:bin|pt)|(custom_checkpoint_\d+)\.pkl"
    r"|(model_\d+)\.safetensors|pytorch_(model_\d+)\.bin"
)
_RANDOM = re.compile(r"random_states_\d+\.pkl")
_DATA = re.compile(r"(sampler|dl_state_dict)(_\d+)?\.bin")


class AccelerateFolder(PartFolder):
    """Each kind of object has a file, and further ones of that kind have numbers, as `optimizer_1.bin`."""

    is_fallback = True
    endings = (".safetensors", ".bin", ".pkl", ".pt")

    @staticmethod
    def detect(source: Path) -> bool:
        return has_optimizer(source)

    def part_of(self, name: str) -> str | None:
        hit = _PART.fullmatch(name)
        return None if hit is None else next(filter(None, hit.groups()))

    def read(self, mapped: bool) -> dict[str, Any]:
        self._new_random_states: dict[str, dict[str, Any]] = {}  # by file, where the count of batches moves
        return super().read(mapped)

    def rewrites(self, name: str) -> bool:
        return super().rewrites(name) or name in self._new_random_states

    def owns(self, name: str) -> bool:
        return super().owns(name) or bool(_RANDOM.fullmatch(name) or _DATA.fullmatch(name))

    def _named(self, pattern: re.Pattern[str]) -> list[str]:
        return [path.name for path in self.path.iterdir() if pattern.fullmatch(path.name)]

    def check(self, arguments: Mapping[str, Any], ignore: Ignore, *, writing: bool) -> None:
        super().check(arguments, ignore, writing=writing)
        for part, name in list(self.files.items()):
            kind, _, number = part.rpartition("_")
            if kind not in ("optimizer", "scheduler", "model"):
                continue
            if is_ignored(name, ignore):
                self.pass_over(part)
                continue
            before = kind if number == "1" else f"{kind}_{int(number) - 1}"
            if before not in self.content and kind not in arguments:
                raise ValueError(
                    f"The folder has {name!r}, but no file of {before!r}, which Accelerate saves before it. "
                    f"Restore that, or say what to use with {kind}=. If the file is your own, pass "
                    f"ignore={[name]}."
                )
        is_chosen = arguments.get("weights") is not None or isinstance(arguments.get("model"), str)
        if (models := [part for part in self.files if part.startswith("model_")]) and not is_chosen:
            raise ValueError(
                f"The folder has a model under each of {listing(['model', *sorted(models)])}. Choose one "
                "with weights=, and its optimizer with optimizer=. If the others are your own files, pass "
                f"ignore={[self.files[part] for part in sorted(models)]}."
            )
        # A scheduler or an average that was registered for checkpointing is found like any other.
        unknown = []
        for part, name in self.files.items():
            state = self.content[part]
            is_average = isinstance(state, Mapping) and state.keys() & {"shadow_params", "n_averaged"}
            if part.startswith("custom_") and not (is_average or torch_schedulers.is_scheduler_state(state)):
                unknown.append(name)
        check_ignored(unknown, ignore, "The folder has {}, the state of an object that JAX does not run.")
        if writing:
            check_ignored(self._named(_DATA), ignore, "The data's position in {} would stay where it is.")

    def settings(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        processes = len(self._named(_RANDOM))
        if processes:
            self._check_no_optimizer_is_missing(parts)
        if processes <= 1 or "scheduler_stride" in parts:
            return {}
        groups = groups_of(parts["optimizer"])
        steps = parts.get("count") or max(step for group in groups for step in steps_of(group))
        is_counted = parts.get("count") or any(group.record.keeps_steps for group in groups)
        strides: list[int | None] = []
        for scheduler in scheduler_of_each(parts.get("scheduler"), parts["optimizer"]):
            saved = scheduler.saved if isinstance(scheduler, Resumed) else scheduler
            is_ours = isinstance(getattr(scheduler, "scheduler", None), Scheduler)
            if is_ours or not isinstance(saved, dict) or torch_schedulers.is_plateau(saved):
                strides.append(None)
                continue
            position = torch_schedulers.position(saved)
            if not (is_counted and steps and position in (steps, steps * processes)):
                raise ValueError(
                    f"The scheduler has been stepped {position} times, which does not show how it follows "
                    f"the steps of {processes} processes. Pass scheduler_stride={processes} if Accelerate "
                    "prepared it with its default settings, or else scheduler_stride=1."
                )
            strides.append(position // steps)
        return {"scheduler_stride": strides}

    def record(self, run: Run) -> None:
        groups = groups_of(run.parts["optimizer"])
        is_counted = any(group.record.keeps_steps for group in groups)
        self._steps_before = max(step for group in groups for step in steps_of(group)) if is_counted else None

    def move_counters(self, run: Run) -> None:
        super().move_counters(run)
        if is_ignored("step", run.arguments.get("ignore", ())):
            return
        for name in self._named(_RANDOM):
            states = load_random_states(self.path / name)
            if "step" not in states:  # an older Accelerate
                continue
            batches = batches_at(run, states["step"], self._steps_before)
            if batches != states["step"]:
                self._new_random_states[name] = states | {"step": batches}

    def write(self, target: Path) -> None:
        super().write(target)
        for name, states in self._new_random_states.items():
            save_file(states, target / name)

    def _check_no_optimizer_is_missing(self, parts: Mapping[str, Any]) -> None:
        """The folder does not list its files, so only the module can show that an optimizer's is gone."""
        saved = [part for part in self.files if part.startswith("optimizer")]
        groups = groups_of(parts["optimizer"])
        if not isinstance(parts["model"], Loaded) or "frozen" in parts or groups[-1].place + 1 != len(saved):
            return
        held = sum(len(group.options["params"]) for group in groups)
        trainable = sum(param.requires_grad for param in parts["model"].module.parameters())
        if held < trainable:
            raise ValueError(
                f"The folder's optimizers hold {held} of the model's {trainable} trainable parameters; "
                f"expected the others in 'optimizer_{len(saved)}.bin'. If nothing trains them, name them in "
                "frozen=."
            )
