"""Putting off the sums over devices that end a backward pass, so that micro-batches can share one.

A replicated parameter's gradient is a sum over the devices that split the batch. If only linear steps follow
that sum, each device can take them on its own term. Wherever a `Partial` meets any other step, its sum is
taken after all, so what is put off never changes a result.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from functional_optim.jax_compat import partial_sums
from functional_optim.jax_compat.control_flow import Control, control_of, rerun, rerun_branch, scan_trees
from functional_optim.jax_compat.jaxprs import Traced, bind, context_of, evaluate, is_literal, opened
from functional_optim.jax_compat.partial_sums import Partial, as_partial, whole

Allowed: TypeAlias = frozenset[Any]
"""The mesh axes over which a value's sum may be put off."""

NONE: Allowed = frozenset()


def put_off(jaxpr: Any, inputs: Sequence[Any], allowed: Sequence[Allowed]) -> list[Any]:
    """The outputs of a jaxpr, each as a `Partial` over some of its `allowed` axes where that is possible."""
    wanted = _wanted(opened(jaxpr), allowed)

    def run(eqn: Any, operands: list[Any]) -> Sequence[Any]:
        of_results = [wanted.get(var, NONE) for var in eqn.outvars]
        if not any(of_results):
            return bind(eqn, list(map(whole, operands)))
        with context_of(eqn):
            return _equation(eqn, operands, of_results)

    outputs = zip(evaluate(jaxpr, inputs, run), allowed, strict=True)
    return [output if axes else whole(output) for output, axes in outputs]


def _wanted(jaxpr: Any, allowed: Sequence[Allowed]) -> dict[Any, Allowed]:
    """The variables whose only uses are to flow into outputs along linear steps."""
    atoms = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    uses = collections.Counter(atom for atom in atoms if not is_literal(atom))
    by_use: dict[Any, list[Allowed]] = collections.defaultdict(list)
    wanted: dict[Any, Allowed] = {}

    def want(atom: Any, axes: Allowed) -> None:
        if axes and not is_literal(atom):
            by_use[atom].append(axes)
            if len(by_use[atom]) == uses[atom]:  # the heads of a switch may share one array
                wanted[atom] = frozenset.intersection(*by_use[atom])

    for atom, axes in zip(jaxpr.outvars, allowed, strict=True):
        want(atom, axes)
    for eqn in reversed(jaxpr.eqns):
        for i in partial_sums.linear_operands(eqn):
            operand, axes = eqn.invars[i], wanted.get(eqn.outvars[0], NONE)
            want(operand, partial_sums.allowed_for_operand(eqn, operand.aval, axes))
    return wanted


def _equation(eqn: Any, operands: Sequence[Any], allowed: Sequence[Allowed]) -> Sequence[Any]:
    axes = _axes_among([operands[i] for i in partial_sums.linear_operands(eqn)])
    if axes:
        return [partial_sums.on_terms(eqn, operands, axes)]
    arrays = list(map(whole, operands))
    control, bodies = control_of(eqn) or (None, ())
    if control is None:
        partial = partial_sums.without_reduction(eqn, arrays, allowed[0])
        return bind(eqn, arrays) if partial is None else [partial]
    if control.kind == "scan":
        return _scan(control, bodies[0], arrays, allowed)
    if control.kind == "branch":
        return _branch(control, bodies, arrays, allowed)
    if control.is_plain_call:
        return rerun(control, lambda *inputs: (put_off(bodies[0], inputs, allowed), None), arrays)[0]
    return bind(eqn, arrays)


def _axes_among(values: Sequence[Any]) -> tuple[Any, ...]:
    """The axes of the first `Partial` among some values, or none."""
    return next((value.axes for value in values if isinstance(value, Partial)), ())


def _over(axes: Sequence[tuple[Any, ...]], values: Sequence[Any]) -> list[Any]:
    """Each value as a `Partial` over its axes, or as an array if it has none."""
    return [
        as_partial(value, its_axes) if its_axes else whole(value)
        for value, its_axes in zip(values, axes, strict=True)
    ]


def _scan(control: Control, body: Any, operands: Sequence[Any], allowed: Sequence[Allowed]) -> list[Any]:
    """A carry becomes a `Partial` if an iteration adds one to it, as for a weight that all of them use."""
    start, end = control.consts, control.consts + control.carry
    axes: list[tuple[Any, ...]] = [()] * control.carry
    if any(allowed[: control.carry]):
        trial = Traced(
            lambda *inputs: put_off(body, inputs, allowed), [var.aval for var in opened(body).invars]
        )
        axes = [_axes_among([result]) for result in trial.types[: control.carry]]

    def iteration(carry: list[Any], slices: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = put_off(body, [*operands[:start], *carry, *slices], allowed)
        return _over(axes, results[: control.carry]), results[control.carry :]

    carry, stacked = scan_trees(control, iteration, _over(axes, operands[start:end]), operands[end:])
    return [*carry, *stacked]


def _branch(
    control: Control, bodies: Sequence[Any], operands: Sequence[Any], allowed: Sequence[Allowed]
) -> list[Any]:
    """A result is a `Partial` in every branch if it is in any."""
    index, *inputs = operands
    traced = [Traced(lambda *args, body=body: put_off(body, args, allowed), inputs) for body in bodies]
    axes = list(map(_axes_among, zip(*(branch.types for branch in traced), strict=True)))

    def run(branch: Traced) -> list[Any]:
        return _over(axes, branch(inputs))

    return rerun_branch(control, [functools.partial(run, branch) for branch in traced], index)
