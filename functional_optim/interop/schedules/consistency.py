"""Checking a torch scheduler against itself and against its groups.

We compute a rate from the first rate and the position. torch keeps more than those, and goes by all of it. So
whatever else it keeps must be what the two give.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from functional_optim.engine.options import Options
from functional_optim.interop.schedules import torch_schedulers
from functional_optim.interop.schedules.torch_schedulers import ADVICE
from functional_optim.interop.state.optimizer_options import plain
from functional_optim.interop.torch_types import SchedulerSource


def check_is_consistent(scheduler: SchedulerSource, groups: Sequence[Mapping[str, Any]]) -> None:
    """Raises if torch would go on in another way than from `initial_lr` and the scheduler's position."""
    if any("initial_lr" not in group for group in groups):
        raise ValueError(
            "A group of the optimizer has no 'initial_lr', so this scheduler has not been driving it; "
            "expected the optimizer's own. Pass that as scheduler=, or scheduler=None if it has none."
        )
    if torch_schedulers.is_swalr(scheduler):  # it goes on from the current rate, whatever came before
        return
    first_rates = tuple(plain(group["initial_lr"]) for group in groups)
    for saved, expected, is_running in torch_schedulers.counters_at(
        scheduler, torch_schedulers.position(scheduler)
    ):
        if "max_lrs" not in saved and plain(saved.get("base_lrs", first_rates)) != first_rates:
            raise ValueError(
                f"The scheduler's base_lrs are {plain(saved['base_lrs'])}; expected the groups' initial_lr, "
                f"{first_rates}. {ADVICE}"
            )
        if saved.get("_is_initial"):
            raise ValueError(f"The scheduler's _is_initial is set, so it would repeat its rate. {ADVICE}")
        if is_running and saved.get("last_epoch") != expected.get("last_epoch"):
            raise ValueError(
                f"A part of the scheduler has the last_epoch {saved.get('last_epoch')!r}; expected "
                f"{expected.get('last_epoch')}, from the whole's position and any _milestones. {ADVICE}"
            )
        if is_running and "T_cur" in saved:
            _check_restarts(saved, expected)


def _check_restarts(saved: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    start = "Pass scheduler=fo.schedulers.CosineAnnealingWarmRestarts"
    rest = f"T_mult={saved['T_mult']}, eta_min={saved['eta_min']}"
    if not isinstance(saved["T_cur"], int):  # only step(epoch) leaves a float
        raise ValueError(
            f"The scheduler's T_cur is {saved['T_cur']!r}, so it is stepped with an epoch, which may have a "
            f"fraction. {start}(T_0={saved['T_0']} * steps_per_epoch, {rest}), which counts steps, and "
            "count=."
        )
    if (saved["T_cur"], saved["T_i"]) != (expected["T_cur"], expected["T_i"]):
        raise ValueError(
            f"The scheduler's T_cur and T_i are {saved['T_cur']} and {saved['T_i']}; expected "
            f"{expected['T_cur']} and {expected['T_i']}, from its T_0, T_mult and last_epoch. "
            f"{start}(T_0={saved['T_i']}, {rest}) and count={saved['T_cur']}."
        )


def check_agreement(ours: Options, theirs: Options, where: str, advice: str) -> None:
    """Raises unless the options that schedulers move are equal, up to single precision."""
    for name in ("lr", "momentum", "betas"):
        if name in ours and name in theirs:
            our_value, their_value = (
                plain(x[name][0] if name == "betas" else x[name]) for x in (ours, theirs)
            )
            floor = 1e-7 * plain(theirs.get("initial_lr", 0.0))
            if not math.isclose(our_value, their_value, rel_tol=1e-5, abs_tol=floor):
                raise ValueError(
                    f"{where}, {name} is {our_value:.8g} in JAX and {their_value:.8g} in torch. {advice}"
                )
