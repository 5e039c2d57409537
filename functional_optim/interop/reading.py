"""From PyTorch to JAX."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast

import jax
import numpy as np

from functional_optim.base.messages import listing
from functional_optim.base.paths import PyTree, flatten
from functional_optim.engine.groups import Group
from functional_optim.engine.optimizer import Optimizer, config_of
from functional_optim.engine.options import one_of
from functional_optim.engine.resolution import resolve
from functional_optim.engine.rule import Rule, Slots
from functional_optim.engine.schedule import Scheduler
from functional_optim.engine.state import State
from functional_optim.interop import schedules
from functional_optim.interop.layout import Layout, filled, layout_or_flat, links_of
from functional_optim.interop.optimizer_options import ENGINE_OPTIONS, plain, translate
from functional_optim.interop.optimizer_state import in_place_of, read_entries, steps_of
from functional_optim.interop.param_groups import TorchGroup, read_groups
from functional_optim.interop.tensor_mapping import Link
from functional_optim.interop.torch_optimizers import Constructor, by_constructor
from functional_optim.interop.weights import Weight, read_weights
from functional_optim.schedulers import PerEpoch, ReduceLROnPlateau
from functional_optim.schedulers.curve import Curve


class Untrained(Rule):
    """The rule of a model's parameters that its torch optimizer does not hold: they never change."""

    def update(self, param: jax.Array, grad: jax.Array, slots: Slots, c: Any) -> tuple[jax.Array, Slots]:
        return param, slots


class _Part(NamedTuple):
    """One member of the optimizer to be built, and the torch group that it comes from."""

    origin: int
    paths: list[str]
    constructor: Constructor | None  # None for the untrained
    options: dict[str, Any]


def from_torch(
    model: Any,
    optimizer: Any,
    scheduler: Any = None,
    *,
    layout: Layout | None = None,
    param_names: Sequence[str] | None = None,
    constructor: Constructor | None = None,
    interval: Literal["step", "epoch"] | None = None,
    count: int | None = None,
    **options: Any,
) -> tuple[PyTree, Optimizer, State]:
    """Returns the parameters, optimizer and state with which JAX continues a torch run.

    Every array is a copy. What could be read in more than one way is an error that names the argument to add.

    Args:
        model: A `torch.nn.Module`, or its `state_dict()`.
        optimizer: Its optimizer, the optimizer's `state_dict()`, or a list of those that share the model.
        scheduler: Its scheduler, the scheduler's `state_dict()`, or the same schedule from `fo.schedulers`.
        layout: The JAX tree. By default, a flat dict under the names of `named_parameters()`.
        param_names: The name for each id of a state dict that has none, group after group.
        constructor: Ours for this optimizer, such as `fo.adamw`, where the source does not tell.
        interval: Whether the torch scheduler was stepped with each `"step"` or each `"epoch"`. After
            `"epoch"`, end each epoch with `state = opt.step_scheduler(state)`.
        count: The steps so far. By default, the scheduler's position or else the largest step count.
        **options: Arguments for the constructor, such as `max_grad_norm=1.0`. One that torch has too, such
            as `lr=`, replaces its value in every group.
    """
    one_of(None, "step", "epoch")("interval", interval)
    if "groups" in options:
        raise TypeError("from_torch takes no groups; they are those of the torch optimizer.")
    if count is not None and not (isinstance(count, int) and 0 <= count < 2**31):
        raise ValueError(f"count is {count!r}; expected a number of steps.")
    weights = read_weights(model)
    groups = read_groups(optimizer, weights, param_names)
    layout = layout_or_flat(layout, weights)
    links = linked(layout, weights, groups)
    parts = _parts(groups, links, translate(groups, constructor, options))
    scheduler, saved = _schedule(scheduler, groups, parts, interval)
    if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau) and "lr" not in options:
        for part in parts:
            part.options["lr"] = plain(groups[part.origin].options.get("initial_lr", part.options["lr"]))
    elif scheduler is None and "lr" not in options and any("initial_lr" in g.options for g in groups):
        warnings.warn(
            "The torch optimizer has had a scheduler, and none was passed: its current lr stays constant.",
            stacklevel=2,
        )
    opt = _build(parts, scheduler, {name: options[name] for name in options.keys() & ENGINE_OPTIONS})
    config = config_of(opt)
    _check_layouts(config.members, parts, links)

    params = filled(layout, list(links.values()))
    flat = flatten(params)
    members = {
        path: config.members[i] for path, i in zip(flat.paths, resolve(config, params).owners, strict=True)
    }
    state = read_entries(opt.init(params), groups, links, members)
    state = _positioned(opt, state, saved, _count(opt, groups, saved, options) if count is None else count)
    if scheduler is not None and not options.keys() & {"lr", "momentum", "betas"}:
        for index, part in enumerate(parts):
            if "initial_lr" in (theirs := groups[part.origin].options):
                schedules.check_agreement(
                    opt.hyperparams(state, index),
                    theirs,
                    f"In group {part.origin} at count {int(state.count)}",
                    "Either the schedule or its position is another, or something else has changed the rate.",
                )
    return params, opt, state


def linked(layout: Layout, weights: Sequence[Weight], groups: Sequence[TorchGroup]) -> dict[Weight, Link]:
    """The layout's links in flattening order, after checking that they cover all that torch trains."""
    links = {link.weight: link for link in links_of(layout, weights)}
    if missing := [weight.name for group in groups for weight in group.weights if weight not in links]:
        raise ValueError(f"torch trains {listing(missing)}, for which the JAX tree has no leaf.")
    return links


def _parts(
    groups: Sequence[TorchGroup], links: Mapping[Weight, Link], kinds: Sequence[tuple[Constructor, Any]]
) -> list[_Part]:
    parts = []
    for origin, (group, (constructor, options)) in enumerate(zip(groups, kinds, strict=True)):
        for turned in (False, True):  # Muon scales by the outputs over the inputs, so it must know the layout
            own = [
                links[w]
                for w in group.weights
                if (by_constructor(constructor).has_transposed and links[w].is_transposed) == turned
            ]
            if own:
                extra = {"transposed": True} if turned else {}
                parts.append(_Part(origin, [link.path for link in own], constructor, options | extra))
    trained = {weight for group in groups for weight in group.weights}
    if untrained := [link.path for weight, link in links.items() if weight not in trained]:
        last = parts[-1]
        parts += [
            _Part(last.origin, untrained, None, dict(last.options)),
            _Part(last.origin, [], last.constructor, dict(last.options)),
        ]
    return parts


def _build(parts: Sequence[_Part], scheduler: Scheduler | None, engine: Mapping[str, Any]) -> Optimizer:
    *others, rest = parts
    groups = []
    for part in others:
        if part.constructor is None:
            groups.append(Group(part.paths, Optimizer(Untrained(), part.options)))
        elif part.constructor is rest.constructor and part.options.keys() == rest.options.keys():
            changes = {name: value for name, value in part.options.items() if value != rest.options[name]}
            groups.append(Group(part.paths, **changes))
        else:
            groups.append(Group(part.paths, part.constructor(**part.options)))
    assert rest.constructor is not None
    return rest.constructor(**rest.options, groups=groups, scheduler=scheduler, **engine)


def _check_layouts(members: Sequence[Any], parts: Sequence[_Part], links: Mapping[Weight, Link]) -> None:
    by_path = {link.path: link for link in links.values()}
    for member, part in zip(members, parts, strict=True):
        for link in map(by_path.__getitem__, part.paths):
            if not (member.rule.elementwise or link.is_plain or link.is_transposed):
                raise ValueError(
                    f"{type(member.rule).__name__} works on a parameter's last two axes, and the leaf "
                    f"{link.path!r} of shape {link.shape} does not end in those of torch's "
                    f"{link.weight.shape}. "
                    "Keep this leaf in torch's layout, and rearrange it inside the model."
                )


def _largest_step(groups: Sequence[TorchGroup]) -> int:
    return max(step for group in groups for step in steps_of(group))


def _schedule(
    given: Any, groups: Sequence[TorchGroup], parts: Sequence[_Part], interval: str | None
) -> tuple[Scheduler | None, Any]:
    """Returns our scheduler, and the torch scheduler or state dict that holds its position, if any does."""
    given, saved = given if isinstance(given, schedules.Resumed) else (given, given)
    if given is None or isinstance(given, Scheduler):
        per_epoch = interval == "epoch" and isinstance(given, Curve) and not isinstance(given, PerEpoch)
        return PerEpoch(cast(Curve, given)) if per_epoch else given, None if saved is given else saved
    owner = schedules.fields(given).get("optimizer", groups[0].source)
    if any(g.source is not groups[0].source or (g.is_live and g.source is not owner) for g in groups):
        raise ValueError(
            "The torch scheduler does not drive all of these groups; expected the one of this optimizer. "
            "For several optimizers, pass one of fo.schedulers."
        )
    ours: Any = schedules.convert(given, [g.options for g in groups], [part.origin for part in parts])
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
    return PerEpoch(ours) if interval == "epoch" else ours, saved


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
