"""A switch whose derivative does no work for the branches that are not taken.

JAX's backward `cond` returns a gradient for each operand, so the branch taken writes zeros for all operands
that it does not use. Here, operands of one type share a result if no branch uses them together. Each one's
gradient is that result, masked outside the `cond`. XLA fuses the mask into a later sum, and a step drops it,
because the gradient's flag says the same.

JAX's forward `cond` also returns its operands as residuals, which copies the weights. This one does not.

The result is an ordinary derivative, with the values of JAX's. Whether a leaf is then handed the buffer
without its mask is a separate question, which `routes.py` answers.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from functional_optim.gradients.autodiff.presence.notes import Body, Noted, beside_idle_notes, plain_switch
from functional_optim.gradients.autodiff.savings.switch_derivative import (
    Derivative,
    Linearized,
    SharedResults,
    one_of,
)
from functional_optim.jax_compat import jaxprs, linear_maps
from functional_optim.jax_compat.control_flow import Control, can_be_linearized
from functional_optim.jax_compat.primitives import has_backward_rule


def sharing_switch(control: Control, bodies: Sequence[Body], index: Any, operands: Sequence[Any]) -> Noted:
    """`plain_switch` with our derivative, if the index is chosen at run time and no branch has an effect."""
    if control.by_platform or not all(can_be_linearized(body.run.jaxpr) for body in bodies):
        return plain_switch(control, bodies, index, operands)

    @jax.custom_jvp
    def run(index: Any, operands: Sequence[Any]) -> Any:
        return plain_switch(control, bodies, index, operands)

    run.defjvp(functools.partial(_jvp, bodies), symbolic_zeros=True)
    return run(index, list(operands))


def _jvp(branches: Sequence[Body], primals: Any, tangents: Any) -> Any:
    index, operands = primals
    live = {i: each for i, each in enumerate(tangents[1]) if not isinstance(each, SymbolicZero)}
    parts = [Linearized(branch, operands, live) for branch in branches]
    # What the derivative needs is found among the operands, the results and the residuals, in this order.
    shared, count = SharedResults(len(parts)), len(parts[0].types[0])
    known: dict[int, int] = {}
    # A `custom_vjp` has no forward mode. A Hessian-vector product works only because the results that it
    # feeds are dead code, and they would not be if another branch read them as its residuals.
    reuses_results = not any(jaxprs.holds(part.jaxpr, has_backward_rule) for part in parts)

    def locate(position: int, is_operand: bool, i: int) -> int:
        if is_operand or (i < count and reuses_results):
            place = branches[position].reads[i] if is_operand else len(operands) + i
        else:
            place = len(operands) + count + shared.place(parts[position].jaxpr.out_avals[i], {position: i})
        return known.setdefault(place, len(known))

    saved = []
    for position, part in enumerate(parts):
        saved.append([locate(position, *source) for source in part.sources])

    def branch(position: int) -> Any:
        outputs = parts[position]([operands[i] for i in branches[position].reads])
        residuals = shared.fill(position, jax.tree.leaves(outputs).__getitem__)
        return outputs[0], beside_idle_notes(branches, position, outputs[1]), residuals

    results, notes, residuals = one_of(index, branch, len(parts))
    everything = [*operands, *results, *residuals]
    moving = set[int]().union(*(part.moving for part in parts))
    types = {i: jaxprs.tangent_type(results[i]) for i in sorted(moving)}
    rule = Derivative(parts, saved, {i: jax.typeof(each) for i, each in live.items()}, types)
    arrays = [*(everything[i] for i in known), index]
    result_tangents, note_tangents = jax.tree.map(
        lambda value: SymbolicZero(jaxprs.tangent_type(value)), (results, notes)
    )
    needed = sorted(rule.needs(types))
    for i, tangent in linear_maps.apply(rule, arrays, {i: live[i] for i in needed}, types).items():
        result_tangents[i] = tangent
    return (results, notes), (result_tangents, note_tangents)
