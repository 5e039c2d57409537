"""Carrying state over to a parameter tree that has grown."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import is_numeric
from functional_optim.base.messages import listing
from functional_optim.base.paths import Flat, flatten
from functional_optim.base.sharding import replicated_beside
from functional_optim.base.types import PyTree
from functional_optim.engine.cohorts import find_cohorts
from functional_optim.engine.config import Config
from functional_optim.engine.resolution import by_leaf, first_entries, resolve
from functional_optim.engine.slots import first_scalars, init_state, read_slots
from functional_optim.engine.state import State, check_layout


def extend_state(config: Config, state: State, old_params: PyTree, params: PyTree) -> State:
    """Returns a state for `params` in which the leaves of `old_params` keep theirs."""
    old, resolved = flatten(old_params), resolve(config, params)
    new, old_stacks = resolved.params, check_layout(state, old)
    if lost := sorted({*old.paths} - {*new.paths}):
        raise ValueError(f"The new parameters lack {listing(lost)}; expected every old parameter among them.")
    with jax.ensure_compile_time_eval():
        _check_none_moved(old, new)
    fresh = init_state(config, params)
    if unused := state.slots.keys() - fresh.slots.keys():
        raise ValueError(f"The state holds {listing(sorted(unused))}, which this optimizer would drop.")
    stored = {name: flatten(tree).by_path() for name, tree in state.slots.items()}
    has_slots = {path for slots in stored.values() for path in slots}
    # A leaf that was frozen has neither slots nor steps, and starts afresh like a new one.
    if isinstance(state.steps, jax.core.Tracer):  # the counts are unknown, so go by which leaves need slots
        needs_slots = set().union(*(flatten(tree).paths for tree in fresh.slots.values()))
        has_steps = [path not in needs_slots for path in old.paths]
    else:
        has_steps = [count.any() for count in by_leaf(np.asarray(state.steps), old_stacks)]
    places = zip(old.paths, first_entries(old_stacks), old_stacks, has_steps, strict=False)
    carried = {path: (start, stack) for path, start, stack, stepped in places if stepped or path in has_slots}
    source = np.full(resolved.starts[-1], -1)
    for path, start, stack in zip(new.paths, resolved.starts, resolved.stacks, strict=False):
        if path in carried:
            if carried[path][1] != stack:
                raise ValueError(f"The state has {path!r} {carried[path][1]}; this optimizer has it {stack}.")
            source[start : start + stack.size] = carried[path][0] + np.arange(stack.size)

    def carry(vector: jax.Array, initial: jax.Array) -> jax.Array:
        return jnp.where(source >= 0, vector[source], initial.astype(vector.dtype))

    slots = {}
    for name, tree in fresh.slots.items():
        flat = flatten(tree, lambda node: node is None)
        slots[name] = flat.rebuild(
            stored.get(name, {}).get(path) if path in carried else slot
            for path, slot in flat.by_path().items()
        )
    groups, scheduler = config.unscheduled(state.count), state.scheduler
    if config.scheduler is not None:
        scheduler = config.scheduler.extend(groups, state.count, scheduler)
    cohorts = find_cohorts(resolved, groups, state.count, scheduler)
    # A new leaf's scalars start from the current options, and not from those at count 0.
    scalars = {
        name: carry(state.scalars[name], vector) if name in state.scalars else vector
        for name, vector in first_scalars(resolved, cohorts).items()
    }
    steps = carry(state.steps, fresh.steps)
    owners = np.repeat(np.array(resolved.owners), [stack.size for stack in resolved.stacks])
    for owner, values in resolved.options(state._replace(scheduler=scheduler)).items():
        # Such a rule has one step count for a whole group, so a new leaf starts at its group's count.
        if config.members[owner].rule.counts_absent_steps(values):
            inside = owners == owner
            steps = jnp.where(inside & (source < 0), jnp.max(steps, where=inside, initial=0), steps)
    small = state._replace(steps=steps, slots={}, scalars=scalars, scheduler=scheduler, layout=fresh.layout)
    extended = replicated_beside(small, new.leaves)._replace(slots=slots)
    read_slots(resolved, extended, cohorts)
    return extended


def _check_none_moved(old: Flat, new: Flat) -> None:
    """Raises if an old parameter may have left its path, as when a list gets an entry before it.

    State goes by path, so that parameter would lose its own to the one that has taken its place.
    """
    leaves = new.by_path()
    places = {id(leaf): path for path, leaf in leaves.items()}
    added = {_family(path, leaf): path for path, leaf in leaves.items() if path not in old.index_of}
    for path, leaf in old.by_path().items():
        rival = places.get(id(leaf))
        if rival is None and not isinstance(leaf, jax.core.Tracer):  # a jit's arguments cannot be compared
            rival = added.get(_family(path, leaf))
        if rival is not None and not _is_same(leaf, leaves[path]):
            raise ValueError(
                f"The parameter {path!r} is not the one in old_params, which may have moved to {rival!r}; "
                "expected each old parameter at its old path, since its state stays there. Append to a list, "
                "and pass the current parameters as old_params."
            )


def _family(path: str, leaf: Any) -> tuple[str, tuple[int, ...]]:
    """What a leaf has in common with its counterparts in other layers, as in `layers.3` or `Dense_3`."""
    return re.sub(r"\d+", "#", path), np.shape(leaf)


def _is_same(leaf: Any, other: Any) -> bool:
    return leaf is other or (_has_values(leaf) and _has_values(other) and bool(jnp.array_equal(leaf, other)))


def _has_values(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array):
        return not isinstance(leaf, jax.core.Tracer) and not leaf.is_deleted()
    return is_numeric(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct)
