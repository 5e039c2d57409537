"""What a value is to a `sparse=` leaf, and which equations keep its slices and rows apart."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

from functional_optim.gradients.autodiff.parts import steps
from functional_optim.gradients.autodiff.parts.moving import Blocks
from functional_optim.gradients.autodiff.presence.plans import FOLLOWED, PLAIN, Kind, Made, Step, Value
from functional_optim.jax_compat import lookups, primitives, rearrangements
from functional_optim.jax_compat.axes import Axes


class _InParts(Kind):
    def refined(self, plain: Made, eqn: Any, values: Sequence[Value], types: Sequence[Any]) -> Made:
        step, _ = plain
        if step.is_view:
            return _view_step(eqn, values[0], step.axes, types[0])
        if made := _experts_step(eqn, values) or _lookup_step(eqn, values[0], types, step.axes):
            return made
        if values[0].kind is not PLAIN and (gather := lookups.gathered_along(eqn)):
            return _gather_step(eqn, values[0], *gather)
        are_all_tables = all(value.kind is not PLAIN for value in values if value.number)
        if are_all_tables and (moves := rearrangements.moves_of(eqn)):
            return steps.Rearranged(operands=step.operands, moves=moves), [_made(Table.DERIVED)] * len(types)
        if not types:
            return plain
        return step, [_made(_after_arithmetic(eqn, values, types[0], step.axes))] * len(types)

    def blocks(self, shape: tuple[int, ...], splits: tuple[tuple[Any, ...], ...]) -> Blocks:
        return Blocks(shape, splits)


class Table(_InParts, enum.Enum):
    """A value that is reached in parts."""

    WHOLE = enum.auto()  # the leaf or a run of its rows, perhaps cast: axis 0 is the leaf's
    LAYER = enum.auto()  # one slice of it, whose axis 0 may hold experts
    DERIVED = enum.auto()  # made from those slice by slice: scaled, say, or with another axis in front

    def in_iteration(self) -> Kind:
        return Table.LAYER

    def empty_lookup(self, number: int, aval: Any) -> Step:
        if self is Table.WHOLE:
            return steps.Lookup(operands=(number,), length=aval.shape[0])
        return super().empty_lookup(number, aval)


@dataclasses.dataclass(frozen=True)
class Copies(_InParts):
    """A `WHOLE` table or a `LAYER` of which every example has a copy, and whose axis 0 is now `axis`.

    `vmap` makes these of whatever a mapped branch uses.
    """

    of: Kind
    axis: int

    def in_iteration(self) -> Kind | None:
        return PLAIN if self.axis == 0 else None

    def in_mapped_branch(self) -> Kind:
        return self


def _made(kind: Kind) -> Value:
    return FOLLOWED._replace(kind=kind)


def _after_arithmetic(eqn: Any, values: Sequence[Value], result: Any, axes: Sequence[Axes]) -> Kind:
    moving = [i for i, value in enumerate(values) if value.number]
    first = moving[0]
    is_shifted = primitives.is_sum(eqn) and len(moving) == 1 and eqn.invars[first].aval.shape == result.shape
    if is_shifted and values[first].kind is Table.WHOLE:
        return Table.WHOLE  # a constant was added, as in a straight-through estimator
    # An operand that is no table may be a gain that all slices share. If it has slices of its own, it may
    # hold rows that were looked up, which PyTorch lists even if a later scan skips them.
    has_other_slices = any(values[i].kind is PLAIN and 0 in axes[i] for i in moving)
    keeps_slices = any(values[i].kind is not PLAIN and axes[i][:1] not in ((), (None,)) for i in moving)
    return Table.DERIVED if keeps_slices and not has_other_slices else PLAIN


def _gather_step(eqn: Any, shard: Value, names: tuple[Any, ...], axis: int, is_new: bool) -> Made:
    """FSDP gathers a stack's shards before it uses them, and the result is as much a stack as they are."""
    shape = eqn.invars[0].aval.shape
    axes = tuple(old_axis + (is_new and old_axis >= axis) for old_axis in range(len(shape)))
    step = steps.Gathered(
        operands=(shard.number,), axes=(axes,), names=names, axis=axis, length=1 if is_new else shape[axis]
    )
    keeps_rows = not isinstance(shard.kind, Copies) and (axis > 0 or not is_new)
    return step, [_made(shard.kind if keeps_rows else Table.DERIVED)]


def _view_step(eqn: Any, value: Value, axes: tuple[Axes, ...], result: Any) -> Made:
    kind = _viewed(value.kind, eqn.invars[0].aval, axes[0], result)
    fields: dict[str, Any] = {"operands": (value.number,), "axes": axes, "is_view": True}
    step = Step(**fields)
    if value.kind is Table.WHOLE and isinstance(kind, Copies):
        step = steps.Copy(**fields, length=eqn.invars[0].aval.shape[0])
    elif kind is Table.DERIVED and (shapes := rearrangements.reshaped_shapes(eqn, result)):
        step = steps.Reshaped(**fields, shapes=shapes)
    return step, [value._replace(kind=kind)]


def _viewed(kind: Kind, operand: Any, axes: Axes, result: Any) -> Kind:
    if isinstance(kind, Copies):
        axis = axes[kind.axis]
        return Table.DERIVED if axis is None else Copies(kind.of, axis)
    if kind in (Table.WHOLE, Table.LAYER) and axes and axes[0] and result.ndim > len(axes):
        return Copies(kind, axes[0])
    if operand.size != result.size:
        return Table.DERIVED
    if axes[:1] == (0,):
        return kind
    is_one_slice = axes[:2] == (None, 0) and operand.shape[0] == 1
    return Table.LAYER if is_one_slice else Table.DERIVED


def _experts_step(eqn: Any, values: Sequence[Value]) -> Made | None:
    if lookups.expert_axis(eqn) is None or values[1].kind is PLAIN:
        return None
    return steps.Experts(operands=(values[0].number, values[1].number), notes=1), [FOLLOWED]


def _lookup_step(eqn: Any, array: Value, types: Sequence[Any], axes: tuple[Axes, ...]) -> Made | None:
    """The step of an equation that reads only some rows or slices of its first operand."""
    if array.kind is PLAIN or not (shape := eqn.invars[0].aval.shape):
        return None
    is_copied, operands = isinstance(array.kind, Copies), (array.number,)
    table, axis = (array.kind.of, array.kind.axis) if isinstance(array.kind, Copies) else (array.kind, 0)
    if lookups.unstacks_rows(eqn) and not is_copied:
        return steps.Unstack(operands=operands), [_made(Table.LAYER)] * len(types)
    lookup = lookups.lookup_kind(eqn, axis)
    # Within a layer, one half of a fused matrix or one element of a vector is no expert.
    chooses_experts = table is Table.LAYER and lookup != "fixed" and len(shape) > axis + 1
    if lookup is None or not (table is Table.WHOLE or chooses_experts):
        return None
    if is_copied:
        in_copies = steps.LookupInCopies(
            operands=operands, axes=axes[:1], length=shape[axis], axis=axis, notes=1
        )
        return in_copies, [FOLLOWED]
    is_window = lookup != "gather" and types[0].shape[1:] == shape[1:]
    step = steps.Lookup(operands=operands, length=shape[0], is_window=is_window, notes=1)
    return step, [_made(table if is_window else PLAIN)]
