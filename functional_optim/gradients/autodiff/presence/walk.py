"""The walk that follows the notes, and so computes flags at run time."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.gradients.autodiff.presence import flags, plans
from functional_optim.gradients.autodiff.presence.flags import Flag
from functional_optim.gradients.autodiff.presence.plans import Plan
from functional_optim.gradients.autodiff.presence.reach import Outline, Reach, each, with_carry
from functional_optim.jax_compat.mesh_axes import as_varying, varying_axes
from functional_optim.jax_compat.nesting import Work, finish


class Walk(Outline):
    """The same walk as `outline`'s, with arrays where that has `Unknown`.

    `axes` are the named axes along which a gradient may come from another device. `stand_ins` has the axis of
    a `vmap` for each axis of the `shard_map`s that the walk is in.
    """

    def __init__(self, outline: Outline, axes: tuple[Any, ...], stand_ins: Mapping[Any, Any] = {}) -> None:
        super().__init__()
        self.outline, self.axes, self.stand_ins = outline, axes, stand_ins

    def body(self, plan: Plan, outputs: Sequence[Reach], notes: Sequence[Any] = ()) -> Work[list[Reach]]:
        return (yield from self.steps(plan, outputs, notes))

    def nested(self, step: plans.Nested, results: list[Reach], notes: Sequence[Any]) -> Work[list[Reach]]:
        """Keeps what the outline knows for certain, so that the two walks agree on every kind."""
        outlines = yield self.outline.nested(step, [each(flags.outline, reach) for reach in results], ())
        if all(isinstance(flag, bool) for reach in outlines for flag in reach):
            return outlines
        walked = yield from super().nested(step, results, notes)

        def known_or_walked(known: Flag, walked: Flag) -> Flag:
            return known if isinstance(known, bool) else walked

        return [each(known_or_walked, *pair) for pair in zip(outlines, walked, strict=True)]

    def taken(self, step: plans.Branch, *notes: Any) -> Callable[[int], Any]:
        # One comparison for all branches. On a CPU, XLA would give each scalar one a kernel of its own.
        is_taken = notes[0] == jnp.arange(len(step.bodies), dtype=notes[0].dtype)
        return functools.cache(is_taken.__getitem__)

    def across_devices(self, flag: Flag) -> Flag:
        return flags.on_any_device(flags.whole(flag), self.axes)

    def gate(self, step: plans.Gate, flag: Flag, *notes: Any) -> Flag:
        return flags.only_if(flag, flags.moved(notes[0], step.examples))

    def part(self, step: plans.Part, results: Sequence[Flag], notes: Sequence[Any]) -> list[Flag]:
        return step.follow(results, notes, self.stand_ins)

    def loop(self, step: plans.Loop, results: list[Reach], notes: Sequence[Any]) -> Work[list[Reach]]:
        """Goes back through the iterations in a scan of its own, unless they do not depend on each other."""
        carry = [results[result] for _, result in step.carried]
        # As after `torch.stack`, the output of every iteration is reached if that of any is.
        outputs = with_carry(step, [each(_of_any_slice, reach) for reach in results], carry)
        if step.length is None:  # no gradient passes through a while loop, and it has no notes
            reach = each(
                lambda *of_results: functools.reduce(flags.either, map(flags.whole, of_results)), *results
            )
            return [reach] * len(step.operands)
        if step.length == 0:
            given = {operand: reach for (operand, _), reach in zip(step.carried, carry, strict=True)}
            return [given.get(i, Reach()) for i in range(len(step.operands))]
        if not step.notes:
            inputs = yield self.body(step.bodies[0], outputs)
            pairs = zip(_flat([inputs[operand] for operand, _ in step.carried]), _flat(carry), strict=True)
            if all(before is after for before, after in pairs):  # every iteration does the same
                sliced = [each(_of_every_slice, reach) for reach in inputs[step.first_sliced :]]
                return inputs[: step.first_sliced] + sliced
        carries, _ = yield from self.outline.iterations(step, outputs)
        history = zip(*map(_flat, carries), strict=True)
        changing = [i for i, over_time in enumerate(history) if set(over_time) not in ({False}, {True})]
        first, stacked = self._scan(step, outputs, changing, notes)
        operands = [
            each(functools.partial(_over_iterations, step, i), by_iteration)
            for i, by_iteration in enumerate(stacked)
        ]
        for (operand, _), reach in zip(step.carried, first, strict=True):
            operands[operand] = reach
        return operands

    def _scan(
        self, step: plans.Loop, outputs: list[Reach], changing: list[int], notes: Sequence[Any]
    ) -> tuple[list[Reach], list[Reach]]:
        """The reach of the first carry, and that of the body's inputs in each iteration.

        `changing` has the positions, among the flags of the carry, of those that need an array.
        """
        last = _flat([outputs[result] for _, result in step.carried])

        def carry_of(arrays: Sequence[Any]) -> list[Reach]:
            given = dict(zip(changing, arrays, strict=True))
            carried_flags = [given.get(i, flag) for i, flag in enumerate(last)]
            return list(map(Reach, carried_flags[::2], carried_flags[1::2]))

        def iteration(arrays: Sequence[Any], notes: Sequence[Any]) -> tuple[list[Any], list[Reach]]:
            inputs = finish(self.body(step.bodies[0], with_carry(step, outputs, carry_of(arrays)), notes))
            carried = _flat([inputs[operand] for operand, _ in step.carried])
            return [jnp.asarray(carried[i]) for i in changing], [each(_traceable, reach) for reach in inputs]

        if not changing and notes:
            return carry_of([]), jax.vmap(lambda notes: iteration([], notes)[1])(notes)

        # A carry keeps its type, so it starts with every axis along which it will come to vary.
        arrays = [jnp.asarray(last[i]) for i in changing]
        axes = frozenset().union(*(varying_axes(jax.typeof(x)) for x in jax.tree.leaves((outputs, notes))))
        shapes = [array.shape for array in arrays]

        def typed(arrays: Sequence[Any]) -> list[Any]:
            return [as_varying(flags.widened(*pair), axes) for pair in zip(arrays, shapes, strict=True)]

        may_widen = plans.Gate in step.bodies[0].step_types or any(map(jnp.ndim, jax.tree.leaves(outputs)))
        while may_widen:
            after, _ = jax.eval_shape(iteration, typed(arrays), [note[0] for note in notes])
            wider = [flags.widest(shape, new.shape) for shape, new in zip(shapes, after, strict=True)]
            may_widen, shapes = wider != shapes, wider

        def back(arrays: Sequence[Any], slices: Any) -> Any:
            before, inputs = iteration(arrays, slices[0])
            return typed(before), inputs

        # `lax.scan` takes a symbolic length only from an operand, and there may be no notes.
        slices = list(notes), jnp.zeros((step.length, 0), bool)
        first, stacked = jax.lax.scan(back, typed(arrays), slices, reverse=not step.reverse)
        return carry_of(first), stacked

    def shard_map(
        self, step: plans.ShardMap, results: list[Reach], notes: Sequence[Any]
    ) -> Work[list[Reach]]:
        """Walks the body once for each device, under a `vmap` for each of the mesh's axes."""
        if not notes and not any(kind.differs_by_device for kind in step.bodies[0].step_types):
            return (yield self.body(step.bodies[0], results))
        names = {axis: f"{axis} at depth {len(self.axes)}" for axis, _ in step.devices}
        inside = Walk(self.outline, (*self.axes, *names.values()), {**self.stand_ins, **names})

        def on_one(notes: Sequence[Any]) -> list[Reach]:
            return [each(_traceable, reach) for reach in finish(inside.body(step.bodies[0], results, notes))]

        on_all, grid = on_one, [size for _, size in step.devices]
        for axis, size in reversed(step.devices):
            on_all = jax.vmap(on_all, axis_name=names[axis], axis_size=size)
        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        if explicit:  # JAX may fail to map a collective there
            on_all = jax.sharding.auto_axes(on_all, axes=explicit, out_sharding=jax.P())
        by_axis = on_all([note.reshape(*grid, *note.shape[1:]) for note in notes])
        stacked = jax.tree.map(lambda flag: jax.lax.collapse(flag, 0, len(grid)), by_axis)
        return [
            each(functools.partial(_over_devices, step, position), by_device)
            for position, by_device in enumerate(stacked)
        ]


def _flat(reaches: Sequence[Reach]) -> list[Flag]:
    return list(itertools.chain.from_iterable(reaches))


def _traceable(flag: Flag) -> Any:
    """A flag as the result of a `scan` or a `vmap`, which would turn `False` into an array."""
    if flag is False:
        return None
    return jnp.asarray(flag) if flag is True else flag


def _of_any_slice(flag: Flag) -> Flag:
    return flags.moved(flag, tuple(range(1, jnp.ndim(flag))))


def _of_every_slice(flag: Flag) -> Flag:
    return flag[None] if jnp.ndim(flag) else flag


def _over_iterations(step: plans.Loop, position: int, stacked: Any) -> Flag:
    """The flag of a loop's operand, from its flag in each iteration."""
    if stacked is None:
        return False
    if position in step.tables:  # this is how a layer that was dropped comes to be absent
        return jax.vmap(flags.as_array)(stacked)
    return _of_every_slice(flags.in_any(stacked)) if position >= step.first_sliced else flags.in_any(stacked)


def _over_devices(step: plans.ShardMap, position: int, stacked: Any) -> Flag:
    """The flag of an operand of a `shard_map`, from the flag of each device's block."""
    if stacked is None:
        return False
    join = step.blocks[position]
    return flags.whole(stacked) if join is None else join(stacked, dict(step.devices))
