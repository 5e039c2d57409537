"""Finding which scheduler drives which of several torch optimizers."""

from __future__ import annotations

import collections
import gc
from collections.abc import Mapping, Sequence
from typing import Any

from functional_optim.base.messages import listing
from functional_optim.engine.schedule import Scheduler
from functional_optim.interop.schedules.torch_schedulers import (
    Resumed,
    fields,
    is_plateau,
    is_scheduler_state,
)
from functional_optim.interop.state.optimizer_options import plain
from functional_optim.interop.state.param_groups import (
    TorchGroup,
    as_list,
    by_key,
    for_each_optimizer,
    inner_optimizer,
)
from functional_optim.interop.torch_types import OptimizerSources, SchedulerSource, StateDict


def scheduler_of_each(given: Any, optimizers: OptimizerSources) -> list[Any]:
    """The argument `scheduler=`, as an entry for each optimizer. It is `...` where nothing was said."""
    sources = {key: inner_optimizer(source) for key, source in by_key(optimizers).items()}
    if given is None or given is ... or isinstance(given, Scheduler):
        return [given] * len(sources)
    is_keyed = isinstance(optimizers, Mapping) and list(sources) != [0]
    if isinstance(given, Mapping) and is_keyed and not is_scheduler_state(given):
        for_each_optimizer("scheduler", given, optimizers)
        entries = [given.get(key, ...) for key in sources]
    else:
        entries = as_list(given)
    owners = [_live_owner(entry) for entry in entries]
    if all(isinstance(source, Mapping | str) for source in sources.values()):
        owners = [None] * len(entries)
    if len(entries) != len(sources) and any(owner is None for owner in owners):
        raise ValueError(
            f"scheduler has {len(entries)} entries; expected one for each of the {len(sources)} "
            "optimizer(s), which may be None. For several that act on one optimizer, pass a "
            "ChainedScheduler."
        )
    # A live scheduler knows its optimizer, so its place in the list does not matter.
    paired = [...] * len(sources)
    if len(entries) == len(sources):
        paired = [entry if owner is None else ... for entry, owner in zip(entries, owners, strict=True)]
    places = {id(source): place for place, source in enumerate(sources.values())}
    for entry, owner in zip(entries, owners, strict=True):
        if owner is None:
            continue
        if id(owner) not in places:
            raise ValueError("The torch scheduler does not drive any of these optimizers; expected its own.")
        if paired[places[id(owner)]] is not ...:
            raise ValueError(
                f"scheduler has two entries for the optimizer {list(sources)[places[id(owner)]]!r}; expected "
                "one. For several that act on one optimizer, pass a ChainedScheduler."
            )
        paired[places[id(owner)]] = entry
    return paired


def _live_owner(entry: Any) -> object | None:
    if entry is None or entry is ... or isinstance(entry, Scheduler | Resumed | Mapping | str):
        return None
    return inner_optimizer(fields(entry)["optimizer"])


def pair_saved(schedulers: Mapping[str, StateDict], optimizers: Mapping[str, StateDict]) -> dict[str, str]:
    """The key of each saved optimizer's scheduler, if it has one. The rates that both record tell."""
    if len(schedulers) == len(optimizers) == 1:
        return dict(zip(optimizers, schedulers, strict=True))
    if len(schedulers) > len(optimizers):
        raise ValueError(
            f"The checkpoint has a scheduler under each of {listing(schedulers)}; expected at most one for "
            f"each of the optimizers {listing(optimizers)}. If several act on one, pass scheduler= their "
            "joint schedule from fo.schedulers. Otherwise pass scheduler= a key or None for each optimizer."
        )
    rivals: dict[tuple[str, ...], list[str]] = {}
    for key, scheduler in schedulers.items():
        fitting = tuple(
            optimizer_key
            for optimizer_key, optimizer in optimizers.items()
            if fits_rates(scheduler, optimizer)
        )
        rivals.setdefault(fitting, []).append(key)
    paired: dict[str, str] = {}
    for fitting, keys in rivals.items():
        # Equal schedulers may be dealt out in any order, provided that each optimizer gets one.
        are_equal = all(schedulers[key] == schedulers[keys[0]] for key in keys)
        if len(keys) != len(fitting) or not are_equal or paired.keys() & set(fitting):
            raise ValueError(
                f"The checkpoint has a scheduler under {listing(keys)}, whose _last_lr fits the lr and the "
                f"initial_lr in the param_groups of {listing(fitting)} among {listing(optimizers)}; "
                "expected one scheduler for one optimizer. Pass scheduler= a key or None for each "
                "optimizer that you read."
            )
        paired |= zip(fitting, keys, strict=True)
    return paired


def fits_rates(scheduler: StateDict, optimizer: StateDict) -> bool:
    """Whether a saved scheduler has left a saved optimizer's groups as they are."""

    def of_groups(name: str) -> tuple[object, ...]:
        return tuple(plain(group.get(name)) for group in optimizer.get("param_groups", ()))

    if plain(scheduler.get("_last_lr")) != of_groups("lr"):
        return False
    return (None in of_groups("initial_lr")) == is_plateau(dict(scheduler))


def have_had_one(groups: Sequence[TorchGroup]) -> list[bool]:
    """For each group, whether it has had a scheduler.

    All of torch's mark their groups but `ReduceLROnPlateau`.
    """
    live = _live_schedulers(groups)
    return [
        "initial_lr" in group.options or any(hasattr(each, "min_lrs") for each in live[group.place])
        for group in groups
    ]


def has_other_scheduler(schedulers: Mapping[int, SchedulerSource], groups: Sequence[TorchGroup]) -> bool:
    """Whether the optimizer at any of these places has a live scheduler that is no part of the given one."""

    def is_alone(scheduler: SchedulerSource, live: list[Any]) -> bool:
        candidates = live if isinstance(scheduler, Mapping) else [scheduler]  # a state dict may be of any
        everything = {id(vars(each)) for each in live}
        return not live or any(everything <= _parts_of(each) for each in candidates)

    def has_other() -> bool:
        live = _live_schedulers(groups)
        return not all(is_alone(scheduler, live[place]) for place, scheduler in schedulers.items())

    if not (schedulers and has_other()):
        return False
    gc.collect()  # the other may be one that the user has dropped
    return has_other()


def _parts_of(scheduler: SchedulerSource) -> set[int]:
    """The `id` of its attributes, and of those of each scheduler in it."""
    attributes = fields(scheduler)
    return {id(attributes)}.union(*map(_parts_of, attributes.get("_schedulers", ())))


def _live_schedulers(groups: Sequence[TorchGroup]) -> collections.defaultdict[int, list[Any]]:
    """Each optimizer's schedulers, by its place. torch keeps no such list, so this searches all objects."""
    places = {id(group.source): group.place for group in groups if group.is_live}
    objects = gc.get_objects() if places else []
    kinds = {kind for kind in set(map(type, objects)) if _is_scheduler_class(kind)}
    found = collections.defaultdict(list)
    for each in objects:
        if type(each) in kinds and "optimizer" in vars(each) and id(_live_owner(each)) in places:
            found[places[id(_live_owner(each))]].append(each)
    return found


def _is_scheduler_class(kind: type) -> bool:
    return any(base.__name__ in ("LRScheduler", "ReduceLROnPlateau", "GreedyLR") for base in kind.__mro__)
