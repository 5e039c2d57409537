"""Moving each parameter's step count, moments and scalars between torch's entries and a `State`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from functional_optim.base.messages import listing
from functional_optim.base.paths import flatten
from functional_optim.base.types import PyTree
from functional_optim.engine.groups import Member
from functional_optim.engine.optimizer import Optimizer, config_of, from_config
from functional_optim.engine.state import State
from functional_optim.engine.storage import MASTER_NAMES
from functional_optim.engine.storage.masters import FullMaster
from functional_optim.interop.blockwise_moments import as_own_entry
from functional_optim.interop.layouts.tensor_mapping import Link, TensorMap, Write
from functional_optim.interop.state.optimizer_options import plain
from functional_optim.interop.state.param_groups import TorchGroup
from functional_optim.interop.state.slice_entries import SliceEntries
from functional_optim.interop.tensors import (
    aligned_empty,
    discard,
    in_place_of,
    is_tensor,
    overwritten,
    release,
    to_tensor,
    view_of,
)
from functional_optim.interop.torch_optimizers import BITSANDBYTES, RECORDS, UNKNOWN, slot_shape
from functional_optim.interop.torch_types import Tensor
from functional_optim.interop.weights import Weight

_LARGEST_COUNT = np.iinfo(np.int32).max
_ADD_SLOTS = ("amsgrad", "centered", "momentum")  # the options that decide which state there is


class _Entry(NamedTuple):
    """torch's state of one parameter. It has no `items` if the parameter never stepped."""

    group: TorchGroup
    step: int
    items: dict[str, Any]


def steps_of(group: TorchGroup) -> list[int]:
    """Each parameter's step count. Where torch keeps none, it is 1 once there is state."""
    steps = []
    for place, entry in enumerate(group.entries()):
        of_group = group.options.get("step", 1 if entry else 0)  # Apex keeps its count there
        step = plain(entry.get("step", of_group))
        if not (isinstance(step, int | float) and 0 <= step < np.inf and step == int(step)):
            name = group.weights[place].name if group.weights else group.options["params"][place]
            raise ValueError(f"The step of {name!r} is {step!r}; expected a whole number, 0 or more.")
        steps.append(min(int(step), _LARGEST_COUNT))
    return steps


def read_state(
    opt: Optimizer, params: PyTree, groups: Sequence[TorchGroup], mapping: TensorMap, slices: SliceEntries
) -> State:
    """Returns the state of `opt`, with torch's counts, moments and scalars in it."""
    entries = {
        weight: _Entry(group, step, items)
        for group in groups
        for weight, step, items in zip(group.weights, steps_of(group), group.entries(), strict=True)
    }
    masters = {weight: master for group in groups for weight, master in group.masters().items()}
    in_floats = _with_castable_slots(opt)
    state = in_floats.init(params)
    structures: dict[str, Any] = {name: jax.tree.structure(tree) for name, tree in state.slots.items()}
    slots = {name: flatten(tree).by_path() for name, tree in state.slots.items()}
    state = state._replace(slots={})  # so that each fresh slot is freed when it is replaced
    steps = np.array(state.steps)
    scalars = {name: np.array(vector) for name, vector in state.scalars.items()}
    for path, links in mapping.links.items():
        if (member := slices.member(links[0])) is None:
            continue
        names = [name for name in slots if path in slots[name] and name not in MASTER_NAMES]
        for link in links:
            for weight in link.weights:
                _check_entry(weight, entries[weight], names, _scalar_names(member))
            numbers = _common_numbers(link, [entries[weight] for weight in link.weights], member)
            steps[slices.entries(link)] = numbers.pop("step")
            for name, value in numbers.items():
                scalars[name][slices.entries(link)] = value
        for name in names:
            slots[name][path] = _filled_slot(name, slots[name][path], links, entries)
        if path in slots.get(FullMaster.name, ()) and links[0].weights[0] in masters:
            exact = mapping.leaf(path, lambda weight: view_of(masters[weight]))
            slots[FullMaster.name][path] = in_place_of(slots[FullMaster.name][path], exact)
    state = state._replace(
        steps=in_place_of(state.steps, steps),
        slots={name: structure.unflatten(slots[name].values()) for name, structure in structures.items()},
        scalars={name: in_place_of(state.scalars[name], vector) for name, vector in scalars.items()},
    )
    return state if in_floats == opt else opt.convert(params, state)[1]


def _with_castable_slots(opt: Optimizer) -> Optimizer:
    """`opt`, with floats in place of slots that must be encoded together, which is done once all are read."""
    config = config_of(opt)
    members = (
        dataclasses.replace(member, storage={**member.storage, "moment_dtype": None})
        if not config.storage_of(member).encoding.is_cast
        else member
        for member in config.members
    )
    return from_config(dataclasses.replace(config, members=tuple(members)))


def _scalar_names(member: Member) -> list[str]:
    return list(member.rule.init_scalars(member.options))


def _check_entry(weight: Weight, entry: _Entry, slots: Sequence[str], scalars: Sequence[str]) -> None:
    if not entry.items:
        return
    record = entry.group.record
    if (held := sorted(entry.items.keys() - {"step"})) != (expected := sorted({*slots, *scalars})):
        options = [f"{key}={entry.group.options[key]}" for key in _ADD_SLOTS if key in entry.group.options]
        cause = f", for {' and '.join(options)}" if options else ""
        for other in RECORDS:
            if other is not record and entry.items.keys() & other.scalars:
                cause = f", since its group lacks the {other.mark!r} of {other.name}"
        raise ValueError(
            f"torch's state of {weight.name!r} holds {listing(held)}; expected {listing(expected)}{cause}."
        )
    if "step" not in {*entry.items, *entry.group.options} and record is not UNKNOWN and record.keeps_steps:
        raise ValueError(f"torch's state of {weight.name!r} has no step; expected a step count.")
    for name in slots:
        if (shape := tuple(np.shape(entry.items[name]))) != slot_shape(name, weight.shape):
            raise ValueError(
                f"torch's {name} of {weight.name!r} has shape {shape}; expected "
                f"{slot_shape(name, weight.shape)}."
            )


def _common_numbers(link: Link, entries: Sequence[_Entry], member: Member) -> dict[str, float]:
    """The count and the scalars, which the tensors that are fused into one leaf must share."""
    each = []
    for entry in entries:
        is_counted = bool(entry.items) or member.rule.counts_absent_steps(member.options)
        scalars = {name: plain(entry.items[name]) for name in _scalar_names(member) if entry.items}
        each.append({"step": entry.step if is_counted else 0, **scalars})
    for weight, numbers in zip(link.weights, each, strict=True):
        name = next((name for name in numbers if numbers[name] != each[0].get(name)), None)
        if name is not None:
            raise ValueError(
                f"The leaf {link.label!r} fuses {link.weights[0].name!r} and {weight.name!r}, whose {name} "
                f"is {each[0].get(name)} and {numbers[name]}; expected one value. Give them separate leaves."
            )
    return each[0]


def _filled_slot(
    name: str, fresh: jax.Array, links: Sequence[Link], entries: Mapping[Weight, _Entry]
) -> jax.Array:
    def has_stepped(link: Link) -> bool:
        return all(entries[weight].items for weight in link.weights)

    stepped = list(filter(has_stepped, links))
    if not stepped:
        return fresh
    slot = aligned_empty(fresh.shape, fresh.dtype)
    if len(stepped) < len(links):
        slot[...] = fresh
    discard(fresh)
    for link in stepped:
        tensors = [entries[weight].items[link.torch_name(name)] for weight in link.weights]
        arrays = [view_of(x) if is_tensor(x) else np.asarray(x) for x in tensors]
        link.within(slot)[...] = link.slot_to_jax(name, arrays)
        for tensor in tensors:
            release(tensor)
    return overwritten(fresh, slot)


def entry_writes(
    state: State,
    slots: Mapping[str, Mapping[str, jax.Array]],
    groups: Sequence[TorchGroup],
    mapping: TensorMap,
    slices: SliceEntries,
) -> list[Write]:
    """Prepares to replace torch's entries. A parameter that never stepped gets none, as in torch.

    `slots` has each slot's arrays under their paths. The entry of a leaf that is frozen in JAX stays.
    """
    vectors = {name: np.asarray(vector) for name, vector in state.scalars.items()}
    vectors["step"] = np.maximum(np.asarray(state.steps), 0)  # a leaf with a negated count has no entry yet
    writes: list[Write] = []
    for group in groups:
        kind, shared, counts = group.record, group.counts_by_group, set()
        for key, weight, old in zip(group.options["params"], group.weights, group.entries(), strict=True):
            links = [link for link, _ in mapping.holders[weight]]
            if (member := _common_member(weight, links, slices)) is None:
                continue
            at = np.concatenate([slices.entries(link) for link in links])
            numbers = {
                n: _one_number(n, vectors[n][at], weight, links) for n in ("step", *_scalar_names(member))
            }
            counts.add(step := numbers["step"])
            arrays = mapping.slots(weight, slots)
            if not arrays or not (step or kind.state_at_once):
                writes.append(functools.partial(group.state.pop, key, None))
                continue
            entry: dict[str, Tensor | float] = {
                name: _scalar(group, weight, old.get(name), x) for name, x in numbers.items()
            }
            if shared or not kind.keeps_steps:
                del entry["step"]
            elif kind.integer_steps:
                entry["step"] = step
            cast = group.is_live and not kind.float32_moments
            entry |= {name: _moment(to_tensor(array), weight, cast) for name, array in arrays.items()}
            if kind is BITSANDBYTES:
                entry = as_own_entry(entry, group.state.get(key) or {})
            writes.append(functools.partial(group.state.__setitem__, key, entry))
        if shared and len(counts) > 1:
            raise ValueError(
                f"The step counts of {listing(w.name for w in group.weights)} are {sorted(counts)}, but Apex "
                'keeps one for the group. Train with step_count="per_group", or write into torch.optim.AdamW.'
            )
        if shared and counts:
            writes.append(
                functools.partial(group.options.update, step=like(group.options.get("step"), *counts))
            )
    return writes


def master_writes(
    groups: Sequence[TorchGroup], mapping: TensorMap, values: Mapping[str, jax.Array]
) -> list[Write]:
    """Prepares to update Apex's float32 copies, from which its next step would restore the old weights."""
    writes: list[Write] = []
    for group in groups:
        for weight, master in group.masters().items():
            writes.append(functools.partial(master.copy_, to_tensor(mapping.tensor(weight, values))))
    return writes


def _common_member(weight: Weight, links: Sequence[Link], slices: SliceEntries) -> Member | None:
    paths = {slices.owner(link) is None: link.path for link in links}
    if len(paths) > 1:
        raise ValueError(
            f"{paths[True]!r} is frozen and {paths[False]!r} is not, but both are parts of torch's one "
            f"tensor {weight.name!r}, which would train as a whole."
        )
    return slices.member(links[0])


def _one_number(name: str, values: np.ndarray, weight: Weight, links: Sequence[Link]) -> float:
    if len(distinct := np.unique(values).tolist()) > 1:
        raise ValueError(
            f"torch's one tensor {weight.name!r} is {listing(link.label for link in links)}, whose {name} "
            f"takes the values {distinct}; expected one, as torch keeps no more."
        )
    return distinct[0]


def like(old: Any, value: Any) -> Any:
    """`value`, as a tensor wherever `old` is one."""
    if isinstance(value, tuple) and isinstance(old, tuple | list) and len(old) == len(value):
        return tuple(map(like, old, value))
    return old.new_full(old.shape, value) if is_tensor(old) else value


def _scalar(group: TorchGroup, weight: Weight, old: object, value: float) -> Tensor:
    import torch

    if is_tensor(old):
        return like(old, value)
    fused, capturable = group.options.get("fused"), group.options.get("capturable")
    double = torch.get_default_dtype() == torch.float64 and not fused
    beside = group.is_live and (group.record.scalars_on_device or fused or capturable)
    dtype = torch.float64 if double else torch.float32
    return torch.tensor(value, dtype=dtype, device=weight.tensor.device if beside else "cpu")


def _moment(tensor: Tensor, weight: Weight, cast: bool) -> Tensor:
    """A live torch optimizer needs its moments in the parameter's dtype and memory format."""
    import torch

    param = weight.tensor
    dtype = param.dtype if cast else tensor.dtype
    if tensor.shape != param.shape or param.is_contiguous():
        return tensor.to(param.device, dtype)
    return torch.empty_like(param, dtype=dtype).copy_(tensor)
