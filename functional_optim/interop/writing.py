"""From JAX to PyTorch."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.messages import describe, listing
from functional_optim.base.types import PyTree
from functional_optim.engine.optimizer import config_of
from functional_optim.engine.resolution import Resolved, resolve
from functional_optim.engine.slots import read_slots
from functional_optim.engine.state import State
from functional_optim.interop.layouts.layout import (
    Layout,
    layout_or_flat,
    leaves_of,
    mapping_of,
    weight_writes,
)
from functional_optim.interop.layouts.tensor_mapping import Write
from functional_optim.interop.lbfgs_history import write_lbfgs
from functional_optim.interop.opacus_runs import (
    AnyOptimizer,
    AnyState,
    check_writes_without_budget,
    inner_run,
    sign_of_opacus,
)
from functional_optim.interop.schedules.pairing import scheduler_of_each
from functional_optim.interop.schedules.writing import Running, check_has_no_schedule, scheduler_writes
from functional_optim.interop.state.optimizer_options import torch_options
from functional_optim.interop.state.optimizer_state import entry_writes, like, master_writes
from functional_optim.interop.state.param_groups import groups_of, identify
from functional_optim.interop.state.parameter_ids import ADVICE
from functional_optim.interop.state.slice_entries import SliceEntries, current_options
from functional_optim.interop.ties import Tied, check_ties_are_known, tied_weights
from functional_optim.interop.torch_types import Each, Model, OptimizerSources, SchedulerSource
from functional_optim.quasi_newton.iteration import LBFGSState
from functional_optim.quasi_newton.optimizer import LBFGS


def to_torch(
    params: PyTree,
    opt: AnyOptimizer,
    state: AnyState,
    model: Model,
    optimizer: OptimizerSources,
    scheduler: Each[SchedulerSource] | EllipsisType | None = ...,
    *,
    layout: Layout | None = None,
    param_names: Sequence[str] | None = None,
    tied: Tied = None,
    private: Literal[False] | None = None,
) -> None:
    """Writes a JAX run into torch's objects, which then continue it.

    Everything is checked first: after an error they are as they were. They may be fresh, or at any step.

    Args:
        params: The parameters. Master copies in `state` are written in their place.
        opt: The optimizer, whose current options go into torch's groups.
        state: Its state.
        model: A `torch.nn.Module`, or a `state_dict()`, whose entries are replaced.
        optimizer: The model's optimizer or its `state_dict()`, or a list or a dict of those that share the
            model.
        scheduler: Its scheduler or the scheduler's `state_dict()`, which is moved to the run's position.
            It is required if either side has a scheduler. `None` writes only the current rates. Several
            optimizers take a list or a dict, as in `from_torch`.
        layout: By default, `Layout(params)`.
        param_names: As for `from_torch`.
        tied: As for `from_torch`.
        private: `False` writes the run although either side is private. No privacy budget is written, so
            Opacus' epsilon does not cover the result; `save_checkpoint` does write it.

    Examples:
        >>> import torch
        >>> from functional_optim import interop
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> params, opt, state = interop.from_torch(model, optimizer)  # train in JAX, and then:
        >>> interop.to_torch(params, opt, state, model, optimizer)
    """
    weights, groups = tied_weights(model, tied), groups_of(optimizer)
    check_writes_without_budget(opt, state, sign_of_opacus(model, groups), private)
    opt, state = inner_run(opt, state)
    schedulers = scheduler_of_each(scheduler, optimizer)
    if isinstance(opt, LBFGS):
        run = params, opt, cast(LBFGSState, state)  # write_lbfgs checks it
        return write_lbfgs(run, model, weights, groups, schedulers[0], layout, param_names)
    resolved = resolve(config_of(opt), jax.tree.map(jnp.asarray, params))
    if not isinstance(state, State):
        raise TypeError(f"The state is {describe(state)}; expected the fo.State that init returned.")
    values, slots = _unpacked(resolved, state)
    slices, options = SliceEntries(resolved), current_options(resolved, state)

    held = identify(groups, weights, param_names)
    mapping = mapping_of(Layout(params) if layout is None else layout_or_flat(layout, weights), weights)
    mapping.check_covers(held)
    leaves_of(mapping, params)
    slices.check_same_step(mapping)
    check_ties_are_known(weights, held)
    steps = np.maximum(np.asarray(state.steps), 0)
    stateful = {path for leaves in slots.values() for path in leaves}
    stepped = [x for x in mapping.all_links() if x.path in stateful and steps[slices.entries(x)].any()]
    if lost := [weight.name for link in stepped for weight in link.weights if weight not in held]:
        raise ValueError(
            f"The state of {listing(lost)} would be lost: the torch optimizer does not hold them."
        )
    unsure = {weight for group in groups for weight in group.interchangeable()}
    if mixed := [weight.name for link in stepped for weight in link.weights if weight in unsure]:
        raise ValueError(
            f"The optimizer's state dict has no param_names, and no state that shows which ids "
            f"{listing(mixed, most=4)} have, so their state could go to other parameters. {ADVICE}"
        )

    writes: list[Write] = []
    current: list[dict[str, Any]] = []
    first_rates, members = [], collections.defaultdict(list)
    for index, group in enumerate(groups):
        links = [link for w in group.weights for link, _ in mapping.holders[w] if slices.member(link)]
        each = []
        for link in links:
            owner: Any = slices.owner(link)
            members[group.place].append(owner)
            rule = resolved.config.members[owner].rule
            its_options = torch_options(rule, slices.options(link, options[owner]), group, link.label)
            each.append((link.label, its_options))
        current.append(_common(each, index))
        member = slices.member(links[0]) if links and schedulers[group.place] is not None else None
        first_rates.append(slices.options(links[0], member.options)["lr"] if member else None)
        new = {name: like(group.options.get(name), value) for name, value in current[-1].items()}
        writes.append(functools.partial(group.options.update, new))
    running = Running(resolved.config.scheduler, int(state.count), state.scheduler)
    for place, theirs in enumerate(schedulers):
        indices = [index for index, group in enumerate(groups) if group.place == place]
        own_groups = [groups[index] for index in indices]
        if theirs is ...:
            check_has_no_schedule(running.of_members(members[place]).scheduler, own_groups)
        elif theirs is not None:
            rates, now = [first_rates[index] for index in indices], [current[index] for index in indices]
            writes += scheduler_writes(running.of_members(members[place]), theirs, own_groups, rates, now)
    writes += master_writes(groups, mapping, values)
    writes += entry_writes(state, slots, groups, mapping, slices)
    writes += weight_writes(mapping, values, model)
    for write in writes:
        write()


def _unpacked(
    resolved: Resolved, state: State
) -> tuple[dict[str, jax.Array], dict[str, dict[str, jax.Array]]]:
    """The parameters or their master copies, and each slot's arrays as the rule sees them, by path."""
    values = resolved.params.by_path()
    slots: dict[str, dict[str, jax.Array]] = collections.defaultdict(dict)
    forms, stored = read_slots(resolved, state)
    for leaf, form in forms.items():
        path = resolved.params.paths[leaf]
        if form.has_master:
            values[path] = form.master.load(values[path], stored[leaf])
        for name, slot in form.encoding.decode(stored[leaf]).items():
            slots[name][path] = slot
    return values, slots


def _common(each: Sequence[tuple[str, dict[str, Any]]], index: int) -> dict[str, Any]:
    """The options of a torch group, on which all its leaves must agree."""
    (first, options), *others = each or [("", {})]
    for path, other in others:
        differing = [name for name in options if options[name] != other.get(name)]
        if differing:
            name = differing[0]
            raise ValueError(
                f"torch's group {index} holds both {first!r}, whose {name} is {options[name]}, and {path!r}, "
                f"whose {name} is {other.get(name)}. Make the torch optimizer with the same groups."
            )
    return options
