"""The values of the rows that the core lists."""

import math

import jax
import jax.numpy as jnp

from functional_optim.gradients.autodiff.savings.terms import no_rows
from functional_optim.gradients.rows import UNUSED, Rows, add_at, kept, listed
from functional_optim.jax_compat.mesh_axes import replicated, sharded_as_rows

# Up to this many elements, `Rows` keep an entry for each lookup even if the table itself is smaller.
_SMALL = 2**16


def rows_at(indices: jax.Array, dense: jax.Array, added: Rows | None, are_the_same: bool) -> Rows:
    """The `Rows` that list `indices` of the gradient `dense`.

    Args:
        indices: The rows that the loss reaches.
        dense: The plain derivative. It is dead code if `added` can be used.
        added: The rows that the backward pass adds to zeros to make `dense`, if those were found. They lack
            the lookups of slope zero, and have zeros for those that a later branch discards.
        are_the_same: Whether every lookup always reaches the loss, so that `added` has no such zeros.
    """
    table, count = jax.typeof(dense), indices.shape[0]
    is_static = all(isinstance(size, int) for size in (count, *table.shape))
    if is_static and count > table.shape[0] and count * math.prod(table.shape[1:]) > _SMALL:
        # Many lookups of small parts of few rows, as in a stack of tables. Each would hold a whole row.
        return _whole_table(indices, dense)
    if added is not None and are_the_same and added.indices.shape == indices.shape:
        return kept(added)
    if added is None:
        return kept(Rows(*sharded_as_rows(indices, _gathered(indices, dense), table), table.shape[0]))
    wanted, values = sharded_as_rows(added.indices, added.values, table)
    values = add_at(no_rows(table, count).values, _places(wanted, indices), values)
    return kept(Rows(*sharded_as_rows(indices, values, table), table.shape[0]))


def _whole_table(indices: jax.Array, dense: jax.Array) -> Rows:
    is_listed = listed(Rows(indices, dense, len(dense)))
    every = jnp.where(is_listed, jnp.arange(len(dense), dtype=indices.dtype), UNUSED)
    return kept(Rows(*sharded_as_rows(every, dense, jax.typeof(dense)), len(dense)))


def _gathered(indices: jax.Array, dense: jax.Array) -> jax.Array:
    """The rows of `dense` at `indices`, with zeros where an index comes again."""
    is_first = _places(indices, indices) == jnp.arange(indices.shape[0], dtype=jnp.int32)
    options = {"mode": "fill", "fill_value": 0, "wrap_negative_indices": False}
    return replicated(dense).at[jnp.where(is_first, indices, UNUSED)].get(**options)  # type: ignore[arg-type]


def _places(wanted: jax.Array, indices: jax.Array) -> jax.Array:
    """The first position in `indices` of each of `wanted`, or -1.

    A stable sort of both puts that position at the start of each run of equal values. Unlike `searchsorted`,
    this works for the symbolic sizes of `jax.export`.
    """
    count, keys = indices.shape[0], jnp.concatenate([indices, wanted.astype(indices.dtype)])
    positions = jnp.arange(keys.shape[0], dtype=jnp.int32)
    rising, order = jax.lax.sort_key_val(keys, positions)
    starts = jax.lax.cummax(jnp.where(rising != jnp.roll(rising, 1), positions, 0))
    first = jnp.zeros_like(order).at[order].set(order[starts])[count:]
    return jnp.where((first < count) & (wanted != UNUSED), first, UNUSED)
