"""For one equation, the factors of its result, from its operands and from the factors of those."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.jax_compat.factoring import blocks, lookups, products
from functional_optim.jax_compat.factoring.blocks import ZERO, Factored
from functional_optim.jax_compat.factoring.terms import is_one_hot
from functional_optim.jax_compat.primitives import cast_rounds
from functional_optim.jax_compat.views import view_of

Known: TypeAlias = Sequence[Factored | None]


def is_real(aval: Any) -> bool:
    """Whether a type is that of an array of real floats, with some elements and no symbolic size."""
    return _has_elements(aval) and jnp.issubdtype(aval.dtype, jnp.floating)


def _has_elements(aval: Any) -> bool:
    is_array = isinstance(aval, jax.core.ShapedArray)
    return is_array and all(isinstance(size, int) and size > 0 for size in aval.shape)


def factored_results(eqn: Any, operands: Sequence[Any], known: Known) -> list[Factored | None]:
    """The factors of each of an equation's results, or `None`. `known` has those of its operands."""
    name = eqn.primitive.name
    floats = [*eqn.outvars, *(eqn.invars[:2] if name in _PRODUCTS else ())]
    if not (all(is_real(var.aval) for var in floats) and all(_has_elements(x.aval) for x in eqn.invars)):
        return [None] * len(eqn.outvars)
    if any(var.aval.dtype.itemsize < 2 for var in eqn.outvars):  # float8 cuts off what factors would keep
        return [None] * len(eqn.outvars)
    known = [
        None if _would_skip_rounding(eqn, operand.aval.dtype, array) else array
        for operand, array in zip(eqn.invars, known, strict=True)
    ]
    if name not in _SUMS:  # nothing but a sum may touch a scan's carry, which is not known yet
        known = [blocks.unless_carried(array) for array in known]
    if name in ("slice", "split", "unstack"):
        return _parts(eqn, known[0])
    if len(eqn.outvars) != 1:
        return [None] * len(eqn.outvars)
    return [_RULES.get(name, _view)(eqn, operands, known)]


def _would_skip_rounding(eqn: Any, dtype: np.dtype, array: Factored | None) -> bool:
    """Whether `eqn` widens an operand that was rounded to `dtype`, which is coarser than its factors.

    A loss that casts a weight down and up again, to simulate a narrow type, rounds the weight's gradient too.
    Factors cannot be rounded as their product is. Where a layer computes in the narrow type, as under mixed
    precision, that rounding is only the error of its own arithmetic, and the factors may stay.
    """
    if array is None or all(var.aval.dtype.itemsize <= dtype.itemsize for var in eqn.outvars):
        return False
    for block in array.blocks:
        for term in block.terms:
            floats = [factor.dtype for factor in term.factors if not is_one_hot(factor)]
            if all(cast_rounds(held, dtype) for held in floats):
                return True
    return False


def _parts(eqn: Any, array: Factored | None) -> list[Factored | None]:
    """The transpositions of a `pad`, a `concatenate` and a `stack`."""
    shape, options = eqn.invars[0].aval.shape, eqn.params
    if eqn.primitive.name == "slice":
        box = list(map(slice, options["start_indices"], options["limit_indices"]))
        return [None if max(options["strides"] or [1]) > 1 else blocks.sliced(array, shape, box)]
    box, axis = [slice(0, size) for size in shape], options["axis"]
    sizes = list(map(int, options.get("sizes", [1] * shape[axis])))
    parts = []
    for result, size, end in zip(eqn.outvars, sizes, itertools.accumulate(sizes), strict=True):
        box[axis] = slice(end - size, end)
        part_terms = blocks.all_terms(
            blocks.sliced(array, shape, box), [side.stop - side.start for side in box]
        )
        parts.append(blocks.of_terms(result.aval.shape, *part_terms) if part_terms else None)
    return parts


def _view(eqn: Any, operands: Sequence[Any], known: Known) -> Factored | None:
    if len(known) != 1 or known[0] is None or (view := view_of(eqn)) is None:
        return None
    array, mesh = known[0], view.after.sharding.mesh
    if eqn.primitive.name == "reshard" and not mesh.explicit_axes:  # the start of an `auto_axes`
        array = jax.tree.map(lambda leaf: jax.reshard(leaf, jax.NamedSharding(mesh, jax.P())), array)
    array = Factored(tuple(blocks.cast(block, view.after.dtype) for block in array.blocks))
    ordered = blocks.transposed(array, view.order)
    before = [view.before.shape[axis] for axis in view.order]
    return None if ordered is None else blocks.reshaped(ordered, before, view.after.shape)


def _is_zero(array: Factored | None) -> bool:
    return array is not None and not array.blocks


def _broadcast(eqn: Any, operands: Sequence[Any], known: Known) -> Factored | None:
    return ZERO if _is_zero(known[0]) else _view(eqn, operands, known)


def _sum(eqn: Any, operands: Sequence[Any], known: Known) -> Factored | None:
    first, second = known
    if first is None or second is None or np.shape(operands[0]) != np.shape(operands[1]):
        return None
    return blocks.added(first, second)


def _sum_over_axes(eqn: Any, operands: Sequence[Any], known: Known) -> Factored | None:
    shape, axes, after = np.shape(operands[0]), list(eqn.params["axes"]), eqn.outvars[0].aval.shape
    count = math.prod(shape[axis] for axis in axes)
    if known[0] is None or count == 1:
        return _view(eqn, operands, known)
    order = axes + [axis for axis in range(len(shape)) if axis not in axes]
    array = blocks.transposed(known[0], order)
    if array is not None:
        array = blocks.reshaped(array, [shape[axis] for axis in order], (count, *after))
    return None if array is None else blocks.summed(array, count)


def _scaling(eqn: Any, operands: Sequence[Any], known: Known) -> Factored | None:
    """A negation, or a product with or a division by one number."""
    name = eqn.primitive.name
    if name == "neg":
        return None if known[0] is None else blocks.scaled(known[0], jnp.negative)
    side = 1 if name == "mul" and np.size(operands[0]) == 1 else 0
    array, number = known[side], operands[1 - side]
    if array is None or np.size(number) != 1 or np.shape(operands[side]) != eqn.outvars[0].aval.shape:
        return None

    def scale(factor: jax.Array) -> jax.Array:
        # The scaled factor may leave the range of half precision, although the product does not.
        wide = factor if factor.dtype.itemsize >= 4 else factor.astype(jnp.float32)
        by = jnp.asarray(number).reshape(()).astype(wide.dtype)
        return wide * by if name == "mul" else wide / by

    return blocks.scaled(array, scale)


def _or_whole(array: Factored | None, operand: Any) -> Factored:
    return blocks.of_array(jnp.asarray(operand)) if array is None else array


def _padding(eqn: Any, operands: Sequence[Any], known: Known) -> Factored | None:
    """`pad`. It is the transposition of a slice, and with negative amounts that of another `pad`."""
    lows, highs, gaps = zip(*eqn.params["padding_config"], strict=True) if np.ndim(operands[0]) else [()] * 3
    if any(gaps):
        return None
    if min((*lows, *highs), default=0) >= 0:
        return blocks.shifted(_or_whole(known[0], operands[0]), lows) if _is_zero(known[1]) else None
    if max((*lows, *highs)) > 0:
        return None
    shape = np.shape(operands[0])
    box = [slice(-int(low), size + int(high)) for low, high, size in zip(lows, highs, shape, strict=True)]
    return blocks.sliced(known[0], shape, box)


def _concatenation(eqn: Any, operands: Sequence[Any], known: Known) -> Factored | None:
    """`concatenate` and `stack`, the transpositions of a `split` and an `unstack`."""
    if all(array is None for array in known):
        return None
    is_stack, shape = eqn.primitive.name == "stack", eqn.outvars[0].aval.shape
    axis = eqn.params["axis" if is_stack else "dimension"]
    sizes = [1 if is_stack else np.shape(operand)[axis] for operand in operands]
    placed: list[blocks.Block] = []
    for operand, array, size, end in zip(operands, known, sizes, itertools.accumulate(sizes), strict=True):
        part_shape = (*shape[:axis], size, *shape[axis + 1 :])
        if (part := blocks.reshaped(_or_whole(array, operand), np.shape(operand), part_shape)) is None:
            return None
        placed += blocks.shifted(part, [end - size if dim == axis else 0 for dim in range(len(shape))]).blocks
    return Factored(tuple(placed))


_Rule: TypeAlias = Callable[[Any, Sequence[Any], Known], Factored | None]

_PRODUCTS: dict[str, _Rule] = {
    "dot_general": products.matrix_product,
    "conv_general_dilated": products.convolution,
    "ragged_dot_general": products.product_by_group,
}
_SUMS: dict[str, _Rule] = {"add": _sum, "add_any": _sum}
_RULES: dict[str, _Rule] = {
    **_PRODUCTS,
    **_SUMS,
    "scatter-add": lookups.scatter_add,
    "dynamic_update_slice": lookups.update_slice,
    "broadcast_in_dim": _broadcast,
    "reduce_sum": _sum_over_axes,
    "mul": _scaling,
    "div": _scaling,
    "neg": _scaling,
    "pad": _padding,
    "concatenate": _concatenation,
    "stack": _concatenation,
}
