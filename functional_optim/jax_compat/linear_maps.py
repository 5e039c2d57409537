"""A linear function that JAX keeps whole and transposes by our rule.

JAX splits a linear `cond` into a part that is known before the backward pass and the rest, and the first
part copies every array that the second reads. A `custom_vjp` is not split, but has no forward mode.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

Forward = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]
Transposed = Callable[[Sequence[Any], dict[int, Any]], Sequence[Any]]


def linear_map(
    forward: Forward, transposed: Transposed, known: Sequence[Any], tangents: Sequence[Any], types: Any
) -> list[Any]:
    """Returns `forward(known, tangents)`, which is linear in `tangents` and has results of the given types.

    `transposed(known, cotangents)` returns a cotangent or `None` for each tangent. Its `cotangents` hold, by
    position, the results that something reads, with `None` where JAX knows the cotangent to be zero.
    """
    rules = {"forward": forward, "transposed": transposed, "known": len(known)}
    return _primitive().bind(*known, *tangents, **rules, types=tuple(types), read=tuple(range(len(types))))


def _run(*operands: Any, forward: Forward, known: int, read: Sequence[int], **_: Any) -> list[Any]:
    results = forward(operands[:known], operands[known:])
    return [results[i] for i in read]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, transposed: Transposed, known: int, read: Any, **_: Any
) -> list[Any]:
    given = [None if isinstance(each, jax.interpreters.ad.Zero) else each for each in cotangents]
    found = transposed(operands[:known], dict(zip(read, given, strict=True)))
    linear = map(jax.interpreters.ad.is_undefined_primal, operands[known:])
    return [None] * known + [each if wanted else None for each, wanted in zip(found, linear, strict=True)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    dense = tuple(map(jax.interpreters.ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_run, **params), tuple(primals), dense)


def _batch(operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    results = jax.vmap(functools.partial(_run, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


def _drop_unread(read: Sequence[bool], *rest: Any) -> Any:
    eqn = rest[-1]  # JAX 0.12 passes another argument before it
    if not any(read):
        return [False] * len(eqn.invars), None
    params = {**eqn.params, "read": tuple(itertools.compress(eqn.params["read"], read))}
    outvars = list(itertools.compress(eqn.outvars, read))
    return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params=params)


@functools.cache
def _primitive() -> Any:
    from jax.interpreters import ad, batching, mlir, partial_eval

    primitive = core.Primitive("functional_optim_linear_map")
    primitive.multiple_results = True
    primitive.def_impl(_run)
    primitive.def_abstract_eval(lambda *_, types, read, **__: [types[i] for i in read])
    mlir.register_lowering(primitive, mlir.lower_fun(_run, multiple_results=True))
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = _batch
    partial_eval.dce_rules[primitive] = _drop_unread
    return primitive
