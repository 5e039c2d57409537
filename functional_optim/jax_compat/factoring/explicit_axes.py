"""Running one example's equations under a `vmap` whose examples are split over explicit mesh axes.

JAX refuses two things there. An example's own array cannot be split over an axis that splits the examples,
yet under FSDP its gradient has that type. And JAX cannot work out the shardings of most mapped lookups. So
each equation runs with the axes left to the compiler, and its results get the types that they were traced
with, less the examples' axes.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import NamedSharding

from functional_optim.jax_compat.jaxprs import context_of

BatchAxes: TypeAlias = frozenset[Hashable]


def _without(sharding: NamedSharding, axes: BatchAxes) -> NamedSharding:
    entries = []
    for entry in sharding.spec:
        entries.append(tuple(name for name in jax.tree.leaves(entry) if name not in axes))
    return sharding.update(spec=jax.P(*(entry or None for entry in entries)))


def gathered_over(value: Any, axes: BatchAxes) -> Any:
    """`value`, whole along `axes`."""
    if not axes or not isinstance(aval := jax.typeof(value), jax.core.ShapedArray):
        return value
    is_split = not axes.isdisjoint(jax.tree.leaves(tuple(aval.sharding.spec)))
    return jax.reshard(value, _without(aval.sharding, axes)) if is_split else value


def by_compiler(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function of one example's arrays. No explicit axis splits its results."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return function(*args)
    whole = NamedSharding(mesh, jax.P())
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=whole)(*args)


def run_equation(
    eqn: Any,
    run: Callable[[dict[str, Any], Sequence[Any], Any], tuple[list[Any], Any]],
    operands: Sequence[Any],
    notes: Any,
    axes: BatchAxes,
) -> tuple[list[Any], Any]:
    """Returns `run(parameters, operands, notes)`: the equation's results, and a tree of further arrays."""
    types = [var.aval for var in eqn.outvars]
    are_arrays = all(isinstance(atom.aval, jax.core.ShapedArray) for atom in (*eqn.invars, *eqn.outvars))
    with context_of(eqn):
        if not (types and are_arrays and types[0].sharding.mesh.explicit_axes):
            return run(eqn.params, operands, notes)
        shardings, mesh = [_without(aval.sharding, axes) for aval in types], types[0].sharding.mesh

        def on_automatic_axes(operands: Sequence[Any], notes: Any) -> tuple[list[Any], Any]:
            params, automatic = dict(eqn.params), jax.sharding.get_abstract_mesh()
            for name, value in eqn.params.items():
                if isinstance(value, NamedSharding):
                    # Any other parameter only says what the type of the result does.
                    is_constraint = eqn.primitive.name == "sharding_constraint"
                    spec = _without(value, axes).spec if is_constraint else jax.P(*[None] * len(value.spec))
                    params[name] = NamedSharding(automatic, spec)
            return run(params, operands, notes)

        wanted = shardings, NamedSharding(mesh, jax.P())
        return jax.sharding.auto_axes(on_automatic_axes, axes=mesh.explicit_axes, out_sharding=wanted)(
            operands, notes
        )
