"""PyTorch's two ways of clipping, over the gradients that are present."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import widened
from functional_optim.base.messages import describe
from functional_optim.base.paths import PyTree, flatten
from functional_optim.gradients.leaves import (
    check_gradient,
    flag_of,
    is_gradient,
    map_values,
    value_of,
    value_or_zeros,
)


def squared_magnitude(value: jax.Array) -> jax.Array:
    """`abs(value) ** 2`, without the square root that a complex `abs` takes."""
    return jnp.square(value.real) + jnp.square(value.imag) if jnp.iscomplexobj(value) else jnp.square(value)


def sum_of_squares(value: jax.Array) -> jax.Array:
    """The squared 2-norm of a real or complex array."""
    return jnp.sum(squared_magnitude(value))


def root(x: jax.Array) -> jax.Array:
    """The square root, with a derivative of 0 rather than infinity at 0."""
    zero = x == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def clip_factor(norm: jax.Array, max_norm: Any) -> jax.Array:
    """What `torch.nn.utils.clip_grad_norm_` multiplies the gradients by."""
    return jnp.minimum(max_norm / (norm + 1e-6), 1.0)


def _checked(grads: PyTree) -> dict[str, Any]:
    found = {path: grad for path, grad in flatten(grads, is_gradient).by_path().items() if grad is not None}
    for path, grad in found.items():
        check_gradient(grad, value_of(grad), path)
    return found


def _total_norm(grads: list[Any], order: float) -> jax.Array:
    if not grads:
        return jnp.zeros((), jnp.float32)
    values = [widened(value_or_zeros(grad)) for grad in grads]
    if order == 2:
        return root(jnp.sum(jnp.stack([sum_of_squares(value) for value in values])))
    sizes = [jnp.abs(value) for value in values]
    if order == math.inf:
        return jnp.max(jnp.stack([jnp.max(size, initial=0) for size in sizes]))
    if order == 0:  # torch takes the norm of the leaves' norms, so this counts leaves and not elements
        return jnp.sum(jnp.stack([jnp.any(size != 0).astype(size.dtype) for size in sizes]))
    flags = jnp.stack([flag_of(grad) for grad in grads])
    if order == -math.inf:
        norm = jnp.min(
            jnp.stack([jnp.min(size, initial=jnp.inf) for size in sizes]), where=flags, initial=jnp.inf
        )
    else:
        norm = jnp.sum(jnp.stack([jnp.sum(size**order) for size in sizes]), where=flags) ** (1 / order)
    return jnp.where(jnp.any(flags), norm, 0)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _clip_norm(grads: PyTree, max_norm: Any, order: float) -> tuple[PyTree, jax.Array]:
    norm = _total_norm(list(_checked(grads).values()), order)
    factor = clip_factor(norm, max_norm)

    def scale(value: jax.Array) -> jax.Array:
        wide = widened(value)
        return (wide * factor.astype(wide.dtype)).astype(value.dtype)

    return map_values(scale, grads), norm


def clip_grad_norm(
    grads: PyTree, max_norm: jax.typing.ArrayLike, norm_type: float | str = 2.0
) -> tuple[PyTree, jax.Array]:
    """Scales gradients so that their joint norm is at most `max_norm`, as `clip_grad_norm_` does.

    An optimizer's `max_grad_norm=` does the same inside the step, without writing the gradients again.

    Args:
        grads: A gradient tree. Absent leaves do not count.
        max_norm: The largest norm.
        norm_type: The order of the norm; `inf` is allowed.

    Returns:
        The clipped gradients, and their norm before clipping, in float32 or wider.
    """
    if jnp.ndim(max_norm) != 0:
        raise ValueError(f"max_norm has shape {jnp.shape(max_norm)}; expected a scalar.")
    return _clip_norm(grads, max_norm, float(norm_type))


def clip_grad_value(grads: PyTree, clip_value: jax.typing.ArrayLike) -> PyTree:
    """Clamps each element to `[-clip_value, clip_value]`, as `clip_grad_value_` does."""
    if jnp.ndim(clip_value) != 0:
        raise ValueError(f"clip_value has shape {jnp.shape(clip_value)}; expected a scalar.")
    for path, grad in _checked(grads).items():
        if jnp.iscomplexobj(value := value_of(grad)):
            raise TypeError(f"The gradient at {path!r} is {describe(value)}; expected a real one to clamp.")

    def clamp(value: jax.Array) -> jax.Array:
        bound = jnp.asarray(clip_value, jnp.result_type(value))
        return jnp.minimum(jnp.maximum(value, -bound), bound)

    return map_values(clamp, grads)
