"""How a leaf's slots are stored. A rule sees only arrays of the working dtype, and knows none of this."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.backends.interface import MASTER, MASTERS, REMAINDER, SCALE
from functional_optim.base.blocks import scale_shape
from functional_optim.base.dtypes import is_inexact, working_dtype
from functional_optim.base.messages import listing
from functional_optim.base.sharding import fitted, keep_shardings, partitioned_by_compiler
from functional_optim.base.stacks import Stack
from functional_optim.base.types import Slots
from functional_optim.engine import compact_master, eight_bit
from functional_optim.engine.options import Options, boolean, known
from functional_optim.engine.rule import Rule, is_built_in
from functional_optim.engine.stochastic_rounding import random_bits, round_stochastically, staggered_bits

# The slots that 8 bits can hold. Each first moment names the second moment that it is stored relative to.
_FIRST_MOMENTS = {"exp_avg": "exp_avg_sq", "momentum_buffer": ""}
_SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq")


class Storage(NamedTuple):
    """The arguments that say how slots are stored.

    `load` and `store` do not read these arguments. They recognise the form from the stored slots' names and
    dtypes, so that `opt.convert` can load a state that another optimizer made.
    """

    moment_dtype: np.dtype | None = None
    master_weights: bool | Literal["compact"] = False

    @staticmethod
    def checked(**arguments: Any) -> dict[str, Any]:
        """Returns some of these arguments in their stored form, or raises."""
        if (dtype := arguments.get("moment_dtype")) is not None:
            arguments["moment_dtype"] = dtype = jnp.dtype(dtype)
            if dtype not in (jnp.bfloat16, jnp.int8):
                raise ValueError(
                    f"moment_dtype is {dtype}; expected bfloat16, int8, or None for float32 and wider."
                )
        if isinstance(master := arguments.get("master_weights"), str):
            if master != "compact":
                raise ValueError(f"master_weights is {master!r}; expected True, False or 'compact'.")
        elif "master_weights" in arguments:
            arguments["master_weights"] = boolean("master_weights", master)
        return arguments

    @property
    def stochastic(self) -> bool:
        """Whether `store` needs seeds."""
        return self.moment_dtype is not None

    def check(self, rule: Rule, options: Options, dtype: np.dtype, slots: Slots) -> None:
        """Raises ValueError if a leaf of `dtype` with these slots cannot be stored in this way."""
        for name in slots:
            if _is_reserved(name):
                raise ValueError(
                    f"its slot {name!r} has a name that the engine reserves; expected another name."
                )
        if self.master_weights == "compact" and dtype.itemsize < 4 and dtype != jnp.bfloat16:
            raise ValueError(
                f"it is {dtype}; master_weights='compact' expects bfloat16. Give it master_weights=True."
            )
        if self.moment_dtype != jnp.int8 or not slots:
            return
        cure = "Give it fo.Group(pattern, moment_dtype=None)."
        if not (
            is_built_in(rule) and rule.elementwise and slots.keys() <= {*_FIRST_MOMENTS, *_SECOND_MOMENTS}
        ):
            raise ValueError(
                f"its slots are {listing(slots)}; moment_dtype=int8 expects those of SGD, or of Adam, AdamW, "
                f"NAdam, RAdam or SparseAdam. {cure}"
            )
        beta1, beta2 = map(known, options.get("betas", (0.0, 0.0)))
        if beta1 and beta2 is not None and beta1**2 >= beta2:  # the ratio of the moments would have no bound
            raise ValueError(f"betas is {beta1, beta2}; moment_dtype=int8 expects beta1 ** 2 < beta2. {cure}")

    def create(
        self, value: jax.Array, dtype: np.dtype, slots: Slots, stack: Stack
    ) -> tuple[jax.Array, Slots]:
        """Returns the stored form of a value and its slots, for a parameter of `dtype`.

        This is the inverse of `load`. It rounds to the nearest value. Each slot gets a buffer of its own, so
        that all can be donated.
        """
        narrow = self.moment_dtype if value.dtype == jnp.float32 else None
        scales = scale_shape(value.shape, stack) if narrow == jnp.int8 and slots else None
        if scales is not None:
            stored = _nearest_in_8_bits(slots, value, scales)
        else:
            stored, seen = {}, {id(value)}
            for name, slot in slots.items():
                kind = (narrow if narrow == jnp.bfloat16 else value.dtype) if is_inexact(slot) else None
                stored[name] = jnp.array(slot, kind, copy=id(slot) in seen)
                seen.add(id(slot))
        master = None
        if self.master_weights and dtype != value.dtype:
            master = REMAINDER if self.master_weights == "compact" else MASTER
        return _with_master(value, dtype, stored, master)

    @staticmethod
    def load(param: jax.Array, stored: Slots) -> tuple[jax.Array, Slots]:
        """Returns the parameter, or its master, and the rule's slots, in float32 or wider."""
        work = working_dtype(param.dtype)
        if REMAINDER in stored:
            param = compact_master.joined(param, stored[REMAINDER])
        slots = {name: slot for name, slot in stored.items() if not _is_reserved(name)}
        if any(name + SCALE in stored for name in slots):
            slots = _from_8_bits(stored)
        return jax.tree.map(
            lambda x: x.astype(work) if is_inexact(x) else x, (stored.get(MASTER, param), slots)
        )

    @staticmethod
    def store(
        new: jax.Array, slots: Slots, param: jax.Array, stored: Slots, stack: Stack, seeds: jax.Array | None
    ) -> tuple[jax.Array, Slots]:
        """Rounds a rule's results to the form of `param` and `stored`. Each slice has a seed."""
        work = working_dtype(param.dtype)

        def noise(draw: Callable[..., jax.Array], name: str) -> jax.Array:
            assert seeds is not None
            shape = slots[name].shape
            own = stack.within(len(shape), param.ndim).against(seeds, len(shape))
            return draw(shape, own, sorted(slots).index(name))

        def rounded(name: str, slot: jax.Array) -> jax.Array:
            if stored[name].dtype == jnp.bfloat16:
                return round_stochastically(slot.astype(work), noise(random_bits, name))
            return slot if slot.dtype == stored[name].dtype else slot.astype(stored[name].dtype)

        if scales := [stored[name + SCALE].shape for name in slots if name + SCALE in stored]:
            result = _in_8_bits(slots, scales[0], functools.partial(noise, staggered_bits))
        else:
            result = {name: rounded(name, slot) for name, slot in slots.items()}
        master = next((name for name in MASTERS if name in stored), None)
        return _with_master(new.astype(work), param.dtype, result, master)


def _is_reserved(name: str) -> bool:
    """Whether this names a master or a slot's scales, rather than one of a rule's slots."""
    return name in MASTERS or name.endswith(SCALE)


def _with_master(
    value: jax.Array, dtype: np.dtype, slots: Slots, master: str | None
) -> tuple[jax.Array, Slots]:
    if master == REMAINDER:
        param, remainder = compact_master.split(value)
        return param, {**slots, REMAINDER: remainder}
    return value.astype(dtype), {**slots, MASTER: value} if master else slots


def _in_8_bits(slots: Slots, scales: tuple[int, ...], noise: Callable[[str], jax.Array]) -> Slots:
    stored = {}
    for name, slot in slots.items():
        if name in _SECOND_MOMENTS:
            parts = eight_bit.encode_second(slot, scales, noise(name))
        else:
            parts = eight_bit.encode_first(slot, slots.get(_FIRST_MOMENTS[name]), scales, noise(name))
        stored[name], stored[name + SCALE] = parts
    return stored


@functools.partial(jax.jit, static_argnums=2)
def _nearest_in_8_bits(slots: Slots, param: jax.Array, scales: tuple[int, ...]) -> Slots:
    """Codes and scales that are sharded like `param`."""
    outline = jax.ShapeDtypeStruct(scales, np.uint16, sharding=fitted(jax.typeof(param).sharding, scales))
    like = dict.fromkeys(slots, param) | {name + SCALE: outline for name in slots}
    slots = keep_shardings(slots, dict.fromkeys(slots, param))
    return partitioned_by_compiler(
        lambda x: _in_8_bits(x, scales, lambda _: jnp.uint32(0x8000)), (slots,), like
    )


def _from_8_bits(stored: Slots) -> Slots:
    slots = {
        name: eight_bit.decode_second(stored[name], stored[name + SCALE])
        for name in _SECOND_MOMENTS
        if name in stored
    }
    for name in _FIRST_MOMENTS.keys() & stored.keys():
        slots[name] = eight_bit.decode_first(
            stored[name], stored[name + SCALE], slots.get(_FIRST_MOMENTS[name])
        )
    return slots
