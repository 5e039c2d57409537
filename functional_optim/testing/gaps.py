"""Finding what `compare` has left unchecked."""

from __future__ import annotations

from collections.abc import Collection, Hashable

import jax
import numpy as np

from functional_optim.base.types import PyTree
from functional_optim.interop.tensors import to_numpy
from functional_optim.interop.weights import Weight
from functional_optim.testing.buffers import Buffers
from functional_optim.testing.coverage import NAN, UNREAD, Coverage, holds_values
from functional_optim.testing.jax_port import JaxPort
from functional_optim.testing.precision import is_array
from functional_optim.testing.rounding import distance, epsilon_of, magnitude
from functional_optim.testing.snapshot import Snapshot
from functional_optim.testing.torch_operations import storage_of
from functional_optim.testing.torch_run import TorchRun


class Gaps:
    """Watches the reference run and the port.

    Args:
        are_scheduled: For each of the user's optimizers, whether it has had a scheduler.
        half: The half precision that torch's parameters had, if any did.
    """

    def __init__(
        self,
        reference: TorchRun,
        port: JaxPort,
        buffers: Buffers | None,
        half: np.dtype | None,
        are_scheduled: list[bool],
    ) -> None:
        self._reference, self._port, self._half = reference, port, half
        self._are_scheduled = are_scheduled
        compared = set(buffers.mapping.holders) if buffers else set()
        others = [w for w in reference.weights if not w.is_parameter and w not in compared]
        self._buffers = {w: w.tensor.clone() for w in others if not w.name.endswith("num_batches_tracked")}
        self._has_buffers = bool(compared)
        links = reference.links
        self._idle = {label: None for label in reference.groups() if links[label].weights[0].requires_grad}
        self._paths = {weight: link.path for link in links.values() for weight in link.weights}
        # Whatever gets a gradient is checked by it.
        self._doubtful = [
            weight for weight in reference.weights if weight.is_parameter or weight in self._paths
        ]
        self._unread: dict[Weight, None] = {}
        self._has_other_aux = False

    def observe(self, expected: Snapshot, read: Collection[Hashable], params: PyTree, inputs: PyTree) -> None:
        """Takes in the reference's pass: its gradients, and the storages that it has `read`."""
        self._idle = {label: None for label in self._idle if expected[label].grad is None}
        doubtful = [w for w in self._doubtful if w.tensor.grad is None and storage_of(w.tensor) in read]
        if doubtful:
            paths, arrays = self._port.reads(params, inputs)
            for weight in doubtful:
                if self._paths.get(weight) in paths or holds_values(arrays, to_numpy(weight.tensor)):
                    self._doubtful.remove(weight)
                    self._unread.pop(weight, None)
                else:
                    self._unread[weight] = None
        if self._port.has_aux and not self._has_other_aux:
            self._has_other_aux = not self._aux_agrees(params, inputs)

    def _aux_agrees(self, params: PyTree, inputs: PyTree) -> bool:
        """Whether the port's `aux` has each number of torch's. It trains nothing, so half the digits do."""
        theirs = [
            to_numpy(x)
            for x in jax.tree.leaves(self._reference.aux)
            if is_array(x) or isinstance(x, float | int)
        ]
        try:
            ours = [np.asarray(x) for x in jax.tree.leaves(self._port.aux(params, inputs))]
        except TypeError:  # it holds something that is no array
            return False
        for expected in theirs:
            in_run = expected.astype(self._reference.real) if expected.dtype.kind == "f" else expected
            allowed = np.sqrt(epsilon_of(in_run)) * magnitude(expected)
            if not any(x.shape == expected.shape and distance(x, expected) <= allowed for x in ours):
                return False
        return True

    def record(self, coverage: Coverage, is_complete: bool) -> None:
        """Tells `coverage` what was not checked. `is_complete` says that every step was judged."""
        reference = self._reference
        moved = [weight.name for weight, old in self._buffers.items() if not old.equal(weight.current())]
        advice = "Add them to buffers=" if self._has_buffers else "Pass buffers= to compare them"
        coverage.lacks("buffers", f"the buffers {{}}, which torch updates. {advice}", moved)
        coverage.lacks("unread", UNREAD, [weight.name for weight in self._unread])
        if is_complete:
            weights = (weight for weight in reference.weights if weight.is_parameter)
            coverage.lacks(
                "resolution", NAN, [weight.name for weight in weights if weight.tensor.isnan().any()]
            )
            coverage.lacks("idle", "the training of {}, which no batch gave a gradient", self._idle)
            if self._has_other_aux:
                coverage.lacks(
                    "aux", "what torch_loss returns besides its value, which jax_loss does not match"
                )
        coverage.lacks(
            "dropout",
            "dropout, which is off in {}. compare_loops can replay it",
            reference.dropouts(training=False),
        )
        scheduled = [getattr(scheduler, "optimizer", None) for scheduler in reference.schedulers]
        for optimizer, has_scheduler in zip(reference.optimizers, self._are_scheduled, strict=True):
            if has_scheduler and optimizer not in scheduled and None not in scheduled:
                name = type(optimizer).__name__
                coverage.lacks(
                    "scheduler", f"the scheduler of torch's {name}, which was not passed as scheduler="
                )
        if self._half is not None:
            coverage.lacks(
                "half-precision",
                f"how the updates round to {self._half}, since both sides stepped in float32",
            )
