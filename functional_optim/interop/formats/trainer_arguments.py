"""What a Trainer's folder says about its optimizer, its schedule and its clipping."""

from __future__ import annotations

import math
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from functional_optim.interop.saved.tensor_files import naming_faults
from functional_optim.interop.state.optimizer_options import plain
from functional_optim.interop.torch_types import LiveScheduler

_IN_GROUPS = {
    "learning_rate": "initial_lr",
    "adam_beta1": "betas",
    "adam_beta2": "betas",
    "adam_epsilon": "eps",
}


class _Inert:
    """Stands for any class or function in a pickle, and only keeps what it is given."""

    arguments: tuple[object, ...] = ()
    state: object = None

    def __new__(cls, *arguments: object, **keywords: object) -> _Inert:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def append(self, item: object) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    """Reads a pickle's plain values. It imports nothing and calls nothing."""

    def find_class(self, module: str, name: str) -> type[_Inert]:
        return type("Inert", (_Inert,), {})

    def persistent_load(self, key: object) -> None:
        return None


def read_arguments(path: Path) -> dict[str, Any]:
    """The fields of the `TrainingArguments` in `training_args.bin`. An enumeration gives its string."""
    with naming_faults(path), zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            fields = dict(_InertUnpickler(file).load().state)
    return {
        name: str(value.arguments[-1]).lower() if isinstance(value, _Inert) and value.arguments else value
        for name, value in fields.items()
    }


def unlike_trainers(optimizer: Mapping[str, Any], arguments: Mapping[str, Any]) -> str | None:
    """What shows that Trainer was given this optimizer, and did not make it from `arguments`."""
    groups, name = optimizer["param_groups"], str(arguments.get("optim"))
    if len(groups) != 2:
        return f"it has {len(groups)} param_groups and not two"
    for group, decays in zip(groups, (True, False), strict=True):
        in_group = {"learning_rate": group.get("initial_lr"), "weight_decay": group.get("weight_decay")}
        expected = {**arguments} if decays else {**arguments, "weight_decay": 0.0}
        if "adamw" in name:
            in_group |= zip(("adam_beta1", "adam_beta2"), group.get("betas", ()), strict=False)
            in_group["adam_epsilon"] = group.get("eps")
            if group.get("decoupled_weight_decay") is False:
                return f"its decoupled_weight_decay is False for optim={name!r}"
        is_torchs = name in ("adamw_torch", "adamw_torch_fused")
        if is_torchs and bool(group.get("fused")) != name.endswith("fused"):
            return f"its fused is {group.get('fused')} for optim={name!r}"
        for key, value in in_group.items():
            if value is not None and plain(value) != expected.get(key):
                torch_key = _IN_GROUPS.get(key, key)
                return f"its {torch_key} has {plain(value)!r} for {key}={expected.get(key)!r}"
    return None


def fresh_scheduler(arguments: Mapping[str, Any], total_steps: int, groups: int) -> LiveScheduler:
    """The scheduler that Trainer makes from these arguments, on a stand-in for its optimizer."""
    import torch
    from transformers import get_scheduler

    if missing := [
        name for name in ("lr_scheduler_type", "learning_rate", "warmup_steps") if name not in arguments
    ]:
        raise ValueError(f"training_args.bin lacks {missing}, which define the schedule. Pass scheduler=.")
    warmup = arguments.get("warmup_steps") or arguments.get("warmup_ratio") or 0
    return get_scheduler(
        arguments["lr_scheduler_type"],
        torch.optim.SGD([{"params": []} for _ in range(groups)], lr=arguments["learning_rate"]),
        num_warmup_steps=int(warmup) if warmup >= 1 else math.ceil(total_steps * warmup),
        num_training_steps=total_steps,
        scheduler_specific_kwargs=arguments.get("lr_scheduler_kwargs") or {},
    )
