"""The optimizer's state: its layout, its creation, and the check that it fits the parameters."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import widest_float, working_dtype
from functional_optim.base.messages import describe, listing
from functional_optim.base.paths import Flat, PyTree, flatten, flatten_params, unbox_reshaped
from functional_optim.base.sharding import keep_shardings, replicated_beside
from functional_optim.engine.config import Config
from functional_optim.engine.groups import assign
from functional_optim.engine.options import Options
from functional_optim.engine.rule import Rule, Slots

FORMAT_VERSION = 1
MASTER = "master"


class State(NamedTuple):
    """An optimizer's state. Its structure, dtypes and shardings never change from `init` on.

    Attributes:
        count: The calls of `step` so far, skipped ones included. Schedules follow it.
        steps: The steps that each leaf has taken, as one int32 vector in flattening order.
        slots: A parameter-shaped tree under each of torch's names, such as `"exp_avg"`, and under
            `"master"`. It holds `None` for a leaf that has no such state.
        scalars: State that is one number for each leaf, such as NAdam's `"mu_product"`, packed like `steps`.
        skipped: The steps that were skipped for a non-finite gradient.
        scheduler: Whatever the scheduler cannot derive from `count`.
        layout: The format's version, under a key that is a digest of the parameters' paths. The key makes
            restoring into another tree fail, where the packed vectors alone would fit.
    """

    count: jax.Array  # type: ignore[assignment]
    steps: jax.Array
    slots: dict[str, PyTree]
    scalars: dict[str, jax.Array]
    skipped: jax.Array
    scheduler: dict[str, Any]
    layout: dict[str, jax.Array]


def _layout_key(paths: Sequence[str]) -> str:
    return "paths_" + hashlib.sha256("\n".join(paths).encode()).hexdigest()[:16]


def _init_leaf(config: Config, rule: Rule, options: Options, path: str, param: Any) -> Slots:
    dtype = jnp.result_type(param)
    work = jnp.asarray(param, working_dtype(dtype))
    is_complex = jnp.iscomplexobj(work)
    name = type(rule).__name__
    if is_complex and not rule.elementwise:
        raise TypeError(f"The parameter {path!r} is {describe(work)}; {name} expects a real one.")
    try:
        slots = rule.init(work.real, options)
        if is_complex:
            imaginary = rule.init(work.imag, options)
            slots = {key: jax.lax.complex(slot, imaginary[key]) for key, slot in slots.items()}
    except ValueError as error:
        raise ValueError(f"{name} cannot train the parameter {path!r}: {error}") from None
    narrow = config.moment_dtype is not None and work.dtype == jnp.float32
    seen = {id(param), id(work)}
    own: Slots = {}
    for key, slot in slots.items():  # donation fails if two arrays share a buffer
        own[key] = jnp.array(slot, config.moment_dtype if narrow else work.dtype, copy=id(slot) in seen)
        seen.add(id(slot))
    if config.master_weights and dtype != work.dtype:
        own[MASTER] = work
    return own


def init_state(config: Config, params: PyTree) -> State:
    """Allocates all state, also for leaves that may never get a gradient."""
    flat = flatten_params(params)
    if not flat.leaves and isinstance(params, dict | list | tuple | None) and not params:
        raise ValueError(f"The parameters are {params!r}; expected a tree with at least one array.")
    owners = assign(config.members, flat)
    count = jnp.zeros((), jnp.int32)
    scheduler = {} if config.scheduler is None else config.scheduler.init(config.unscheduled(count))
    options = config.options_at(owners, count, scheduler)
    leaves = [
        _init_leaf(config, config.members[owner].rule, options[owner], path, param)
        for owner, path, param in zip(owners, flat.paths, flat.leaves, strict=True)
    ]
    leaves = keep_shardings(leaves, [dict.fromkeys(s, p) for s, p in zip(leaves, flat.leaves, strict=True)])
    scalars: dict[str, jax.Array] = {}
    for owner in options:
        for name, value in config.members[owner].rule.init_scalars(options[owner]).items():
            others = scalars.get(name, jnp.zeros(len(owners), widest_float()))
            scalars[name] = jnp.where(np.equal(owners, owner), value, others).astype(others.dtype)
    state = State(
        count=count,
        steps=jnp.zeros(len(owners), jnp.int32),
        slots={},
        scalars=scalars,
        skipped=jnp.zeros((), jnp.int32),
        scheduler=scheduler,
        layout={_layout_key(flat.paths): jnp.full((), FORMAT_VERSION, jnp.int32)},
    )
    names = sorted({name for slots in leaves for name in slots})
    trees = {name: unbox_reshaped(flat.rebuild(s.get(name) for s in leaves), params) for name in names}
    return replicated_beside(state, flat.leaves)._replace(slots=trees)


def trained_part(model: PyTree, state: State) -> PyTree:
    """Filters a whole Equinox model, which optax's callers may pass, down to what `state` was made for."""

    def keep(leaf: Any) -> Any:
        return leaf if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact) else None

    if not isinstance(state, State) or np.shape(state.steps) == (len(jax.tree.leaves(model)),):
        return model
    filtered = jax.tree.map(keep, model)
    return filtered if _layout_key(flatten(filtered).paths) in state.layout else model


def check_layout(state: State, params: Flat) -> None:
    """Raises unless `state` was made for parameters with these paths."""
    if not isinstance(state, State):
        raise TypeError(f"The state is {describe(state)}; expected the fo.State that init returned.")
    if _layout_key(params.paths) not in state.layout:
        theirs = list(dict.fromkeys(path for tree in state.slots.values() for path in flatten(tree).paths))
        new, gone = sorted({*params.paths} - {*theirs}), sorted({*theirs} - {*params.paths})
        if theirs and (new or gone):
            detail = f"Only in the parameters: {listing(new)}. Only in the state: {listing(gone)}."
        else:
            detail = f"It has {np.size(state.steps)} leaves; expected, in order, {listing(params.paths)}."
        raise ValueError(f"The state was made for another parameter tree. {detail}")
    if np.shape(state.steps) != (len(params.paths),):
        raise ValueError(f"state.steps has shape {np.shape(state.steps)}; expected {(len(params.paths),)}.")


def read_slots(
    config: Config, state: State, params: Flat, owners: Sequence[int], options: dict[int, Options]
) -> list[Slots]:
    """Returns each leaf's slots, after checking that they are the ones that `init` would make."""
    stored = {name: flatten(tree).by_path() for name, tree in state.slots.items()}
    outlines: dict[Any, Slots] = {}
    leaves = []
    for owner, path, param in zip(owners, params.paths, params.leaves, strict=True):
        kind = (owner, param.shape, param.dtype)
        if kind not in outlines:
            make = functools.partial(_init_leaf, config, config.members[owner].rule, options[owner], path)
            outlines[kind] = jax.eval_shape(make, param)
        slots = {name: values[path] for name, values in stored.items() if path in values}
        if slots.keys() != outlines[kind].keys():
            raise ValueError(
                f"The state of {path!r} holds {listing(slots)}; this optimizer expects "
                f"{listing(outlines[kind])}. It was made by another optimizer, or for other parameters."
            )
        for name, expected in outlines[kind].items():
            if (slots[name].shape, slots[name].dtype) != (expected.shape, expected.dtype):
                raise ValueError(
                    f"The state's {name} of {path!r} has shape {slots[name].shape} and dtype "
                    f"{slots[name].dtype}; expected {expected.shape} and {expected.dtype}."
                )
        leaves.append(slots)
    for owner, values in options.items():
        for name in config.members[owner].rule.init_scalars(values).keys() - state.scalars.keys():
            raise ValueError(f"The state has no {name!r}. It was made by another optimizer.")
    return leaves


def write_slots(trees: dict[str, PyTree], leaves: Sequence[Slots]) -> dict[str, PyTree]:
    """Puts each leaf's slots into the structure of `trees`."""
    return {
        name: jax.tree.unflatten(jax.tree.structure(tree), [slots[name] for slots in leaves if name in slots])
        for name, tree in trees.items()
    }
