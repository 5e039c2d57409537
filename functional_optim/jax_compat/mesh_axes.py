"""How values vary over the axes of a `shard_map`."""

from collections.abc import Iterable
from typing import Any

import jax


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
