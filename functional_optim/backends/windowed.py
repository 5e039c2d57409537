"""Updating one window of a leaf, such as a layer of a stack, in XLA."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.backends.interface import Leaf, Updated, Vectors
from functional_optim.base.sharding import has_automatic_axes, resharded_like
from functional_optim.base.stacks import Stack
from functional_optim.base.types import Shape
from functional_optim.base.windows import Window
from functional_optim.jax_compat.lowering import one_way
from functional_optim.jax_compat.mesh_axes import behind_barrier


def in_window(
    step: Callable[[Vectors, Leaf, Stack], Updated], entries: Vectors, leaf: Leaf, stack: Stack
) -> Updated:
    """Returns the whole leaf and its slots after `step` on the part within `leaf.window`."""
    window, whole = leaf.window, (leaf.param, leaf.slots)
    assert window is not None
    entries, part, stack = within_window(entries, leaf, stack)
    # Over automatic axes, a stack would otherwise take on the sharding of the gradient or of a slot. XLA
    # then gathers all of it for every layer, or returns it in another sharding than it came in.
    param, slots = _propagating("FORWARD", (part.param, part.slots))
    after = step(entries, part._replace(param=param, slots=slots), stack)
    after = _propagating("BACKWARD", jax.tree.map(resharded_like, after, (param, slots)))
    # XLA writes in place only if every read of the old part provably comes first.
    # See https://github.com/openxla/xla/blob/main/xla/service/copy_insertion.h.
    after, whole = behind_barrier((after, whole))
    return jax.tree.map(
        lambda array, new: _window_of(array, window, leaf.param.shape).written(array, new), whole, after
    )


def _propagating(direction: Literal["FORWARD", "BACKWARD"], arrays: Updated) -> Updated:
    if not has_automatic_axes(arrays):
        return arrays
    return jax.tree.map(lambda array: one_way(array, direction), arrays)


def within_window(entries: Vectors, leaf: Leaf, stack: Stack) -> tuple[Vectors, Leaf, Stack]:
    """The entries, the arrays and the slices of the part within `leaf.window`, or of all if there is none."""
    window, shape = leaf.window, leaf.param.shape
    if window is None:
        return entries, leaf, stack
    param, slots = jax.tree.map(lambda x: _window_of(x, window, shape).of(x), (leaf.param, leaf.slots))
    if window.axis in stack.axes:
        among_entries = Window(stack.axes.index(window.axis), window.start, window.size)
        entries = jax.tree.map(lambda vector: among_entries.of(vector) if vector.ndim else vector, entries)
        stack = stack._replace(shape=entries.go.shape)
    if entries.seeds is not None:  # each element gets the random bits that it has in the whole leaf
        entries = entries._replace(
            seeds=stack.against(entries.seeds, param.ndim) + _index_shift(window, shape)
        )
    return entries, leaf._replace(param=param, slots=slots, window=None), stack


def _window_of(array: jax.Array, window: Window, param_shape: Shape) -> Window:
    """The scales of 8-bit codes may be shorter than the parameter."""
    size = array.shape[window.axis] // (param_shape[window.axis] // window.size)
    return Window(window.axis, window.start // window.size * size, size)


def _index_shift(window: Window, shape: Shape) -> jax.Array:
    """Each element's position in the whole leaf, less its position in the window, modulo 2**32."""
    lead, stride = shape[: window.axis], math.prod(shape[window.axis + 1 :])
    # The window has a run of elements for each index of the earlier axes, and lacks the rest of that run.
    runs = jnp.arange(math.prod(lead), dtype=jnp.uint32).reshape(*lead, *[1] * (len(shape) - window.axis))
    lacking = np.uint32((shape[window.axis] - window.size) * stride % 2**32)
    return runs * lacking + window.start.astype(jnp.uint32) * np.uint32(stride % 2**32)
