"""The groups of a torch optimizer or of its state dict, with each parameter identified."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from functional_optim.base.messages import describe, listing
from functional_optim.interop.parameter_ids import by_names, by_shapes, shape_of
from functional_optim.interop.torch_optimizers import FUSED_ADAM, UNKNOWN, TorchOptimizer, by_class, by_keys
from functional_optim.interop.weights import Weight, identity


@dataclasses.dataclass(eq=False)
class TorchGroup:
    """One of torch's `param_groups`.

    Attributes:
        source: The optimizer or the state dict that it is part of.
        options: The group's own dict, not a copy.
        weights: Its parameters, in the order of `options["params"]`.
    """

    source: Any
    options: dict[str, Any]
    weights: list[Weight]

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
        """The facts of its class, or of the one that it looks like. A saved AdamW looks like Adam."""
        if self.is_live and (record := by_class(self.source)) is not UNKNOWN:
            return record
        return by_keys({*self.options, *self._any_entry})

    @property
    def counts_by_group(self) -> bool:
        """Whether the step count is in the group, as in Apex. DeepSpeed's FusedAdam has it in the state."""
        return self.record is FUSED_ADAM and "step" not in self._any_entry

    @property
    def _any_entry(self) -> Mapping[str, Any]:
        return next(filter(None, self.state.values()), {})

    def entries(self) -> list[dict[str, Any]]:
        """Each parameter's state, which is empty if it never stepped."""
        found = (self.state.get(key) or {} for key in self.options["params"])
        return [{name: value for name, value in entry.items() if value is not None} for entry in found]


def is_optimizer_state(value: Any) -> bool:
    """Whether `value` looks like the result of `optimizer.state_dict()`."""
    return isinstance(value, Mapping) and "param_groups" in value and isinstance(value.get("state"), Mapping)


def read_groups(
    optimizer: Any, weights: Sequence[Weight], param_names: Sequence[str] | None = None
) -> list[TorchGroup]:
    """Returns the groups of an optimizer, a state dict, or a list of either, in order."""
    groups = []
    for source in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        if is_optimizer_state(source):
            own = source["param_groups"]
            if stray := source["state"].keys() - {key for group in own for key in group["params"]}:
                raise ValueError(f"The optimizer has state for {listing(stray)}, which no group lists.")
        elif hasattr(source, "param_groups") and hasattr(source, "state"):
            own = source.param_groups
        else:
            raise TypeError(
                f"The optimizer is {describe(source)}; expected a torch.optim.Optimizer or its state_dict(). "
                "For a whole checkpoint, use from_checkpoint."
            )
        groups += [TorchGroup(source, options, []) for options in own]
    total = sum(len(group.options["params"]) for group in groups)
    if not total:
        raise ValueError("The optimizer trains no parameter; expected at least one.")
    if param_names is not None and (isinstance(param_names, str) or len(param_names) != total):
        raise ValueError(f"param_names is {param_names!r}; expected {total} names, one for each id.")
    supply = iter(_identify(groups, weights) if param_names is None else by_names(param_names, weights))
    seen: set[Weight] = set()
    for group in groups:
        group.weights = [next(supply) for _ in group.options["params"]]
        for weight, entry in zip(group.weights, group.entries(), strict=True):
            if weight in seen:
                raise ValueError(f"The optimizer lists {weight.name!r} twice; expected each parameter once.")
            if shape_of(entry) not in (None, weight.shape):
                raise ValueError(
                    f"The optimizer's state for {weight.name!r} has shape {shape_of(entry)}; "
                    f"expected {weight.shape}. It belongs to another parameter."
                )
            seen.add(weight)
            weight.is_parameter = True
    return groups


def _identify(groups: Sequence[TorchGroup], weights: Sequence[Weight]) -> list[Weight]:
    if all(group.is_live for group in groups):
        known = {identity(weight.tensor): weight for weight in weights}
        found = []
        for index, group in enumerate(groups):
            for position, param in enumerate(group.options["params"]):
                if identity(param) not in known:
                    raise ValueError(
                        f"Parameter {position} of the optimizer's group {index}, "
                        f"of shape {tuple(param.shape)}, "
                        "is not in the model. Pass the model that the optimizer was made for, or a "
                        "torch.nn.ModuleDict of all that it trains."
                    )
                found.append(known[identity(param)])
        return found
    if all(len(group.options.get("param_names", ())) == len(group.options["params"]) for group in groups):
        return by_names([name for group in groups for name in group.options.get("param_names", ())], weights)
    return by_shapes([list(map(shape_of, group.entries())) for group in groups], weights)
