"""Replaying a traced formula so that XLA rounds each product and quotient as Python does.

XLA turns a division by a constant into a multiplication, and fuses a product into the next sum. Then
`floor(49 / 49)` is 0, and `sqrt(1 - 1000 * 0.001)` is NaN.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def _apply(eqn: Any, args: list[Any]) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":
        return replay(params["jaxpr"], params["jaxpr"].consts, *args)
    if name == "cond" and params.get("branches_platforms") is None:
        branches = [functools.partial(replay, branch, branch.consts) for branch in params["branches"]]
        return jax.lax.switch(args[0], branches, *args[1:])
    # XLA does not see through a selection, and the ones here touch only NaN and the smallest float.
    rounded = name in ("mul", "div") and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
    if rounded and name == "div":
        args = [args[0], jnp.where(jnp.isnan(args[0]), *args)]
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
    if rounded:
        results = jnp.where(jnp.abs(results) == jnp.finfo(results.dtype).tiny, 0.0, results)
    return results if eqn.primitive.multiple_results else [results]


def replay(traced: Any, consts: Sequence[Any], *args: Any) -> list[Any]:
    """Evaluates a result of `jax.make_jaxpr`, with `consts` in place of its own."""
    jaxpr = traced.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if hasattr(atom, "val") else values[atom]

    for eqn in jaxpr.eqns:
        with eqn.ctx.manager:
            values.update(zip(eqn.outvars, _apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def draws_random_numbers(traced: Any) -> bool:
    """Whether a result of `jax.make_jaxpr` draws random bits. How many it draws depends on the dtype."""
    from jax.extend.core import jaxprs_in_params

    jaxpr = getattr(traced, "jaxpr", traced)
    return any(
        eqn.primitive.name == "random_bits" or any(map(draws_random_numbers, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )
