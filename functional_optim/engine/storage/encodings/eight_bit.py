"""Moments in 8 bits an element, with a scale for each block. block_codes.py has the arithmetic.

Blocks with scales of their own are from Dettmers et al., https://arxiv.org/abs/2110.02861.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.messages import listing
from functional_optim.base.stacks import Stack
from functional_optim.base.types import Shape, Slots
from functional_optim.engine.options import Options, known
from functional_optim.engine.rule import Rule, SlotKind
from functional_optim.engine.storage import block_codes, noise
from functional_optim.engine.storage.blocks import Blocks
from functional_optim.engine.storage.encoding import Encoding, Outlines, Seeds, Slot, is_companion

_SCALE = "_block_scale"
_SOUND_KINDS = (
    ["first moment"],
    ["first moment", "second moment"],
    ["first moment", "running maximum", "second moment"],
)


@dataclasses.dataclass(frozen=True)
class EightBit(Encoding):
    """A first moment as int8, and a second moment and its running maximum as uint8."""

    blocks: Blocks

    moment_dtype = jnp.dtype(jnp.int8)
    format = 3
    suffixes = (_SCALE,)
    is_random = True
    kernel = "eight_bit"

    @classmethod
    def check(cls, rule: Rule, options: Options, kinds: Mapping[str, SlotKind]) -> None:
        if not kinds:
            return
        if not rule.elementwise:
            raise ValueError("its update is not elementwise; moment_dtype=int8 expects one that is.")
        if sorted(kinds.values()) not in _SOUND_KINDS:
            raise ValueError(
                f"its slot_kinds are {dict(kinds)}; moment_dtype=int8 expects one first moment, with at most "
                "a second moment and its running maximum."
            )
        betas = options.get("betas", ())
        if len(kinds) > 1 and len(betas) == 2:
            beta1, beta2 = map(known, betas)
            if beta1 and beta2 is not None and beta1**2 >= beta2:  # the moments' ratio would have no bound
                raise ValueError(f"betas is {beta1, beta2}; moment_dtype=int8 expects beta1 ** 2 < beta2.")

    @classmethod
    def for_leaf(cls, slots: tuple[Slot, ...], shape: Shape, stack: Stack) -> Self | None:
        if odd := [slot.name for slot in slots if (slot.shape, slot.dtype) != (shape, jnp.float32)]:
            raise ValueError(
                f"its slots {listing(odd)} are not floats of the shape {shape}; moment_dtype=int8 expects "
                "one for each element."
            )
        blocks = Blocks.of(shape, stack)
        return None if blocks is None else cls(slots, blocks)

    @classmethod
    def slots_in(cls, stored: Slots, work: np.dtype) -> tuple[Slot, ...]:
        return tuple(
            Slot(name, "first moment" if codes.dtype == jnp.int8 else "second moment", codes.shape, work)
            for name, codes in sorted(stored.items())
            if not is_companion(name)
        )

    @staticmethod
    def next_seeds(names: np.ndarray, steps: jax.Array) -> jax.Array:
        return noise.counting_seeds(names, steps)

    @property
    def line(self) -> int:
        return math.prod(self.slots[0].shape[self.blocks.axis :])

    @property
    def units(self) -> Shape:
        return self.blocks.units(self.slots[0].shape)

    @property
    def takes_rows(self) -> bool:
        return self.blocks.axis > 0

    def arrays(self) -> Outlines:
        codes, scales = {}, {}
        for slot in self.slots:
            is_first = slot.kind == "first moment"
            codes[slot.name] = jax.ShapeDtypeStruct(slot.shape, jnp.int8 if is_first else jnp.uint8)
            scales[slot.name + _SCALE] = jax.ShapeDtypeStruct(
                self.blocks.scale_shape(slot.shape), jnp.uint16 if is_first else jnp.uint32
            )
        return codes | scales

    def decode(self, stored: Slots) -> Slots:
        values = {
            name: block_codes.decode_second(stored[name], stored[name + _SCALE], self.blocks)
            for name in self._seconds
        }
        for name in self._firsts:
            codes, scales = stored[name], stored[name + _SCALE]
            values[name] = block_codes.decode_first(codes, scales, self._reference(values), self.blocks)
        return values

    def encode(self, values: Slots, seeds: Seeds | None) -> Slots:
        values, stored = jax.lax.stop_gradient(values), {}
        for position, name in enumerate((*self._firsts, *self._seconds)):
            value = values[name]
            bits = (
                jnp.uint32(0x8000)
                if seeds is None
                else noise.staggered_bits(value.shape, seeds(name), position)
            )
            if name in self._firsts:
                parts = block_codes.encode_first(value, self._reference(values), bits, self.blocks)
            else:
                parts = block_codes.encode_second(value, bits, self.blocks)
            stored[name], stored[name + _SCALE] = parts
        return stored

    @property
    def _firsts(self) -> list[str]:
        return [slot.name for slot in self.slots if slot.kind == "first moment"]

    @property
    def _seconds(self) -> list[str]:
        """The second moment and its running maximum, which are encoded alike."""
        return [slot.name for slot in self.slots if slot.kind != "first moment"]

    def _reference(self, values: Slots) -> jax.Array | None:
        """The slot by whose root the first moment is divided. Either of `_seconds` would bound the ratio."""
        return values[self._seconds[0]] if self._seconds else None
