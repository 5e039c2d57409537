"""Finding the operands that flow into an operation which JAX cannot differentiate, such as a callback."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax

from functional_optim.jax_compat.control_flow import control_of
from functional_optim.jax_compat.jaxprs import bind, carries_gradient, is_literal, opened
from functional_optim.jax_compat.primitives import role_of

NO_DERIVATIVE = (NotImplementedError, ValueError)
"""What JAX raises for such an operation."""


@jax.custom_vjp
def with_dummy_tangent(value: jax.Array, source: jax.Array) -> jax.Array:
    """`value`, as a tracer of the differentiation that `source` belongs to. It passes no gradient on."""
    return value


with_dummy_tangent.defvjp(lambda value, _: (value, None), lambda *_: (None, None))


def blocked_operands(operation: Any) -> list[bool]:
    """For each operand of an operation that JAX failed to differentiate, whether it may be the cause."""
    if (control_flow := control_of(operation)) is None:
        return [True] * len(operation.invars)
    _, bodies = control_flow
    return _operands(operation, [False] * len(opened(bodies[0]).outvars))


def _operands(eqn: Any, results: list[bool]) -> list[bool]:
    """Which operands flow into the marked `results`, or into an operation without a derivative."""
    if (control_flow := control_of(eqn)) is None:
        return [role_of(eqn) != "stop" and (any(results) or not _has_derivative(eqn))] * len(eqn.invars)
    control, bodies = control_flow
    carry = slice(control.consts, control.consts + control.carry)
    while True:  # a loop's carry may flow into the operation in a later iteration
        inputs = list(map(any, zip(*(_inputs(opened(body), results) for body in bodies), strict=True)))
        inputs[carry] = map(any, zip(inputs[carry], results, strict=False))
        if inputs[carry] == results[: control.carry]:
            return [False] * control.first + inputs
        results = inputs[carry] + results[control.carry :]


_found: weakref.WeakKeyDictionary[Any, dict[tuple[bool, ...], list[bool]]] = weakref.WeakKeyDictionary()


def _inputs(jaxpr: Any, outputs: list[bool]) -> list[bool]:
    """`_operands` for a jaxpr. The result is cached, since each call outside `jit` asks again."""
    cache = _found.setdefault(jaxpr, {})
    if tuple(outputs) not in cache:
        marked = _marked(jaxpr.outvars, outputs)
        for eqn in reversed(jaxpr.eqns):
            marked |= _marked(eqn.invars, _operands(eqn, [var in marked for var in eqn.outvars]))
        cache[tuple(outputs)] = [var in marked for var in jaxpr.invars]
    return cache[tuple(outputs)]


def _marked(atoms: Sequence[Any], marks: Sequence[bool]) -> set[Any]:
    pairs = zip(atoms, marks, strict=True)
    return {atom for atom, mark in pairs if mark and not is_literal(atom) and carries_gradient(atom.aval)}


def _has_derivative(eqn: Any) -> bool:
    def forward_pass(*operands: Any) -> None:
        given = dict(enumerate(operands))
        floats = {i: given[i] for i, atom in enumerate(eqn.invars) if carries_gradient(atom.aval)}
        jax.vjp(lambda floats: bind(eqn, list((given | floats).values())), floats)

    try:
        jax.make_jaxpr(forward_pass)(*(atom.aval for atom in eqn.invars))
    except NO_DERIVATIVE:
        return False
    except NameError:  # a collective, whose axis is bound only inside its shard_map
        pass
    return True
