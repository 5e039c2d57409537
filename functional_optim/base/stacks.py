"""Leaves that hold several parameters, stacked along some of their axes."""

import math
from typing import NamedTuple

import jax


class Stack(NamedTuple):
    """Which axes of a leaf count its slices. A leaf that is not stacked has none, and is one slice.

    Attributes:
        axes: The stacked axes, in ascending order.
        shape: Their sizes.
    """

    axes: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """The number of slices."""
        return math.prod(self.shape)

    def against(self, values: jax.Array, ndim: int) -> jax.Array:
        """Reshapes one value for each slice so that it broadcasts against an array of `ndim` axes."""
        if not self.axes or not values.ndim:
            return values
        sizes = dict(zip(self.axes, self.shape, strict=True))
        return values.reshape([sizes.get(axis, 1) for axis in range(ndim)])

    def within(self, ndim: int, leaf_ndim: int) -> "Stack":
        """Where the stack's axes are in a slot of rank `ndim`.

        They are where the leaf has them if the two ranks are equal, and otherwise they come first.
        """
        return self if ndim == leaf_ndim else Stack(tuple(range(len(self.axes))), self.shape)

    def __str__(self) -> str:
        if not self.axes:
            return "not stacked"
        return f"stacked on the axes {self.axes}, of sizes {self.shape}"
