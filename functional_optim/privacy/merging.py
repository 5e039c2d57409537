"""Making room in a full ledger, with the least growth in epsilon."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def _divergence(noise: jax.Array, rate: jax.Array) -> jax.Array:
    """One step's Renyi divergence of order 2, `log(1 + rate**2 * expm1(noise**-2))`, without overflow."""
    strength = jnp.clip(noise, 1e-3, 1e6) ** -2
    return jax.nn.softplus(2 * jnp.log(jnp.maximum(rate, 1e-30)) + strength + jnp.log(-jnp.expm1(-strength)))


def _cell_ratio(values: jax.Array) -> jax.Array:
    """How far apart each pair of floats is, for choosing which two rows of the ledger to merge.

    Take the interval of all floats that share the leading bits which the two have in common. The result is
    about the ratio between that interval's ends.

    The plain distance would not do. A merged row keeps only its least private setting, so it could take in
    one close neighbour after another until it held a whole schedule. These intervals nest, so they also bound
    how far from that setting the ones that were merged earlier are.
    """
    bits = jax.lax.bitcast_convert_type(values, jnp.int32)
    differing = 32 - jax.lax.clz(bits[:, None] ^ bits[None, :])
    octaves = jnp.exp2(jnp.minimum(differing - 23, 3).astype(jnp.float32))
    return jnp.exp(octaves * math.log(2))


def merge_nearest_rows(noise: jax.Array, rate: jax.Array, steps: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the columns of a ledger with two of its used rows in one, and a free row at the end.

    The merged row has the lesser noise and the greater rate, so every accountant's epsilon stays a bound.
    """
    rows = np.arange(len(steps), dtype=np.int32)
    least_noise = jnp.minimum(noise[:, None], noise[None, :])
    most_rate = jnp.maximum(rate[:, None], rate[None, :])
    both = steps[:, None] + steps[None, :]
    worst = _divergence(least_noise, most_rate)
    best = _divergence(least_noise * _cell_ratio(noise), most_rate / _cell_ratio(rate))
    pairs = np.triu_indices(len(rows), 1)
    used = (steps[:, None] > 0) & (steps[None, :] > 0)
    largest = np.finfo(np.float32).max
    growth = jnp.minimum(both.astype(jnp.float32) * (worst - best), largest / 2)
    pair = jnp.argmin(jnp.where(used, growth, largest)[pairs])
    kept, dropped = (jnp.asarray(side, jnp.int32)[pair] for side in pairs)

    def merged(column: jax.Array, joint: jax.Array) -> jax.Array:
        column = jnp.where(rows == kept, joint[kept, dropped], column)
        return jnp.where(rows >= dropped, jnp.pad(column[1:], (0, 1)), column)

    return merged(noise, least_noise), merged(rate, most_rate), merged(steps, both)
