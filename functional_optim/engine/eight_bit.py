"""Moments in 8 bits an element, with a scale for each block. backends/native/eight_bit.inc does the same.

A second moment is stored by its logarithm, on 254 levels between the block's smallest and largest value, so
no element vanishes beside a large neighbour. A float's own bits serve as the logarithm. A first moment is
divided by about the root of the second, which leaves numbers near 1, and is stored on 255 even levels.
Both are rounded up or down at random, or a decay of 0.999 would be lost. A value that is not finite gets a
code of its own, and leaves its neighbours alone.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.blocks import BLOCK, line_axis

_TOO_LARGE = np.uint32(0x7E800000)  # the bits of 2**126; from there on a value counts as infinite
_INFINITY = np.uint32(0x7F800000)
_LEAST_SCALE = np.uint32(0x0D80)  # the upper bits of 2**-100; dividing by less could overflow
_LEVEL = np.uint32(260)  # 253 steps of this size cover one unit of the upper 16 bits


def _bits(value: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(value, jnp.uint32)


def _float(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _size(value: jax.Array) -> jax.Array:
    """The bits of the magnitude, which rise with it."""
    return _bits(value) & np.uint32(0x7FFFFFFF)


def _in_blocks(array: jax.Array, scales: tuple[int, ...]) -> jax.Array:
    """`array` with its lines padded with zeros and cut into blocks, which lie along the last axis."""
    axis = line_axis(array.shape, scales)
    lines = array.reshape(*array.shape[:axis], math.prod(array.shape[axis:]))
    if padding := -lines.shape[-1] % BLOCK:
        lines = jnp.pad(lines, [(0, 0)] * axis + [(0, padding)])
    return lines.reshape(*array.shape[:axis], scales[axis], BLOCK)


def _per_element(scales: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    axis = line_axis(shape, scales.shape)
    lead, blocks, line = shape[:axis], scales.shape[axis], math.prod(shape[axis:])
    spread = jnp.broadcast_to(scales.reshape(*lead, blocks, 1), (*lead, blocks, BLOCK))
    return spread.reshape(*lead, blocks * BLOCK)[..., :line].reshape(shape)


def _rough_root(second: jax.Array) -> jax.Array:
    """Within 7% of the square root, and never 0."""
    return _float((_size(second) >> 1) + np.uint32(0x1FC00000))


def _rounded(position: jax.Array, noise: jax.Array) -> jax.Array:
    """Rounds a position, given in 65,536ths of a level, up or down to a level."""
    return (position.astype(jnp.int32) + noise.astype(jnp.int32)) >> 16


def encode_second(value: jax.Array, scales: tuple[int, ...], noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns uint8 codes and uint32 scales. Code 0 is zero, and 255 is infinity.

    A scale's lower half holds the upper 16 bits of the block's first level. Its upper half holds the distance
    from there to the last level, in the same units.
    """
    size = _size(jax.lax.stop_gradient(value))
    blocks = _in_blocks(size, scales)
    top = jnp.where(blocks < _TOO_LARGE, blocks, 0).max(-1).reshape(scales) >> 16
    # Subtracting 1 turns a zero into the largest integer, so this is the smallest value that is not zero.
    least = (blocks - 1).min(-1).reshape(scales) + 1
    floor = jnp.minimum(least >> 16, top)
    span = top + 1 - floor
    rate = np.float32(65536 / _LEVEL) / span.astype(jnp.float32)
    start = _per_element(floor << 16, size.shape).astype(jnp.int32)
    above = jnp.minimum(size, _TOO_LARGE).astype(jnp.int32) - start
    codes = 1 + _rounded(above.astype(jnp.float32) * _per_element(rate, size.shape), noise)
    codes = jnp.where(size == 0, 0, jnp.where(size < _TOO_LARGE, codes, 255))
    return codes.astype(jnp.uint8), floor | span << 16


def decode_second(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """Undoes `encode_second`."""
    scales, levels = _per_element(scales, codes.shape), codes.astype(jnp.uint32)
    bits = (scales << 16) + (levels - 1) * ((scales >> 16) * _LEVEL)
    return _float(jnp.where(levels == 0, 0, jnp.where(levels == 255, _INFINITY, bits)))


def encode_first(
    value: jax.Array, second: jax.Array | None, scales: tuple[int, ...], noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns int8 codes, with -128 for NaN, and each block's largest magnitude as its upper 16 bits."""
    value, second = jax.lax.stop_gradient((value, second))
    if second is not None:
        # Multiplying by 0 stands in for dividing by infinity, at which `jax.debug_infs` would stop.
        usable = _size(second) < _TOO_LARGE
        value = jnp.where(usable, value / _rough_root(second), value * 0)
    finite = _size(value) < _TOO_LARGE
    value = jnp.where(finite, value, 0)
    top = jnp.maximum((_in_blocks(_size(value), scales).max(-1).reshape(scales) >> 16) + 1, _LEAST_SCALE)
    codes = _rounded(value * _per_element(np.float32(127 * 65536) / _float(top << 16), value.shape), noise)
    return jnp.where(finite, codes, -128).astype(jnp.int8), top.astype(jnp.uint16)


def decode_first(codes: jax.Array, scales: jax.Array, second: jax.Array | None) -> jax.Array:
    """Undoes `encode_first`, given the decoded second moment."""
    unit = _float(scales.astype(jnp.uint32) << 16) * np.float32(1 / 127)
    value = codes.astype(jnp.float32) * _per_element(unit, codes.shape)
    value = value if second is None else value * _rough_root(second)
    # Selecting bits, since JAX's checks would report even a NaN that is not chosen.
    return _float(jnp.where(codes == -128, np.uint32(0x7FC00000), _bits(value)))
