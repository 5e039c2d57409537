"""What the torch loop yields, as named arrays. The port's values can be written back into it."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from functional_optim.base.messages import describe
from functional_optim.interop.state.param_groups import as_list, groups_of, inner_optimizer
from functional_optim.interop.tensors import is_tensor, to_numpy, to_tensor
from functional_optim.interop.torch_optimizers import SCALARS
from functional_optim.interop.torch_types import LiveOptimizer, Module, Tensor
from functional_optim.interop.weights import class_names, is_module, read_weights
from functional_optim.testing.loops.running import Yielded
from functional_optim.testing.options import is_own_class
from functional_optim.testing.rounding import distance
from functional_optim.testing.snapshot import Key

Values: TypeAlias = dict[Key, np.ndarray | None]


def is_optimizers(value: object) -> bool:
    """Whether it is a torch optimizer, or a list of them."""
    return bool(as_list(value)) and all(hasattr(each, "param_groups") for each in as_list(value))


def is_scheduler(value: object) -> bool:
    """Whether it is a torch scheduler, which the port may read at the start. Its optimizer checks it."""
    return "LRScheduler" in class_names(value)


def is_parameter(value: object) -> bool:
    """Whether it is a tensor that is trained, or could be."""
    return is_tensor(value) and ("Parameter" in class_names(value) or (value.requires_grad and value.is_leaf))


def children_of(value: object) -> dict[Any, Any] | None:
    """The items of a dict, a list or a tuple, unless it is a list of optimizers."""
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, list | tuple) and not is_optimizers(value) else None


def _items(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if (children := children_of(value)) is None:
            yield f"{prefix}{name}", value
        else:
            yield from _items(children, f"{prefix}{name}.")


def value_key(path: str) -> Key:
    """The key of a plain value. One whose name says so is reported as a loss."""
    return "loss" if "loss" in path.lower() else "value", path, "value"


class TorchValues:
    """One yield of the torch loop.

    Attributes:
        items: What was yielded, with dicts and lists opened, under dotted names.
        arrays: A copy of each quantity.
        tensors: The live tensors of those that are the run's state: parameters, buffers and moments.
        paths: The first path of each parameter, under its `id`.
    """

    def __init__(self, yielded: Yielded) -> None:
        self.yielded = yielded
        self.items = dict(_items(yielded, ""))
        self.arrays: Values = {}
        self.tensors: dict[Key, Tensor] = {}
        self.paths: dict[int, str] = {}
        for name, value in self.items.items():
            if is_module(value):
                self._add_module(name, value)
            elif is_parameter(value):
                self._add_state(("update", name, "param"), value)
            elif not is_optimizers(value) and not is_scheduler(value):
                self.arrays[value_key(name)] = _plain(name, value)
        for optimizer in self.optimizers():
            if not is_own_class(optimizer):
                self._add_optimizer(optimizer)

    def modules(self) -> dict[Module, str]:
        """Each module that was yielded or lies in one, with its first name."""
        names: dict[Module, str] = {}
        for name, value in self.items.items():
            if not is_module(value):
                continue
            for inner, layer in value.named_modules(prefix=name):
                names.setdefault(layer, inner)
        return names

    def optimizers(self) -> list[LiveOptimizer]:
        """The optimizers that were yielded."""
        lists = filter(is_optimizers, self.items.values())
        return [inner_optimizer(optimizer) for each in lists for optimizer in as_list(each)]

    def _add_state(self, key: Key, tensor: Tensor) -> None:
        self.arrays[key], self.tensors[key] = to_numpy(tensor), tensor
        kind, path, _ = key
        if kind == "update":
            self.paths.setdefault(id(tensor), path)

    def _add_module(self, name: str, module: Module) -> None:
        for weight in read_weights(module):
            self._add_state(weight_key(name, weight.name, weight.is_parameter), weight.tensor)

    def _add_optimizer(self, optimizer: LiveOptimizer) -> None:
        for group in groups_of(optimizer):
            for param, entry in zip(group.options["params"], group.entries(), strict=True):
                if (path := self.paths.get(id(param))) is None:
                    continue
                if group.record.keeps_steps and not group.counts_by_group:
                    self.arrays["state", path, "step"] = np.array(int(entry.get("step", 0)))
                for name, slot in entry.items():
                    if name not in SCALARS:
                        self._add_state(("state", path, name), slot)

    def follow(self, values: Values) -> None:
        """Overwrites the run's state with the port's, so that both start the next step from one point."""
        for key, value in values.items():
            tensor = self.tensors.get(key)
            if tensor is not None and value is not None and distance(value, np.asarray(self.arrays[key])):
                tensor.data.copy_(to_tensor(value))  # which a pending backward pass does not notice


def weight_key(name: str, inner: str, is_parameter: bool) -> Key:
    """The key of a tensor of the module that was yielded as `name`."""
    return ("update", f"{name}.{inner}", "param") if is_parameter else ("buffer", f"{name}.{inner}", "buffer")


def _plain(name: str, value: object) -> np.ndarray | None:
    if value is None:
        return None
    if is_tensor(value) or isinstance(value, np.ndarray | np.generic | numbers.Number):
        return to_numpy(value)
    raise TypeError(
        f"torch_loop yielded {describe(value)} as {name!r}; expected a module, an optimizer, a tensor, a "
        "number, or a dict or list of those."
    )
