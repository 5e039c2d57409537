"""Telling a wrong layer from a right one that the port runs on another input, or with other weights.

Each guess is tried in torch, and counts only if the port has what torch then computes.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from functional_optim.interop.tensors import is_tensor, to_numpy, to_tensor
from functional_optim.interop.torch_types import Module, Tensor
from functional_optim.testing.modules.matching import NEAR, Matching, is_blank
from functional_optim.testing.modules.pool import size_of
from functional_optim.testing.modules.recording import Arguments, Call, Held, Recording
from functional_optim.testing.rounding import distance
from functional_optim.testing.torch_operations import tensors_in

_MOST_INPUTS = 256


class MixUps:
    """Guesses about a value that the port lacks. In each method, `miss` is the index of its node.

    Args:
        repeat: Records the step again, with some weights held at other values.
        ends: The nodes of the losses, and of the value that differs.
    """

    def __init__(
        self, matching: Matching, repeat: Callable[[Held], Recording], ends: Collection[int]
    ) -> None:
        self._matching, self._repeat, self._ends = matching, repeat, ends
        self._recording, self._nodes = matching.recording, matching.nodes

    def used_other_input(self, call: Call, given: np.ndarray, miss: int) -> bool:
        """Whether the port has what a layer gives for a value that torch never passes to it.

        That the port has a layer's input does not prove that it passes it on. It may scale it first, or pass
        another.
        """
        args, kwargs = call.arguments
        is_plain_call = len(args) == 1 and is_tensor(args[0]) and not kwargs
        if not is_plain_call or given.size == 1 or list(call.module.children()):
            return False
        is_unique = self._has_own_matrix(call.module)
        for other in self._unusual_inputs(call.module, given):
            # One GELU or norm computes what the next does, whose input may differ only because of the miss.
            # So for those, the input must be one that torch has too. It must not be the usual one with its
            # axes turned either, since a softmax or a norm over the wrong axis is the layer's own slip.
            if not is_unique and (not self._matching.torch_has(other, miss) or _is_reordered(other, given)):
                continue
            for _, output in self._runs_in_port(call.module, ((to_tensor(other).to(args[0]),), {}), miss):
                if is_unique or not self._matching.torch_has(output, miss):
                    return True
        return False

    def _unusual_inputs(self, module: Module, given: np.ndarray) -> Iterator[np.ndarray]:
        """The port's arrays of the shape of `given` that torch never passes to a module."""
        usual = [np.zeros_like(given)]  # an input that is nearly 0 gives the bias, which the port has anyway
        for node in self._nodes:
            is_its_input = node.role == "input" and node.call is not None and node.call.module is module
            if is_its_input and node.value is not None and node.value.shape == given.shape:
                usual.append(node.value)
        for other in itertools.islice(self._matching.pool.shaped(given.shape), _MOST_INPUTS):
            if all(distance(other, value) > NEAR * size_of(given) for value in usual):
                yield other

    def _has_own_matrix(self, module: Module) -> bool:
        """Whether it is a layer whose results no other can have made."""
        layers = {node.call.module for node in self._nodes if node.call is not None} - {module}
        others = [weight for layer in layers for weight in layer.parameters(recurse=False)]
        for weight in module.parameters():
            is_copy = any(other.dtype == weight.dtype and other.equal(weight) for other in others)
            if weight.ndim > 1 and not is_copy and (weight != weight.flatten()[:1]).any():
                return True
        return False

    def used_other_weights(self, call: Call, miss: int) -> bool:
        """Whether the port has what the module gives with weights that it had at another time."""
        is_updated = any(id(weight) in self._recording.versions for weight in call.module.parameters())
        return is_updated and bool(self._runs_in_port(call.module, call.arguments, miss))

    def read_at_other_time(self, miss: int) -> list[str]:
        """The weights that the port reads outside their modules, and on the other side of an update."""
        sources = self._recording.leading_to({miss})
        sources = {index for index in sources if self._nodes[index].role != "weight"}  # not the update itself
        reads = [read for read in self._recording.direct_reads if read.node in sources]
        weights = {read.name: read.weight for read in reads if id(read.weight) in self._recording.versions}
        if not weights:
            return []
        start = min(read.node for read in reads if read.name in weights)
        for moment in (0, -1):  # before the first update, and after the last
            if self._explains(Held(start, self._at(weights, moment)), [miss]):
                return list(weights)
        return []

    def peer_in_its_place(self, call: Call, miss: int) -> str | None:
        """The same layer of another model, such as a target network's source, if the port runs that one."""
        model = call.outermost()
        if not model.name or not list(call.module.parameters()):
            return None
        layers = {name: layer for layer, name in self._recording.modules.items()}
        for name, other_model in layers.items():
            if other_model is model.module or type(other_model) is not type(model.module):
                continue
            peer_name = name + call.name.removeprefix(model.name)
            peer = layers.get(peer_name)
            if peer is None or type(peer) is not type(call.module):
                continue
            for moment, output in self._runs_in_port(peer, call.arguments, miss):
                if not self._matching.torch_has(output, miss):
                    return peer_name
                # Torch runs both on this input, as with twin critics, so the port has that output anyway.
                # Only what it goes on to compute shows whether it has put one in the place of the other.
                if self._goes_on_with(other_model, model, moment) or self._goes_on_with(peer, call, moment):
                    return peer_name
        return None

    def _goes_on_with(self, stand_in: Module, call: Call, moment: int) -> bool:
        """Whether the port has what follows once `call` is made with the weights of `stand_in`."""
        weights = self._at(dict(stand_in.named_parameters(call.name)), moment)
        later = range(call.first_node, len(self._nodes))
        borders = [i for i in later if i in self._ends or self._nodes[i].role in ("input", "output")]
        return self._explains(Held(call.first_node, weights), borders)

    def _explains(self, held: Held, indices: Collection[int]) -> bool:
        """Whether, with `held`, one of these nodes gets a value that only the port had."""
        try:
            changed = self._repeat(held).nodes
        except Exception:  # the loop need not survive other weights
            return False
        for index in indices:
            if index >= len(changed) or self._nodes[index].value is None or is_blank(changed[index]):
                continue
            value = changed[index].value
            is_new = value is not None and not self._matching.torch_has(value, index)
            if value is not None and is_new and self._matching.port_has(value, index):
                return True
        return False

    def _history(self, weight: Tensor) -> list[Tensor]:
        return [*self._recording.versions.get(id(weight), ()), weight.detach()]

    def _at(self, weights: Mapping[str, Tensor], moment: int) -> dict[str, Tensor]:
        """Each weight after that many writes to it."""
        histories = {name: self._history(weight) for name, weight in weights.items()}
        return {name: history[min(moment, len(history) - 1)] for name, history in histories.items()}

    def _runs_in_port(self, module: Module, arguments: Arguments, miss: int) -> list[tuple[int, np.ndarray]]:
        """Each moment of the step at which the module would give an output that the port has, and that."""
        import torch

        weights = dict(module.named_parameters())
        runs = []
        for moment in range(max((len(self._history(weight)) for weight in weights.values()), default=1)):
            with torch.no_grad(), contextlib.suppress(RuntimeError):  # as if the weights changed their shape
                outputs = torch.func.functional_call(module, self._at(weights, moment), *arguments)
                runs += [(moment, to_numpy(output)) for output in tensors_in(outputs)[:1]]
        return [(moment, output) for moment, output in runs if self._matching.port_has(output, miss)]


def _is_reordered(array: np.ndarray, other: np.ndarray) -> bool:
    return distance(np.sort(array, axis=None), np.sort(other, axis=None)) <= NEAR * size_of(other)
