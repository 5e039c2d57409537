"""Running a `shard_map` so that the values inside it come out too.

Its devices wait for each other, so its body cannot be followed in Python. It is run whole, and returns each
float as a further result. A scan stacks those of its iterations, and the `shard_map` those of its devices.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.jax_compat.control_flow import Control, control_of, inlined_body, rerun
from functional_optim.jax_compat.jaxprs import bind, context_of, evaluate, is_float_array, is_number_added
from functional_optim.jax_compat.mesh_axes import is_unreduced
from functional_optim.jax_compat.primitives import has_side_effects


class Seen(NamedTuple):
    """The values of one body.

    Attributes:
        floats: Its floating-point inputs and results.
        sums: The two operands wherever one number is added to floats.
        stacked: The values of each scan or `shard_map` in it, which have one more leading axis.
    """

    floats: list[Any]
    sums: list[list[Any]]
    stacked: list["Seen"]


def run_and_see(eqn: Any, operands: Sequence[Any]) -> tuple[list[Any], Seen]:
    """The results of a `shard_map` or a scan, and its body's values."""
    control, (body,) = control_of(eqn)  # type: ignore[misc]
    with context_of(eqn):
        placed = [_placed(operand, atom.aval) for operand, atom in zip(operands, eqn.invars, strict=True)]
        return rerun(control, lambda *inputs: _evaluate(body, inputs), placed)


def _placed(value: Any, aval: Any) -> Any:
    """A value that has been through NumPy has lost the explicit sharding that its type had."""
    is_split = isinstance(aval, jax.core.ShapedArray) and any(aval.sharding.spec)
    return jax.reshard(value, aval.sharding) if is_split else value


def _can_be_returned(value: Any) -> bool:
    return is_float_array(value) and not is_unreduced(jax.typeof(value))


def _evaluate(jaxpr: Any, inputs: Sequence[Any]) -> tuple[list[Any], Seen]:
    seen = Seen(list(filter(_can_be_returned, inputs)), [], [])

    def equation(eqn: Any, operands: list[Any]) -> Sequence[Any]:
        if (body := inlined_body(eqn)) is not None:
            return evaluate(body, operands, equation)
        control, bodies = control_of(eqn) or (None, ())
        if control is not None and (control.manual_axes or (control.kind == "scan" and control.length)):
            results, inner = run_and_see(eqn, operands)
            seen.stacked.append(inner)
        else:
            results = bind(eqn, operands)
        if control is not None and control.kind == "branch" and not control.by_platform:
            for index, branch in enumerate(bodies):
                _see_branch(seen, branch, operands[0] == index, operands[1:])
        seen.floats.extend(filter(_can_be_returned, results))
        if is_number_added(eqn, operands) and all(map(_can_be_returned, operands)):
            seen.sums.append([jnp.asarray(operand) for operand in operands])
        return results

    return evaluate(jaxpr, inputs, equation), seen


def _see_branch(seen: Seen, branch: Any, is_taken: jax.Array, operands: Sequence[Any]) -> None:
    """A `cond` cannot return other values for each branch. So each runs once more, beside it."""
    if has_side_effects(branch):
        return
    _, inner = _evaluate(branch, operands)
    inner = jax.tree.map(lambda value: jnp.where(is_taken, value, 0), inner)
    seen.floats.extend(inner.floats)
    seen.sums.extend(inner.sums)
    seen.stacked.extend(inner.stacked)


def floats_in(seen: Seen, control: Control, depth: int = 0) -> Iterator[np.ndarray]:
    """Each value with the blocks of all devices: for every iteration, and stacked over the iterations."""
    for value in seen.floats:
        for array in _without_copies(np.asarray(value), control):
            by_iteration = np.moveaxis(array, 0, depth)
            for level in range(depth):
                yield from (by_iteration[index] for index in np.ndindex(by_iteration.shape[:level]))
            for index in np.ndindex(by_iteration.shape[:depth]):
                yield from _joined(by_iteration[index])
    for inner in seen.stacked:
        yield from floats_in(inner, control, depth + 1)


def _joined(blocks: np.ndarray) -> list[np.ndarray]:
    """Nothing says along which axis a value is split, so its blocks are joined along each."""
    if len(blocks) == 1:
        return [blocks[0]]
    return [np.concatenate(blocks, axis) for axis in range(blocks.ndim - 1)] or [blocks]


def _without_copies(blocks: np.ndarray, control: Control) -> list[np.ndarray]:
    """The devices' blocks; and if those along some mesh axes are all equal, also one of each."""
    grid = blocks.reshape(*(size for _, size in control.devices), *blocks.shape[1:])
    for axis in range(len(control.devices)):
        first = grid.take([0], axis)
        if (grid == first).all():
            grid = first
    if grid.size == blocks.size:
        return [blocks]
    return [blocks, grid.reshape(-1, *blocks.shape[1:])]


def sums_in(seen: Seen, depth: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The operands of each addition in each iteration. A number that all devices share is given once."""
    for operands in seen.sums:
        first, second = (np.moveaxis(np.asarray(operand), 0, depth) for operand in operands)
        for iteration in np.ndindex(first.shape[:depth]):
            yield _once(first[iteration]), _once(second[iteration])
    for inner in seen.stacked:
        yield from sums_in(inner, depth + 1)


def _once(blocks: np.ndarray) -> np.ndarray:
    return blocks[:1] if (blocks == blocks[:1]).all() else blocks
