"""Converting a state from one kind of storage to another."""

import jax
import jax.numpy as jnp

from functional_optim.base.messages import listing
from functional_optim.base.sharding import keep_shardings, replicated_beside
from functional_optim.base.types import Params, Slots
from functional_optim.engine.config import Config
from functional_optim.engine.resolution import resolve
from functional_optim.engine.slots import check_state, init_state, read_slots, stored_slots, write_slots
from functional_optim.engine.state import State, make_layout
from functional_optim.engine.storage import Storage


def convert_state(config: Config, params: Params, state: State) -> tuple[Params, State]:
    """`Optimizer.convert`."""
    resolved = resolve(config, params)
    check_state(resolved, state)
    flat, outline = resolved.params, jax.eval_shape(lambda: init_state(config, params))
    new_params, leaves = list(flat.leaves), stored_slots(state, flat.paths)
    for i, wanted in enumerate(stored_slots(outline, flat.paths)):
        owner, stored = resolved.owners[i], leaves[i]
        if owner is None or _kinds(stored) == _kinds(wanted):
            continue
        param = jnp.asarray(flat.leaves[i])
        value, slots = Storage.load(param, stored)
        if slots.keys() != (names := jax.eval_shape(Storage.load, param, wanted)[1].keys()):
            raise ValueError(
                f"The state of {flat.paths[i]!r} holds {listing(slots)}; this optimizer expects "
                f"{listing(names)}. convert changes how slots are stored, and not the rule."
            )
        storage = config.storage_of(config.members[owner])
        new, leaves[i] = storage.create(value, param.dtype, slots, resolved.stacks[i])
        # The state may be sharded more finely than the parameter.
        is_traced = isinstance(new, jax.core.Tracer)
        new_params[i] = keep_shardings(new, param) if is_traced else jax.device_put(new, param.sharding)
    layout = replicated_beside(make_layout(flat.paths, resolved.stacks, outline.slots), flat.leaves)
    converted = state._replace(slots=write_slots(outline.slots, flat.paths, leaves), layout=layout)
    read_slots(resolved, converted)
    return flat.rebuild(new_params), converted


def _kinds(slots: Slots) -> dict[str, object]:
    return {name: (slot.shape, slot.dtype) for name, slot in slots.items()}
