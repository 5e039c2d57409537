"""Telling apart the optimizers that `get_state_dict` of `torch.distributed.checkpoint` has merged.

It joins their groups, in order, into one state dict, whose ids are the parameters' names.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

from functional_optim.interop.schedules.pairing import fits_rates
from functional_optim.interop.state.param_groups import is_optimizer_state
from functional_optim.interop.torch_optimizers import by_keys
from functional_optim.interop.torch_types import StateDict

_Groups: TypeAlias = list[dict[str, Any]]


class _OwnState(MutableMapping[str, Any]):
    """One optimizer's entries of the merged state. It is a view, so writing reaches the checkpoint."""

    def __init__(self, merged: MutableMapping[str, Any], groups: _Groups) -> None:
        self._merged = merged
        self._names = [name for group in groups for name in group["params"]]

    def __getitem__(self, name: str) -> Any:
        return self._merged[name]

    def __setitem__(self, name: str, entry: Any) -> None:
        self._merged[name] = entry

    def __delitem__(self, name: str) -> None:
        del self._merged[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self._merged)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def unmerged(optimizer: StateDict, schedulers: Sequence[StateDict]) -> list[StateDict]:
    """A state dict for each optimizer that the groups and the checkpoint's schedulers show.

    Optimizers of one class that have no schedulers stay together, since they step as one with groups does.
    Whatever is unclear stays together too, and is then refused like any optimizer that does not add up.
    """
    if not _may_be_merged(optimizer):
        return [optimizer]
    groups = optimizer["param_groups"]
    if any(len(scheduler.get("_last_lr") or ()) == len(groups) for scheduler in schedulers):
        return [optimizer]
    shares: list[_Groups] = []
    for _, alike in itertools.groupby(groups, lambda group: (by_keys(group), "initial_lr" in group)):
        run = list(alike)
        ways = list(itertools.islice(_divisions(run, schedulers), 2))
        shares += ways[0] if len(ways) == 1 else [run]
    if len(shares) < 2:
        return [optimizer]
    return [
        {**optimizer, "state": _OwnState(optimizer["state"], share), "param_groups": share}
        for share in shares
    ]


def _may_be_merged(optimizer: StateDict) -> bool:
    """Whether the ids are names, and the groups list all that have state."""
    if not is_optimizer_state(optimizer):
        return False
    if not all(isinstance(group, Mapping) and "params" in group for group in optimizer["param_groups"]):
        return False
    ids = {key for group in optimizer["param_groups"] for key in group["params"]}
    return all(isinstance(key, str) for key in ids) and optimizer["state"].keys() <= ids


def _divisions(groups: _Groups, schedulers: Sequence[StateDict]) -> Iterator[list[_Groups]]:
    """Yields each way to cut `groups` into runs, of which each has the rates of another scheduler."""
    if not groups:
        yield []
        return
    by_length = {}  # schedulers that fit the same groups leave the same choices, so one stands for them all
    for place, scheduler in enumerate(schedulers):
        length = len(scheduler.get("_last_lr") or ())
        if length and fits_rates(scheduler, {"param_groups": groups[:length]}):
            by_length[length] = place
    for length, place in by_length.items():
        for rest in _divisions(groups[length:], [*schedulers[:place], *schedulers[place + 1 :]]):
            yield [groups[:length], *rest]
