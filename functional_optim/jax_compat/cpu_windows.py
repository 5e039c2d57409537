"""Equivalents of the convolutions and poolings that XLA's CPU backend is slow at.

Only the per-example gradients of private training use them, and docs/privacy.md gives the gain. Each computes
the same function of one example as the operation that it replaces, so clipping and noise do not depend on
them. Other platforms keep the original operations.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Options: TypeAlias = dict[str, Any]
Shape: TypeAlias = tuple[int, ...]

_MOST_POOLED = 9  # the largest pooling window that is rewritten, since the program grows with it
_CHUNK = 32
# Patches hold a pixel once for each tap. A kernel that is past both limits would take too much memory.
_MOST_TAPS, _LARGEST_PATCH = 9, 256
_FEW_CHANNELS = 4  # too few to fill a vector register


def _pad(x: jax.Array, config: Sequence[Any], value: float = 0) -> jax.Array:
    return jax.lax.pad(x, jnp.asarray(value, x.dtype), config)


def _views(operand: jax.Array, options: Options, shape: Shape) -> dict[Shape, jax.Array]:
    """For each place within a pooling window, the element that every window has there."""
    strides = options["window_strides"]
    padded = _pad(operand, [(*ends, 0) for ends in options["padding"]], -math.inf)
    spans = np.subtract(shape, 1) * strides + 1
    places = np.ndindex(options["window_dimensions"])
    return {place: jax.lax.slice(padded, place, (spans + place).tolist(), strides) for place in places}


def _pool(operand: jax.Array, options: Options, shape: Shape) -> jax.Array:
    """Max pooling, as an elementwise maximum."""
    return functools.reduce(jnp.maximum, _views(operand, options, shape).values())


def _unpool(source: jax.Array, operand: jax.Array, options: Options, shape: Shape) -> jax.Array:
    """Max pooling's gradient, as shifted copies in place of a scatter. The first of equal elements wins."""
    strides, padding = options["window_strides"], options["padding"]
    spans = (np.subtract(source.shape, 1) * strides + 1).tolist()
    views = _views(operand, options, source.shape)
    best, *others = views.values()
    winner = jnp.zeros(source.shape, jnp.int32)
    for index, other in enumerate(others, 1):
        best, winner = jnp.where(best >= other, best, other), jnp.where(best >= other, winner, index)
    total = jnp.zeros_like(operand)
    for index, offset in enumerate(views):
        config = [
            (start - low, size - (start - low) - span, stride - 1)
            for start, (low, _), size, span, stride in zip(
                offset, padding, shape, spans, strides, strict=True
            )
        ]
        total += _pad(jnp.where(winner == index, source, 0), config)
    return total


# The functions below get images as [batch, *space, channels] and kernels as [*space, in, out].


def _convolve(x: jax.Array, kernel: jax.Array, padding: Any, options: Options) -> jax.Array:
    rank = x.ndim - 2
    image = (0, rank + 1, *range(1, rank + 1))
    layout = jax.lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image)
    return jax.lax.conv_general_dilated(
        x, kernel, (1,) * rank, padding, dimension_numbers=layout, precision=options["precision"]
    )


def _fold(x: jax.Array, start: int, blocks: Sequence[int], counts: Sequence[int]) -> jax.Array:
    """Cuts the axes from `start` into `counts` blocks, and puts the axes within a block after them all."""
    end = start + len(blocks)
    ends = [
        (0, n * block - size, 0) for n, block, size in zip(counts, blocks, x.shape[start:end], strict=True)
    ]
    x = _pad(x, [(0, 0, 0)] * start + ends + [(0, 0, 0)] * (x.ndim - end))
    x = x.reshape(*x.shape[:start], *itertools.chain(*zip(counts, blocks, strict=True)), *x.shape[end:])
    return jnp.moveaxis(x, range(start + 1, end + len(blocks), 2), range(end, end + len(blocks)))


def _strided(x: jax.Array, kernel: jax.Array, options: Options, space: Shape) -> jax.Array:
    """A strided convolution, as a plain one that has each stride's pixels among its channels."""
    strides = options["window_strides"]
    taps = [-(-size // stride) for size, stride in zip(kernel.shape, strides, strict=False)]
    counts = [size + tap - 1 for size, tap in zip(space, taps, strict=True)]
    x = _pad(x, [(0, 0, 0), *((*ends, 0) for ends in options["padding"]), (0, 0, 0)])
    x = _fold(x, 1, strides, counts).reshape(len(x), *counts, -1)
    return _convolve(
        x, _fold(kernel, 0, strides, taps).reshape(*taps, -1, kernel.shape[-1]), "VALID", options
    )


def _transposed(x: jax.Array, kernel: jax.Array, options: Options, space: Shape) -> jax.Array:
    """A strided convolution's gradient for its input, with each stride's pixels among the output channels."""
    gaps, rank = options["lhs_dilation"], len(space)
    taps = [-(-size // gap) for size, gap in zip(kernel.shape, gaps, strict=False)]
    phases = jnp.flip(_fold(kernel, 0, gaps, taps), range(rank, 2 * rank))
    phases = jnp.moveaxis(phases, -2, rank).reshape(*taps, kernel.shape[-2], -1)
    padding, crop = [], []
    for (low, _), gap, tap, given, wanted in zip(
        options["padding"], gaps, taps, x.shape[1:-1], space, strict=True
    ):
        # Block m holds the outputs whose windows start at m * gap - (gap - 1) up to m * gap.
        first, last = -(low // gap), -((low + 1 - wanted) // gap)
        padding.append((-first, last + tap - given))
        start = gap - 1 - low - first * gap
        crop.append(slice(start, start + wanted))
    y = _convolve(x, phases, padding, options)
    counts = y.shape[1:-1]
    y = jnp.moveaxis(
        y.reshape(len(y), *counts, *gaps, -1), range(rank + 1, 2 * rank + 1), range(2, 2 * rank + 1, 2)
    )
    return y.reshape(len(y), *np.multiply(counts, gaps), -1)[:, *crop]


def _patches(x: jax.Array, kernel: jax.Array, options: Options, space: Shape) -> jax.Array:
    """One example's gradient for a kernel, as a matrix product. `vmap` would make a group of each example."""
    rank, channels = len(space), len(x)
    x = jnp.swapaxes(x, 0, -1)
    shape, rows = x.shape, (math.prod(kernel.shape[:-1]), kernel.shape[-1])
    corners = np.array(list(np.ndindex(kernel.shape[:rank]))) * options["rhs_dilation"]
    corners[:, -1] *= channels

    # Flat arguments and results leave XLA no choice of layout, and so no copies to make around the loop.
    def one(image: jax.Array, weights: jax.Array) -> jax.Array:
        image = _pad(
            image.reshape(shape), [(0, 0, 0), *((*ends, 0) for ends in options["padding"]), (0, 0, 0)]
        )
        patches = jax.lax.gather(
            image.reshape(*image.shape[:-2], -1),  # a patch's rows are then contiguous
            corners.astype(np.int32),
            jax.lax.GatherDimensionNumbers(tuple(range(1, rank + 2)), (), tuple(range(1, rank + 1))),
            (shape[0], *space[:-1], space[-1] * channels),
            mode="promise_in_bounds",
        )
        patches = patches.reshape(rows[0], -1)
        return jnp.matmul(weights.reshape(rows).T, patches, precision=options["precision"]).ravel()

    in_chunks = jax.custom_batching.custom_vmap(one)

    @in_chunks.def_vmap
    def _(size: int, mapped: Sequence[bool], *args: jax.Array) -> tuple[jax.Array, bool]:
        """Patches are many times the size of their image, so only a few examples' exist at a time."""
        if size <= _CHUNK or not all(mapped):
            return jax.vmap(one, [0 if flag else None for flag in mapped])(*args), True
        return jax.lax.map(lambda pair: one(*pair), args, batch_size=_CHUNK), True

    return jnp.swapaxes(in_chunks(x.ravel(), kernel.ravel()).reshape(-1, *space, channels), 0, -1)


def _in_any_layout(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def convolve(lhs: jax.Array, rhs: jax.Array, options: Options, shape: Shape) -> jax.Array:
        (batch, feature, *space), (out, inner, *taps), result = options["dimension_numbers"]
        x, kernel = lhs.transpose(batch, *space, feature), rhs.transpose(*taps, inner, out)
        y = function(x, kernel, options, tuple(shape[axis] for axis in result[2:]))
        return y.transpose(np.argsort([result[0], *result[2:], result[1]]).tolist())

    return convolve


_STRIDED, _TRANSPOSED, _PATCHES = map(_in_any_layout, (_strided, _transposed, _patches))


def equivalent(eqn: Any, per_example: Sequence[bool]) -> Callable[..., jax.Array] | None:
    """A faster function for `eqn`, if there is one. `per_example` says which inputs depend on the example."""
    options = dict(eqn.params)
    if "out_sharding" in options:  # it would not fit, since explicit axes are left to the compiler here
        options["out_sharding"] = None
    choice: Callable[..., jax.Array] | None = None
    if eqn.primitive.name == "select_and_scatter_add":
        if options["select_prim"] is jax.lax.ge_p and math.prod(options["window_dimensions"]) <= _MOST_POOLED:
            choice = _unpool
    elif eqn.primitive.name == "reduce_window_max":
        plain = max((*options["base_dilation"], *options["window_dilation"]), default=1) == 1
        if plain and math.prod(options["window_dimensions"]) <= _MOST_POOLED:
            choice = _pool
    elif eqn.primitive.name == "conv_general_dilated":
        lhs, rhs, out = (var.aval for var in (*eqn.invars, *eqn.outvars))
        grouped = options["feature_group_count"] > 1 or options["batch_group_count"] > 1
        if grouped or not options["window_strides"] or not lhs.dtype == rhs.dtype == out.dtype:
            return None
        strided, gapped, dilated = (
            max(options[n]) > 1 for n in ("window_strides", "lhs_dilation", "rhs_dilation")
        )
        if all(per_example):
            channels, _, *taps = (out.shape[axis] for axis in options["dimension_numbers"].out_spec)
            is_small = math.prod(taps) <= max(_MOST_TAPS, _LARGEST_PATCH // channels)
            choice = _PATCHES if is_small and not (strided or gapped) else None
        elif gapped:
            choice = None if strided or dilated else _TRANSPOSED
        elif strided and not dilated and lhs.shape[options["dimension_numbers"].lhs_spec[1]] <= _FEW_CHANNELS:
            choice = _STRIDED
    if choice is None:
        return None
    return functools.partial(
        _on_cpu, choice, eqn.primitive, tuple(options.items()), eqn.outvars[0].aval.shape
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _on_cpu(function: Any, primitive: Any, items: Any, shape: Shape, *args: jax.Array) -> jax.Array:
    options = dict(items)
    return jax.lax.platform_dependent(
        *args,
        cpu=lambda *args: function(*args, options, shape),
        default=lambda *args: primitive.bind(*args, **options),
    )
