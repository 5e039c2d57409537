"""Running a jaxpr, and noting on the way which branches it takes.

These notes are its *decisions*: a dict from the position of each step that contains a branch to that step's
decisions. A branch's decisions are a pair: a boolean vector that marks the branch taken, and the decisions
inside each branch, which are all false unless it ran. A scan stacks the decisions of its iterations.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.gradients.autodiff.plans import Plan, Step
from functional_optim.gradients.autodiff.switch_derivative import Branch
from functional_optim.gradients.autodiff.switches import plain_switch, switch
from functional_optim.jax_compat.control_flow import (
    Control,
    can_be_linearized,
    control_of,
    rerun,
    rerun_branch,
)
from functional_optim.jax_compat.jaxprs import bind, context_of, evaluate, without_unread_inputs
from functional_optim.jax_compat.mesh_axes import as_varying, manual_axes
from functional_optim.jax_compat.primitives import is_mask


def run_deciding(
    eqn: Any, step: Step, operands: Sequence[Any], run: Callable[[Sequence[Any]], list[Any]]
) -> tuple[list[Any], Any]:
    """Returns the results and decisions of an equation that contains a branch. `run` runs it unchanged."""
    if is_mask(eqn):
        return run(operands), (_taken(operands[0].astype(jnp.int32), 2), [{}, {}])
    return _with_decisions(eqn, step)(*operands)


def on_any_device(decisions: Any) -> Any:
    """Merges the decisions that the devices of a `shard_map` have stacked."""
    return jax.tree.map(lambda taken: taken.any(axis=0), decisions)


def _record(jaxpr: Any, plan: Plan, *inputs: Any) -> tuple[list[Any], dict[int, Any]]:
    steps, decisions = enumerate(plan.steps), {}

    def run(eqn: Any, operands: list[Any]) -> list[Any]:
        index, step = next(steps)
        if not step.decides:
            return bind(eqn, operands)
        with context_of(eqn):
            results, decisions[index] = run_deciding(eqn, step, operands, functools.partial(bind, eqn))
        return results

    return evaluate(jaxpr, inputs, run), decisions


_programs: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _with_decisions(eqn: Any, step: Step) -> Callable[..., Any]:
    """A function that runs the equation and also returns its decisions.

    It is cached for as long as the equation's jaxprs live, so calls outside `jit` compile it only once.
    """
    found = control_of(eqn)
    assert found is not None
    control, bodies = found
    programs = _programs.setdefault(bodies[0], {})
    key = (control, tuple(map(weakref.ref, bodies)), tuple(map(id, step.bodies)))
    if key not in programs:
        branches = [
            Branch(functools.partial(_record, excerpt, plan), reads)
            for (excerpt, reads), plan in zip(map(without_unread_inputs, bodies), step.bodies, strict=True)
        ]
        if control.kind == "branch":
            shares = not control.by_platform and all(map(can_be_linearized, bodies))
            programs[key] = jax.jit(functools.partial(_switch, control, branches, shares))
        else:
            programs[key] = jax.jit(functools.partial(_call, control, branches[0]))
    return programs[key]


def _taken(index: Any, count: int) -> jax.Array:
    """A one-hot vector for `index`. It varies over all `shard_map` axes, so branches agree on its type."""
    return as_varying(index == jnp.arange(count, dtype=index.dtype), manual_axes())


def _switch(control: Control, branches: Sequence[Branch], shares: bool, index: Any, *operands: Any) -> Any:
    if shares:
        results, inner = switch(index, branches, operands)
    else:
        results, inner = plain_switch(lambda runs: rerun_branch(control, runs, index), branches, operands)
    return results, (_taken(index, len(branches)), inner)


def _call(control: Control, body: Branch, *operands: Any) -> Any:
    results, decisions = rerun(control, lambda *inputs: body.run(*(inputs[i] for i in body.reads)), operands)
    return results, on_any_device(decisions) if control.manual_axes else decisions
