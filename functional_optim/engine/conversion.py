"""Converting a state from one kind of storage to another."""

import jax
import jax.numpy as jnp

from functional_optim.base.sharding import keep_shardings, replicated_beside
from functional_optim.base.types import Params
from functional_optim.engine.config import Config
from functional_optim.engine.resolution import resolve
from functional_optim.engine.slots import (
    check_state,
    current_cohorts,
    declared_forms,
    read_slots,
    slot_trees,
    stored_slots,
)
from functional_optim.engine.state import State, make_layout
from functional_optim.engine.storage import recognised


def convert_state(config: Config, params: Params, state: State) -> tuple[Params, State]:
    """`Optimizer.convert`."""
    resolved = resolve(config, params)
    check_state(resolved, state)
    flat = resolved.params
    new_params, leaves = list(flat.leaves), stored_slots(state, flat.paths)
    forms = declared_forms(resolved, current_cohorts(resolved, state), leaves)
    for i, form in forms.items():
        path, stored = flat.paths[i], leaves[i]
        if form.mismatch(path, stored) is None:
            continue
        param = jnp.asarray(flat.leaves[i])
        value, slots = recognised(path, param, resolved.stacks[i], stored).load(param, stored)
        shapes = {name: slot.shape for name, slot in slots.items()}
        expected = {slot.name: slot.shape for slot in form.encoding.slots}
        if shapes != expected:
            raise ValueError(
                f"The state of {path!r} holds the slots {shapes}; this optimizer expects {expected}. "
                "convert changes how slots are stored, and not the rule."
            )
        new, leaves[i] = form.create(value, slots)
        # The state may be sharded more finely than the parameter.
        is_traced = isinstance(new, jax.core.Tracer)
        new_params[i] = keep_shardings(new, param) if is_traced else jax.device_put(new, param.sharding)
    layout = replicated_beside(make_layout(flat.paths, resolved.stacks, forms.values()), flat.leaves)
    converted = state._replace(slots=slot_trees(params, leaves), layout=layout)
    read_slots(resolved, converted)  # for its checks
    return flat.rebuild(new_params), converted
