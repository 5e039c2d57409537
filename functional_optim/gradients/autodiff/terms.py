"""Descriptions of a gradient that is mostly zeros, as a sum of terms."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from functional_optim.gradients.rows import UNUSED, Rows, listed, replaced
from functional_optim.gradients.slices import varying_rank
from functional_optim.jax_compat.mesh_axes import sharded_as_rows


class Shared(NamedTuple):
    """`value` if a branch was `taken`, and zeros otherwise. Other gradients may have the same `value`."""

    value: Any
    taken: Any


@jax.tree_util.register_pytree_with_keys_class
class FixedRows(Rows):
    """Rows that a constant slice takes, such as one half of a fused matrix."""


class Slices(NamedTuple):
    """A term that is zero where `flags` is false. They have the gradient's rank, and broadcast to it."""

    flags: Any


class Carried(NamedTuple):
    """What a loop's carry at `position` held before this iteration."""

    position: int


Sparse: TypeAlias = Rows | Slices
Terms: TypeAlias = tuple[Shared | Sparse | Carried, ...] | None
"""What an array is the sum of. Zeros have no terms, and `None` says that nothing is known."""


class Described(NamedTuple):
    """An array and its terms."""

    dense: Any
    terms: Terms = None

    @property
    def shared(self) -> Shared | None:
        """The array's only term, if it has one and that is shared."""
        term, *others = self.terms or (None,)
        return term if isinstance(term, Shared) and not others else None

    def sparse(self) -> Sparse | None:
        """The sum of the terms, if there are some and all are sparse."""
        terms: Sequence[Any] = self.terms or ()
        if not terms or not all(isinstance(term, Sparse) for term in terms):
            return None
        if len(terms) == 1:
            return terms[0]
        if all(isinstance(term, Rows) for term in terms):
            kind = FixedRows if all(isinstance(term, FixedRows) for term in terms) else Rows
            parts = zip(*((term.indices, term.values) for term in terms), strict=True)
            indices, values = map(jnp.concatenate, parts)
            return kind(indices, values, terms[0].length)
        return Slices(functools.reduce(jnp.logical_or, map(flags_of, terms)))


def flags_of(term: Sparse) -> jax.Array:
    """The flags of a term as `Slices`."""
    if isinstance(term, Slices):
        return term.flags
    return listed(term).reshape(-1, *[1] * (term.values.ndim - 1))


def chooses_slices(term: Sparse) -> bool:
    """Whether a term within one layer selects experts at run time, unlike a fixed part or an element."""
    return isinstance(term, Slices) or (not isinstance(term, FixedRows) and term.values.ndim > 1)


def only_if(taken: Any, term: Sparse) -> Sparse:
    """`term` if `taken` is true, and otherwise a term that lists nothing."""
    if isinstance(term, Slices):
        return Slices(term.flags & taken)
    return replaced(term, indices=jnp.where(taken, term.indices, UNUSED))


def no_rows(table: Any, count: int) -> Rows:
    """`Rows` with `count` unused entries, for a gradient of the type `table`."""
    indices, values = jnp.full(count, UNUSED, jnp.int32), jnp.zeros((count, *table.shape[1:]), table.dtype)
    return Rows(*sharded_as_rows(indices, values, table), table.shape[0])


def viewed(term: Sparse, shape: Sequence[int], order: Sequence[int], after: Any) -> Sparse | None:
    """The term of an array of `shape`, once that is transposed to `order` and has the type `after`."""
    shape = [shape[axis] for axis in order]
    if isinstance(term, Rows):
        if order[0] == 0 and after.shape[:1] == (shape[0],):
            values = term.values.transpose(order).reshape(term.values.shape[0], *after.shape[1:])
            return type(term)(*sharded_as_rows(term.indices, values.astype(after.dtype), after), term.length)
        if after.shape != (1, *shape) or not chooses_slices(term):
            return None
    flags = flags_of(term).transpose(order)
    if after.shape == (1, *shape):
        return Slices(flags[None])
    rank = varying_rank(flags)
    if list(after.shape[:rank]) != shape[:rank]:
        return None
    return Slices(flags.reshape(*flags.shape[:rank], *[1] * (after.ndim - rank)))


def moved(term: Sparse, places: Rows) -> Sparse:
    """The term of an array after its rows were written at `places.indices` of a larger one."""
    if isinstance(term, Rows):
        indices = places.indices.at[term.indices].get(
            mode="fill", fill_value=UNUSED, wrap_negative_indices=False
        )
        return (type(places) if isinstance(term, FixedRows) else Rows)(indices, term.values, places.length)
    flags = jnp.broadcast_to(term.flags, (places.indices.shape[0], *term.flags.shape[1:]))
    return Slices(jnp.zeros((places.length, *flags.shape[1:]), bool).at[places.indices].set(flags))


def summed_over_devices(term: Sparse, axes: tuple[Any, ...]) -> Sparse:
    """The term of a `psum`: every device's rows, or any device's slices."""
    if isinstance(term, Slices):
        return Slices(jax.lax.psum(term.flags.astype(jnp.int32), axes) > 0)
    is_mine = jnp.arange(jax.lax.axis_size(axes), dtype=jnp.int32) == jax.lax.axis_index(axes)

    def gathered(part: jax.Array) -> jax.Array:  # unlike all_gather, this gives a replicated type
        spread = jnp.where(is_mine.reshape(-1, *[1] * part.ndim), part[None], jnp.zeros((), part.dtype))
        return jax.lax.psum(spread, axes)

    return unstacked(replaced(term, indices=gathered(term.indices), values=gathered(term.values)))


def unstacked(term: Sparse) -> Sparse:
    """The sum of terms that are stacked along a new first axis."""
    if isinstance(term, Slices):
        return Slices(term.flags.any(axis=0))
    return jax.tree.map(lambda part: jax.lax.collapse(part, 0, 2), term)
