"""Which axes of an operand an equation keeps apart, so that index i of the result needs only index i of it.

A primitive that is not listed here keeps none. That is always safe: it can only merge flags.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

Axes: TypeAlias = tuple[int | None, ...]
"""For each axis of an operand, the axis of the result that it becomes, or `None`."""

_ELEMENTWISE = """abs acos acosh add add_any asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh device_put digamma div erf erf_inv erfc exp exp2 expm1 floor imag
    integer_pow lgamma log log1p logistic max min mul name neg one_minus_square pow pvary real
    reduce_precision rem reshard round rsqrt select_n sharding_constraint sign sin sinh sqrt square stage
    stop_gradient sub tan tanh"""
# These change only the axes whose size they change, apart from those that `_mixed` finds.
_IN_PLACE = """concatenate cumlogsumexp cummax cummin cumprod cumsum dynamic_slice dynamic_update_slice fft
    pad reduce_window reduce_window_max reduce_window_min reduce_window_sum rev slice sort split tile top_k"""
_SAME_ORDER = frozenset(_ELEMENTWISE.split() + _IN_PLACE.split())
_REDUCTIONS = frozenset({"reduce_max", "reduce_min", "reduce_prod", "reduce_sum"})


def kept_axes(eqn: Any, result: Any) -> tuple[Axes, ...]:
    """The `Axes` of each operand, for an equation whose results all have the rank of the type `result`."""
    after = getattr(result, "shape", ())
    by_operand = []
    for position, atom in enumerate(eqn.invars):
        before = getattr(atom.aval, "shape", ())
        pairs = _pairs(eqn, position, before, after) if before and after else {}
        kept = {axis: int(to) for axis, to in pairs.items() if before[axis] == after[to]}
        by_operand.append(tuple(map(kept.get, range(len(before)))))
    return tuple(by_operand)


def _pairs(eqn: Any, position: int, before: Sequence[int], after: Sequence[int]) -> dict[int, int]:
    name, params, axes = eqn.primitive.name, eqn.params, range(len(before))
    if name in _SAME_ORDER and len(before) == len(after):
        return {axis: axis for axis in axes if axis not in _mixed(name, params, axes)}
    if name in _REDUCTIONS:
        return _in_order(axes, params["axes"])
    match name:
        case "broadcast_in_dim" if position == 0:
            return dict(enumerate(params["broadcast_dimensions"]))
        case "transpose":
            return {axis: to for to, axis in enumerate(params["permutation"])}
        case "squeeze":
            return _in_order(axes, params["dimensions"])
        case "unstack":
            return _in_order(axes, [params["axis"]])
        case "stack":
            return {axis: axis + (axis >= params["axis"]) for axis in axes}
        case "reshape" if position == 0 and params["dimensions"] is None:
            return _reshaped(before, after)
        case "conv_general_dilated" if position == 0:
            return _convolved(params)
        case "dot_general":
            return _multiplied(eqn, position)
        case "gather" if position == 0:
            return _gathered(params["dimension_numbers"], len(before), len(after))
    return {}


def _mixed(name: str, params: dict[str, Any], axes: range) -> Sequence[int]:
    if name.startswith("reduce_window"):
        windows = zip(params["window_dimensions"], params["window_strides"], params["padding"], strict=True)
        return [axis for axis, window in enumerate(windows) if window != (1, 1, (0, 0))]
    if name == "fft":
        return axes[-len(params["fft_lengths"]) :]
    if name == "sort":
        return [params["dimension"]]
    if name == "pad":
        return [axis for axis, padding in enumerate(params["padding_config"]) if any(padding)]
    if name in ("split", "top_k") or name.startswith("cum"):
        return [params["axis"]]
    return params["dimensions"] if name == "rev" else ()


def _in_order(axes: range, removed: Sequence[int], first: int = 0) -> dict[int, int]:
    kept = [axis for axis in axes if axis not in removed]
    return {axis: to for to, axis in enumerate(kept, first)}


def _reshaped(before: Sequence[int], after: Sequence[int]) -> dict[int, int]:
    """An axis survives if it has the same size, and as many elements before it, on both sides."""
    free = {to: (math.prod(after[:to]), size) for to, size in enumerate(after)}
    pairs = {}
    for axis, size in enumerate(before):
        matches = [to for to, place in free.items() if place == (math.prod(before[:axis]), size)]
        if matches:
            pairs[axis] = matches[0]
            del free[matches[0]]
    return pairs


def _convolved(params: dict[str, Any]) -> dict[int, int]:
    """Only the batch axis is kept."""
    numbers = params["dimension_numbers"]
    return {numbers.lhs_spec[0]: numbers.out_spec[0]} if params["batch_group_count"] == 1 else {}


def _multiplied(eqn: Any, position: int) -> dict[int, int]:
    """The result has the batch axes, then the left operand's free axes, then the right one's."""
    contracted, batch = eqn.params["dimension_numbers"]
    first_free = len(batch[0]) if position == 0 else eqn.invars[0].aval.ndim - len(contracted[0])
    axes = range(eqn.invars[position].aval.ndim)
    free = _in_order(axes, [*contracted[position], *batch[position]], first_free)
    return free | {axis: to for to, axis in enumerate(batch[position])}


def _gathered(dims: Any, rank_before: int, rank_after: int) -> dict[int, int]:
    windows = _in_order(range(rank_before), [*dims.collapsed_slice_dims, *dims.operand_batching_dims])
    batch = [axis for axis in range(rank_after) if axis not in dims.offset_dims]
    mapped = zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True)
    whole = {axis: dims.offset_dims[place] for axis, place in windows.items()}
    return whole | {axis: batch[place] for axis, place in mapped}
