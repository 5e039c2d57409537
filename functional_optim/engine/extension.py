"""Carrying state over to parameters that were added, removed or edited."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.messages import listing
from functional_optim.base.paths import Flat, flatten
from functional_optim.base.sharding import replicated_beside
from functional_optim.base.stacks import Stack
from functional_optim.base.types import Pattern, PyTree, Slots
from functional_optim.engine.cohorts import find_cohorts
from functional_optim.engine.config import Config
from functional_optim.engine.edited_slots import Version, check_shapes, edited_slots
from functional_optim.engine.edits import RowEdits, Sources, continued_leaves, take_rows
from functional_optim.engine.offloading import fetched
from functional_optim.engine.options import Options
from functional_optim.engine.placement import into_memory_of
from functional_optim.engine.resolution import Resolved, first_entries, resolve
from functional_optim.engine.slots import (
    declared_forms,
    first_scalars,
    init_state,
    read_slots,
    stored_slots,
    write_slots,
)
from functional_optim.engine.state import State, check_layout, make_layout

_CONVERT = "If only moment_dtype or master_weights has changed, call opt.convert(old_params, state) first"


def extend_state(
    config: Config,
    state: State,
    old_params: PyTree,
    params: PyTree,
    rows: RowEdits | None,
    drop: Pattern | None,
) -> State:
    """`Optimizer.extend`."""
    old, resolved = flatten(old_params), resolve(config, params)
    new, old_stacks = resolved.params, check_layout(state, old)
    stored = stored_slots(state, old.paths)
    outline = jax.eval_shape(lambda: init_state(config, _fetched_unless(new, _frozen(resolved))))
    wanted = stored_slots(outline, new.paths)

    with_state = _paths_with_state(state, old, old_stacks, stored, dict(zip(new.paths, wanted, strict=True)))
    continued = continued_leaves(old, new, rows, drop, with_state)
    for path, sources in continued.items():
        before, after = old.index_of[path], new.index_of[path]
        _check_stack(path, old_stacks[before], resolved.stacks[after], sources)
        if not sources:
            check_shapes(path, stored[before], wanted[after], np.shape(old.leaves[before]))
        is_frozen = resolved.owners[after] is None
        if not sources or is_frozen:
            _check_none_lost(path, stored[before], wanted[after], is_frozen=is_frozen)
    versions = dict(zip(old.paths, map(Version, old.leaves, old_stacks, stored), strict=True))

    small = fetched(state._replace(slots={}))[0]
    groups = config.unscheduled(small.count)
    if config.scheduler is not None:
        small = small._replace(scheduler=config.scheduler.extend(groups, small.count, small.scheduler))
    options = resolved.options(small)

    leaves = _slots(resolved, options, versions, continued)

    cohorts = find_cohorts(resolved, groups, small.count, small.scheduler)
    entries = _old_entries(old, old_stacks, resolved, continued)
    # A new leaf's scalars start from the current options, and not from those at count 0.
    scalars = {
        name: _carried(small.scalars[name], first, entries) if name in small.scalars else first
        for name, first in first_scalars(resolved, cohorts).items()
    }
    small = small._replace(
        steps=_steps(resolved, options, small.steps, entries),
        scalars=scalars,
        layout=make_layout(new.paths, resolved.stacks, declared_forms(resolved, cohorts).values()),
    )
    small = into_memory_of(state.steps)(replicated_beside(small, [*new.leaves, state.steps]))
    extended = small._replace(slots=write_slots(outline.slots, new.paths, leaves))
    read_slots(resolved, extended, cohorts)
    return extended


def _frozen(resolved: Resolved) -> set[str]:
    return {path for path, owner in zip(resolved.params.paths, resolved.owners, strict=True) if owner is None}


def _fetched_unless(params: Flat, idle: Collection[str]) -> PyTree:
    """The parameters, with all but the `idle` ones in the device's memory."""
    return params.rebuild(
        leaf if path in idle else fetched(leaf)[0] for path, leaf in params.by_path().items()
    )


def _paths_with_state(
    state: State, old: Flat, stacks: Sequence[Stack], stored: Sequence[Slots], wanted: Mapping[str, Slots]
) -> set[str]:
    """The old leaves that have slots or steps. One that was frozen has neither, and starts like a new one."""
    if isinstance(state.steps, jax.core.Tracer):  # the counts are unknown, so go by which leaves need slots
        has_steps = [not wanted.get(path) for path in old.paths]
    else:
        steps, starts = np.asarray(state.steps), first_entries(stacks)
        has_steps = [bool(steps[start:stop].any()) for start, stop in itertools.pairwise(starts)]
    return {
        path for path, slots, stepped in zip(old.paths, stored, has_steps, strict=True) if slots or stepped
    }


def _check_stack(path: str, old: Stack, new: Stack, sources: Sources) -> None:
    sizes = (len(sources[axis]) if axis in sources else size for axis, size in zip(*old, strict=True))
    if Stack(old.axes, tuple(sizes)) != new:
        raise ValueError(f"The state has {path!r} {old}; this optimizer has it {new}.")


def _check_none_lost(path: str, stored: Slots, wanted: Slots, *, is_frozen: bool) -> None:
    """Raises unless a leaf whose slots go on as they are has those that this optimizer would give it."""
    if unused := stored.keys() - wanted.keys():
        cure = "To stop training it and keep its state, use fo.freeze" if is_frozen else _CONVERT
        raise ValueError(
            f"The state of {path!r} holds {listing(sorted(unused))}, which this optimizer would drop. "
            f"{cure}. To discard its state, name it in drop=."
        )
    if lacking := wanted.keys() - stored.keys():
        raise ValueError(
            f"The state of {path!r} lacks {listing(sorted(lacking))}, which this optimizer expects. "
            f"{_CONVERT}. To start its state afresh, name it in drop=."
        )


def _slots(
    resolved: Resolved,
    options: Mapping[int, Options],
    old: Mapping[str, Version],
    continued: Mapping[str, Sources],
) -> list[Slots]:
    """What is stored for each of the new parameters."""
    config, params = resolved.config, resolved.params
    unedited = {path for path, sources in continued.items() if not sources}
    first = _first_slots(resolved, options, skipped=unedited)
    beside_the_rest = into_memory_of([version.stored for version in old.values()])

    def slots_of(path: str, owner: int | None, new: Version) -> Slots:
        if path not in continued or owner is None:
            return beside_the_rest(new.stored)
        if path in unedited:
            return old[path].stored
        member = config.members[owner]
        storage = config.storage_of(member)
        return edited_slots(path, member.rule, options[owner], storage, old[path], new, continued[path])

    return list(
        map(slots_of, params.paths, resolved.owners, map(Version, params.leaves, resolved.stacks, first))
    )


def _first_slots(resolved: Resolved, options: Mapping[int, Options], skipped: Collection[str]) -> list[Slots]:
    """What `init` would store for each leaf, if the current options were the first.

    Rprop's step sizes, for one, start at the current rate. The leaves at `skipped` get nothing, so that no
    second state is allocated beside the one that goes on.
    """
    config, flat = resolved.config, resolved.params
    idle = _frozen(resolved).union(skipped)
    members = tuple(
        dataclasses.replace(member, options=options.get(index, member.options))
        for index, member in enumerate(config.members)
    )
    frozen = (lambda path, _: path in idle) if idle else None
    current = dataclasses.replace(config, members=members, scheduler=None, frozen=frozen)
    return stored_slots(init_state(current, _fetched_unless(flat, idle)), flat.paths)


def _old_entries(
    old: Flat, old_stacks: Sequence[Stack], resolved: Resolved, continued: Mapping[str, Sources]
) -> jax.Array:
    """For each entry of the new state's vectors, the old entry that it continues, or -1."""
    old_starts, entries = first_entries(old_stacks), np.full(resolved.starts[-1], -1, np.int32)
    edited = {}
    for path, sources in continued.items():
        before, after = old.index_of[path], resolved.params.index_of[path]
        old_entries = np.arange(old_starts[before], old_starts[before + 1], dtype=np.int32)
        stack = resolved.stacks[after]
        if of_slices := {i: sources[axis] for i, axis in enumerate(stack.axes) if axis in sources}:
            none = jnp.full(stack.shape, -1, np.int32)
            edited[after] = take_rows(
                jnp.asarray(old_entries.reshape(old_stacks[before].shape)), none, of_slices
            )
        else:
            entries[resolved.starts[after] : resolved.starts[after + 1]] = old_entries
    # A source may be traced, so its entries cannot go into the NumPy array.
    result = jnp.asarray(entries)
    for after, slices in edited.items():
        result = result.at[resolved.starts[after] : resolved.starts[after + 1]].set(slices.ravel())
    return result


def _carried(vector: jax.Array, first: jax.Array, entries: jax.Array) -> jax.Array:
    return take_rows(vector, first.astype(vector.dtype), {0: entries})


def _steps(
    resolved: Resolved, options: Mapping[int, Options], old: jax.Array, entries: jax.Array
) -> jax.Array:
    steps = _carried(old, jnp.zeros_like(entries), entries)
    owners = np.array([-1 if owner is None else owner for owner in resolved.owners])
    owners = np.repeat(owners, [stack.size for stack in resolved.stacks])
    for owner, values in options.items():
        # Such a rule has one step count for a whole group, so a new leaf starts at its group's count.
        if resolved.config.members[owner].rule.counts_absent_steps(values):
            inside = owners == owner
            steps = jnp.where(inside & (entries < 0), jnp.max(steps, where=inside, initial=0), steps)
    return steps
