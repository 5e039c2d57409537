"""Tracing a function again once the program shows how its arrays lie over automatic mesh axes.

Those shardings are no part of a tracer's type. They first appear when `jit` lowers, on the program's
arguments and on its sharding constraints.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from functional_optim.jax_compat.jaxprs import Traced
from functional_optim.jax_compat.lowering import Origin, Target, bind_late
from functional_optim.jax_compat.primitives import has_side_effects

Spec: TypeAlias = tuple[tuple[str, ...], ...]
"""For each dimension of an array, the mesh axes that split it."""

_ELEMENTWISE = {f"stablehlo.{name}" for name in ("convert", "add", "subtract", "multiply", "divide")}


def run_or_replace(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    watched: Any,
    replacement: Callable[[Any], Callable[..., Any] | None],
) -> Any:
    """Returns `function(*args)`, which a compiled program may get from another function.

    Args:
        function: Closes over no traced value.
        args: Trees of arrays.
        watched: A tree of arrays.
        replacement: Takes a tree like `watched`, with a `Spec` for each array whose sharding is declared and
            `None` for the others. It returns a function that computes the same as `function`, or `None`.
    """
    (leaves, args_tree), (others, watched_tree) = jax.tree.flatten(args), jax.tree.flatten(watched)
    plain = Traced(lambda args, _: function(*args), (args, watched))
    if has_side_effects(plain.jaxpr) or not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return plain((args, watched))
    count, x64 = len(leaves), jax.config.read("jax_enable_x64")

    def flat(_: Target, origins: Callable[[], list[Origin]] | None, *operands: Any) -> list[Any]:
        chosen = None
        if origins is not None:
            chosen = replacement(jax.tree.unflatten(watched_tree, map(_spec_of, origins()[count:])))
        if chosen is None:
            return jax.tree.leaves(plain(operands))
        with jax.enable_x64(x64):  # lowering may happen outside the caller's context
            return jax.tree.leaves(chosen(*jax.tree.unflatten(args_tree, operands[:count])))

    results = bind_late(flat, [*leaves, *others], plain.jaxpr.out_avals, body=plain.jaxpr)
    return jax.tree.unflatten(plain.treedef, results)


def _spec_of(origin: Origin) -> Spec | None:
    """The sharding that the program declares for a value, or for one that it is a cast or scaling of."""
    try:
        return _declared(origin.identity)
    except (ImportError, AttributeError, TypeError):  # MLIR's bindings have changed, which only costs time
        return None


def _declared(value: Any) -> Spec | None:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import sdy

    while not isinstance(value.owner, ir.Block) and value.owner.operation.name in _ELEMENTWISE:
        value = value.owner.operands[0]
    if isinstance(value.owner, ir.Block):
        owner = value.owner.owner.operation
        if owner.name != "func.func" or "arg_attrs" not in owner.attributes:
            return None
        attributes = ir.DictAttr(
            ir.ArrayAttr(owner.attributes["arg_attrs"])[ir.BlockArgument(value).arg_number]
        )
        name = "sdy.sharding"
    elif value.owner.operation.name == "sdy.sharding_constraint":
        attributes, name = value.owner.operation.attributes, "sharding"
    else:
        return None
    if name not in attributes:
        return None
    spec = []
    for entry in sdy.TensorShardingAttr(attributes[name]).dimension_shardings:
        dimension = sdy.DimensionShardingAttr(entry)
        if not dimension.is_closed:  # the compiler may split it further
            return None
        spec.append(tuple(sdy.AxisRefAttr(axis).name for axis in dimension.axes))
    return tuple(spec)
