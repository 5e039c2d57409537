"""A linear function that JAX keeps whole and transposes by our rule.

JAX splits a linear `cond` into a part that is known before the backward pass and the rest, and the first
part copies every array that the second reads. A `custom_vjp` is not split, but has no forward mode.

The split is `_cond_partial_eval` in
https://github.com/jax-ml/jax/blob/main/jax/_src/lax/control_flow/conditionals.py.
"""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import jax
from jax.extend import core


class LinearMap(Protocol):
    """A function of known arrays and of tangents, linear in the tangents. Those and its results are dicts."""

    def forward(self, known: Sequence[Any], tangents: Mapping[int, Any]) -> Mapping[int, Any]:
        """Returns the results. A tangent that is left out is zero."""

    def transposed(self, known: Sequence[Any], cotangents: Mapping[int, Any]) -> Mapping[int, Any]:
        """Returns the cotangents that are not zero.

        `cotangents` has the results that something reads, with `None` where JAX knows it to be zero.
        """

    def needs(self, results: Collection[int]) -> Collection[int]:
        """The tangents on which some results depend."""


def apply(
    rule: LinearMap, known: Sequence[Any], tangents: Mapping[int, Any], types: Mapping[int, Any]
) -> dict[int, Any]:
    """Returns `rule.forward(known, tangents)`, whose results have `types`."""
    params = {"known": len(known), "given": tuple(tangents), "read": tuple(types.items())}
    return dict(zip(types, _primitive().bind(*known, *tangents.values(), rule=rule, **params), strict=True))


def _run(*operands: Any, rule: LinearMap, known: int, given: Any, read: Any) -> list[Any]:
    results = rule.forward(operands[:known], dict(zip(given, operands[known:], strict=True)))
    return [results[key] for key, _ in read]


def _transpose(cotangents: Any, *operands: Any, rule: LinearMap, known: int, given: Any, read: Any) -> Any:
    ad = jax.interpreters.ad
    of_results = {}
    for (key, _), cotangent in zip(read, cotangents, strict=True):
        of_results[key] = None if type(cotangent) is ad.Zero else cotangent
    of_tangents = rule.transposed(operands[:known], of_results)
    of_operands = [None] * known
    for key, operand in zip(given, operands[known:], strict=True):
        of_operands.append(of_tangents.get(key) if ad.is_undefined_primal(operand) else None)
    return of_operands


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    dense = tuple(map(jax.interpreters.ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_run, **params), tuple(primals), dense)


def _batch(operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    results = jax.vmap(functools.partial(_run, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


def _drop_unread(is_read: Sequence[bool], *rest: Any) -> Any:
    eqn = rest[-1]  # JAX 0.12 passes another argument before it
    if not any(is_read):
        return [False] * len(eqn.invars), None
    read = tuple(itertools.compress(eqn.params["read"], is_read))
    needed = eqn.params["rule"].needs(dict(read))
    is_used = [True] * eqn.params["known"] + [key in needed for key in eqn.params["given"]]
    return is_used, eqn.replace(
        invars=list(itertools.compress(eqn.invars, is_used)),
        outvars=list(itertools.compress(eqn.outvars, is_read)),
        params={
            **eqn.params,
            "read": read,
            "given": tuple(key for key in eqn.params["given"] if key in needed),
        },
    )


@functools.cache
def _primitive() -> Any:
    from jax.interpreters import ad, batching, mlir, partial_eval

    primitive = core.Primitive("functional_optim_linear_map")
    primitive.multiple_results = True
    primitive.def_impl(_run)
    primitive.def_abstract_eval(lambda *_, read, **__: [aval for _, aval in read])
    mlir.register_lowering(primitive, mlir.lower_fun(_run, multiple_results=True))
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = _batch
    partial_eval.dce_rules[primitive] = _drop_unread
    return primitive
