"""Naming the innermost torch module whose output a port does not reproduce.

The port has no names, so its values are matched with torch's by value. It need not compute all that torch
does: it may fuse two layers, or split one. So a value that it lacks is a suspect only if it leads to the loss
through other values that it lacks. The first suspect at a module's border settles it.
An output blames its module, and an input blames the module that made the call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from functional_optim.base.messages import listing
from functional_optim.base.types import Shape
from functional_optim.jax_compat.stepping import Stepper
from functional_optim.testing.causes import Cause
from functional_optim.testing.jitter import Jitter
from functional_optim.testing.modules.epsilons import PortSums, compare_epsilons
from functional_optim.testing.modules.matching import NEAR, Matching, is_blank, is_same
from functional_optim.testing.modules.mix_ups import MixUps
from functional_optim.testing.modules.pool import Pool, size_of
from functional_optim.testing.modules.recording import Call, Change, Node, Recording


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
    record: Callable[..., Recording],
    run_port: Callable[[Stepper], object],
    differing: np.ndarray | None = None,
) -> Culprit:
    """Runs both sides once more, and looks for the first of torch's values that the port lacks.

    Args:
        record: Runs the step in torch, as it is or with a `Jitter`. It takes `change=`, as `Recording` does.
        run_port: Runs the step in the port, through the stepper that it is given.
        differing: torch's value of a quantity that differs, which need not be a loss.
    """
    try:
        recording = record(None)
        pool = Pool(recording.sizes())
        sums = PortSums()
        stepper = Stepper(pool.add, see_sum=sums.add)
        run_port(stepper)
        twins = [record(Jitter(seed)) for seed in range(2)]
    except Exception as error:  # the verdict stands, and is worth more than this search
        return Culprit(text=f"The search for the module at fault failed with {error!r}.", cause="unknown")
    epsilons = compare_epsilons(recording, twins, sums)
    if epsilons.wrong is not None:
        return blamed(epsilons.wrong.call, epsilons.text)
    search = _Search(Matching(recording, twins, pool), lambda change: record(None, change=change), differing)
    culprit = search.culprit()
    if culprit.cause == "forward" and stepper.is_partly_blind:
        text = "The port runs layers in a while_loop inside a shard_map. With a scan, the module is found."
        return Culprit(text=text, cause="unknown")
    return culprit


class _Search:
    def __init__(
        self, matching: Matching, repeat: Callable[[Change], Recording], differing: np.ndarray | None
    ) -> None:
        self.recording, self.nodes, self.pool = matching.recording, matching.nodes, matching.pool
        self.allowed, self.is_found = matching.allowed, matching.is_found
        self._differing = differing
        self._ends = {index for index, node in enumerate(self.nodes) if self._is_end(node)}
        self._mix_ups = MixUps(matching, repeat, self._ends)
        self._relevant = self.recording.leading_to(self._ends)
        self._suspects: set[int] = set()  # those that lead to an end through values that the port lacks
        self._reached: set[int] = set()  # what the suspects were computed from
        self._trace_back()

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

    def _settles(self, index: int) -> bool:
        """Whether the port has it, so that its sources do not matter. A lone number may match by chance."""
        node = self.nodes[index]
        if node.value is None or is_blank(node) or (node.value.size == 1 and node.role != "loss"):
            return False
        return self.allowed(index) < size_of(node.value) / 8 and self.is_found(index)

    def _is_end(self, node: Node) -> bool:
        return node.role in ("loss", "law") or (
            node.role == "result" and is_same(node.value, self._differing)
        )

    def _trace_back(self) -> None:
        for index in sorted(self._relevant, reverse=True):
            node = self.nodes[index]
            # A layer that starts at zero hides its input from the loss, but not from its own gradient.
            if (index in self._ends or index in self._reached or is_blank(node)) and not self._settles(index):
                self._suspects.add(index)
                self._reached.update(node.parents)

    def culprit(self) -> Culprit:
        last, missed_loss = "", None
        for index, node in enumerate(self.nodes):
            if node.role == "result" or node.value is None or is_blank(node):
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
                    text = f"The port does not reproduce a loss.{last}"
                    missed_loss = self._misplaced_read(index) or self._blamed(node.call, text)
            elif node.role == "weight":
                if node.old is not None and self.pool.near(node.old, self.allowed(index)):
                    after_update = Culprit(text="The weights differ after an update within this step.")
                    return after_update if missed_loss is None else missed_loss
            elif not self._suspects.isdisjoint(node.parents) or self._is_nearly_found(node.value):
                return self._misplaced_read(index) or self._blame(index, last)
        if missed_loss is not None:
            return missed_loss
        for index in sorted(self._ends & self._suspects):  # a yielded value that is no loss
            if self.nodes[index].role == "result":
                return self._misplaced_read(index) or Culprit()
        return Culprit()

    def _misplaced_read(self, index: int) -> Culprit | None:
        if not (weights := self._mix_ups.read_at_other_time(index)):
            return None
        return _other_order(f"reads {listing(weights, most=4)}")

    def _is_nearly_found(self, value: np.ndarray) -> bool:
        """Such a miss counts even if it drowns in the rounding of later values, as an epsilon's may."""
        return value.size > 1 and bool(self.pool.near(value, NEAR * size_of(value)))

    def _blame(self, index: int, last: str) -> Culprit:
        call = self.nodes[index].call
        assert call is not None
        if (maker := self._maker_of_scrambled(index)) is not None:
            return self._blamed(maker, "The port has its output, but with the elements out of place.")
        if self.nodes[index].role == "input":
            if call.caller is not None and (culprit := self._of_other_input(call.caller)) is not None:
                return culprit
            return self._blamed(call.caller, f"The port does not reproduce the input of {call.name!r}.{last}")
        if self._mix_ups.used_other_weights(call, index):
            return _other_order(f"runs {call.name!r}")
        first = self._first_input(call)
        if first is None:
            return self._blamed(call, "The port does not reproduce its output.")
        value = self.nodes[first].value
        assert value is not None
        if not self.nodes[first].parents and not self.is_found(first):
            return self._blamed(None, f"The port does not have the data that {call.name!r} is called with.")
        if self._is_scrambled(first):
            text = f"The port has the input of {call.name!r} with its elements out of place."
            maker = self._maker_of(first)
            return self._blamed(call.caller if maker is None else maker, text)
        if (culprit := self._of_other_input(call)) is not None:
            return culprit
        if self._mix_ups.used_other_mode(call, index):
            text = "The port runs it in training mode where torch evaluates it, or the reverse."
            return self._blamed(call, text)
        if (peer := self._mix_ups.peer_in_its_place(call, index)) is not None:
            text = f"The port runs {peer!r} in the place of {call.name!r}, or a layer with equal weights."
            return self._blamed(call.outermost(), text)._replace(cause="swap")
        if (skipped := self._mix_ups.skipped_call(call)) is not None:
            return self._blamed(skipped, "The port does not run it here, and goes on with its input.")
        if (exchange := self._mix_ups.block_in_its_place(call)) is not None:
            block, other = exchange
            return self._blamed(block.caller, f"The port runs {other!r} in the place of {block.name!r}.")
        if (earlier := self._mix_ups.call_in_its_place(call)) is not None:
            text = f"The port goes on with the output of {earlier.name!r}, in place of that of {call.name!r}."
            return self._blamed(call.caller, text)
        return self._blamed(call, "The port has its input, and does not reproduce its output.")

    def _maker_of_scrambled(self, miss: int) -> Call | None:
        """The call that has put the elements of a source of the miss out of place, if one has.

        Such an output counts as found, and the miss shows only once something is added to it.
        """
        sources = self.recording.leading_to({miss}) & self._reached - self._suspects
        for index, node in enumerate(self.nodes[:miss]):
            if node.role != "output" or node.call is None or sources.isdisjoint(node.parents):
                continue
            given = self._first_input(node.call)
            if self._is_scrambled(index) and (given is None or not self._is_scrambled(given)):
                return node.call
        return None

    def _is_scrambled(self, index: int) -> bool:
        value = self.nodes[index].value
        return value is not None and self.pool.has_scrambled(value, self.allowed(index))

    def _maker_of(self, index: int) -> Call | None:
        """The innermost call that has returned an input just as it is, as a `Flatten` does for a `Linear`."""
        given = self.nodes[index]
        for node in self.nodes[:index]:
            if node.role == "output" and node.parents == given.parents and is_same(node.value, given.value):
                return node.call
        return None

    def _of_other_input(self, call: Call) -> Culprit | None:
        if (right := self._mix_ups.call_with_other_input(call)) is None:
            return None
        text = f"The port computes {right.name!r} as torch does, but from another input."
        # If that is the model's own input, and the model cannot be tried on others, the data is the likelier
        # fault.
        model = right.outermost()
        values = [None if i is None else self.nodes[i].value for i in map(self._first_input, (right, model))]
        is_data = is_same(*values) and not self._mix_ups.can_repeat(model)
        return self._blamed(None if is_data else right.caller, text)

    def _first_input(self, call: Call) -> int | None:
        for index, node in enumerate(self.nodes):
            if node.role == "input" and node.call is call:
                return None if node.value is None or is_blank(node) else index
        return None


def _other_order(what: str) -> Culprit:
    text = (
        f"The port {what} before an update where torch does so after it, or the reverse. So the order of the "
        "updates differs."
    )
    return Culprit(text=text, cause="order")


def blamed(call: Call | None, what: str) -> Culprit:
    """Blames a call, or with `None` the code outside all modules. `what` says why."""
    if call is None:
        return Culprit(None, f"The forward passes part outside any module's forward. {what}", "forward")
    where = f"{call.name!r}" if call.name else "the model itself"
    kind = type(call.module).__name__
    return Culprit(call.name, f"The forward passes part in {where} ({kind}). {what}", "forward")
