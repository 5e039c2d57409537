"""`Rows`, the gradient of some rows of a leaf, and the arithmetic on its indices."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functional_optim.base.dtypes import is_numeric, widened
from functional_optim.base.messages import NOT_TREE_MAP, check_inexact, describe
from functional_optim.base.sharding import gathered
from functional_optim.base.types import Flag
from functional_optim.gradients.tripwire import take_tripwire, tripwire_of, was_zeroed
from functional_optim.jax_compat.dropping_scatter import scatter

UNUSED = -1
_KEYS = tuple(map(jax.tree_util.GetAttrKey, ("indices", "values", "tripwire")))


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False)
class Rows:
    """A gradient for some indices of a leaf's axis 0: PyTorch's sparse gradient.

    Attributes:
        indices: Integers, of any shape. The values of a repeated index are summed. -1 marks an unused
            entry, whose values affect no result even if they are NaN. Any other index outside the leaf is an
            error, or if it is traced, unused too.
        values: An array of shape `indices.shape + leaf.shape[1:]`.
        length: The leaf's number of rows, if it is known. It is static. Calls that do not see the
            parameters, such as `fo.grad_norm`, need it to tell that an index is too large.

    Examples:
        >>> fo.Rows([3, 0, 3], jnp.ones((3, 8))).indices.tolist()
        [3, 0, 3]
    """

    indices: jax.Array
    values: jax.Array
    length: int | None

    def __init__(
        self,
        indices: ArrayLike | Sequence[int] | Sequence[Sequence[int]],
        values: ArrayLike,
        length: int | None = None,
    ) -> None:
        if isinstance(indices, Sequence) and type(indices) in (list, tuple, range):
            indices = jnp.asarray(indices, None if len(indices) else jnp.int32)
        if not (length is None or (isinstance(length, int | np.integer) and length >= 0)):
            raise TypeError(f"length is {length!r}; expected the leaf's number of rows, or None.")
        check_known_indices(indices, length, "Rows")
        vars(self).update(indices=indices, values=values, length=None if length is None else int(length))

    def tree_flatten_with_keys(self) -> tuple[Sequence[tuple[object, jax.Array]], int | None]:
        """The indices and the values are the leaves, and a third on which arithmetic over the tree fails."""
        leaves = self.indices, self.values, tripwire_of(self, self.indices)
        return tuple(zip(_KEYS, leaves, strict=True)), self.length

    @classmethod
    def tree_unflatten(cls, length: int | None, leaves: Sequence[jax.Array]) -> Self:
        """Undoes `tree_flatten_with_keys`, without reading the indices."""
        indices, values, tripwire = leaves
        if was_zeroed(tripwire, values):  # zeros as indices would list row 0
            indices = jnp.full_like(indices, UNUSED, jnp.promote_types(indices.dtype, jnp.int8))
        rows = object.__new__(cls)
        vars(rows).update(indices=indices, values=values, length=length)
        take_tripwire(rows, indices, tripwire)
        return rows


@jax.tree_util.register_pytree_with_keys_class
class RowBuffer(Rows):
    """`Rows` with distinct indices, whose size stays the same when `fo.accumulate` adds to them."""


def check_known_indices(indices: Any, length: int | None, what: str) -> None:
    """Raises for an index outside a leaf of `length` rows, other than -1. Traced ones cannot be checked."""
    if not isinstance(indices, int | np.integer | np.ndarray | jax.Array):
        return
    if isinstance(indices, jax.core.Tracer) or not getattr(indices, "is_fully_addressable", True):
        return
    known = np.asarray(jax.device_get(indices))
    if known.dtype.kind not in "iu" or not known.size:
        return
    if known.dtype.kind == "i" and known.min() < UNUSED:
        raise ValueError(
            f"{what} got the index {known.min()}; expected indices from 0, or -1 for an unused entry. They "
            "do not count from the end: pass indices % len(table) for that."
        )
    if length is not None and int(known.max()) >= length:
        raise ValueError(
            f"{what} got the index {known.max()}; expected one below {length}, the leaf's number of rows, or "
            "-1 for an unused entry."
        )


def replaced(rows: Rows, **changes: Any) -> Rows:
    """`rows` with other `indices`, `values` or `length`."""
    copy = object.__new__(type(rows))
    vars(copy).update({"indices": rows.indices, "values": rows.values, "length": rows.length} | changes)
    return copy


def check_rows(rows: Rows, shape: tuple[int, ...] | None, path: str, owner: str) -> None:
    """Raises unless `rows` are well formed, and fit a leaf of `shape` if that is given."""
    if not (is_numeric(rows.indices) and jnp.issubdtype(jnp.result_type(rows.indices), jnp.integer)):
        raise TypeError(
            f"The indices of the Rows at {path!r} are {describe(rows.indices)}; expected integers."
            + NOT_TREE_MAP
        )
    check_inexact(rows.values, f"The gradient at {path!r}")
    count, given = np.shape(rows.indices), np.shape(rows.values)
    if shape == ():
        raise ValueError(f"The gradient at {path!r} is Rows; expected an array, as {owner} is a scalar.")
    row_shape = given[len(count) :] if shape is None else shape[1:]
    expected = count + row_shape
    if given != expected:
        raise ValueError(
            f"The values of the Rows at {path!r} have shape {given}; expected {expected}: the shape of the "
            f"indices, then that of a row of {owner}."
        )
    if shape is not None and rows.length not in (None, shape[0]):
        raise ValueError(
            f"The Rows at {path!r} were made, or masked, for {rows.length} rows; expected {shape[0]}, "
            f"the length of {owner}."
        )
    # Rows that know their length were checked when they were made. A length of 0 stands for an unknown one.
    if shape is not None and shape[0] and rows.length is None:
        check_known_indices(rows.indices, shape[0], f"The Rows at {path!r}")


def flattened(rows: Rows, length: int | None = None) -> Rows:
    """`rows` with one axis of signed indices, and with `length` if that is given."""
    # Entries from all shards of a batch are sorted together.
    indices, values = (gathered(jnp.asarray(x), np.ndim(rows.indices)) for x in (rows.indices, rows.values))
    if indices.ndim != 1:
        indices, values = indices.ravel(), values.reshape(indices.size, *values.shape[indices.ndim :])
    indices = indices.astype(jnp.int64 if indices.dtype.itemsize == 8 else jnp.int32)
    return replaced(rows, indices=indices, values=values, length=rows.length if length is None else length)


def used(rows: Rows) -> jax.Array:
    """Which entries of flattened `rows` count."""
    return (rows.indices >= 0) & (rows.indices < _end(rows))


def _end(rows: Rows) -> int:
    return jnp.iinfo(rows.indices.dtype).max if rows.length is None else rows.length


def kept(rows: Rows, keep: Flag = True) -> Rows:
    """Flattened `rows` in which the entries that are unused, or not to `keep`, are zeros at index -1."""
    keep = used(rows) & keep
    wide = keep.reshape(-1, *[1] * (rows.values.ndim - 1))
    values = jnp.where(wide, rows.values, jnp.zeros_like(rows.values))
    return replaced(rows, indices=jnp.where(keep, rows.indices, UNUSED), values=values)


def add_at(table: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
    """Adds `values` to rows of `table`, and drops those whose index is outside it."""
    return scatter(table, indices, values.astype(table.dtype), "add")


def listed(rows: Rows) -> jax.Array:
    """For each row of the leaf, whether flattened `rows` of a known length hold it."""
    flags = jnp.zeros(rows.length, bool)
    return scatter(flags, rows.indices, True, "set")


def _distinct(rows: Rows) -> tuple[jax.Array, jax.Array]:
    """The sorted distinct indices, padded with one too large, and each entry's place among them, or -1."""
    end = _end(rows)
    keys = jnp.where(used(rows), rows.indices, end)
    if len(keys) < 2:
        return keys, jnp.where(keys < end, 0, UNUSED).astype(jnp.int32)
    # XLA sorts one array on a CPU several times as fast as it sorts keys with their positions.
    rising = jax.lax.sort(keys, is_stable=False)
    ranks = jnp.cumsum(rising != jnp.concatenate([rising[:1], rising[:-1]]), dtype=jnp.int32)
    indices = jnp.full_like(keys, end).at[ranks].set(rising)
    return indices, jnp.where(keys < end, jnp.searchsorted(indices, keys, method="scan_unrolled"), UNUSED)


def coalesced(rows: Rows) -> Rows:
    """Sums the values of repeated indices, in float32 or wider. The number of entries stays.

    The used entries come first, in the order of their indices, and the others hold zeros. If the length is
    known, those get rising indices from it on, so all are sorted and unique, and `mode="drop"` drops them.
    """
    rows = flattened(rows)
    indices, places = _distinct(rows)
    values = widened(rows.values)
    spare = UNUSED if rows.length is None else rows.length + jnp.arange(len(places), dtype=indices.dtype)
    return replaced(
        rows,
        indices=jnp.where(indices < _end(rows), indices, spare),
        values=add_at(jnp.zeros_like(values), places, values),
    )
