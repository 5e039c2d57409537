"""How a leaf's slots are stored. A rule sees only arrays of the working dtype, and knows none of this."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import is_inexact, working_dtype
from functional_optim.base.stacks import Stack
from functional_optim.engine.rule import Slots
from functional_optim.engine.stochastic_rounding import round_stochastically

MASTER = "master"


class Storage(NamedTuple):
    """The arguments that say how slots are stored. `load` and `store` go by what they find stored."""

    moment_dtype: np.dtype | None = None
    master_weights: bool = False

    @property
    def stochastic(self) -> bool:
        """Whether `store` needs seeds."""
        return self.moment_dtype is not None

    def create(self, param: Any, slots: Slots) -> Slots:
        """Returns what is stored for a leaf whose rule starts with `slots`. No two arrays share a buffer."""
        work = working_dtype(jnp.result_type(param))
        dtype = self.moment_dtype if self.moment_dtype is not None and work == jnp.float32 else work
        stored, seen = {}, {id(param)}
        for name, slot in slots.items():
            stored[name] = jnp.array(slot, dtype if is_inexact(slot) else None, copy=id(slot) in seen)
            seen.add(id(slot))
        if self.master_weights and jnp.result_type(param) != work:
            stored[MASTER] = jnp.array(param, work)
        return stored

    @staticmethod
    def load(param: jax.Array, stored: Slots) -> tuple[jax.Array, Slots]:
        """Returns the parameter and the rule's slots, in float32 or wider."""
        work = working_dtype(param.dtype)
        slots = {name: slot for name, slot in stored.items() if name != MASTER}
        return jax.tree.map(
            lambda x: x.astype(work) if is_inexact(x) else x, (stored.get(MASTER, param), slots)
        )

    @staticmethod
    def store(
        new: jax.Array, slots: Slots, param: jax.Array, stored: Slots, stack: Stack, seeds: jax.Array | None
    ) -> tuple[jax.Array, Slots]:
        """Rounds a rule's results to the form of `param` and `stored`. Each slice has a seed."""
        work = working_dtype(param.dtype)
        result = {MASTER: new.astype(work)} if MASTER in stored else {}
        for index, (name, slot) in enumerate(sorted(slots.items())):
            if stored[name].dtype == jnp.bfloat16:
                assert seeds is not None
                own = stack.within(slot.ndim, param.ndim).against(seeds, slot.ndim)
                result[name] = round_stochastically(slot.astype(work), own, index)
            else:
                result[name] = slot if slot.dtype == stored[name].dtype else slot.astype(stored[name].dtype)
        return new.astype(param.dtype), result
