"""A torch scheduler or its state dict: which class it is, what it holds, and how far it has come."""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from functional_optim import schedulers
from functional_optim.base.messages import describe, listing
from functional_optim.engine.schedule import Scheduler
from functional_optim.interop.torch_types import LiveScheduler, SchedulerSource
from functional_optim.interop.weights import class_names

PLATEAU_FIELDS = ("best", "cooldown_counter", "last_epoch", "num_bad_epochs")
ADVICE = "Pass scheduler= the same schedule from fo.schedulers, or None to keep the current rate."

_MODULES = ("torch.optim.lr_scheduler", "torch.optim.swa_utils")
_POSITION = ("base_lrs", "last_epoch")
# A state dict does not name its class. It is that of the class whose keys it has, all of them and no others.
_KEYS = {
    "SequentialLR": {"_milestones", "_schedulers", "last_epoch"},
    "ChainedScheduler": {"_schedulers"},
    "LambdaLR": {*_POSITION, "lr_lambdas"},
    "SWALR": {*_POSITION, "anneal_epochs", "_anneal_strategy", "_step_count"},
    "ReduceLROnPlateau": {
        *PLATEAU_FIELDS,
        *("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lrs", "eps"),
    },
    "OneCycleLR": {*_POSITION, "total_steps", "_schedule_phases", "_anneal_func_type", "cycle_momentum"},
    "CyclicLR": {
        *_POSITION,
        *("max_lrs", "total_size", "step_ratio", "mode", "gamma", "scale_mode", "cycle_momentum"),
    },
    "CosineAnnealingWarmRestarts": {*_POSITION, "T_0", "T_mult", "T_i", "T_cur", "eta_min"},
    "CosineAnnealingLR": {*_POSITION, "T_max", "eta_min"},
    "PolynomialLR": {*_POSITION, "total_iters", "power"},
    "LinearLR": {*_POSITION, "start_factor", "end_factor", "total_iters"},
    "ConstantLR": {*_POSITION, "factor", "total_iters"},
    "MultiStepLR": {*_POSITION, "milestones", "gamma"},
    "StepLR": {*_POSITION, "step_size", "gamma"},
    "ExponentialLR": {*_POSITION, "gamma"},
}
# What some releases or some arguments add.
_OPTIONAL = {
    "ReduceLROnPlateau": {"mode_worse", "default_min_lr"},
    "OneCycleLR": {"use_beta1"},
    "CyclicLR": {"use_beta1", "base_momentums", "max_momentums", "_scale_fn_custom"},
}
_BOOKKEEPING = {"_last_lr", "_step_count", "_is_initial", "_get_lr_called_within_step", "verbose"}


@dataclasses.dataclass(frozen=True)
class Resumed:
    """A schedule that the user gave, at the position in a checkpoint's state dict."""

    scheduler: LiveScheduler | Scheduler
    saved: dict[str, Any]


AnyScheduler: TypeAlias = "SchedulerSource | Scheduler | Resumed"


def is_scheduler_state(node: object) -> bool:
    """Whether `node` looks like the state dict of one of torch's schedulers, or of a subclass."""
    return isinstance(node, Mapping) and bool(
        node.keys() & {"_last_lr", "_schedulers"} or node.keys() >= set(_POSITION)
    )


def _inner(scheduler: Any) -> LiveScheduler:
    return scheduler.scheduler if "AcceleratedScheduler" in class_names(scheduler) else scheduler


def fields(scheduler: SchedulerSource) -> dict[str, Any]:
    """The attributes of a torch scheduler, which are also the items of its state dict; not a copy."""
    if isinstance(scheduler, dict):
        return scheduler
    scheduler = _inner(scheduler)
    if not hasattr(scheduler, "optimizer"):
        raise TypeError(
            f"scheduler is {describe(scheduler)}; expected a torch scheduler, its state_dict(), or one of "
            "fo.schedulers."
        )
    return vars(scheduler)


def declared_stride(scheduler: Any) -> int:
    """How many steps one call of a live scheduler's `step` takes. Accelerate takes one for each process."""
    if "AcceleratedScheduler" not in class_names(scheduler):
        return 1
    from accelerate import PartialState

    return (
        PartialState().num_processes if scheduler.step_with_optimizer and not scheduler.split_batches else 1
    )


def is_plateau(scheduler: AnyScheduler) -> bool:
    """Whether a scheduler, torch's or ours, follows a metric."""
    scheduler = scheduler.scheduler if isinstance(scheduler, Resumed) else scheduler
    if isinstance(scheduler, Scheduler):
        return scheduler.takes_metric
    return "num_bad_epochs" in fields(scheduler) or "min_lrs" in fields(scheduler)


def is_swalr(scheduler: AnyScheduler | None) -> bool:
    """Whether a scheduler is torch's `SWALR`, or its state dict."""
    return not isinstance(scheduler, Scheduler | Resumed | None) and "anneal_epochs" in fields(scheduler)


def class_name(scheduler: SchedulerSource) -> str:
    """The name of the class of torch's that a scheduler is. Raises for any other."""
    saved = fields(scheduler)
    if not isinstance(scheduler, dict):
        for kind in type(_inner(scheduler)).__mro__:
            if kind.__module__ in _MODULES and hasattr(schedulers, kind.__name__):
                return kind.__name__
            if vars(kind).keys() & {"get_lr", "step", "_update_lr"}:
                break
        live_name = type(_inner(scheduler)).__name__
        raise ValueError(f"The scheduler is a {live_name}; expected one of torch's own. {ADVICE}")
    if saved.keys() - _BOOKKEEPING == set(_POSITION):
        return "LambdaLR"  # torch.distributed.checkpoint drops the empty dict that stands for a function

    def extra(name: str) -> set[str]:
        return saved.keys() - _KEYS[name] - _OPTIONAL.get(name, set()) - _BOOKKEEPING

    name = min(_KEYS, key=lambda name: (len(extra(name)), len(_KEYS[name] - saved.keys())))
    problems = []
    if missing := sorted(_KEYS[name] - saved.keys()):
        problems.append(f"lacks {listing(missing)}")
    if extra(name):
        problems.append(f"also holds {listing(sorted(extra(name), key=str))}")
    if problems:
        raise ValueError(
            f"The scheduler's state fits none of torch's. It is nearest to {name}, but "
            f"{' and '.join(problems)}. {ADVICE}"
        )
    return name


def position(scheduler: SchedulerSource) -> int:
    """How often a torch scheduler has been stepped."""
    saved = fields(scheduler)
    if "last_epoch" not in saved and saved.get("_schedulers"):
        return position(saved["_schedulers"][0])
    # SWALR follows _step_count, and Lightning gives it an unrelated last_epoch.
    key, first = ("_step_count", 1) if is_swalr(saved) else ("last_epoch", 0)
    if not isinstance(saved.get(key), int) or saved[key] < first:
        raise ValueError(
            f"The scheduler's {key} is {saved.get(key)!r}; expected a count. Pass scheduler=None to keep the "
            "current rate, or count= with a schedule from fo.schedulers."
        )
    return saved[key] - first


class Counters(NamedTuple):
    """A scheduler's fields, and the values that its counters should have."""

    fields: dict[str, Any]
    expected: dict[str, Any]
    is_running: bool


def counters_at(
    scheduler: SchedulerSource, index: int, lead: int = 0, is_running: bool = True
) -> Iterator[Counters]:
    """Yields a scheduler and each of its parts, with the counters that `index` calls of `step` leave.

    Args:
        scheduler: The scheduler or its state dict.
        index: The position, or -1 for a part of a `SequentialLR` that still waits for its turn.
        lead: How far torch's index is ahead, for a `SequentialLR` that is the first part of another.
        is_running: Whether it is this scheduler's turn.
    """
    saved = fields(scheduler)
    expected: dict[str, Any] = {}
    if "_milestones" in saved:
        expected["last_epoch"] = index + lead
        starts = [0, *(max(milestone - lead, 0) for milestone in saved["_milestones"]), math.inf]
        first = bisect.bisect_right(saved["_milestones"], lead)
        for i, part in enumerate(saved["_schedulers"]):
            reached = int(max(min(index, starts[i + 1] - 1) - starts[i], -1))
            has_turn = is_running and starts[i] <= index < starts[i + 1]
            yield from counters_at(part, reached, lead + 1 if i == first else 0, has_turn)
    elif "_schedulers" in saved:
        for part in saved["_schedulers"]:
            yield from counters_at(part, index, lead, is_running)
    else:
        expected |= {"last_epoch": index, "_step_count": max(index, 0) + 1}
        if "T_cur" in saved:
            length, within = saved["T_0"], max(index, 0)
            while saved["T_mult"] > 1 and within >= length:
                length, within = length * saved["T_mult"], within - length
            expected |= {"T_i": length, "T_cur": within % length}
    yield Counters(saved, expected, is_running)
