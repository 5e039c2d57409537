"""Padding that a private step can tell from an example, even after the batch's mask was lost.

The sampler fills the padding of each leaf with a fixed pattern, unless a row of the leaf is so short that an
example could match the pattern by chance.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.types import Flag, PyTree

_LEAST_BITS = 32
_PATTERN = np.random.RandomState(0).random_sample(64).astype(np.float32)  # NumPy never changes this stream


def _pattern(leaf: object) -> np.ndarray | None:
    """A row of padding: floats near 0.5, or 0s and 1s, which are valid token ids."""
    if not isinstance(leaf, np.ndarray | jax.Array):
        return None
    values: np.ndarray
    size = math.prod(leaf.shape[1:])
    if jnp.issubdtype(leaf.dtype, jnp.inexact):
        bits, values = size * leaf.dtype.itemsize * 8, 0.25 + _PATTERN / 2
    elif jnp.issubdtype(leaf.dtype, jnp.integer) or leaf.dtype == bool:
        bits, values = size, _PATTERN > 0.5
    else:
        return None
    return np.resize(values.astype(leaf.dtype), leaf.shape[1:]) if bits >= _LEAST_BITS else None


def padded(leaf: Any, rows: np.ndarray, mask: np.ndarray) -> Any:
    """`leaf[rows]`, with the pattern in place of the rows that are not in `mask`."""
    filler = None if mask.all() else _pattern(leaf)
    if isinstance(leaf, jax.Array):
        with jax.transfer_guard_host_to_device("allow"):  # the sample is drawn on the host
            column = mask.reshape(-1, *[1] * (leaf.ndim - 1))
            return leaf[rows] if filler is None else jnp.where(column, leaf[rows], filler[None])
    taken = leaf[rows]
    if filler is not None:
        taken[~mask] = filler
    return taken


def is_padding(data: PyTree) -> Flag:
    """For each row of a batch, whether some leaf holds the pattern there."""
    matches = []
    for leaf in map(jnp.asarray, jax.tree.leaves(data)):
        if (pattern := _pattern(leaf)) is not None:
            matches.append(jnp.all(leaf == pattern[None], axis=range(1, leaf.ndim)))
    return jnp.any(jnp.stack(matches), axis=0) if matches else False
