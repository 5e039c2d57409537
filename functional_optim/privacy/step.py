"""One call of `dp.step`: judge the gradients, add them to the logical batch, and step if that is complete."""

import functools

import jax
import jax.numpy as jnp

from functional_optim.base.paths import flatten
from functional_optim.base.sharding import keep_shardings
from functional_optim.base.types import Grads, PyTree, Tree
from functional_optim.engine.offloading import fetched
from functional_optim.engine.optimizer import Optimizer, traced_step
from functional_optim.engine.placement import across_shards
from functional_optim.engine.state import State, check_layout
from functional_optim.engine.step import saturating_add
from functional_optim.privacy.clipping import clipped_sums
from functional_optim.privacy.mechanism import Mechanism, layers_of, multiplier_of, noised
from functional_optim.privacy.per_example import PerExample
from functional_optim.privacy.stamps import judge, stamps_of
from functional_optim.privacy.state import PrivateState, counters_of, noise_keys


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
    backwards = len(next(iter(grads.values())).parts)
    verdict = judge(stamps_of(grads), counters_of(state), mechanism, poisson)
    accepted = ~jnp.any(jnp.stack(list(verdict.faults.values())))
    complete = accepted & verdict.last

    def sums_of_backwards(grads: dict[str, PerExample], bounds: PyTree) -> list[dict[str, jax.Array]]:
        return [clipped_sums(grads, index, layers, bounds) for index in range(backwards)]

    like = {path: before for path, before in stored.by_path().items() if path in grads}
    sums = across_shards(sums_of_backwards, (grads, mechanism.bounds), [like] * backwards)
    totals, pending = {}, []
    for path, before in stored.by_path().items():
        total = jnp.zeros_like(before)
        if path in grads:
            added = sum(one[path].astype(before.dtype) for one in sums)
            total = totals[path] = jnp.where(verdict.first, 0, before) + added
        pending.append(jnp.where(accepted, jnp.where(complete, 0, total), before))

    def noised_means() -> dict[str, jax.Array]:
        keys = dict(zip(flat.paths, noise_keys(state, len(flat.paths)), strict=True))
        noisy, divisor = noised(mechanism, layers, totals, keys), mechanism.expected_batch_size * backwards
        return {path: total / jnp.asarray(divisor, total.dtype) for path, total in noisy.items()}

    # Noise is costly, so a piece that does not end its logical batch draws none.
    means = jax.lax.cond(complete, noised_means, lambda: jax.tree.map(jnp.zeros_like, totals))
    released = flat.rebuild(map(means.get, flat.paths))
    params, inner = _step_if(complete, optimizer, params, released, state.inner)

    notes = verdict.notes._replace(
        settings=jnp.where(complete, 0, verdict.notes.settings),
        examples=jnp.where(complete, 0, verdict.notes.examples),
    )
    noted = state.ledger.with_room().with_notes(notes)
    charged = noted.with_steps(multiplier_of(mechanism), mechanism.sample_rate * backwards, 1)
    pieces = jnp.where(complete, 0, jnp.where(verdict.first, 0, state.pieces) + 1)
    return params, state._replace(
        inner=inner,
        steps=saturating_add(state.steps, complete),
        refused=saturating_add(state.refused, ~accepted),
        ledger=_chosen(complete, charged, _chosen(accepted, noted, state.ledger)),
        pieces=jnp.where(accepted, pieces, state.pieces),
        pending=stored.rebuild(keep_shardings(pending, stored.leaves)),
    )


def _chosen(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def _step_if(
    wanted: jax.Array, optimizer: Optimizer, params: PyTree, grads: Grads, state: State
) -> tuple[PyTree, State]:
    """`optimizer.step`, or nothing at all: not even a schedule advances.

    A `lax.cond` around the step would copy the parameters and the moments on a GPU. So the step skips them
    in place, as it does for an overflow, and only the small arrays are put back here.
    """
    stepped = traced_step(optimizer, params, grads, state, were_finite=wanted)
    given = state._replace(slots={})
    (new, old), put_back = fetched((stepped.state._replace(slots={}), given))  # they may be on the host
    small = put_back(_chosen(wanted, new, old), given)
    return stepped.params, small._replace(slots=stepped.state.slots)
