"""Slots in bfloat16, rounded up or down at random. Rounding to the nearest would lose a decay of 0.999.

Zamirai et al. study this rounding for training, in https://arxiv.org/abs/2010.06192.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import is_inexact
from functional_optim.base.types import Slots
from functional_optim.engine.options import Options
from functional_optim.engine.rule import Rule, SlotKind
from functional_optim.engine.storage.encoding import Encoding, Outlines, Seeds
from functional_optim.engine.storage.noise import random_bits

_UNSOUND: Mapping[SlotKind, str] = {
    "weight": "a weight, in which the errors of rounding would outweigh what averaging gains",
    "exact": "one that may not be rounded",
}


class Bfloat16(Encoding):
    """A slot of integers or booleans keeps its dtype."""

    moment_dtype = jnp.dtype(jnp.bfloat16)
    is_random = True
    is_cast = True
    kernel = "bfloat16"

    @classmethod
    def check(cls, rule: Rule, options: Options, kinds: Mapping[str, SlotKind]) -> None:
        for name, kind in kinds.items():
            if kind in _UNSOUND:
                raise ValueError(
                    f"its slot {name!r} is {_UNSOUND[kind]}; moment_dtype=bfloat16 expects slots that bear "
                    "an error of 0.4% in each step."
                )

    def arrays(self) -> Outlines:
        return {
            slot.name: jax.ShapeDtypeStruct(slot.shape, jnp.bfloat16 if is_inexact(slot) else slot.dtype)
            for slot in self.slots
        }

    def decode(self, stored: Slots) -> Slots:
        return {slot.name: stored[slot.name].astype(slot.dtype) for slot in self.slots}

    def encode(self, values: Slots, seeds: Seeds | None) -> Slots:
        stored = {}
        for position, slot in enumerate(self.slots):
            value = values[slot.name]
            if not is_inexact(slot):
                stored[slot.name] = value
            elif seeds is None:
                stored[slot.name] = value.astype(jnp.bfloat16)
            else:
                noise = random_bits(value.shape, seeds(slot.name), position)
                stored[slot.name] = _rounded(value, noise)
        return stored


def _rounded(value: jax.Array, noise: jax.Array) -> jax.Array:
    """Rounds float32 up or down to bfloat16, so that the expected result is `value`."""
    bits = (jax.lax.bitcast_convert_type(value, jnp.uint32) + noise) & np.uint32(0xFFFF0000)
    # Adding the difference is exact, and lets derivatives through.
    change = jax.lax.stop_gradient(jax.lax.bitcast_convert_type(bits, jnp.float32) - value)
    return jnp.where(jnp.isfinite(value), value + change, value).astype(jnp.bfloat16)
