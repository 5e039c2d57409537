"""Plans. A plan is the graph along which gradients flow in a computation, without its arithmetic."""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from functional_optim.gradients.autodiff.custom_rules import BackwardRule, StagedRule
from functional_optim.jax_compat.control_flow import Control, control_of
from functional_optim.jax_compat.jaxprs import carries_gradient, is_literal, opened
from functional_optim.jax_compat.primitives import is_ref, name_of, role_of

NO_GRADIENT = 0
"""The number of every value that does not depend on the parameters, or that has no gradient."""


class Step(NamedTuple):
    """One equation, over numbered values.

    Attributes:
        kind: How a gradient flows back. `"all"`: from every result to every operand. `"pairs"`: from result i
            to operand i. `"alternate"`: like `"all"`, but separately for the even and the odd positions.
            The other kinds follow their `bodies`.
        operands: The operands, without a branch's index or the constants of a while loop's condition.
        results: The results.
        bodies: The plans of a call's or a loop's body, or of the branches.
        decides: Whether it is or contains a branch, so that the branch taken must be recorded at run time.
        consts: How many of a loop's operands come before the carry.
        carry: How many values a loop carries.
        length: A scan's number of iterations.
        reverse: Whether a scan starts at the end.
        rule: The backward rule, if the equation has a custom one.
    """

    kind: Literal["all", "pairs", "alternate", "call", "branch", "scan", "while"]
    operands: tuple[int, ...]
    results: tuple[int, ...] = ()
    bodies: tuple["Plan", ...] = ()
    decides: bool = False
    consts: int = 0
    carry: int = 0
    length: int = 0
    reverse: bool = False
    rule: BackwardRule | None = None


class Plan(NamedTuple):
    """A computation, as the numbers of its inputs and outputs and a `Step` for each equation."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    steps: tuple[Step, ...]

    @property
    def decides(self) -> bool:
        """Whether any step contains a branch."""
        return any(step.decides for step in self.steps)


IDLE = Step("all", ())
_MASK = (Plan((1,), (NO_GRADIENT,), ()), Plan((1,), (1,), ()))


def step_of(eqn: Any, operands: tuple[int, ...], new_rule: Callable[[list[int]], BackwardRule]) -> Step:
    """The step of an equation that has no refs among its operands. `with_results` then adds its results."""
    role = role_of(eqn)
    if role == "stop" or not any(operands):
        return IDLE
    if role == "mask":
        return Step("branch", operands[1:], (), _MASK, True)
    if found := control_of(eqn):
        control, bodies = found
        if isinstance(control.length, int):  # a length may be symbolic under jax.export
            return _control_step(control, bodies, operands[control.first :])
    elif role == "unknown":
        _warn_once(name_of(eqn))
    rule = new_rule([i for i, number in enumerate(operands) if number]) if role == "rule" else None
    return Step("pairs" if role == "pairs" else "all", operands, rule=rule)


def _control_step(control: Control, jaxprs: Sequence[Any], operands: tuple[int, ...]) -> Step:
    start, end = control.consts, control.consts + control.carry
    followed = list(map(bool, operands))
    while True:  # a carry may come to depend on the parameters in a later iteration
        bodies = tuple(plan_of(jaxpr, tuple(followed)) for jaxpr in jaxprs)
        carry = [was or bool(now) for was, now in zip(followed[start:end], bodies[0].outputs, strict=False)]
        if carry == followed[start:end]:
            break
        followed[start:end] = carry
    runs = control.kind == "call" or control.length > 0
    decides = control.kind == "branch" or (runs and bodies[0].decides)
    return Step(
        control.kind, operands, (), bodies, decides, start, control.carry, control.length, control.reverse
    )


def with_results(step: Step, types: Sequence[Any], number: Callable[[int], int]) -> Step:
    """Completes a step whose results have `types`. `number(i)` numbers result i, if it has a gradient."""
    if step is IDLE:
        return step
    operands = step.operands[: len(types)] if step.kind == "pairs" else step.operands

    def is_followed(i: int) -> bool:
        if step.bodies:
            was_given = i < step.carry and operands[step.consts + i]
            return bool(was_given) or any(body.outputs[i] for body in step.bodies)
        return carries_gradient(types[i]) and (step.kind != "pairs" or bool(operands[i]))

    results = tuple(number(i) if is_followed(i) else NO_GRADIENT for i in range(len(types)))
    return step._replace(operands=operands, results=results) if any(results) else IDLE


def ref_step(operands: tuple[int, ...], refs: tuple[int, ...], results: tuple[int, ...]) -> Step:
    """The step of an equation that is given refs. They may be written, and so are results too."""
    return Step("all", operands + refs, results + refs)


@functools.cache
def _warn_once(name: str) -> None:
    warnings.warn(
        f"fo.grad cannot look inside the primitive {name!r}, so every parameter that enters it gets a "
        "gradient, used or not. Pass it only what it uses, or remove the other gradients with fo.mask.",
        stacklevel=2,
    )


_plans: weakref.WeakKeyDictionary[Any, dict[tuple[bool, ...], Plan]] = weakref.WeakKeyDictionary()


def plan_of(jaxpr: Any, followed: tuple[bool, ...]) -> Plan:
    """The plan of a jaxpr, given which of its inputs depend on the parameters."""
    plans = _plans.setdefault(opened(jaxpr), {})
    if followed not in plans:
        plans[followed] = _read(opened(jaxpr), followed)
    return plans[followed]


def _read(jaxpr: Any, followed: tuple[bool, ...]) -> Plan:
    counter = itertools.count(NO_GRADIENT + 1)
    numbers = {var: next(counter) for var in itertools.compress(jaxpr.invars, followed)}

    def known(atoms: Sequence[Any]) -> tuple[int, ...]:
        return tuple(NO_GRADIENT if is_literal(atom) else numbers.get(atom, NO_GRADIENT) for atom in atoms)

    def number(var: Any) -> int:
        return numbers.setdefault(var, next(counter))

    def step(eqn: Any) -> Step:
        operands = known(eqn.invars)
        if any(operands) and (refs := tuple(number(atom) for atom in eqn.invars if is_ref(atom.aval))):
            return ref_step(operands, refs, tuple(number(v) for v in eqn.outvars if carries_gradient(v.aval)))
        begun = step_of(eqn, operands, functools.partial(StagedRule, eqn=eqn))
        return with_results(begun, [var.aval for var in eqn.outvars], lambda i: number(eqn.outvars[i]))

    inputs, steps = known(jaxpr.invars), tuple(map(step, jaxpr.eqns))
    return Plan(inputs, known(jaxpr.outvars), steps)
