"""From PyTorch to JAX."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from functional_optim.base.messages import listing
from functional_optim.base.paths import PyTree, flatten
from functional_optim.engine.optimizer import Optimizer, config_of
from functional_optim.engine.options import one_of
from functional_optim.engine.resolution import resolve
from functional_optim.engine.rule import Rule, Slots
from functional_optim.engine.schedule import Scheduler
from functional_optim.engine.state import State
from functional_optim.interop import schedules
from functional_optim.interop.layout import Layout, filled, layout_or_flat, mapping_of
from functional_optim.interop.lbfgs_history import is_lbfgs, read_lbfgs
from functional_optim.interop.optimizer_building import Blueprint, Part
from functional_optim.interop.optimizer_options import ENGINE_OPTIONS, plain, translate
from functional_optim.interop.optimizer_state import read_state, steps_of
from functional_optim.interop.param_groups import TorchGroup, as_list, groups_of, identify
from functional_optim.interop.slice_entries import SliceEntries, current_options
from functional_optim.interop.tensor_mapping import TensorMap
from functional_optim.interop.tensors import in_place_of
from functional_optim.interop.ties import Tied, doubt_about_ties, tied_weights
from functional_optim.interop.torch_optimizers import Constructor
from functional_optim.interop.weights import class_names
from functional_optim.schedulers import PerEpoch, ReduceLROnPlateau
from functional_optim.schedulers.curve import Curve


class Untrained(Rule):
    """A rule that changes nothing. Pickled optimizers may hold it, for the leaves that are now `frozen=`."""

    def update(self, param: jax.Array, grad: jax.Array, slots: Slots, c: Any) -> tuple[jax.Array, Slots]:
        return param, slots


def from_torch(
    model: Any,
    optimizer: Any,
    scheduler: Any = None,
    *,
    layout: Layout | None = None,
    param_names: Sequence[str] | None = None,
    constructor: Constructor | None = None,
    interval: Literal["step", "epoch"] | None = None,
    steps_per_epoch: int | None = None,
    count: int | None = None,
    tied: Tied = None,
    **options: Any,
) -> tuple[PyTree, Any, Any]:
    """Returns the parameters, optimizer and state with which JAX continues a torch run.

    Every array is a copy. What could be read in more than one way is an error that names the argument to add.
    torch's LBFGS gives an `fo.LBFGS` and its state, and any other optimizer an `fo.Optimizer` and its state.

    Args:
        model: A `torch.nn.Module`, or its `state_dict()`.
        optimizer: Its optimizer, the optimizer's `state_dict()`, or a list of those that share the model.
        scheduler: Its scheduler, the scheduler's `state_dict()`, or the same schedule from `fo.schedulers`.
        layout: The JAX tree. By default, a flat dict under the names of `named_parameters()`.
        param_names: The name for each id of a state dict that has none, group after group.
        constructor: Ours for this optimizer, such as `fo.adamw`, where the source does not tell.
        interval: Whether the torch scheduler was stepped with each `"step"` or each `"epoch"`. After
            `"epoch"`, end each epoch with `state = opt.step_scheduler(state)`.
        steps_per_epoch: Means `interval="epoch"`, with epochs that end by themselves after so many steps.
        count: The steps so far. By default, the scheduler's position or else the largest step count.
        tied: For a state dict that holds a tied weight as two copies, the original's name under the copy's.
        **options: Arguments for the constructor, such as `max_grad_norm=1.0`. One that torch has too, such
            as `lr=`, replaces its value in every group.

    Examples:
        >>> import torch
        >>> from functional_optim import interop
        >>> model = torch.nn.Linear(2, 1)
        >>> params, opt, state = interop.from_torch(model, torch.optim.AdamW(model.parameters()))
        >>> sorted(params)
        ['bias', 'weight']
    """
    one_of(None, "step", "epoch")("interval", interval)
    if "groups" in options:
        raise TypeError("from_torch takes no groups; they are those of the torch optimizer.")
    if count is not None and not (isinstance(count, int) and 0 <= count < 2**31):
        raise ValueError(f"count is {count!r}; expected a number of steps.")
    if steps_per_epoch is not None and interval == "step":
        raise ValueError('steps_per_epoch is for a scheduler that counts epochs, but interval is "step".')
    weights, groups = tied_weights(model, tied), groups_of(optimizer)
    if is_lbfgs(groups):
        return read_lbfgs(weights, groups, scheduler, layout, param_names, count, options)
    kinds = translate(groups, constructor, options)
    held = identify(groups, weights, param_names)
    layout = layout_or_flat(layout, weights)
    mapping = mapping_of(layout, weights)
    mapping.check_covers(held)
    params = filled(layout, mapping)

    if scheduler is not None and not schedules.is_plateau(scheduler) and "lr" not in options:
        for group, (_, own) in zip(groups, kinds, strict=True):
            own["lr"] = schedules.first_rate(scheduler, group.options, own["lr"])
    engine = {name: options[name] for name in options.keys() & ENGINE_OPTIONS}
    blueprint = Blueprint(mapping, flatten(params), held, kinds, engine)
    scheduler, saved = _schedule(scheduler, groups, blueprint.parts, interval, steps_per_epoch)
    scheduler = schedules.with_swa_start(scheduler, saved, _largest_step(groups) if count is None else count)
    opt = blueprint.build(kinds, scheduler)
    slices = SliceEntries(resolve(config_of(opt), params))
    slices.check_same_step(mapping)

    state = read_state(opt, params, groups, mapping, slices)
    state = _positioned(opt, state, saved, _count(opt, groups, saved, options) if count is None else count)
    if scheduler is not None and not options.keys() & {"lr", "momentum", "betas"}:
        _check_rates(state, groups, mapping, slices)

    doubts = [doubt_about_ties(model, tied, list(mapping.holders), held), _doubt_about_privacy(optimizer)]
    if scheduler is None and "lr" not in options and any("initial_lr" in g.options for g in groups):
        doubts.append(
            "The torch optimizer has had a scheduler, and none was passed: its current lr stays constant."
        )
    idle = [w.name for w in held if w.requires_grad is False and slices.member(mapping.holders[w][0][0])]
    if idle and "frozen" not in options:
        doubts.append(
            f"{listing(idle, most=3)} have requires_grad=False, but the torch optimizer holds them, so in "
            "JAX they train. Name them in frozen=, or pass frozen=None and use fo.freeze on their gradients."
        )
    for doubt in filter(None, doubts):
        warnings.warn(doubt, stacklevel=2)
    return params, opt, state


def _doubt_about_privacy(optimizer: Any) -> str | None:
    if not any("DPOptimizer" in class_names(each) for each in as_list(optimizer)):
        return None
    return (
        "The optimizer is Opacus', and what is returned is not private. To carry the privacy budget, save "
        "the run with PrivacyEngine.save_checkpoint, and pass private= to from_checkpoint."
    )


def _check_rates(
    state: State, groups: Sequence[TorchGroup], mapping: TensorMap, slices: SliceEntries
) -> None:
    options, count = current_options(slices.resolved, state), int(state.count)
    for index, group in enumerate(groups):
        links = (link for weight in group.weights for link, _ in mapping.holders[weight])
        for owner, link in {slices.owner(link): link for link in links}.items():
            if owner is not None and "initial_lr" in group.options:
                schedules.check_agreement(
                    slices.options(link, options[owner]),
                    group.options,
                    f"In group {index} at count {count}",
                    "Either the schedule or its position is another, or something else has changed the rate.",
                )


def _largest_step(groups: Sequence[TorchGroup]) -> int:
    return max(step for group in groups for step in steps_of(group))


def _schedule(
    given: Any, groups: Sequence[TorchGroup], parts: Sequence[Part], interval: str | None, length: int | None
) -> tuple[Scheduler | None, Any]:
    """Returns our scheduler, and the torch scheduler or state dict that holds its position, if any does."""
    given, saved = given if isinstance(given, schedules.Resumed) else (given, given)
    interval = interval if length is None else "epoch"
    if given is None or isinstance(given, Scheduler):
        saved = None if saved is given else saved
        if interval == "epoch" and isinstance(given, Curve) and not isinstance(given, PerEpoch):
            return PerEpoch(given, length), saved
        return given, saved
    schedules.check_drives(given, groups, " For several optimizers, pass one of fo.schedulers.")
    ours: Any = schedules.convert(given, [g.options for g in groups], [part.origins for part in parts])
    if isinstance(ours, ReduceLROnPlateau):
        return ours, saved
    index, steps = schedules.position(saved), _largest_step(groups)
    counted = any(group.record.keeps_steps for group in groups)
    if interval is None and (index < steps or (index and not counted)):
        evidence = f"the optimizer {steps} times" if counted else "this optimizer does not count its steps"
        raise ValueError(
            f"The scheduler has been stepped {index} times and {evidence}. Say when the scheduler is "
            'stepped: interval="step" or interval="epoch".'
        )
    return PerEpoch(ours, length) if interval == "epoch" else ours, saved


def _count(opt: Optimizer, groups: Sequence[TorchGroup], saved: Any, options: Mapping[str, Any]) -> int:
    scheduler: Any = config_of(opt).scheduler
    follows = scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau)
    if follows and saved is not None and not isinstance(scheduler, PerEpoch):
        return max(schedules.position(saved) - scheduler.start, 0)
    follows = follows and getattr(scheduler, "steps_per_epoch", 1) is not None
    steps = _largest_step(groups)
    if (
        steps
        and not any(group.record.keeps_steps for group in groups)
        and (follows or any(map(callable, options.values())))
    ):
        raise ValueError("This optimizer does not count its steps, and the schedule needs them. Pass count=.")
    return steps


def _positioned(opt: Optimizer, state: State, saved: Any, count: int) -> State:
    config = config_of(opt)
    state = state._replace(count=in_place_of(state.count, np.asarray(count)))
    if config.scheduler is None:
        return state
    own = dict(state.scheduler)
    if saved is not None and isinstance(config.scheduler, ReduceLROnPlateau):
        theirs = schedules.fields(saved)
        if missing := [name for name in schedules.PLATEAU_FIELDS if name not in theirs]:
            raise ValueError(f"The saved scheduler lacks {listing(missing)}; expected a ReduceLROnPlateau.")
        own |= {name: plain(theirs[name]) for name in schedules.PLATEAU_FIELDS}
    elif saved is not None and "epoch" in own:
        own["epoch"] = np.int32(schedules.position(saved))
    own = config.scheduler.advance(config.unscheduled(state.count), state.count, own)  # fills its cache
    return state._replace(
        scheduler={name: in_place_of(old, np.array(own[name])) for name, old in state.scheduler.items()}
    )
