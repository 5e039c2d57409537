"""The averages that torch programs keep: where their weights lie, and how they count their updates."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from functional_optim.base.messages import listing
from functional_optim.interop.saved.nodes import is_model_state, nodes_in
from functional_optim.interop.torch_types import Model
from functional_optim.interop.weights import is_module

# The short names count only as whole words, as in "model_ema", "modelEma" and "EMAModel".
_WORD_START, _WORD_END = r"((?<![a-zA-Z])|(?<=[a-z])(?=[A-Z]))", r"((?![a-zA-Z])|(?=[A-Z][a-z]))"
AVERAGE_KEY = re.compile(rf"{_WORD_START}(?i:ema|swa|avg){_WORD_END}|(?i:averag|shadow)")
_PREFIX = "module."  # of the weights in the state dict of an AveragedModel


@dataclasses.dataclass
class SavedAverage:
    """An average of any kind.

    Attributes:
        holder: The dict with its counters: `n_averaged`, or diffusers' `optimization_step`. A plain copy
            of the model, as timm keeps it, has neither.
        weights: The averaged module, or its tensors under the model's own names.
    """

    holder: MutableMapping[str, Any]
    weights: Model

    def put_back(self) -> None:
        """Moves the tensors of `weights` to where `holder` has them, if that is not the same dict."""
        if "shadow_params" in self.holder:
            self.holder["shadow_params"][:] = self.weights.values()
        elif isinstance(self.weights, Mapping) and "n_averaged" in self.holder:
            self.holder.update(
                {_PREFIX + key: x for key, x in self.weights.items() if _PREFIX + key in self.holder}
            )


def is_live(source: object) -> bool:
    """Whether `source` is an `AveragedModel`, any other module, or diffusers' `EMAModel`."""
    return is_module(source) or hasattr(source, "shadow_params")


def of_live(source: Any, param_names: Sequence[str] | None) -> SavedAverage:
    """The average that an object holds. timm's wrappers, like torch's, have the copy as their one layer."""
    if not is_module(source):
        return SavedAverage(vars(source), _named_shadows(source.shadow_params, param_names))
    is_wrapper = list(source._modules) == ["module"] and not source._parameters
    holder = {"n_averaged": source.n_averaged} if hasattr(source, "n_averaged") else {}
    return SavedAverage(holder, source.module if is_wrapper else source)


def averages_in(content: Mapping[str, Any]) -> dict[str, Any]:
    """The dicts that count an average's updates, or else are named as one, under their dotted keys."""
    nodes = {key: node for key, node in nodes_in(content) if isinstance(node, Mapping)}
    holders = {key: node for key, node in nodes.items() if node.keys() & {"n_averaged", "shadow_params"}}
    for key, node in nodes.items():
        is_inside = any(key.startswith(f"{outer}.") for outer in holders)
        if AVERAGE_KEY.search(key) and is_model_state(node) and not is_inside:
            holders.setdefault(key, node)
    return holders


def of_checkpoint(
    content: Mapping[str, Any], key: str | None, param_names: Sequence[str] | None
) -> SavedAverage:
    """The average under `key`, or the only one."""
    holders = averages_in(content)
    copies = {name: node for name, node in nodes_in(content) if is_model_state(node)}
    if key is None and len(holders) > 1:
        raise ValueError(f"The checkpoint has an average under each of {listing(holders)}. Choose with key=.")
    holder = (copies | holders).get(next(iter(holders), "") if key is None else key)
    if holder is None:
        problem = "no average" if key is None else f"no average under {key!r}"
        raise ValueError(
            f"The checkpoint has {problem}; expected the state of an AveragedModel, of diffusers' EMAModel "
            "or of one of Lightning's callbacks, or key= for a plain copy of the model. Its keys are "
            f"{listing(content)}."
        )
    if "shadow_params" in holder:
        return SavedAverage(holder, _named_shadows(holder["shadow_params"], param_names))
    if "average_model_state" in holder:
        return SavedAverage(holder, holder["average_model_state"])
    if "averaging_state" in content and holder is content["averaging_state"]:
        return SavedAverage(holder, content["state_dict"])
    if "n_averaged" in holder:
        weights = {name.removeprefix(_PREFIX): x for name, x in holder.items() if name.startswith(_PREFIX)}
        return SavedAverage(holder, weights)
    return SavedAverage({}, holder)


def _named_shadows(shadows: Sequence[Any], param_names: Sequence[str] | None) -> dict[str, Any]:
    if param_names is None or isinstance(param_names, str) or len(set(param_names)) != len(shadows):
        given = "none" if param_names is None else len(set(param_names))
        raise ValueError(
            f"The average's shadow_params are a list of {len(shadows)} tensors; expected as many names, and "
            f"there are {given}. For one made from model.parameters(), pass param_names=[name for name, _ "
            "in model.named_parameters()], or the module as model= where you save a checkpoint."
        )
    return dict(zip(param_names, shadows, strict=True))
