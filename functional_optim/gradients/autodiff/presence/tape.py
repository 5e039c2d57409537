"""Recording the `Plan` of a loss while JAX differentiates it. The loss runs once, as under `jax.grad`."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.gradients.autodiff.presence import missing_derivatives, notes, plans
from functional_optim.gradients.autodiff.presence.custom_rules import BackwardRule
from functional_optim.gradients.autodiff.presence.planner import Planner, shard_map_step
from functional_optim.gradients.autodiff.presence.plans import PLAIN, Kind, Plan, Step, Value
from functional_optim.gradients.autodiff.presence.reach import Outline, Reach
from functional_optim.jax_compat.control_flow import Control, rerun
from functional_optim.jax_compat.interception import Operation, differentiation, has_tangent, without_tangent
from functional_optim.jax_compat.jaxprs import carries_gradient, constants_within
from functional_optim.jax_compat.lookups import array_being_indexed
from functional_optim.jax_compat.nesting import finish
from functional_optim.jax_compat.primitives import collective_axes, is_ref


class Tape:
    """The `Observer` of a loss. Create it inside `jax.vjp`, from the values that are differentiated.

    Values are recognised by their `id`, because the result of a function whose slope is zero, such as
    `round`, may be a plain array rather than a tracer.

    Args:
        inputs: The values.
        kinds: Those of the tables among them, under their positions.
        switch_for: Chooses how to run the branches within a step.

    Attributes:
        axes: The named axes that are bound outside the loss, and over which it has a collective.
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        kinds: Mapping[int, Kind] = {},
        switch_for: Callable[[Step], notes.Switch] = lambda _: notes.plain_switch,
    ) -> None:
        self.axes: frozenset[Any] = frozenset()
        self._switch_for, self._differentiation = switch_for, differentiation()
        self._planner, self._counter = Planner(), itertools.count()
        self._keys: dict[int, tuple[Callable[[], Any], int]] = {}
        self._notes: dict[int, list[Any]] = {}  # under the position of their step
        self._refs: set[int] = set()
        self._follows_plain_arrays = False
        self._unread_empties: dict[int, None] = {}  # their keys
        self._blocked: dict[int, Exception] = {}  # the operands that lost their tangents, and JAX's errors
        self._inputs = tuple(
            self._planner.follow(self._key(value), kinds.get(i, PLAIN)) for i, value in enumerate(inputs)
        )

    def result(self, loss: Any, aux: Sequence[Any] = ()) -> tuple[Plan, list[Any]]:
        """The plan that ends in `loss`, and its notes. Raises if the loss needs a missing derivative."""
        self._operand_keys(aux)
        outputs = [self._with_unread_empties(self._operand_keys([loss])[0])]
        if self._blocked:
            plan = self._planner.plan(list(self._blocked), outputs)
            reaches = finish(Outline(asks_rules=False).body(plan, [Reach(served=True)]))
            for error, reach in zip(self._blocked.values(), reaches, strict=True):
                if reach.served is not False:
                    raise error
        plan = self._planner.plan(self._inputs, outputs)
        return plan, self._notes_of(plan)

    def _with_unread_empties(self, loss: int) -> Value:
        """The loss, as a function also of every empty array that was made from the parameters and not read.

        JAX skips operations on empty arrays without a trace, such as the `segment_sum` of empty bags. PyTorch
        runs them, and so gives zeros to whatever the empty array came from.
        """
        known = self._planner.known
        empties = [known(key).number for key in self._unread_empties if known(key).number]
        if not empties:
            return known(loss)
        total = self._planner.follow(next(self._counter))
        self._planner.steps.append(Step(operands=(known(loss).number, *empties), results=(total,)))
        return Value(total)

    def operation(self, operation: Operation, operands: Sequence[Any], run: Callable[..., Any]) -> list[Any]:
        """Runs an operation, and records it.

        An operation without a derivative is an error only if the loss depends on it, which is not known yet.
        So it runs again without the tangents that flow into it, and `result` decides.
        """
        try:
            return self._record(operation, operands, run)
        except missing_derivatives.NO_DERIVATIVE as error:
            marks = missing_derivatives.blocked_operands(operation)
            blocked = [i for i, operand in enumerate(operands) if marks[i] and self._has_tangent(operand)]
            if not blocked:
                raise
            source, operands = operands[blocked[0]], list(operands)
            for i in blocked:
                operands[i] = jnp.copy(without_tangent(operands[i]))  # a copy has an id of its own
                self._blocked[self._planner.follow(self._key(operands[i]))] = error
        results = self._record(operation, operands, run)
        # Outside jit the results are plain arrays now, which an inner jit could close over unrecorded.
        for i, result in enumerate(results):
            if self._known(result).number and not self._has_tangent(result):
                results[i] = missing_derivatives.with_dummy_tangent(result, source)
                self.alias([result], [results[i]])
        return results

    def _record(self, operation: Operation, operands: Sequence[Any], run: Callable[..., Any]) -> list[Any]:
        self.axes |= collective_axes(operation)
        keys = self._operand_keys(operands)
        begun = finish(self._planner.begin(operation, keys, operands))
        new_notes = None
        if begun and notes.is_rerun(begun):
            results, new_notes = notes.run_noting(operation, begun, operands, self._switch_for(begun))
        elif isinstance(begun, plans.Rule) and isinstance(begun.rule, BackwardRule):
            can_be_watched = any(map(self._has_tangent, operands)) and not self._refs_among(operands)
            results = run(begun.rule.watch(operands) if can_be_watched else operands)
        else:
            results = run(operands)
        results = list(map(self._distinct, results))
        step = self._planner.end(operation, keys, begun, self._result_types(results))
        if step.notes:
            new_notes = (
                notes.notes_beside(operation, step, operands, results) if new_notes is None else new_notes
            )
            self._notes[len(self._planner.steps) - 1] = new_notes
        if isinstance(step, plans.StandIn):  # its jaxpr may close over tracers, which a plan must not keep
            self._planner.steps[-1] = dataclasses.replace(step, jaxpr=None)
        self._refs_among([*operands, *results])
        self._link_unseen_sources(operation, results)
        for result in results:
            if self._has_tangent(result):  # JAX also gives tangents to results that depend on no parameter
                self._planner.follow(self._key(result))
            elif self._known(result).number and not isinstance(result, jax.core.Tracer):
                self._follows_plain_arrays = True
            if 0 in getattr(result, "shape", ()):
                self._unread_empties[self._key(result)] = None
        return results

    def _link_unseen_sources(self, operation: Operation, results: Sequence[Any]) -> None:
        """Records what the results were made from, if JAX did not pass that as an operand."""
        floats = [result for result in results if carries_gradient(jax.typeof(result))]
        # Outside jit, the result of `round` is a plain array, which an inner jit keeps as a constant.
        constants = constants_within(operation) if self._follows_plain_arrays else ()
        if numbers := tuple(number for each in constants if (number := self._known(each).number)):
            self._append(Step(operands=numbers), floats)
        if len(floats) == 1 and 0 in getattr(floats[0], "shape", ()) and not self._known(floats[0]).number:
            array = array_being_indexed()
            if array is not None and (known := self._known(array)).number:
                self._append(known.kind.empty_lookup(known.number, jax.typeof(array)), floats)

    def _append(self, step: Step, results: Sequence[Any]) -> None:
        numbers = tuple(self._planner.follow(self._key(result)) for result in results)
        self._planner.steps.append(dataclasses.replace(step, results=numbers))

    def alias(self, values: Sequence[Any], copies: Sequence[Any]) -> None:
        """Records that `copies` stand for `values`."""
        for key, copy in zip(self._operand_keys(values), copies, strict=True):
            if 0 in getattr(copy, "shape", ()) and self._planner.known(key).number not in self._inputs:
                self._unread_empties[self._key(copy)] = None
            self._planner.alias(key, self._key(copy))

    def shard_map(self, control: Control, body: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
        """Runs a `shard_map`, and records the steps of its body as a plan of their own."""
        planner, values = self._planner, list(map(self._planner.known, self._operand_keys(operands)))
        outside = planner.steps, self._notes
        recorded: list[Any] = []  # a `shard_map` returns only arrays, so the plan leaves its body this way

        def run(*blocks: Any) -> notes.Noted:
            planner.steps, self._notes = [], {}
            inputs = []
            for value, block in zip(values, blocks, strict=True):
                if value.number == plans.NO_GRADIENT:
                    inputs.append(plans.NO_GRADIENT)
                else:
                    inputs.append(planner.follow(self._key(block), value.kind))
            results = body(*blocks)
            outputs = list(map(planner.known, self._operand_keys(results)))
            captured = _read_from_outside(planner.steps, inputs, outputs)
            given = [*(value.number for value in values), *captured]
            refs = [i for i, number in enumerate(given) if number in self._refs]
            inputs += captured
            plan = planner.plan(inputs, outputs, [inputs[i] for i in refs])
            recorded[:] = plan, captured, [given[i] for i in refs]
            return results, self._notes_of(plan)

        try:
            results, new_notes = rerun(control, run, operands)
        finally:
            planner.steps, self._notes = outside
        plan, captured, refs = recorded
        self.axes -= control.manual_axes
        step = shard_map_step(
            control, plan, [*values, *map(planner.numbered, captured)], list(map(jax.typeof, operands))
        )
        numbers = [
            planner.follow(self._key(result)) if number or self._has_tangent(result) else plans.NO_GRADIENT
            for result, number in zip(results, plan.outputs, strict=False)
        ]
        self._notes[len(planner.steps)] = new_notes
        planner.steps.append(dataclasses.replace(step, results=(*numbers, *refs)))
        return results

    def _notes_of(self, plan: Plan) -> list[Any]:
        return [note for i, step in enumerate(plan.steps) if step.notes for note in self._notes[i]]

    def _has_tangent(self, value: Any) -> bool:
        return has_tangent(value, self._differentiation)

    def _refs_among(self, values: Sequence[Any]) -> set[int]:
        refs = {self._known(value).number for value in values if is_ref(jax.typeof(value))}
        self._refs |= refs
        return refs

    def _distinct(self, result: Any) -> Any:
        """Copies a result that is an already numbered object without a tangent, so that it gets its own `id`.

        `stop_gradient`, for example, returns its argument itself if that has no tangent.
        """
        is_flat = self._known(result).number and not self._has_tangent(result)
        return jnp.copy(result) if is_flat and not is_ref(jax.typeof(result)) else result

    def _result_types(self, results: Sequence[Any]) -> dict[Any, Any]:
        """A result that JAX has only passed through stays what it was, so the step gets an unused key."""
        types = {}
        for result in results:
            is_new = not self._known(result).number and self._key(result) not in types
            types[self._key(result) if is_new else next(self._counter)] = jax.typeof(result)
        return types

    def _known(self, value: Any) -> Value:
        return self._planner.known(self._key(value))

    def _key(self, value: Any) -> int:
        """An integer for an object. An `id` alone would be used again once the object is gone."""
        held, key = self._keys.get(id(value), (None, 0))
        if held is None or held() is not value:
            held = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value
            key = next(self._counter)
            self._keys[id(value)] = held, key
        return key

    def _operand_keys(self, values: Sequence[Any]) -> list[int]:
        """The keys of values that are being read."""
        for value in values:
            self._unread_empties.pop(self._key(value), None)
            aval = jax.typeof(value)
            if self._has_tangent(value) and not self._known(value).number and carries_gradient(aval):
                # It was computed where we could not see, so it may depend on any parameter.
                self._append(Step(operands=self._inputs), [value])
        return list(map(self._key, values))


def _read_from_outside(steps: Sequence[Step], inputs: Sequence[int], outputs: Sequence[Value]) -> list[int]:
    """The numbers of the values that a body uses but neither takes nor computes."""
    inside, captured = {plans.NO_GRADIENT, *inputs}, []
    for step in [*steps, Step(operands=tuple(value.number for value in outputs))]:
        for number in step.operands:
            if number not in inside:
                captured.append(number)
                inside.add(number)
        inside.update(step.results)
    return captured
