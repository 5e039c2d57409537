"""The copies of the torch run that `compare` steps together, and what they show about rounding."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from functional_optim.base.types import PyTree
from functional_optim.interop.layouts.layout import Layout
from functional_optim.interop.torch_types import Module
from functional_optim.testing.jitter import Jitter
from functional_optim.testing.modules.recording import Change, Recording
from functional_optim.testing.rounding import Rounding
from functional_optim.testing.snapshot import Difference, Snapshot, pairs
from functional_optim.testing.torch_operations import Handler, Reads
from functional_optim.testing.torch_run import TorchLoss, TorchRun


class Pass(NamedTuple):
    """The result of a forward and a backward pass."""

    loss: np.ndarray
    snapshot: Snapshot


def pass_pairs(other: Pass, expected: Pass) -> list[Difference]:
    """The loss, and the gradients that both have."""
    gradients = [pair for pair in pairs(other.snapshot, expected.snapshot) if pair.kind == "gradient"]
    return [Difference("loss", "", "loss", other.loss, expected.loss), *gradients]


class TorchRuns:
    """The reference, and two runs that start each step from its values.

    Attributes:
        twin: It rounds differently, and so its optimizer's state drifts as the port's does.
        replica: It repeats each step exactly, unless something in the run is random. It goes last, so until
            then it is the run as the step found it.
    """

    def __init__(
        self,
        objects: tuple[Module, object, object],
        layout: Layout,
        real: np.dtype,
        loss: TorchLoss[Any],
        before_step: Callable[[Any], object] | None,
    ) -> None:
        self._layout, self._loss, self._before_step = layout, loss, before_step
        self.reference, self.twin, self.replica = (TorchRun(objects, layout, real) for _ in range(3))

    def copy(self, real: np.dtype | None = None) -> TorchRun:
        """A further run, at the start of this step. A model may count its calls, so none runs twice."""
        replica = self.replica
        return TorchRun(
            (replica.model, replica.optimizers, replica.schedulers), self._layout, real or replica.real
        )

    def train(self, run: TorchRun, batch: PyTree, jitter: Jitter | None) -> None:
        """Takes a whole step in one run."""
        run.backward(self._loss, batch, jitter)
        run.step(self._before_step, jitter)

    def begin_step(self) -> None:
        """Gives the other runs the reference's parameters and buffers."""
        for run in (self.twin, self.replica):
            run.take_values(self.reference)

    def backward(self, run: TorchRun, batch: PyTree, *handlers: Handler | None) -> Pass:
        """A pass in one run."""
        return Pass(run.backward(self._loss, batch, *handlers), run.snapshot())

    def record(self, batch: PyTree, jitter: Jitter | None, change: Change | None = None) -> Recording:
        """Repeats this step's pass, and records its values."""
        run = self.copy()
        recording = Recording({layer: name for name, layer in run.model.named_modules()}, change)
        with recording.hooked():
            run.backward(self._loss, batch, jitter, recording)
        return recording

    def step(self, run: TorchRun, jitter: Jitter | None = None) -> Snapshot:
        """Steps one run, and returns it without its gradients."""
        run.step(self._before_step, jitter)
        return {path: dataclasses.replace(leaf, grad=None) for path, leaf in run.snapshot().items()}

    def end_step(self, batch: PyTree, backward: Pass, stepped: Snapshot, rounding: Rounding) -> None:
        """Raises unless the replica repeats the reference's pass and its step."""
        for pair in pass_pairs(self.backward(self.replica, batch, Reads()), backward):
            rounding.check_repeats(pair, "torch_loss")
        for pair in pairs(self.step(self.replica), stepped):
            if pair.kind != "presence":
                rounding.check_repeats(pair, "torch's step")
