"""Running a jaxpr, and noting on the way which branches it takes.

A jaxpr's decisions are a dict, from the position of each step that decides to that step's own. Those of a
branch are a boolean vector that marks the one taken, and the decisions of each, all false unless it ran.
A scan stacks those of its iterations.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.gradients.flow import Step, plan_of
from functional_optim.gradients.switches import Branch, plain_switch, switch
from functional_optim.jax_compat.control_flow import (
    Control,
    allows_custom_rule,
    control_of,
    rerun,
    rerun_branch,
)
from functional_optim.jax_compat.jaxprs import bind, context_of, evaluate, without_unread_inputs
from functional_optim.jax_compat.mesh_axes import as_varying, manual_axes


def record(jaxpr: Any, *inputs: Any) -> tuple[list[Any], dict[int, Any]]:
    """Returns the outputs of a jaxpr, and its decisions."""
    steps, decisions = enumerate(plan_of(jaxpr).steps), {}

    def run(eqn: Any, operands: list[Any]) -> list[Any]:
        index, step = next(steps)
        if not step.decides:
            return bind(eqn, operands)
        with context_of(eqn):
            results, decisions[index] = recorded(eqn, step)(*operands)
        return results

    return evaluate(jaxpr, inputs, run), decisions


_programs: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def recorded(eqn: Any, step: Step) -> Callable[..., Any]:
    """Returns an equation that decides as a jitted function, which also returns its decisions.

    The function lives as long as the equation's jaxprs do, so calls outside `jit` compile it once.
    """
    found = control_of(eqn)
    assert found is not None
    control, bodies = found
    programs = _programs.setdefault(bodies[0], {})
    key = (control, tuple(map(weakref.ref, bodies)))
    if key not in programs:
        branches = [
            Branch(functools.partial(record, excerpt), reads)
            for excerpt, reads in map(without_unread_inputs, bodies)
        ]
        if control.kind == "branch":
            shares = not control.by_platform and all(map(allows_custom_rule, bodies))
            programs[key] = jax.jit(functools.partial(_switch, control, branches, shares))
        else:
            programs[key] = jax.jit(functools.partial(_call, control, branches[0]))
    return programs[key]


def _switch(control: Control, branches: Sequence[Branch], shares: bool, index: Any, *operands: Any) -> Any:
    if shares:
        results, inner = switch(index, branches, operands)
    else:
        results, inner = plain_switch(lambda runs: rerun_branch(control, runs, index), branches, operands)
    # All decisions inside a shard_map get one type, since branches must agree on their types.
    taken = as_varying(index == jnp.arange(len(branches), dtype=index.dtype), manual_axes())
    return results, (taken, inner)


def _call(control: Control, body: Branch, *operands: Any) -> Any:
    results, decisions = rerun(control, lambda *inputs: body.run(*(inputs[i] for i in body.reads)), operands)
    if control.manual_axes:
        decisions = jax.tree.map(lambda taken: taken.any(axis=0), decisions)
    return results, decisions
