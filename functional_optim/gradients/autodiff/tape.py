"""Recording the `Plan` of a loss while JAX differentiates it. The loss runs once, as under `jax.grad`."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.gradients.autodiff.custom_rules import BackwardRule
from functional_optim.gradients.autodiff.decisions import on_any_device, run_deciding
from functional_optim.gradients.autodiff.missing_derivatives import (
    NO_DERIVATIVE,
    blocked_operands,
    with_dummy_tangent,
)
from functional_optim.gradients.autodiff.plans import (
    IDLE,
    NO_GRADIENT,
    Plan,
    Step,
    ref_step,
    step_of,
    with_results,
)
from functional_optim.gradients.autodiff.reach import Reach
from functional_optim.jax_compat.control_flow import Control, rerun
from functional_optim.jax_compat.interception import (
    Operation,
    differentiation,
    has_tangent,
    intercepted,
    without_tangent,
)
from functional_optim.jax_compat.jaxprs import carries_gradient
from functional_optim.jax_compat.primitives import collective_axes, is_ref

_thread = threading.local()


def is_taping() -> bool:
    """Whether the caller is inside a loss that `fo.grad` is differentiating."""
    return getattr(_thread, "depth", 0) > 0


class Tape:
    """The steps of a loss so far. Create it inside `jax.vjp`, from the values that are differentiated.

    Each value that depends on those gets a number. Values are looked up by `id`, because the result of a
    function whose slope is zero, such as `round`, may be a plain array rather than a tracer.

    Attributes:
        decisions: For each step that contains a branch, the branches taken, under the step's position.
        axes: The named axes that are bound outside the loss, and over which it has a collective.
    """

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.decisions: dict[int, Any] = {}
        self.axes: set[Any] = set()
        self._differentiation = differentiation()
        self._counter = itertools.count(NO_GRADIENT + 1)
        self._numbers: dict[int, tuple[Callable[[], Any], int]] = {}
        self._steps: list[Step] = []
        self._blocked: dict[int, Exception] = {}  # the operands that lost their tangents, and JAX's errors
        self._inputs = tuple(map(self._number, inputs))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Records the operations that run inside this context."""
        _thread.depth = getattr(_thread, "depth", 0) + 1
        try:
            with intercepted(self):
                yield
        finally:
            _thread.depth -= 1

    def plan(self, loss: Any) -> Plan:
        """The plan that ends in `loss`. Raises JAX's error if the loss needs a derivative that is missing."""
        outputs = self._known([loss])
        plan = Plan(self._inputs, outputs, tuple(self._steps))
        if self._blocked and (reached := Reach(plan._replace(inputs=tuple(self._blocked))).inputs):
            raise list(self._blocked.values())[reached[0]]
        return plan

    def operation(self, operation: Operation, operands: Sequence[Any], run: Callable[..., Any]) -> list[Any]:
        """Runs an operation, and records it.

        An operation without a derivative is an error only if the loss depends on it, which is not known yet.
        So it runs again without the tangents that flow into it, and `plan` decides.
        """
        try:
            return self._record(operation, operands, run)
        except NO_DERIVATIVE as error:
            marks = blocked_operands(operation)
            blocked = [
                i for i, x in enumerate(operands) if marks[i] and has_tangent(x, self._differentiation)
            ]
            if not blocked:
                raise
            source, operands = operands[blocked[0]], list(operands)
            for i in blocked:
                operands[i] = jnp.copy(without_tangent(operands[i]))  # a copy has an id of its own
                self._blocked[self._number(operands[i])] = error
        results = self._record(operation, operands, run)
        # Outside jit the results are plain arrays now, which an inner jit could close over unrecorded.
        for i, result in enumerate(results):
            if (number := self._find(result)) and not has_tangent(result, self._differentiation):
                results[i] = with_dummy_tangent(result, source)
                self._pair((number,), [results[i]])
        return results

    def _record(self, operation: Operation, operands: Sequence[Any], run: Callable[..., Any]) -> list[Any]:
        self.axes |= collective_axes(operation)
        numbers = self._known(operands)
        if not any(numbers):
            return run(operands)
        if refs := tuple(self._number(value) for value in operands if is_ref(jax.typeof(value))):
            results = run(operands)
            new = tuple(self._number(value) for value in results if carries_gradient(jax.typeof(value)))
            self._steps.append(ref_step(numbers, refs, new))
            return results
        step, decisions = step_of(operation, numbers, BackwardRule), None
        if step.decides:
            results, decisions = run_deciding(operation, step, operands, run)
        elif step.rule and any(has_tangent(value, self._differentiation) for value in operands):
            results = run(step.rule.watch(operands))
        else:
            results = run(operands)
        results = list(map(self._distinct, results))
        self._append(step, results, decisions)
        return results

    def alias(self, values: Sequence[Any], copies: Sequence[Any]) -> None:
        """Records that `copies` stand for `values`."""
        self._pair(self._known(values), copies)

    def shard_map(self, control: Control, body: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
        """Runs a `shard_map`, and records the steps of its body as if they were inline."""
        outer, self.decisions = self.decisions, {}
        inputs, outputs = self._known(operands), list[int]()

        def run(*blocks: Any) -> Any:
            self._pair(inputs, blocks)
            results = body(*blocks)
            outputs.extend(self._known(results))
            return results, self.decisions

        try:
            results, decisions = rerun(control, run, operands)
            outer |= on_any_device(decisions)
        finally:
            self.decisions = outer
        self.axes -= control.manual_axes
        self._pair(tuple(outputs), results)
        return results

    def _pair(self, numbers: tuple[int, ...], copies: Sequence[Any]) -> None:
        if any(numbers):
            self._append(Step("pairs", numbers), copies)

    def _append(self, step: Step, results: Sequence[Any], decisions: Any = None) -> None:
        step = with_results(step, list(map(jax.typeof, results)), lambda i: self._result(results[i]))
        if step is not IDLE:
            if step.decides:
                self.decisions[len(self._steps)] = decisions
            self._steps.append(step)
        for result in results:  # JAX also gives tangents to results that depend on no parameter
            if has_tangent(result, self._differentiation):
                self._number(result)

    def _distinct(self, result: Any) -> Any:
        """Copies a result that is an already numbered object without a tangent, so that it gets its own `id`.

        `stop_gradient`, for example, returns its argument itself if that has no tangent.
        """
        is_flat = self._find(result) and not has_tangent(result, self._differentiation)
        return jnp.copy(result) if is_flat else result

    def _result(self, value: Any) -> int:
        """A result that JAX has only passed through keeps the number that it had."""
        return NO_GRADIENT if self._find(value) else self._number(value)

    def _find(self, value: Any) -> int:
        held, number = self._numbers.get(id(value), (None, NO_GRADIENT))
        return number if held is not None and held() is value else NO_GRADIENT

    def _number(self, value: Any) -> int:
        if not self._find(value):
            held = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value
            self._numbers[id(value)] = held, next(self._counter)
        return self._find(value)

    def _known(self, values: Sequence[Any]) -> tuple[int, ...]:
        for value in values:
            unseen = has_tangent(value, self._differentiation) and not self._find(value)
            if unseen and carries_gradient(jax.typeof(value)):  # it may depend on any parameter
                self._steps.append(Step("all", self._inputs, (self._number(value),)))
        return tuple(map(self._find, values))
