"""Seeing each of torch's kernels as it runs: in the forward pass, the backward pass and the optimizer."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

from functional_optim.interop.tensors import is_tensor
from functional_optim.interop.torch_types import Tensor

Handler: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Returns the result of `operation(*args, **kwargs)`."""


@functools.cache
def _mode_type() -> type:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Handling(TorchDispatchMode):
        def __init__(self, handler: Handler) -> None:
            super().__init__()
            self.handler = handler

        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.handler(operation, args, kwargs or {})

    return Handling


@contextlib.contextmanager
def handled_by(*handlers: Handler | None) -> Iterator[None]:
    """Hands each operation to the last handler, whose own call goes to the one before it."""
    import torch

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code would hide its kernels
        for handler in handlers:
            if handler is not None:
                stack.enter_context(_mode_type()(handler))
        yield


@functools.cache
def name_of(operation: Any) -> str:
    """An operation's name, such as `add_`."""
    return operation.overloadpacket.__name__


@functools.cache
def is_random(operation: Any) -> bool:
    """Whether it draws random numbers. Attention is tagged so for its dropout, even where that is off."""
    import torch

    is_layer = any(word in name_of(operation) for word in ("attention", "rnn", "lstm", "gru"))
    return torch.Tag.nondeterministic_seeded in operation.tags and not is_layer


@functools.cache
def _written_arguments(operation: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operation._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def written_by(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that it changes in place."""
    places = _written_arguments(operation)
    return tensors_in([args[place] if place < len(args) else kwargs.get(name) for place, name in places])


def arguments_of(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All its arguments under their names, with the defaults."""
    schema = operation._schema.arguments
    defaults = {each.name: each.default_value for each in schema}
    return defaults | kwargs | {each.name: value for each, value in zip(schema, args, strict=False)}


def tensors_in(value: object) -> list[Tensor]:
    """The dense tensors in a nest of lists, tuples and dicts."""
    if is_tensor(value):
        is_dense = value.layout is sys.modules["torch"].strided and not value.is_meta and not value.is_nested
        return [value] if is_dense else []
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def storage_of(tensor: Tensor) -> Hashable:
    """Equal for a living tensor and its views."""
    return tensor.device, tensor.untyped_storage().data_ptr()


class Reads:
    """A handler that notes which tensors are computed with.

    Attributes:
        storages: The `storage_of` each.
        half_dtypes: The names of the half-precision dtypes that a gradient will pass through, or in which
            a parameter is used, even a frozen one. Muon's casts of a gradient are not among them.
    """

    def __init__(self) -> None:
        self.storages: set[Hashable] = set()
        self.half_dtypes: set[str] = set()

    def __call__(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if reads_only_shapes(operation):
            return operation(*args, **kwargs)
        torch, operands = sys.modules["torch"], tensors_in(args)
        if not operation.is_view:
            self.storages.update(map(storage_of, operands))
        result = operation(*args, **kwargs)
        in_model = [x for x in operands if x.requires_grad] if torch.is_grad_enabled() else []
        if any(isinstance(x, torch.nn.Parameter) for x in operands):
            in_model += tensors_in(result)
        halves = [x for x in in_model if x.is_floating_point() and x.itemsize < 4]
        self.half_dtypes.update(str(x.dtype).removeprefix("torch.") for x in halves)
        return result


def reads_only_shapes(operation: Any) -> bool:
    """Whether it makes a tensor like another, as `zeros_like` and `new_ones` do."""
    name = name_of(operation)
    return name.endswith("_like") or name.startswith("new_")
