"""The one read of the gradients that comes before a step: their norm, and whether they are finite."""

import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.backends import native_kernel as cpu
from functional_optim.base.dtypes import widened, working_dtype
from functional_optim.gradients.clipping import clip_factor, root, squared_magnitude
from functional_optim.jax_compat.lowering import dispatch

# A GPU launches a kernel or two for each reduction, so leaves of one shape are added up and reduced once.
# On several devices they are not: they may be sharded differently.
_LEAVES_PER_REDUCTION = 32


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

    in_xla = functools.partial(_in_xla, dtype=dtype, clip=clip, check_finite=check_finite)
    squares, finite = dispatch(
        (list(grads), present, unscale),
        like=(jnp.zeros((), dtype), jnp.ones((), bool)),
        portable=functools.partial(in_xla, together=1),
        cpu=(lambda grads, flags, factor, order: cpu.norms(grads, flags, factor, dtype)) if kernel else None,
        accelerator=functools.partial(in_xla, together=_LEAVES_PER_REDUCTION),
    )
    scale = unscale
    if clip:
        scale = clip_factor(root(squares), max_norm) * (1 if unscale is None else unscale)
    return scale, finite if check_finite else None


def _in_xla(
    grads: Sequence[jax.Array],
    present: jax.Array,
    factor: jax.Array | None,
    *,
    dtype: Any,
    clip: bool,
    check_finite: bool,
    together: int,
) -> tuple[jax.Array, jax.Array]:
    alike = collections.defaultdict(list)
    for i, grad in enumerate(grads):
        alike[grad.shape, grad.dtype].append(i)
    batches = [same[at : at + together] for same in alike.values() for at in range(0, len(same), together)]
    parts = [_reduce([grads[i] for i in batch], [present[i] for i in batch], factor) for batch in batches]
    squares = jnp.sum(jnp.stack([part.astype(dtype) for part, _ in parts])) if clip else jnp.zeros((), dtype)
    return squares, jnp.all(jnp.stack([part for _, part in parts])) if check_finite else jnp.ones((), bool)


@jax.jit
def _reduce(grads: list[jax.Array], flags: list[jax.Array], factor: Any) -> tuple[jax.Array, jax.Array]:
    values = [widened(jnp.where(flag, grad, 0)) for grad, flag in zip(grads, flags, strict=True)]
    scaled = (value if factor is None else value * factor.astype(value.dtype) for value in values)
    # Finiteness is not read from the norm, which a finite gradient can overflow.
    finite = functools.reduce(operator.and_, map(jnp.isfinite, values))
    return jnp.sum(functools.reduce(operator.add, map(squared_magnitude, scaled))), jnp.all(finite)
