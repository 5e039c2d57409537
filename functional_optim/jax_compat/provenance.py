"""What a value was computed from, as far as the traces that are running have recorded it."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from functional_optim.jax_compat.views import View, view_of


class UnknownProvenanceError(Exception):
    """A tracer is of a kind whose history we cannot read."""


def _is_staged(tracer: Any) -> bool:
    """Whether a tracer is a variable of a jaxpr that is being built, as under `jit` or `scan`."""
    return hasattr(tracer, "parent") and hasattr(tracer, "get_const")


def _parents(value: Any) -> list[Any]:
    if not isinstance(value, jax.core.Tracer):
        return []
    tracer: Any = value
    if _is_staged(tracer):
        if hasattr(tracer.parent, "in_tracers"):
            return list(tracer.parent.in_tracers)
        if tracer.parent is None:
            outer = tracer.get_const()  # a value that the traced function took from an enclosing scope
            return [] if outer is None else [outer]
    elif hasattr(tracer, "batch_dim"):  # under vmap
        return [tracer.val]
    elif hasattr(tracer, "primal"):  # under jvp or grad
        return [tracer.primal]
    raise UnknownProvenanceError(type(tracer).__name__)


def ancestors(values: Iterable[Any], ends: Iterable[Any] = ()) -> dict[int, Any]:
    """`values` and all that they were computed from, by `id`. The walk neither includes nor passes `ends`."""
    skipped = {id(value) for value in ends}
    by_id: dict[int, Any] = {}
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if id(value) not in by_id and id(value) not in skipped:
            by_id[id(value)] = value
            waiting.extend(_parents(value))
    return by_id


def is_source(value: Any) -> bool:
    """Whether a value has no recorded history: a concrete array, or an argument of a traced function."""
    if not isinstance(value, jax.core.Tracer):
        return True
    tracer: Any = value
    return _is_staged(tracer) and tracer.parent is None and tracer.get_const() is None


def scope_of(source: Any) -> int | None:
    """Tells the arguments of one traced function from another's. It is `None` for a concrete array."""
    return id(source._trace) if isinstance(source, jax.core.Tracer) else None


def argument_of(source: Any) -> tuple[int, str] | None:
    """Equal for the leaves of one argument of a traced function. If JAX has no names, equal for all."""
    if not isinstance(source, jax.core.Tracer):
        return None
    tracer: Any = source
    frame = tracer._trace.frame
    names = dict(zip(map(id, frame.invars), frame.debug_info.arg_names or (), strict=False))
    name = re.match(r"\w*", names.get(id(tracer.val), ""))
    return id(tracer._trace), name[0] if name else ""


def types_computed_around(source: Any, is_origin: Callable[[Any], bool]) -> set[tuple[Any, Any]]:
    """The shape and dtype of each value that the traces around `source`'s have computed from an origin.

    While a `jit`, a `cond` or a loop traces its body, nothing ties the body's arguments to the caller's
    values. The caller's own equations are recorded, though, and an argument is the result of one or has none.

    Args:
        source: An argument of a traced function.
        is_origin: Takes the type of a value.
    """
    types: set[tuple[Any, Any]] = set()
    trace = source._trace
    while (trace := getattr(trace, "parent_trace", None)) is not None:
        computed: set[int] = set()
        for equation in trace.frame.get_eqns() if hasattr(trace, "frame") else ():
            if any(id(operand) in computed or is_origin(operand.aval) for operand in equation.invars):
                computed.update(map(id, equation.outvars))
                arrays = [result.aval for result in equation.outvars if hasattr(result.aval, "shape")]
                types.update((array.shape, array.dtype) for array in arrays)
    return types


def viewed_arrays(value: Any) -> Iterator[tuple[Any, list[View]]]:
    """`value`, and then each array that it is a view of, with the views that lead from there to `value`."""
    views: list[View] = []
    while value is not None:
        yield value, views
        if not isinstance(value, jax.core.Tracer) or not _is_staged(value):
            return
        tracer: Any = value
        equation = tracer.parent
        if not hasattr(equation, "in_tracers"):
            value = tracer.get_const()
        elif equation.primitive.name == "optimization_barrier":  # as around a `checkpoint`'s recomputation
            value = equation.in_tracers[equation.outvars.index(tracer.val)]
        elif view := view_of(equation):
            value, views = equation.in_tracers[0], [view, *views]
        else:
            return


def is_summed_over(value: Any, axis: Any) -> bool:
    """Whether the trace shows that an array comes only from sums over the devices along `axis`.

    Scalars, such as a loss scale, may enter too: a factor does not turn an array into a shard.
    """
    waiting, seen = [value], set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen or not isinstance(value, jax.core.Tracer):
            continue
        seen.add(id(value))
        equation: Any = getattr(value, "parent", None)
        name = equation.primitive.name if hasattr(equation, "primitive") else None
        if name == "psum" and axis in equation.params["axes"] and not equation.params["axis_index_groups"]:
            continue
        if name == "squeeze" and not value.ndim and is_source(equation.in_tracers[0]):
            continue  # how `pmap` hands over a scalar argument
        if name == "axis_index" or (is_source(value) and value.ndim):
            return False
        try:
            waiting.extend(_parents(value))
        except UnknownProvenanceError:
            return False
    return True


def before_made_varying(value: Any) -> Any:
    """`value` as it was before JAX gave it the type of other operands, which vary over more mesh axes."""
    equation: Any = getattr(value, "parent", None) if isinstance(value, jax.core.Tracer) else None
    is_cast = hasattr(equation, "in_tracers") and equation.primitive.name == "pvary"
    return equation.in_tracers[equation.outvars.index(value.val)] if is_cast else value
