"""The step of an equation that has neither a body nor a custom rule."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from functional_optim.gradients.autodiff.presence import plans
from functional_optim.gradients.autodiff.presence.plans import IDLE, NO_GRADIENT, Copies, Kind, Step, Table
from functional_optim.jax_compat import gates, lookups, primitives, rearrangements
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

_DERIVED = FOLLOWED._replace(table=Table.DERIVED)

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
        return _view_step(eqn, values[0], axes, types[0])
    if not any(numbers):
        return IDLE, [Value()] * len(types)
    if made := _gate(eqn, values) or _table_step(eqn, values, types, axes):
        return made
    if values[0].table is not Table.NO and (gather := lookups.gathered_along(eqn)):
        return _gather_step(eqn, values[0], *gather)
    is_collective = bool(primitives.collective_axes(eqn))
    if role == "pairs":
        step = plans.Pairs(
            operands=numbers[: len(types)], axes=axes[: len(types)], is_collective=is_collective
        )
        return step, [Value(number) for number in step.operands]
    if _are_all_tables(values) and (moves := rearrangements.moves_of(eqn)):
        return plans.Rearranged(operands=numbers, moves=moves), [_DERIVED] * len(types)
    result = FOLLOWED._replace(table=_table_after(eqn, values, types, axes))
    return Step(operands=numbers, axes=axes, is_collective=is_collective), [result] * len(types)


def _are_all_tables(values: Sequence[Value]) -> bool:
    return all(value.table is not Table.NO for value in values if value.number)


def _table_after(eqn: Any, values: Sequence[Value], types: Sequence[Any], axes: Sequence[Axes]) -> Table:
    """What the result of some arithmetic is to a sparse leaf."""
    moving = [i for i, value in enumerate(values) if value.number]
    if not types:
        return Table.NO
    first = moving[0]
    is_shifted = (
        primitives.is_sum(eqn) and len(moving) == 1 and eqn.invars[first].aval.shape == types[0].shape
    )
    if is_shifted and values[first].table is Table.WHOLE:
        return Table.WHOLE  # a constant was added, as in a straight-through estimator
    # An operand that is no table may be a gain that all slices share. If it has slices of its own, it may
    # hold rows that were looked up, which PyTorch lists even if a later scan skips them.
    has_other_slices = any(values[i].table is Table.NO and 0 in axes[i] for i in moving)
    keeps_slices = any(values[i].table is not Table.NO and axes[i][:1] not in ((), (None,)) for i in moving)
    return Table.DERIVED if keeps_slices and not has_other_slices else Table.NO


def _gather_step(eqn: Any, shard: Value, names: tuple[Any, ...], axis: int, is_new: bool) -> Made:
    """FSDP gathers a stack's shards before it uses them, and the result is as much a stack as they are."""
    shape = eqn.invars[0].aval.shape
    axes = tuple(old_axis + (is_new and old_axis >= axis) for old_axis in range(len(shape)))
    step = plans.Gathered(
        operands=(shard.number,), axes=(axes,), names=names, axis=axis, length=1 if is_new else shape[axis]
    )
    keeps_rows = not isinstance(shard.table, Copies) and (axis > 0 or not is_new)
    return step, [FOLLOWED._replace(table=shard.table) if keeps_rows else _DERIVED]


def _view_step(eqn: Any, value: Value, axes: tuple[Axes, ...], result: Any) -> Made:
    view = _viewed(value, eqn, axes[0], result)
    fields: dict[str, Any] = {"operands": (value.number,), "axes": axes, "is_view": True}
    if value.table is Table.WHOLE and isinstance(view.table, Copies):
        return plans.Copy(**fields, length=eqn.invars[0].aval.shape[0]), [view]
    if view.table is Table.DERIVED and (shapes := rearrangements.reshaped_shapes(eqn, result)):
        return plans.Reshaped(**fields, shapes=shapes), [view]
    return Step(**fields), [view]


def _viewed(value: Value, eqn: Any, axes: Axes, result: Any) -> Value:
    if value.predicate:
        examples = {to: value.examples[axis] for axis, to in enumerate(axes) if to is not None}
        return value._replace(examples=tuple(map(examples.get, range(result.ndim))))
    if isinstance(value.table, Copies):
        axis = axes[value.table.axis]
        return value._replace(table=Table.DERIVED if axis is None else Copies(value.table.of, axis))
    if value.table in (Table.WHOLE, Table.LAYER) and axes and axes[0] and result.ndim > len(axes):
        return value._replace(table=Copies(value.table, axes[0]))
    if value.table is Table.NO:
        return value
    if eqn.invars[0].aval.size != result.size:
        return value._replace(table=Table.DERIVED)
    if axes[:1] == (0,):
        return value
    is_one_slice = axes[:2] == (None, 0) and eqn.invars[0].aval.shape[0] == 1
    return value._replace(table=Table.LAYER if is_one_slice else Table.DERIVED)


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
