"""Moving a torch scheduler, or its state dict, to the position of a JAX run."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from functional_optim.base.types import Hyperparameter
from functional_optim.engine.group_schedules import GroupSchedulers
from functional_optim.engine.options import Options
from functional_optim.engine.schedule import Scheduler
from functional_optim.interop.layouts.tensor_mapping import Write
from functional_optim.interop.schedules import torch_schedulers, translation
from functional_optim.interop.schedules.consistency import check_agreement
from functional_optim.interop.schedules.pairing import have_had_one
from functional_optim.interop.schedules.strided import Paced
from functional_optim.interop.state.optimizer_options import plain
from functional_optim.interop.state.optimizer_state import like
from functional_optim.interop.state.param_groups import TorchGroup
from functional_optim.interop.torch_types import SchedulerSource, Tensor
from functional_optim.schedulers import CyclicLR, OneCycleLR, PerEpoch, ReduceLROnPlateau
from functional_optim.schedulers.curve import Curve


class Running(NamedTuple):
    """One of our schedulers, or none, with the run's count and the scheduler's state."""

    scheduler: Scheduler | None
    steps: int
    state: Mapping[str, jax.Array]

    def of_members(self, members: Sequence[int]) -> Running:
        """The scheduler that governs these members, which stand for the groups of one torch optimizer."""
        if not isinstance(self.scheduler, GroupSchedulers):
            return self
        shares = [self.scheduler.share(part) for part in sorted(set(map(self.scheduler.part_of, members)))]
        schedulers = {None if share is None else share.scheduler for share in shares}
        if len(schedulers) > 1:
            raise ValueError(
                f"The groups of one torch optimizer have the schedulers {schedulers} in JAX; expected one. "
                "Make a torch optimizer for each, or pass scheduler=None to write only the current rates."
            )
        if not shares or shares[0] is None:
            return Running(None, self.steps, {})
        return Running(shares[0].scheduler, self.steps, shares[0].state_in(self.state))


def check_has_no_schedule(ours: Scheduler | None, groups: Sequence[TorchGroup]) -> None:
    """For a call that was given no torch scheduler: raises if either side has a scheduler."""
    if ours is not None or any(have_had_one(groups)):
        side = "The torch optimizer has had a scheduler" if ours is None else f"The optimizer has {ours!r}"
        raise ValueError(
            f"{side}, and no torch scheduler was passed or found, so torch would not go on at the run's "
            "position. Pass it as scheduler=, or scheduler=None to write only the current rate."
        )


def scheduler_writes(
    running: Running,
    theirs: SchedulerSource,
    groups: Sequence[TorchGroup],
    first_rates: Sequence[Hyperparameter | None],
    current: Sequence[Options],
) -> list[Write]:
    """Prepares to move torch's scheduler to where ours is. Raises if the two schedules differ there.

    Args:
        running: Our scheduler.
        theirs: torch's scheduler, or its state dict.
        groups: torch's groups.
        first_rates: For each of them, our `lr` before the scheduler acts, or `None` if we train none of it.
        current: For each of them, the options of our next step.
    """
    their_fields: dict[str, Any] = torch_schedulers.fields(theirs)
    ours, index, state = running
    rates = [
        like(g.options["lr"], new.get("lr", plain(g.options["lr"])))
        for g, new in zip(groups, current, strict=True)
    ]
    if isinstance(ours, ReduceLROnPlateau) != torch_schedulers.is_plateau(theirs):
        raise ValueError(f"The optimizer's scheduler is {ours!r}, and torch's is of another kind.")
    if isinstance(ours, ReduceLROnPlateau):
        torch_schedulers.class_name(theirs)  # raises for another library's
        fields = {name: plain(state[name]) for name in torch_schedulers.PLATEAU_FIELDS}
        return [functools.partial(their_fields.update, fields, _last_lr=rates)]

    if isinstance(ours, Paced):
        index = int(ours.position(index))
        ours = ours.scheduler
    if isinstance(ours, PerEpoch):
        index = index // ours.steps_per_epoch if ours.steps_per_epoch else int(state["epoch"])
        ours = ours.scheduler
    index += ours.start if isinstance(ours, Curve) else 0
    starts_at_lr = ours is not None and not isinstance(ours, CyclicLR | OneCycleLR)
    bases = []
    for group, lr in zip(groups, first_rates, strict=True):
        base = group.options.get("initial_lr", group.options["lr"])
        bases.append(like(base, plain(lr)) if starts_at_lr and lr is not None and not callable(lr) else base)
    _check_same_schedule(theirs, index, groups, bases, current)
    writes: list[Write] = []
    for part, counters, _ in torch_schedulers.counters_at(theirs, index):
        lists = {
            name: list(each) for name, each in (("_last_lr", rates), ("base_lrs", bases)) if name in part
        }
        writes.append(functools.partial(part.update, counters | lists))
    return writes + [
        functools.partial(g.options.update, initial_lr=x) for g, x in zip(groups, bases, strict=True)
    ]


def _check_same_schedule(
    scheduler: SchedulerSource,
    index: int,
    groups: Sequence[TorchGroup],
    bases: Sequence[float | Tensor],
    current: Sequence[Options],
) -> None:
    """Raises if torch's schedule, at our position, does not give our rates."""
    indices = range(len(groups))
    try:
        theirs = translation.convert(scheduler, [group.options for group in groups], [[i] for i in indices])
    except translation.FunctionNotSaved:
        return
    options = [{**new, "lr": plain(base)} for new, base in zip(current, bases, strict=True)]
    moved = theirs.overrides(options, indices, jnp.asarray(index, jnp.int32), theirs.init(options))
    for i in indices:
        check_agreement(
            current[i],
            {**moved[i], "initial_lr": bases[i]},
            f"In group {i} at the scheduler's position {index}",
            "Make the torch scheduler with the same arguments, "
            "or pass scheduler=None to write only the rate.",
        )
