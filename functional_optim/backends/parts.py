"""Updating a large leaf one part after another, in XLA.

An encoding that looks at whole blocks makes XLA keep the new slots in memory as float32, which is far more
than the codes take. In a loop, only one part's floats exist at a time.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.backends.interface import Leaf, Updated, Vectors
from functional_optim.base.stacks import Stack
from functional_optim.base.types import Shape

Step: TypeAlias = Callable[[Vectors, Leaf, Stack], Updated]

# A part takes up to 22 bytes an element of temporaries, so this keeps those under half a byte.
_PARTS_OF_A_MODEL = 64
# A smaller part, on each device, would not be worth the launches of its kernels.
_SMALLEST_PART = 1 << 18


class Parts(NamedTuple):
    """How a leaf is cut.

    Its `axis` is seen as `shards` runs of `length` units each, and a part takes `step` units from every run.
    However the compiler shards that axis, each run lies on one device, so no part needs a collective.
    """

    axis: int
    shards: int
    length: int
    step: int

    def runs(self, array: jax.Array, axis: int) -> jax.Array:
        """`array`, with `axis` split into the runs, their units, and the indices within a unit."""
        return array.reshape(*array.shape[:axis], self.shards, self.length, -1, *array.shape[axis + 1 :])

    def read(self, runs: jax.Array, axis: int, start: jax.Array) -> jax.Array:
        """The part of `runs` that begins at the unit `start`, with the axes of the whole array."""
        part = jax.lax.dynamic_slice_in_dim(runs, start, self.step, axis + 1, allow_negative_indices=False)
        return part.reshape(*part.shape[:axis], -1, *part.shape[axis + 3 :])

    def written(self, runs: jax.Array, part: jax.Array, start: jax.Array) -> jax.Array:
        """Undoes `read`."""
        shape = (*runs.shape[: self.axis + 1], self.step, *runs.shape[self.axis + 2 :])
        return jax.lax.dynamic_update_slice_in_dim(
            runs, part.reshape(shape), start, self.axis + 1, allow_negative_indices=False
        )


def largest_part(leaves: Sequence[Leaf], devices: int) -> int:
    """The number of elements that a part of one of these leaves may have."""
    elements = sum(leaf.param.size for leaf in leaves if leaf.form.units)
    return max(elements // _PARTS_OF_A_MODEL, _SMALLEST_PART * devices)


def parts_of(leaf: Leaf, largest: int, devices: int) -> Parts | None:
    """The parts of a leaf, or `None` if it is updated whole."""
    if not leaf.form.units or leaf.param.size <= _SMALLEST_PART * devices:
        return None
    # A leaf that would fit in one part gets two. XLA runs a loop from start to end, but it may update many
    # whole leaves before it encodes any, and keep the floats of all.
    wanted, choices = max(2, math.ceil(leaf.param.size / largest)), []
    for axis, (size, units) in enumerate(zip(leaf.param.shape, leaf.form.units, strict=True)):
        shards = math.gcd(size, devices)
        if units % shards == 0 and (length := units // shards) > 1:
            choices.append(Parts(axis, shards, length, math.ceil(length / wanted)))
    # The first axis that is long enough has the longest stretches in memory.
    return max(choices, key=lambda parts: min(parts.length, wanted), default=None)


def in_parts(step: Step, parts: Parts, entries: Vectors, leaf: Leaf, stack: Stack, old: Updated) -> Updated:
    """Returns `step(entries, leaf, stack)`. It overwrites `old`: the parameter or updates, and slots."""
    axis, is_in_place = parts.axis, old[0] is leaf.param
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Under `shard_map`, what a loop carries must vary over the same axes from the start.
        old = jax.tree.map(_varying_like, old, jax.eval_shape(lambda: step(entries, leaf, stack)))

    def read(runs: jax.Array, start: jax.Array) -> jax.Array:
        return parts.read(runs, axis, start)

    def one_part(turn: jax.Array, done: Updated) -> Updated:
        # The last part may reach back into the one before it, whose results it then leaves as they are.
        fresh = turn * parts.step
        start = jnp.minimum(fresh, parts.length - parts.step)
        # Without the barrier XLA would read the whole arrays while it writes them, and so copy them.
        before = jax.lax.optimization_barrier(jax.tree.map(lambda runs: read(runs, start), done))
        param = before[0] if is_in_place else read(parts.runs(leaf.param, axis), start)
        part = leaf._replace(param=param, grad=read(parts.runs(leaf.grad, axis), start), slots=before[1])
        vectors, slices = _entries(parts, entries, stack, start)
        if vectors.seeds is not None:  # each element gets the random bits that it has in the whole leaf
            shift = _index_shift(parts, leaf.param.shape, param.shape, start)
            vectors = vectors._replace(seeds=slices.against(vectors.seeds, param.ndim) + shift)
        after = step(vectors, part, slices)

        def write(runs: jax.Array, new: jax.Array, kept: jax.Array) -> jax.Array:
            if parts.length % parts.step:
                size = new.shape[axis]
                unit = jnp.arange(size) // (size // (parts.shards * parts.step)) % parts.step
                new = jnp.where(Stack((axis,), (size,)).against(start + unit >= fresh, new.ndim), new, kept)
            return parts.written(runs, new, start)

        return jax.tree.map(write, done, after, before)

    turns = math.ceil(parts.length / parts.step)
    done = jax.lax.fori_loop(0, turns, one_part, jax.tree.map(lambda array: parts.runs(array, axis), old))
    return jax.tree.map(lambda runs, array: runs.reshape(array.shape), done, old)


def _varying_like(array: jax.Array, model: jax.ShapeDtypeStruct) -> jax.Array:
    lacking = jax.typeof(model).manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return jax.lax.pcast(array, tuple(lacking), to="varying") if lacking else array


def _entries(parts: Parts, entries: Vectors, stack: Stack, start: jax.Array) -> tuple[Vectors, Stack]:
    """A part's entries of the vectors, and its slices."""
    if parts.axis not in stack.axes:
        return entries, stack
    at = stack.axes.index(parts.axis)
    entries = jax.tree.map(lambda x: parts.read(parts.runs(x, at), at, start) if x.ndim else x, entries)
    return entries, stack._replace(shape=entries.go.shape)


def _index_shift(parts: Parts, whole: Shape, part: Shape, start: jax.Array) -> jax.Array:
    """Each element's position in the whole leaf, less its position in the part, modulo 2**32."""
    shift = jnp.zeros((1,) * len(whole), jnp.uint32)
    for axis in range(parts.axis + 1):
        in_part = in_whole = jnp.arange(part[axis], dtype=jnp.uint32)
        if axis == parts.axis:
            in_whole = parts.read(parts.runs(jnp.arange(whole[axis], dtype=jnp.uint32), 0), 0, start)
        along = in_whole * _stride(whole, axis) - in_part * _stride(part, axis)
        shift = shift + Stack((axis,), (part[axis],)).against(along, len(whole))
    return shift


def _stride(shape: Shape, axis: int) -> np.uint32:
    return np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
