"""What `vmap` leaves of a `cond`: each branch gets `select(index == branch, x, stop_gradient(x))` for `x`.

See `_cond_batching_rule` in
https://github.com/jax-ml/jax/blob/main/jax/_src/lax/control_flow/conditionals.py.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.jax_compat.jaxprs import plain_zeros
from functional_optim.jax_compat.mesh_axes import is_unreduced

_LARGE = 1 << 16


def branch_tested(eqn: Any) -> int | None:
    """`i`, if an equation is `index == i` for a constant. That is how a mapped `cond` tests for branch i."""
    if eqn.primitive.name != "eq" or not jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.signedinteger):
        return None
    constant = getattr(eqn.invars[1], "val", None)
    is_known = constant is not None and not isinstance(constant, jax.Array) and eqn.invars[1].aval.ndim == 0
    return int(constant) if is_known else None  # type: ignore[arg-type]


def is_two_way_select(eqn: Any) -> bool:
    """Whether an equation takes its third operand where its first is true, and its second elsewhere."""
    return eqn.primitive.name == "select_n" and len(eqn.invars) == 3


def gated(is_open: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, through which a loss reaches nothing unless the scalar `is_open` is true.

    This is what JAX makes of an operand of a mapped `cond`, so `fo.grad` reads it without a special case,
    whenever and wherever it was traced. XLA removes it, since both sides of the select are the same array.
    """
    if not isinstance(value, jax.core.Tracer) or is_unreduced(jax.typeof(value)):
        return value
    is_taken = jax.lax.eq(jnp.asarray(is_open, jnp.int32), np.int32(1))
    return jax.lax.select(is_taken, value, jax.lax.stop_gradient(value))


def zeros_unless(flag: jax.Array, value: jax.Array) -> jax.Array:
    """`jnp.where(flag, value, 0)`, for which XLA never keeps a large array of zeros.

    XLA merges equal broadcasts. If one of them starts a loop's carry or its stacked results, it is written to
    memory, and the select then keeps that array alive. A zero behind a barrier equals no other.
    """
    if is_unreduced(jax.typeof(value)):  # `zeros_like` may lose that part of the type
        return jnp.where(flag, value, plain_zeros(jax.typeof(value)))
    is_large = not isinstance(value.size, int) or value.size >= _LARGE
    if not is_large or not isinstance(value, jax.core.Tracer):
        return jnp.where(flag, value, jnp.zeros_like(value))
    zero, _ = jax.lax.optimization_barrier((jnp.zeros((), value.dtype), flag))
    return jnp.where(flag, value, zero)
