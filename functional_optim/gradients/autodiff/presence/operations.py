"""The step of an equation that has neither a body nor a custom rule."""

from collections.abc import Sequence
from typing import Any

from functional_optim.gradients.autodiff.presence import plans
from functional_optim.gradients.autodiff.presence.plans import FOLLOWED, IDLE, PLAIN, Made, Step, Value
from functional_optim.jax_compat import gates, lookups, primitives
from functional_optim.jax_compat.axes import Axes, kept_axes


def plain_step(eqn: Any, values: Sequence[Value], types: Sequence[Any]) -> Made:
    """The step of an equation whose operands are `values`, and whose results have `types`."""
    if not any(value.source or value.predicate for value in values):
        return IDLE, [Value()] * len(types)
    role, numbers = primitives.role_of(eqn), tuple(value.number for value in values)
    if role == "stop":
        return IDLE, [Value(source=values[0].source)]
    axes = kept_axes(eqn, types[0]) if types else ()
    if role == "view":
        view = Step(operands=numbers, axes=axes, is_view=True), [_viewed(values[0], axes[0], types[0])]
        return values[0].kind.refined(view, eqn, values, types)
    if not any(numbers):
        return IDLE, [Value()] * len(types)
    if gate := _gate(eqn, values):
        return gate
    if lookups.lookup_kind(eqn) == "empty":
        return values[0].kind.empty_lookup(numbers[0], eqn.invars[0].aval), [FOLLOWED]
    is_collective = bool(primitives.collective_axes(eqn))
    if role == "pairs":
        count = len(types)
        step = plans.Pairs(operands=numbers[:count], axes=axes[:count], is_collective=is_collective)
        return step, [Value(number) for number in step.operands]
    plain = Step(operands=numbers, axes=axes, is_collective=is_collective), [FOLLOWED] * len(types)
    kind = next((value.kind for value in values if value.kind is not PLAIN), PLAIN)
    return kind.refined(plain, eqn, values, types)


def _viewed(value: Value, axes: Axes, result: Any) -> Value:
    """A view of a predicate remembers where each axis of the examples has gone."""
    if not value.predicate:
        return value
    examples = {to: value.examples[axis] for axis, to in enumerate(axes) if to is not None}
    return value._replace(examples=tuple(map(examples.get, range(result.ndim))))


def _gate(eqn: Any, values: Sequence[Value]) -> Made | None:
    if not gates.is_two_way_select(eqn):
        return None
    test, detached, live = values
    if not test.predicate or detached.number or detached.source != live.source:
        return None
    switch, branch = test.predicate.switch, test.predicate.branch
    step = plans.Gate(operands=(live.number,), switch=switch, branch=branch, examples=test.examples)
    return step, [FOLLOWED._replace(kind=live.kind.in_mapped_branch())]
