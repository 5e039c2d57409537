"""Creating a state, and reading and writing each leaf's slots by path."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import is_inexact, widened, widest_float
from functional_optim.base.messages import describe, listing
from functional_optim.base.paths import flatten, unbox_reshaped
from functional_optim.base.sharding import keep_shardings, replicated_beside
from functional_optim.base.stacks import Stack
from functional_optim.base.types import PyTree, Slots
from functional_optim.engine.cohorts import Cohort, find_cohorts
from functional_optim.engine.config import Config
from functional_optim.engine.options import Options
from functional_optim.engine.resolution import Resolved, first_entries, resolve
from functional_optim.engine.rule import Rule
from functional_optim.engine.rule_call import over_slices, split_arrays
from functional_optim.engine.state import State, check_layout, make_layout

_CONVERT = "If only moment_dtype or master_weights has changed, call opt.convert(params, state)."


def _first_slots(rule: Rule, options: Options, param: jax.Array) -> Slots:
    return {name: jnp.asarray(slot) for name, slot in rule.init(param, options).items()}


def _init_leaf(
    config: Config, cohort: Cohort, start: int, stack: Stack, path: str, param: jax.Array
) -> Slots:
    """What is stored for the leaf whose first entry in the cohort is `start`."""
    rule, storage = cohort.rule, config.storage_of(cohort.member)
    dtype, work = jnp.result_type(param), widened(param)
    # As in torch, a rule that is not elementwise, or takes only sparse gradients, refuses complex leaves.
    if jnp.iscomplexobj(work) and not (rule.elementwise and rule.takes_dense):
        raise TypeError(
            f"The parameter {path!r} is {describe(work)}; {type(rule).__name__} expects a real one."
        )
    arrays, named = split_arrays(cohort.options)

    def one_slice(scalars: list[jax.Array], param: jax.Array) -> Slots:
        slots = _first_slots(rule, named(scalars), param.real)
        if not jnp.iscomplexobj(param):
            return slots
        if whole := [name for name, slot in slots.items() if not is_inexact(slot)]:
            raise ValueError(f"it is complex; expected a real one for the integer slot {whole[0]!r}.")
        return jax.tree.map(jax.lax.complex, slots, _first_slots(rule, named(scalars), param.imag))

    own = [
        jax.lax.dynamic_slice_in_dim(x, start, stack.size).reshape(stack.shape) if x.ndim else x
        for x in arrays
    ]
    make: Callable[..., Slots] = functools.partial(over_slices, rule, stack, one_slice)
    if stack.axes and jax.typeof(work).sharding.mesh.explicit_axes:
        make = jax.jit(make, keep_unused=True)  # under vmap, a rule's zeros would not know their devices
    try:
        slots = make(own, work)
        storage.check(rule, cohort.member.options, dtype, slots)
        shape = tuple(size for axis, size in enumerate(work.shape) if axis not in stack.axes)
        rule._check_name(path, shape, cohort.options)
    except ValueError as error:
        what = "a slice of the parameter" if stack.axes else "the parameter"
        raise ValueError(f"{type(rule).__name__} cannot train {what} {path!r}: {error}") from None
    if stack.axes:
        slots = {name: _sharded_as(slot, work) for name, slot in slots.items()}
    return storage.create(work, dtype, slots, stack)[1]


def _sharded_as(slot: jax.Array, param: jax.Array) -> jax.Array:
    """Under `vmap`, a rule's zeros do not get the parameter's sharding. So we add zeros that have it."""
    if slot.ndim != param.ndim or not is_inexact(slot):
        return slot
    reduced = tuple(axis for axis in range(slot.ndim) if slot.shape[axis] == 1)
    zeros = jnp.zeros_like(param, slot.dtype).sum(reduced, keepdims=True)
    return slot + zeros if zeros.shape == slot.shape else slot


def first_scalars(resolved: Resolved, cohorts: Sequence[Cohort]) -> dict[str, jax.Array]:
    """`State.scalars` before the first step."""
    scalars: dict[str, jax.Array] = {}
    for cohort in cohorts:
        for name, value in cohort.rule.init_scalars(cohort.options).items():
            dtype = widest_float() if is_inexact(value) else jnp.result_type(value)
            others = scalars.get(name, jnp.zeros(resolved.starts[-1], dtype))
            others = others if others.dtype == dtype else others.astype(widest_float())
            scalars[name] = others.at[cohort.entries].set(jnp.asarray(value, others.dtype))
    return scalars


def _starts_within(resolved: Resolved, cohort: Cohort) -> Iterator[tuple[int, int]]:
    return zip(cohort.leaves, first_entries([resolved.stacks[leaf] for leaf in cohort.leaves]), strict=False)


def init_state(config: Config, params: PyTree) -> State:
    """Allocates the state of all leaves that are not frozen, also of those that may never get a gradient."""
    if isinstance(params, dict | list | tuple | None) and not params:
        raise ValueError(f"The parameters are {params!r}; expected a tree with at least one array.")
    resolved = resolve(config, params)
    flat, count = resolved.params, jnp.zeros((), jnp.int32)
    groups = config.unscheduled(count)
    scheduler = {} if config.scheduler is None else config.scheduler.init(groups)
    cohorts = find_cohorts(resolved, groups, count, scheduler)
    leaves: list[Slots] = [{} for _ in flat.leaves]
    for cohort in cohorts:
        for i, start in _starts_within(resolved, cohort):
            leaves[i] = _init_leaf(config, cohort, start, resolved.stacks[i], flat.paths[i], flat.leaves[i])
    leaves = keep_shardings(leaves, [dict.fromkeys(s, p) for s, p in zip(leaves, flat.leaves, strict=True)])
    names = sorted({name for slots in leaves for name in slots})
    state = State(
        count=count,
        steps=jnp.zeros(resolved.starts[-1], jnp.int32),
        slots={},
        scalars=first_scalars(resolved, cohorts),
        skipped=jnp.zeros((), jnp.int32),
        scheduler=scheduler,
        layout=make_layout(flat.paths, resolved.stacks, names),
    )
    trees = {name: unbox_reshaped(flat.rebuild(s.get(name) for s in leaves), params) for name in names}
    return replicated_beside(state, flat.leaves)._replace(slots=trees)


def check_state(resolved: Resolved, state: State) -> None:
    """Raises unless `state` was made for these paths, stacked in this way."""
    stacks = check_layout(state, resolved.params)
    for path, found, expected in zip(resolved.params.paths, stacks, resolved.stacks, strict=True):
        if found != expected:
            raise ValueError(
                f"The state has {path!r} {found}; this optimizer has it {expected}. The state was made with "
                "another stacked=, or for other parameters."
            )


def stored_slots(state: State, paths: Sequence[str]) -> list[Slots]:
    """What `state` holds for each of `paths`, unchecked."""
    stored = {name: flatten(tree).by_path() for name, tree in state.slots.items()}
    return [{name: values[path] for name, values in stored.items() if path in values} for path in paths]


def read_slots(resolved: Resolved, state: State, cohorts: Sequence[Cohort] | None = None) -> list[Slots]:
    """Returns what is stored for each leaf, after checking that it is what `init` would make."""
    config, flat = resolved.config, resolved.params
    if cohorts is None:
        check_state(resolved, state)
        cohorts = find_cohorts(resolved, config.unscheduled(state.count), state.count, state.scheduler)
    leaves = stored_slots(state, flat.paths)
    for path, owner, slots in zip(flat.paths, resolved.owners, leaves, strict=True):
        if owner is None and slots:
            raise ValueError(
                f"The state of {path!r} holds {listing(slots)}; this optimizer has that parameter frozen, "
                "and expects nothing. To stop training it and keep its state, use fo.freeze."
            )
    for cohort in cohorts:
        outlines: dict[tuple[jax.ShapeDtypeStruct, Stack], Slots] = {}
        for i in cohort.leaves:
            param = jax.ShapeDtypeStruct(np.shape(flat.leaves[i]), jnp.result_type(flat.leaves[i]))
            if (kind := (param, resolved.stacks[i])) not in outlines:
                make = functools.partial(_init_leaf, config, cohort, 0, resolved.stacks[i], flat.paths[i])
                outlines[kind] = jax.eval_shape(make, param)
            _check_slots(flat.paths[i], leaves[i], outlines[kind])
        for name in cohort.rule.init_scalars(cohort.options).keys() - state.scalars.keys():
            raise ValueError(f"The state has no {name!r}. It was made by another optimizer.")
    return leaves


def _check_slots(path: str, slots: Slots, outlines: Slots) -> None:
    if slots.keys() != outlines.keys():
        raise ValueError(
            f"The state of {path!r} holds {listing(slots)}; this optimizer expects {listing(outlines)}. "
            "It was made by another optimizer, or for other parameters. " + _CONVERT
        )
    for name, expected in outlines.items():
        slot = slots[name]
        # The first release stored a rule's integer slots as floats. They go on as they were saved.
        same_dtype = slot.dtype == expected.dtype or (is_inexact(slot) and not is_inexact(expected))
        if slot.shape != expected.shape or not same_dtype:
            raise ValueError(
                f"The state's {name} of {path!r} has shape {slot.shape} and dtype {slot.dtype}; "
                f"expected {expected.shape} and {expected.dtype}. {_CONVERT}"
            )


def write_slots(trees: dict[str, PyTree], paths: Sequence[str], leaves: Sequence[Slots]) -> dict[str, PyTree]:
    """Puts each leaf's slots into `trees`. It goes by path, since a restored tree may have another order."""
    by_path = dict(zip(paths, leaves, strict=True))
    written = {}
    for name, tree in trees.items():
        flat = flatten(tree)
        for path in set(flat.paths) - by_path.keys():
            raise ValueError(f"The state holds {name} for {path!r}, but there is no such parameter.")
        written[name] = flat.rebuild(by_path[path][name] for path in flat.paths)
    return written
