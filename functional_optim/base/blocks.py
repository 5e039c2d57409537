"""How a leaf is cut into the blocks that each have one scale in 8-bit storage.

A block is 32 consecutive elements of a *line*: the leaf's last axis, or its last few if that one is short.
A block never spans two slices of a stack or two rows of a table. Nor does it span two shards, if each shard
holds a multiple of 32 elements of a line.
The scales have the leaf's axes: the line's first axis counts its blocks, and any further ones have size 1.
"""

import math

from functional_optim.base.stacks import Stack

BLOCK = 32
SMALLEST_LEAF = 4096
SHORTEST_LINE = 8


def scale_shape(shape: tuple[int, ...], stack: Stack) -> tuple[int, ...] | None:
    """The shape of a leaf's scales, or `None` if the leaf or its lines are too small to gain from blocks."""
    earliest = max(min(1, len(shape) - 1), max(stack.axes, default=-1) + 1)
    axis = max((a for a in range(earliest, len(shape)) if math.prod(shape[a:]) >= BLOCK), default=earliest)
    line = math.prod(shape[axis:])
    if math.prod(shape) < SMALLEST_LEAF or line < SHORTEST_LINE:
        return None
    return (*shape[:axis], -(-line // BLOCK), *[1] * (len(shape) - axis - 1))


def line_axis(shape: tuple[int, ...], scales: tuple[int, ...]) -> int:
    """The first axis of a leaf's lines, given the shape of its scales."""
    return next(axis for axis, size in enumerate(shape) if size != scales[axis])
