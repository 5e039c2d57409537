"""From JAX to PyTorch."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.base.messages import listing
from functional_optim.base.paths import PyTree
from functional_optim.engine.config import Config
from functional_optim.engine.optimizer import Optimizer, config_of
from functional_optim.engine.resolution import resolve
from functional_optim.engine.slots import read_slots
from functional_optim.engine.state import State
from functional_optim.engine.storage import MASTER
from functional_optim.interop import schedules
from functional_optim.interop.layout import Layout, layout_or_flat, leaves_of
from functional_optim.interop.optimizer_options import plain, torch_options
from functional_optim.interop.optimizer_state import entry_writes, like
from functional_optim.interop.param_groups import TorchGroup, read_groups
from functional_optim.interop.reading import linked
from functional_optim.interop.tensor_mapping import Write, weight_writes
from functional_optim.interop.weights import read_weights
from functional_optim.schedulers import CyclicLR, OneCycleLR, PerEpoch, ReduceLROnPlateau


def to_torch(
    params: PyTree,
    opt: Optimizer,
    state: State,
    model: Any,
    optimizer: Any,
    scheduler: Any = None,
    *,
    layout: Layout | None = None,
    param_names: Sequence[str] | None = None,
) -> None:
    """Writes a JAX run into torch's objects, which then continue it.

    Everything is checked first: after an error they are as they were. They may be fresh, or at any step.

    Args:
        params: The parameters. Master copies in `state` are written in their place.
        opt: The optimizer, whose current options go into torch's groups.
        state: Its state.
        model: A `torch.nn.Module`, or a `state_dict()`, whose entries are replaced.
        optimizer: The model's optimizer or its `state_dict()`, or a list of those that share the model.
        scheduler: Its scheduler or the scheduler's `state_dict()`, which is moved to the run's position.
        layout: By default, `Layout(params)`.
        param_names: As for `from_torch`.
    """
    resolved = resolve(config_of(opt), jax.tree.map(jnp.asarray, params))
    config, flat, owners = resolved.config, resolved.params, resolved.owners
    slots, options = read_slots(resolved, state), resolved.options(state)

    weights = read_weights(model)
    groups = read_groups(optimizer, weights, param_names)
    links = linked(Layout(params) if layout is None else layout_or_flat(layout, weights), weights, groups)
    leaves_of(list(links.values()), params)
    rows = {path: row for row, path in enumerate(flat.paths)}
    links = dict(sorted(links.items(), key=lambda item: rows[item[1].path]))
    trained = {weight for group in groups for weight in group.weights}
    steps = zip(links, slots, state.steps.tolist(), strict=True)
    if lost := [w.name for w, own, step in steps if step and own.keys() - {MASTER} and w not in trained]:
        raise ValueError(
            f"The state of {listing(lost)} would be lost: the torch optimizer does not hold them."
        )

    writes: list[Write] = []
    current: list[dict[str, Any]] = []
    sources: list[int | None] = []
    for index, group in enumerate(groups):
        paths = {owners[rows[links[weight].path]]: links[weight].path for weight in group.weights}
        each = {
            path: torch_options(config.members[i].rule, options[i], group, path) for i, path in paths.items()
        }
        current.append(_common(each, index))
        sources.append(next(iter(paths), None))
        new = {name: like(group.options.get(name), value) for name, value in current[-1].items()}
        if not group.is_live and not all("param_names" in other.options for other in groups):
            new["param_names"] = [weight.keys[0] for weight in group.weights]
        writes.append(functools.partial(group.options.update, new))
    if scheduler is not None:
        writes += _scheduler_writes(config, state, scheduler, groups, sources, current)
    members = {path: config.members[owner] for path, owner in zip(flat.paths, owners, strict=True)}
    writes += entry_writes(state, groups, links, members)
    values = [own.get(MASTER, leaf) for own, leaf in zip(slots, flat.leaves, strict=True)]
    writes += weight_writes(list(links.values()), values, model)
    for write in writes:
        write()


def _common(each: Mapping[str, dict[str, Any]], index: int) -> dict[str, Any]:
    """The options of a torch group, on which all its leaves must agree."""
    (first, options), *others = each.items() or [("", {})]
    for path, other in others:
        for name in (name for name in options if options[name] != other.get(name)):
            raise ValueError(
                f"torch's group {index} holds both {first!r}, whose {name} is {options[name]}, and {path!r}, "
                f"whose {name} is {other.get(name)}. Make the torch optimizer with the same groups."
            )
    return options


def _scheduler_writes(
    config: Config,
    state: State,
    scheduler: Any,
    groups: Sequence[TorchGroup],
    sources: Sequence[int | None],
    current: Sequence[Mapping[str, Any]],
) -> list[Write]:
    own = schedules.fields(scheduler)
    if any(group.source is not own.get("optimizer", groups[0].source) for group in groups):
        raise ValueError("The torch scheduler does not drive all of these groups; expected this optimizer's.")
    ours: Any = config.scheduler
    rates = [
        like(g.options["lr"], new.get("lr", plain(g.options["lr"])))
        for g, new in zip(groups, current, strict=True)
    ]
    if isinstance(ours, ReduceLROnPlateau) != ("min_lrs" in own):
        raise ValueError(f"The optimizer's scheduler is {ours!r}, and torch's is of another kind.")
    if isinstance(ours, ReduceLROnPlateau):
        fields = {name: plain(state.scheduler[name]) for name in schedules.PLATEAU_FIELDS}
        return [functools.partial(own.update, fields, _last_lr=rates)]

    index = int(state.count)
    if isinstance(ours, PerEpoch):
        index = index // ours.steps_per_epoch if ours.steps_per_epoch else int(state.scheduler["epoch"])
        ours = ours.scheduler
    index += 0 if ours is None else ours.start
    bases = []
    for group, source in zip(groups, sources, strict=True):
        base = group.options.get("initial_lr", group.options["lr"])
        lr = None if source is None else config.members[source].options["lr"]
        is_ours = ours is not None and not isinstance(ours, CyclicLR | OneCycleLR)
        bases.append(like(base, plain(lr)) if is_ours and lr is not None and not callable(lr) else base)
    _check_same_schedule(scheduler, index, groups, bases, current)
    writes = schedules.position_writes(scheduler, index, {"_last_lr": rates, "base_lrs": bases})
    return writes + [
        functools.partial(g.options.update, initial_lr=x) for g, x in zip(groups, bases, strict=True)
    ]


def _check_same_schedule(
    scheduler: Any, index: int, groups: Sequence[TorchGroup], bases: Sequence[Any], current: Sequence[Any]
) -> None:
    """Raises if torch's schedule, at our position, does not give our rates."""
    indices = range(len(groups))
    try:
        theirs = schedules.convert(scheduler, [group.options for group in groups], indices)
    except schedules.FunctionNotSaved:
        return
    options = [{**new, "lr": plain(base)} for new, base in zip(current, bases, strict=True)]
    moved = theirs.overrides(options, indices, jnp.asarray(index, jnp.int32), theirs.init(options))
    for i in indices:
        schedules.check_agreement(
            current[i],
            {**moved[i], "initial_lr": bases[i]},
            f"In group {i} at the scheduler's position {index}",
            "Make the torch scheduler with the same arguments, "
            "or pass scheduler=None to write only the rate.",
        )
