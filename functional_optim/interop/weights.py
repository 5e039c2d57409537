"""The tensors of a torch model or of its state dict, with wrappers' prefixes gone and ties found."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from functional_optim.base.messages import describe, listing
from functional_optim.interop.tensors import is_tensor

_WRAPPERS = ("DataParallel", "DistributedDataParallel")
_USUAL_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


@dataclasses.dataclass(eq=False)
class Weight:
    """One tensor of a model, however many names it has.

    Attributes:
        tensor: The tensor itself, not a copy.
        is_parameter: False for a buffer. A state dict does not say, so there only the usual ones are known.
        layers: The module that holds the tensor under each of its names; `None` in a state dict.
        keys: Its names as the source spells them.
    """

    tensor: Any
    is_parameter: bool
    layers: dict[str, Any] = dataclasses.field(default_factory=dict)
    keys: list[str] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        """The name that `named_parameters()` gives it."""
        return next(iter(self.layers))

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape."""
        return tuple(self.tensor.shape)


class Loaded(NamedTuple):
    """A state dict, and a module that tells what it does not: order, ties, buffers and kinds of layer."""

    module: Any
    state_dict: Any


def identity(tensor: Any) -> Hashable:
    """Equal for a parameter, the tensors tied to it, and their entries in a state dict."""
    if tensor.is_sparse or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def class_names(value: Any) -> list[str]:
    """The names of a value's class and of its bases."""
    return [kind.__name__ for kind in type(value).__mro__]


def unwrapped(names: list[str]) -> list[str]:
    """Removes what `torch.compile` and `DataParallel` add to names."""
    names = [".".join(key for key in name.split(".") if key != "_orig_mod") for name in names]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return names


def read_weights(model: Any) -> list[Weight]:
    """Returns the tensors of a `torch.nn.Module` or of a state dict, in its order."""
    if isinstance(model, Loaded):
        return _of_loaded(model)
    if isinstance(model, Mapping):
        entries = list(_of_state_dict(model))
    elif "Module" in class_names(model) and hasattr(model, "named_parameters"):
        entries = list(_of_module(model, "", ""))
    else:
        raise TypeError(f"The model is {describe(model)}; expected a torch.nn.Module or its state_dict().")
    weights: dict[Hashable, Weight] = {}
    for key, name, tensor, is_parameter, layer in entries:
        if "UninitializedTensorMixin" in class_names(tensor) or tensor.is_meta:
            raise ValueError(f"The tensor {key!r} has no values yet; expected an initialized model.")
        if "DTensor" in class_names(tensor):
            raise TypeError(f"The tensor {key!r} is a DTensor; expected a full state dict, gathered first.")
        weight = weights.setdefault(identity(tensor), Weight(tensor, is_parameter))
        weight.layers[name] = layer
        weight.keys.append(key)
    if not weights:
        raise ValueError("The model holds no tensor; expected at least one parameter.")
    return list(weights.values())


def _of_loaded(model: Loaded) -> list[Weight]:
    saved = {name: weight for weight in read_weights(model.state_dict) for name in weight.layers}
    weights: dict[int, Weight] = {}
    for _, name, tensor, is_parameter, layer in _of_module(model.module, "", ""):
        weights.setdefault(id(tensor), Weight(tensor, is_parameter)).layers[name] = layer
    found = []
    for weight in weights.values():
        own = [saved[name] for name in weight.layers if name in saved]
        if own and own[0].shape == weight.shape:
            keys = list(dict.fromkeys(key for other in own for key in other.keys))
            found.append(dataclasses.replace(weight, tensor=own[0].tensor, keys=keys))
        elif weight.is_parameter:
            raise ValueError(
                f"The checkpoint has no {weight.name!r} of shape {weight.shape}; it has {listing(saved)}. "
                "Pass the model that it was saved from."
            )
    return found


def _of_state_dict(state_dict: Mapping[Any, Any]) -> Iterator[tuple[str, str, Any, bool, None]]:
    keys = [key for key, value in state_dict.items() if isinstance(key, str) and is_tensor(value)]
    for key, name in zip(keys, unwrapped(keys), strict=True):
        tensor = state_dict[key]
        inexact = tensor.is_floating_point() or tensor.is_complex()
        yield key, name, tensor, inexact and name.rpartition(".")[2] not in _USUAL_BUFFERS, None


def _of_module(module: Any, key: str, name: str) -> Iterator[tuple[str, str, Any, bool, Any]]:
    for own, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
        yield key + own, name + own, tensor, tensor.is_floating_point() or tensor.is_complex(), module
    for own, tensor in module.named_buffers(recurse=False, remove_duplicate=False):
        yield key + own, name + own, tensor, False, module
    is_wrapper = any(kind in _WRAPPERS for kind in class_names(module))
    for own, child in module._modules.items():  # named_children() would drop a shared layer's second name
        if child is not None:
            hidden = own == "_orig_mod" or (is_wrapper and own == "module")
            yield from _of_module(child, f"{key}{own}.", name if hidden else f"{name}{own}.")
