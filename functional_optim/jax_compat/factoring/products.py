"""The equations that make a weight's gradient from a layer's inputs and cotangents."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.jax_compat import ragged
from functional_optim.jax_compat.factoring import blocks, terms
from functional_optim.jax_compat.factoring.blocks import Factored
from functional_optim.jax_compat.factoring.terms import SHARED, Term, make_term


def _is_smaller(tokens: int, left: int, right: int) -> bool:
    """Whether two factors have fewer elements than their product. Then their norm takes less work too."""
    return tokens * (left + right) < left * right


def _grouped_axes(ndim: int, batch: Sequence[int], contracted: Sequence[int]) -> list[list[int]]:
    return [
        list(batch),
        list(contracted),
        [axis for axis in range(ndim) if axis not in (*batch, *contracted)],
    ]


def _sizes(shape: Sequence[int], groups: Sequence[Sequence[int]]) -> list[int]:
    sizes = []
    for group in groups:
        sizes.append(math.prod(shape[axis] for axis in group))
    return sizes


def folded(array: Any, groups: Sequence[Sequence[int]]) -> jax.Array:
    """`array` with one axis for each group of its axes."""
    order = [axis for group in groups for axis in group]
    return jnp.asarray(array).transpose(order).reshape(_sizes(np.shape(array), groups))


def matrix_product(eqn: Any, operands: Sequence[Any], known: Sequence[Factored | None]) -> Factored | None:
    """`dot_general`, whose contracted axes are the tokens."""
    contracted, batch = eqn.params["dimension_numbers"]
    groups = [_grouped_axes(np.ndim(operands[i]), batch[i], contracted[i]) for i in (0, 1)]
    (slices, tokens, left), (_, _, right) = (_sizes(np.shape(operands[i]), groups[i]) for i in (0, 1))
    shape = eqn.outvars[0].aval.shape
    if _is_smaller(tokens, left, right):
        factors = [folded(operands[i], groups[i]) for i in (0, 1)]
        return blocks.of_terms(shape, make_term(factors, [(SHARED, slices), (0, left), (1, right)]))
    for side in (0, 1):
        parts = blocks.all_terms(known[side], np.shape(operands[side]))
        if parts and (moved := _times_one_factor(parts, side, operands, groups)):
            return _multiplied_if_smaller(moved, eqn.outvars[0].aval)
    return None


def _multiplied_if_smaller(parts: Sequence[Term], aval: Any) -> Factored:
    """LoRA's gradients are mostly smaller than their factors, which a scan would stack for every layer."""
    array = blocks.of_terms(aval.shape, *parts)
    if blocks.is_smaller(array) or any(map(terms.is_one_hot, jax.tree.leaves(parts))):
        return array
    with jax.numpy_dtype_promotion("standard"):
        products = [jnp.einsum("sti,stj->sij", *term.factors, precision="highest") for term in parts]
        return blocks.of_array(sum(products[1:], products[0]).reshape(aval.shape).astype(aval.dtype))


def _times_one_factor(
    parts: Sequence[Term], side: int, operands: Sequence[Any], groups: Sequence[Sequence[Sequence[int]]]
) -> tuple[Term, ...] | None:
    """The product of terms and a matrix, as `(a.T @ g) @ m == a.T @ (g @ m)`.

    A model that merges LoRA's factors into a weight gets their gradients from the merged weight's.
    """
    shape, (batch, contracted, free) = np.shape(operands[side]), groups[side]
    slices, inner, outer = _sizes(shape, groups[side])
    wanted = tuple(axis for axis in [(SHARED, slices), (0, outer), (1, inner)] if axis[1] > 1)

    def multiplied(term: Term) -> Term | None:
        ordered = terms.transposed(term, shape, [*batch, *free, *contracted])
        if ordered is None or ordered.layout != wanted or len(ordered.factors) != 2:
            return None
        kept, met = ordered.factors
        matrix = folded(operands[1 - side], groups[1 - side])
        if terms.is_one_hot(met):
            product = jnp.take_along_axis(matrix, met[:, :, None], axis=1)
        else:
            dtype = np.float64 if np.float64 in (met.dtype, matrix.dtype) else np.float32
            product = jnp.matmul(met.astype(dtype), matrix.astype(dtype), precision="highest")
        axes = [(0, outer), (1, matrix.shape[2])]
        return make_term([kept, product], [(SHARED, slices), *(reversed(axes) if side else axes)])

    return blocks.each_term(parts, multiplied)


def convolution(eqn: Any, operands: Sequence[Any], known: Sequence[Factored | None]) -> Factored | None:
    """`conv_general_dilated`, as the product of its image's patches and its kernel.

    In a kernel's gradient, the cotangent has the kernel's place, so its pixels are the tokens.
    """
    options, (image, kernel), shape = eqn.params, operands, eqn.outvars[0].aval.shape
    if options["feature_group_count"] > 1 or options["batch_group_count"] > 1:
        return None
    of_image, (outputs, inputs, *taps), of_result = options["dimension_numbers"]
    batch, width, *places = (shape[axis] for axis in of_result)
    tokens, patch = math.prod(np.shape(kernel)) // width, batch * math.prod(places)
    if not _is_smaller(tokens, patch, width):
        return None

    image = jnp.asarray(image).transpose(of_image)
    padding = [
        (*ends, gap - 1) for ends, gap in zip(options["padding"], options["lhs_dilation"], strict=True)
    ]
    patches = jax.lax.pad(image, jnp.zeros((), image.dtype), [(0, 0, 0), (0, 0, 0), *padding])
    for i, count in enumerate(places):  # each spatial axis becomes one of taps and one of places
        offsets = np.arange(np.shape(kernel)[taps[i]]) * options["rhs_dilation"][i]
        pixels = offsets[:, None] + np.arange(count) * options["window_strides"][i]
        patches = jnp.take(patches, pixels.astype(np.int32), axis=2 + 2 * i, mode="clip")
    left = folded(patches, [[], [1, *range(2, patches.ndim, 2)], [0, *range(3, patches.ndim, 2)]])
    right = folded(kernel, [[], [inputs, *taps], [outputs]])
    term = make_term([left, right], [(0, batch), (1, width), (0, math.prod(places))])
    return blocks.transposed(blocks.of_terms((batch, width, *places), term), np.argsort(of_result).tolist())


def product_by_group(eqn: Any, operands: Sequence[Any], known: Sequence[Factored | None]) -> Factored | None:
    """The `ragged_dot_general` that is the gradient of experts: each token adds to its expert's matrix."""
    if not ragged.sums_by_group(eqn):
        return None
    left, right, sizes = operands
    shape = eqn.outvars[0].aval.shape
    if len(left) * (shape[1] + shape[2]) >= math.prod(shape):
        return None
    factors = [folded(array, [[], [0], [1]]) for array in (left, right)]
    groups = ragged.groups_of_rows(sizes, len(left))
    term = make_term(factors, [(0, shape[1]), (1, shape[2])])
    return blocks.of_terms(shape, terms.in_rows(term, groups, groups < shape[0], shape[0]))
