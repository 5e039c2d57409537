"""The equations that make a table's gradient, by adding the cotangents of its lookups into rows."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.jax_compat.factoring import blocks, terms
from functional_optim.jax_compat.factoring.blocks import Factored
from functional_optim.jax_compat.factoring.products import folded
from functional_optim.jax_compat.factoring.terms import Term, make_term


def scatter_add(eqn: Any, operands: Sequence[Any], known: Sequence[Factored | None]) -> Factored | None:
    """`scatter-add`, the transposition of a `gather`."""
    (table, indices, updates), numbers = operands, eqn.params["dimension_numbers"]
    if known[0] is None or numbers.operand_batching_dims:
        return None
    in_window = [axis for axis in range(np.ndim(table)) if axis not in numbers.inserted_window_dims]
    dims = dict(zip(in_window, numbers.update_window_dims, strict=True))
    starts = folded(indices, [range(np.ndim(indices) - 1), [np.ndim(indices) - 1]])
    by_axis = dict(zip(numbers.scatter_dims_to_operand_dims, starts.T, strict=True))
    clips = eqn.params["mode"] == jax.lax.GatherScatterMode.CLIP
    rows = _in_windows(np.shape(table), by_axis, clips, updates, known[2], dims)
    return None if rows is None else blocks.added(known[0], rows)


def update_slice(eqn: Any, operands: Sequence[Any], known: Sequence[Factored | None]) -> Factored | None:
    """`dynamic_update_slice` of zeros, the transposition of a `dynamic_slice`."""
    table, update, *starts = operands
    if known[0] is None or known[0].blocks:
        return None
    by_axis = {axis: folded(start, [[]]) for axis, start in enumerate(starts)}
    return _in_windows(np.shape(table), by_axis, True, update, known[1], {axis: axis for axis in by_axis})


def _in_windows(
    shape: Sequence[int],
    starts: dict[int, jax.Array],
    clips: bool,
    updates: Any,
    known: Factored | None,
    dims: dict[int, int],
) -> Factored | None:
    """Zeros of `shape` with windows added, if those are whole rows along one axis.

    Args:
        shape: The table's.
        starts: For some of its axes, where each window starts.
        clips: Whether a window that does not fit is moved into the table. Otherwise it is dropped.
        updates: The windows.
        known: Their factors, if they have any.
        dims: For the table's axes that a window keeps, the axis of `updates`.
    """
    window = [np.shape(updates)[dims[axis]] if axis in dims else 1 for axis in range(len(shape))]
    partial = [axis for axis in range(len(shape)) if window[axis] < shape[axis]]
    if len(partial) != 1 or partial[0] not in starts:
        return None
    (axis,) = partial

    fits = jnp.ones_like(starts[axis], bool)
    for indexed, start in starts.items():
        fits &= clips | (_clipped(start, shape[indexed] - window[indexed]) == start)
    first = _clipped(starts[axis], shape[axis] - window[axis]).astype(jnp.int32)
    rows = (first[:, None] + np.arange(window[axis], dtype=np.int32)[None]).ravel()
    fits = jnp.repeat(fits, window[axis])

    within_row = [dims[kept] for kept in sorted(dims) if kept != axis]
    of_rows = [dim for dim in range(np.ndim(updates)) if dim not in dims.values()]
    of_rows += [dims[axis]] if axis in dims else []
    parts = _factored_rows(known, np.shape(updates), of_rows, within_row)
    if not parts:
        plain = folded(updates, [[], of_rows, within_row])
        parts = (make_term([plain], [(0, plain.shape[2])]),)

    def placed(term: Term) -> Term:
        each = term.factors[0].shape[1] // len(rows)
        return terms.in_rows(term, jnp.repeat(rows, each), jnp.repeat(fits, each), shape[axis])

    rows_first = blocks.of_terms((shape[axis], *shape[:axis], *shape[axis + 1 :]), *map(placed, parts))
    return blocks.transposed(rows_first, [*range(1, axis + 1), 0, *range(axis + 1, len(shape))])


def _clipped(start: jax.Array, last: int) -> jax.Array:
    return jnp.clip(start, 0, min(last, jnp.iinfo(start.dtype).max))


def _factored_rows(
    known: Factored | None, shape: Sequence[int], of_rows: Sequence[int], within_row: Sequence[int]
) -> tuple[Term, ...] | None:
    """Rows that are products themselves, as of an expert that was looked up, with their tokens in a line."""

    def as_tokens(term: Term) -> Term | None:
        if any(map(terms.is_one_hot, term.factors)):
            return None
        ordered = terms.transposed(term, shape, [*of_rows, *within_row])
        return None if ordered is None else terms.summed(ordered, math.prod(shape[axis] for axis in of_rows))

    return blocks.each_term(blocks.all_terms(known, shape), as_tokens)
