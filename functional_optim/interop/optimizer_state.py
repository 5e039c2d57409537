"""Moving each parameter's step count, moments and scalars between torch's entries and a `State`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from functional_optim.base.messages import listing
from functional_optim.base.paths import flatten
from functional_optim.engine.groups import Member
from functional_optim.engine.state import State
from functional_optim.engine.storage import MASTER
from functional_optim.interop.optimizer_options import plain
from functional_optim.interop.param_groups import TorchGroup
from functional_optim.interop.tensor_mapping import Link, Write, placed
from functional_optim.interop.tensors import is_tensor, to_numpy, to_tensor
from functional_optim.interop.torch_optimizers import UNKNOWN, slot_shape
from functional_optim.interop.weights import Weight

_LARGEST_COUNT = np.iinfo(np.int32).max


def steps_of(group: TorchGroup) -> list[int]:
    """Each parameter's step count. Where torch keeps none, it is 1 once there is state."""
    steps = []
    for weight, entry in zip(group.weights, group.entries(), strict=True):
        step = plain(entry.get("step", group.options.get("step", len(entry) and 1)))  # Apex's is in the group
        if not (isinstance(step, int | float) and 0 <= step < np.inf and step == int(step)):
            raise ValueError(f"The step of {weight.name!r} is {step!r}; expected a whole number, 0 or more.")
        steps.append(min(int(step), _LARGEST_COUNT))
    return steps


def read_entries(
    fresh: State, groups: Sequence[TorchGroup], links: Mapping[Weight, Link], members: Mapping[str, Member]
) -> State:
    """Returns `fresh` with torch's state in it. `members` has the member that governs each path."""
    rows = {link.path: row for row, link in enumerate(links.values())}
    trees = {name: flatten(tree) for name, tree in fresh.slots.items()}
    slots = {name: flat.by_path() for name, flat in trees.items()}
    steps = np.array(fresh.steps)
    scalars = {name: np.array(vector) for name, vector in fresh.scalars.items()}
    for group in groups:
        for weight, entry, step in zip(group.weights, group.entries(), steps_of(group), strict=True):
            link = links[weight]
            member = members[link.path]
            steps[rows[link.path]] = step if entry or member.rule.counts_absent_steps(member.options) else 0
            if not entry:
                continue
            own = [name for name in slots if link.path in slots[name] and name != MASTER]
            expected = sorted({*own, *_scalar_names(members[link.path])})
            if (found := sorted(entry.keys() - {"step"})) != expected:
                raise ValueError(
                    f"torch's state of {weight.name!r} holds {listing(found)}; expected {listing(expected)}."
                )
            if (
                "step" not in {*entry, *group.options}
                and group.record is not UNKNOWN
                and group.record.keeps_steps
            ):
                raise ValueError(f"torch's state of {weight.name!r} has no step; expected a step count.")
            for name in _scalar_names(members[link.path]):
                scalars[name][rows[link.path]] = plain(entry[name])
            arrays = {name: to_numpy(entry[name]) for name in own}
            for name, array in arrays.items():
                if array.shape != (shape := slot_shape(name, weight.shape)):
                    raise ValueError(
                        f"torch's {name} of {weight.name!r} has shape {array.shape}; expected {shape}."
                    )
            for name, array in link.slots(arrays, link.to_jax).items():
                slots[name][link.path] = in_place_of(slots[name][link.path], array)
    return fresh._replace(
        steps=in_place_of(fresh.steps, steps),
        slots={name: flat.rebuild(slots[name].values()) for name, flat in trees.items()},
        scalars={name: in_place_of(fresh.scalars[name], vector) for name, vector in scalars.items()},
    )


def _scalar_names(member: Member) -> list[str]:
    return list(member.rule.init_scalars(member.options))


def in_place_of(old: jax.Array, new: np.ndarray) -> jax.Array:
    """`new`, which nothing else may hold, with the dtype and the sharding of `old`."""
    return placed(new.astype(old.dtype, copy=False), old, "The state")


def entry_writes(
    state: State, groups: Sequence[TorchGroup], links: Mapping[Weight, Link], members: Mapping[str, Member]
) -> list[Write]:
    """Prepares to replace torch's entries. A parameter that never stepped gets none, as in torch."""
    rows = {link.path: row for row, link in enumerate(links.values())}
    slots = {name: flatten(tree).by_path() for name, tree in state.slots.items() if name != MASTER}
    steps = np.asarray(state.steps).tolist()
    scalars = {name: np.asarray(vector).tolist() for name, vector in state.scalars.items()}
    writes: list[Write] = []
    for group in groups:
        kind = group.record
        shared = group.counts_by_group
        counts = {steps[rows[links[weight].path]] for weight in group.weights}
        if shared and len(counts) > 1:
            raise ValueError(
                f"The step counts of {listing(w.name for w in group.weights)} are {sorted(counts)}, but Apex "
                'keeps one for the group. Train with step_count="per_group", or write into torch.optim.AdamW.'
            )
        if shared and counts:
            writes.append(
                functools.partial(group.options.update, step=like(group.options.get("step"), *counts))
            )
        for key, weight, old in zip(group.options["params"], group.weights, group.entries(), strict=True):
            link = links[weight]
            row = rows[link.path]
            arrays = {
                name: np.asarray(leaves[link.path]) for name, leaves in slots.items() if link.path in leaves
            }
            if not arrays or not (steps[row] or kind.state_at_once):
                writes.append(functools.partial(group.state.pop, key, None))
                continue
            entry: dict[str, Any] = {}
            if kind.integer_steps and not shared:
                entry["step"] = steps[row]
            elif kind.keeps_steps and not shared:
                entry["step"] = _scalar(group, weight, old.get("step"), steps[row])
            for name in _scalar_names(members[link.path]):
                entry[name] = _scalar(group, weight, old.get(name), scalars[name][row])
            for name, array in link.slots(arrays, link.to_torch).items():
                entry[name] = _moment(
                    to_tensor(array), weight, cast=group.is_live and not kind.float32_moments
                )
            writes.append(functools.partial(group.state.__setitem__, key, entry))
    return writes


def like(old: Any, value: Any) -> Any:
    """`value`, as a tensor wherever `old` is one."""
    if isinstance(value, tuple) and isinstance(old, tuple | list) and len(old) == len(value):
        return tuple(map(like, old, value))
    return old.new_full(old.shape, value) if is_tensor(old) else value


def _scalar(group: TorchGroup, weight: Weight, old: Any, value: float) -> Any:
    import torch

    if is_tensor(old):
        return like(old, value)
    fused, capturable = group.options.get("fused"), group.options.get("capturable")
    double = torch.get_default_dtype() == torch.float64 and not fused
    device = (
        weight.tensor.device
        if group.is_live and (group.record.scalars_on_device or fused or capturable)
        else "cpu"
    )
    return torch.tensor(value, dtype=torch.float64 if double else torch.float32, device=device)


def _moment(tensor: Any, weight: Weight, cast: bool) -> Any:
    """A live torch optimizer needs its moments in the parameter's dtype and memory format."""
    import torch

    param = weight.tensor
    dtype = param.dtype if cast else tensor.dtype
    if tensor.shape != param.shape:
        return tensor.to(param.device, dtype)
    return torch.empty_like(param, dtype=dtype).copy_(tensor)
