"""The Gaussian mechanism: clip each example, add up, add noise, and step."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import widest_float
from functional_optim.base.messages import listing, suggestion
from functional_optim.base.paths import flatten, lineage
from functional_optim.base.sharding import keep_shardings
from functional_optim.base.types import PyTree
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.state import State, check_layout
from functional_optim.engine.step import saturating_add
from functional_optim.gradients.clipping import clip_factor
from functional_optim.privacy.per_example import PerExample
from functional_optim.privacy.stamps import judge, stamps_of
from functional_optim.privacy.state import Ledger, PrivateState, counters_of, noise_keys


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


def _clipped_sums(
    grads: dict[str, PerExample],
    index: int,
    layers: dict[str, list[str]],
    bounds: dict[str, float | jax.Array],
) -> dict[str, jax.Array]:
    """Clips and adds the examples of one `backward`. One whose norm is not finite adds nothing."""
    norms = {}
    for layer, paths in layers.items():
        squares = [grads[path].parts[index].squared_norms() for path in paths]
        dtype = max((square.dtype for square in squares), key=lambda dtype: dtype.itemsize)
        norms[layer] = jnp.sqrt(sum(square.astype(dtype) for square in squares))
    real = next(iter(grads.values())).parts[index].real
    keep = functools.reduce(jnp.logical_and, map(jnp.isfinite, norms.values()), real)
    sums = {}
    for layer, paths in layers.items():
        weights = clip_factor(norms[layer], jnp.asarray(bounds[layer], norms[layer].dtype))
        for path in paths:
            sums[path] = grads[path].parts[index].weighted_sum(weights, keep, grads[path].shape)
    return sums


def _noised(total: jax.Array, key: jax.Array, deviation: jax.Array) -> jax.Array:
    # JAX's complex normal shares a variance of 1 between its two parts, and each part needs all of it.
    deviation = deviation * math.sqrt(2) if jnp.iscomplexobj(total) else deviation
    return total + jax.random.normal(key, total.shape, total.dtype) * jnp.asarray(deviation, total.dtype)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def private_step(
    optimizer: Optimizer,
    mechanism: Mechanism,
    poisson: bool,
    params: PyTree,
    grads: dict[str, PerExample],
    state: PrivateState,
) -> tuple[PyTree, PrivateState]:
    """Adds a physical batch to the logical one, and steps if that is complete. `grads` is keyed by path."""
    flat, stored = flatten(params), flatten(state.pending)
    check_layout(state.inner, flat)
    shapes = {path: before.shape for path, before in stored.by_path().items()}
    for path, param in flat.by_path().items():
        if path in grads and shapes.get(path) != param.shape:
            raise ValueError(f"The state of {path!r} has shape {shapes.get(path)}; expected {param.shape}.")
    layers = layers_of(mechanism.bounds, grads, flat.paths)
    parts = next(iter(grads.values())).parts
    verdict = judge(stamps_of(grads), counters_of(state), mechanism, poisson)
    accepted = ~jnp.any(jnp.stack(list(verdict.faults.values())))
    complete = accepted & verdict.last
    notes = verdict.notes._replace(
        settings=jnp.where(complete, 0, verdict.notes.settings),
        examples=jnp.where(complete, 0, verdict.notes.examples),
    )
    noted = state.ledger.with_room().with_notes(notes)
    ledger = jax.tree.map(functools.partial(jnp.where, accepted), noted, state.ledger)

    sums = [_clipped_sums(grads, index, layers, mechanism.bounds) for index in range(len(parts))]
    totals, pending = {}, []
    for path, before in stored.by_path().items():
        total = jnp.zeros_like(before)
        if path in grads:
            added = sum(one[path].astype(before.dtype) for one in sums)
            total = totals[path] = jnp.where(verdict.first, 0, before) + added
        pending.append(jnp.where(accepted, jnp.where(complete, 0, total), before))

    def update(
        trained: dict[str, jax.Array], inner: State, ledger: Ledger
    ) -> tuple[dict[str, jax.Array], State, Ledger]:
        noise_multiplier, released = jnp.zeros(()), totals
        if mechanism.noise_multiplier is not None:
            noise_multiplier = jnp.abs(jnp.asarray(mechanism.noise_multiplier, widest_float()))
            bounds = [jnp.asarray(mechanism.bounds[layer], widest_float()) for layer in layers]
            deviation = noise_multiplier * jnp.linalg.norm(jnp.stack(bounds))
            keys = dict(zip(flat.paths, noise_keys(state, len(flat.paths)), strict=True))
            released = {path: _noised(total, keys[path], deviation) for path, total in totals.items()}
        divisor = mechanism.expected_batch_size * len(parts)
        means = {path: total / jnp.asarray(divisor, total.dtype) for path, total in released.items()}
        ledger = ledger.with_steps(noise_multiplier, mechanism.sample_rate * len(parts), 1)
        stepped, inner = optimizer.step(with_frozen(trained), flat.rebuild(map(means.get, flat.paths)), inner)
        return trained_part(stepped), inner, ledger

    def trained_part(tree: PyTree) -> dict[str, jax.Array]:  # lax.cond would copy the frozen leaves
        return {path: leaf for path, leaf in flatten(tree).by_path().items() if path in grads}

    def with_frozen(trained: dict[str, jax.Array]) -> PyTree:
        return flat.rebuild((flat.by_path() | trained).values())

    # An unfinished logical batch skips the optimizer with a branch. Stepping on absent gradients instead
    # would advance the schedules, and Apex's step count, once for each physical batch.
    moved, inner, ledger = jax.lax.cond(
        complete, update, lambda *old: old, trained_part(params), state.inner, ledger
    )
    pieces = jnp.where(complete, 0, jnp.where(verdict.first, 0, state.pieces) + 1)
    return with_frozen(moved), state._replace(
        inner=inner,
        steps=saturating_add(state.steps, complete),
        refused=saturating_add(state.refused, ~accepted),
        ledger=ledger,
        pieces=jnp.where(accepted, pieces, state.pieces),
        pending=stored.rebuild(keep_shardings(pending, stored.leaves)),
    )
