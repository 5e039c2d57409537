"""Updating only the listed rows of a leaf, in XLA."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.backends.interface import Leaf, Update, Updated, Vectors
from functional_optim.base.dtypes import no_update, update_between
from functional_optim.base.stacks import Stack
from functional_optim.jax_compat.dropping_scatter import scatter


def as_dense(indices: jax.Array, values: jax.Array, param: jax.Array) -> jax.Array:
    """The gradient of all of `param`, with zeros in the rows that are not listed."""
    return _written(jnp.zeros_like(param, values.dtype), indices, values)


def _written(array: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    return scatter(array, indices, rows, "set")


def update_rows(task: Update, stack: Stack, vectors: Vectors, leaf: Leaf) -> Updated:
    """Gathers the rows, applies the rule, and scatters the results. A stack's first axis is axis 0."""
    indices, length = leaf.indices, len(leaf.param)
    assert indices is not None

    def gather(array: jax.Array) -> jax.Array:
        # Clip them here, since checkify would report an index out of range even under mode="clip".
        inside = jnp.clip(indices, 0, length - 1)
        return array.at[inside].get(mode="clip", wrap_negative_indices=False) if array.ndim else array

    param, slots = jax.tree.map(gather, (leaf.param, leaf.slots))
    if stack.axes:
        vectors, stack = jax.tree.map(gather, vectors), stack._replace(shape=(len(indices), *stack.shape[1:]))
    go = vectors.go.any(tuple(range(1, vectors.go.ndim))) & (indices >= 0) & (indices < length)
    per_row = Stack((0,), indices.shape)
    if vectors.seeds is not None:  # each element gets the random bits that it has in the whole leaf
        shift = (indices - jnp.arange(len(indices), dtype=indices.dtype)).astype(jnp.uint32)
        shift *= np.uint32(math.prod(param.shape[1:]) % 2**32)
        vectors = vectors._replace(
            seeds=vectors.seeds + per_row.against(shift, len(stack.axes) or param.ndim)
        )
    grad = jnp.where(per_row.against(go, param.ndim), leaf.grad, 0)  # keeps a NaN out of derivatives
    new, slots = task.apply(vectors, Leaf(param, grad, slots, leaf.form), stack)
    old = leaf.param
    if task.as_updates:
        new, old = update_between(param, new, leaf.form.update_dtype), no_update(old, leaf.form.update_dtype)
    # XLA scatters in place only if every read of the old rows provably comes first.
    # See https://github.com/openxla/xla/blob/main/xla/service/copy_insertion.h.
    rows, whole = jax.lax.optimization_barrier(((new, slots), (old, leaf.slots)))
    targets = jnp.where(go, indices, length)
    return jax.tree.map(lambda array, part: _written(array, targets, part), whole, rows)
