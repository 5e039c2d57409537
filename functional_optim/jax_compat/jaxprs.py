"""Reading and running jaxprs, whatever their equations are."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from functional_optim.jax_compat.mesh_axes import as_varying, varying_axes


def opened(jaxpr: Any) -> Any:
    """A jaxpr without its constants' values. JAX 0.10 has two types where later versions have one."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def is_literal(atom: Any) -> bool:
    """Whether an operand is written into the jaxpr, rather than a variable."""
    return isinstance(atom, core.Literal)


def is_float_array(value: Any) -> bool:
    """Whether a value or a type is that of real or complex floats. A ref to them is not."""
    is_array = hasattr(value, "dtype") and not isinstance(value, jax.Ref)
    return is_array and jnp.issubdtype(value.dtype, jnp.inexact)


def is_number_added(eqn: Any, operands: Sequence[Any]) -> bool:
    """Whether an equation adds one number to floats."""
    return eqn.primitive.name == "add" and any(map(is_float_array, operands)) and 1 in map(np.size, operands)


def carries_gradient(aval: Any) -> bool:
    """Whether values of a type have gradients. Integers, booleans, keys and tokens do not."""
    if isinstance(aval, core.AbstractToken):
        return False
    return getattr(aval.to_tangent_aval(), "dtype", None) != jax.dtypes.float0


def is_differentiable(value: Any) -> bool:
    """Whether JAX has gradients for a value. Some types have them although their own dtype is no float."""
    return core.valid_jaxtype(value) and carries_gradient(jax.typeof(value))


def tangent_type(value: Any) -> Any:
    """The type of a value's tangents."""
    return jax.typeof(value).to_tangent_aval()


def plain_zeros(aval: Any) -> jax.Array:
    """Zeros of an array type, with its sharding and its varying axes, by JAX's public functions alone."""
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    unreduced = tuple(sorted(aval.manual_axis_type.unreduced, key=str))
    zeros = as_varying(
        jax.lax.full(aval.shape, 0, aval.dtype, sharding=sharding), {*varying_axes(aval), *unreduced}
    )
    return jax.lax.pcast(zeros, unreduced, to="unreduced") if unreduced else zeros


def zeros_of(aval: Any) -> jax.Array:
    """Zeros of any type, even a weak one or a user's own."""
    if jax.dtypes.issubdtype(getattr(aval, "dtype", bool), jax.dtypes.prng_key):
        return plain_zeros(aval)
    return jax.interpreters.ad.zeros_like_aval(aval)


@contextlib.contextmanager
def context_of(eqn: Any) -> Iterator[None]:
    """Restores the settings, named scopes and source line under which an equation was traced."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
        yield


def bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Runs one equation."""
    with context_of(eqn):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def evaluate(
    jaxpr: Any, inputs: Sequence[Any], run: Callable[[Any, list[Any]], Sequence[Any]] = bind
) -> list[Any]:
    """Returns the outputs of a jaxpr, with `run(equation, operands)` called for each equation in order."""
    body = opened(jaxpr)
    values = dict(zip((*body.constvars, *body.invars), (*getattr(jaxpr, "consts", ()), *inputs), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if is_literal(atom) else values[atom] for atom in atoms]

    for eqn in body.eqns:
        values.update(zip(eqn.outvars, run(eqn, read(eqn.invars)), strict=True))
    return read(body.outvars)


class Traced:
    """A function that was traced once. `types` is its result, with a type in place of each array."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self.jaxpr: Any
        self.jaxpr, outline = jax.make_jaxpr(function, return_shape=True)(*inputs)
        self.treedef = jax.tree.structure(outline)
        self.types = jax.tree.unflatten(self.treedef, self.jaxpr.out_avals)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        """Runs the function again, on inputs of the same types."""
        return jax.tree.unflatten(self.treedef, evaluate(self.jaxpr, jax.tree.leaves(inputs)))

    def with_constants(self, constants: Sequence[Any]) -> "Traced":
        """A copy that has these values in place of those which the function closed over."""
        body, changed = opened(self.jaxpr), copy.copy(self)
        changed.jaxpr = Excerpt(body.constvars, constants, body.invars, body.eqns, body.outvars)
        return changed


def without_dead_code(function: Callable[[], Any]) -> Any:
    """Returns `function()`, and runs only the operations that its result or their effects call for."""
    traced = Traced(function, ())
    used = [True] * len(traced.jaxpr.out_avals)
    needed, _ = jax.interpreters.partial_eval.dce_jaxpr(opened(traced.jaxpr), used, instantiate=True)
    run: Callable[..., Any] = functools.partial(jax.core.eval_jaxpr, needed)
    if _has_axes_of_both_types(needed):
        # Outside `jit`, a result has the mesh that is set, even if its equation is inside `auto_axes`.
        run = jax.jit(run, inline=True)
    return jax.tree.unflatten(traced.treedef, run(traced.jaxpr.consts))


def _has_axes_of_both_types(jaxpr: Any) -> bool:
    """Whether a jaxpr's values lie on either side of `auto_axes` or `explicit_axes`."""
    types = [var.aval for eqn in jaxpr.eqns for var in eqn.outvars]
    meshes = {aval.sharding.mesh for aval in types if isinstance(aval, jax.core.ShapedArray)}
    return len({mesh.explicit_axes for mesh in meshes if not mesh.empty}) > 1


def needed_inputs(jaxpr: Any, outputs: Sequence[bool]) -> list[bool]:
    """Which inputs the chosen outputs depend on."""
    return jax.interpreters.partial_eval.dce_jaxpr(opened(jaxpr), list(outputs))[1]


def inner_jaxprs(eqn: Any) -> list[Any]:
    """Every jaxpr among an equation's parameters."""
    params = vars(eqn.params["_prim"]) if "_prim" in eqn.params else eqn.params
    values = (each for value in params.values() for each in (value if isinstance(value, tuple) else [value]))
    return [value for value in values if hasattr(type(value), "eqns")]


def equations(jaxpr: Any) -> Iterator[Any]:
    """The equations of a jaxpr, at any depth. Those of a body that is used twice come once."""
    waiting, seen = [opened(jaxpr)], set[Any]()
    while waiting:
        for eqn in waiting.pop().eqns:
            yield eqn
            inner = set(map(opened, inner_jaxprs(eqn))) - seen
            seen |= inner
            waiting += inner


def constants_within(eqn: Any) -> Iterator[Any]:
    """The concrete arrays that an equation's jaxprs close over, at any depth. They are not its operands."""
    for jaxpr in inner_jaxprs(eqn):
        for inner in (jaxpr, *(body for nested in equations(jaxpr) for body in inner_jaxprs(nested))):
            yield from getattr(inner, "consts", ())


def holds(jaxpr: Any, wanted: Callable[[Any], bool]) -> bool:
    """Whether there is a `wanted` equation in a jaxpr, at any depth."""
    return any(map(wanted, equations(jaxpr)))


def has_floats(jaxpr: Any) -> bool:
    """Whether a jaxpr computes any floats."""
    return any(is_float_array(var.aval) for eqn in equations(jaxpr) for var in eqn.outvars)


@dataclasses.dataclass(eq=False)
class Excerpt:
    """Part of a jaxpr, which `evaluate` can run. It does not keep the jaxpr itself alive."""

    constvars: Sequence[Any]
    consts: Sequence[Any]
    invars: Sequence[Any]
    eqns: Sequence[Any]
    outvars: Sequence[Any]


def without_unread_inputs(jaxpr: Any) -> tuple[Excerpt, list[int]]:
    """Returns a jaxpr that takes only the inputs which it reads, and their positions."""
    body = opened(jaxpr)
    atoms = (*body.outvars, *(atom for eqn in body.eqns for atom in eqn.invars))
    read = {atom for atom in atoms if not is_literal(atom)}
    positions = [i for i, var in enumerate(body.invars) if var in read]
    invars = [body.invars[i] for i in positions]
    return Excerpt(body.constvars, getattr(jaxpr, "consts", ()), invars, body.eqns, body.outvars), positions


_VIEWS = {"broadcast_in_dim", "convert_element_type", "pvary", "reshape", "slice", "squeeze", "transpose"}


def split_off_views(jaxpr: Any, first: int) -> tuple[Excerpt, list[tuple[bool, int]]]:
    """Finds the outputs from `first` on that are an input, or one that is cast, reshaped or transposed.

    Returns:
        A jaxpr that gives all outputs from `first` on, by computing those views again from the inputs.
        Also the source of each of its inputs: `(True, i)` for input i of `jaxpr`, or `(False, i)` for
        output i.
    """
    body = opened(jaxpr)
    views, eqns = {*body.constvars, *body.invars}, []
    for eqn in body.eqns:
        if eqn.primitive.name in _VIEWS and all(is_literal(atom) or atom in views for atom in eqn.invars):
            views.update(eqn.outvars)
            eqns.append(eqn)
    needed = {atom for atom in body.outvars[first:] if not is_literal(atom)}
    for eqn in reversed(eqns):
        if needed.intersection(eqn.outvars):
            needed.update(atom for atom in eqn.invars if not is_literal(atom))
    sources = {var: (True, i) for i, var in enumerate(body.invars) if var in needed}
    for i, atom in enumerate(body.outvars):
        if not is_literal(atom) and atom in needed and atom not in views:
            sources.setdefault(atom, (False, i))
    eqns = [eqn for eqn in eqns if needed.intersection(eqn.outvars)]
    excerpt = Excerpt(body.constvars, jaxpr.consts, list(sources), eqns, body.outvars[first:])
    return excerpt, list(sources.values())
