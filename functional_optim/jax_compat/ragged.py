"""Equivalents of `ragged_dot` and of its derivatives that a `vmap` over examples can take.

JAX maps it only with a copy of all matrices for each example.

See `_ragged_dot_general_batch_rule` in https://github.com/jax-ml/jax/blob/main/jax/_src/lax/lax.py.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.jax_compat.jaxprs import holds, inner_jaxprs

_BY_GROUP = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


def _form_of(eqn: Any) -> tuple[Any, ...] | None:
    """The contracted, the ragged and the group axes, of a `ragged_dot_general` with no batch axes."""
    if eqn.primitive.name != "ragged_dot_general" or eqn.params["group_offset"] is not None:
        return None
    numbers, (left, right, sizes) = eqn.params["ragged_dot_dimension_numbers"], eqn.invars
    contracted, (batch, _) = numbers.dot_dimension_numbers
    if batch or (left.aval.ndim, sizes.aval.ndim) != (2, 1):
        return None
    axes = (*contracted, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions)
    return (*map(tuple, axes), right.aval.ndim)


def sums_by_group(eqn: Any) -> bool:
    """Whether an equation adds up the outer products of two matrices' rows, for each group of rows."""
    return _form_of(eqn) == ((0,), (0,), (0,), (), 2)


def is_within(eqn: Any) -> bool:
    """Whether a jaxpr among an equation's parameters holds a `ragged_dot`, at any depth."""
    return any(holds(jaxpr, lambda inner: _form_of(inner) is not None) for jaxpr in inner_jaxprs(eqn))


def groups_of_rows(sizes: jax.Array, rows: int) -> jax.Array:
    """Each row's group. A row after the last group gets their number."""
    ends = jnp.cumsum(jnp.asarray(sizes).astype(jnp.int32), dtype=jnp.int32)
    return jnp.sum(jnp.arange(rows, dtype=jnp.int32)[:, None] >= ends[None], axis=1, dtype=jnp.int32)


def equivalent(eqn: Any) -> Callable[..., jax.Array] | None:
    """A function for `eqn` that `vmap` can take, if it needs one."""
    form = _form_of(eqn)
    if form not in (((1,), (1,), (0,), (0,), 3), ((1,), (2,), (0,), (0,), 3)) and not sums_by_group(eqn):
        return None
    options = {"precision": eqn.params["precision"], "preferred_element_type": eqn.outvars[0].aval.dtype}

    def run(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
        groups = groups_of_rows(sizes, len(left))
        if sums_by_group(eqn):
            return sum_by_group(groups, left, right, len(sizes), **options)
        return _routed(groups, left, right.mT if form and form[1] == (2,) else right, options)

    return run


def _is_on_mesh(*arrays: jax.Array) -> bool:
    """Sorting rows would then move examples between devices, so masks take its place."""
    return any(jax.typeof(array).sharding.mesh.size > 1 for array in arrays)


def _in_own_group(groups: jax.Array, rows: jax.Array, count: int) -> jax.Array:
    """For each of `count` groups, the rows with zeros in place of those of other groups."""
    is_own = jnp.arange(count, dtype=groups.dtype)[:, None] == groups[None]
    return jnp.where(is_own[:, :, None], rows[None], 0)


def _sorted(groups: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The order that brings each group's rows together, and the groups' sizes."""
    return jnp.argsort(groups), jnp.bincount(groups, length=count).astype(jnp.int32)


def _routed(groups: jax.Array, rows: jax.Array, matrices: jax.Array, options: dict[str, Any]) -> jax.Array:
    """Each row times the matrix of its group."""

    def masked(groups: jax.Array, rows: jax.Array, matrices: jax.Array) -> jax.Array:
        return jnp.einsum("gti,gij->tj", _in_own_group(groups, rows, len(matrices)), matrices, **options)

    if _is_on_mesh(groups, rows, matrices):
        return masked(groups, rows, matrices)
    one_example = jax.custom_batching.custom_vmap(masked)

    @one_example.def_vmap
    def _(size: int, mapped: Sequence[bool], *args: jax.Array) -> tuple[jax.Array, bool]:
        """The rows of all examples go through one `ragged_dot`."""
        if list(mapped) != [True, True, False]:
            return jax.vmap(masked, [0 if flag else None for flag in mapped])(*args), True
        groups, rows, matrices = args
        order, sizes = _sorted(groups.ravel(), len(matrices))
        products = jax.lax.ragged_dot(jax.lax.collapse(rows, 0, 2)[order], matrices, sizes, **options)
        return products[jnp.argsort(order)].reshape(*groups.shape, matrices.shape[2]), True

    return one_example(groups, rows, matrices)


def sum_by_group(
    groups: jax.Array, left: jax.Array, right: jax.Array, count: int, **options: Any
) -> jax.Array:
    """For each of `count` groups, the sum of the outer products of its rows of `left` and `right`."""
    if _is_on_mesh(groups, left, right):
        masked = (_in_own_group(groups, rows, count) for rows in (left, right))
        return jnp.einsum("gti,gtj->gij", *masked, **options)
    sort_and_add = functools.partial(_sum_in_order, count=count, options=options)
    return jax.custom_batching.sequential_vmap(sort_and_add)(groups, left, right)


def _sum_in_order(
    groups: jax.Array, left: jax.Array, right: jax.Array, *, count: int, options: dict[str, Any]
) -> jax.Array:
    order, sizes = _sorted(groups, count)
    return jax.lax.ragged_dot_general(left[order], right[order], sizes, _BY_GROUP, **options)
