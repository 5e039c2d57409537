"""Replaying a jaxpr, with each outer product kept as its two factors for as long as it is only rearranged.

Any other use multiplies it out. An equation that is not recognised runs as it is, so a change in JAX costs
speed and nothing else.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.jax_compat import cpu_windows
from functional_optim.jax_compat.jaxprs import bind, evaluate, is_literal, opened

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "convert_element_type", "copy")


@dataclasses.dataclass(frozen=True)
class Outer:
    """The array of type `aval` whose elements, in order, are those of the outer product of two vectors."""

    left: jax.Array
    right: jax.Array
    aval: Any


def multiplied_out(value: Any) -> Any:
    """`value` as an array."""
    if not isinstance(value, Outer):
        return value
    return jnp.outer(value.left, value.right).reshape(value.aval.shape).astype(value.aval.dtype)


def _is_plain(aval: Any) -> bool:
    """Whether an array is real, not empty, and not split over explicit mesh axes."""
    real = isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.floating)
    return real and aval.size > 0 and not any(aval.sharding.spec)


def _transposed(outer: Outer, permutation: Sequence[int], aval: Any) -> Outer | None:
    shape = outer.aval.shape
    sizes = list(itertools.accumulate(shape, operator.mul, initial=1))
    for cut in (cut for cut, size in enumerate(sizes) if size == outer.left.size):
        first = [axis for axis in permutation if axis < cut]
        second = [axis for axis in permutation if axis >= cut]
        if list(permutation) in (first + second, second + first):
            left = outer.left.reshape(shape[:cut]).transpose(first).ravel()
            right = outer.right.reshape(shape[cut:]).transpose([axis - cut for axis in second]).ravel()
            return (
                Outer(left, right, aval) if list(permutation) == first + second else Outer(right, left, aval)
            )
    return None


def _as_outer(eqn: Any, args: list[Any]) -> Outer | None:
    """The equation's result as an outer product, if it is one."""
    name = eqn.primitive.name
    if name not in ("dot_general", "transpose", *_RESHAPES):
        return None
    aval: Any = eqn.outvars[0].aval
    if name == "dot_general":
        (contracted, _), (batched, _) = eqn.params["dimension_numbers"]
        shape = eqn.invars[0].aval.shape
        if math.prod(shape[axis] for axis in (*contracted, *batched)) > 1:
            return None
        left, right = (jnp.ravel(multiplied_out(arg)) for arg in args)
        dtype = np.float64 if np.float64 in (left.dtype, right.dtype) else np.float32
        return Outer(left.astype(dtype), right.astype(dtype), aval)
    if not isinstance(outer := args[0], Outer) or aval.size != outer.aval.size:
        return None
    if name == "transpose":
        return _transposed(outer, eqn.params["permutation"], aval)
    return (
        None if eqn.params.get("dimensions") and name == "reshape" else dataclasses.replace(outer, aval=aval)
    )


def _apply(eqn: Any, inputs: list[Any], per_example: list[bool]) -> list[Any]:
    if eqn.primitive.name == "jit":
        return replay_factored(eqn.params["jaxpr"], inputs, per_example)
    if all(_is_plain(var.aval) for var in (*eqn.invars, *eqn.outvars)):
        if (outer := _as_outer(eqn, inputs)) is not None:
            return [outer]
        if (faster := cpu_windows.equivalent(eqn, per_example)) is not None:
            return [faster(*map(multiplied_out, inputs))]
    return bind(eqn, list(map(multiplied_out, inputs)))


def replay_factored(traced: Any, args: Sequence[Any], per_example: Sequence[bool]) -> list[Any]:
    """Evaluates a jaxpr, whose results may then be `Outer`s. `per_example` marks the inputs that vary."""
    varying = set(itertools.compress(opened(traced).invars, per_example))

    def run(eqn: Any, inputs: list[Any]) -> list[Any]:
        flags = [not is_literal(var) and var in varying for var in eqn.invars]
        if any(flags):
            varying.update(eqn.outvars)
        with eqn.ctx.manager:
            return _apply(eqn, inputs, flags)

    return evaluate(traced, args, run)
