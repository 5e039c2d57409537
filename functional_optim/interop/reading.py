"""From PyTorch to JAX."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any, Literal, TypeAlias, overload

import jax

from functional_optim.base.paths import flatten
from functional_optim.base.types import PyTree, Slots
from functional_optim.engine.optimizer import Optimizer, config_of
from functional_optim.engine.options import one_of
from functional_optim.engine.resolution import resolve
from functional_optim.engine.rule import Coefficients, Rule
from functional_optim.engine.schedule import Scheduler
from functional_optim.engine.state import State
from functional_optim.interop.layouts.layout import Layout, filled, layout_or_flat, mapping_of
from functional_optim.interop.layouts.tensor_mapping import TensorMap
from functional_optim.interop.lbfgs_history import is_lbfgs, read_lbfgs
from functional_optim.interop.opacus_runs import check_reads_as_plain, sign_of_opacus
from functional_optim.interop.refusals import Ignore
from functional_optim.interop.schedules.pairing import scheduler_of_each
from functional_optim.interop.schedules.reading import (
    ReadSchedules,
    Request,
    check_needs_no_scheduler,
    check_schedulers_act_alone,
    first_rate,
)
from functional_optim.interop.schedules.timetable import Timetable
from functional_optim.interop.state.extras import check_nothing_else_acts
from functional_optim.interop.state.optimizer_building import Blueprint
from functional_optim.interop.state.optimizer_options import ENGINE_OPTIONS, translate
from functional_optim.interop.state.optimizer_state import read_state
from functional_optim.interop.state.param_groups import (
    TorchGroup,
    for_each_optimizer,
    groups_of,
    identify,
    trained_of,
)
from functional_optim.interop.state.slice_entries import SliceEntries, current_options
from functional_optim.interop.tensors import in_place_of
from functional_optim.interop.ties import Tied, check_no_overlap, check_ties_are_known, tied_weights
from functional_optim.interop.torch_optimizers import Constructor
from functional_optim.interop.torch_types import Each, Model, OptimizerSources, SchedulerSource
from functional_optim.quasi_newton.iteration import LBFGSState
from functional_optim.quasi_newton.optimizer import LBFGS, lbfgs
from functional_optim.schedulers.arguments import optional, steps

Schedulers: TypeAlias = "Each[SchedulerSource | Scheduler] | EllipsisType | None"


class Untrained(Rule):
    """A rule that changes nothing. Pickled optimizers may hold it, for the leaves that are now `frozen=`."""

    def update(
        self, param: jax.Array, grad: jax.Array, slots: Slots, c: Coefficients
    ) -> tuple[jax.Array, Slots]:
        return param, slots


@overload
def from_torch(
    model: Model,
    optimizer: OptimizerSources,
    scheduler: Schedulers = ...,
    *,
    constructor: Callable[..., LBFGS],
    **options: Any,
) -> tuple[PyTree, LBFGS, LBFGSState]: ...


@overload
def from_torch(
    model: Model,
    optimizer: OptimizerSources,
    scheduler: Schedulers = ...,
    *,
    layout: Layout | None = None,
    param_names: Sequence[str] | None = None,
    constructor: Each[Constructor] | None = None,
    interval: Each[Literal["step", "epoch"]] | None = None,
    steps_per_epoch: Each[int] | None = None,
    scheduler_stride: Each[int] | None = None,
    count: int | None = None,
    tied: Tied = None,
    private: Literal[False] | None = None,
    ignore: Ignore = (),
    **options: Any,
) -> tuple[PyTree, Optimizer, State]: ...


def from_torch(
    model: Model,
    optimizer: OptimizerSources,
    scheduler: Schedulers = ...,
    *,
    layout: Layout | None = None,
    param_names: Sequence[str] | None = None,
    constructor: Each[Constructor] | Callable[..., LBFGS] | None = None,
    interval: Each[Literal["step", "epoch"]] | None = None,
    steps_per_epoch: Each[int] | None = None,
    scheduler_stride: Each[int] | None = None,
    count: int | None = None,
    tied: Tied = None,
    private: Literal[False] | None = None,
    ignore: Ignore = (),
    **options: Any,
) -> tuple[PyTree, Optimizer | LBFGS, State | LBFGSState]:
    """Returns the parameters, optimizer and state with which JAX continues a torch run.

    Every array is a copy. What could be read in more than one way is an error that names the argument to add.
    torch's LBFGS gives an `fo.LBFGS` and its state, and any other optimizer an `fo.Optimizer` and its state.

    Args:
        model: A `torch.nn.Module`, or its `state_dict()`.
        optimizer: Its optimizer, the optimizer's `state_dict()`, or a list or a dict of those that share
            the model. `scheduler`, `constructor`, `interval`, `steps_per_epoch` and `scheduler_stride` may
            then be a list or a dict too, with an entry or `None` for each optimizer.
        scheduler: Its scheduler, the scheduler's `state_dict()`, or the same schedule from `fo.schedulers`.
            It is required if the optimizer has had one. `None` keeps the current rates.
        layout: The JAX tree. By default, a flat dict under the names of `named_parameters()`.
        param_names: The name for each id of a state dict that has none, group after group.
        constructor: The constructor to use, such as `fo.adamw`, if the source does not show which it is.
            For LBFGS, `fo.lbfgs` is never required, but it tells a type checker what is returned.
        interval: Whether the torch scheduler was stepped with each `"step"` or each `"epoch"`. After
            `"epoch"`, end each epoch with `state = opt.step_scheduler(state)`.
        steps_per_epoch: Means `interval="epoch"`, with epochs that end by themselves after so many steps.
        scheduler_stride: How many steps the torch scheduler takes with each of the optimizer's. Accelerate
            takes one for each process.
        count: The steps so far. By default, the scheduler's position or else the largest step count.
        tied: For a state dict that holds a tied weight as two copies, the original's name under the copy's.
        private: `False` reads a run of Opacus as a plain one, with no clipping and no noise. Otherwise such
            a run is refused; `from_checkpoint` keeps it private.
        ignore: What the run may go on without, under the names that the errors give, such as `"hooks"`.
        **options: Arguments for the constructor, such as `max_grad_norm=1.0`. One that torch has too, such
            as `lr=`, replaces its value in every group. A function does so only where the groups have one
            value; otherwise give a list, with an entry for each group.
            `frozen=` adds to what torch does not train, and
            `frozen=None` also trains the optimizer's parameters that have `requires_grad=False`.

    Examples:
        >>> import torch
        >>> from functional_optim import interop
        >>> model = torch.nn.Linear(2, 1)
        >>> params, opt, state = interop.from_torch(model, torch.optim.AdamW(model.parameters()))
        >>> sorted(params)
        ['bias', 'weight']
    """
    if "groups" in options:
        raise TypeError("from_torch takes no groups; they are those of the torch optimizer.")
    count = optional(steps(0))("count", count)
    weights, groups = tied_weights(model, tied), groups_of(optimizer)
    check_reads_as_plain(sign_of_opacus(model, groups), private)
    timing = {"interval": interval, "steps_per_epoch": steps_per_epoch, "scheduler_stride": scheduler_stride}
    requests = _requests(optimizer, groups, scheduler, timing, options)
    check_schedulers_act_alone(requests, groups, ignore)
    if is_lbfgs(groups) or constructor is lbfgs:
        return read_lbfgs(model, weights, groups, layout, param_names, requests[0], count, options, ignore)
    options = _with_masters(groups, options)
    kinds = translate(groups, for_each_optimizer("constructor", constructor, optimizer), options, ignore)
    held = identify(groups, weights, param_names)
    check_nothing_else_acts(groups, ignore)
    check_no_overlap(model, weights, trained_of(held, options))
    layout = layout_or_flat(layout, weights)
    mapping = mapping_of(layout, weights)
    mapping.check_covers(held)
    check_ties_are_known(mapping.holders, held)
    params = filled(layout, mapping)

    for group, (_, group_options) in zip(groups, kinds, strict=True):
        if "lr" in group_options and "lr" not in options:
            group_options["lr"] = first_rate(requests[group.place], group, group_options["lr"])
    engine = {name: options[name] for name in options.keys() & ENGINE_OPTIONS}
    blueprint = Blueprint(mapping, flatten(params), trained_of(held, options), kinds, engine)
    schedule = ReadSchedules(requests, groups, [part.origins for part in blueprint.parts], count, options)
    opt = blueprint.build(kinds, schedule.scheduler)
    slices = SliceEntries(resolve(config_of(opt), params))
    slices.check_same_step(mapping)

    state = read_state(opt, params, groups, mapping, slices)
    state = state._replace(count=in_place_of(state.count, schedule.count))
    if schedule.scheduler is not None:
        unscheduled = config_of(opt).unscheduled(state.count)
        state = state._replace(scheduler=schedule.state(state.scheduler, unscheduled, state.count))
    if schedule.is_comparable:
        _check_rates(schedule, state, groups, mapping, slices)
    return params, opt, state


def _requests(
    optimizer: OptimizerSources,
    groups: Sequence[TorchGroup],
    scheduler: Schedulers,
    timing: Mapping[str, Any],
    options: Mapping[str, Any],
) -> list[Request]:
    """What the arguments say about each optimizer's schedule."""
    each = [for_each_optimizer(name, value, optimizer) for name, value in timing.items()]
    schedulers = scheduler_of_each(scheduler, optimizer)
    check_needs_no_scheduler([group for group in groups if schedulers[group.place] is ...], options)
    requests = []
    for source, interval, length, stride in zip(schedulers, *each, strict=True):
        if not isinstance(interval, Timetable):  # which from_checkpoint makes for a Lightning file
            one_of(None, "step", "epoch")("interval", interval)
        if length is not None and interval == "step":
            raise ValueError('steps_per_epoch is for a scheduler that counts epochs, but interval is "step".')
        stride = optional(steps(1))("scheduler_stride", stride)
        requests.append(Request(None if source is ... else source, interval, length, stride))
    return requests


def _with_masters(groups: Sequence[TorchGroup], options: dict[str, Any]) -> dict[str, Any]:
    """Turns master weights on if Apex has them, unless the caller has said otherwise."""
    if not any(getattr(group.source, "master_weights", False) for group in groups):
        return options
    if options.get("master_weights") == "compact":
        raise ValueError(
            'master_weights is "compact", and the torch optimizer has float32 masters; expected True. Change '
            "the storage afterwards, with opt.convert."
        )
    return {"master_weights": True, **options}


def _check_rates(
    schedule: ReadSchedules,
    state: State,
    groups: Sequence[TorchGroup],
    mapping: TensorMap,
    slices: SliceEntries,
) -> None:
    options = current_options(slices.resolved, state)
    for index, group in enumerate(groups):
        links = (link for weight in group.weights for link, _ in mapping.holders[weight])
        for owner, link in {slices.owner(link): link for link in links}.items():
            if owner is not None:
                schedule.check_rate(slices.options(link, options[owner]), index)
