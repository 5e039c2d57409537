"""The equations that read a part of one axis of an array, and which part."""

import sys
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from functional_optim.jax_compat.requirements import cannot_find_presence
from functional_optim.jax_compat.transposes import index_dtype, window_starts

_INDEXING = "jax._src.numpy.indexing"


def lookup_kind(eqn: Any, axis: int = 0) -> Literal["gather", "window", "fixed", "empty"] | None:
    """How an equation chooses along `axis` of its first operand, if it does. Earlier axes may be mapped.

    A `"window"` is a run of rows that starts at run time, and a `"fixed"` one is a constant slice. `"empty"`
    is `jnp.take` with no indices, whose body does not read the array.
    """
    name, params = eqn.primitive.name, eqn.params
    if name == "gather":
        dims = params["dimension_numbers"]
        is_mapped_behind = any(mapped >= axis for mapped in dims.operand_batching_dims)
        return "gather" if axis in dims.start_index_map and not is_mapped_behind else None
    if name == "jit" and params["name"] == "_take" and len(eqn.invars) > 1 and eqn.invars[1].aval.size == 0:
        return "empty"
    if name not in ("dynamic_slice", "slice") or not (shape := eqn.invars[0].aval.shape):
        return None
    if name == "dynamic_slice":
        sizes = tuple(params["slice_sizes"])
        return "window" if sizes[axis] != shape[axis] or sizes == shape else None
    return None if _range(params, axis) == (0, shape[axis], 1) else "fixed"


def _range(params: dict[str, Any], axis: int) -> tuple[int, int, int]:
    stride = params["strides"][axis] if params["strides"] else 1
    return params["start_indices"][axis], params["limit_indices"][axis], stride


def rows_read(eqn: Any, operands: Sequence[Any], axis: int = 0) -> jax.Array:
    """The index along `axis` that each element of a lookup's result comes from, or -1 for none.

    The array has the result's leading axes, with size 1 along those that lie within a row.
    """
    shape, params, kind = eqn.invars[0].aval.shape, eqn.params, lookup_kind(eqn, axis)
    if kind == "gather":
        return _gathered_rows(params, shape, jnp.asarray(operands[1]), axis)
    if kind == "window":
        sizes = params["slice_sizes"]
        starts, _ = window_starts(shape, sizes, {axis: jnp.asarray(operands[1 + axis])})
        rows = starts[axis] + jnp.arange(sizes[axis], dtype=starts[axis].dtype)
    else:
        rows = jnp.arange(*_range(params, axis), dtype=index_dtype(shape))
    return jnp.expand_dims(rows, range(axis))


def _gathered_rows(params: dict[str, Any], shape: Sequence[int], indices: jax.Array, axis: int) -> jax.Array:
    dims, sizes = params["dimension_numbers"], params["slice_sizes"]
    given = {dim: indices[..., i] for i, dim in enumerate(dims.start_index_map)}
    starts, inside = window_starts(shape, sizes, given)
    rows = jnp.expand_dims(starts[axis], dims.offset_dims)
    removed = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    if axis not in removed:
        along = dims.offset_dims[axis - sum(dim < axis for dim in removed)]
        height = [sizes[axis] if dim == along else 1 for dim in range(rows.ndim)]
        rows = rows + jnp.arange(sizes[axis], dtype=rows.dtype).reshape(height)
    if params["mode"] == jax.lax.GatherScatterMode.CLIP:
        return rows
    return jnp.where(jnp.expand_dims(inside, dims.offset_dims), rows, -1)


def expert_axis(eqn: Any) -> int | None:
    """The axis of the experts in the second operand of a `ragged_dot`. The third counts their tokens."""
    if eqn.primitive.name != "ragged_dot_general" or eqn.invars[2].aval.ndim != 1:
        return None
    return next(iter(eqn.params["ragged_dot_dimension_numbers"].rhs_group_dimensions), None)


def unstacks_rows(eqn: Any) -> bool:
    """Whether an equation returns each row of its operand, as a `for` loop over an array does."""
    return eqn.primitive.name == "unstack" and eqn.params["axis"] == 0


def array_being_indexed() -> Any:
    """The array for which JAX's indexing is making an empty result right now, or `None`.

    For `table[ids]` with no ids, JAX returns `full_like(table, 0, shape=...)` and applies no operation to the
    table. PyTorch gives that table a gradient, and only the call stack shows which one it is.
    """
    if _INDEXING not in sys.modules:
        raise cannot_find_presence("the loss makes an empty array, and JAX's indexing has moved")
    frame = sys._getframe()
    while caller := frame.f_back:
        is_indexing = caller.f_globals.get("__name__") == _INDEXING
        if is_indexing and frame.f_code.co_name == "full_like":
            array = frame.f_locals.get(frame.f_code.co_varnames[0])
            while type(array).__name__ == "BatchTracer":
                array = array.val  # type: ignore[union-attr]
            return array
        frame = caller
    return None


def gathered_along(eqn: Any) -> tuple[tuple[Any, ...], int, bool] | None:
    """For an `all_gather`: its mesh axes, the result's axis along which it joins, and whether that is new."""
    params = eqn.params
    if not eqn.primitive.name.startswith("all_gather") or params.get("axis_index_groups"):
        return None
    names = params["axis_name"] if isinstance(params["axis_name"], tuple) else (params["axis_name"],)
    return names, params["all_gather_dimension"], not params["tiled"]
