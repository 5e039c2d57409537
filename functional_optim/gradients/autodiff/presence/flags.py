"""Whether a gradient reaches a value, and how that answer is combined and moved.

| a flag | says that the value is reached |
| --- | --- |
| `False`, `True` | never, or always and as a whole |
| `Unknown` | as the notes will tell. It appears only in a walk without notes |
| a boolean array | where it is true. It lines up with the value's leading axes, as a `Maybe`'s flag does |
| `Listing` | in some rows. It appears only on a table |
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.gradients import slices
from functional_optim.gradients.rows import UNUSED
from functional_optim.jax_compat.axes import Axes
from functional_optim.jax_compat.dropping_scatter import scatter
from functional_optim.jax_compat.mesh_axes import greatest
from functional_optim.jax_compat.rearrangements import Move


@dataclasses.dataclass(frozen=True)
class Unknown:
    """A flag that depends on the notes.

    Attributes:
        is_certain: Whether some part of the value is always reached.
        gates: The `(switch, branch, count)` of each mapped branch that is enough to reach it. Every example
            takes some branch, so a value that all of them use gets a plain array, as under a `cond`.
    """

    is_certain: bool = False
    gates: frozenset[tuple[int, int, int]] = frozenset()


SOMETIMES, PARTLY = Unknown(), Unknown(is_certain=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Listing:
    """The `indices` of the reached rows among `length`, with -1 for an unused entry.

    A table can be `present` with no row listed, as after a lookup of no ids.
    """

    present: jax.Array
    indices: jax.Array
    length: int = dataclasses.field(metadata={"static": True})


Flag: TypeAlias = Any
"""One of the kinds in the table above."""


def is_certain(flag: Flag) -> bool:
    """Whether a flag is known, without the notes, to reach at least a part of its value."""
    return flag is True or (isinstance(flag, Unknown) and flag.is_certain)


def outline(flag: Flag) -> Flag:
    """What a walk without notes, in another plan, may assume of a flag."""
    if isinstance(flag, bool):
        return flag
    return PARTLY if is_certain(flag) else SOMETIMES


def whole(flag: Flag) -> Flag:
    """Whether any part is reached. That is PyTorch's answer wherever an operation takes the whole tensor."""
    if isinstance(flag, bool | Unknown):
        return True if is_certain(flag) else flag
    if isinstance(flag, Listing):
        return flag.present
    return flag.any() if flag.ndim else flag


def as_array(flag: Flag) -> jax.Array:
    """A flag that is not `Unknown` as booleans."""
    if isinstance(flag, Listing):
        return scatter(jnp.zeros(flag.length, bool), flag.indices, True, "set")
    return jnp.asarray(flag)


def either(first: Flag, second: Flag) -> Flag:
    """The flag of a value that has two uses."""
    if first is False or first is second or second is True:
        return second
    if second is False or first is True:
        return first
    if isinstance(first, Unknown):
        gates = first.gates | second.gates
        for switch, _, count in second.gates:
            if all((switch, branch, count) in gates for branch in range(count)):
                return True
        return Unknown(first.is_certain or second.is_certain, gates)
    if isinstance(first, Listing) and isinstance(second, Listing):
        indices = jnp.concatenate([first.indices, second.indices])
        return Listing(first.present | second.present, indices, first.length)
    if any(not isinstance(flag, Listing) and flag.ndim == 0 for flag in (first, second)):
        # As in PyTorch, a table that is also used whole has a dense gradient.
        first, second = (flag.present if isinstance(flag, Listing) else flag for flag in (first, second))
    return slices.either(as_array(first), as_array(second))


def only_if(flag: Flag, condition: jax.Array) -> Flag:
    """`flag` where `condition` is true. That is a scalar, or lines up with the value."""
    if isinstance(flag, bool):
        return condition if flag else False
    if isinstance(flag, Listing):
        return Listing(flag.present & condition, jnp.where(condition, flag.indices, UNUSED), flag.length)
    return slices.both(flag, condition)


def one_of(flags: Sequence[Flag], is_taken: Any) -> Flag:
    """The flag of the branch `i` for which `is_taken(i)` is true. Without notes, `is_taken` is `None`."""
    if all(flag is flags[0] for flag in flags):
        return flags[0]
    if is_taken is None:
        if all(map(is_certain, flags)):
            return PARTLY
        return SOMETIMES
    so_far: Flag = False
    for i, flag in enumerate(flags):
        if flag is False:
            continue
        flag = only_if(flag, is_taken(i))
        both_list = isinstance(flag, Listing) and isinstance(so_far, Listing)
        so_far = _overlaid(so_far, flag) if both_list else either(so_far, flag)
    return so_far


def _overlaid(first: Any, second: Any) -> Listing:
    """The sum of two listings of which at most one lists anything, so that they can share their entries."""
    sizes = [listing.indices.shape[0] for listing in (first, second)]
    most = max(sizes) if all(isinstance(size, int) for size in sizes) else jax.core.max_dim(*sizes)
    padded = [
        jnp.pad(listing.indices, (0, most - size), constant_values=UNUSED)
        for listing, size in zip((first, second), sizes, strict=True)
    ]
    return Listing(first.present | second.present, jnp.maximum(*padded), first.length)


def moved(flag: Flag, axes: Axes) -> Flag:
    """The flag of an operand, from that of the result. It is merged along the axes that are not kept."""
    if isinstance(flag, bool | Unknown):
        return flag if any(to is not None for to in axes) else whole(flag)
    if isinstance(flag, Listing):
        if axes[:1] == (0,):
            return flag
        if 0 not in axes:
            return flag.present
        flag = as_array(flag)
    varying = slices.varying_axes(flag)
    kept = {axis: to for axis, to in enumerate(axes) if to in varying}
    if not kept:
        return whole(flag)
    if len(kept) == len(varying) and all(axis == to for axis, to in kept.items()):
        return flag
    merged = [axis for axis in range(flag.ndim) if axis not in kept.values()]
    shape = [flag.shape[kept[axis]] if axis in kept else 1 for axis in range(max(kept) + 1)]
    return flag.any(merged, keepdims=True).transpose(*kept.values(), *merged).reshape(shape)


def before_move(flag: Flag, move: Move) -> Flag:
    """The flag of a stack, from that of a result in which its slices have other places."""
    if isinstance(flag, bool):
        return flag
    if isinstance(flag, Unknown):  # the part that is always reached may be another operand's
        return dataclasses.replace(flag, is_certain=False)
    flag = as_array(flag)
    for run in move.runs:
        if run.axis in slices.varying_axes(flag):
            along = jnp.moveaxis(flag, run.axis, 0)
            in_old_places = jnp.zeros((run.length, *along.shape[1:]), bool)
            in_old_places = in_old_places.at[np.array(run.source, int)].set(along[np.array(run.target, int)])
            flag = jnp.moveaxis(in_old_places, 0, run.axis)
    return moved(flag, move.axes)


def before_reshape(flag: Flag, before: tuple[int, ...], after: tuple[int, ...]) -> Flag:
    """The flag of a stack of the shape `before`, from its flag in the shape `after`."""
    if isinstance(flag, bool | Unknown):
        return flag
    flag = as_array(flag)
    old, new = _counts(before), _counts(after)
    varying = [new[axis + 1] for axis in slices.varying_axes(flag)]
    # The counts that both shapes have cut their axes into groups, each of which is reshaped alone. In each,
    # the flag gets the fewest old axes that tell its entries apart, and repeats them to fill those.
    shape, entries, repeats = [1] * len(before), [], []
    for start, end in itertools.pairwise(sorted({*old} & {*new})):
        finest = max((count for count in varying if start < count <= end), default=start)
        needed = next(count for count in old if count % finest == 0)
        entries.append(finest // start)
        repeats.append(needed // finest)
        for axis, size in enumerate(before):
            if start < old[axis + 1] <= needed:
                shape[axis] = size
        spanned = [size if start < new[axis + 1] <= finest else 1 for axis, size in enumerate(after)]
        flag = slices.both(flag, np.ones(spanned, bool))
    flag = flag.reshape(entries)
    for axis, count in enumerate(repeats):
        flag = jnp.repeat(flag, count, axis)
    flag = flag.reshape(shape)
    return flag.reshape(shape[: slices.varying_rank(flag)])


def _counts(shape: Sequence[int]) -> list[int]:
    """The number of elements in the first 0, 1, 2, ... axes."""
    return [math.prod(shape[:rank]) for rank in range(len(shape) + 1)]


def looked_up(flag: Flag, rows: jax.Array, length: int, is_window: bool) -> Flag:
    """The flag of a table, from that of a lookup whose elements come from `rows`."""
    if isinstance(flag, Listing):
        indices = rows.at[flag.indices].get(mode="fill", fill_value=UNUSED, wrap_negative_indices=False)
        return Listing(flag.present, indices, length)
    flag = jnp.asarray(flag)
    if is_window and slices.varying_rank(flag) > 1:  # some experts of some layers
        each = jnp.broadcast_to(flag, (len(rows), *flag.shape[1:]))
        return scatter(jnp.zeros((length, *flag.shape[1:]), bool), rows, each, "set")
    by_row = moved(flag, tuple(None if size == 1 else axis for axis, size in enumerate(rows.shape)))
    return Listing(whole(flag), jnp.where(slices.padded(by_row, rows.ndim), rows, UNUSED).ravel(), length)


def looked_up_in_copies(flag: Flag, rows: jax.Array, length: int, axis: int, axes: Axes) -> jax.Array:
    """`looked_up` along `axis` of an array that holds a table for each example. Each gets its own flags."""
    rank = max(jnp.ndim(flag), rows.ndim)
    rows = jnp.where(
        slices.padded(slices.both(flag, rows != UNUSED), rank), slices.padded(rows, rank), length
    )
    shape, index = [], []
    for to in axes:
        if to is None or to >= rank:
            shape.append(1)
            index.append(jnp.zeros_like(rows))
        else:
            shape.append(rows.shape[to])
            index.append(jax.lax.broadcasted_iota(rows.dtype, rows.shape, to))
    shape[axis], index[axis] = length + 1, rows  # one more row takes the unused entries
    return jax.lax.slice_in_dim(jnp.zeros(shape, bool).at[tuple(index)].set(True), 0, length, axis=axis)


def in_any(stacked: Flag) -> Flag:
    """Merges the flags of one value that the iterations of a loop, or some devices, have stacked."""
    if isinstance(stacked, Listing):
        return Listing(stacked.present.any(), stacked.indices.ravel(), stacked.length)
    return stacked.any(axis=0)


def on_any_device(flag: Flag, axes: tuple[Any, ...]) -> Flag:
    """A flag that is no `Listing`, made the same on all devices along `axes`."""
    if not axes or isinstance(flag, bool | Unknown):
        return flag
    return greatest(flag.astype(jnp.int32), axes) > 0
