"""The steps that reach only some slices or rows of a table. Each takes its own note, and moves its flags."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.base.windows import Window
from functional_optim.gradients.autodiff.parts import moving
from functional_optim.gradients.autodiff.presence import flags
from functional_optim.gradients.autodiff.presence.flags import PARTLY, SOMETIMES, Flag, Listing
from functional_optim.gradients.autodiff.presence.plans import Part
from functional_optim.gradients.rows import UNUSED
from functional_optim.gradients.slices import varying_rank
from functional_optim.jax_compat import lookups
from functional_optim.jax_compat.mesh_axes import greatest
from functional_optim.jax_compat.provenance import before_made_varying
from functional_optim.jax_compat.rearrangements import Move


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lookup(Part):
    """Some of a table's `length` rows. The note says which, and there is none if the result is empty.

    If `is_window`, the result is a table too: a run of whole rows.
    """

    length: int
    is_window: bool = False

    is_lookup = True

    def note(self, eqn: Any, operands: Sequence[Any]) -> jax.Array:
        return lookups.rows_read(eqn, operands)

    def outline(self, results: Sequence[Flag]) -> list[Flag]:
        return [PARTLY if flags.is_certain(results[0]) else SOMETIMES]

    def follow(self, results: Sequence[Flag], notes: Sequence[Any], names: Mapping[Any, Any]) -> list[Flag]:
        (flag,) = results
        if not notes:
            return [Listing(jnp.asarray(flags.whole(flag)), jnp.full(1, UNUSED, jnp.int32), self.length)]
        return [moving.looked_up(flag, notes[0], self.length, self.is_window)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LookupInCopies(Lookup):
    """A lookup along `axis` of an array that holds a copy of the table for each example."""

    axis: int

    def note(self, eqn: Any, operands: Sequence[Any]) -> jax.Array:
        return lookups.rows_read(eqn, operands, self.axis)

    def follow(self, results: Sequence[Flag], notes: Sequence[Any], names: Mapping[Any, Any]) -> list[Flag]:
        return [moving.looked_up_in_copies(results[0], notes[0], self.length, self.axis, self.axes[0])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Copy(Part):
    """The broadcast that makes those copies of a whole table of `length` rows."""

    length: int

    def outline(self, results: Sequence[Flag]) -> list[Flag]:
        return [flags.moved(results[0], self.axes[0])]

    def follow(self, results: Sequence[Flag], notes: Sequence[Any], names: Mapping[Any, Any]) -> list[Flag]:
        (flag,) = self.outline(results)
        if varying_rank(flag) != 1:
            return [flag]
        rows = jnp.where(flag.ravel(), jnp.arange(self.length, dtype=jnp.int32), UNUSED)
        return [Listing(flag.any(), rows, self.length)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rearranged(Part):
    """The slices of some stacks in other places, as after `rev` or `concatenate`."""

    moves: tuple[Move, ...]

    def outline(self, results: Sequence[Flag]) -> list[Flag]:
        uses: list[list[Flag]] = [[] for _ in self.operands]
        for move in self.moves:
            uses[move.operand].append(moving.before_move(results[move.result], move))
        return [functools.reduce(flags.either, of_operand, False) for of_operand in uses]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reshaped(Part):
    """A stack in another shape, such as layers in blocks. `shapes` has the old one and the new one."""

    shapes: tuple[tuple[int, ...], tuple[int, ...]]

    def outline(self, results: Sequence[Flag]) -> list[Flag]:
        return [moving.before_reshape(results[0], *self.shapes)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gathered(Part):
    """The shards of a stack or a table on the devices along `names`, each with `length` indices of `axis`."""

    names: tuple[Any, ...]
    axis: int
    length: int

    differs_by_device = True

    def outline(self, results: Sequence[Flag]) -> list[Flag]:
        return [flags.outline(results[0])]

    def follow(self, results: Sequence[Flag], notes: Sequence[Any], names: Mapping[Any, Any]) -> list[Flag]:
        """A part of a shard is reached if any of the devices that gather it reaches that part."""
        (flag,) = results
        if flag is True:
            return [flag]
        axes = tuple(names.get(name, name) for name in self.names)
        start = jax.lax.axis_index(axes) * self.length
        if isinstance(flag, Listing):
            return [self._own_rows(flag, axes, start)]
        flag = Window(self.axis, start, self.length).of_flag(flags.on_any_device(flag, axes))
        return [flags.moved(flag, self.axes[0])]

    def _own_rows(self, listing: Listing, axes: tuple[Any, ...], start: jax.Array) -> Listing:
        present = flags.on_any_device(listing.present, axes)
        is_mine = jnp.arange(jax.lax.axis_size(axes), dtype=jnp.int32) == jax.lax.axis_index(axes)
        rows = greatest(jnp.where(is_mine[:, None], listing.indices[None], UNUSED), axes).ravel()
        if self.axis != 0:
            return Listing(present, rows, listing.length)
        is_own = (start <= rows) & (rows < start + self.length)
        return Listing(present, jnp.where(is_own, rows - start.astype(rows.dtype), UNUSED), self.length)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unstack(Part):
    """Each row of a table as a result of its own."""

    def outline(self, results: Sequence[Flag]) -> list[Flag]:
        if all(flag is results[0] for flag in results):
            return [flags.outline(results[0])]
        return [PARTLY if any(map(flags.is_certain, results)) else SOMETIMES]

    def follow(self, results: Sequence[Flag], notes: Sequence[Any], names: Mapping[Any, Any]) -> list[Flag]:
        if all(flag is True for flag in results):
            return [True]
        arrays = list(map(flags.as_array, results))
        shape = flags.widest(*(array.shape for array in arrays))
        return [jnp.stack([flags.widened(array, shape) for array in arrays])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(Part):
    """A `ragged_dot` of some tokens and a stack. The note says which experts have any tokens."""

    def note(self, eqn: Any, operands: Sequence[Any]) -> jax.Array:
        # Devices that split only the experts' columns agree on the flags, and the type must say so.
        has_tokens = before_made_varying(operands[2]) > 0
        return has_tokens.reshape(*[1] * (lookups.expert_axis(eqn) or 0), -1)

    def outline(self, results: Sequence[Flag]) -> list[Flag]:
        return [flags.whole(results[0]), SOMETIMES]

    def follow(self, results: Sequence[Flag], notes: Sequence[Any], names: Mapping[Any, Any]) -> list[Flag]:
        flag = flags.whole(results[0])
        return [flag, flags.only_if(flag, notes[0])]
