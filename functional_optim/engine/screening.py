"""The one read of the gradients that comes before a step: their norm, and whether they are finite."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.gradients.clipping import clip_factor, root, sum_of_squares, widened
from functional_optim.gradients.leaves import working_dtype
from functional_optim.kernels import cpu
from functional_optim.kernels.dispatch import dispatch


def screen(
    grads: Sequence[jax.Array],
    present: jax.Array,
    *,
    unscale: jax.Array | None,
    max_norm: Any,
    check_finite: bool,
    kernel: bool,
) -> tuple[jax.Array | None, jax.Array | None]:
    """Returns the factor that unscales and clips the gradients, and whether all present ones are finite.

    Each is `None` where it was not asked for. The gradients themselves are not written.
    """
    clip = max_norm is not None
    if not grads or not (clip or check_finite):
        return unscale, None
    dtype = jnp.result_type(*{jnp.finfo(working_dtype(grad.dtype)).dtype for grad in grads})

    def in_xla(grads: Any, present: jax.Array, factor: Any) -> tuple[jax.Array, jax.Array]:
        squares, finite = jnp.zeros(len(grads), dtype), jnp.ones(len(grads), bool)
        if clip:
            squares = jnp.stack([_squares(grad, present[i], factor) for i, grad in enumerate(grads)])
        if check_finite:  # not read from the norm, which a finite gradient can overflow
            finite = jnp.stack([_all_finite(grad) for grad in grads])
        return squares.astype(dtype), finite | ~present

    squares, finite = dispatch(
        (list(grads), present, unscale),
        like=(jnp.zeros(len(grads), dtype), jnp.ones(len(grads), bool)),
        portable=in_xla,
        cpu=functools.partial(cpu.norms, dtype=dtype) if kernel else None,
    )
    scale = unscale
    if clip:
        scale = clip_factor(root(jnp.sum(squares)), max_norm) * (1 if unscale is None else unscale)
    return scale, jnp.all(finite) if check_finite else None


@jax.jit
def _squares(grad: jax.Array, present: jax.Array, factor: jax.Array | None) -> jax.Array:
    value = widened(jnp.where(present, grad, 0))
    return sum_of_squares(value if factor is None else value * factor.astype(value.dtype))


@jax.jit
def _all_finite(grad: jax.Array) -> jax.Array:
    return jnp.all(jnp.isfinite(grad))
