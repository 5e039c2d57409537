"""Descriptions of a gradient that is mostly zeros, as a sum of terms."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from functional_optim.gradients.rows import UNUSED, Rows, replaced
from functional_optim.jax_compat.mesh_axes import sharded_as_rows


class Shared(NamedTuple):
    """`value` if a branch was `taken`, and zeros otherwise. Other gradients may have the same `value`."""

    value: Any
    taken: Any


class Carried(NamedTuple):
    """What a loop's carry at `position` held before this iteration."""

    position: int


Terms: TypeAlias = tuple[Shared | Rows | Carried, ...] | None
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

    def rows(self) -> Rows | None:
        """The sum of the terms, if there are some and all are rows."""
        terms = [term for term in self.terms or () if isinstance(term, Rows)]
        if not terms or len(terms) < len(self.terms or ()):
            return None
        if len(terms) == 1:
            return terms[0]
        indices = jnp.concatenate([term.indices for term in terms])
        return Rows(indices, jnp.concatenate([term.values for term in terms]), terms[0].length)


def only_if(taken: Any, rows: Rows) -> Rows:
    """`rows` if `taken` is true, and otherwise a term that lists nothing."""
    return replaced(rows, indices=jnp.where(taken, rows.indices, UNUSED))


def no_rows(table: Any, count: int) -> Rows:
    """`Rows` with `count` unused entries, for a gradient of the type `table`."""
    indices, values = jnp.full(count, UNUSED, jnp.int32), jnp.zeros((count, *table.shape[1:]), table.dtype)
    return Rows(*sharded_as_rows(indices, values, table), table.shape[0])


def viewed(rows: Rows, order: Sequence[int], after: Any) -> Rows | None:
    """The term of an array once that is transposed to `order` and has the type `after`, if axis 0 stays."""
    if order[0] != 0 or after.shape[:1] != (rows.length,):
        return None
    values = rows.values.transpose(order).reshape(rows.values.shape[0], *after.shape[1:])
    return Rows(*sharded_as_rows(rows.indices, values.astype(after.dtype), after), rows.length)


def moved(rows: Rows, places: Rows) -> Rows:
    """The term of an array after its rows were written at `places.indices` of a larger one."""
    indices = places.indices.at[rows.indices].get(mode="fill", fill_value=UNUSED, wrap_negative_indices=False)
    return Rows(indices, rows.values, places.length)


def unstacked(rows: Rows) -> Rows:
    """The sum of terms that are stacked along a new first axis."""
    indices, values = (jax.lax.collapse(part, 0, 2) for part in (rows.indices, rows.values))
    return Rows(indices, values, rows.length)
