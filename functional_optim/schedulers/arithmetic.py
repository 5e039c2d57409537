"""Pieces of formulas, in forms that keep their precision in float32."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import widest_float


def real(value: Any) -> jax.Array:
    """`value` as the widest float. JAX would divide an int32 in float32, even where float64 is on."""
    return jnp.asarray(value).astype(widest_float())


def power(base: Any, exponent: Any) -> jax.Array:
    """`base ** exponent`. Rounding a base near 1 to float32 would put an error in each factor."""
    if isinstance(base, float) and 0.9 < base < 1.1:
        return jnp.exp(real(exponent) * math.log(base))
    return real(base) ** real(exponent)


def times(lr: Any, ratio: Any) -> Any:
    """`lr * ratio`, for a product that is repeated at every step, with the same care as `power`."""
    return lr + lr * (ratio - 1) if isinstance(ratio, float) and 0.9 < ratio < 1.1 else lr * ratio


def cosine_rise(fraction: jax.Array) -> jax.Array:
    """`(1 - cos(pi * fraction)) / 2`, without its cancellation near 0."""
    return jnp.square(jnp.sin(fraction * (math.pi / 2)))


def call(function: Any, index: Any, name: str) -> Any:
    """Calls a user's function of an integer, traced if it allows that, and otherwise on the host."""
    if not isinstance(index, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            return _scalar(function(int(index)), name)
    # A float comes first because it behaves like Python's int in `2 ** -index` and `index * index`.
    for argument in (real(index), index):
        try:
            value = function(argument)
        except (TypeError, IndexError, AttributeError):
            continue
        return _scalar(value, name)
    call(function, 1, name)  # a fault that has nothing to do with tracing is raised here
    dtype = widest_float()

    def on_host(index: Any) -> np.ndarray:
        # As bits, since this thread may not see the caller's float64 setting.
        return np.array([float(function(int(index)))], dtype).view(np.uint32)

    outline = jax.ShapeDtypeStruct((dtype.itemsize // 4,), np.uint32)
    bits = jax.pure_callback(on_host, outline, index, vmap_method="sequential")
    return jax.lax.bitcast_convert_type(bits, dtype).reshape(())


def _scalar(value: Any, name: str) -> Any:
    if isinstance(value, jax.Array) and value.size == 1:
        return real(value).reshape(())
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} returned {value!r}; expected a number.") from None
