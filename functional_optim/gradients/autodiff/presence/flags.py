"""Whether a gradient reaches a value, and how that answer is combined and moved.

| a flag | says that the value is reached |
| --- | --- |
| `False`, `True` | never, or always and as a whole |
| `Unknown` | as the notes will tell. It appears only in a walk without notes |
| a boolean array | where it is true. It lines up with the value's leading axes, as a `Maybe`'s flag does |
| `Listing` | in some rows. It appears only on a table |
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from functional_optim.gradients import slices
from functional_optim.gradients.rows import UNUSED
from functional_optim.jax_compat.axes import Axes
from functional_optim.jax_compat.dropping_scatter import scatter
from functional_optim.jax_compat.mesh_axes import greatest


@dataclasses.dataclass(frozen=True)
class Unknown:
    """A flag that depends on the notes.

    Attributes:
        is_certain: Whether some part of the value is always reached.
        gates: The `(switch, branch, count)` of each mapped branch that is enough to reach it. Every example
            takes some branch, so a value that all of them use gets a plain array, as under a `cond`.
    """

    is_certain: bool = False
    gates: frozenset[tuple[int, int, int]] = frozenset()


SOMETIMES, PARTLY = Unknown(), Unknown(is_certain=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Listing:
    """The `indices` of the reached rows among `length`, with -1 for an unused entry.

    A table can be `present` with no row listed, as after a lookup of no ids.
    """

    present: jax.Array
    indices: jax.Array
    length: int = dataclasses.field(metadata={"static": True})


Flag: TypeAlias = Any
"""One of the kinds in the table above."""


def is_certain(flag: Flag) -> bool:
    """Whether a flag is known, without the notes, to reach at least a part of its value."""
    return flag is True or (isinstance(flag, Unknown) and flag.is_certain)


def outline(flag: Flag) -> Flag:
    """What a walk without notes, in another plan, may assume of a flag."""
    if isinstance(flag, bool):
        return flag
    return PARTLY if is_certain(flag) else SOMETIMES


def whole(flag: Flag) -> Flag:
    """Whether any part is reached. That is PyTorch's answer wherever an operation takes the whole tensor."""
    if isinstance(flag, bool | Unknown):
        return True if is_certain(flag) else flag
    if isinstance(flag, Listing):
        return flag.present
    return flag.any() if flag.ndim else flag


def as_array(flag: Flag) -> jax.Array:
    """A flag that is not `Unknown` as booleans."""
    if isinstance(flag, Listing):
        return scatter(jnp.zeros(flag.length, bool), flag.indices, True, "set")
    return jnp.asarray(flag)


def widest(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Broadcasts shapes that line up at their first axes."""
    return jnp.broadcast_shapes(*(shape[::-1] for shape in shapes))[::-1]


def widened(flag: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """An array of flags in a shape that `widest` has given."""
    return jnp.broadcast_to(slices.padded(flag, len(shape)), shape)


def either(first: Flag, second: Flag) -> Flag:
    """The flag of a value that has two uses."""
    if first is False or first is second or second is True:
        return second
    if second is False or first is True:
        return first
    if isinstance(first, Unknown):
        gates = first.gates | second.gates
        for switch, _, count in second.gates:
            if all((switch, branch, count) in gates for branch in range(count)):
                return True
        return Unknown(first.is_certain or second.is_certain, gates)
    if isinstance(first, Listing) and isinstance(second, Listing):
        indices = jnp.concatenate([first.indices, second.indices])
        return Listing(first.present | second.present, indices, first.length)
    if any(not isinstance(flag, Listing) and flag.ndim == 0 for flag in (first, second)):
        # As in PyTorch, a table that is also used whole has a dense gradient.
        first, second = (flag.present if isinstance(flag, Listing) else flag for flag in (first, second))
    return slices.either(as_array(first), as_array(second))


def only_if(flag: Flag, condition: jax.Array) -> Flag:
    """`flag` where `condition` is true. That is a scalar, or lines up with the value."""
    if isinstance(flag, bool):
        return condition if flag else False
    if isinstance(flag, Listing):
        return Listing(flag.present & condition, jnp.where(condition, flag.indices, UNUSED), flag.length)
    return slices.both(flag, condition)


def one_of(flags: Sequence[Flag], is_taken: Any) -> Flag:
    """The flag of the branch `i` for which `is_taken(i)` is true. Without notes, `is_taken` is `None`."""
    if all(flag is flags[0] for flag in flags):
        return flags[0]
    if is_taken is None:
        if all(map(is_certain, flags)):
            return PARTLY
        return SOMETIMES
    so_far: Flag = False
    for i, flag in enumerate(flags):
        if flag is False:
            continue
        flag = only_if(flag, is_taken(i))
        both_list = isinstance(flag, Listing) and isinstance(so_far, Listing)
        so_far = _overlaid(so_far, flag) if both_list else either(so_far, flag)
    return so_far


def _overlaid(first: Any, second: Any) -> Listing:
    """The sum of two listings of which at most one lists anything, so that they can share their entries."""
    sizes = [listing.indices.shape[0] for listing in (first, second)]
    most = max(sizes) if all(isinstance(size, int) for size in sizes) else jax.core.max_dim(*sizes)
    padded = [
        jnp.pad(listing.indices, (0, most - size), constant_values=UNUSED)
        for listing, size in zip((first, second), sizes, strict=True)
    ]
    return Listing(first.present | second.present, jnp.maximum(*padded), first.length)


def moved(flag: Flag, axes: Axes) -> Flag:
    """The flag of an operand, from that of the result. It is merged along the axes that are not kept."""
    if isinstance(flag, bool | Unknown):
        return flag if any(to is not None for to in axes) else whole(flag)
    if isinstance(flag, Listing):
        if axes[:1] == (0,):
            return flag
        if 0 not in axes:
            return flag.present
        flag = as_array(flag)
    varying = slices.varying_axes(flag)
    kept = {axis: to for axis, to in enumerate(axes) if to in varying}
    if not kept:
        return whole(flag)
    if len(kept) == len(varying) and all(axis == to for axis, to in kept.items()):
        return flag
    merged = [axis for axis in range(flag.ndim) if axis not in kept.values()]
    shape = [flag.shape[kept[axis]] if axis in kept else 1 for axis in range(max(kept) + 1)]
    return flag.any(merged, keepdims=True).transpose(*kept.values(), *merged).reshape(shape)


def in_any(stacked: Flag) -> Flag:
    """Merges the flags of one value that the iterations of a loop, or some devices, have stacked."""
    if isinstance(stacked, Listing):
        return Listing(stacked.present.any(), stacked.indices.ravel(), stacked.length)
    return stacked.any(axis=0)


def on_any_device(flag: Flag, axes: tuple[Any, ...]) -> Flag:
    """A flag that is no `Listing`, made the same on all devices along `axes`."""
    if not axes or isinstance(flag, bool | Unknown):
        return flag
    return greatest(flag.astype(jnp.int32), axes) > 0
