"""An array that is zero outside some boxes, each of which is a sum of terms or a plain array."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from functional_optim.jax_compat.factoring import terms
from functional_optim.jax_compat.factoring.terms import Term


def _static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """The elements of a box of `shape`, whose first corner is `start`.

    They are `whole`, if that is not `None`, and otherwise the sum of `terms`, which have one layout.
    """

    start: tuple[int, ...] = _static()
    shape: tuple[int, ...] = _static()
    terms: tuple[Term, ...] = ()
    whole: jax.Array | None = None

    @property
    def box(self) -> tuple[slice, ...]:
        """The block's index in its array."""
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.shape, strict=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factored:
    """An array, as blocks that do not overlap.

    Attributes:
        blocks: With none, the array is zero.
        carried: In a scan's body, the position of the carry to which the blocks are added, if there is one.
    """

    blocks: tuple[Block, ...] = ()
    carried: int | None = _static(default=None)


ZERO = Factored()


def of_terms(shape: Sequence[int], *parts: Term) -> Factored:
    """The array of `shape` that is a sum of terms."""
    return Factored((Block((0,) * len(shape), tuple(shape), parts),))


def of_array(array: jax.Array) -> Factored:
    """A plain array, as one block."""
    return Factored((Block((0,) * array.ndim, array.shape, whole=array),))


def all_terms(array: Factored | None, shape: Sequence[int]) -> tuple[Term, ...]:
    """The terms of an array that is one block of them, and none for any other."""
    if array is None or [block.shape for block in array.blocks] != [tuple(shape)]:
        return ()
    return array.blocks[0].terms


def is_smaller(array: Factored) -> bool:
    """Whether the blocks hold fewer numbers than their boxes have."""
    held = sum(leaf.size for leaf in jax.tree.leaves(array))
    return held < sum(math.prod(block.shape) for block in array.blocks)


def unless_carried(array: Factored | None) -> Factored | None:
    """The array, if its blocks are all of it."""
    return array if array is not None and array.carried is None else None


def each_term(parts: Sequence[Term], change: Callable[[Term], Term | None]) -> tuple[Term, ...] | None:
    """The changed terms, unless one of them cannot be changed."""
    changed = tuple(term for term in map(change, parts) if term is not None)
    return changed if len(changed) == len(parts) else None


def added(first: Factored, second: Factored) -> Factored | None:
    """The sum, unless two blocks overlap in part, or their terms do not line up."""
    if first.carried is not None and second.carried is not None:
        return None
    blocks = list(first.blocks)
    for new in second.blocks:
        met = next((i for i, old in enumerate(blocks) if _overlap(old, new)), None)
        if met is None:
            blocks.append(new)
        elif (total := _sum_of(blocks[met], new)) is not None:
            blocks[met] = total
        else:
            return None
    return Factored(tuple(blocks), second.carried if first.carried is None else first.carried)


def _overlap(first: Block, second: Block) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first.box, second.box, strict=True))


def _sum_of(first: Block, second: Block) -> Block | None:
    if first.box != second.box:
        return None
    if first.whole is not None and second.whole is not None:
        return dataclasses.replace(first, whole=first.whole + second.whole)
    if first.whole is not None or second.whole is not None:
        return None
    one, other = first.terms[0], second.terms[0]
    if (one.layout, len(one.factors)) != (other.layout, len(other.factors)):
        return None
    return dataclasses.replace(first, terms=first.terms + second.terms)


def shifted(array: Factored, offsets: Sequence[int]) -> Factored:
    """The array with `offsets` zeros before it along each axis."""
    moved = []
    for block in array.blocks:
        start = tuple(int(corner + offset) for corner, offset in zip(block.start, offsets, strict=True))
        moved.append(dataclasses.replace(block, start=start))
    return Factored(tuple(moved))


def transposed(array: Factored, order: Sequence[int]) -> Factored | None:
    """The array with its axes in another order."""
    moved = []
    for block in array.blocks:
        parts = each_term(block.terms, functools.partial(terms.transposed, shape=block.shape, order=order))
        if parts is None:
            return None
        start = tuple(block.start[axis] for axis in order)
        shape = tuple(block.shape[axis] for axis in order)
        moved.append(
            Block(start, shape, parts, None if block.whole is None else block.whole.transpose(order))
        )
    return Factored(tuple(moved))


def reshaped(array: Factored, before: Sequence[int], after: Sequence[int]) -> Factored | None:
    """The array in another shape, if each of its blocks is still a box."""
    moved = []
    for block in array.blocks:
        if (corners := _reshaped_box(block, before, after)) is None:
            return None
        start, shape = corners
        moved.append(
            Block(start, shape, block.terms, None if block.whole is None else block.whole.reshape(shape))
        )
    return Factored(tuple(moved))


def _reshaped_box(
    block: Block, before: Sequence[int], after: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The block's start and shape, if the reshape leaves every axis alone that the block does not fill."""
    start, shape = [0] * len(after), list(after)
    places = {(math.prod(after[:axis]), size): axis for axis, size in enumerate(after)}
    for axis, size in enumerate(before):
        if block.shape[axis] == size:
            continue
        if (new := places.get((math.prod(before[:axis]), size))) is None:
            return None
        start[new], shape[new] = block.start[axis], block.shape[axis]
    return tuple(start), tuple(shape)


def sliced(array: Factored | None, shape: Sequence[int], box: Sequence[slice]) -> Factored | None:
    """A box of an array of `shape` that is one block of terms."""
    parts: tuple[Term, ...] | None = all_terms(array, shape)
    shape = list(shape)
    for axis, part in enumerate(box):
        if parts and part.stop - part.start < shape[axis]:
            parts = each_term(parts, functools.partial(terms.sliced, shape=shape, axis=axis, part=part))
            shape[axis] = part.stop - part.start
    return of_terms(shape, *parts) if parts else None


def stacked(array: Factored, length: int) -> Factored:
    """The stack of a scan's results, from blocks whose arrays the scan has stacked."""
    blocks = []
    for block in array.blocks:
        parts = tuple(map(terms.stacked, block.terms))
        blocks.append(Block((0, *block.start), (length, *block.shape), parts, block.whole))
    return Factored(tuple(blocks))


def summed(array: Factored, length: int) -> Factored | None:
    """The sum over the first axis, of size `length`, if every block is terms that have all of that axis."""
    blocks = []
    for block in array.blocks:
        parts = each_term(block.terms, lambda term: terms.summed(term, length))
        if not parts or block.shape[0] != length:
            return None
        blocks.append(Block(block.start[1:], block.shape[1:], parts))
    return Factored(tuple(blocks))


def scaled(array: Factored, scale: Callable[[jax.Array], jax.Array]) -> Factored:
    """The array times a number, by which `scale` multiplies its argument."""
    blocks = []
    for block in array.blocks:
        parts = tuple(
            term.with_factor(term.narrowest, scale(term.factors[term.narrowest])) for term in block.terms
        )
        blocks.append(
            Block(block.start, block.shape, parts, None if block.whole is None else scale(block.whole))
        )
    return Factored(tuple(blocks))


def cast(block: Block, dtype: jax.typing.DTypeLike) -> Block:
    """The block in another dtype. Terms keep their factors, and so are not rounded."""
    return block if block.whole is None else dataclasses.replace(block, whole=block.whole.astype(dtype))
