"""Recording what torch computes: each kernel's result, what it was made from, and in which module."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from functional_optim.base.types import Shape
from functional_optim.interop.tensors import to_numpy, to_tensor
from functional_optim.interop.torch_types import Module, Tensor
from functional_optim.testing.torch_operations import (
    arguments_of,
    is_random,
    name_of,
    reads_only_shapes,
    storage_of,
    tensors_in,
    written_by,
)

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

LARGEST_EPSILON = 1e-3


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a module.

    Attributes:
        name: Its name in `named_modules()`.
        caller: The call that it was made from.
        arguments: What it was called with, by position and by name.
        first_node: The index of the first node from this call on.
    """

    name: str
    module: Module
    caller: Call | None
    arguments: Arguments
    first_node: int

    def outermost(self) -> Call:
        """The call that the user's loop or loss has made."""
        return self if self.caller is None else self.caller.outermost()

    def is_within(self, other: Call) -> bool:
        """Whether it is `other`, or was made from it at any depth."""
        return self is other or (self.caller is not None and self.caller.is_within(other))


@dataclasses.dataclass(frozen=True)
class Node:
    """One value.

    Attributes:
        role: It is a kernel's `"result"`, a module's `"input"` or `"output"`, a `"weight"` that was updated
            during the recording, a `"loss"`, which `backward` was called on, or the `"law"` of a draw.
        value: A copy of it, or `None` if it holds no floats.
        parents: The indices of the nodes that it was computed from.
        call: The call that it enters or leaves.
        old: A weight's value when the recording began.
    """

    role: Literal["result", "input", "output", "weight", "loss", "law"]
    value: np.ndarray | None
    parents: tuple[int, ...]
    call: Call | None = None
    old: np.ndarray | None = None


class Epsilon(NamedTuple):
    """A small constant that a kernel has added, in `call`. `node` is the index of its first result."""

    constant: float
    added_to: np.ndarray
    call: Call | None
    node: int


class Drawn(NamedTuple):
    """A random tensor that was drawn in `call`, and the index of its node."""

    shape: Shape
    call: Call | None
    node: int


class DirectRead(NamedTuple):
    """A weight that was read outside its own module, to make the node of this index."""

    name: str
    weight: Tensor
    node: int


class Held(NamedTuple):
    """Values that some weights are made to keep, under their names, from the node `start` to `end`."""

    start: int
    values: Mapping[str, Tensor]
    end: float = math.inf


class Replaced(NamedTuple):
    """What the call that begins at the node `start` is made to return."""

    start: int
    output: np.ndarray


Change: TypeAlias = Held | Replaced


class Recording:
    """A handler of torch's operations, which must run inside `hooked()`.

    Args:
        change: Makes the step depart from torch's, to try a guess about the port.

    Attributes:
        modules: Those whose calls are followed, with their names.
        nodes: The values, in the order in which they arose.
        versions: For each parameter under its `id`, the values that it has had.
        epsilons: The small constants that were added, in that order too.
        draws: The random tensors.
        direct_reads: Where code reads a module's weight without calling that module.
    """

    def __init__(self, modules: Mapping[Module, str], change: Change | None = None) -> None:
        self.modules, self._change = modules, change
        self.nodes: list[Node] = []
        self.versions: dict[int, list[Tensor]] = {}
        self.epsilons: list[Epsilon] = []
        self.draws: list[Drawn] = []
        self.direct_reads: list[DirectRead] = []
        self._named: dict[str, Tensor] = {}
        for module, name in modules.items():
            self._named.update(module.named_parameters(name, recurse=False))
        self._names = {storage_of(weight): name for name, weight in self._named.items()}
        self._weights = {storage: self._named[name] for storage, name in self._names.items()}
        self._displaced: dict[str, Tensor] = {}  # by the held values
        self._writers: dict[Hashable, tuple[int, ...]] = {}
        self._views: dict[int, int] = {}
        self._alive: list[Tensor] = []  # so that no later tensor gets the same memory
        self._call: Call | None = None
        self._is_paused = False

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        """Follows the calls of the modules, and those of `backward`."""
        import torch

        note_loss = functools.partial(self._note, "loss")

        class Backward(torch.overrides.TorchFunctionMode):
            def __torch_function__(
                self, function: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                if function in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
                    note_loss(args[0])
                return function(*args, **(kwargs or {}))

        with contextlib.ExitStack() as stack:
            for module in self.modules:
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave))
            stack.enter_context(Backward())
            yield

    def forward_pass(self) -> set[int]:
        """The nodes that lead to a loss; or, if the backward pass comes later, to a module's output."""
        last_role = "loss" if any(node.role == "loss" for node in self.nodes) else "output"
        return self.leading_to({index for index, node in enumerate(self.nodes) if node.role == last_role})

    def leading_to(self, ends: set[int]) -> set[int]:
        """Those nodes, and all that they were computed from."""
        leading = set(ends)
        for index in reversed(range(len(self.nodes))):
            if index in leading:
                leading.update(self.nodes[index].parents)
        return leading

    def sizes(self) -> set[int]:
        """The numbers of elements that the values have."""
        return {node.value.size for node in self.nodes if node.value is not None}

    def _enter(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call = Call(self.modules[module], module, self._call, (args, kwargs), len(self.nodes))
        self._note("input", [args, kwargs])

    def _leave(self, module: Module, args: tuple[Any, ...], output: Any) -> None:
        call, change = self._call, self._change
        if isinstance(change, Replaced) and call is not None and call.first_node == change.start:
            self._is_paused = True
            tensors_in(output)[-1].data.copy_(to_tensor(change.output))
            self._is_paused = False
        self._note("output", vars(output) if dataclasses.is_dataclass(output) else output)
        if call is not None:
            self._call = call.caller

    def _note(self, role: Literal["input", "output", "loss"], nest: object) -> None:
        self._is_paused = True
        for tensor in tensors_in(nest):
            self._before_reading([tensor])
            self._add(Node(role, _floats(tensor), self._sources([tensor]), self._call))
        self._is_paused = False

    def _before_reading(self, tensors: list[Tensor]) -> None:
        """Sees to the held weights, and notes those that are read outside their modules."""
        if isinstance(self._change, Held):
            self._hold(self._change)
        own = [] if self._call is None else map(storage_of, self._call.module.parameters(recurse=False))
        for storage in {storage_of(tensor) for tensor in tensors}.intersection(self._names).difference(own):
            self.direct_reads.append(
                DirectRead(self._names[storage], self._weights[storage], len(self.nodes))
            )

    def _hold(self, held: Held) -> None:
        """Puts the held values in place while it is their time, and the others back afterwards."""
        is_due = held.start <= len(self.nodes) <= held.end
        if is_due and not self._displaced:
            self._displaced = {name: self._named[name].detach().clone() for name in held.values}
            values = held.values
        elif not is_due:
            values, self._displaced = self._displaced, {}
        else:
            return
        for name, value in values.items():
            self._named[name].data.copy_(value)

    def _add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _sources(self, tensors: list[Tensor]) -> tuple[int, ...]:
        """The nodes that have written the tensors' memory, or that of a view which was taken since."""
        sources: list[int] = []
        for tensor in tensors:
            writers, view = self._writers.get(storage_of(tensor), ()), self._views.get(id(tensor), -1)
            if writers and view > writers[-1]:
                sources.append(view)
            else:
                sources += writers
        return tuple(sources)

    def __call__(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_paused:
            return operation(*args, **kwargs)
        self._before_reading(tensors_in([args, kwargs]))
        written = written_by(operation, args, kwargs)
        for tensor in written:
            if (weight := self._weights.get(storage_of(tensor))) is not None:
                self.versions.setdefault(id(weight), []).append(weight.detach().clone())
                self._displaced = {}  # so that the held values are put in place again
        if is_random(operation) and not written:
            self._add(Node("law", None, self._sources(tensors_in(args))))
        is_source = is_random(operation) or reads_only_shapes(operation)
        parents = () if is_source else self._sources(tensors_in([args, kwargs]))
        result = operation(*args, **kwargs)
        if is_random(operation):
            for tensor in tensors_in(result)[:1]:
                self.draws.append(Drawn(tuple(tensor.shape), self._call, len(self.nodes)))
        self._note_epsilon(operation, arguments_of(operation, args, kwargs), result)
        given = set(map(storage_of, tensors_in(args)))
        for tensor in written if written else tensors_in(result):
            value = None if "empty" in name_of(operation) else _floats(tensor)
            self._note_result(
                tensor, Node("result", value, parents), bool(written), is_view=storage_of(tensor) in given
            )
        return result

    def _note_epsilon(self, operation: Any, arguments: dict[str, Any], result: Any) -> None:
        """Keeps the constant of a plain addition, or the `eps` that a norm's kernel adds to the variance."""
        name = name_of(operation)
        is_sum = name in ("add", "add_")
        constant = arguments.get("other" if is_sum else "eps")
        if not isinstance(constant, float) or not 0 < constant <= LARGEST_EPSILON:
            return
        if is_sum:
            total = _floats(result)
        elif arguments.get("running_var") is not None and not arguments.get("training"):
            total = to_numpy(arguments["running_var"]) + constant
        elif "_norm" in name and "backward" not in name and isinstance(result, tuple):
            # These return their output, the mean unless it is an RMS norm, and 1 / sqrt(variance + eps).
            inverse_root = _floats(result[:3][-1])
            total = None if inverse_root is None else inverse_root**-2
        else:
            return
        if total is not None and not np.iscomplexobj(total):
            self.epsilons.append(Epsilon(constant, total - constant, self._call, len(self.nodes)))

    def _note_result(self, tensor: Tensor, node: Node, is_written: bool, is_view: bool) -> None:
        storage = storage_of(tensor)
        self._alive.append(tensor)
        if is_written and (weight := self._weights.get(storage)) is not None:
            # The gradient that has moved it is no part of the next forward pass.
            old = _floats(self.versions[id(weight)][0])
            self._writers[storage] = (self._add(Node("weight", _floats(weight), (), old=old)),)
            return
        index = self._add(node)
        if is_written and tensor.nbytes < tensor.untyped_storage().nbytes():
            self._writers[storage] = (*self._writers.get(storage, ()), index)
        elif is_written or not is_view:
            self._writers[storage] = (index,)
        else:
            self._views[id(tensor)] = index


def _floats(tensor: Tensor) -> np.ndarray | None:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return to_numpy(tensor) if is_inexact and tensor.numel() else None
