"""A sum of outer products, kept as its factors, and the rearrangements that leave it in that form."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

SHARED = -1
"""The owner of an axis that every factor has, such as the layers of a stack."""


class Axis(NamedTuple):
    """One axis of a term's result. `owner` is the position of the factor that has it, or `SHARED`."""

    owner: int
    size: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """For each of some slices, the sum over some tokens of an outer product.

    A dense layer's gradient is `einsum("sti,stj->sij", inputs, cotangents)`, with one slice.

    Attributes:
        factors: Each has the shape `[slices, tokens, width]`. One of integers lacks the last axis, and stands
            for one-hot vectors. Its entries are in range.
        layout: The result's axes, in the order of its elements. Those of one owner, flattened, are its width,
            or the slices. A reshape of the result changes nothing here.
    """

    factors: tuple[jax.Array, ...]
    layout: tuple[Axis, ...] = dataclasses.field(metadata={"static": True})

    def size_of(self, owner: int) -> int:
        """A factor's width, or the number of slices."""
        return math.prod(axis.size for axis in self.layout if axis.owner == owner)

    @property
    def narrowest(self) -> int:
        """The position of the factor of floats that is cheapest to scale."""
        floats = [i for i, factor in enumerate(self.factors) if not is_one_hot(factor)]
        return min(floats, key=self.size_of)

    def with_factor(self, position: int, factor: jax.Array) -> "Term":
        """The term with one factor replaced by another of its shape."""
        return Term((*self.factors[:position], factor, *self.factors[position + 1 :]), self.layout)


def is_one_hot(factor: jax.Array) -> bool:
    """Whether a factor holds the positions of ones."""
    return jnp.issubdtype(factor.dtype, jnp.integer)


def make_term(factors: Sequence[jax.Array], axes: Sequence[tuple[int, int]]) -> Term:
    """A term in the one form that lets equal layouts mean that two terms' factors line up."""
    merged: list[Axis] = []
    for owner, size in axes:
        if merged and merged[-1].owner == owner:
            merged[-1] = Axis(owner, merged[-1].size * size)
        elif size > 1:
            merged.append(Axis(owner, size))
    owners = [axis.owner for axis in merged if axis.owner != SHARED]
    order = list(dict.fromkeys([*owners, *range(len(factors))]))
    renamed = {SHARED: SHARED} | {old: new for new, old in enumerate(order)}
    return Term(tuple(factors[i] for i in order), tuple(Axis(renamed[owner], n) for owner, n in merged))


def _cut_along(layout: Sequence[Axis], shape: Sequence[int]) -> list[list[Axis]] | None:
    """For each axis of `shape`, the pieces of the layout that make it up, if the two have such a division."""
    waiting, pieces = list(reversed(layout)), []
    for size in shape:
        of_axis: list[Axis] = []
        while size > 1:
            owner, available = waiting.pop()
            taken = min(size, available)
            if size % taken or available % taken:
                return None
            of_axis.append(Axis(owner, taken))
            size //= taken
            if available > taken:
                waiting.append(Axis(owner, available // taken))
        pieces.append(of_axis)
    return pieces


def transposed(term: Term, shape: Sequence[int], order: Sequence[int]) -> Term | None:
    """The term for its result's transposition, if that result has `shape`."""
    if list(order) == sorted(order):
        return term
    if (pieces := _cut_along(term.layout, shape)) is None:
        return None
    before = [(axis, i) for axis, of_axis in enumerate(pieces) for i in range(len(of_axis))]
    after = [(axis, i) for axis in order for i in range(len(pieces[axis]))]

    def reordered(factor: jax.Array, along: int, owner: int) -> jax.Array | None:
        old = [(axis, i) for axis, i in before if pieces[axis][i].owner == owner]
        new = [(axis, i) for axis, i in after if pieces[axis][i].owner == owner]
        if old == new:
            return factor
        if along == factor.ndim:  # a one-hot factor has no such axis
            return None
        sizes = [pieces[axis][i].size for axis, i in old]
        unfolded = factor.reshape(*factor.shape[:along], *sizes, *factor.shape[along + 1 :])
        sources = [along + old.index(at) for at in new]
        return jnp.moveaxis(unfolded, sources, range(along, along + len(new))).reshape(factor.shape)

    factors = []
    for owner, factor in enumerate(term.factors):
        moved = reordered(factor, 2, owner)
        if moved is None or (moved := reordered(moved, 0, SHARED)) is None:
            return None
        factors.append(moved)
    return make_term(factors, [pieces[axis][i] for axis, i in after])


def sliced(term: Term, shape: Sequence[int], axis: int, part: slice) -> Term | None:
    """The term for a part of its result along one axis, if that result has `shape`."""
    pieces = _cut_along(term.layout, shape)
    if pieces is None or len(pieces[axis]) != 1:
        return None
    owner, size = pieces[axis][0]
    if owner != SHARED and is_one_hot(term.factors[owner]):
        return None
    earlier = math.prod(piece.size for of_axis in pieces[:axis] for piece in of_axis if piece.owner == owner)
    along = 0 if owner == SHARED else 2

    def cut(factor: jax.Array) -> jax.Array:
        before, after = factor.shape[:along], factor.shape[along + 1 :]
        unfolded = factor.reshape(*before, earlier, size, -1, *after)
        return jax.lax.slice_in_dim(unfolded, part.start, part.stop, axis=along + 1).reshape(
            *before, -1, *after
        )

    factors = [cut(factor) if owner in (SHARED, i) else factor for i, factor in enumerate(term.factors)]
    pieces[axis] = [Axis(owner, part.stop - part.start)]
    return make_term(factors, [piece for of_axis in pieces for piece in of_axis])


def stacked(term: Term) -> Term:
    """The term of a stack of results, from one whose factors a scan has stacked."""
    length = len(term.factors[0])
    factors = [factor.reshape(-1, *factor.shape[2:]) for factor in term.factors]
    return make_term(factors, [(SHARED, length), *term.layout])


def summed(term: Term, count: int) -> Term | None:
    """The term for the sum over its result's first axis, of size `count`. Those slices become tokens."""
    if count == 1:
        return term
    first, *rest = term.layout
    if first.owner != SHARED or first.size % count:
        return None
    factors = []
    for factor in term.factors:
        slices, tokens, *width = factor.shape
        unfolded = factor.reshape(count, slices // count, tokens, *width)
        factors.append(unfolded.swapaxes(0, 1).reshape(slices // count, count * tokens, *width))
    return make_term(factors, [(SHARED, first.size // count), *rest])


def in_rows(term: Term, rows: jax.Array, is_kept: jax.Array, length: int) -> Term:
    """The term of a table of `length` rows, where each token adds to its own of `rows`, if it `is_kept`."""
    shape = term.factors[0].shape[:2]
    factors = [
        factor if is_one_hot(factor) else jnp.where(is_kept[:, None], factor, 0) for factor in term.factors
    ]
    positions = jnp.broadcast_to(jnp.where(is_kept, rows, 0).astype(jnp.int32), shape)
    return make_term([*factors, positions], [(len(factors), length), *term.layout])


def joined(terms: Sequence[Term]) -> tuple[Term, ...]:
    """The same sum in few terms, since a norm needs every pair. Those of one kind line their tokens up."""
    kinds: dict[tuple[bool, ...], list[Term]] = {}
    for term in terms:
        kinds.setdefault(tuple(map(is_one_hot, term.factors)), []).append(term)
    results = []
    for alike in kinds.values():
        by_owner = zip(*(term.factors for term in alike), strict=True)
        with jax.numpy_dtype_promotion("standard"):
            results.append(
                Term(tuple(jnp.concatenate(factors, axis=1) for factors in by_owner), alike[0].layout)
            )
    return tuple(results)
