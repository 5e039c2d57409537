"""The equations that put runs of an array's slices in other places, such as `rev` and `concatenate`."""

import itertools
from typing import Any, NamedTuple

from functional_optim.jax_compat.axes import Axes


class Run(NamedTuple):
    """Along the result's `axis`, the indices `target` hold the indices `source` of an operand's `length`."""

    axis: int
    target: range
    source: range
    length: int


class Move(NamedTuple):
    """Where an `operand` goes in a `result`. `axes` has the result's axis for each of the operand's."""

    operand: int
    result: int
    axes: Axes
    runs: tuple[Run, ...]


def moves_of(eqn: Any) -> tuple[Move, ...]:
    """The moves of an equation that only rearranges slices, and none for any other or for symbolic sizes."""
    shapes = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
    if not all(isinstance(size, int) for shape in shapes for size in shape):
        return ()
    params, shape = eqn.params, shapes[0]

    def move(*runs: Run, operand: int = 0, result: int = 0) -> Move:
        return Move(operand, result, tuple(range(len(shape))), runs)

    def all_of(axis: int, target: range) -> Run:
        return Run(axis, target, range(len(target)), len(target))

    def part_of(axis: int, source: range) -> Run:
        return Run(axis, range(len(source)), source, shape[axis])

    match eqn.primitive.name:
        case "rev":
            return (move(*(part_of(axis, range(shape[axis])[::-1]) for axis in params["dimensions"])),)
        case "slice":
            strides = params["strides"] or [1] * len(shape)
            sources = map(range, params["start_indices"], params["limit_indices"], strides)
            return (move(*itertools.starmap(part_of, enumerate(sources))),)
        case "split":
            parts = _end_to_end(params["sizes"])
            return tuple(move(part_of(params["axis"], part), result=i) for i, part in enumerate(parts))
        case "concatenate":
            axis = params["dimension"]
            targets = _end_to_end([its_shape[axis] for its_shape in shapes])
            return tuple(move(all_of(axis, target), operand=i) for i, target in enumerate(targets))
        case "tile":
            copies = [_end_to_end([size] * count) for size, count in zip(shape, params["reps"], strict=True)]
            return tuple(
                move(*itertools.starmap(all_of, enumerate(copy))) for copy in itertools.product(*copies)
            )
        case "stack":
            axis = params["axis"]
            axes = tuple(old if old < axis else old + 1 for old in range(len(shape)))
            return tuple(Move(i, 0, axes, (all_of(axis, range(i, i + 1)),)) for i in range(len(shapes)))
    return ()


def _end_to_end(sizes: Any) -> list[range]:
    ends = itertools.accumulate(map(int, sizes), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def reshaped_shapes(eqn: Any, result: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shapes before and after a `reshape` that keeps the order of some elements, if they are constant."""
    if eqn.primitive.name != "reshape" or eqn.params["dimensions"] is not None:
        return None
    before, after = eqn.invars[0].aval.shape, result.shape
    is_plain = all(isinstance(size, int) and size > 0 for size in (*before, *after))
    return (before, after) if is_plain else None
