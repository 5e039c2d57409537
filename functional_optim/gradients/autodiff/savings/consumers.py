"""Handing each layer's gradient to a consumer inside the backward scan, so that the scan stacks none.

JAX's backward scan returns the gradients of all layers in one array. If that array, or a view of it, is a
parameter's whole gradient, it is a `Stream`. The scan is then run with more in its carry: a sum to add to, or
the parameter and its optimizer state. Any other gradient comes out whole, as without this saving.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from functional_optim.base.types import PyTree
from functional_optim.base.windows import Window
from functional_optim.gradients.autodiff.savings.streams import Stream
from functional_optim.jax_compat import provenance
from functional_optim.jax_compat.control_flow import control_of, scan_trees
from functional_optim.jax_compat.jaxprs import (
    Traced,
    bind,
    context_of,
    evaluate,
    plain_zeros,
)
from functional_optim.jax_compat.mesh_axes import as_varying, behind_barrier, manual_axes, varying_axes
from functional_optim.jax_compat.views import View, axis_after, part_after


class Part(NamedTuple):
    """The `value` of a gradient within a `window` of its parameter."""

    value: Any
    window: Window


class Consumer(NamedTuple):
    """What to do with some streams. The keys are their parameters' paths.

    Attributes:
        held: What is carried through the scan for each stream.
        take: Takes what is held for the streams of one scan, and an iteration's parts of them. It returns
            what is held afterwards.
        params: The parameters that `take` overwrites. What is held for each has it as `param`. The scan
            reads its layers from there, since XLA would copy an array that a loop both reads and carries.
    """

    held: dict[str, PyTree]
    take: Callable[[dict[str, PyTree], dict[str, Part]], dict[str, PyTree]]
    params: Mapping[str, jax.Array] = {}


def consumed(
    jaxpr: Any, inputs: Sequence[Any], streams: Mapping[str, Stream], consumer: Consumer
) -> tuple[list[Any], dict[str, PyTree]]:
    """Runs a backward pass. Returns its outputs, with zeros for those consumed, and what `consumer` holds."""
    paths = {streams[path].stacked: path for path in consumer.held}
    held = dict(consumer.held)

    def run(eqn: Any, operands: list[Any]) -> Sequence[Any]:
        positions = {paths[var]: position for position, var in enumerate(eqn.outvars) if var in paths}
        if not positions:
            return bind(eqn, operands)
        with context_of(eqn):
            results, after = _consuming_scan(eqn, operands, positions, streams, consumer)
        held.update(after)
        return results

    return evaluate(jaxpr, inputs, run), held


def _consuming_scan(
    eqn: Any,
    operands: Sequence[Any],
    positions: dict[str, int],
    streams: Mapping[str, Stream],
    consumer: Consumer,
) -> tuple[list[Any], dict[str, PyTree]]:
    """Runs a scan whose results at `positions` go to the consumer."""
    control, (body,) = control_of(eqn)  # type: ignore[misc]
    start, end = control.consts, control.consts + control.carry
    params = {path: consumer.params[path] for path in positions if path in consumer.params}
    layers = [_layers_of(operand, params, streams) for operand in operands[end:]]

    def iteration(carried: Any, sliced: Any) -> tuple[Any, list[Any]]:
        (carry, held), (index, slices) = carried, sliced
        for i, source in enumerate(layers):
            if source is not None:
                path, views = source
                layer = streams[path].window(index).of(held[path].param)
                slices[i] = part_after(views, layer, streams[path].axis, control.length)[0]
        results = evaluate(body, [*operands[:start], *carry, *slices])
        if params:  # XLA overwrites a layer in place only if every read of it provably comes first
            # See https://github.com/openxla/xla/blob/main/xla/service/copy_insertion.h.
            index = _after(results, index)
            results, stacks = behind_barrier((results, {path: held[path].param for path in params}))
            held = held | {path: held[path]._replace(param=stack) for path, stack in stacks.items()}
        parts = {}
        for path, position in positions.items():
            value = part_after(streams[path].views, results[position][None], 0, control.length)
            parts[path], results[position] = Part(value, streams[path].window(index)), None
        return (results[: control.carry], consumer.take(held, parts)), results[control.carry :]

    slices = [
        operand if source is None else None for operand, source in zip(operands[end:], layers, strict=True)
    ]
    carried = list(operands[start:end]), {path: consumer.held[path] for path in positions}
    sliced = jnp.arange(control.length, dtype=jnp.int32), slices
    if manual_axes():  # a carry keeps its type, so it starts with the axes along which it will come to vary
        types = Traced(lambda: iteration(carried, jax.tree.map(lambda x: x[0], sliced))[0], ()).types
        carried = jax.tree.map(lambda value, after: as_varying(value, varying_axes(after)), carried, types)
    (carry, held), stacked = scan_trees(control, iteration, carried, sliced)
    results = zip([*carry, *stacked], eqn.outvars, strict=True)
    return [plain_zeros(var.aval) if result is None else result for result, var in results], held


def _after(results: Sequence[Any], index: jax.Array) -> jax.Array:
    """`index`, as a function of `results` on a CPU, for which XLA may drop a barrier too early."""
    arrays = [array for array in results if jnp.issubdtype(array.dtype, jnp.floating) and array.size]
    if not arrays or any(not jax.typeof(array).sharding.mesh.empty for array in arrays):
        return index

    def delayed() -> jax.Array:
        firsts = [array[(0,) * array.ndim] for array in arrays]
        return index + jnp.any(jnp.stack([first < first for first in firsts]))  # XLA cannot tell that it is 0

    return jax.lax.platform_dependent(cpu=delayed, default=lambda: index)


def _layers_of(
    operand: Any, params: Mapping[str, jax.Array], streams: Mapping[str, Stream]
) -> tuple[str, Sequence[View]] | None:
    """The parameter whose layers a scan's operand holds, and the views between them, if there is one."""
    for origin, views in provenance.viewed_arrays(operand) if params else ():
        for path, param in params.items():
            if origin is param and axis_after(views, streams[path].axis, streams[path].iterations) == 0:
                return path, views
    return None
