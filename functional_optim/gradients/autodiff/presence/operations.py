"""The step of an equation that has neither a body nor a custom rule."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from functional_optim.gradients.autodiff.presence import plans
from functional_optim.gradients.autodiff.presence.plans import IDLE, NO_GRADIENT, Copies, Kind, Step, Table
from functional_optim.jax_compat import gates, lookups, primitives
from functional_optim.jax_compat.axes import Axes, kept_axes


class Value(NamedTuple):
    """What is known of a value.

    Attributes:
        number: Its number, if it depends on the parameters.
        table: What it is to a sparse leaf.
        source: The number of the value that it is a view of, even through `stop_gradient`.
        predicate: The predicate that it is a view of.
        examples: For each of its axes, the predicate's axis that it came from.
    """

    number: int = NO_GRADIENT
    table: Kind = Table.NO
    source: int = NO_GRADIENT
    predicate: plans.Predicate | None = None
    examples: Axes = ()


FOLLOWED = Value(number=-1)
"""A result that depends on the parameters, and that the planner has yet to number."""

Made: TypeAlias = tuple[Step, list[Value]]
"""A step that has no results yet, and what is known of each."""


def plain_step(eqn: Any, values: Sequence[Value], types: Sequence[Any]) -> Made:
    """The step of an equation whose operands are `values`, and whose results have `types`."""
    if not any(value.source or value.predicate for value in values):
        return IDLE, [Value()] * len(types)
    role, numbers = primitives.role_of(eqn), tuple(value.number for value in values)
    if role == "stop":
        return IDLE, [Value(source=values[0].source)]
    axes = kept_axes(eqn, types[0]) if types else ()
    if role == "view":
        view = _viewed(values[0], eqn, axes[0], types[0])
        if values[0].table is Table.WHOLE and isinstance(view.table, Copies):
            return plans.Copy(
                operands=numbers, axes=axes, is_view=True, length=eqn.invars[0].aval.shape[0]
            ), [view]
        return Step(operands=numbers, axes=axes, is_view=True), [view]
    if not any(numbers):
        return IDLE, [Value()] * len(types)
    if found := _gate(eqn, values) or _table_step(eqn, values, types, axes):
        return found
    is_collective = bool(primitives.collective_axes(eqn))
    if role == "pairs":
        step = plans.Pairs(operands=numbers[: len(types)], is_collective=is_collective)
        return step, [Value(number) for number in step.operands]
    result = FOLLOWED._replace(table=_shifted_table(eqn, values, types))
    return Step(operands=numbers, axes=axes, is_collective=is_collective), [result] * len(types)


def _shifted_table(eqn: Any, values: Sequence[Value], types: Sequence[Any]) -> Table:
    """A table stays one if a constant is added to it, as in a straight-through estimator."""
    moving = [(value, atom.aval) for value, atom in zip(values, eqn.invars, strict=True) if value.number]
    if len(moving) != 1 or not primitives.is_sum(eqn):
        return Table.NO
    value, aval = moving[0]
    return Table.WHOLE if value.table is Table.WHOLE and aval.shape == types[0].shape else Table.NO


def _viewed(value: Value, eqn: Any, axes: Axes, result: Any) -> Value:
    if value.predicate:
        examples = {to: value.examples[axis] for axis, to in enumerate(axes) if to is not None}
        return value._replace(examples=tuple(map(examples.get, range(result.ndim))))
    if isinstance(value.table, Copies):
        axis = axes[value.table.axis]
        return value._replace(table=Table.NO if axis is None else Copies(value.table.of, axis))
    if value.table in (Table.WHOLE, Table.LAYER) and axes and axes[0] and result.ndim > len(axes):
        return value._replace(table=Copies(value.table, axes[0]))
    if value.table is Table.NO or eqn.invars[0].aval.size != result.size:
        return value._replace(table=Table.NO)
    if axes[:1] == (0,):
        return value
    is_one_slice = axes[:2] == (None, 0) and eqn.invars[0].aval.shape[0] == 1
    return value._replace(table=Table.LAYER if is_one_slice else Table.TURNED)


def _gate(eqn: Any, values: Sequence[Value]) -> Made | None:
    if not gates.is_two_way_select(eqn):
        return None
    test, detached, live = values
    if not test.predicate or detached.number or detached.source != live.source:
        return None
    switch, branch = test.predicate.switch, test.predicate.branch
    step = plans.Gate(operands=(live.number,), switch=switch, branch=branch, examples=test.examples)
    return step, [FOLLOWED._replace(table=live.table if isinstance(live.table, Copies) else Table.NO)]


def _table_step(
    eqn: Any, values: Sequence[Value], types: Sequence[Any], axes: tuple[Axes, ...]
) -> Made | None:
    """The step of an equation that reads only some rows or slices of a table."""
    if lookups.expert_axis(eqn) is not None and values[1].table is not Table.NO:
        return plans.Experts(operands=(values[0].number, values[1].number), notes=1), [FOLLOWED]
    is_copied, operands = isinstance(values[0].table, Copies), (values[0].number,)
    table, axis = values[0].table if isinstance(values[0].table, Copies) else (values[0].table, 0)
    kind = lookups.lookup_kind(eqn, axis)
    if kind == "empty":
        return empty_lookup(values[0], eqn.invars[0].aval), [FOLLOWED]
    if table is Table.NO or not (shape := eqn.invars[0].aval.shape):
        return None
    if lookups.unstacks_rows(eqn) and not is_copied:
        return plans.Unstack(operands=operands), [FOLLOWED._replace(table=Table.LAYER)] * len(types)
    # Within a layer, one half of a fused matrix or one element of a vector is no expert.
    chooses_experts = table is Table.LAYER and kind != "fixed" and len(shape) > axis + 1
    if kind is None or not (table is Table.WHOLE or chooses_experts):
        return None
    if is_copied:
        return plans.LookupInCopies(
            operands=operands, axes=axes[:1], length=shape[axis], axis=axis, notes=1
        ), [FOLLOWED]
    is_window = kind != "gather" and types[0].shape[1:] == shape[1:]
    step = plans.Lookup(operands=operands, length=shape[0], is_window=is_window, notes=1)
    return step, [FOLLOWED._replace(table=table if is_window else Table.NO)]


def empty_lookup(array: Value, aval: Any) -> Step:
    """The step of indexing that selects nothing. It reaches the array, but none of its rows."""
    if array.table is Table.WHOLE:
        return plans.Lookup(operands=(array.number,), length=aval.shape[0])
    return Step(operands=(array.number,))
