"""The arithmetic of 8-bit moments. backends/native/eight_bit.inc does the same.

A first moment is divided by about the root of the second, which leaves numbers near 1, and is stored on 255
even levels. A second moment is stored by its logarithm, so that no element vanishes beside a large neighbour.
A float's own bits serve as the logarithm, and their upper 16 are its *height*: 128 to an octave.

Both are rounded up or down at random, or a decay of 0.999 would be lost. A second moment remembers about a
thousand such errors, so it wanders unless its levels are close and stay put. Two things see to that:

- A block is split in the middle of its heights, and each half has 127 levels that cover only its own
  elements. So the empty range between a tiny element and the others takes no levels.
- The distance between levels is a power of two, and they lie on its multiples. When a block's range moves,
  each element is still on a level, and is not rounded a second time.

A value that is not finite gets a code of its own, and leaves its neighbours alone.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.engine.storage.blocks import Blocks

Pair: TypeAlias = tuple[jax.Array, jax.Array]

_TOO_LARGE = np.uint32(0x7E80)  # the height of 2**126; from there on a value counts as infinite
_TOO_SMALL = np.uint32(0x0280)  # that of 2**-122; a smaller second moment counts as 0, so half a range fits
_LEAST_SCALE = np.uint32(0x0D80)  # that of 2**-100; dividing by less could overflow
_INFINITY, _NAN = np.uint32(0x7F800000), np.uint32(0x7FC00000)
_IS_SPLIT = np.uint32(1 << 31)  # set in every scale of a second moment, except those of format 2
_FIRST_LOWER, _FIRST_UPPER, _LAST_LEVEL = np.uint32(1), np.uint32(128), np.uint32(126)


def _bits(value: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(value, jnp.uint32)


def _float(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _size(value: jax.Array) -> jax.Array:
    """The bits of the magnitude, which rise with it."""
    return _bits(value) & np.uint32(0x7FFFFFFF)


def _height(value: jax.Array) -> jax.Array:
    return _size(value) >> 16


def _rough_root(second: jax.Array) -> jax.Array:
    """Within 7% of the square root, and never 0."""
    return _float((_size(second) >> 1) + np.uint32(0x1FC00000))


def encode_first(value: jax.Array, second: jax.Array | None, noise: jax.Array, blocks: Blocks) -> Pair:
    """Returns int8 codes, with -128 for NaN, and as uint16 scales the height that code 127 stands for."""
    if second is not None:
        # Multiplying by 0 stands in for dividing by infinity, at which `jax.debug_infs` would stop.
        value = jnp.where(_height(second) < _TOO_LARGE, value / _rough_root(second), value * 0)
    is_finite = _height(value) < _TOO_LARGE
    value = jnp.where(is_finite, value, 0)
    top = blocks.cut(_height(value)).max(-1).reshape(blocks.scale_shape(value.shape))
    scales = jnp.maximum(top + 1, _LEAST_SCALE)
    position = value * blocks.spread(np.float32(127 * 65536) / _float(scales << 16), value.shape)
    # XLA may compute `value` anew for each use, with other roundings than those that gave `top`.
    codes = jnp.clip((position.astype(jnp.int32) + noise.astype(jnp.int32)) >> 16, -127, 127)
    return jnp.where(is_finite, codes, -128).astype(jnp.int8), scales.astype(jnp.uint16)


def decode_first(codes: jax.Array, scales: jax.Array, second: jax.Array | None, blocks: Blocks) -> jax.Array:
    """Undoes `encode_first`, given the decoded second moment."""
    unit = _float(blocks.spread(scales, codes.shape).astype(jnp.uint32) << 16) * np.float32(1 / 127)
    value = codes.astype(jnp.float32) * unit
    if second is not None:
        value = value * _rough_root(second)
    # Selecting bits, since JAX's checks would report even a NaN that is not chosen.
    return _float(jnp.where(codes == -128, _NAN, _bits(value)))


def _halves(heights: jax.Array) -> tuple[Pair, Pair]:
    """The lowest and the highest height in the lower half of each block, and those in the upper half."""
    has_level = (heights >= _TOO_SMALL) & (heights < _TOO_LARGE)
    highest = heights.max(-1, where=has_level, initial=_TOO_SMALL)
    lowest = jnp.minimum(heights.min(-1, where=has_level, initial=_TOO_LARGE), highest)
    is_upper = heights >= ((lowest + highest + 1) >> 1)[..., None]
    below = jnp.maximum(heights.max(-1, where=has_level & ~is_upper, initial=0), lowest)
    above = jnp.minimum(heights.min(-1, where=has_level & is_upper, initial=_TOO_LARGE), highest)
    return (lowest, below), (above, highest)


def _levels(lowest: jax.Array, highest: jax.Array) -> jax.Array:
    """The closest 127 levels that cover these heights, as 15 bits.

    The last 3 bits are the logarithm of the levels' distance. Without them, it is the first level's height.
    """
    # Up to one distance, or 7 heights, is lost by moving the first level down onto a multiple.
    needed = highest - lowest + 7
    shift = 32 - jax.lax.clz((needed - 1) // 125)
    return lowest >> shift << shift & np.uint32(0x7FF8) | shift


def _start_and_shift(levels: jax.Array) -> Pair:
    """The bits of the first level, and the logarithm of the distance in heights."""
    return (levels & np.uint32(0x7FF8)) << 16, levels & np.uint32(7)


def encode_second(value: jax.Array, noise: jax.Array, blocks: Blocks) -> Pair:
    """Returns uint8 codes, and uint32 scales that hold the `_levels` of the upper and of the lower half.

    Code 0 is zero, 1 to 127 are the lower levels, 128 to 254 the upper ones, and 255 is infinity.
    """
    size, height, shape = _size(value), _height(value), blocks.scale_shape(value.shape)
    lower, upper = _halves(blocks.cut(height))
    scales = (_IS_SPLIT | _levels(*upper) << 16 | _levels(*lower)).reshape(shape)
    # XLA may compute `value` anew for each use, with other roundings than those that gave the halves. So an
    # element joins the nearer half, and is kept within that half's levels.
    between = ((lower[1] + upper[0] + 1) >> 1).reshape(shape)
    is_upper = height >= blocks.spread(between, value.shape)
    scale_of_each = blocks.spread(scales, value.shape)
    start, shift = _start_and_shift(jnp.where(is_upper, scale_of_each >> 16, scale_of_each))
    level = (((jnp.maximum(size, start) - start) >> shift) + noise) >> 16
    codes = jnp.minimum(level, _LAST_LEVEL) + jnp.where(is_upper, _FIRST_UPPER, _FIRST_LOWER)
    codes = jnp.where(height < _TOO_SMALL, 0, jnp.where(height < _TOO_LARGE, codes, 255))
    return codes.astype(jnp.uint8), scales


def decode_second(codes: jax.Array, scales: jax.Array, blocks: Blocks) -> jax.Array:
    """Undoes `encode_second`, and reads the blocks of format 2."""
    scale_of_each, codes = blocks.spread(scales, codes.shape), codes.astype(jnp.uint32)
    is_upper = codes >= _FIRST_UPPER
    start, shift = _start_and_shift(jnp.where(is_upper, scale_of_each >> 16, scale_of_each))
    split = start + ((codes - jnp.where(is_upper, _FIRST_UPPER, _FIRST_LOWER)) << 16 << shift)
    # Format 2 has 254 even levels. Its scales hold the range that they cover, and the first level's height.
    even = (scale_of_each << 16) + (codes - 1) * ((scale_of_each >> 16) * np.uint32(260))
    bits = jnp.where(scale_of_each >= _IS_SPLIT, split, even)
    return _float(jnp.where(codes == 0, 0, jnp.where(codes == 255, _INFINITY, bits)))
