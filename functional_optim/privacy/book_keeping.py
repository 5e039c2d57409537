"""The norm and the elements of a gradient that is kept as factors.

This is the book-keeping of Bu et al. (https://arxiv.org/abs/2210.00038). The norm and the clipped sum are
both taken of the same factors, in float32 or wider, so the bound holds whatever those factors are.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import working_dtype
from functional_optim.jax_compat.factoring.terms import SHARED, Term, is_one_hot
from functional_optim.jax_compat.ragged import sum_by_group

# At a lower precision, rounding could take an example's part of the sum past the clipping bound.
_PRECISION = "highest"
_RUN = 16  # in a run of float32 additions, each may lose half an epsilon of the total


class SquaredNorm(NamedTuple):
    """A squared 2-norm, and the most by which rounding can have made it too small."""

    estimate: jax.Array
    slack: jax.Array


def dtype_of(terms: Sequence[Term]) -> np.dtype:
    """The dtype in which some terms are multiplied out."""
    floats = [factor.dtype for term in terms for factor in term.factors if not is_one_hot(factor)]
    return working_dtype(max(floats, key=lambda dtype: dtype.itemsize))


def _in_dtype(term: Term, dtype: np.dtype) -> Term:
    return jax.tree.map(lambda factor: factor if is_one_hot(factor) else factor.astype(dtype), term)


def is_worth_keeping(terms: Sequence[Term], size: int) -> bool:
    """Whether one example's factors, with the Gram matrices of their norm, are smaller than their product."""
    slices, tokens = len(terms[0].factors[0]), sum(term.factors[0].shape[1] for term in terms)
    return sum(factor.size for factor in jax.tree.leaves(terms)) + slices * tokens**2 < size


def _token_squares(factor: jax.Array) -> jax.Array:
    """Each token's squared norm, added up in short runs, even if XLA sees its width as several axes."""
    sums = factor * factor
    while (width := sums.shape[2]) > _RUN:
        runs = jnp.pad(sums, [(0, 0), (0, 0), (0, -width % _RUN)]).reshape(*sums.shape[:2], -1, _RUN)
        sums = jax.lax.optimization_barrier(runs.sum(3))
    return sums.sum(2)


def sum_axis_by_axis(array: jax.Array) -> jax.Array:
    """The sum of all elements, with no long run of additions.

    In a sum over several axes, XLA's CPU code adds up to 32 elements of each in one run. Small squares then
    vanish beside the total, and a norm that is too small lets its example pass the bound. See
    https://github.com/openxla/xla/blob/main/xla/hlo/transforms/simplifiers/tree_reduction_rewriter.h.
    """
    array = array.squeeze()
    while array.ndim > 1:
        array = jax.lax.optimization_barrier(array.sum(-1))  # or XLA would merge the sums again
    return array.sum()


def squared_norm(terms: Sequence[Term]) -> SquaredNorm:
    """One example's squared 2-norm.

    The inner product of two outer products is the product of their factors' inner products. So the result is
    a sum over all pairs of tokens, also of different terms, as of a table and the head that is tied to it.
    """
    dtype = dtype_of(terms)
    terms = [_in_dtype(term, dtype) for term in terms]
    tokens = sum(term.factors[0].shape[1] for term in terms)
    total = sizes = shortfall = slack = jnp.zeros((), dtype)
    for first, second in itertools.combinations_with_replacement(terms, 2):
        grams = [_gram(a, b, dtype) for a, b in zip(first.factors, second.factors, strict=True)]
        if first is second:
            shortfall = jnp.maximum(shortfall, sum(map(_shortfall, grams, first.factors)))
            slack += _underflow(grams, first, tokens)
        pairs = functools.reduce(jnp.multiply, grams)
        times = 1 if first is second else 2
        total += times * sum_axis_by_axis(pairs)
        sizes += times * jnp.abs(pairs).sum()
        # If large tokens cancel, the sum is mostly its terms' rounding errors, and could be far too small.
        slack += times * _rounding_allowance(first, dtype) * jnp.maximum(-pairs, 0).sum()
    return SquaredNorm(total, slack + shortfall * sizes)


def _gram(first: jax.Array, second: jax.Array, dtype: np.dtype) -> jax.Array:
    """In each slice, the inner product of every token of one factor with every token of another."""
    if is_one_hot(first) and is_one_hot(second):
        return (first[:, :, None] == second[:, None, :]).astype(dtype)
    if is_one_hot(first):
        return _gram(second, first, dtype).mT
    if is_one_hot(second):
        return jnp.take_along_axis(first, second[:, None, :], axis=2, mode="clip")
    if first is second and first.shape[1] == 1:  # a reduction is faster than many products of 1 by 1
        return _token_squares(first)[:, :, None]
    return jnp.matmul(first, second.mT, precision=_PRECISION)


def _shortfall(gram: jax.Array, factor: jax.Array) -> jax.Array | float:
    """The largest share of a token's squared norm that the matrix product has lost.

    A product adds in long runs, where many small squares vanish beside one large one, as in the cotangent of
    a softmax over a vocabulary.
    """
    if is_one_hot(factor) or factor.shape[1] == 1:
        return 0.0
    squares = _token_squares(factor)
    lost = squares - jnp.diagonal(gram, axis1=1, axis2=2)
    return jnp.max(jnp.where(lost > 0, lost / jnp.where(lost > 0, squares, 1), 0))


def _underflow(grams: Sequence[jax.Array], term: Term, tokens: int) -> jax.Array:
    """The most that is lost where one factor's products underflow to 0, while another factor is huge."""
    squares = [jnp.diagonal(gram, axis1=1, axis2=2) for gram in grams]
    total = jnp.zeros_like(squares[0])
    for position, factor in enumerate(term.factors):
        if not is_one_hot(factor):
            lost = tokens * factor.shape[2] * float(jnp.finfo(factor.dtype).tiny)
            total += lost * math.prod(squares[:position] + squares[position + 1 :])
    return total.sum()


def _rounding_allowance(term: Term, dtype: np.dtype) -> float:
    """Twice the relative error of a pair: that of an inner product grows as the root of its length."""
    roots = sum(math.sqrt(factor.shape[2]) for factor in term.factors if not is_one_hot(factor))
    return 2 * (8 + roots) * float(jnp.finfo(dtype).eps)


def multiplied_out(terms: Sequence[Term], shape: Sequence[int]) -> jax.Array:
    """The sum of some terms, as an array of `shape`."""
    dtype, layout = dtype_of(terms), terms[0].layout
    total = functools.reduce(jnp.add, (_product(_in_dtype(term, dtype)) for term in terms))
    by_owner = sorted(range(len(layout)), key=lambda axis: layout[axis].owner)
    unfolded = total.reshape([layout[axis].size for axis in by_owner])
    return unfolded.transpose(np.argsort(by_owner).tolist()).reshape(shape)


def _product(term: Term) -> jax.Array:
    """A term's result, with one axis for its slices and one for each factor."""
    floats = [factor for factor in term.factors if not is_one_hot(factor)]
    if len(floats) == len(term.factors):
        return jnp.einsum("sti,stj->sij", *floats, precision=_PRECISION)
    owner = next(i for i, factor in enumerate(term.factors) if is_one_hot(factor))
    rows, length = term.factors[owner], term.size_of(owner)
    if len(floats) == 1:
        table = jax.vmap(lambda rows, values: jax.ops.segment_sum(values, rows, length))(rows, *floats)
    else:
        table = jax.vmap(functools.partial(sum_by_group, count=length, precision=_PRECISION))(rows, *floats)
    return jnp.moveaxis(table, 1, 1 + owner)


def over_examples(term: Term, weights: jax.Array, keep: jax.Array) -> Term:
    """From a term with a first axis of examples, that of the weighted sum of those in `keep`."""
    term = _in_dtype(term, dtype_of([term]))
    scaled = term.factors[term.narrowest]
    term = term.with_factor(term.narrowest, scaled * weights.astype(scaled.dtype)[:, None, None, None])

    def as_tokens(factor: jax.Array) -> jax.Array:
        if not is_one_hot(factor):  # the others may hold NaNs, which a weight of 0 would not remove
            factor = jnp.where(keep[:, None, None, None], factor, 0)
        return factor.swapaxes(0, 1).reshape(
            term.size_of(SHARED), len(keep) * factor.shape[2], *factor.shape[3:]
        )

    return jax.tree.map(as_tokens, term)
