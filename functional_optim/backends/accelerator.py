"""How a leaf's update reads its row of the packed vectors, which decides what XLA makes of many leaves.

`vectors` is a tree of scalars, and of vectors with a row for each leaf.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.engine.rule import Slots

# XLA merges GPU updates that read the same vector, if that is smaller than this.
_MERGED_BYTES = 1024
_ROWS_PER_WINDOW = _MERGED_BYTES // 8 - 1
# A GPU kernel has up to 96 operands and results. This leaves 12 for the vectors.
_OPERANDS_FOR_LEAVES = 84


def entries(vectors: Any, row: int | jax.Array) -> Any:
    """One leaf's scalars."""
    index: Any = jax.lax.index_in_dim if isinstance(row, int) else jax.lax.dynamic_index_in_dim
    return jax.tree.map(lambda array: index(array, row, keepdims=False) if array.ndim else array, vectors)


def hidden(row: int) -> jax.Array:
    """A row that the compiler cannot see, so that a CPU gets one compiled loop for all leaves of a shape."""
    return jax.lax.optimization_barrier(jnp.uint32(row))


def for_merged_kernels(
    vectors: Any, rows: Sequence[int], params: Sequence[jax.Array], slots: Sequence[Slots]
) -> Iterator[tuple[int, jax.Array, Any]]:
    """Yields each leaf's index, parameter and scalars, such that a GPU updates a batch of leaves at a time.

    If XLA's merging stops in the middle of a leaf, that leaf is read twice and copied. So each batch, which
    fits one kernel, reads the vectors through a barrier of its own.
    """
    small = all(array.size * array.dtype.itemsize < _MERGED_BYTES for array in jax.tree.leaves(vectors))
    for window in _windows(_batches(params, slots)):
        leaves = [i for batch in window for i in batch]
        places = {i: rows[i] if small else place for place, i in enumerate(leaves)}
        narrow = functools.partial(_rows_of, np.array([rows[i] for i in leaves]))
        visible = vectors if small else jax.tree.map(narrow, vectors)
        for batch in window:
            # The parameter makes each barrier unique; XLA would merge equal ones.
            own, first = jax.lax.optimization_barrier((visible, params[batch[0]]))
            for i in batch:
                yield i, first if i == batch[0] else params[i], entries(own, places[i])


def _rows_of(rows: np.ndarray, array: jax.Array) -> jax.Array:
    return array[rows] if array.ndim else array


def _batches(params: Sequence[jax.Array], slots: Sequence[Slots]) -> Iterator[list[int]]:
    alike = collections.defaultdict(list)
    for i, param in enumerate(params):
        alike[param.shape, len(slots[i])].append(i)
    for (_, slot_count), leaves in alike.items():
        size = max(1, _OPERANDS_FOR_LEAVES // (3 + 2 * slot_count))
        yield from (leaves[at : at + size] for at in range(0, len(leaves), size))


def _windows(batches: Iterator[list[int]]) -> Iterator[list[list[int]]]:
    window: list[list[int]] = []
    for batch in batches:
        if sum(map(len, window)) + len(batch) > _ROWS_PER_WINDOW:
            yield window
            window = []
        window.append(batch)
    yield window
