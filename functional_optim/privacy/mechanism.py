"""The Gaussian mechanism: its numbers, the leaves that each bound covers, and the noise.

With clipping.py, this is Abadi et al.'s DP-SGD, https://arxiv.org/abs/1607.00133.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import widest_float
from functional_optim.base.messages import listing, suggestion
from functional_optim.base.paths import lineage


class Mechanism(NamedTuple):
    """The numbers of a private step.

    `noise_multiplier` is `None` where it is known to be 0. `bounds` has each clipped subtree's norm, by path.
    """

    noise_multiplier: float | jax.Array | None
    bounds: dict[str, float | jax.Array]
    sample_rate: float | jax.Array
    expected_batch_size: float | jax.Array


def layers_of(bounds: Iterable[str], trained: Iterable[str], paths: Iterable[str]) -> dict[str, list[str]]:
    """Returns, for each bound that has any, the trained leaves that are clipped together."""
    bounds, places = list(bounds), {ancestor for path in paths for ancestor in lineage(path)}
    for bound in bounds:
        if bound not in places:
            raise ValueError(
                f"max_grad_norm has a bound at {bound!r}, but there is no such parameter or subtree."
                f"{suggestion(bound, places)} Expected a number, or a tree of them with paths among "
                f"{listing(sorted(places - {''}))}."
            )
    layers: dict[str, list[str]] = {}
    for path in trained:
        owner = next((ancestor for ancestor in lineage(path) if ancestor in bounds), None)
        if owner is None:
            raise ValueError(f"max_grad_norm has no bound for {path!r}; its bounds are at {listing(bounds)}.")
        layers.setdefault(owner, []).append(path)
    return layers


def _noised(total: jax.Array, key: jax.Array, deviation: jax.Array) -> jax.Array:
    # JAX's complex normal shares a variance of 1 between its two parts, and each part needs all of it.
    deviation = deviation * math.sqrt(2) if jnp.iscomplexobj(total) else deviation
    sharding = jax.typeof(total).sharding
    noise = jax.random.normal(
        key, total.shape, total.dtype, out_sharding=sharding if any(sharding.spec) else None
    )
    return total + noise * jnp.asarray(deviation, total.dtype)


def noised(
    mechanism: Mechanism, layers: Iterable[str], totals: dict[str, jax.Array], keys: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    """The clipped sums, with noise for the most that one example can add to all `layers` together."""
    if mechanism.noise_multiplier is None:
        return totals
    bounds = [jnp.asarray(mechanism.bounds[layer], widest_float()) for layer in layers]
    deviation = multiplier_of(mechanism) * jnp.linalg.norm(jnp.stack(bounds))
    return {path: _noised(total, keys[path], deviation) for path, total in totals.items()}


def multiplier_of(mechanism: Mechanism) -> jax.Array:
    """The noise multiplier, as an array. A traced one could not be checked, and may be negative."""
    multiplier = 0 if mechanism.noise_multiplier is None else mechanism.noise_multiplier
    return jnp.abs(jnp.asarray(multiplier, widest_float()))
