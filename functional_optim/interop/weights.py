"""The tensors of a torch model or of its state dict, with wrappers' prefixes gone and ties found."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeGuard

from functional_optim.base.messages import describe, listing
from functional_optim.interop.tensors import is_tensor
from functional_optim.interop.torch_types import Model, Module, StateDict, Tensor

# What torch.compile, FSDP, activation checkpointing and Lightning call the module that they wrap.
_WRAPPED = frozenset(["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"])
# Opacus' wrapper holds nothing else. Beside other layers or tensors, this is a name like any other.
_OPACUS = "_module"
# These call it `module`, which a model's own layer may be called too.
_WRAPPERS = frozenset(
    ["DataParallel", "DistributedDataParallel", "DifferentiallyPrivateDistributedDataParallel"]
)
BATCH_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

_Entry: TypeAlias = "tuple[str, str, Tensor, bool, Module | None]"
"""A tensor's key, its name without wrappers, the tensor, whether it is a parameter, and its layer."""


@dataclasses.dataclass(eq=False)
class Weight:
    """One tensor of a model, however many names it has.

    Attributes:
        tensor: The tensor itself, not a copy.
        is_parameter: False for a buffer. A state dict does not say, so there only the usual ones are known.
        requires_grad: What the module or a live optimizer says; `None` if both are state dicts.
        layers: The module that holds the tensor under each of its names; `None` in a state dict.
        keys: Its names as the source spells them. An adapter's checkpoint has none for the base model.
        may_be_copy: Whether nothing says which tensors it is tied to, as in a state dict of copies.
    """

    tensor: Tensor
    is_parameter: bool
    requires_grad: bool | None = None
    layers: dict[str, Module | None] = dataclasses.field(default_factory=dict)
    keys: list[str] = dataclasses.field(default_factory=list)
    may_be_copy: bool = False

    @property
    def name(self) -> str:
        """The name that `named_parameters()` gives it."""
        return next(iter(self.layers))

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape."""
        return tuple(self.tensor.shape)

    def current(self) -> Tensor:
        """The tensor that its module holds now, which for a buffer may be another one."""
        return getattr(self.layers[self.name], self.name.rpartition(".")[2])


class Loaded(NamedTuple):
    """A state dict, with a module that supplies the order, the ties, the buffers and the kinds of layer.

    Attributes:
        adapter_keys: If the state dict holds only an adapter, its keys for each of the module's tensors
            that it has, under that tensor's `id`. The others, the base model, come from the module.
        never_saved: The names of tensors that the module leaves out when it saves, and so supplies itself.
        idle: The keys of the state dict that are known to play no part in the run.
        advice: What to add to an error that says that the two do not fit.
    """

    module: Module
    state_dict: dict[str, Tensor]
    adapter_keys: Mapping[int, list[str]] | None = None
    never_saved: Collection[str] = ()
    idle: Collection[str] = ()
    advice: str = ""


def identity(tensor: Tensor) -> Hashable:
    """Equal for a parameter, the tensors tied to it, and their entries in a state dict."""
    if tensor.is_sparse or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def class_names(value: object) -> list[str]:
    """The names of a value's class and of its bases."""
    return [kind.__name__ for kind in type(value).__mro__]


def is_module(value: object) -> TypeGuard[Module]:
    """Whether `value` is a `torch.nn.Module`. This does not import torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def unwrapped(names: list[str]) -> list[str]:
    """Removes what wrappers add to names. `module` goes only where all the names start with it."""
    paths = [tuple(name.split(".")) for name in names]
    children = collections.defaultdict(set)
    for path in paths:
        for depth, key in enumerate(path):
            children[path[:depth]].add(key)

    def is_added(path: tuple[str, ...], depth: int) -> bool:
        return path[depth] in _WRAPPED or (depth < len(path) - 1 and children[path[:depth]] == {_OPACUS})

    names = []
    for path in paths:
        names.append(".".join(key for depth, key in enumerate(path) if not is_added(path, depth)))
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return names


def without_wrappers(name: str) -> str:
    """Removes every key that a wrapper may have added. Different names can have the same result."""
    return ".".join(key for key in name.split(".") if key not in (*_WRAPPED, _OPACUS, "module"))


def by_any_name(weights: Sequence[Weight]) -> dict[str, Weight]:
    """The tensors under all their names, and under `without_wrappers` of each wherever that is clear."""
    exact = {key: weight for weight in weights for key in (*weight.keys, *weight.layers)}
    loose = collections.defaultdict(set)
    for key, weight in exact.items():
        loose[without_wrappers(key)].add(weight)
    return {name: candidates.pop() for name, candidates in loose.items() if len(candidates) == 1} | exact


def inner_module(module: Module) -> Module:
    """The module inside any wrappers."""
    inner = next((child for name, child in module._modules.items() if _is_wrapped(module, name)), None)
    return module if inner is None else inner_module(inner)


def _is_wrapped(module: Module, child: str) -> bool:
    if child == _OPACUS:
        others = (layer for name, layer in module._modules.items() if name != child and layer is not None)
        return not (module._parameters or module._buffers or any(layer.state_dict() for layer in others))
    return child in _WRAPPED or (child == "module" and not _WRAPPERS.isdisjoint(class_names(module)))


def read_weights(model: Model | Loaded) -> list[Weight]:
    """Returns the tensors of a `torch.nn.Module` or of a state dict, in its order."""
    if isinstance(model, Loaded):
        return _of_loaded(model)
    if isinstance(model, Mapping):
        entries = list(_of_state_dict(model))
    elif is_module(model):
        entries = list(_of_module(model, "", ""))
    else:
        raise TypeError(f"The model is {describe(model)}; expected a torch.nn.Module or its state_dict().")
    weights: dict[Hashable, Weight] = {}
    for key, name, tensor, is_parameter, layer in entries:
        _check_has_values(key, tensor)
        requires_grad = None if layer is None else tensor.requires_grad
        weight = weights.setdefault(identity(tensor), Weight(tensor, is_parameter, requires_grad))
        weight.layers[name] = layer
        weight.keys.append(key)
    if not weights:
        raise ValueError("The model holds no tensor; expected at least one parameter.")
    return list(weights.values())


def _check_has_values(key: str, tensor: Tensor) -> None:
    kinds = class_names(tensor)
    if "DTensor" in kinds or "ShardedTensor" in kinds:
        raise TypeError(f"The tensor {key!r} is a {kinds[0]}; expected a full state dict, gathered first.")
    if "UninitializedTensorMixin" in kinds or tensor.is_meta:
        raise ValueError(f"The tensor {key!r} has no values yet; expected an initialized model.")


def outline(module: Module) -> list[Weight]:
    """A module's tensors, which need not have values."""
    weights: dict[int, Weight] = {}
    for _, name, tensor, is_parameter, layer in _of_module(module, "", ""):
        weight = weights.setdefault(id(tensor), Weight(tensor, is_parameter, tensor.requires_grad))
        weight.layers[name] = layer
    return list(weights.values())


def _of_loaded(model: Loaded) -> list[Weight]:
    saved = by_any_name(read_weights(model.state_dict))
    weights = []
    for weight in outline(model.module):
        names = list(weight.layers)
        if model.adapter_keys is not None and id(weight.tensor) in model.adapter_keys:
            names = [*model.adapter_keys[id(weight.tensor)], *names]
        copies = [hit for name in names if (hit := saved.get(name) or saved.get(without_wrappers(name)))]
        is_base = model.adapter_keys is not None and id(weight.tensor) not in model.adapter_keys
        if copies and copies[0].shape == weight.shape:
            check_copies_agree(copies)
            keys = list(dict.fromkeys(key for other in copies for key in other.keys))
            weights.append(dataclasses.replace(weight, tensor=copies[0].tensor, keys=keys))
        elif not copies and (weight.name in model.never_saved or (is_base and not weight.requires_grad)):
            _check_has_values(weight.name, weight.tensor)
            weights.append(weight)
        elif weight.is_parameter and is_base and not copies:
            raise ValueError(
                f"The checkpoint has no {weight.name!r}, which the module trains; it holds only the "
                f"adapter's {listing(model.state_dict)}. PEFT saves no other trained tensor, nor the encoder "
                f"of P-tuning. If it was frozen in the run, freeze it in the module.{model.advice}"
            )
        elif weight.is_parameter or copies:
            raise ValueError(
                f"The checkpoint has no {weight.name!r} of shape {weight.shape}; "
                + (f"its own has {copies[0].shape}." if copies else f"it has {listing(model.state_dict)}.")
                + f" Pass the model that it was saved from.{model.advice}"
            )
    return weights


def check_copies_agree(copies: list[Weight]) -> None:
    """Raises unless tensors that are meant to be tied have one value."""
    for other in copies[1:]:
        if other is not copies[0] and not other.tensor.equal(copies[0].tensor):
            raise ValueError(
                f"{copies[0].name!r} and {other.name!r} are tied, but have different values in the "
                "checkpoint. Pass the model that it was saved from."
            )


def _of_state_dict(state_dict: StateDict) -> Iterator[_Entry]:
    keys = [key for key, value in state_dict.items() if isinstance(key, str) and is_tensor(value)]
    for key, name in zip(keys, unwrapped(keys), strict=True):
        tensor = state_dict[key]
        inexact = tensor.is_floating_point() or tensor.is_complex()
        yield key, name, tensor, inexact and name.rpartition(".")[2] not in BATCH_STATISTICS, None


def _of_module(module: Module, key: str, name: str) -> Iterator[_Entry]:
    for attribute, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
        yield (
            key + attribute,
            name + attribute,
            tensor,
            tensor.is_floating_point() or tensor.is_complex(),
            module,
        )
    for attribute, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        yield key + attribute, name + attribute, buffer, False, module
    # named_children() would drop a shared layer's second name.
    for attribute, child in module._modules.items():
        if child is not None:
            yield from _of_module(
                child, f"{key}{attribute}.", name if _is_wrapped(module, attribute) else f"{name}{attribute}."
            )
