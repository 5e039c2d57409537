"""The gradient leaf that holds one gradient for each example."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import widened, working_dtype
from functional_optim.base.types import Grads, Shape
from functional_optim.engine.placement import across_shards
from functional_optim.gradients.clipping import squared_magnitude
from functional_optim.gradients.leaves import Maybe
from functional_optim.jax_compat.factoring.blocks import Block
from functional_optim.jax_compat.lowering import Target, dispatch
from functional_optim.privacy.book_keeping import (
    SquaredNorm,
    multiplied_out,
    over_examples,
    squared_norm,
    sum_axis_by_axis,
)

_LARGE_ROW = 4096  # elements. A loop for each smaller leaf would cost more to compile than it saves.


class Backward(Protocol):
    """The function that `PrivateOptimizer.forward` returns. It adds a batch's gradients to `grads`."""

    def __call__(self, grads: Grads = None) -> Grads: ...


class Examples(NamedTuple):
    """One parameter's gradients from one `backward`. Each array but the stamp has a row for each example.

    Attributes:
        blocks: The parts of the gradients that are not zero, each whole or as its factors.
        real: False for padding, whose rows may hold anything.
        stamp: Which step the gradients are for.
    """

    blocks: tuple[Block, ...]
    real: jax.Array
    stamp: jax.Array

    @functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
    def dense(self, shape: Shape, dtype: np.dtype) -> jax.Array:
        """The gradients in full, with zeros for padding."""

        def rows(blocks: tuple[Block, ...], real: jax.Array) -> jax.Array:
            return only_rows(
                real, jax.vmap(lambda of_example, _: _assembled(of_example, shape, dtype))(blocks, real)
            )

        like = jax.ShapeDtypeStruct(self.real.shape, dtype, sharding=jax.typeof(self.real).sharding)
        return across_shards(rows, (self.blocks, self.real), like)

    @property
    def has_factors(self) -> bool:
        """Whether any part of the gradients is kept as factors."""
        return any(block.terms for block in self.blocks)

    def pinned(self) -> "Examples":
        """The same gradients, of which every reader gets the same bits.

        XLA may skip a rounding to half precision for one reader and not for another. The norm would then be
        that of other numbers than the sum takes, and an example could pass the bound.
        """

        def pin(array: jax.Array) -> jax.Array:
            is_narrow = working_dtype(array.dtype) != array.dtype
            return jax.lax.optimization_barrier(array) if is_narrow else array  # a barrier costs memory

        return self._replace(blocks=jax.tree.map(pin, self.blocks))

    def one(self, row: jax.Array, is_wanted: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
        """One example's gradient in full, or zeros unless it `is_wanted`."""

        def picked(rows: jax.Array) -> jax.Array:
            # For `rows[row]`, XLA would gather every example of a sharded batch on every device.
            return jnp.where(is_wanted, jnp.take(rows, row[None], axis=0, mode="clip")[0], 0)

        return _assembled(jax.tree.map(picked, self.blocks), shape, dtype)

    def squared_norms(self) -> SquaredNorm:
        """Each example's squared 2-norm, in float32 or wider."""
        zeros = jnp.zeros(self.real.shape, jnp.float32)
        norms = [SquaredNorm(zeros, zeros)]
        for block in self.blocks:
            if block.whole is None:
                norms.append(jax.vmap(squared_norm)(block.terms))
            else:
                norms.append(SquaredNorm(row_squares(block.whole), zeros))
        return jax.tree.map(lambda *parts: widest_sum(parts), *norms)

    def weighted_sum(self, weights: jax.Array, keep: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
        """The sum over the examples in `keep`. The others may hold anything."""
        sums = []
        for block in self.blocks:
            if block.whole is None:
                terms = tuple(over_examples(term, weights, keep) for term in block.terms)
                sums.append(Block(block.start, block.shape, terms))
            else:
                sums.append(Block(block.start, block.shape, whole=_sum_of_rows(block.whole, weights, keep)))
        return _assembled(sums, shape, dtype)


def _sum_of_rows(rows: jax.Array, weights: jax.Array, keep: jax.Array) -> jax.Array:
    """The weighted sum of the rows in `keep`, in float32 or wider.

    On a CPU, XLA's sum over a first axis reads against the order in memory. Adding one large row at a time
    is some fifty times as fast. On other devices, and across shards, the plain sum is the better one.
    """
    dtype = working_dtype(rows.dtype)

    def for_target(
        target: Target, _: object, rows: jax.Array, weights: jax.Array, keep: jax.Array
    ) -> jax.Array:
        has_large_rows = len(rows) > 0 and math.prod(rows.shape[1:]) >= _LARGE_ROW
        if target.platform != "cpu" or target.sharded or not has_large_rows:
            return jnp.sum(only_rows(keep, rows.astype(dtype) * _column(weights, rows)), axis=0)

        def add_row(index: jax.Array, total: jax.Array) -> jax.Array:
            return total + jnp.where(keep[index], rows[index].astype(dtype) * weights[index], 0)

        return jax.lax.fori_loop(0, len(rows), add_row, jnp.zeros(rows.shape[1:], dtype))

    like = jax.ShapeDtypeStruct(rows.shape[1:], dtype)
    return dispatch(for_target, (rows, weights.astype(dtype), keep), like=like)


def widest_sum(arrays: Sequence[jax.Array]) -> jax.Array:
    """The sum of some arrays, in the widest of their dtypes."""
    dtype = max((array.dtype for array in arrays), key=lambda dtype: dtype.itemsize)
    return functools.reduce(jnp.add, (array.astype(dtype) for array in arrays))


def _assembled(blocks: Sequence[Block], shape: Shape, dtype: np.dtype) -> jax.Array:
    """The array that has these blocks, and zeros elsewhere."""
    total = jnp.zeros(shape, dtype)
    for block in blocks:
        part = multiplied_out(block.terms, block.shape) if block.whole is None else block.whole
        part = part.astype(dtype)
        total = part if block.shape == shape else jax.lax.dynamic_update_slice(total, part, block.start)
    return total


def _column(vector: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.expand_dims(vector, range(1, rows.ndim))


def only_rows(keep: jax.Array, rows: jax.Array) -> jax.Array:
    """`rows` with zeros in place of those that are not in `keep`."""
    return jnp.where(_column(keep, rows), rows, 0)


def row_squares(rows: jax.Array) -> jax.Array:
    """Each row's squared 2-norm, in float32 or wider."""
    rows = jax.lax.optimization_barrier(rows)  # past a reshape, XLA would sum over several axes at once
    return jax.vmap(sum_axis_by_axis)(squared_magnitude(widened(rows)))


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class PerExample(Maybe):
    """What `backward` puts in a parameter's place.

    It is a `Maybe` that is always present, so `fo.freeze`, `fo.mask` and `fo.zero_grad` see one leaf. Any
    other call that changes it returns a plain `Maybe`, which a private step refuses.
    """

    parts: tuple[Examples, ...]
    shape: Shape
    dtype: np.dtype

    def __init__(self, parts: Sequence[Examples], shape: Shape, dtype: np.dtype) -> None:
        vars(self).update(parts=tuple(parts), shape=shape, dtype=dtype, present=True)

    @property  # type: ignore[misc]
    def value(self) -> jax.Array:
        """The unclipped gradients, with the examples along the first axis. Padding has zeros."""
        return jnp.concatenate([part.dense(self.shape, self.dtype) for part in self.parts])

    def tree_flatten(self) -> tuple[tuple[Examples, ...], tuple[Shape, np.dtype]]:
        """The parameter's shape and dtype are static."""
        return self.parts, (self.shape, self.dtype)

    @classmethod
    def tree_unflatten(cls, static: tuple[Shape, np.dtype], parts: Sequence[Examples]) -> "PerExample":  # type: ignore[override]
        """Undoes `tree_flatten`."""
        return cls(parts, *static)

    def __repr__(self) -> str:
        return f"PerExample(shape={self.shape}, batches={len(self.parts)})"

    __eq__ = object.__eq__
    __hash__ = object.__hash__
