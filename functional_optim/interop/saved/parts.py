"""Finding the model, the optimizers and their schedulers in a checkpoint."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping
from typing import Any

from functional_optim.base.messages import describe, listing
from functional_optim.engine.schedule import Scheduler
from functional_optim.interop.refusals import Ignore, check_ignored
from functional_optim.interop.saved.merged_optimizers import unmerged
from functional_optim.interop.saved.nodes import is_model_state, nodes_in, tensors_in
from functional_optim.interop.saved.opening import Saved
from functional_optim.interop.saved.saved_averages import AVERAGE_KEY
from functional_optim.interop.schedules.pairing import pair_saved, scheduler_of_each
from functional_optim.interop.schedules.torch_schedulers import Resumed, is_scheduler_state
from functional_optim.interop.state.param_groups import by_key, is_optimizer_state
from functional_optim.interop.tensors import is_tensor
from functional_optim.interop.weights import Loaded, is_module, read_weights, without_wrappers

_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module_state_dict", "module", "net")
# Such a key is a reason to ask which weights the optimizer trains, but never to pass over them.
_COPY = re.compile(r"(?<![a-z])best(?![a-z])|teacher|target")
# A state dict under such a key is declared to be a scheduler's or an optimizer's, whatever it holds.
_SCHEDULER_KEY = re.compile(r"(lr_)?sched(uler)?s?(_state(_dict)?)?([._]\d+)?")
_OPTIMIZER_KEY = re.compile(r"optim(izer)?s?(_states?(_dict)?)?([._]\d+)?")


def find_parts(saved: Saved, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for `from_torch` or `to_torch`, with the checkpoint's parts filled in."""
    nodes, parts = dict(nodes_in(saved.content)), dict(arguments)
    parts.pop("weights", None)
    parts["model"] = _model(saved, nodes, arguments)
    optimizers = _optimizers_in(nodes)
    nodes |= optimizers
    chosen = _chosen_optimizers(saved, nodes, optimizers, arguments)
    each = {key: _node("optimizer", choice, nodes, optimizers) for key, choice in by_key(chosen).items()}
    parts["optimizer"] = each if isinstance(chosen, Mapping) and list(each) != [0] else _one_or_list(each)
    schedulers = _schedulers(nodes, optimizers, chosen, arguments.get("scheduler", ...))
    if all(choice is ... for choice in schedulers):
        parts.pop("scheduler", None)
    else:
        parts["scheduler"] = schedulers[0] if len(schedulers) == 1 else schedulers
    parts |= saved.storage.identify(parts)
    if isinstance(parts["model"], Loaded):
        _check_module_has_all(parts["model"], arguments.get("ignore", ()))
    return parts


def _one_or_list(each: Mapping[Any, Any]) -> Any:
    return list(each.values()) if len(each) > 1 else next(iter(each.values()), [])


def _node(name: str, given: Any, nodes: Mapping[str, Any], candidates: Mapping[str, Any]) -> Any:
    """The part under the key `given`, or `given` itself if that is no key."""
    if not isinstance(given, str):
        return given
    if given not in nodes:
        raise ValueError(f"{name} is {given!r}; expected a key of the checkpoint: {listing(candidates)}.")
    return nodes[given]


def _missing(part: str, saved: Saved) -> ValueError:
    return ValueError(
        f"The checkpoint has no {part}'s state_dict; its keys are {listing(saved.content)}. Pass one as "
        f"{part}=."
    )


def _model(saved: Saved, nodes: Mapping[str, Any], arguments: Mapping[str, Any]) -> Any:
    given, key = arguments.get("model"), arguments.get("weights")
    if not isinstance(key, str | Mapping | None):
        raise TypeError(f"weights is {describe(key)}; expected one key of the checkpoint.")
    models = {name: node for name, node in nodes.items() if is_model_state(node)}
    if given is not None and not is_module(given):
        if key is not None:
            raise TypeError(
                f"weights is {key!r}, and model is no module. Both say where the values are; expected only "
                "one of them."
            )
        return _node("model", given, nodes, models)
    if key is None:
        keys = _trained_weights(models, saved.content)
        if not keys:
            raise _missing("model", saved)
        if len(keys) > 1:
            raise ValueError(
                f"The checkpoint has a model under each of {listing(keys)}. Choose with weights=. If one "
                "optimizer trains several, load the file, join them into one state dict, and pass the result."
            )
        key = keys[0]
    state_dict = _node("weights", key, nodes, models)
    if given is None:
        return state_dict
    # A module does not replace the saved weights. It supplies what a state dict lacks.
    return saved.storage.loaded(given, state_dict)


def _check_module_has_all(model: Loaded, ignore: Ignore) -> None:
    used = {key for weight in read_weights(model) for key in weight.keys}
    in_module = set(map(without_wrappers, model.module.state_dict()))  # it may save more than its tensors
    extra = [
        key
        for key, x in model.state_dict.items()
        if is_tensor(x) and key not in used and key not in model.idle
    ]
    problem = (
        "The checkpoint's weights hold {}, which the module lacks. Pass the model that it was saved from."
    )
    problem += model.advice
    check_ignored([key for key in extra if without_wrappers(key) not in in_module], ignore, problem)


def _trained_weights(models: Mapping[str, Mapping[str, Any]], content: Mapping[str, Any]) -> list[str]:
    """The keys of the weights that the optimizer may be training, which leaves out averages of them."""
    if "current_model_state" in models:  # Lightning's WeightAveraging has put the average under state_dict
        return ["current_model_state"]
    if "averaging_state" in content:
        raise ValueError(
            "The checkpoint has an 'averaging_state', so its 'state_dict' is an average; expected the "
            "trained weights under 'current_model_state'. To use others, pass their key as weights=."
        )
    if "message_hub" in content and "ema_state_dict" in models:  # mmengine's EMAHook swaps the two
        return list(models)
    keys = [key for key, state in models.items() if not AVERAGE_KEY.search(key) and "n_averaged" not in state]
    if models and all(_COPY.search(key.lower()) for key in keys):
        raise ValueError(
            f"The only weights are under {listing(models)}, and look like an average or a copy rather than "
            "those that the optimizer trained. If they are the right ones, pass their key as weights=."
        )
    shapes = {
        key: collections.Counter(tensor.shape for tensor in tensors_in(state) if tensor.ndim)
        for key, state in models.items()
    }
    if len(keys) == 1 and all(others <= shapes[keys[0]] for others in shapes.values()):
        return keys  # the rest are averages of it
    if len(usual := [key for key in keys if key in _USUAL_KEYS]) != 1:
        return list(models)
    return [key for key in keys if shapes[key] >= shapes[usual[0]]]


def _optimizers_in(nodes: Mapping[str, Any]) -> dict[str, Any]:
    """The optimizers' state dicts, and what is left of any that has lost half of its entries."""
    optimizers: dict[str, Any] = {}
    schedulers = list(_schedulers_in(nodes).values())
    for key, node in nodes.items():
        is_declared = isinstance(node, Mapping) and _OPTIMIZER_KEY.fullmatch(key)
        if is_optimizer_state(node) or (is_declared and node.keys() & {"state", "param_groups"}):
            each = unmerged(node, schedulers)
            if len(each) == 1:
                optimizers[key] = node
            else:
                optimizers |= {f"{key}.{i}": part for i, part in enumerate(each)}
    return optimizers


def _chosen_optimizers(
    saved: Saved, nodes: Mapping[str, Any], optimizers: Mapping[str, Any], arguments: Mapping[str, Any]
) -> Any:
    """The argument `optimizer=`, or else the keys of all that the checkpoint has."""
    if "optimizer" in arguments:
        given = arguments["optimizer"]
        inside = [key for key in optimizers if isinstance(given, str) and key.startswith(f"{given}.")]
        return inside if inside and given not in optimizers else given
    if not optimizers:
        for key, node in nodes.items():
            if isinstance(node, Mapping) and any(str(name).startswith("param_groups.") for name in node):
                raise ValueError(
                    f"The optimizer under {key!r} was saved with flatten_optimizer_state_dict=True, which "
                    "does not keep its groups. Resume it in torch, and pass the live objects to from_torch."
                )
        raise _missing("optimizer", saved)
    for key, node in optimizers.items():
        if not is_optimizer_state(node):
            raise ValueError(
                f"The optimizer under {key!r} holds {listing(node)}; expected 'state' and 'param_groups'. "
                "Pass a whole state dict as optimizer=."
            )
    return {key: key for key in optimizers} if len(optimizers) > 1 else next(iter(optimizers))


def _schedulers_in(nodes: Mapping[str, Any]) -> dict[str, Any]:
    schedulers = {key: node for key, node in nodes.items() if is_scheduler_state(node)}
    for key, node in nodes.items():
        is_declared = isinstance(node, dict) and node and _SCHEDULER_KEY.fullmatch(key)
        if is_declared and not any(inner.startswith(f"{key}.") for inner in schedulers):
            schedulers[key] = node
    # Lightning's StochasticWeightAveraging keeps a second copy of its scheduler.
    originals = {
        key: node
        for key, node in schedulers.items()
        if not re.fullmatch(r"callbacks\..*\.scheduler_state", key)
    }
    return originals or schedulers


def _schedulers(
    nodes: Mapping[str, Any], optimizers: Mapping[str, Any], chosen: Any, given: Any
) -> list[Any]:
    """The scheduler of each chosen optimizer, or `...` if it has none."""
    saved, chosen_list = _schedulers_in(nodes), list(by_key(chosen).values())
    entries = scheduler_of_each(given, chosen)
    # A live scheduler, or one of ours, does not replace the saved one. It supplies what a state dict lacks.
    is_open = [not isinstance(entry, str | dict | None) for entry in entries]
    if len(saved) > len(optimizers) > 0 and all(isinstance(entry, Scheduler | None) for entry in entries):
        return entries  # one of ours stands for several that act on one optimizer, and follows the count
    paired = {}
    if saved and any(is_open):
        states = {}  # of the optimizers that were passed as objects, under their places
        for place, optimizer in enumerate(chosen_list):
            if not isinstance(optimizer, str):
                states[str(place)] = optimizer if isinstance(optimizer, Mapping) else optimizer.state_dict()
        paired = pair_saved(saved, states or optimizers)
    schedulers = []
    for place, (entry, optimizer) in enumerate(zip(entries, chosen_list, strict=True)):
        key = paired.get(optimizer if isinstance(optimizer, str) else str(place))
        if not is_open[place]:
            schedulers.append(_node("scheduler", entry, nodes, saved))
        elif key is None:
            schedulers.append(entry)
        else:
            schedulers.append(saved[key] if entry is ... else Resumed(entry, saved[key]))
    return schedulers
