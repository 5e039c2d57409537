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
