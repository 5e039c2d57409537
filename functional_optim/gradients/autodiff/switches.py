"""A switch whose derivative does no work for the branches that are not taken.

JAX's backward `cond` returns a gradient for each operand, so the branch taken writes zeros for all operands
that it does not use. Here, operands of one type share a result if no branch uses them together. Each one's
gradient is that result, masked outside the `cond`. XLA fuses the mask into a later sum, and a step drops it,
because the gradient's flag says the same.

JAX's forward `cond` also returns its operands as residuals, which copies the weights. This one does not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from functional_optim.gradients.autodiff.switch_derivative import (
    Branch,
    Derivative,
    Linearized,
    SharedResults,
    one_of,
)
from functional_optim.jax_compat import jaxprs, linear_maps
from functional_optim.jax_compat.jaxprs import Traced


def switch(index: Any, branches: Sequence[Branch], operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the results of the branch at `index`, and each branch's notes, all zeros unless it ran."""

    @jax.custom_jvp
    def run(index: Any, operands: Sequence[Any]) -> Any:
        return plain_switch(functools.partial(jax.lax.switch, index), branches, operands)

    run.defjvp(functools.partial(_jvp, branches), symbolic_zeros=True)
    return run(index, list(operands))


def plain_switch(choose: Callable[..., Any], branches: Sequence[Branch], operands: Sequence[Any]) -> Any:
    """`switch` with JAX's own derivative. `choose` runs one of a list of functions."""
    inputs = [[operands[i] for i in branch.reads] for branch in branches]
    traced = [Traced(branch.run, own) for branch, own in zip(branches, inputs, strict=True)]

    def branch(position: int) -> Any:
        results, notes = traced[position](inputs[position])
        return results, _beside_idle_notes(traced, position, notes)

    return choose([functools.partial(branch, position) for position in range(len(branches))])


def _beside_idle_notes(traced: Sequence[Traced], position: int, notes: Any) -> list[Any]:
    zeros = functools.cache(jaxprs.zeros_of)
    return [notes if i == position else jax.tree.map(zeros, each.types[1]) for i, each in enumerate(traced)]


def _jvp(branches: Sequence[Branch], primals: Any, tangents: Any) -> Any:
    index, operands = primals
    live = {i: each for i, each in enumerate(tangents[1]) if not isinstance(each, SymbolicZero)}
    parts = [Linearized(branch, operands, live) for branch in branches]
    # What the derivative needs is found among the operands, the results and the residuals, in this order.
    shared, count = SharedResults(len(parts)), len(parts[0].types[0])
    known: dict[int, int] = {}

    def locate(position: int, is_operand: bool, i: int) -> int:
        if is_operand or i < count:
            found = branches[position].reads[i] if is_operand else len(operands) + i
        else:
            found = len(operands) + count + shared.place(parts[position].jaxpr.out_avals[i], {position: i})
        return known.setdefault(found, len(known))

    saved = [[locate(position, *source) for source in part.sources] for position, part in enumerate(parts)]

    def branch(position: int) -> Any:
        outputs = parts[position]([operands[i] for i in branches[position].reads])
        residuals = shared.fill(position, jax.tree.leaves(outputs).__getitem__)
        return outputs[0], _beside_idle_notes(parts, position, outputs[1]), residuals

    results, notes, residuals = one_of(index, branch, len(parts))
    everything = [*operands, *results, *residuals]
    types = {i: jaxprs.tangent_type(results[i]) for i in sorted({i for part in parts for i in part.moving})}
    rule = Derivative(parts, saved, {i: jax.typeof(each) for i, each in live.items()}, types)
    arrays = [*(everything[i] for i in known), index]
    result_tangents, note_tangents = jax.tree.map(
        lambda value: SymbolicZero(jaxprs.tangent_type(value)), (results, notes)
    )
    needed = sorted(rule.needs(types))
    for i, tangent in linear_maps.apply(rule, arrays, {i: live[i] for i in needed}, types).items():
        result_tangents[i] = tangent
    return (results, notes), (result_tangents, note_tangents)
