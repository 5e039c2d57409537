"""The flags of a table's slices and rows, from those of an array that holds them in other places."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.gradients import slices
from functional_optim.gradients.autodiff.presence import flags
from functional_optim.gradients.autodiff.presence.flags import Flag, Listing, Unknown
from functional_optim.gradients.rows import UNUSED
from functional_optim.jax_compat.axes import Axes
from functional_optim.jax_compat.dropping_scatter import scatter
from functional_optim.jax_compat.rearrangements import Move


def before_move(flag: Flag, move: Move) -> Flag:
    """The flag of a stack, from that of a result in which its slices have other places."""
    if isinstance(flag, bool):
        return flag
    if isinstance(flag, Unknown):  # the part that is always reached may be another operand's
        return dataclasses.replace(flag, is_certain=False)
    flag = flags.as_array(flag)
    for run in move.runs:
        if run.axis in slices.varying_axes(flag):
            along = jnp.moveaxis(flag, run.axis, 0)
            in_old_places = jnp.zeros((run.length, *along.shape[1:]), bool)
            in_old_places = in_old_places.at[np.array(run.source, int)].set(along[np.array(run.target, int)])
            flag = jnp.moveaxis(in_old_places, 0, run.axis)
    return flags.moved(flag, move.axes)


def before_reshape(flag: Flag, before: tuple[int, ...], after: tuple[int, ...]) -> Flag:
    """The flag of a stack of the shape `before`, from its flag in the shape `after`."""
    if isinstance(flag, bool | Unknown):
        return flag
    flag = flags.as_array(flag)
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
    by_row = flags.moved(flag, tuple(None if size == 1 else axis for axis, size in enumerate(rows.shape)))
    return Listing(
        flags.whole(flag), jnp.where(slices.padded(by_row, rows.ndim), rows, UNUSED).ravel(), length
    )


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


class Blocks(NamedTuple):
    """A table of `shape` as a `shard_map` splits it, with the axes that split each of its dimensions."""

    shape: tuple[int, ...]
    splits: tuple[tuple[Any, ...], ...]

    def __call__(self, stacked: Flag, sizes: Mapping[Any, int]) -> Flag:
        """The table's flag, from that of each device's block. `sizes` has the mesh's axes."""
        if isinstance(stacked, Listing):
            return self._of_rows(stacked, sizes)
        return self._of_slices(stacked, sizes)

    def _of_rows(self, stacked: Listing, sizes: Mapping[Any, int]) -> Flag:
        if not self.splits or not self.splits[0]:
            return flags.in_any(stacked)
        names, grid = list(sizes), tuple(sizes.values())
        places = jnp.unravel_index(jnp.arange(math.prod(grid)), grid)
        place = jnp.zeros_like(places[0])
        for axis in self.splits[0]:
            place = place * sizes[axis] + places[names.index(axis)]
        first_rows = (place * stacked.length).astype(stacked.indices.dtype)[:, None]
        indices = jnp.where(stacked.indices == UNUSED, UNUSED, stacked.indices + first_rows)
        return flags.in_any(Listing(stacked.present, indices, self.shape[0]))

    def _of_slices(self, stacked: jax.Array, sizes: Mapping[Any, int]) -> Flag:
        """Blocks are joined along a dimension if they have a flag for each index of it, or else merged."""
        names, grid = list(sizes), tuple(sizes.values())
        local = (*stacked.shape[1:], 1)
        order, joined = [], []
        for dimension, size in enumerate(local):
            split = self.splits[dimension] if dimension < len(self.splits) else ()
            total = size * math.prod(sizes[axis] for axis in split)
            is_joined = bool(split) and total == self.shape[dimension]
            order += [*(names.index(axis) for axis in split if is_joined), len(grid) + dimension]
            joined.append(total if is_joined else size)
        merged = [axis for axis in range(len(grid)) if axis not in order]
        by_device = stacked.reshape(*grid, *local).any(merged, keepdims=True)
        assembled = by_device.transpose(*merged, *order).reshape(joined)
        return assembled if joined[-1] != 1 else assembled[..., 0]
