"""Small pieces of arithmetic that several rules share."""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp

from functional_optim.base.types import Slots
from functional_optim.engine.options import Options, known

Number: TypeAlias = float | jax.Array
"""An option or a coefficient inside a step. It is a Python number if it is constant."""


def is_off(value: object) -> bool:
    """Whether a hyperparameter is a plain zero, so that its term can be left out of the program."""
    return isinstance(value, int | float) and value == 0


def decays(options: Options) -> bool:
    """Whether there is weight decay, which is what makes most rules' updates depend on the parameter."""
    return not is_off(options["weight_decay"])


def check_no_decay(options: Options) -> None:
    """Raises, as torch does, if a sparse gradient meets weight decay."""
    if known(options["weight_decay"]) != 0:
        raise ValueError(
            "Its weight_decay is not 0, and would change every row. Set that to 0 in a fo.Group."
        )


def unless_off(value: Number, on: jax.Array, off: jax.Array) -> jax.Array:
    """Chooses `off` while a scheduled hyperparameter is zero, where torch leaves its term out."""
    return jnp.where(value == 0, off, on) if isinstance(value, jax.Array) else on


def zeros(param: jax.Array, *names: str) -> Slots:
    """Slots that start at zero."""
    return {name: jnp.zeros_like(param) for name in names}


def log(value: Number) -> Number:
    """The logarithm, in double precision for a Python number."""
    return jnp.log(value) if isinstance(value, jax.Array) else math.log(value)


def below_one(beta: Number) -> Number:
    """Keeps a beta that is an array below 1, to which one that is close enough may have been rounded."""
    return jnp.minimum(beta, 1 - jnp.finfo(beta.dtype).epsneg) if isinstance(beta, jax.Array) else beta


def bias_correction(beta: Number, step: jax.Array) -> jax.Array:
    """`1 - beta**step`, through `expm1`. The plain formula has a relative error of 1e-5 in float32."""
    if is_off(beta):
        return jnp.ones_like(step)
    return -jnp.expm1(step * log(beta))


def lerp(start: jax.Array, end: jax.Array, weight: Number) -> jax.Array:
    """Moves from `start` towards `end`, measuring from the nearer one as `torch.lerp` does."""
    if isinstance(weight, jax.Array):
        near = weight < 0.5
        return jnp.where(near, start, end) + jnp.where(near, weight, weight - 1) * (end - start)
    return start + weight * (end - start) if weight < 0.5 else end + (weight - 1) * (end - start)


def with_l2(grad: jax.Array, param: jax.Array, weight_decay: Number) -> jax.Array:
    """Adds the gradient of an L2 penalty."""
    return grad if is_off(weight_decay) else grad + weight_decay * param


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    """The square root, with a derivative of 0 at 0: a zero gradient must not make a step's derivative NaN."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    result = sqrt(*primals)
    zero = result == 0
    return result, tangents[0] * jnp.where(zero, 0, 0.5 / jnp.where(zero, 1, result))
