"""Clipping each example's gradient, and adding them up.

Most examples are clipped by the norm of their factors, and added in one product. That norm is rounded up by
whatever rounding could hide. Where this would clip an example noticeably more than its true norm does, as
when its tokens cancel, the example is multiplied out instead, on its own.
"""

import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import working_dtype
from functional_optim.gradients.clipping import clip_factor
from functional_optim.privacy.per_example import Examples, PerExample, row_squares, widest_sum

Arrays: TypeAlias = dict[str, jax.Array]

_TRUSTED_EPSILONS = 512  # in float32, factors may clip an example by 6e-5 more than its true norm would


class Layer(NamedTuple):
    """The gradients that are clipped together, by path, and the bound on their norm."""

    examples: dict[str, Examples]
    bound: jax.Array


def clipped_sums(
    grads: dict[str, PerExample],
    index: int,
    paths_by_layer: dict[str, list[str]],
    bounds: dict[str, float | jax.Array],
) -> Arrays:
    """Clips and adds the examples of one `backward`. One whose norm is not finite adds nothing."""
    layers = []
    for name, paths in paths_by_layer.items():
        by_path = {path: grads[path].parts[index].pinned() for path in paths}
        layers.append(Layer(by_path, jnp.asarray(bounds[name])))
    real = next(iter(grads.values())).parts[index].real
    weights, is_trusted = zip(*map(_weights, layers), strict=True)
    keep = functools.reduce(jnp.logical_and, is_trusted, real)
    sums = {}
    for layer, of_layer in zip(layers, weights, strict=True):
        for path, examples in layer.examples.items():
            grad = grads[path]
            sums[path] = examples.weighted_sum(of_layer, keep, grad.shape, working_dtype(grad.dtype))
    if not any(grad.parts[index].has_factors for grad in grads.values()):
        return sums
    return _with_remaining(sums, layers, real & ~keep)


def _weights(layer: Layer) -> tuple[jax.Array, jax.Array]:
    """Each example's clipping factor, and whether it is as good as that of the true norm."""
    estimates, slacks = zip(*map(Examples.squared_norms, layer.examples.values()), strict=True)
    estimate = widest_sum(estimates)
    at_most = widest_sum([estimate, *slacks])
    bound = layer.bound.astype(estimate.dtype)
    weights = clip_factor(jnp.sqrt(jnp.maximum(at_most, 0)), bound)
    likely_weights = clip_factor(jnp.sqrt(jnp.maximum(estimate, 0)), bound)
    is_close = weights >= likely_weights * (1 - _TRUSTED_EPSILONS * jnp.finfo(weights.dtype).eps)
    return weights, jnp.isfinite(at_most) & is_close


@jax.custom_jvp
def _with_remaining(sums: Arrays, layers: list[Layer], remaining: jax.Array) -> Arrays:
    """Adds the `remaining` examples. There are usually none, and then this loop costs nothing."""
    return _one_by_one(remaining.sum(), sums, layers, remaining)


@_with_remaining.defjvp
def _with_remaining_jvp(primals: tuple[Arrays, list[Layer], jax.Array], tangents: tuple) -> tuple:
    """`jax.grad` cannot pass through a loop of unknown length, so this one has a turn for every example."""
    return jax.jvp(functools.partial(_one_by_one, len(primals[2])), primals, tangents)


def _one_by_one(turns: int | jax.Array, sums: Arrays, layers: list[Layer], remaining: jax.Array) -> Arrays:
    if not len(remaining):
        return sums

    @jax.checkpoint  # or a derivative of the step would store every turn's gradient
    def add_next(turn: jax.Array, sums: Arrays) -> Arrays:
        is_next = remaining & (jnp.cumsum(remaining, dtype=turn.dtype) == turn + 1)
        return _with_example(sums, layers, jnp.argmax(is_next), is_next.any())

    return jax.lax.fori_loop(0, turns, add_next, sums)


def _with_example(sums: Arrays, layers: list[Layer], row: jax.Array, is_wanted: jax.Array) -> Arrays:
    """Adds one example. Its norm is that of the very arrays that are added, so it needs no slack."""
    clipped, keep = {}, is_wanted
    for layer in layers:
        grads = {}
        for path, examples in layer.examples.items():
            grads[path] = examples.one(row, is_wanted, sums[path].shape, sums[path].dtype)
        squared_norm = widest_sum([row_squares(grad[None])[0] for grad in grads.values()])
        norm = jnp.sqrt(jnp.where(is_wanted, squared_norm, 1))  # the root of 0 has no derivative
        weight = clip_factor(norm, layer.bound.astype(norm.dtype))
        keep &= jnp.isfinite(norm)
        for path, grad in grads.items():
            clipped[path] = grad * weight.astype(grad.dtype)
    return {path: total + jnp.where(keep, clipped[path], 0) for path, total in sums.items()}
