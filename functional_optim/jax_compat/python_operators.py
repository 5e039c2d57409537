"""Finding the places in a traced formula where JAX's operators may differ from Python's."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from functional_optim.jax_compat.jaxprs import (
    Excerpt,
    bind,
    evaluate,
    holds,
    inner_jaxprs,
    is_literal,
    opened,
)

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def has_boolean_sum(traced: Any) -> bool:
    """Whether a formula uses an `or` of booleans as a number, which is how JAX traces `True + True`."""
    joined: set[Any] = set()
    for eqn in opened(traced).eqns:
        operands = [atom for atom in eqn.invars if not is_literal(atom)]
        name = eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name
        if name in ("or", "add", "pvary") and eqn.outvars[0].aval.dtype == bool:
            if name != "pvary" or not joined.isdisjoint(operands):
                joined.update(eqn.outvars)
        elif name in ("_where", "select_n"):  # its first operand is a condition
            if not joined.isdisjoint(operands[1:]):
                return True
        elif not joined.isdisjoint(operands) or any(map(has_boolean_sum, inner_jaxprs(eqn))):
            return True
    return False


def has_remainder(traced: Any) -> bool:
    """Whether a formula takes a remainder, which shows the low bits that a float has lost."""
    return holds(traced, lambda eqn: eqn.primitive.name == "rem")


def compared_numbers(traced: Any) -> Iterator[float]:
    """The constants that a formula compares anything with."""
    for eqn in opened(traced).eqns:
        if eqn.primitive.name in (*_COMPARISONS, "jit"):
            constants = (atom.val for atom in eqn.invars if is_literal(atom))
            yield from (float(np.real(value)) for value in constants if np.ndim(value) == 0)
        for inner in inner_jaxprs(eqn):
            yield from compared_numbers(inner)


def comparisons(traced: Any, *args: Any) -> list[Any]:
    """Evaluates a formula, and returns the results of its comparisons, except those in branches and loops."""
    outcomes: list[Any] = []

    def run(closed: Any, args: Sequence[Any]) -> list[Any]:
        body = opened(closed)
        return evaluate(
            Excerpt(body.constvars, closed.consts, body.invars, body.eqns, body.outvars), args, apply
        )

    def apply(eqn: Any, args: list[Any]) -> Sequence[Any]:
        results = run(eqn.params["jaxpr"], args) if eqn.primitive.name == "jit" else bind(eqn, args)
        if eqn.primitive.name in _COMPARISONS:
            outcomes.extend(results)
        return results

    run(traced, args)
    return outcomes
