"""Translating a torch scheduler, or its state dict, into one of ours."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from functional_optim import schedulers
from functional_optim.base.messages import listing
from functional_optim.engine.schedule import Scheduler
from functional_optim.interop.schedules.torch_schedulers import (
    ADVICE,
    AnyScheduler,
    Resumed,
    class_name,
    fields,
    is_swalr,
    position,
)
from functional_optim.interop.schedules.transformers_functions import traceable
from functional_optim.interop.state.optimizer_options import plain
from functional_optim.interop.torch_types import SchedulerSource

_ADVICE_FOR_FUNCTIONS = f"{ADVICE} from_checkpoint also takes a fresh torch scheduler with that function."
# The keys of a group between which OneCycleLR moves: from and to which rate, and from and to which momentum.
_RISING = ("initial_lr", "max_lr", "max_momentum", "base_momentum")
_PHASES = {
    2: [_RISING, ("max_lr", "min_lr", "base_momentum", "max_momentum")],
    3: [
        _RISING,
        ("max_lr", "initial_lr", "base_momentum", "max_momentum"),
        ("initial_lr", "min_lr", "max_momentum", "max_momentum"),
    ],
}


class FunctionNotSaved(ValueError):
    """A scheduler's state dict lacks the function that defines it."""


def first_rate(scheduler: AnyScheduler, group: Mapping[str, Any], current: float) -> float:
    """The rate that a scheduler started from. `SWALR` does not record it, so there it is solved for."""
    saved = scheduler.saved if isinstance(scheduler, Resumed) else scheduler
    if isinstance(saved, Scheduler) or not is_swalr(saved):
        return plain(group.get("initial_lr", current))
    its_fields = fields(saved)
    with jax.enable_x64(True):
        left = float(
            schedulers.SWALR(0.0, its_fields["anneal_epochs"], its_fields["_anneal_strategy"]).remaining(
                position(its_fields)
            )
        )
    return max((current - plain(group["swa_lr"]) * (1 - left)) / left, 0.0) if left else current


def with_swa_start(ours: Scheduler | None, saved: SchedulerSource | None, count: int) -> Scheduler | None:
    """Delays an `SWALR` that counts epochs of a known length, by the epochs that passed before it began."""
    if saved is None or not is_swalr(saved):
        return ours
    if not (isinstance(ours, schedulers.PerEpoch) and isinstance(ours.scheduler, schedulers.SWALR)):
        return ours
    if ours.steps_per_epoch is None or not (earlier := count // ours.steps_per_epoch - position(saved)) > 0:
        return ours
    return dataclasses.replace(ours, scheduler=dataclasses.replace(ours.scheduler, last_epoch=-1 - earlier))


def convert(
    scheduler: SchedulerSource, groups: Sequence[Mapping[str, Any]], origins: Sequence[Sequence[int]]
) -> Scheduler:
    """Our scheduler for torch's, for an optimizer whose members come from the torch groups at `origins`.

    A member comes from several groups if it has a stacked or a fused leaf whose tensors lie in them.
    """
    name, saved = class_name(scheduler), fields(scheduler)
    kind = getattr(schedulers, name)

    def each(values: Sequence[Any]) -> Any:
        if len(values) != len(groups):
            raise ValueError(f"The scheduler is for {len(values)} groups; the optimizer has {len(groups)}.")
        chosen = [plain(values[first]) for first, *_ in origins]
        for sources, value in zip(origins, chosen, strict=True):
            other = next((origin for origin in sources if plain(values[origin]) != value), None)
            if other is not None:
                raise ValueError(
                    f"The scheduler has {value!r} for torch's group {sources[0]} and "
                    f"{plain(values[other])!r} for group {other}, whose tensors share a leaf; expected one "
                    "value. Give them separate leaves."
                )
        return chosen if any(value != chosen[0] for value in chosen) else chosen[0]

    names = [field.name for field in dataclasses.fields(kind) if field.name != "last_epoch"]
    arguments = {key: saved[key] for key in names if key in saved}
    if "_schedulers" in saved:
        if name == "SequentialLR" and len(saved["_milestones"]) != len(saved["_schedulers"]) - 1:
            raise ValueError(
                f"The scheduler has the _milestones {saved['_milestones']}; expected one between each two of "
                f"its {len(saved['_schedulers'])} _schedulers. {ADVICE}"
            )
        arguments["schedulers"] = [convert(part, groups, origins) for part in saved["_schedulers"]]
        arguments |= {"milestones": saved["_milestones"]} if name == "SequentialLR" else {}
    elif name in ("LambdaLR", "MultiplicativeLR"):
        if not all(map(callable, saved.get("lr_lambdas", [None]))):
            raise FunctionNotSaved(
                f"The scheduler is defined by a function, which torch does not save. {_ADVICE_FOR_FUNCTIONS}"
            )
        arguments["lr_lambda"] = each([traceable(function) for function in saved["lr_lambdas"]])
    elif name == "MultiStepLR" and not all(isinstance(x, int) for x in saved["milestones"].values()):
        raise ValueError(
            f"The scheduler's milestones are {dict(saved['milestones'])}; expected a count for each."
        )
    elif name == "ReduceLROnPlateau":
        arguments["min_lr"] = each(saved["min_lrs"])
    elif name == "SWALR":
        _check_needs(["swa_lr"], groups, "the optimizer's groups", name)
        rates = each([group["swa_lr"] for group in groups])
        arguments |= {"swa_lr": rates, "anneal_strategy": saved["_anneal_strategy"]}
    elif name == "CyclicLR":
        _check_cycled_option(saved, groups)
        arguments |= _of_cycles(saved, each)
    elif name == "OneCycleLR":
        _check_cycled_option(saved, groups)
        _check_phases(saved)
        arguments |= _of_one_cycle(saved, groups, origins[0][0], each)
    return kind(**arguments)


def _of_cycles(saved: Mapping[str, Any], each: Callable[[Sequence[Any]], object]) -> dict[str, Any]:
    up = round(saved["total_size"] * saved["step_ratio"], 6)
    scale_fn = saved.get("_scale_fn_custom")
    if not (scale_fn is None or callable(scale_fn)):
        raise FunctionNotSaved(
            f"The scheduler has a scale_fn, which torch does not save. {_ADVICE_FOR_FUNCTIONS}"
        )
    lists = ["base_lr", "max_lr", *(["base_momentum", "max_momentum"] if saved["cycle_momentum"] else [])]
    _check_needs([f"{name}s" for name in lists], [saved], "the scheduler's state", "CyclicLR")
    return {
        "step_size_up": up,
        "step_size_down": saved["total_size"] - up,
        "scale_fn": scale_fn,
        **{name: each(saved[f"{name}s"]) for name in lists},
    }


def _of_one_cycle(
    saved: Mapping[str, Any],
    groups: Sequence[Mapping[str, Any]],
    first: int,
    each: Callable[[Sequence[Any]], object],
) -> dict[str, Any]:
    phases = saved["_schedule_phases"]
    lists = ["max_lr", *(["base_momentum", "max_momentum"] if saved["cycle_momentum"] else [])]
    _check_needs([*lists, "initial_lr", "min_lr"], groups, "the optimizer's groups", "OneCycleLR")
    model = next((group for group in groups if plain(group["max_lr"])), groups[first])
    peak, start, end = (plain(model[name]) or 1.0 for name in ("max_lr", "initial_lr", "min_lr"))
    for group in groups:
        if not math.isclose(plain(group["min_lr"]) * start, plain(group["initial_lr"]) * end, rel_tol=1e-6):
            raise ValueError(
                f"The groups' min_lr are {[plain(group['min_lr']) for group in groups]}; expected each to be "
                f"the same fraction of its initial_lr, as OneCycleLR sets them. {ADVICE}"
            )
    arguments = {
        "pct_start": (phases[0]["end_step"] + 1) / saved["total_steps"],
        "three_phase": len(phases) == 3,
        "anneal_strategy": saved["_anneal_func_type"],
        "div_factor": peak / start,
        "final_div_factor": start / end,
    }
    for name in lists:
        arguments[name] = each([group[name] for group in groups])
    return arguments


def _check_needs(needed: Sequence[str], holders: Sequence[Mapping[str, Any]], what: str, name: str) -> None:
    in_all = set(needed).intersection(*holders)
    if missing := [key for key in needed if key not in in_all]:
        raise ValueError(f"{listing(missing)} is missing from {what}; expected what {name} keeps. {ADVICE}")


def _check_cycled_option(saved: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> None:
    has_betas = "betas" in groups[0]
    if saved["cycle_momentum"] and saved.get("use_beta1", has_betas) != has_betas:
        raise ValueError(f"The scheduler's use_beta1 is {not has_betas}, as for another optimizer. {ADVICE}")


def _check_phases(saved: Mapping[str, Any]) -> None:
    """Ours has the phases that torch's constructor makes, and no others."""
    phases = saved["_schedule_phases"]
    expected = []
    if len(phases) in _PHASES:
        rise = phases[0].get("end_step", 0)
        ends = [*(rise, 2 * rise)[: len(phases) - 1], saved["total_steps"] - 1]
        keys = ("start_lr", "end_lr", "start_momentum", "end_momentum", "end_step")
        for names, end in zip(_PHASES[len(phases)], ends, strict=True):
            expected.append(dict(zip(keys, (*names, round(end, 6)), strict=True)))
    if not expected or [{**p, "end_step": round(p.get("end_step", -1), 6)} for p in phases] != expected:
        raise ValueError(
            f"The scheduler's _schedule_phases are {phases}; expected those that OneCycleLR makes for "
            f"total_steps={saved['total_steps']}. {ADVICE}"
        )
