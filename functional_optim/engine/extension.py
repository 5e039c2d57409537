"""Carrying state over to a parameter tree that has grown."""

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.messages import listing
from functional_optim.base.paths import PyTree, flatten, flatten_params
from functional_optim.base.sharding import replicated_beside
from functional_optim.engine.config import Config
from functional_optim.engine.groups import assign
from functional_optim.engine.state import State, check_layout, init_state, read_slots


def extend_state(config: Config, state: State, old_params: PyTree, params: PyTree) -> State:
    """Returns a state for `params` in which the leaves of `old_params` keep theirs."""
    old, new = flatten_params(old_params), flatten_params(params)
    check_layout(state, old)
    if lost := sorted({*old.paths} - {*new.paths}):
        raise ValueError(f"The new parameters lack {listing(lost)}; expected every old parameter among them.")
    position = {path: index for index, path in enumerate(old.paths)}
    kept = np.array([path in position for path in new.paths])
    source = np.array([position.get(path, 0) for path in new.paths])
    fresh = init_state(config, params)

    def carry(vector: jax.Array, initial: jax.Array) -> jax.Array:
        return jnp.where(kept, vector[source], initial)

    if unused := state.slots.keys() - fresh.slots.keys():
        raise ValueError(f"The state holds {listing(sorted(unused))}, which this optimizer would drop.")
    slots = {}
    for name, tree in fresh.slots.items():
        flat, stored = flatten(tree, lambda node: node is None), flatten(state.slots.get(name)).by_path()
        slots[name] = flat.rebuild(
            stored.get(path) if path in position else slot for path, slot in flat.by_path().items()
        )
    scheduler = state.scheduler
    if config.scheduler is not None:
        scheduler = config.scheduler.extend(config.unscheduled(state.count), state.count, scheduler)
    owners = assign(config.members, new)
    options = config.options_at(owners, state.count, scheduler)
    steps = carry(state.steps, fresh.steps)
    scalars = {
        name: carry(state.scalars[name], vector) if name in state.scalars else vector
        for name, vector in fresh.scalars.items()
    }
    for owner, values in options.items():
        inside, rule = np.equal(owners, owner), config.members[owner].rule
        if rule.counts_absent_steps(values):  # a newcomer takes its group's shared count
            steps = jnp.where(inside & ~kept, jnp.max(steps, where=inside, initial=0), steps)
        for name, value in rule.init_scalars(values).items():  # from today's options, not those at count 0
            scalars[name] = jnp.where(inside & ~kept, value, scalars[name]).astype(scalars[name].dtype)
    small = state._replace(steps=steps, slots={}, scalars=scalars, scheduler=scheduler, layout=fresh.layout)
    extended = replicated_beside(small, new.leaves)._replace(slots=slots)
    read_slots(config, extended, new._replace(leaves=list(map(jnp.asarray, new.leaves))), owners, options)
    return extended
