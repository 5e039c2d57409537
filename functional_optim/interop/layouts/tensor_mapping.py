"""How each JAX leaf is made of torch's tensors, and copies in both directions."""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from functional_optim.base.messages import listing
from functional_optim.base.types import Shape
from functional_optim.interop.tensors import aligned_empty
from functional_optim.interop.torch_optimizers import FACTORS, transposed_name
from functional_optim.interop.weights import Weight

Write: TypeAlias = Callable[[], object]
"""A change to a torch object, which is prepared and checked but not yet made."""


def _only_splits_or_merges(first: Shape, second: Shape) -> bool:
    """Whether a reshape between the shapes only splits or merges axes, and so cannot hide a transpose."""
    one, other = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (first, second))
    return math.prod(first) == math.prod(second) and (one <= other or other <= one)


@dataclasses.dataclass(frozen=True)
class Form:
    """An array of shape `source` is reshaped to `split`, transposed by `axes`, and reshaped to `shape`."""

    source: Shape
    split: Shape
    axes: Shape
    shape: Shape

    @property
    def _turned(self) -> Shape:
        return tuple(self.split[axis] for axis in self.axes)

    @property
    def fits(self) -> bool:
        """Whether both reshapes only split or only merge axes."""
        return _only_splits_or_merges(self.source, self.split) and _only_splits_or_merges(
            self._turned, self.shape
        )

    @property
    def is_plain(self) -> bool:
        """Whether it changes nothing."""
        return self.shape == self.source and self.axes == tuple(sorted(self.axes))

    @property
    def is_transposed(self) -> bool:
        """Whether it only swaps the last two axes."""
        n = len(self.source)
        return self.shape == self._turned and self.axes == (*range(n - 2), n - 1, n - 2)

    def to_jax(self, array: np.ndarray) -> np.ndarray:
        """Applies the form."""
        return array.reshape(self.split).transpose(self.axes).reshape(self.shape)

    def to_torch(self, array: np.ndarray) -> np.ndarray:
        """Undoes `to_jax`."""
        return array.reshape(self._turned).transpose(np.argsort(self.axes)).reshape(self.source)


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """A tensor with its elements in `order`, or the `part` of that along the link's axis."""

    weight: Weight
    order: np.ndarray | None = None
    part: range | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    """One leaf, or one slice of a stacked leaf: its pieces are joined along `axis`, and then take `form`.

    Attributes:
        stack: The leaf's stacked axes, in rising order.
        index: The slice's position along each of them.
    """

    path: str
    pieces: tuple[Piece, ...]
    axis: int
    form: Form
    stack: Shape = ()
    index: Shape = ()

    @property
    def label(self) -> str:
        """The path, followed by the slice's index."""
        return slice_label(self.path, self.index)

    @property
    def weights(self) -> list[Weight]:
        """The tensors that it is made of."""
        return [piece.weight for piece in self.pieces]

    @property
    def keeps_matrix(self) -> bool:
        """Whether it is one whole tensor, as it is or transposed, so that any rule takes the same step."""
        first = self.pieces[0]
        is_whole = len(self.pieces) == 1 and first.part is None and first.order is None
        return is_whole and (self.form.is_plain or self.form.is_transposed)

    def within(self, array: np.ndarray) -> np.ndarray:
        """A view of this slice in an array of the leaf's rank."""
        return slice_of(array, self.stack, self.index)

    def to_jax(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Lays out an array for each of the tensors as this slice."""
        parts = []
        for piece, array in zip(self.pieces, arrays, strict=True):
            if piece.order is not None:
                array = array.reshape(-1)[piece.order].reshape(array.shape)
            if piece.part is not None:
                array = array[(*[slice(None)] * self.axis, slice(piece.part.start, piece.part.stop))]
            parts.append(array)
        return self.form.to_jax(parts[0] if len(parts) == 1 else np.concatenate(parts, self.axis))

    def torch_name(self, name: str) -> str:
        """torch's name for our slot `name`, and ours for torch's. A transpose swaps Adafactor's factors."""
        return transposed_name(name) if name in FACTORS and self.form.is_transposed else name

    def slot_to_jax(self, name: str, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """`to_jax` for the state called `name`, which may be a factor."""
        return self.factor(arrays[0]) if name in FACTORS else self.to_jax(arrays)

    def factor(self, array: np.ndarray) -> np.ndarray:
        """Converts one of Adafactor's factors between torch's layout and the leaf's, in either direction."""
        return array.mT if self.form.is_transposed else array

    def piece_of(self, piece: Piece, array: np.ndarray) -> np.ndarray:
        """One piece, in torch's order of axes, of an array like the leaf."""
        joined = self.form.to_torch(self.within(array))
        if len(self.pieces) == 1:
            return joined
        ends = np.cumsum([weight.shape[self.axis] for weight in self.weights])
        return np.split(joined, ends[:-1], self.axis)[self.pieces.index(piece)]


def slice_of(array: np.ndarray, stack: Shape, index: Shape) -> np.ndarray:
    """A view of the slice at `index` along the axes `stack`. An axis of size 1 serves every slice."""
    at = dict(zip(stack, index, strict=True))
    key: Any = [min(at[axis], n - 1) if axis in at else slice(None) for axis, n in enumerate(array.shape)]
    return array[(*key, ...)]


def slice_label(path: str, index: Sequence[int]) -> str:
    """A name for one slice of a stacked leaf, such as `layers.kernel[2]`."""
    return f"{path}{list(index)}" if index else path


class TensorMap:
    """The links between a JAX tree and a torch model.

    Attributes:
        shapes: Each leaf's shape, under its path and in flattening order.
        links: Each leaf's links, one for each slice.
        holders: For each tensor, the links that hold it or its parts, in order, each with its piece.
    """

    def __init__(self, shapes: Mapping[str, Shape], links: Mapping[str, Sequence[Link]]) -> None:
        self.shapes, self.links = shapes, links
        holders = collections.defaultdict(list)
        for link in self.all_links():
            for piece in link.pieces:
                holders[piece.weight].append((link, piece))
        self.holders: dict[Weight, list[tuple[Link, Piece]]] = {
            weight: sorted(pairs, key=lambda both: both[1].part.start if both[1].part else 0)
            for weight, pairs in holders.items()
        }

    def all_links(self) -> list[Link]:
        """The links of every leaf."""
        return [link for of_leaf in self.links.values() for link in of_leaf]

    def stack(self, path: str) -> Shape:
        """The axes along which a leaf is a stack of torch's tensors."""
        return self.links[path][0].stack

    def check_covers(self, trained: Iterable[Weight]) -> None:
        """Raises unless each tensor that torch trains has a leaf."""
        if missing := [weight.name for weight in trained if weight not in self.holders]:
            raise ValueError(f"torch trains {listing(missing)}, for which the JAX tree has no leaf.")

    def leaf(self, path: str, array_of: Callable[[Weight], np.ndarray]) -> np.ndarray:
        """A new array for the leaf at `path`, made of an array for each of its tensors."""
        leaf = None
        for link in self.links[path]:
            arrays = [array_of(weight) for weight in link.weights]
            leaf = aligned_empty(self.shapes[path], arrays[0].dtype) if leaf is None else leaf
            for weight, array in zip(link.weights, arrays, strict=True):
                if array.dtype != leaf.dtype:
                    raise ValueError(
                        f"The leaf {path!r} is made of {leaf.dtype} tensors and of {weight.name!r}, which is "
                        f"{array.dtype}; expected one dtype."
                    )
            link.within(leaf)[...] = link.to_jax(arrays)
        assert leaf is not None
        return leaf

    def tensor(self, weight: Weight, leaves: Mapping[str, jax.Array]) -> np.ndarray:
        """Undoes `leaf`: an array like `weight`, from arrays like the leaves. It may be a view of one."""
        holders = self.holders[weight]
        parts = [link.piece_of(piece, np.asarray(leaves[link.path])) for link, piece in holders]
        link, piece = holders[0]
        whole = functools.reduce(lambda a, b: np.concatenate([a, b], link.axis), parts)
        if piece.order is None:
            return whole
        restored = np.empty(whole.size, whole.dtype)
        restored[piece.order] = whole.reshape(-1)
        return restored.reshape(whole.shape)

    def slots(self, weight: Weight, slots: Mapping[str, Mapping[str, jax.Array]]) -> dict[str, np.ndarray]:
        """torch's state of `weight`, from our slots, each of which has its arrays under their paths."""
        link, _ = self.holders[weight][0]
        return {
            link.torch_name(name): (
                link.factor(link.within(np.asarray(leaves[link.path])))
                if name in FACTORS
                else self.tensor(weight, leaves)
            )
            for name, leaves in slots.items()
            if link.path in leaves
        }
