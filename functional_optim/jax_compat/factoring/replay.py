"""Running the jaxpr of one example's gradient, with the factors of each value beside it.

Every equation runs as it was traced, so a value whose factors are lost, or were never found, is still there.
The caller picks a value or its factors, and drops the code that only the other needs.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from functional_optim.jax_compat import cpu_windows, ragged, sharded_convolution
from functional_optim.jax_compat.control_flow import Control, control_of, rerun, rerun_branch, scan_trees
from functional_optim.jax_compat.factoring import blocks
from functional_optim.jax_compat.factoring.blocks import ZERO, Factored
from functional_optim.jax_compat.factoring.explicit_axes import BatchAxes, gathered_over, run_equation
from functional_optim.jax_compat.factoring.rules import factored_results, is_real
from functional_optim.jax_compat.jaxprs import bind, context_of, evaluate, is_literal
from functional_optim.jax_compat.primitives import role_of


class Value(NamedTuple):
    """An array, its factors if it has any, and whether it may depend on the example."""

    array: Any
    factored: Factored | None = None
    varies: bool = False


def replay(jaxpr: Any, inputs: Sequence[Value], batch_axes: BatchAxes) -> list[Value]:
    """Evaluates a jaxpr under a `vmap` over examples, which the explicit mesh axes `batch_axes` split."""

    def run(eqn: Any, operands: list[Any]) -> list[Value]:
        values = [
            _as_value(operand, is_literal(atom)) for atom, operand in zip(eqn.invars, operands, strict=True)
        ]
        control, bodies = control_of(eqn) or (None, ())
        if control is None:
            return _apply(eqn, values, batch_axes)
        with context_of(eqn):  # inside `auto_axes`, every operation needs that mesh
            if control.name == "shard_map" and ragged.is_within(eqn):
                return _per_device(control, bodies[0], values)
            if control.kind == "branch":
                return _branch(control, bodies, values, batch_axes)
            if control.is_plain_call:
                return _call(control, bodies[0], values, batch_axes)
            if control.kind == "scan" and isinstance(control.length, int) and control.length:
                return _scan(control, bodies[0], values, batch_axes)
        return _apply(eqn, values, batch_axes)

    return [_as_value(result, False) for result in evaluate(jaxpr, inputs, run)]


def _as_value(operand: Any, is_written_out: bool) -> Value:
    """A jaxpr's literals and constants come as they are."""
    if isinstance(operand, Value):
        return operand
    is_zero = is_written_out and is_real(jax.typeof(operand)) and not np.any(operand)
    return Value(operand, ZERO if is_zero else None)


def _apply(eqn: Any, values: Sequence[Value], batch_axes: BatchAxes) -> list[Value]:
    operands, varies = [value.array for value in values], [value.varies for value in values]
    if any(varies) and ragged.is_within(eqn):  # as in a `while_loop`, which is not replayed
        one_by_one = jax.custom_batching.sequential_vmap(lambda *operands: bind(eqn, operands))
        return [Value(result, None, True) for result in one_by_one(*operands)]
    if role_of(eqn) in ("jvp", "vjp", "wrapper"):  # its jaxpr needs the types that it was traced with
        return [Value(result, None, any(varies)) for result in bind(eqn, operands)]
    equivalent = ragged.equivalent(eqn) if any(varies) else None
    if all(is_real(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
        equivalent = cpu_windows.equivalent(eqn, varies)
    if eqn.primitive.name == "conv_general_dilated" and all(varies) and all(map(np.size, operands)):
        equivalent = sharded_convolution.equivalent(eqn, equivalent)

    def run(params: dict[str, Any], operands: Sequence[Any], known: Any) -> tuple[list[Any], Any]:
        if equivalent is None:
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
        else:
            results = equivalent(*operands)
        results = list(results) if eqn.primitive.multiple_results else [results]
        return results, factored_results(eqn, operands, known)

    known = [value.factored for value in values]
    results, factored = run_equation(eqn, run, operands, known, batch_axes if any(varies) else frozenset())
    return [Value(result, factors, any(varies)) for result, factors in zip(results, factored, strict=True)]


def _with_arrays(values: Sequence[Value], arrays: Sequence[Any]) -> list[Value]:
    return [value._replace(array=array) for value, array in zip(values, arrays, strict=True)]


def _call(control: Control, body: Any, values: Sequence[Value], batch_axes: BatchAxes) -> list[Value]:
    varies: list[bool] = []  # `rerun` would turn these into arrays, so they leave the body this way

    def run(*arrays: Any) -> tuple[list[Any], Any]:
        results = replay(body, _with_arrays(values, arrays), batch_axes)
        varies[:] = [result.varies for result in results]
        return [result.array for result in results], [result.factored for result in results]

    arrays, factored = rerun(control, run, [value.array for value in values])
    return list(map(Value, arrays, factored, varies))


def _per_device(control: Control, body: Any, values: Sequence[Value]) -> list[Value]:
    """Replays a `shard_map` for the sake of its equivalents. No factors leave it, as they are one shard's."""

    def run(*blocks: Any) -> tuple[list[Any], None]:
        inputs = [Value(block, None, value.varies) for block, value in zip(blocks, values, strict=True)]
        return [result.array for result in replay(body, inputs, frozenset())], None

    arrays, _ = rerun(control, run, [value.array for value in values])
    varies = any(value.varies for value in values)
    return [Value(array, None, varies) for array in arrays]


def _branch(
    control: Control, bodies: Sequence[Any], values: Sequence[Value], batch_axes: BatchAxes
) -> list[Value]:
    """No factors leave a branch, since another one would have others."""
    varies = any(value.varies for value in values)

    def run(body: Any) -> list[Any]:
        arrays = [result.array for result in replay(body, values[1:], batch_axes)]
        return [gathered_over(array, batch_axes) for array in arrays]

    results = rerun_branch(control, [functools.partial(run, body) for body in bodies], values[0].array)
    return [Value(result, None, varies) for result in results]


def _scan(control: Control, body: Any, values: Sequence[Value], batch_axes: BatchAxes) -> list[Value]:
    """The scan stacks the factors of its results, and of what each iteration adds to a carry."""
    first, end = control.consts, control.consts + control.carry
    starts, sliced = values[first:end], values[end:]
    varies = any(value.varies for value in values)
    # An outer scan's carry must not be taken for one of this scan's.
    consts = [value._replace(factored=blocks.unless_carried(value.factored)) for value in values[:first]]

    def iteration(carry: list[Any], slices: list[Any]) -> Any:
        carried = [
            Value(array, None if start.factored is None else Factored(carried=i), varies)
            for i, (start, array) in enumerate(zip(starts, carry, strict=True))
        ]
        inputs = [Value(array, None, value.varies) for value, array in zip(sliced, slices, strict=True)]
        results = replay(body, [*consts, *carried, *inputs], batch_axes)
        next_carry, outputs = results[: control.carry], results[control.carry :]
        added = [_added_to(i, result.factored) for i, result in enumerate(next_carry)]
        factored = [blocks.unless_carried(output.factored) for output in outputs]
        arrays = [gathered_over(result.array, batch_axes) for result in next_carry]
        return arrays, ([output.array for output in outputs], factored, added)

    carry = [gathered_over(start.array, batch_axes) for start in starts]
    carry, (outputs, factored, added) = scan_trees(
        control, iteration, carry, [value.array for value in sliced]
    )
    totals = [
        _total(start.factored, factors, control.length) for start, factors in zip(starts, added, strict=True)
    ]
    stacks = [None if factors is None else blocks.stacked(factors, control.length) for factors in factored]
    return [
        Value(array, factors, varies) for array, factors in zip(carry + outputs, totals + stacks, strict=True)
    ]


def _added_to(position: int, result: Factored | None) -> Factored | None:
    """What an iteration adds to a carry, if it does nothing else to it."""
    return Factored(result.blocks) if result is not None and result.carried == position else None


def _total(start: Factored | None, added: Factored | None, length: int) -> Factored | None:
    if start is None or added is None:
        return None
    total = blocks.summed(blocks.stacked(added, length), length)
    if total is None or (total.blocks and not blocks.is_smaller(total)):
        return None  # a long loop had better carry the sum
    return blocks.added(start, total)
