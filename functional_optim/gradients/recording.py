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
from jax.extend import core
from jax.sharding import NamedSharding

from functional_optim.gradients.flow import Step, bind, bodies_of, context_of, opened, plan_of


def record(jaxpr: Any, *inputs: Any) -> tuple[list[Any], dict[int, Any]]:
    """Returns the outputs of a jaxpr, and its decisions."""
    body = opened(jaxpr)
    values = dict(zip((*body.constvars, *body.invars), (*getattr(jaxpr, "consts", ()), *inputs), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    decisions = {}
    for index, (eqn, step) in enumerate(zip(body.eqns, plan_of(body).steps, strict=True)):
        operands = read(eqn.invars)
        if any(inner.decides for inner in step.bodies) and step.decides:
            with context_of(eqn):
                results, decisions[index] = _rebuilt(eqn, step)(*operands)
        else:
            results = bind(eqn, operands)
            if step.decides:
                decisions[index] = _taken(operands[0], len(step.bodies)), [{} for _ in step.bodies]
        values.update(zip(eqn.outvars, results, strict=True))
    return read(body.outvars), decisions


def _taken(index: Any, count: int) -> jax.Array:
    return _varying(index == jnp.arange(count, dtype=jnp.int32))


def _varying(flags: jax.Array) -> jax.Array:
    """Gives all decisions inside a `shard_map` one type, since branches must agree on their types."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    missing = tuple(axis for axis in manual if axis not in jax.typeof(flags).manual_axis_type.varying)
    return jax.lax.pcast(flags, missing, to="varying") if missing else flags


_programs: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _rebuilt(eqn: Any, step: Step) -> Callable[..., Any]:
    """Returns an equation with branches inside as a jitted function that also returns their decisions.

    The function lives as long as the equation's jaxprs do, so calls outside `jit` compile it once.
    """
    name, bodies = eqn.primitive.name, tuple(map(weakref.ref, bodies_of(eqn)))
    params = {
        key: value for key, value in eqn.params.items() if key not in ("jaxpr", "call_jaxpr", "branches")
    }
    programs = _programs.setdefault(bodies[0](), {})
    key = (name, bodies, tuple(params.items()))
    if key not in programs:

        def recorded(*operands: Any) -> Any:
            runs = [functools.partial(record, body()) for body in bodies]
            if name == "cond":
                return _switch(runs, params.get("branches_platforms"), *operands)
            return _REBUILDERS.get(name, _call)(runs[0], step, params, operands)

        programs[key] = jax.jit(recorded)
    return programs[key]


def _switch(runs: Sequence[Callable[..., Any]], platforms: Any, index: Any, *operands: Any) -> Any:
    runs = [jax.jit(run, inline=True) for run in runs]  # traced once, for their outlines and for the switch
    outlines = [jax.eval_shape(run, *operands)[1] for run in runs]

    def branch(position: int) -> Any:
        inner = jax.tree.map(lambda outline: _varying(jnp.zeros(outline.shape, bool)), outlines)
        results, inner[position] = runs[position](*operands)
        return results, inner

    branches = [functools.partial(branch, position) for position in range(len(runs))]
    if platforms is None:
        results, inner = jax.lax.switch(index, branches)
    else:  # a plain switch would also compile the branches of other platforms
        named = {name: branches[i] for i, names in enumerate(platforms) for name in names or ("default",)}
        results, inner = jax.lax.platform_dependent(**named)
    return results, (_taken(index, len(runs)), inner)


def _call(run: Callable[..., Any], step: Step, params: dict[str, Any], operands: Sequence[Any]) -> Any:
    def constrained(values: Sequence[Any], key: str) -> list[Any]:
        return [
            jax.lax.with_sharding_constraint(value, sharding)
            if isinstance(sharding, NamedSharding) and sharding.mesh.are_all_axes_auto
            else value
            for value, sharding in zip(values, params.get(key, [None] * len(values)), strict=True)
        ]

    results, decisions = run(*constrained(operands, "in_shardings"))
    return constrained(results, "out_shardings"), decisions


def _remat(run: Callable[..., Any], step: Step, params: dict[str, Any], operands: Sequence[Any]) -> Any:
    return jax.checkpoint(run, prevent_cse=params["prevent_cse"], policy=params["policy"])(*operands)


def _scan(run: Callable[..., Any], step: Step, params: dict[str, Any], operands: Sequence[Any]) -> Any:
    start, end = step.consts, step.consts + step.carry

    def iteration(carry: list[Any], slices: Sequence[Any]) -> Any:
        results, decisions = run(*operands[:start], *carry, *slices)
        return results[: step.carry], (results[step.carry :], decisions)

    carry, (stacked, decisions) = jax.lax.scan(
        iteration, list(operands[start:end]), operands[end:], step.length, step.reverse, params["unroll"]
    )
    return carry + stacked, decisions


def _shard_map(run: Callable[..., Any], step: Step, params: dict[str, Any], operands: Sequence[Any]) -> Any:
    mesh, axes = params["mesh"], params["newly_manual_axes"]

    def shard(*blocks: Any) -> Any:
        results, decisions = run(*blocks)
        return results, jax.tree.map(lambda taken: taken[None], decisions)

    results, decisions = jax.shard_map(
        shard,
        mesh=mesh,
        in_specs=tuple(params["in_specs"]),
        out_specs=(list(params["out_specs"]), jax.P(tuple(axis for axis in mesh.axis_names if axis in axes))),
        axis_names=axes,
        check_vma=params["check_vma"],
    )(*operands)
    return results, jax.tree.map(lambda taken: taken.any(axis=0), decisions)


_REBUILDERS = {"remat2": _remat, "scan": _scan, "shard_map": _shard_map}
