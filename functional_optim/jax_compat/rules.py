"""Tracing an equation's derivative, to read what a custom rule does."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from functional_optim.jax_compat.jaxprs import (
    bind,
    carries_gradient,
    inner_jaxprs,
    opened,
    plain_zeros,
    tangent_type,
    zeros_of,
)
from functional_optim.jax_compat.mesh_axes import manual_axes, varying_axes

T = TypeVar("T")


def mesh_of(eqn: Any) -> Any:
    """The abstract mesh under which an equation was traced, or an operation is running."""
    if not hasattr(eqn, "ctx"):
        return jax.sharding.get_abstract_mesh()
    with eqn.ctx.manager:
        return jax.sharding.get_abstract_mesh()


def traced_under(mesh: Any, types: Sequence[Any], trace: Callable[[], T]) -> T:
    """Returns `trace()`, called where the manual axes of `mesh` are bound, as a rule's collectives need."""
    unbound = frozenset(mesh.manual_axes) - set(manual_axes())
    if not unbound:
        return trace()
    outside = mesh.update_axis_types(dict.fromkeys(unbound, jax.sharding.AxisType.Auto))
    is_checked = any(varying_axes(aval) for aval in types if isinstance(aval, jax.core.ShapedArray))
    returned: list[T] = []
    specs: dict[str, Any] = {"in_specs": (), "out_specs": None, "axis_names": unbound}
    with jax.sharding.use_abstract_mesh(outside):
        jax.eval_shape(jax.shard_map(lambda: returned.append(trace()), check_vma=is_checked, **specs))
    return returned[0]


def _apply_again(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Runs an equation, or an intercepted operation that JAX runs as well."""
    if hasattr(eqn, "ctx"):
        return bind(eqn, operands)
    _forget_results(eqn)
    results = eqn.primitive.bind(*operands, **eqn.params)
    return list(results) if eqn.primitive.multiple_results else [results]


def _forget_results(eqn: Any) -> None:
    """An intercepted rule stores the tree of its results when it runs, and refuses to store a second one."""
    for function in eqn.params.get("subfuns", ()):
        for store in getattr(function, "stores", ()):
            if store:
                store.reset()


def with_replaced(operands: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """`operands`, with `values` at `positions`."""
    new = dict(zip(positions, values, strict=True))
    return [new.get(i, operand) for i, operand in enumerate(operands)]


def tangent_jaxpr(eqn: Any, moving: Sequence[int], concrete: Sequence[Any] | None = None) -> Any:
    """The jaxpr from an equation's operands, and the tangents of those at `moving`, to its results' tangents.

    With `concrete` operands the rule may branch on their values in Python, and the jaxpr holds only for them.
    """
    types = [atom.aval for atom in eqn.invars]

    def tangents_of(operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
        def call(*values: Any) -> list[Any]:
            return _apply_again(eqn, with_replaced(operands, moving, values))

        return jax.jvp(call, [operands[i] for i in moving], list(tangents))[1]

    def at_concrete(_: Any, tangents: Sequence[Any]) -> Any:
        with jax.ensure_compile_time_eval():
            return tangents_of(concrete or (), tangents)

    trace = jax.make_jaxpr(tangents_of if concrete is None else at_concrete)
    tangents = [types[i].to_tangent_aval() for i in moving]
    try:
        return traced_under(mesh_of(eqn), types, lambda: trace(types, tangents))
    finally:
        _forget_results(eqn)


def trace_both_passes(eqn: Any, mesh: Any, moving: Sequence[int], watch: Callable[..., Any]) -> None:
    """Traces the forward and the backward pass of an equation whose operands go through `watch`."""
    types = [atom.aval for atom in eqn.invars]

    def both_passes(*operands: Any) -> None:
        def call(*values: Any) -> list[Any]:
            results = _apply_again(eqn, watch(with_replaced(operands, moving, values)))
            return [result for result in results if carries_gradient(jax.typeof(result))]

        results, pull = jax.vjp(call, *(operands[i] for i in moving))
        cotangents = map(tangent_type, results)
        pull(
            [
                (plain_zeros if isinstance(aval, jax.core.ShapedArray) else zeros_of)(aval)
                for aval in cotangents
            ]
        )

    traced_under(mesh, types, lambda: jax.make_jaxpr(both_passes)(*types))


def linear_transposition(eqn: Any) -> tuple[Any, int, int] | None:
    """A `linear_call`'s transposition, that jaxpr's first cotangent, and the call's first linear operand."""
    if eqn.primitive.name != "linear_call":
        return None
    transposition, constants = eqn.params["transpose_thunk"]()
    residuals = eqn.params["num_res"]
    return transposition, len(constants) + residuals, eqn.params["num_callee_consts"] + residuals


def wrapped_body(eqn: Any) -> Any:
    """The one jaxpr of an equation that takes just its operands, such as a `custom_vmap`'s, or `None`."""
    shapes = [getattr(atom.aval, "shape", None) for atom in eqn.invars]
    match inner_jaxprs(eqn):
        case [body]:
            inputs = [var.aval for var in opened(body).invars]
            # A kernel's jaxpr takes blocks, as refs.
            if all(isinstance(aval, jax.core.ShapedArray) for aval in inputs):
                return body if [aval.shape for aval in inputs] == shapes else None
    return None
