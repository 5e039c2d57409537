"""The folders of transformers' Trainer, with or without PEFT."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from functional_optim.interop.formats.declared_loop import DeclaredLoop
from functional_optim.interop.formats.interface import Run
from functional_optim.interop.formats.part_folders import PartFolder, has_optimizer
from functional_optim.interop.formats.trainer_arguments import (
    fresh_scheduler,
    read_arguments,
    unlike_trainers,
)
from functional_optim.interop.formats.trainer_epochs import epoch_at
from functional_optim.interop.refusals import Ignore, check_ignored, is_ignored
from functional_optim.interop.saved.tensor_files import read_json, write_json
from functional_optim.interop.saved.transformers_names import adapter_keys, never_saved, trainer_param_names
from functional_optim.interop.schedules import torch_schedulers
from functional_optim.interop.state.param_groups import groups_of, is_optimizer_state
from functional_optim.interop.torch_types import Module, Tensor
from functional_optim.interop.weights import Loaded

STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"
_PART = re.compile(r"(optimizer|scheduler|scaler)\.(pt|bin)")
_RANDOM = re.compile(r"rng_state(_\d+)?\.pth")
_CARRIED = {"global_step", "max_steps", "epoch", "stateful_callbacks"}
# Trainer only logs these, or sets them anew when it resumes, or saves and stops by them.
_HARMLESS = {
    *("logging_steps", "eval_steps", "save_steps", "train_batch_size", "num_train_epochs", "log_history"),
    *("num_input_tokens_seen", "total_flos", "best_metric", "best_global_step", "best_model_checkpoint"),
    *(
        "is_local_process_zero",
        "is_world_process_zero",
        "is_hyper_param_search",
        "trial_name",
        "trial_params",
    ),
}
_HARMLESS_CALLBACKS = {"TrainerControl", "EarlyStoppingCallback"}
_OWN_SCHEDULE = (
    "Pass scheduler= a fresh torch scheduler like the run's, such as that of transformers.get_scheduler, or "
    "None to keep the current rate."
)


class TrainerFolder(PartFolder):
    """One `checkpoint-N`. The content has `"model"`, `"optimizer"`, `"scheduler"` and perhaps `"scaler"`."""

    endings = (".pt", ".bin")  # FSDP adds an optimizer.bin

    @staticmethod
    def detect(source: Path) -> bool:
        return has_optimizer(source) and any((source / name).exists() for name in (STATE, _ARGUMENTS))

    def part_of(self, name: str) -> str | None:
        hit = _PART.fullmatch(name)
        return None if hit is None else hit[1]

    def rewrites(self, name: str) -> bool:
        return super().rewrites(name) or name == STATE

    def owns(self, name: str) -> bool:
        return super().owns(name) or name == _ARGUMENTS or bool(_RANDOM.fullmatch(name))

    def read(self, mapped: bool) -> dict[str, Any]:
        content = super().read(mapped)
        self._progress = read_json(self.path / STATE) if (self.path / STATE).exists() else None
        self._arguments = (
            read_arguments(self.path / _ARGUMENTS) if (self.path / _ARGUMENTS).exists() else None
        )
        scheduler = content.get("scheduler")
        self._position = scheduler.get("last_epoch") if isinstance(scheduler, dict) else None
        return content

    def check(self, arguments: Mapping[str, Any], ignore: Ignore, *, writing: bool) -> None:
        super().check(arguments, ignore, writing=writing)
        if self._progress is None:
            check_ignored(
                [STATE], ignore, "The folder lacks {}, so Trainer would start again from its first step."
            )
            return
        for key in ("global_step", "max_steps"):
            if not isinstance(value := self._progress.get(key), int) or value < 0:
                raise ValueError(f"The {key} in {STATE} is {value!r}; expected a count.")
        unknown = self._progress.keys() - _CARRIED - _HARMLESS
        check_ignored(unknown, ignore, f"{STATE} also holds {{}}, which may affect training.")
        callbacks = set(self._progress.get("stateful_callbacks") or ()) - _HARMLESS_CALLBACKS
        check_ignored(
            callbacks, ignore, f"{STATE} has the state of the callback {{}}, which JAX does not run."
        )
        if "scheduler" not in self.content and "scheduler" not in arguments:
            raise ValueError(
                f"The folder lacks 'scheduler.pt', without which Trainer does not resume its optimizer. "
                f"{torch_schedulers.ADVICE}"
            )

    def loaded(self, module: Module, state_dict: dict[str, Tensor]) -> Loaded:
        if self.has_module_names and adapter_keys(module, state_dict) is None:
            return Loaded(module, state_dict, never_saved=never_saved(module))
        return super().loaded(module, state_dict)

    def identify(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        super().identify(parts)
        model, optimizer = parts["model"], parts["optimizer"]
        if not (self.lacks_names(parts) and isinstance(model, Loaded) and is_optimizer_state(optimizer)):
            return {}
        if self._arguments is not None and unlike_trainers(optimizer, self._arguments):
            return {}  # the user made it, and may have listed the parameters in any order
        return {"param_names": trainer_param_names(model.module, optimizer)}

    def settings(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        if "max_grad_norm" not in parts:
            arguments = self._needed_arguments("the clipping", "Pass max_grad_norm=, which may be None.")
            if "max_grad_norm" not in arguments:
                raise ValueError(
                    f"{_ARGUMENTS} lacks 'max_grad_norm'. Pass max_grad_norm=, which may be None."
                )
            if (arguments["max_grad_norm"] or 0) > 0:
                settings["max_grad_norm"] = arguments["max_grad_norm"]
        scheduler = parts.get("scheduler")
        has_position = isinstance(scheduler, dict | torch_schedulers.Resumed)
        if has_position and not torch_schedulers.is_plateau(parts["scheduler"]):
            settings |= {} if "steps_per_epoch" in parts else {"interval": "step"}
        elif self._progress is not None:
            settings["count"] = self._progress["global_step"]
        settings = {name: value for name, value in settings.items() if name not in parts}
        if isinstance(scheduler, dict) and torch_schedulers.class_name(scheduler) == "LambdaLR":
            settings["scheduler"] = self._with_function(scheduler, parts["optimizer"])
            if not is_ignored("log_history", parts.get("ignore", ())):
                self._check_logged_rates(settings["scheduler"].scheduler)
        return settings

    def _needed_arguments(self, what: str, advice: str) -> dict[str, Any]:
        if self._arguments is None:
            raise ValueError(f"The folder lacks {_ARGUMENTS!r}, which defines {what}. {advice}")
        return self._arguments

    def _with_function(self, saved: dict[str, Any], optimizer: Any) -> torch_schedulers.Resumed:
        """The saved position in the schedule of the arguments, if the folder shows that it was used."""
        arguments = self._needed_arguments("the schedule", _OWN_SCHEDULE)
        start = "The scheduler is defined by a function, which torch does not save, and"
        if self._progress is None:
            raise ValueError(f"{start} its length is in {STATE}. {_OWN_SCHEDULE}")
        if is_optimizer_state(optimizer) and (difference := unlike_trainers(optimizer, arguments)):
            raise ValueError(
                f"{start} the schedule in {_ARGUMENTS} may not have been used: Trainer did not make this "
                f"optimizer, since {difference}. {_OWN_SCHEDULE}"
            )
        length = max(arguments.get("max_steps", 0), 0) or self._progress["max_steps"]
        fresh = fresh_scheduler(arguments, length, len(groups_of(optimizer)))
        if fresh.state_dict().get("lr_lambdas") != saved.get("lr_lambdas"):
            raise ValueError(f"{start} its lr_lambdas are not those of {_ARGUMENTS}. {_OWN_SCHEDULE}")
        return torch_schedulers.Resumed(fresh, saved)

    def _check_logged_rates(self, fresh: Any) -> None:
        """Two schedules may meet at the last step, so the logged rates are compared too."""
        assert self._progress is not None
        if self._position != self._progress["global_step"]:
            return  # the log does not say where float16 has held the scheduler back
        for entry in self._progress.get("log_history") or ():
            if "learning_rate" in entry and 0 < entry.get("step", 0) <= self._position:
                # It has the rate before or after a step, by the release.
                rates = [fresh.base_lrs[0] * fresh.lr_lambdas[0](entry["step"] - back) for back in (0, 1)]
                if not any(math.isclose(entry["learning_rate"], rate, rel_tol=1e-5) for rate in rates):
                    raise ValueError(
                        f"In {STATE}, the log_history has the rate {entry['learning_rate']:.8g} at step "
                        f"{entry['step']}, where the schedule in {_ARGUMENTS} gives {rates[1]:.8g}. If the "
                        "run was resumed since with other arguments, such as more epochs, pass "
                        f"ignore=['log_history']. Otherwise it has a schedule of its own. {_OWN_SCHEDULE}"
                    )

    def move_counters(self, run: Run) -> None:
        super().move_counters(run)
        if self._progress is None:
            return
        old, step, scheduler = self._progress["global_step"], run.steps, run.parts.get("scheduler")
        if isinstance(scheduler, dict) and not torch_schedulers.is_plateau(scheduler) and self._position:
            step += old - self._position  # a step that overflowed counts, but holds the scheduler back
        if step != old and not is_ignored("epoch", run.arguments.get("ignore", ())):
            loop = DeclaredLoop.among(run.arguments)
            saved_accumulation = (self._arguments or {}).get("gradient_accumulation_steps", 1)
            accumulation = loop.constant_accumulation("Trainer") or saved_accumulation
            self._progress["epoch"] = epoch_at(step, self._progress, accumulation, loop)
        self._progress["global_step"] = step

    def write(self, target: Path) -> None:
        super().write(target)
        if self._progress is not None:
            write_json(self._progress, target / STATE)
