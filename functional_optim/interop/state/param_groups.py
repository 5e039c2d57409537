"""The groups of a torch optimizer or of its state dict, with each parameter identified."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from functional_optim.base.messages import describe, listing
from functional_optim.interop.blockwise_moments import as_torch_entry, unwrapped_entry
from functional_optim.interop.state.parameter_ids import by_names, by_shapes, shape_of
from functional_optim.interop.torch_optimizers import (
    BITSANDBYTES,
    FUSED_ADAM,
    UNKNOWN,
    TorchOptimizer,
    by_class,
    by_keys,
)
from functional_optim.interop.torch_types import OptimizerSources, Tensor
from functional_optim.interop.weights import Weight, class_names, identity

# The attribute in which each wrapper keeps its optimizer.
_WRAPPERS = {
    "DPOptimizer": "original_optimizer",
    "AcceleratedOptimizer": "optimizer",
    "LightningOptimizer": "optimizer",
    "_FabricOptimizer": "optimizer",
}


@dataclasses.dataclass(eq=False)
class TorchGroup:
    """One of torch's `param_groups`.

    Attributes:
        source: The optimizer or the state dict that it is part of.
        options: The group's own dict, not a copy.
        state_keys: What the optimizer keeps for a parameter that has stepped.
        place: The position of `source` among the optimizers that were given.
        weights: Its parameters, in the order of `options["params"]`.
        guessed: Those of them whose places in that order are a guess, since they have no name and no state.
    """

    source: Any
    options: dict[str, Any]
    state_keys: frozenset[str] = frozenset()
    place: int = 0
    weights: list[Weight] = dataclasses.field(default_factory=list)
    guessed: list[Weight] = dataclasses.field(default_factory=list)

    @property
    def is_live(self) -> bool:
        """Whether it belongs to an optimizer rather than to a state dict."""
        return not isinstance(self.source, Mapping)

    @property
    def state(self) -> Any:
        """The whole optimizer's state, under the items of `options["params"]`."""
        return self.source.state if self.is_live else self.source["state"]

    @functools.cached_property
    def record(self) -> TorchOptimizer:
        """The record of its class, or of the class that it looks like. A saved AdamW looks like Adam."""
        if self.is_live and (record := by_class(self.source)) is not UNKNOWN:
            return record
        return by_keys({*self.options, *self.state_keys})

    @property
    def counts_by_group(self) -> bool:
        """Whether the step count is in the group, as in Apex. DeepSpeed's FusedAdam has it in the state."""
        return self.record is FUSED_ADAM and "step" not in self.state_keys

    def interchangeable(self) -> list[Weight]:
        """Those of `guessed` that share a shape, so that not even torch would notice them swapped."""
        counts = collections.Counter(weight.shape for weight in self.guessed)
        return [weight for weight in self.guessed if counts[weight.shape] > 1]

    def entries(self) -> list[dict[str, Any]]:
        """Each parameter's state, which is empty if it never stepped."""
        entries = []
        for key in self.options["params"]:
            entry = self.state.get(key) or {}
            if self.record is BITSANDBYTES:
                entry = as_torch_entry(entry, key)
            entries.append({name: value for name, value in entry.items() if value is not None})
        return entries

    def masters(self) -> dict[Weight, Tensor]:
        """The float32 copies that a live FusedAdam of Apex updates in place of its parameters."""
        if not getattr(self.source, "master_weights", False):
            return {}
        index = [group is self.options for group in self.source.param_groups].index(True)
        return dict(zip(self.weights, self.source.param_groups_master[index]["params"], strict=True))


def is_optimizer_state(value: object) -> bool:
    """Whether `value` looks like the result of `optimizer.state_dict()`."""
    return isinstance(value, Mapping) and "param_groups" in value and isinstance(value.get("state"), Mapping)


def names_in(group: Mapping[str, Any]) -> Sequence[str] | None:
    """The names of a saved group's parameters. FSDP and `torch.distributed.checkpoint` have them as ids."""
    if all(isinstance(key, str) for key in group["params"]):
        return group["params"]
    return group["param_names"] if len(group.get("param_names", ())) == len(group["params"]) else None


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Opacus, Accelerate and Lightning."""
    attribute = next((_WRAPPERS[kind] for kind in class_names(optimizer) if kind in _WRAPPERS), None)
    return optimizer if attribute is None else inner_optimizer(getattr(optimizer, attribute))


def as_list(optimizers: Any) -> list[Any]:
    """An argument that is one object or several, as a list."""
    return list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]


def by_key(optimizers: OptimizerSources) -> dict[Any, Any]:
    """One optimizer or several, under the keys of their dict or else under their positions."""
    is_dict = isinstance(optimizers, Mapping) and not optimizers.keys() & {"state", "param_groups"}
    if isinstance(optimizers, Mapping) and is_dict:
        return dict(optimizers)
    return dict(enumerate(as_list(optimizers)))


def for_each_optimizer(name: str, value: Any, optimizers: OptimizerSources) -> list[Any]:
    """An argument that is a list or a dict like `optimizers`, or one value for all, as a value for each."""
    keys = list(by_key(optimizers))
    if isinstance(value, Mapping):
        if strays := [key for key in value if key not in keys]:
            raise ValueError(f"{name} has {listing(strays)}; expected the optimizers' keys, {listing(keys)}.")
        return [value.get(key) for key in keys]
    if not isinstance(value, list | tuple):
        return [value] * len(keys)
    if len(value) != len(keys):
        raise ValueError(
            f"{name} has {len(value)} entries; expected one for each of the {len(keys)} optimizer(s), which "
            "may be None."
        )
    return list(value)


def groups_of(optimizer: OptimizerSources) -> list[TorchGroup]:
    """Returns the groups of an optimizer, a state dict, or several of either, with no weights yet."""
    groups = []
    for place, source in enumerate(map(inner_optimizer, by_key(optimizer).values())):
        if is_optimizer_state(source):
            param_groups = source["param_groups"]
            if not all(isinstance(group, Mapping) and "params" in group for group in param_groups):
                raise ValueError("One of the optimizer's param_groups has no 'params'; expected its ids.")
            if stray := source["state"].keys() - {key for group in param_groups for key in group["params"]}:
                raise ValueError(
                    f"The optimizer has state for {listing(stray)}, which no group lists; expected each id "
                    "in the 'params' of one of its param_groups."
                )
        elif hasattr(source, "param_groups") and hasattr(source, "state"):
            param_groups = source.param_groups
        else:
            raise TypeError(
                f"The optimizer is {describe(source)}; expected a torch.optim.Optimizer or its state_dict(). "
                "For a whole checkpoint, use from_checkpoint."
            )
        state = source["state"] if is_optimizer_state(source) else source.state
        keys = frozenset(unwrapped_entry(next(filter(None, state.values()), {})))
        groups += [TorchGroup(source, options, keys, place) for options in param_groups]
    if not any(group.options["params"] for group in groups):
        raise ValueError("The optimizer trains no parameter; expected at least one.")
    return groups


def identify(
    groups: Sequence[TorchGroup], weights: Sequence[Weight], param_names: Sequence[str] | None = None
) -> dict[Weight, int]:
    """Fills in each group's weights. Returns the index of the group of each weight that has one."""
    total = sum(len(group.options["params"]) for group in groups)
    if param_names is not None and (isinstance(param_names, str) or len(param_names) != total):
        raise ValueError(f"param_names is {param_names!r}; expected {total} names, one for each id.")
    supply = iter(_in_order(groups, weights) if param_names is None else by_names(param_names, weights))
    held: dict[Weight, int] = {}
    is_unnamed = param_names is None and _is_unnamed(groups)
    for index, group in enumerate(groups):
        group.weights = [next(supply) for _ in group.options["params"]]
        if group.is_live:  # the model may be a state dict, which does not say
            for weight, param in zip(group.weights, group.options["params"], strict=True):
                weight.requires_grad = param.requires_grad
        if is_unnamed:
            idle = [
                w for w, entry in zip(group.weights, group.entries(), strict=True) if shape_of(entry) is None
            ]
            group.guessed = idle if len(idle) > 1 else []
        for weight, entry in zip(group.weights, group.entries(), strict=True):
            if weight in held:
                raise ValueError(
                    f"{weight.name!r} is listed twice; expected each parameter in one group of one "
                    "optimizer. If there are several, choose with optimizer=."
                )
            if shape_of(entry) not in (None, weight.shape):
                raise ValueError(
                    f"The optimizer's state for {weight.name!r} has shape {shape_of(entry)}; "
                    f"expected {weight.shape}. It belongs to another parameter."
                )
            if not weight.keys and (entry or weight.requires_grad is not False):
                raise ValueError(
                    f"The optimizer trains {weight.name!r}, but the checkpoint holds only an adapter, or "
                    "leaves it out, and so lacks its values. PEFT saves it if it is in modules_to_save."
                )
            held[weight] = index
            weight.is_parameter = True
    return held


def trained_of(held: Mapping[Weight, int], options: Mapping[str, Any]) -> dict[Weight, int]:
    """The weights of `held` that torch trains. `frozen=None` among `options` asks for all of them."""
    if "frozen" in options and options["frozen"] is None:
        return dict(held)
    trained = {weight: group for weight, group in held.items() if weight.requires_grad is not False}
    if not trained:
        raise ValueError(
            "Every parameter that the optimizer holds has requires_grad=False; expected some to train. To "
            "train them all the same, pass frozen=None."
        )
    return trained


def _is_unnamed(groups: Sequence[TorchGroup]) -> bool:
    """Whether neither the parameters themselves nor their names say what the ids stand for."""
    return not all(group.is_live for group in groups) and any(names_in(g.options) is None for g in groups)


def _in_order(groups: Sequence[TorchGroup], weights: Sequence[Weight]) -> list[Weight]:
    if _is_unnamed(groups):
        return by_shapes([list(map(shape_of, group.entries())) for group in groups], weights)
    if all(group.is_live for group in groups):
        known = {identity(weight.tensor): weight for weight in weights}
        in_order = []
        for index, group in enumerate(groups):
            for position, param in enumerate(group.options["params"]):
                if identity(param) not in known:
                    raise ValueError(
                        f"Parameter {position} of the optimizer's group {index}, "
                        f"of shape {tuple(param.shape)}, "
                        "is not in the model. Pass the model that the optimizer was made for, or a "
                        "torch.nn.ModuleDict of all that it trains."
                    )
                in_order.append(known[identity(param)])
        return in_order
    return by_names([name for group in groups for name in names_in(group.options) or ()], weights)
