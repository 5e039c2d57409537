"""How values vary over the axes of a `shard_map`."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp


def manual_axes() -> tuple[Any, ...]:
    """The axes of the `shard_map`s around the caller."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def varying_axes(aval: Any) -> frozenset[Any]:
    """The axes over which a type says that its values vary."""
    return aval.manual_axis_type.varying


def is_unreduced(aval: Any) -> bool:
    """Whether a type is one of JAX's own for a sum that has not been taken."""
    return bool(aval.sharding.spec.unreduced or aval.manual_axis_type.unreduced)


def as_varying(value: Any, axes: Iterable[Any]) -> Any:
    """`value`, with a type that varies over `axes`."""
    missing = set(axes) - varying_axes(jax.typeof(value))
    return jax.lax.pcast(value, tuple(sorted(missing, key=str)), to="varying") if missing else value


def is_uniform(value: Any, axes: Iterable[Any]) -> bool:
    """Whether `value` is known to be the same all along `axes`. It is not under `check_vma=False`."""
    axes = set(axes)
    if not axes.issubset(manual_axes()) or axes & varying_axes(jax.typeof(value)):
        return False
    return axes <= varying_axes(jax.typeof(as_varying(value, axes)))


def replicated(value: jax.Array) -> jax.Array:
    """Under explicit axes, gives every device all of `value`, so that it can be combined with any other."""
    # A value that was made under `auto_axes` has another mesh than the code around it.
    for mesh in (jax.sharding.get_abstract_mesh(), jax.typeof(value).sharding.mesh):
        if mesh.explicit_axes:
            return jax.reshard(value, jax.NamedSharding(mesh, jax.P()))
    return value


def stacked_over_devices(part: jax.Array, axes: tuple[Any, ...]) -> jax.Array:
    """Every device's `part`, along a new first axis. Unlike `all_gather`, it gives a replicated type."""
    is_mine = jnp.arange(jax.lax.axis_size(axes), dtype=jnp.int32) == jax.lax.axis_index(axes)
    spread = jnp.where(is_mine.reshape(-1, *[1] * part.ndim), part[None], jnp.zeros((), part.dtype))
    return jax.lax.psum(spread, axes)


def sharded_as_rows(indices: jax.Array, values: jax.Array, table: Any) -> tuple[jax.Array, jax.Array]:
    """Under explicit axes, gives every device all entries, with each row split as in the type `table`."""
    mesh, spec = table.sharding.mesh, tuple(table.sharding.spec)
    if not (mesh.explicit_axes or jax.typeof(values).sharding.mesh.explicit_axes):
        return indices, values
    specs = jax.P(), jax.P(None, *spec[1:])
    return jax.reshard((indices, values), tuple(jax.NamedSharding(mesh, each) for each in specs))


def as_factor_of(scalar: jax.Array, value: jax.Array) -> jax.Array:
    """`scalar` in the type that JAX wants for a factor of `value`, which may be an unreduced sum."""
    aval = jax.typeof(value)
    if axes := aval.sharding.spec.unreduced:
        scalar = jax.reshard(scalar, jax.NamedSharding(aval.sharding.mesh, jax.P(reduced=axes)))
    if axes := aval.manual_axis_type.unreduced:
        scalar = jax.lax.pcast(scalar, tuple(sorted(axes, key=str)), to="reduced")
    return scalar


def behind_barrier(tree: Any) -> Any:
    """`optimization_barrier`, without making every array vary along the axes on which any does."""
    leaves, treedef = jax.tree.flatten(tree)
    alike: dict[frozenset[Any], list[int]] = {}
    for i, leaf in enumerate(leaves):
        aval = jax.typeof(leaf)
        alike.setdefault(varying_axes(aval) if hasattr(aval, "manual_axis_type") else frozenset(), []).append(
            i
        )
    for positions in alike.values():
        for i, leaf in zip(
            positions, jax.lax.optimization_barrier([leaves[i] for i in positions]), strict=True
        ):
            leaves[i] = leaf
    return jax.tree.unflatten(treedef, leaves)


def are_tracked(axes: Iterable[Any]) -> bool:
    """Whether types say what varies along some manual axes. They do not under `check_vma=False`."""
    return all(axis in varying_axes(jax.typeof(jax.lax.axis_index(axis))) for axis in axes)


def is_bound(axis: Any) -> bool:
    """Whether a collective could name an axis here, as under a `vmap` with that `axis_name`."""
    try:
        jax.lax.axis_size(axis)
    except NameError:
        return False
    return True


def reduced_sum(value: Any) -> Any:
    """Takes the sum over devices that an unreduced array stands for. Any other value stays as it is."""
    if not isinstance(value, jax.Array) or not is_unreduced(aval := jax.typeof(value)):
        return value
    if axes := aval.manual_axis_type.unreduced:
        value = jax.lax.psum(value, tuple(sorted(axes, key=str)))
    if aval.sharding.spec.unreduced:
        value = jax.reshard(value, aval.sharding.update(spec=jax.P(*aval.sharding.spec.partitions)))
    return value


def greatest(integers: jax.Array, axes: tuple[Any, ...]) -> jax.Array:
    """The maximum over the devices along `axes`. JAX wants its operand to vary along all of those or none."""
    return jax.lax.pmax(as_varying(integers, set(axes) & set(manual_axes())), axes)


def changes_axis_types(before: Any, after: Any) -> bool:
    """Whether two types lie on either side of `auto_axes` or `explicit_axes`."""
    old, new = before.sharding.mesh, after.sharding.mesh
    return not old.empty and not new.empty and old.explicit_axes != new.explicit_axes
