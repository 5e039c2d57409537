"""The slots of one leaf whose rows were edited."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import is_inexact, working_dtype
from functional_optim.base.messages import describe
from functional_optim.base.stacks import Stack
from functional_optim.base.types import Slots
from functional_optim.engine.edits import Sources, has_values, nan_where_out_of_range, take_rows
from functional_optim.engine.options import Options
from functional_optim.engine.placement import across_shards, placed_as_before
from functional_optim.engine.rule import Rule
from functional_optim.engine.storage import Form, Storage


class Version(NamedTuple):
    """A leaf before or after the edit. After it, `stored` is what `init` makes."""

    param: Any
    stack: Stack
    stored: Slots


class _Slot(NamedTuple):
    """How one of a rule's slots follows the edit.

    Attributes:
        name: The slot's name.
        axes: A pair for each of the slot's axes that counts edited rows: that axis, and the parameter's.
        starts_at_param: Whether a new row starts at the parameter's value, and not at the rule's first.
    """

    name: str
    axes: tuple[tuple[int, int], ...]
    starts_at_param: bool


def edited_slots(
    path: str, rule: Rule, options: Options, storage: Storage, old: Version, new: Version, sources: Sources
) -> Slots:
    """What is stored for a leaf after an edit. `options` are those of the leaf's group."""
    dtype, old_shape = jnp.result_type(new.param), np.shape(old.param)
    outline = functools.partial(_outline, rule, options, dtype, old.stack.axes)

    def form_of(version: Version) -> Form:
        param = jax.ShapeDtypeStruct(np.shape(version.param), dtype)
        return storage.form(rule, options, param, version.stack, outline(param.shape), version.stored)

    old_form = form_of(old)
    check_shapes(path, old.stored, old_form.arrays, old_shape)
    if mismatch := old_form.mismatch(path, old.stored):
        raise ValueError(
            f"{mismatch} If only moment_dtype or master_weights has changed, call "
            "opt.convert(old_params, state) first."
        )
    if not new.stored:
        return {}
    if old_form.has_master and not has_values(old.param):
        raise ValueError(
            f"old_params has no values for {path!r}; expected the parameter as it was before the edit, which "
            "tells the rows that keep their master weights from those that were changed."
        )

    # The zeros of a weight, such as ASGD's mean, suit only a leaf or a slice whose count starts at 0.
    adds_within_slices = not sources.keys() <= {*new.stack.axes}
    weights = {slot.name for slot in old_form.encoding.slots if slot.kind == "weight"}
    plan = tuple(
        _Slot(name, axes, starts_at_param=name in weights and adds_within_slices)
        for name, axes in _axes_of_rows(path, outline, old_shape, np.shape(new.param), sources).items()
    )
    arrays = old.param if old_form.has_master else None, new.param, old.stored, new.stored, sources
    edited = _edit(old_form, form_of(new), plan, arrays)
    return placed_as_before(edited, new.stored, old.stored, old.param, new.param)


def check_shapes(path: str, stored: Slots, expected: Mapping[str, Any], old_shape: tuple[int, ...]) -> None:
    """Raises if a leaf's state was made for another shape than the one that it has in `old_params`."""
    for name in sorted(stored.keys() & expected.keys()):
        if stored[name].shape != expected[name].shape:
            raise ValueError(
                f"The state's {name} of {path!r} has shape {stored[name].shape}; expected "
                f"{expected[name].shape}, since old_params has the shape {old_shape} there. Pass the "
                "parameters as they were before the edit as old_params, and describe the edit in rows=."
            )


def _outline(
    rule: Rule, options: Options, dtype: np.dtype, stacked: tuple[int, ...], shape: tuple[int, ...]
) -> Slots:
    """The shapes and dtypes of the rule's slots, for a leaf of `shape` that is stacked on these axes."""
    work = working_dtype(dtype)
    stack = Stack(stacked, tuple(shape[axis] for axis in stacked))
    slice_shape = tuple(size for axis, size in enumerate(shape) if axis not in stacked)

    def first_slots() -> Slots:
        of_one_slice = jax.tree.map(lambda x: jnp.ravel(x)[0] if np.ndim(x) else x, dict(options))
        return rule.init(jnp.zeros(slice_shape, jnp.finfo(work).dtype), of_one_slice)

    outlines = {}
    for name, slot in jax.eval_shape(first_slots).items():
        sizes = list(slot.shape)
        for axis, size in zip(*stack.within(slot.ndim + len(stacked), len(shape)), strict=True):
            sizes.insert(axis, size)
        outlines[name] = jax.ShapeDtypeStruct(tuple(sizes), work if is_inexact(slot) else slot.dtype)
    return outlines  # type: ignore[return-value]


def _axes_of_rows(
    path: str,
    outline: Callable[[tuple[int, ...]], Slots],
    old_shape: tuple[int, ...],
    shape: tuple[int, ...],
    sources: Sources,
) -> dict[str, tuple[tuple[int, int], ...]]:
    """`_Slot.axes` for each slot.

    A slot need not have its parameter's shape: each of Adafactor's factors has only one of a matrix's axes.
    Equal sizes could be chance, so we ask the rule which axes change when an edited one does.
    """
    slots = outline(shape)
    pairs: dict[str, tuple[tuple[int, int], ...]] = dict.fromkeys(slots, ())
    for axis in sources:
        size = old_shape[axis] if old_shape[axis] != shape[axis] else shape[axis] + 1
        others = outline((*shape[:axis], size, *shape[axis + 1 :]))
        for name in sorted(slots.keys() | others.keys()):
            slot, other = slots.get(name), others.get(name)
            changed = _axes_resized(slot, other, (shape[axis], size))
            if changed is None:
                raise ValueError(
                    f"The slot {name!r} of {path!r} is {describe(slot)} for {shape[axis]} rows, and "
                    f"{describe(other)} for {size}; expected an entry for each row, or the same shape for "
                    "both. To start the parameter's state afresh, name it in drop=."
                )
            pairs[name] += tuple((slot_axis, axis) for slot_axis in changed)
    return pairs


def _axes_resized(
    slot: jax.Array | None, other: jax.Array | None, sizes: tuple[int, int]
) -> list[int] | None:
    """The axes along which two slots have `sizes`, or `None` if their shapes differ in any other way."""
    if slot is None or other is None or slot.ndim != other.ndim:
        return None
    changed = [axis for axis in range(slot.ndim) if slot.shape[axis] != other.shape[axis]]
    return changed if all((slot.shape[axis], other.shape[axis]) == sizes for axis in changed) else None


@functools.partial(jax.jit, static_argnums=range(3))
def _edit(
    old_form: Form,
    form: Form,
    plan: tuple[_Slot, ...],
    arrays: tuple[jax.Array | None, jax.Array, Slots, Slots, Sources],
) -> Slots:
    """Loads the old slots, takes their rows, and stores them again."""

    def edit(old_param: Any, param: jax.Array, stored: Slots, fresh: Slots, sources: Sources) -> Slots:
        old_slots = old_form.encoding.decode(stored)
        value, first_slots = form.load(param, fresh)

        # An old master goes on only where the new parameter is still that master, rounded.
        if old_form.has_master:
            old_param = old_param.astype(param.dtype)
            old_value = old_form.master.load(old_param, stored)
            is_unchanged = take_rows(old_param, param, sources) == param
            value = jnp.where(is_unchanged, take_rows(old_value, value, sources), value)

        slots = {}
        for name, axes, starts_at_param in plan:
            slot_sources = {axis: sources[param_axis] for axis, param_axis in axes}
            slot = take_rows(old_slots[name], value if starts_at_param else first_slots[name], slot_sources)
            slots[name] = nan_where_out_of_range(slot, old_slots[name].shape, slot_sources)
        edited = form.create(value, slots)[1]

        # Encoding anew would round codes a second time, at each edit. So rows that have companions of their
        # own take their codes and companions along.
        encoded, old_shape = form.encoding.arrays(), old_form.master.shape
        has_codes = not form.encoding.is_cast and type(form.encoding) is type(old_form.encoding)
        if has_codes and all(
            _has_rows(stored[name], old_shape, sources) and _has_rows(edited[name], param.shape, sources)
            for name in encoded
        ):
            edited |= {name: take_rows(stored[name], edited[name], sources) for name in encoded}
        return edited

    return across_shards(edit, arrays, like=arrays[3])


def _has_rows(array: jax.Array, shape: tuple[int, ...], sources: Sources) -> bool:
    """Whether `array` has an entry for each row of a parameter of `shape`, along each edited axis."""
    return array.ndim == len(shape) and all(array.shape[axis] == shape[axis] for axis in sources)
