"""All that is stored for one leaf."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from functional_optim.backends.interface import NativeForm
from functional_optim.base.dtypes import working_dtype
from functional_optim.base.messages import listing
from functional_optim.base.sharding import fitted, fresh_sharded_like, partitioned_by_compiler
from functional_optim.base.types import Shape, Slots
from functional_optim.engine.storage.encoding import Encoding, Outlines, Seeds, is_companion
from functional_optim.engine.storage.masters import Master
from functional_optim.jax_compat.lowering import INLINE_WHILE_TRACING


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Form:
    """The encoding of a leaf's slots, and the master of its value."""

    encoding: Encoding
    master: Master

    @functools.cached_property
    def arrays(self) -> Outlines:
        """What a state holds for the leaf."""
        return self.encoding.arrays() | self.master.arrays()

    @property
    def format(self) -> int:
        """The version of a state that has such a leaf."""
        return max(self.encoding.format, self.master.format)

    @property
    def has_master(self) -> bool:
        """Whether the state holds a part of the parameter's value."""
        return self.master.name is not None

    @property
    def update_dtype(self) -> np.dtype:
        """The dtype of the leaf's update in optax's form.

        An update in half precision cannot lead from every value to every other, as from 1 to 0.0009. A master
        would then no longer round to its parameter.
        """
        return working_dtype(self.master.dtype) if self.has_master else self.master.dtype

    @property
    def native(self) -> NativeForm:
        """The description for the C++ kernel, if the encoding has a name there."""
        assert self.encoding.kernel is not None
        return NativeForm(
            self.encoding.kernel, self.master.kernel, len(self.encoding.slots), tuple(self.arrays)
        )

    @property
    def line(self) -> int:
        """`Encoding.line`."""
        return self.encoding.line

    @property
    def units(self) -> Shape:
        """`Encoding.units`."""
        return self.encoding.units

    def mismatch(self, path: str, stored: Slots) -> str | None:
        """Says how `stored` differs from what this form stores, if it does."""
        if stored.keys() != self.arrays.keys():
            return (
                f"The state of {path!r} holds {listing(stored)}; this optimizer expects "
                f"{listing(self.arrays)}. It was made by another optimizer, or for other parameters."
            )
        for name, expected in self.arrays.items():
            array = stored[name]
            if (array.shape, array.dtype) != (expected.shape, expected.dtype):
                return (
                    f"The state's {name} of {path!r} has shape {array.shape} and dtype {array.dtype}; "
                    f"expected {expected.shape} and {expected.dtype}."
                )
        return None

    def load(self, param: jax.Array, stored: Slots) -> tuple[jax.Array, Slots]:
        """Returns the parameter's value and the rule's slots, in float32 or wider."""
        return self.master.load(param, stored), self.encoding.decode(stored)

    def store(self, value: jax.Array, slots: Slots, seeds: Seeds) -> tuple[jax.Array, Slots]:
        """Undoes `load`, in a step."""
        param, master = self.master.store(value)
        return param, self.encoding.encode(slots, seeds) | master

    def create(self, value: jax.Array, slots: Slots) -> tuple[jax.Array, Slots]:
        """Undoes `load`, outside a step. Each array gets a buffer of its own, so that all can be donated."""
        unshared, seen = {}, {id(value)}
        for slot in self.encoding.slots:
            given = slots[slot.name]
            unshared[slot.name] = jnp.array(given, slot.dtype, copy=id(given) in seen)
            seen.add(id(given))
        stored = (
            self.encoding.encode(unshared, None) if self.encoding.is_cast else _encoded(self, unshared, value)
        )
        param, master = self.master.store(value)
        return param, stored | master


def sharding_of(name: str, shape: Shape, param_shape: Shape, of_param: NamedSharding) -> NamedSharding | None:
    """Where a stored array lies, given where its parameter does. It is `None` if it has axes of its own."""
    if is_companion(name):
        return fitted(of_param, shape)
    return of_param if shape == param_shape else None


# Inlined, since all leaves that shared one traced function would be tied to one sharding.
@jax.jit(inline=INLINE_WHILE_TRACING)
def _encoded(form: Form, slots: Slots, param: jax.Array) -> Slots:
    """The slots' stored arrays, rounded to the nearest and sharded like `param`."""
    of_param = jax.typeof(param).sharding
    like = {
        name: array.update(
            sharding=sharding_of(name, array.shape, param.shape, of_param) or of_param.update(spec=jax.P())
        )
        for name, array in form.encoding.arrays().items()
    }
    # Under `jit(opt.init)` the slots are constants, and XLA would encode them as it compiles, for minutes.
    one = jax.lax.optimization_barrier(jnp.ones((), jnp.int8))
    slots = {name: slot * one.astype(slot.dtype) for name, slot in slots.items()}
    slots = fresh_sharded_like(slots, dict.fromkeys(slots, param))
    return partitioned_by_compiler(lambda values: form.encoding.encode(values, None), (slots,), like)
