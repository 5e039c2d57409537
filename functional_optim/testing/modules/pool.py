"""The values that a port has computed, searched for one of torch's whatever the order of its axes."""

import collections
import itertools
import math
from collections.abc import Collection, Iterator

import numpy as np

from functional_optim.base.types import Shape
from functional_optim.testing.snapshot import widened

_MOST_SLICES = 64
_STACKING_AXES = 2
_MOST_AXES = 6


def _finite(array: np.ndarray) -> np.ndarray:
    """Real numbers to match by. A mask's filler is left out, since every library has its own."""
    wide = widened(array)
    wide = wide.real + wide.imag / 3 if np.iscomplexobj(wide) else wide
    return np.where(np.abs(wide) < 1e30, wide, 0.0)


def _summary(array: np.ndarray) -> tuple[float, float, float]:
    """Numbers that move no further than the elements do."""
    return array.min(), array.max(), array.mean()


def size_of(array: np.ndarray) -> float:
    """The largest magnitude that counts in a match."""
    return float(np.abs(_finite(array)).max())


class Pool:
    """Keeps the port's arrays that have one of the `sizes`."""

    def __init__(self, sizes: Collection[int]) -> None:
        self._sizes = sizes
        self._arrays: dict[int, list[np.ndarray]] = collections.defaultdict(list)
        self._summaries: dict[int, np.ndarray] = {}

    def add(self, array: np.ndarray) -> None:
        """Takes in an array, and the equal parts of it that have a wanted size.

        The port may hold at once what torch computes in several calls: a `vmap` or a scan stacks layers, and
        a batch may be several of torch's micro-batches. A scan over micro-batches puts its axis first.
        """
        if array.size in self._sizes:
            self._arrays[array.size].append(array)
        for axis, length in enumerate(array.shape[:-1][:_STACKING_AXES]):
            for count in range(2, min(length, _MOST_SLICES) + 1):
                if length % count == 0 and array.size // count in self._sizes:
                    parts = np.moveaxis(array, axis, 0) if count == length else np.split(array, count, axis)
                    self._arrays[array.size // count].extend(parts)

    def near(self, value: np.ndarray, within: float) -> list[np.ndarray]:
        """The arrays whose elements are `within` that distance of those of `value`, in any order."""
        arrays = self._arrays.get(value.size)
        if not arrays:
            return []
        if value.size not in self._summaries:
            self._summaries[value.size] = np.array([_summary(_finite(array)) for array in arrays])
        wanted = np.sort(_finite(value), axis=None)
        gaps = np.abs(self._summaries[value.size] - _summary(wanted)).max(axis=1)
        matches = []  # sorting is slow, so it is left to the arrays whose summaries are near
        for index in np.flatnonzero(gaps <= within + 1e-15 * np.abs(wanted).max()):
            if np.abs(np.sort(_finite(arrays[index]), axis=None) - wanted).max() <= within:
                matches.append(arrays[index])
        return matches

    def has_scrambled(self, value: np.ndarray, within: float) -> bool:
        """Whether the port has these elements on these axes, but only in places that no transpose explains.

        That is what merging attention's heads by a plain reshape leaves, or concatenating in another order.
        """
        turned = [each for array in self.near(value, within) for each in _transposes(array, value.shape)]
        wanted = _finite(value)
        return bool(turned) and all(np.abs(_finite(array) - wanted).max() > within for array in turned)

    def shaped(self, shape: Shape) -> Iterator[np.ndarray]:
        """The different arrays that have this shape, or get it from a transpose."""
        arrays = {(array.shape, array.tobytes()): array for array in self._arrays.get(math.prod(shape), ())}
        for array in arrays.values():
            yield from _transposes(array, shape)


def _transposes(array: np.ndarray, shape: Shape) -> list[np.ndarray]:
    if sorted(array.shape) != sorted(shape) or array.ndim > _MOST_AXES:
        return []
    turned = map(array.transpose, itertools.permutations(range(array.ndim)))
    return [each for each in turned if each.shape == shape]
