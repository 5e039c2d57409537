"""Naming the innermost torch module whose output a port does not reproduce.

The port has no names, so its values are matched with torch's by value. It need not compute all that torch
does: it may fuse two layers, or split one. So a value that it lacks is a suspect only if it leads to the loss
through other values that it lacks. The first suspect at a module's border settles it.
An output blames its module, and an input blames the module that made the call.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from functional_optim.base.types import Shape
from functional_optim.interop.tensors import is_tensor, to_numpy, to_tensor
from functional_optim.interop.torch_types import Module
from functional_optim.jax_compat.stepping import Stepper
from functional_optim.testing.causes import Cause
from functional_optim.testing.jitter import Jitter
from functional_optim.testing.modules.blind_spots import WaryStepper
from functional_optim.testing.modules.epsilons import PortSums, compare_epsilons
from functional_optim.testing.modules.pool import Pool, size_of
from functional_optim.testing.modules.recording import Arguments, Call, Node, Recording
from functional_optim.testing.rounding import allowed_by, distance
from functional_optim.testing.torch_operations import tensors_in

# A value of the port's that is this near, as a share of its size, is meant to be torch's. It is then a miss
# even if its effect on later values drowns in their rounding, as that of a norm's epsilon may.
_NEAR = 1e-3
_MOST_INPUTS = 256


class Culprit(NamedTuple):
    """The outcome of the search.

    Attributes:
        module: The module at fault, if there is one.
        text: What was found, in words.
        cause: `None` if the port has all of the forward pass, and `"unknown"` if the search cannot tell.
        drawn: The shapes of torch's random draws in the code at fault, from which the port's miss may stem.
    """

    module: str | None = None
    text: str = ""
    cause: Cause | None = None
    drawn: tuple[Shape, ...] = ()


def find_culprit(
    record: Callable[[Jitter | None], Recording],
    run_port: Callable[[Stepper], object],
    differing: np.ndarray | None = None,
) -> Culprit:
    """Runs both sides once more, and looks for the first of torch's values that the port lacks.

    Args:
        record: Runs the step in torch, as it is or jittered.
        run_port: Runs the step in the port, through the stepper that it is given.
        differing: torch's value of a quantity that differs, which need not be a loss.
    """
    try:
        recording = record(None)
        pool = Pool({node.value.size for node in recording.nodes if node.value is not None})
        sums = PortSums()
        stepper = WaryStepper(pool.add, see_sum=sums.add)
        run_port(stepper)
        twins = [record(Jitter(seed)) for seed in range(2)]
    except Exception as error:  # the verdict stands, and is worth more than this search
        return Culprit(text=f"The search for the module at fault failed with {error!r}.", cause="unknown")
    epsilons = compare_epsilons(recording, twins, sums)
    if epsilons.wrong is not None:
        return blamed(epsilons.wrong.call, epsilons.text)
    culprit = _Search(recording, twins, pool, differing).culprit()
    weights = [tuple(weight.shape) for module in recording.modules for weight in module.parameters(False)]
    if culprit.cause == "forward" and stepper.hides_a_layer(weights):
        text = "The port runs layers inside a shard_map. Compare without it to find the module at fault."
        return Culprit(text=text, cause="unknown")
    return culprit


class _Search:
    def __init__(
        self, recording: Recording, twins: list[Recording], pool: Pool, differing: np.ndarray | None
    ) -> None:
        self.recording, self.nodes, self.pool = recording, recording.nodes, pool
        self.twins = twins
        self.is_found = functools.cache(self._is_found)
        self._differing = differing
        self._relevant: set[int] = set()  # the nodes that lead to a loss or to `differing`
        self._suspects: set[int] = set()  # those of them that do so through values that the port lacks
        self._reached: set[int] = set()  # what the suspects were computed from
        self._trace_back()

    def allowed(self, index: int) -> float:
        value = self.nodes[index].value
        assert value is not None
        jittered = [twin.nodes[index].value for twin in self.twins if index < len(twin.nodes)]
        return allowed_by(jittered, value, size_of(value))

    def _blamed(self, call: Call | None, what: str) -> Culprit:
        drawn = []
        for draw in self.recording.draws:
            is_inside = call is None or (draw.call is not None and draw.call.is_within(call))
            if is_inside and self._feeds_a_suspect(draw.node):
                drawn.append(draw.shape)
        return blamed(call, what)._replace(drawn=tuple(drawn))

    def _feeds_a_suspect(self, draw: int) -> bool:
        """Whether a draw does, or something that is made of it alone, such as dropout's scaled mask."""
        made_of_it = {draw}
        for index in range(draw + 1, len(self.nodes)):
            parents = self.nodes[index].parents
            if parents and made_of_it.issuperset(parents):
                made_of_it.add(index)
        return not made_of_it.isdisjoint(self._reached | self._suspects)

    def _is_found(self, index: int) -> bool:
        value = self.nodes[index].value
        return value is not None and bool(self.pool.near(value, self.allowed(index)))

    def _is_blank(self, index: int) -> bool:
        """Whether it has one value throughout, as the output of a layer that starts at zero has."""
        value = self.nodes[index].value
        return value is not None and value.size > 1 and bool((value == value.flat[0]).all())

    def _settles(self, index: int) -> bool:
        """Whether the port has it, so that its sources do not matter. A lone number may match by chance."""
        node = self.nodes[index]
        if node.value is None or self._is_blank(index) or (node.value.size == 1 and node.role != "loss"):
            return False
        return self.allowed(index) < size_of(node.value) / 8 and self.is_found(index)

    def _is_end(self, node: Node) -> bool:
        return node.role in ("loss", "law") or (
            node.role == "result" and _is_same(node.value, self._differing)
        )

    def _trace_back(self) -> None:
        for index in reversed(range(len(self.nodes))):
            node = self.nodes[index]
            is_end = self._is_end(node)
            if not is_end and index not in self._relevant:
                continue
            self._relevant.update((index, *node.parents))
            # A layer that starts at zero hides its input from the loss, but not from its own gradient.
            if (is_end or index in self._reached or self._is_blank(index)) and not self._settles(index):
                self._suspects.add(index)
                self._reached.update(node.parents)

    def culprit(self) -> Culprit:
        last, missed_loss = "", None
        for index, node in enumerate(self.nodes):
            if node.role == "result" or node.value is None or self._is_blank(index):
                continue
            is_data = node.role == "input" and not node.parents  # which the port may hold in any form
            if is_data or (index not in self._relevant and self._relevant.isdisjoint(node.parents)):
                continue
            if self.is_found(index):
                if node.role == "output" and node.call is not None:
                    last = f" The last output that it reproduces is that of {node.call.name!r}."
            elif node.role == "loss":
                # The port may have only the sum of several losses, so a later miss says more.
                if self._differing is not None and missed_loss is None:
                    missed_loss = self._blamed(node.call, f"The port does not reproduce a loss.{last}")
            elif node.role == "weight":
                if node.old is not None and self.pool.near(node.old, self.allowed(index)):
                    after_update = Culprit(text="The weights differ after an update within this step.")
                    return after_update if missed_loss is None else missed_loss
            elif not self._suspects.isdisjoint(node.parents) or self._is_nearly_found(node.value):
                return self._blame(index, last)
        return Culprit() if missed_loss is None else missed_loss

    def _is_nearly_found(self, value: np.ndarray) -> bool:
        return value.size > 1 and bool(self.pool.near(value, _NEAR * size_of(value)))

    def _blame(self, index: int, last: str) -> Culprit:
        call = self.nodes[index].call
        assert call is not None
        if self.nodes[index].role == "input":
            return self._blamed(call.caller, f"The port does not reproduce the input of {call.name!r}.{last}")
        if self._used_other_weights(call, index):
            text = (
                f"The port runs {call.name!r} with its weights from before an update where torch has those "
                "from after it, or the reverse. So the order of the updates differs."
            )
            return Culprit(text=text, cause="order")
        first = self._first_input(call)
        if first is None:
            return self._blamed(call, "The port does not reproduce its output.")
        value = self.nodes[first].value
        assert value is not None
        if not self.nodes[first].parents and not self.is_found(first):
            return self._blamed(None, f"The port does not have the data that {call.name!r} is called with.")
        if self.pool.has_scrambled(value, self.allowed(first)):
            text = f"The port has the input of {call.name!r} with its elements out of place."
            maker = self._maker_of(first)
            return self._blamed(call.caller if maker is None else maker, text)
        if self._used_other_input(call, value, index):
            text = f"The port computes {call.name!r} as torch does, but from another input."
            return self._blamed(None if self._is_models_input(call, value) else call.caller, text)
        if (peer := self._peer_in_its_place(call, index)) is not None:
            text = f"The port runs {peer!r} in the place of {call.name!r}."
            return self._blamed(_outermost(call), text)._replace(cause="swap")
        return self._blamed(call, "The port has its input, and does not reproduce its output.")

    def _maker_of(self, index: int) -> Call | None:
        """The innermost call that has returned an input just as it is, as a `Flatten` does for a `Linear`."""
        given = self.nodes[index]
        for node in self.nodes[:index]:
            if node.role == "output" and node.parents == given.parents and _is_same(node.value, given.value):
                return node.call
        return None

    def _is_models_input(self, call: Call, value: np.ndarray) -> bool:
        """Whether the loop itself has passed `value` to the model that makes this call."""
        first = self._first_input(_outermost(call))
        return first is not None and _is_same(self.nodes[first].value, value)

    def _peer_in_its_place(self, call: Call, index: int) -> str | None:
        """The same layer of another model, such as a target network's source, if the port runs that one."""
        model = _outermost(call)
        inner_name = call.name.removeprefix(model.name)
        if not model.name or not list(call.module.parameters()):
            return None
        layers = {name: layer for layer, name in self.recording.modules.items()}
        for name, other_model in layers.items():
            if other_model is model.module or type(other_model) is not type(model.module):
                continue
            peer = layers.get(name + inner_name)
            if peer is None or type(peer) is not type(call.module):
                continue
            # What torch has the peer compute is in the port anyway, as when twin critics get one batch.
            usual = [node.value for node in self.nodes if _is_of(node, "output", peer)]
            for output in self._outputs_in_port(peer, call.arguments, index):
                if not any(_is_same(output, value) for value in usual):
                    return name + inner_name
        return None

    def _first_input(self, call: Call) -> int | None:
        for index, node in enumerate(self.nodes):
            if node.role == "input" and node.call is call:
                return None if node.value is None or self._is_blank(index) else index
        return None

    def _used_other_input(self, call: Call, given: np.ndarray, index: int) -> bool:
        """Whether the port has what a layer gives for a value that torch never passes to it.

        That the port has a layer's input does not prove that it passes it on. It may scale it first, or pass
        another.
        """
        args, kwargs = call.arguments
        is_plain_call = len(args) == 1 and is_tensor(args[0]) and not kwargs
        if not is_plain_call or given.size == 1 or not self._has_own_matrix(call.module):
            return False
        usual = []
        for node in self.nodes:
            if (
                _is_of(node, "input", call.module)
                and node.value is not None
                and node.value.shape == given.shape
            ):
                usual.append(node.value)
        # Any input that is nearly 0 gives the bias, which the port has anyway.
        usual.append(np.zeros_like(given))
        for other in itertools.islice(self.pool.shaped(given.shape), _MOST_INPUTS):
            is_unusual = all(distance(other, value) > _NEAR * size_of(given) for value in usual)
            arguments: Arguments = (to_tensor(other).to(args[0]),), {}
            if is_unusual and self._outputs_in_port(call.module, arguments, index):
                return True
        return False

    def _has_own_matrix(self, module: Module) -> bool:
        """Whether it is a layer whose results no other can have made, as one GELU or norm may another's."""
        if list(module.children()):
            return False
        layers = {node.call.module for node in self.nodes if node.call is not None} - {module}
        others = [weight for layer in layers for weight in layer.parameters(recurse=False)]
        for weight in module.parameters():
            is_copy = any(other.dtype == weight.dtype and other.equal(weight) for other in others)
            if weight.ndim > 1 and not is_copy and (weight != weight.flatten()[:1]).any():
                return True
        return False

    def _used_other_weights(self, call: Call, index: int) -> bool:
        """Whether the port has what the module gives with weights that it had at another time."""
        is_updated = any(id(weight) in self.recording.versions for weight in call.module.parameters())
        return is_updated and bool(self._outputs_in_port(call.module, call.arguments, index))

    def _outputs_in_port(self, module: Module, arguments: Arguments, index: int) -> list[np.ndarray]:
        """What the module gives with each of the weights that it had in the step, if the port has that."""
        import torch

        histories = {
            name: [*self.recording.versions.get(id(weight), ()), weight.detach()]
            for name, weight in module.named_parameters()
        }
        outputs: list[np.ndarray] = []
        for moment in range(max(map(len, histories.values()))):
            then = {name: history[min(moment, len(history) - 1)] for name, history in histories.items()}
            with torch.no_grad(), contextlib.suppress(RuntimeError):  # as if the weights changed their shape
                outputs += map(to_numpy, tensors_in(torch.func.functional_call(module, then, *arguments))[:1])
        return [output for output in outputs if self.pool.near(output, self.allowed(index))]


def _is_of(node: Node, role: str, module: Module) -> bool:
    return node.role == role and node.call is not None and node.call.module is module


def _outermost(call: Call) -> Call:
    return call if call.caller is None else _outermost(call.caller)


def _is_same(value: np.ndarray | None, other: np.ndarray | None) -> bool:
    if value is None or other is None or value.size != other.size:
        return False
    return distance(value.ravel(), other.ravel()) == 0


def blamed(call: Call | None, what: str) -> Culprit:
    """Blames a call, or with `None` the code outside all modules. `what` says why."""
    if call is None:
        return Culprit(None, f"The forward passes part outside any module's forward. {what}", "forward")
    where = f"{call.name!r}" if call.name else "the model itself"
    kind = type(call.module).__name__
    return Culprit(call.name, f"The forward passes part in {where} ({kind}). {what}", "forward")
