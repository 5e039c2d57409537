"""Replaying a traced formula so that XLA rounds each product and quotient as Python does.

XLA turns a division by a constant into a multiplication, and fuses a product into the next sum. Then
`floor(49 / 49)` is 0, and `sqrt(1 - 1000 * 0.001)` is NaN.

The first is the work of
https://github.com/openxla/xla/blob/main/xla/hlo/transforms/simplifiers/algebraic_simplifier.h.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.jax_compat.jaxprs import Excerpt, bind, evaluate, inner_jaxprs, opened


def _apply(eqn: Any, args: list[Any]) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":
        return replay(params["jaxpr"], params["jaxpr"].consts, *args)
    if name == "cond" and params.get("branches_platforms") is None:
        branches = [functools.partial(replay, branch, branch.consts) for branch in params["branches"]]
        return jax.lax.switch(args[0], branches, *args[1:])
    if name not in ("mul", "div") or not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
        return bind(eqn, args)
    # A `jnp.where` keeps XLA from rewriting the arithmetic around it. The two below change no value other
    # than NaN and the smallest normal float.
    if name == "div":
        dividend, divisor = args
        args = [dividend, jnp.where(jnp.isnan(dividend), dividend, divisor)]
    (result,) = bind(eqn, args)
    return [jnp.where(jnp.abs(result) == jnp.finfo(result.dtype).tiny, 0.0, result)]


def replay(traced: Any, consts: Sequence[Any], *args: Any) -> list[Any]:
    """Evaluates a result of `jax.make_jaxpr`, with `consts` in place of its own."""
    body = opened(traced)
    return evaluate(Excerpt(body.constvars, consts, body.invars, body.eqns, body.outvars), args, _apply)


def draws_random_numbers(traced: Any) -> bool:
    """Whether a result of `jax.make_jaxpr` draws random bits. How many it draws depends on the dtype."""
    return any(
        eqn.primitive.name == "random_bits" or any(map(draws_random_numbers, inner_jaxprs(eqn)))
        for eqn in opened(traced).eqns
    )
