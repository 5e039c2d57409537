"""Per-example gradients, in the cheapest form that each parameter allows.

One example's gradient is traced, and the trace is replayed under `vmap`. On the way, an outer product is kept
as its two factors for as long as it is only rearranged. Any other use multiplies it out, so no model is a
special case: a weight that is tied, penalised or applied to a sequence just gets its gradients in full.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from functional_optim.base.dtypes import is_numeric, widened
from functional_optim.base.messages import describe
from functional_optim.base.paths import Flat, PyTree
from functional_optim.gradients.flow import bind
from functional_optim.privacy import windows

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "convert_element_type", "copy")


@dataclasses.dataclass(frozen=True)
class _Outer:
    """The array of type `aval` whose elements, in order, are those of the outer product of two vectors."""

    left: jax.Array
    right: jax.Array
    aval: Any


def _dense(value: Any) -> Any:
    if not isinstance(value, _Outer):
        return value
    return jnp.outer(value.left, value.right).reshape(value.aval.shape).astype(value.aval.dtype)


def _is_plain(aval: Any) -> bool:
    """Whether an array is real, not empty, and not split over explicit mesh axes."""
    real = isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.floating)
    return real and aval.size > 0 and not any(aval.sharding.spec)


def _transposed(outer: _Outer, permutation: Sequence[int], aval: Any) -> _Outer | None:
    shape = outer.aval.shape
    sizes = list(itertools.accumulate(shape, operator.mul, initial=1))
    for cut in (cut for cut, size in enumerate(sizes) if size == outer.left.size):
        first = [axis for axis in permutation if axis < cut]
        second = [axis for axis in permutation if axis >= cut]
        if list(permutation) in (first + second, second + first):
            left = outer.left.reshape(shape[:cut]).transpose(first).ravel()
            right = outer.right.reshape(shape[cut:]).transpose([axis - cut for axis in second]).ravel()
            return (
                _Outer(left, right, aval)
                if list(permutation) == first + second
                else _Outer(right, left, aval)
            )
    return None


def _as_outer(eqn: JaxprEqn, args: list[Any]) -> _Outer | None:
    """The equation's result as an outer product, if it is one."""
    name = eqn.primitive.name
    if name not in ("dot_general", "transpose", *_RESHAPES):
        return None
    aval: Any = eqn.outvars[0].aval
    if name == "dot_general":
        (contracted, _), (batched, _) = eqn.params["dimension_numbers"]
        shape = eqn.invars[0].aval.shape  # type: ignore[attr-defined]
        if math.prod(shape[axis] for axis in (*contracted, *batched)) > 1:
            return None
        left, right = (widened(_dense(arg)).ravel() for arg in args)
        dtype = jnp.result_type(left, right)
        return _Outer(left.astype(dtype), right.astype(dtype), aval)
    if not isinstance(outer := args[0], _Outer) or aval.size != outer.aval.size:
        return None
    if name == "transpose":
        return _transposed(outer, eqn.params["permutation"], aval)
    return (
        None if eqn.params.get("dimensions") and name == "reshape" else dataclasses.replace(outer, aval=aval)
    )


def _apply(eqn: JaxprEqn, inputs: list[Any], per_example: list[bool]) -> list[Any]:
    if eqn.primitive.name == "jit":
        return _replay(eqn.params["jaxpr"], inputs, per_example)
    if all(_is_plain(var.aval) for var in (*eqn.invars, *eqn.outvars)):
        if (outer := _as_outer(eqn, inputs)) is not None:
            return [outer]
        if (faster := windows.equivalent(eqn, per_example)) is not None:
            return [faster(*map(_dense, inputs))]
    return bind(eqn, list(map(_dense, inputs)))


def _replay(closed: Any, args: Sequence[Any], per_example: Sequence[bool]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))
    varying = set(itertools.compress(jaxpr.invars, per_example))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        flags = [not isinstance(var, Literal) and var in varying for var in eqn.invars]
        with eqn.ctx.manager:
            values.update(zip(eqn.outvars, _apply(eqn, list(map(read, eqn.invars)), flags), strict=True))
        if any(flags):
            varying.update(eqn.outvars)
    return list(map(read, jaxpr.outvars))


def _loss_and_aux(output: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
        raise TypeError(f"example_loss returned {describe(output)}; with has_aux, expected (loss, aux).")
    loss, aux = output if has_aux else (output, None)
    if not is_numeric(loss) or jnp.shape(loss) != ():
        advice = " To return more, pass has_aux=True." if isinstance(loss, tuple) else ""
        raise ValueError(
            f"example_loss returned {describe(loss)} for one example; expected one scalar per example. "
            f"It gets each example alone, without the batch axis.{advice}"
        )
    if not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        raise TypeError(f"example_loss returned {describe(loss)}; expected a real floating-point scalar.")
    return loss, aux


def per_example_gradients(
    example_loss: Callable[[PyTree, PyTree], Any],
    params: Flat,
    trained: Sequence[str],
    data: PyTree,
    has_aux: bool,
) -> tuple[jax.Array, PyTree, dict[str, tuple[jax.Array, jax.Array | None]]]:
    """Returns each example's loss and aux, and the `left` and `right` of each trained leaf's `Rows`."""
    leaves = params.by_path()
    moving = [jnp.asarray(leaves[path]) for path in trained]

    def loss_of(moving: list[jax.Array], example: PyTree) -> tuple[Any, Any]:
        tree = params.rebuild({**leaves, **dict(zip(trained, moving, strict=True))}.values())
        return _loss_and_aux(example_loss(tree, example), has_aux)

    def one(example: PyTree) -> Any:
        trace = jax.make_jaxpr(jax.value_and_grad(loss_of, has_aux=True), return_shape=True)
        closed, outline = trace(moving, example)
        args = jax.tree.leaves((moving, example))
        outputs = _replay(closed, args, [index >= len(moving) for index in range(len(args))])
        results, grads = jax.tree.unflatten(jax.tree.structure(outline), outputs)
        factors = [(grad.left, grad.right) if isinstance(grad, _Outer) else (grad, None) for grad in grads]
        return jax.tree.map(_dense, results), factors

    (losses, aux), factors = jax.vmap(one)(data)
    return losses, aux, dict(zip(trained, factors, strict=True))
