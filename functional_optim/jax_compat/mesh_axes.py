"""How values vary over the axes of a `shard_map`."""

import math
from collections.abc import Iterable, Sequence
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


def assembled(
    stacked: jax.Array,
    shape: Sequence[int],
    mesh: Any,
    splits: Sequence[tuple[Any, ...]],
    copies: tuple[Any, ...],
) -> jax.Array:
    """Turns each device's flags for its block of an array into flags for the whole, which has `shape`.

    `splits` has the axes that split each dimension, and `copies` those along which blocks are repeated.
    """
    axes = tuple(axis for axis in mesh.axis_names if axis in copies or any(axis in each for each in splits))
    # If a block has one flag for a whole dimension, so does the result: the devices' flags are OR-ed.
    sizes = [math.prod(mesh.shape[axis] for axis in split) for split in splits]
    kept = [split if stacked.shape[1 + i] * sizes[i] == shape[i] else () for i, split in enumerate(splits)]
    merged = tuple(axis for axis in axes if not any(axis in each for each in kept))

    def block(flags: jax.Array) -> jax.Array:
        return jax.lax.psum(flags[0].astype(jnp.int32), merged) > 0 if merged else flags[0]

    specs: dict[str, Any] = {"in_specs": jax.P(axes), "out_specs": jax.P(*(split or None for split in kept))}
    return jax.shard_map(block, mesh=mesh, axis_names=frozenset(axes), **specs)(stacked)


def sharded_as_rows(indices: jax.Array, values: jax.Array, table: Any) -> tuple[jax.Array, jax.Array]:
    """Under explicit axes, gives every device all entries, with each row split as in the type `table`."""
    mesh, spec = table.sharding.mesh, tuple(table.sharding.spec)
    if not (mesh.explicit_axes or jax.typeof(values).sharding.mesh.explicit_axes):
        return indices, values
    specs = jax.P(), jax.P(None, *spec[1:])
    return jax.reshard((indices, values), tuple(jax.NamedSharding(mesh, each) for each in specs))
