"""Storing a float32 master in two halves: the bfloat16 parameter, and the 16 bits that it lacks."""

import jax
import jax.numpy as jnp
import numpy as np

_cast = jax.lax.bitcast_convert_type


@jax.custom_jvp
def joined(param: jax.Array, remainder: jax.Array) -> jax.Array:
    """Rebuilds the float32 master, exactly."""
    return _cast((_cast(param, jnp.int16).astype(jnp.int32) << 16) + remainder.astype(jnp.int32), jnp.float32)


@jax.custom_jvp
def _rounded(master: jax.Array) -> jax.Array:
    # A tie goes away from zero. With ties to even, two masters would share one parameter and one remainder.
    return _cast(((_canonical_bits(master) + 0x8000) >> 16).astype(jnp.uint16), jnp.bfloat16)


def _canonical_bits(master: jax.Array) -> jax.Array:
    """The bits of `master`, with every NaN made the standard one. Others could round to infinity or zero."""
    return jnp.where(master == master, _cast(master, jnp.uint32), np.uint32(0x7FC00000))


joined.defjvps(lambda tangent, *_: tangent.astype(jnp.float32), None)
_rounded.defjvps(lambda tangent, *_: tangent.astype(jnp.bfloat16))


def split(master: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The nearest bfloat16, and the int16 remainder."""
    return _rounded(master), _cast(
        _canonical_bits(jax.lax.stop_gradient(master)).astype(jnp.uint16), jnp.int16
    )
