"""`fo.microbatched`: its arguments, and their checks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functional_optim.base.dtypes import is_numeric, widened
from functional_optim.base.messages import describe
from functional_optim.base.paths import flatten
from functional_optim.base.sharding import has_automatic_axes
from functional_optim.base.types import Grads, Pattern, PyTree
from functional_optim.gradients.autodiff.loss import Loss
from functional_optim.gradients.microbatch_loop import summed_over
from functional_optim.jax_compat.mesh_axes import replicated


def microbatched(
    f: Callable[..., object],
    has_aux: bool = False,
    frozen: Pattern | None = None,
    sparse: Pattern | None = None,
) -> Callable[..., tuple[PyTree, Grads]]:
    """`value_and_grad` of a weighted sum of `f` over micro-batches, in the memory of one.

    The result is called as `(params, batches, *args, weights=None, **kwargs)`. Each array of `batches` has a
    leading axis of micro-batches, and `f(params, batch, *args, **kwargs)` gets one at a time. `weights` has a
    number for each, which is 1/n by default.

    It returns `loss, grads`, or `(loss, aux), grads` with each micro-batch's `aux` along a leading axis. The
    sums are in float32 or wider. A gradient is present if that of any micro-batch is.

    Args:
        f: Returns a real scalar, or a pair of that and a tree of arrays under `has_aux`.
        has_aux: Whether `f` returns `(loss, aux)`.
        frozen: As for `grad`.
        sparse: As for `grad`.

    Examples:
        >>> gradient = fo.microbatched(lambda w, x: jnp.mean(w * x))
        >>> loss, grad = gradient(1.0, jnp.array([[1.0, 1.0], [3.0, 3.0]]), weights=[0.25, 0.75])
        >>> float(loss), float(grad)
        (2.5, 2.5)
    """
    loss = Loss(f, 0, has_aux, frozen, sparse)

    @functools.wraps(f, updated=())
    def with_gradients(
        params: PyTree, batches: PyTree, /, *args: object, weights: ArrayLike | None = None, **kwargs: object
    ) -> tuple[PyTree, Grads]:
        count = _count(batches)
        if weights is not None:
            shares = _checked_weights(weights, count)
        elif has_automatic_axes((params, batches)):
            shares = None  # XLA moves no sum over devices past a product, so the mean is taken at the end
        else:
            shares = jnp.full(count, 1 / count)
        results, grads = summed_over(loss, (params, args, kwargs), batches, shares, count)
        losses = widened(results[0] if has_aux else results)
        total = losses.mean() if shares is None else jnp.sum(losses * shares.astype(losses.dtype))
        return (total, results[1]) if has_aux else total, grads

    return with_gradients


def _count(batches: PyTree) -> int:
    lengths: dict[int, str] = {}
    for path, leaf in flatten(batches).by_path().items():
        where = f"batches holds {describe(leaf)}" + (f" at {path!r}" if path else "")
        if not getattr(leaf, "shape", ()) or leaf.shape[0] == 0:
            raise ValueError(f"{where}; expected an array with a leading axis of at least one micro-batch.")
        if lengths and leaf.shape[0] not in lengths:
            count, first = lengths.popitem()
            raise ValueError(f"{where}; expected a leading axis of {count} micro-batches, as at {first!r}.")
        lengths.setdefault(leaf.shape[0], path)
    if not lengths:
        raise ValueError("batches holds no array; expected some with a leading axis of micro-batches.")
    return next(iter(lengths))


def _checked_weights(weights: Any, count: int) -> jax.Array:
    array = jnp.asarray(weights) if isinstance(weights, list | tuple) else weights
    if not is_numeric(array) or jnp.iscomplexobj(array) or np.shape(array) != (count,):
        raise ValueError(
            f"weights is {describe(array)}; expected a real number for each of {count} micro-batches."
        )
    return replicated(jnp.asarray(array))
