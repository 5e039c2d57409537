"""Handing torch's draws to the port: which of them a call of `jax.random` gets, and in what layout."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from functional_optim.base.types import Shape
from functional_optim.testing.loops.draws import Draw, is_certain
from functional_optim.testing.rounding import FLOOR, distance

_CHANCE_ROUNDING = FLOOR * float(np.finfo(np.float32).eps)

Turns: TypeAlias = Mapping[Shape, int]
"""For torch's draws of a squeezed shape, the index of the port's order among their `axis_orders`."""


def squeezed(shape: Shape) -> Shape:
    """A shape without its axes of size 1."""
    return tuple(size for size in shape if size != 1)


def axis_orders(shape: Shape, wanted: Shape) -> list[Shape]:
    """The transposes that turn `shape` into `wanted`. The first keeps axes of one size in their order."""
    orders = []
    for order in itertools.permutations(range(len(shape))):
        if tuple(shape[axis] for axis in order) == wanted:
            orders.append(order)
    return orders


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


class _Match(NamedTuple):
    """torch's draws that make up one of the port's, and the place of each of its elements among theirs."""

    indices: list[int]
    places: np.ndarray


class Replay:
    """Serves the draws of one step at a time. Those of one kind and shape are served in torch's order.

    Attributes:
        is_on: Whether this step's draws are replayed.
        laws: What the port drew with, under the index of the draw and in the shape of torch's.
        complaints: Sentences about the port's draws for which torch had none.
        faults: Those about draws that are wrong, whether or not this step's values show it.
    """

    def __init__(self, turns: Turns | None = None) -> None:
        self._turns = turns or {}
        self._earlier: dict[bytes, bytes] = {}
        self.begin_step(None)

    def begin_step(self, draws: Sequence[Draw] | None) -> None:
        """With `None`, the port keeps its own numbers."""
        self.is_on = draws is not None
        self._waiting = dict(enumerate(draws or ()))
        self._served: dict[bytes, np.ndarray] = {}
        self.laws: dict[int, np.ndarray] = {}
        self.complaints: dict[str, None] = {}
        self.faults: dict[str, None] = {}

    def unused(self) -> list[str]:
        """The kind and the shape of each of torch's draws that the port has not asked for."""
        return [f"{draw.kind}{list(draw.values.shape)}" for draw in self._waiting.values()]

    def serve(self, kind: str, key: np.ndarray, jax_draw: np.ndarray, law: np.ndarray) -> np.ndarray:
        """Returns torch's numbers in place of `jax_draw`, or that itself if torch has none."""
        if not self.is_on or not jax_draw.size or (kind == "bernoulli" and is_certain(law)):
            return jax_draw
        # One key gives the same numbers each time. Fresh ones would hide that a port uses a key twice.
        identity = _digest(key) + f"{kind}{jax_draw.shape}".encode()
        what = f"{kind}{list(jax_draw.shape)}"
        if identity in self._served:
            if any(draw.kind == kind for draw in self._waiting.values()):
                self.complaints[f"The port draws {what} twice with one key."] = None
            return self._served[identity]
        if (match := self._find(kind, jax_draw.shape)) is not None:
            values = self._take(match.indices, match.places, law)
        elif kind == "bernoulli" and (match := self._find("uniform", jax_draw.shape)) is not None:
            values = self._mask(match.indices, match.places, law[..., 0])
        else:
            self.complaints[f"The port draws {what}, and torch draws nothing like it in this step."] = None
            return jax_draw
        # Draws from one key are related even if they differ in their kind or their shape.
        numbers = _digest(values)
        if self._earlier.setdefault(_digest(key), numbers) != numbers:
            self.faults[f"The port draws {what} with a key that it has used before."] = None
        self._served[identity] = values.astype(jax_draw.dtype)
        return self._served[identity]

    def _mask(self, indices: list[int], places: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """A mask from torch's uniform numbers.

        Where torch has `rand > 0.1`, the port may draw what is kept with 0.9, or what is dropped with 0.1.
        """
        cuts = [self._waiting[index].cut for index in indices]
        sizes = [self._waiting[index].values.size for index in indices]
        owners = np.repeat(np.arange(len(indices)), sizes)[places]
        numbers = self._take(indices, places, None)
        mask = np.array(numbers < chances)
        for owner, cut in enumerate(cuts):
            if cut is None:
                continue
            is_its = owners == owner
            fits_lower = distance(chances[is_its], cut.threshold) <= _CHANCE_ROUNDING
            fits_upper = distance(chances[is_its], 1 - cut.threshold) <= _CHANCE_ROUNDING
            if fits_upper and not (fits_lower and cut.keeps_lower):
                mask[is_its] = numbers[is_its] >= cut.threshold
            elif not fits_lower:
                self.faults[
                    f"The port draws a mask with a probability of {chances[is_its][0]:.6g}, where torch "
                    f"compares uniform numbers with {cut.threshold:.6g}."
                ] = None
        return mask

    def _find(self, kind: str, shape: Shape) -> _Match | None:
        """The waiting draws that best fit one of `shape`."""
        shapes = {}
        for index, draw in self._waiting.items():
            if draw.kind == kind:
                shapes[index] = squeezed(draw.values.shape)
        wanted, places = squeezed(shape), np.arange(math.prod(shape))

        same = [index for index, drawn in shapes.items() if drawn == wanted]
        transposed = [index for index, drawn in shapes.items() if sorted(drawn) == sorted(wanted)]
        if transposed:  # as with channels last
            index = same[0] if same else transposed[0]
            drawn = shapes[index]
            order = axis_orders(drawn, wanted)[self._turns.get(drawn, 0)]
            return _Match([index], places.reshape(drawn).transpose(order).reshape(shape))
        for lead in range(1, len(wanted) + 1):  # the port draws at once what torch draws in a loop
            count = math.prod(wanted[:lead])
            parts = [index for index, drawn in shapes.items() if drawn == wanted[lead:]][:count]
            if len(parts) == count:
                return _Match(parts, places.reshape(shape))
        for index, drawn in shapes.items():
            if math.prod(drawn) == places.size:
                return _Match([index], places.reshape(shape))
        return None

    def _take(self, indices: list[int], places: np.ndarray, law: np.ndarray | None) -> np.ndarray:
        draws = [self._waiting.pop(index) for index in indices]
        if law is not None and law.size:
            in_order = law.reshape(places.size, -1)[np.argsort(places, axis=None)]
            for index, draw, part in zip(indices, draws, np.split(in_order, len(draws)), strict=True):
                self.laws[index] = part.reshape(*draw.values.shape, -1)
        return np.concatenate([draw.values.ravel() for draw in draws])[places]
