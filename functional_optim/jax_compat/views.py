"""Casts, transposes and reshapes of a stack, applied to one layer of it at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from functional_optim.jax_compat.mesh_axes import changes_axis_types
from functional_optim.jax_compat.primitives import VIEWS
from functional_optim.jax_compat.transposes import permutation_of

# A layer alone could not repeat a change in where an array lies, or in how it varies. A sum over axes of size
# 1 is the derivative of `x[None]`.
_VIEWS = VIEWS - {"device_put", "pvary"} | {"reduce_sum"}


class View(NamedTuple):
    """Axes put in another `order`, and then the shape and dtype of the type `after`.

    `constraint` is the sharding of a `with_sharding_constraint`.
    """

    before: Any
    order: Sequence[int]
    after: Any
    constraint: Any = None


def view_of(eqn: Any) -> View | None:
    """The view that an equation makes of its one operand, if it keeps every element and adds none."""
    name = eqn.primitive.name
    if name not in _VIEWS or len(eqn.invars) != 1 or (order := permutation_of(eqn)) is None:
        return None
    constraint = eqn.params["sharding"] if name == "sharding_constraint" else None
    return View(eqn.invars[0].aval, order, eqn.outvars[0].aval, constraint)


def axis_after(views: Sequence[View], axis: int, count: int) -> int | None:
    """Where `count` equal parts along `axis` lie after some views, if they still follow one whole axis."""
    for view in views:
        moved = _axis_after(view, axis, count)
        if moved is None:
            return None
        axis = moved
    return axis


def _axis_after(view: View, axis: int, count: int) -> int | None:
    earlier = view.order[: list(view.order).index(axis)]
    lead, shape = math.prod(view.before.shape[dim] for dim in earlier), view.after.shape
    if not all(isinstance(size, int) for size in shape):
        return None
    if view.constraint is not None and not isinstance(view.constraint, jax.NamedSharding):
        return None
    if changes_axis_types(view.before, view.after):  # a scan's body is on only one side of that
        return None
    specs = [view.after.sharding.spec, *([view.constraint.spec] if view.constraint else [])]
    for moved, size in enumerate(shape):
        if math.prod(shape[:moved]) == lead and size % count == 0:
            is_split = any(
                spec[moved : moved + 1] not in ((), (None,), (jax.P.UNCONSTRAINED,)) for spec in specs
            )
            return None if is_split else moved
    return None


def part_after(views: Sequence[View], part: jax.Array, axis: int, count: int) -> jax.Array:
    """What some views make of one of `count` parts along `axis`. `axis_after` must have found its place."""
    for view in views:
        moved = _axis_after(view, axis, count)
        assert moved is not None
        axis, shape = moved, list(view.after.shape)
        shape[axis] //= count
        sharding = view.after.sharding if view.after.sharding.mesh.explicit_axes else None
        part = jax.lax.reshape(part.transpose(view.order), shape, out_sharding=sharding)
        part = jax.lax.convert_element_type(part, view.after.dtype)
        if sharding is not None:
            part = jax.reshard(part, sharding)
        if view.constraint is not None:
            part = jax.lax.with_sharding_constraint(part, view.constraint)
    return part
