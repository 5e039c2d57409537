"""The three kinds of gradient leaf: an array, `None` and `Maybe`."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import is_numeric
from functional_optim.base.messages import check_inexact, describe
from functional_optim.base.paths import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Maybe:
    """A gradient whose presence is decided at run time.

    Attributes:
        value: The gradient. While it is absent, it affects no result, even if it is NaN.
        present: A scalar boolean.
    """

    value: Any
    present: Any


Gradient: TypeAlias = jax.Array | Maybe | None


def is_gradient(node: Any) -> bool:
    """The `is_leaf` that stops at the two kinds of leaf that JAX would look inside."""
    return node is None or isinstance(node, Maybe)


def value_of(grad: Any) -> Any:
    """The array of a leaf that is not `None`, present or not."""
    return grad.value if isinstance(grad, Maybe) else grad


def flag_of(grad: Gradient) -> Any:
    """Whether a leaf is present: a Python boolean, unless it is a `Maybe`."""
    return grad.present if isinstance(grad, Maybe) else grad is not None


def value_or_zeros(grad: Any) -> jax.Array:
    """The array of a leaf that is not `None`, with zeros while it is absent."""
    if isinstance(grad, Maybe):
        return jnp.where(grad.present, grad.value, jnp.zeros_like(grad.value))
    return jnp.asarray(grad)


def map_values(function: Callable[[Any], Any], grads: PyTree) -> PyTree:
    """Applies `function` to each gradient's array, and keeps each leaf's kind and flag."""

    def apply(grad: Gradient) -> Gradient:
        if isinstance(grad, Maybe):
            return Maybe(function(grad.value), grad.present)
        return None if grad is None else function(grad)

    return jax.tree.map(apply, grads, is_leaf=is_gradient)


def check_flag(flag: Any, what: str) -> None:
    """Raises unless `flag` is a scalar boolean."""
    if not is_numeric(flag) or jnp.result_type(flag) != jnp.bool_:
        raise TypeError(f"{what} is {describe(flag)}; expected a scalar boolean.")
    if np.shape(flag) != ():
        raise ValueError(f"{what} has shape {np.shape(flag)}; expected a scalar boolean, one for the leaf.")


def check_gradient(grad: Any, like: Any, path: str, owner: str = "its parameter") -> None:
    """Raises unless `grad`, which is not `None`, can be the gradient of the array `like`."""
    if isinstance(grad, Maybe):
        check_flag(grad.present, f"The flag of the gradient at {path!r}")
    value = value_of(grad)
    check_inexact(value, f"The gradient at {path!r}")
    if np.shape(value) != np.shape(like):
        raise ValueError(
            f"The gradient at {path!r} has shape {np.shape(value)}; "
            f"expected {np.shape(like)}, the shape of {owner}."
        )
    if jnp.iscomplexobj(value) and not jnp.iscomplexobj(like):
        raise TypeError(f"The gradient at {path!r} is {describe(value)}; expected a real one, like {owner}.")


def zeroed_while_absent(value: jax.Array, present: jax.Array) -> Maybe:
    """A `Maybe` for a `value` that holds another leaf's gradient while this one is absent.

    Code that reads `.value` without the flag sees zeros. `unzeroed` goes back to `value` itself, so that a
    compiled step never writes those zeros.
    """
    grad = Maybe(jnp.where(present, value, jnp.zeros_like(value)), present)
    if isinstance(value, jax.core.Tracer):
        vars(grad)["_unzeroed"] = value
    return grad


def unzeroed(grads: PyTree) -> PyTree:
    """Undoes `zeroed_while_absent`, for code that always looks at the flag. Call it before any `jit`."""

    def undo(grad: Gradient) -> Gradient:
        return (
            Maybe(vars(grad).get("_unzeroed", grad.value), grad.present) if isinstance(grad, Maybe) else grad
        )

    return jax.tree.map(undo, grads, is_leaf=is_gradient)
