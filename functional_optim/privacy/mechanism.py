"""The Gaussian mechanism: clip each example, add up, add noise, and step."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from functional_optim.base.messages import listing, suggestion
from functional_optim.base.paths import PyTree, flatten, flatten_params, lineage
from functional_optim.base.sharding import keep_shardings
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.state import check_layout
from functional_optim.engine.step import saturating_add
from functional_optim.gradients.clipping import clip_factor
from functional_optim.privacy.guards import Stamp, verdict
from functional_optim.privacy.per_example import PerExample
from functional_optim.privacy.state import PrivateState, noise_keys


class Mechanism(NamedTuple):
    """The numbers of a private step.

    `noise_multiplier` is `None` where it is known to be 0. `bounds` has each clipped subtree's norm, by path.
    """

    noise_multiplier: Any
    bounds: dict[str, Any]
    sample_rate: Any
    expected_batch_size: Any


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


def _clipped_sums(
    grads: dict[str, PerExample], index: int, layers: dict[str, list[str]], bounds: dict[str, Any]
) -> dict[str, jax.Array]:
    """Clips and adds the examples of one `backward`. One whose norm is not finite adds nothing."""
    norms = {
        layer: jnp.sqrt(sum(grads[path].parts[index].squared_norms() for path in paths))
        for layer, paths in layers.items()
    }
    real = next(iter(grads.values())).parts[index].real
    keep = functools.reduce(jnp.logical_and, map(jnp.isfinite, norms.values()), real)
    sums = {}
    for layer, paths in layers.items():
        weights = clip_factor(norms[layer], bounds[layer])
        for path in paths:
            sums[path] = grads[path].parts[index].weighted_sum(weights, keep, grads[path].shape)
    return sums


def _noised(total: jax.Array, key: jax.Array, deviation: Any) -> jax.Array:
    # JAX's complex normal shares a variance of 1 between its two parts, and each part needs all of it.
    deviation = deviation * math.sqrt(2) if jnp.iscomplexobj(total) else deviation
    return total + jax.random.normal(key, total.shape, total.dtype) * jnp.asarray(deviation, total.dtype)


@functools.partial(jax.jit, inline=True)
def private_step(
    optimizer: Optimizer,
    mechanism: Mechanism,
    params: PyTree,
    grads: dict[str, PerExample],
    state: PrivateState,
) -> tuple[PyTree, PrivateState]:
    """Adds a physical batch to the logical one, and steps if that is complete. `grads` is keyed by path."""
    flat, stored = flatten_params(params), flatten(state.pending)
    check_layout(state.inner, flat)
    for path, param, before in zip(flat.paths, flat.leaves, stored.leaves, strict=True):
        if before.shape != param.shape:
            raise ValueError(f"The state of {path!r} has shape {before.shape}; expected {param.shape}.")
    layers = layers_of(mechanism.bounds, grads, flat.paths)
    parts = next(iter(grads.values())).parts
    stamps = {id(part.stamp): part.stamp for grad in grads.values() for part in grad.parts}
    fresh, in_order = verdict(list(stamps.values()), state)
    # A count that has saturated would repeat a key.
    accepted = fresh & in_order & (state.steps < jnp.iinfo(state.steps.dtype).max)
    stamp = Stamp(*parts[-1].stamp)
    complete = accepted & (stamp.last == 1)

    sums = [_clipped_sums(grads, index, layers, mechanism.bounds) for index in range(len(parts))]
    totals, pending = {}, []
    for path, before in stored.by_path().items():
        total = jnp.zeros_like(before)
        if path in grads:
            total = jnp.where(stamp.first == 1, 0, before) + sum(one[path] for one in sums)
            total = totals[path] = total.astype(before.dtype)
        pending.append(jnp.where(accepted, jnp.where(complete, 0, total), before))

    def update(params: PyTree, inner: Any, ledger: Any) -> Any:
        noise_multiplier, released = jnp.zeros(()), totals
        if mechanism.noise_multiplier is not None:
            noise_multiplier = jnp.abs(mechanism.noise_multiplier)
            deviation = noise_multiplier * jnp.linalg.norm(jnp.stack([mechanism.bounds[at] for at in layers]))
            keys = dict(zip(flat.paths, noise_keys(state, len(flat.paths)), strict=True))
            released = {path: _noised(total, keys[path], deviation) for path, total in totals.items()}
        divisor = mechanism.expected_batch_size * len(parts)
        means = {path: total / jnp.asarray(divisor, total.dtype) for path, total in released.items()}
        ledger = ledger.charged(noise_multiplier, mechanism.sample_rate * len(parts))
        return *optimizer.step(params, flat.rebuild(map(means.get, flat.paths)), inner), ledger

    # A branch, and not absent gradients: schedules and Apex's count must not see physical batches.
    new_params, inner, ledger = jax.lax.cond(
        complete, update, lambda *old: old, params, state.inner, state.ledger
    )
    pieces = jnp.where(complete, 0, jnp.where(stamp.first == 1, 0, state.pieces) + 1)
    return new_params, state._replace(
        inner=inner,
        steps=state.steps + complete,
        refused=saturating_add(state.refused, ~accepted),
        ledger=ledger,
        pieces=jnp.where(accepted, pieces, state.pieces),
        pending=stored.rebuild(keep_shardings(pending, stored.leaves)),
    )
