"""Finding a run's parts in a checkpoint: a dict, a file, or the folder that transformers' Trainer writes."""

import copy
import json
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from functional_optim.base.messages import describe, listing
from functional_optim.base.paths import PyTree
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.state import State
from functional_optim.interop.param_groups import is_optimizer_state
from functional_optim.interop.reading import from_torch
from functional_optim.interop.schedules import Resumed
from functional_optim.interop.tensors import is_tensor
from functional_optim.interop.weights import Loaded, class_names
from functional_optim.interop.writing import to_torch

Checkpoint: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net")


def from_checkpoint(checkpoint: Checkpoint, **arguments: Any) -> tuple[PyTree, Optimizer, State]:
    """`from_torch` for a saved run. The model, the optimizer and the scheduler are found at any depth.

    Args:
        checkpoint: A dict, a file of `torch.save`, or a folder of transformers' Trainer. Files are loaded
            with `weights_only=True`.
        **arguments: As for `from_torch`. A string in `model=`, `optimizer=` or `scheduler=` is the dotted key
            of the part to use. A module in `model=` tells the order of the parameters, their ties and their
            kinds of layer, while the values are still the checkpoint's. Likewise a scheduler in `scheduler=`
            defines the schedule, while the position is the checkpoint's.
    """
    return from_torch(**_parts(_loaded(checkpoint), arguments, checkpoint))


def to_checkpoint(
    params: PyTree, opt: Optimizer, state: State, like: Checkpoint, **arguments: Any
) -> dict[str, Any]:
    """Returns a copy of the checkpoint `like` that holds this run, ready for `torch.save`.

    Names, prefixes, ids and nesting are those of `like`, so the program that wrote it can read the result.
    Whatever else it holds, such as buffers and the epoch, stays as it was. A Trainer's folder gives the keys
    `"model"`, `"optimizer"` and `"scheduler"`.

    Args:
        params: The parameters.
        opt: The optimizer.
        state: Its state.
        like: A checkpoint of the same model and optimizer, at any step. It is not changed.
        **arguments: As for `to_torch`. `model=`, `optimizer=` and `scheduler=` take keys, and `model=` also a
            module, as in `from_checkpoint`. `scheduler=None` leaves the saved scheduler where it is.
    """
    checkpoint = _unshared(_loaded(like))
    parts = _parts(checkpoint, arguments, like)
    for name in parts.keys() & arguments.keys() & {"model", "optimizer", "scheduler"}:
        if not (isinstance(arguments[name], str | None) or isinstance(parts[name], Loaded)):
            raise TypeError(f"{name} is {describe(arguments[name])}; expected a key of the checkpoint.")
    to_torch(params, opt, state, **parts)
    return checkpoint


def _unshared(node: Any) -> Any:
    """Copies the containers. The tensors can be shared, since `to_torch` replaces them in a dict."""
    if isinstance(node, Mapping):
        new = copy.copy(node) if isinstance(node, dict) else dict(node)  # keeps a state dict's _metadata
        for key, value in node.items():
            new[key] = _unshared(value)
        return new
    return type(node)(map(_unshared, node)) if type(node) in (list, tuple) else node


def _loaded(checkpoint: Checkpoint) -> Mapping[str, Any]:
    if isinstance(checkpoint, str | os.PathLike):
        path = Path(checkpoint)
        checkpoint = _of_folder(path) if path.is_dir() else _of_file(path)
    if not isinstance(checkpoint, Mapping):
        raise TypeError(
            f"The checkpoint is {describe(checkpoint)}; expected a dict, or the path of a saved one."
        )
    return checkpoint


def _of_file(path: Path) -> Any:
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds more than tensors and plain data, or is no file of torch.save. "
            "Loading other objects "
            "can run code. If you trust the file, load it yourself and pass the dict."
        ) from error


def _of_folder(folder: Path) -> dict[str, Any]:
    checkpoint: dict[str, Any] = {}
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        files = sorted({*json.loads(index.read_text())["weight_map"].values()}) if index.exists() else [name]
        if "model" not in checkpoint and (index.exists() or (folder / name).exists()):
            model = {key: tensor for file in files for key, tensor in _of_file(folder / file).items()}
            checkpoint["model"] = dict(sorted(model.items())) if name.endswith(".safetensors") else model
    for part in ("optimizer", "scheduler"):
        if (folder / f"{part}.pt").exists():
            checkpoint[part] = _of_file(folder / f"{part}.pt")
    if "optimizer" not in checkpoint:
        raise FileNotFoundError(
            f"{folder} has no optimizer.pt; expected a checkpoint of transformers' Trainer."
        )
    return checkpoint


def _is_scheduler_state(node: Any) -> bool:
    return isinstance(node, Mapping) and ("_last_lr" in node or {"last_epoch", "base_lrs"} <= node.keys())


def _is_model_state(node: Any) -> bool:
    if not isinstance(node, Mapping):
        return False
    values = [value for key, value in node.items() if not str(key).endswith("_extra_state")]
    return all(map(is_tensor, values)) and any(
        value.is_floating_point() or value.is_complex() for value in values
    )


def _nodes(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    yield key, node
    if is_optimizer_state(node) or _is_scheduler_state(node) or _is_model_state(node):
        return
    if isinstance(node, Mapping | list | tuple):
        for name, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            if isinstance(child, Mapping | list | tuple):
                yield from _nodes(child, f"{key}.{name}" if key else str(name))


def _parts(checkpoint: Mapping[str, Any], arguments: dict[str, Any], source: Checkpoint) -> dict[str, Any]:
    """The arguments for `from_torch` or `to_torch`, with the checkpoint's parts filled in."""
    nodes = dict(_nodes(checkpoint))
    tests: dict[str, Callable[[Any], bool]] = {
        "optimizer": is_optimizer_state,
        "model": _is_model_state,
        "scheduler": _is_scheduler_state,
    }
    parts = dict(arguments)
    for part, test in tests.items():
        keys = [key for key, node in nodes.items() if test(node)]
        if part == "model" and len(usual := [key for key in keys if key in _MODEL_KEYS]) == 1:
            keys = usual
        given = arguments.get(part)
        is_guide = "Module" in class_names(given) or (
            part == "scheduler" and not isinstance(given, dict | None)
        )
        if isinstance(given, str):
            if given not in nodes:
                raise ValueError(f"{part} is {given!r}; expected a key of the checkpoint: {listing(keys)}.")
            parts[part] = nodes[given]
        elif part not in arguments or is_guide:
            if len(keys) > 1:
                raise ValueError(
                    f"The checkpoint has a {part} under each of {listing(keys)}. Choose with {part}=."
                )
            if keys:
                join = Loaded if part == "model" else Resumed
                parts[part] = join(given, nodes[keys[0]]) if is_guide else nodes[keys[0]]
            elif part != "scheduler" and not is_guide:
                raise ValueError(
                    f"The checkpoint has no {part}'s state_dict; its keys are {listing(checkpoint)}. "
                    f"Pass one as {part}=."
                )
    _check_order_is_known(parts, source)
    return parts


def _check_order_is_known(parts: Mapping[str, Any], source: Checkpoint) -> None:
    if isinstance(source, Mapping) or not any(Path(source).glob("model.safetensors*")):
        return
    named = is_optimizer_state(parts["optimizer"]) and "param_names" in parts["optimizer"]["param_groups"][0]
    if isinstance(parts["model"], Mapping) and not named and parts.get("param_names") is None:
        raise ValueError(
            "The optimizer's state has no param_names, and a safetensors file does not keep the order of the "
            "parameters. Pass the torch model as model=; its values are not used."
        )
