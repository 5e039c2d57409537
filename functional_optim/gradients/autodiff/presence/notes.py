"""Running equations so that they also return their notes."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from functional_optim.gradients.autodiff.presence import plans
from functional_optim.gradients.autodiff.presence.plans import Plan, Step
from functional_optim.jax_compat import jaxprs
from functional_optim.jax_compat.control_flow import Control, control_of, rerun, rerun_branch
from functional_optim.jax_compat.nesting import Work, finish
from functional_optim.jax_compat.primitives import name_of

Noted: TypeAlias = tuple[list[Any], list[Any]]
"""Results, and notes."""


class Body(NamedTuple):
    """A jaxpr of `plan` that returns its notes too. It takes only the inputs at `reads`.

    Every branch of a switch is handed the operands of all, so tracing would otherwise take quadratic time.
    """

    run: jaxprs.Traced
    reads: Sequence[int]
    plan: Plan

    def __call__(self, operands: Sequence[Any]) -> Noted:
        return self.run([operands[i] for i in self.reads])


Switch: TypeAlias = Callable[[Control, Sequence[Body], Any, Sequence[Any]], Noted]
"""Runs the branch at an index on some operands, as `plain_switch` does. A saving may bring its own."""


def plain_switch(control: Control, bodies: Sequence[Body], index: Any, operands: Sequence[Any]) -> Noted:
    """Returns the results of the branch taken, and the notes of every branch."""

    def branch(position: int) -> Noted:
        results, notes = bodies[position](operands)
        return results, beside_idle_notes(bodies, position, notes)

    return rerun_branch(control, [functools.partial(branch, i) for i in range(len(bodies))], index)


def beside_idle_notes(bodies: Sequence[Body], position: int, notes: list[Any]) -> list[Any]:
    """The notes of all branches: `notes` for the one at `position`, and zeros for the others."""
    zeros = functools.cache(jaxprs.plain_zeros)
    each = [notes if i == position else map(zeros, body.run.types[1]) for i, body in enumerate(bodies)]
    return [note for of_branch in each for note in of_branch]


def notes_beside(eqn: Any, step: Step, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """The notes of an equation that was run unchanged."""
    match step:
        case plans.Predicate():
            return [results[0]]
        case plans.Part():
            return [step.note(eqn, operands)]
        case plans.StandIn() if step.notes:
            # Only the notes are used, so XLA drops the rest of this second run.
            tangents = [jaxprs.plain_zeros(jaxprs.tangent_type(operands[i])) for i in step.moving]
            body = finish(_body(step.jaxpr, step.bodies[0], plain_switch))
            return body([*jax.lax.stop_gradient(list(operands)), *tangents])[1]
    return []


def is_rerun(step: Step | None) -> bool:
    """Whether an equation must be replaced by `run_noting`, since it has notes inside."""
    return isinstance(step, plans.Nested) and not isinstance(step, plans.StandIn) and step.notes > 0


_programs: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def run_noting(eqn: Any, step: Any, operands: Sequence[Any], switch: Switch, as_jit: bool = True) -> Noted:
    """Runs a call, a loop or a branch with bodies that return their notes.

    The `jit` is kept while the equation's jaxprs live, so that a call outside any other compiles once.
    """
    control, originals = control_of(eqn)  # type: ignore[misc]
    if not as_jit:
        return _run(control, originals, step.bodies, switch, *operands)
    cache = _programs.setdefault(originals[0], {})
    alive = tuple(map(weakref.ref, originals))  # a strong reference would keep the entry for ever
    key = control, alive, step.bodies, switch
    if key not in cache:

        def noting(*operands: Any) -> Noted:
            return _run(control, [each() for each in alive], key[2], switch, *operands)

        cache[key] = jax.jit(noting)
    return cache[key](*operands)


def _run(
    control: Control, originals: Sequence[Any], body_plans: Sequence[Plan], switch: Switch, *operands: Any
) -> Noted:
    if control.kind != "branch":
        # The body of a shard_map can be traced only in here, where its axes are bound.
        return rerun(
            control, lambda *inputs: finish(_body(originals[0], body_plans[0], switch))(inputs), operands
        )
    bodies = [finish(_body(jaxpr, plan, switch)) for jaxpr, plan in zip(originals, body_plans, strict=True)]
    results, notes = switch(control, bodies, operands[0], operands[1:])
    return results, [jnp.asarray(operands[0]), *notes]


_bodies: weakref.WeakKeyDictionary[Any, dict[Any, Body]] = weakref.WeakKeyDictionary()


def _body(jaxpr: Any, plan: Plan, switch: Switch) -> Work[Body]:
    """Traces the innermost bodies first. Each trace then finds those below it ready, and none is nested."""
    cache = _bodies.setdefault(jaxpr, {})
    if (plan, switch) not in cache:
        excerpt, reads = jaxprs.without_unread_inputs(jaxpr)
        for eqn, step in zip(excerpt.eqns, plan.steps, strict=True):
            if is_rerun(step) and not isinstance(step, plans.ShardMap):
                for inner in zip(control_of(eqn)[1], plans.bodies_of(step), strict=True):  # type: ignore[index]
                    yield _body(*inner, switch)
        types = [var.aval for var in excerpt.invars]
        run = jaxprs.Traced(functools.partial(_evaluate, excerpt, plan, switch), types)
        cache[plan, switch] = Body(run, reads, plan)
    return cache[plan, switch]


def _evaluate(jaxpr: Any, plan: Plan, switch: Switch, *inputs: Any) -> Noted:
    steps, notes = iter(plan.steps), []

    def run(eqn: Any, operands: list[Any]) -> list[Any]:
        step = next(steps)
        if not step.notes:
            return jaxprs.bind(eqn, operands)
        results = [] if is_rerun(step) else jaxprs.bind(eqn, operands)
        with jaxprs.context_of(eqn):
            if is_rerun(step):
                results, new_notes = run_noting(eqn, step, operands, switch, as_jit=name_of(eqn) == "jit")
            else:
                new_notes = notes_beside(eqn, step, operands, results)
        notes.extend(new_notes)
        return results

    return jaxprs.evaluate(jaxpr, inputs, run), notes
