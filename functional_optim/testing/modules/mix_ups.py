"""Telling a wrong layer from a right one that the port skips, or runs on other inputs or weights.

Each guess is tried in torch, and counts only if the port has what torch then computes.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from functional_optim.interop.tensors import is_tensor, to_numpy, to_tensor
from functional_optim.interop.torch_types import Module, Tensor
from functional_optim.testing.modules.matching import NEAR, Matching, is_blank
from functional_optim.testing.modules.pool import size_of
from functional_optim.testing.modules.recording import Arguments, Call, Change, Held, Recording, Replaced
from functional_optim.testing.rounding import distance
from functional_optim.testing.torch_operations import tensors_in

_MOST_INPUTS = 512
_MOST_SUSPECTED_WEIGHTS = 4


class MixUps:
    """Guesses about a value that the port lacks. `miss` is always the index of its node.

    Args:
        repeat: Records the step again, with a change.
        ends: The nodes of the losses, and of the value that differs.
    """

    def __init__(
        self, matching: Matching, repeat: Callable[[Change], Recording], ends: Collection[int]
    ) -> None:
        self._matching, self._repeat, self._ends = matching, repeat, ends
        self._recording, self._nodes = matching.recording, matching.nodes

    def call_with_other_input(self, call: Call) -> Call | None:
        """The outermost call, from a layer's outwards, that the port makes as torch does on another input.

        That the port has a layer's input does not prove that it passes it on. It may scale it first, or pass
        another.
        """
        outer = None if call.caller is None else self.call_with_other_input(call.caller)
        if outer is not None:
            return outer
        return call if self._has_other_input(call) else None

    def can_repeat(self, call: Call) -> bool:
        """Whether a call can be tried with other inputs."""
        return self._repeatable(call) is not None

    def _repeatable(self, call: Call) -> tuple[np.ndarray, int, int] | None:
        """A call's input, the index of its output, and the moment whose weights give that output again.

        There is none for a call that is random, or whose first argument is no array of floats.
        """
        args, _ = call.arguments
        outputs = [i for i, node in enumerate(self._nodes) if node.call is call and node.role == "output"]
        if not args or not is_tensor(args[0]) or not outputs or self._nodes[outputs[0]].value is None:
            return None
        given = self._nodes[call.first_node].value
        if given is None or given.size == 1:
            return None
        for moment, value in self._runs(call.module, call.arguments):
            if self._matching.torch_has(value, outputs[0]):
                return given, outputs[0], moment
        return None

    def _has_other_input(self, call: Call) -> bool:
        """Whether the port has what the module gives for one of its arrays, and torch has not."""
        if (repeatable := self._repeatable(call)) is None:
            return False
        given, output, moment = repeatable
        if self._matching.is_found(output):
            return False
        is_unique = self._has_own_matrix(call)
        for other in self._other_inputs(call.module, given):
            # One GELU or norm computes what the next does, whose input may differ only because of the miss.
            # So for those, the input must be one that torch has too.
            if not is_unique and (not self._matching.torch_has(other, output) or _is_turned(other, given)):
                continue
            for _, value in self._runs(call.module, _with_first_argument(other, call), moment):
                if self._matching.port_has(value, output) and not self._matching.torch_has(value, output):
                    return True
        return False

    def _other_inputs(self, module: Module, given: np.ndarray) -> Iterator[np.ndarray]:
        """The port's arrays that could stand in the place of a module's input.

        One near 0 gives the bias, which the port has anyway. And one from inside the module is its own slip:
        a residual that is taken after the norm looks like the whole block on a normalised input.
        """
        inner, layers = [np.zeros_like(given)], set(module.modules()) - {module}
        for node in self._nodes:
            is_inner_output = node.role == "output" and node.call is not None and node.call.module in layers
            if is_inner_output and node.value is not None and node.value.shape == given.shape:
                inner.append(node.value)
        for other in itertools.islice(self._matching.pool.shaped(given.shape), _MOST_INPUTS):
            if all(distance(other, value) > NEAR * size_of(given) for value in inner):
                yield other

    def _has_own_matrix(self, call: Call) -> bool:
        """Whether no other module of its model can have made its results.

        A copy in another model, such as a teacher, is no obstacle: it has the same slip, or torch's values.
        """
        module = call.module
        layers = set(call.outermost().module.modules()) - set(module.modules())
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
        # Each guess takes a run of the step. One weight alone is the more telling answer.
        guesses = [{name: weight} for name, weight in weights.items()][:_MOST_SUSPECTED_WEIGHTS]
        if len(weights) > 1:
            guesses.append(weights)
        for guess, moment in itertools.product(
            guesses, (0, -1)
        ):  # before the first update, or after the last
            if self._explains(Held(start, self._at(guess, moment)), [miss]):
                return list(guess)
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
        borders, last = self._borders_from(call.first_node), self._last_node(call)
        # The port may mix the two up in this call alone, or from here on.
        return any(self._explains(Held(call.first_node, weights, end), borders) for end in (last, math.inf))

    def used_other_mode(self, call: Call, miss: int) -> bool:
        """Whether the port has what a layer gives after `train()` in place of `eval()`, or the reverse."""
        call.module.training = not call.module.training
        try:
            runs = self._runs_in_port(call.module, call.arguments, miss)
        finally:
            call.module.training = not call.module.training
        return any(not self._matching.torch_has(output, miss) for _, output in runs)

    def skipped_call(self, call: Call) -> Call | None:
        """The outermost call, from a layer's outwards, whose input the port hands on as its output."""
        if call.caller is None:
            return None
        if (outer := self.skipped_call(call.caller)) is not None:
            return outer
        return call if self._goes_on_from(self._nodes[call.first_node].value, call) else None

    def block_in_its_place(self, call: Call) -> tuple[Call, str] | None:
        """The outermost block around a layer in whose place the port runs another, and that one's name."""
        block = call.caller
        if block is None or block.caller is None:
            return None
        if (outer := self.block_in_its_place(block)) is not None:
            return outer
        output = self._last_node(block)
        if self._nodes[output].value is None or self._matching.is_found(output):
            return None
        for other in block.caller.module.modules():
            if other is block.module or type(other) is not type(block.module):
                continue
            for _, value in self._runs_in_port(other, block.arguments, output):
                if not self._matching.torch_has(value, output):
                    return block, self._recording.modules[other]
        return None

    def call_in_its_place(self, call: Call) -> Call | None:
        """The last call of a layer of the same class, if the port uses its output once more.

        Norms start with equal weights. So if the port gives the second the first one's input, as a parallel
        block does, it computes nothing that torch lacks.
        """
        for node in reversed(self._nodes[: call.first_node]):
            if (
                node.role == "output"
                and node.call is not None
                and type(node.call.module) is type(call.module)
            ):
                is_sibling = node.call.caller is call.caller and call.caller is not None
                return node.call if is_sibling and self._goes_on_from(node.value, call) else None
        return None

    def _goes_on_from(self, value: np.ndarray | None, call: Call) -> bool:
        """Whether the port has what follows once `call` returns `value`."""
        last = self._last_node(call)
        output = self._nodes[last].value
        if value is None or output is None or value.shape != output.shape:
            return False
        return self._explains(Replaced(call.first_node, value), self._borders_from(last + 1))

    def _last_node(self, call: Call) -> int:
        return max(
            (index for index, node in enumerate(self._nodes) if node.call is call), default=call.first_node
        )

    def _borders_from(self, start: int) -> list[int]:
        """The later inputs and outputs of modules, and the ends."""
        later = range(start, len(self._nodes))
        return [i for i in later if i in self._ends or self._nodes[i].role in ("input", "output")]

    def _explains(self, change: Change, indices: Collection[int]) -> bool:
        """Whether, with `change`, one of these nodes gets a value that only the port had."""
        try:
            changed = self._repeat(change).nodes
        except Exception:  # the loop need not survive it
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

    def _runs(
        self, module: Module, arguments: Arguments, only: int | None = None
    ) -> list[tuple[int, np.ndarray]]:
        """Each moment of the step, or `only` one, with what the module would give then."""
        import torch

        weights = dict(module.named_parameters())
        moments = max((len(self._history(weight)) for weight in weights.values()), default=1)
        runs = []
        for moment in range(moments) if only is None else [only]:
            # The module may refuse this input, and its dropout must not move the user's generator.
            with torch.no_grad(), torch.random.fork_rng([]), contextlib.suppress(Exception):
                outputs = torch.func.functional_call(module, self._at(weights, moment), *arguments)
                runs += [(moment, to_numpy(output)) for output in tensors_in(outputs)[:1]]
        return runs

    def _runs_in_port(self, module: Module, arguments: Arguments, miss: int) -> list[tuple[int, np.ndarray]]:
        """Those of them whose output the port has."""
        runs = self._runs(module, arguments)
        return [(moment, output) for moment, output in runs if self._matching.port_has(output, miss)]


def _with_first_argument(value: np.ndarray, call: Call) -> Arguments:
    (first, *others), kwargs = call.arguments
    return (to_tensor(value).to(first), *others), kwargs


def _is_turned(array: np.ndarray, given: np.ndarray) -> bool:
    """Whether it is `given` with its axes turned. A softmax over the wrong axis is the layer's own slip."""
    return distance(np.sort(array, axis=None), np.sort(given, axis=None)) <= NEAR * size_of(given)
