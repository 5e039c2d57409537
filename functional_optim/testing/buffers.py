"""Comparing the buffers that a forward pass updates, such as BatchNorm's running statistics."""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

import numpy as np

from functional_optim.base.paths import flatten
from functional_optim.base.types import PyTree
from functional_optim.interop.layouts.layout import Layout, filled, mapping_of
from functional_optim.interop.tensors import to_numpy
from functional_optim.interop.torch_types import Module, Tensor
from functional_optim.interop.weights import class_names
from functional_optim.testing.causes import Diagnosis, factor_between
from functional_optim.testing.jax_port import with_values
from functional_optim.testing.rounding import distance
from functional_optim.testing.snapshot import Difference
from functional_optim.testing.torch_run import TorchRun

BIASED_VARIANCE = (
    "BatchNorm's running variance takes in the biased variance of a batch in JAX, as Flax's does, and the "
    "unbiased one in torch. That changes evaluation slightly, and training not at all."
)


class BatchNormCalls(NamedTuple):
    """A BatchNorm's momentum, and how often it has run in one step."""

    momentum: float
    calls: int


class Buffers:
    """The buffers of the reference run that the port has too.

    Attributes:
        start: The port's tree, with torch's first values.
    """

    def __init__(self, run: TorchRun, layout: Layout) -> None:
        self.mapping = mapping_of(layout, run.weights)
        self.start = filled(layout, self.mapping)
        self._links = {link.label: link for link in self.mapping.all_links()}
        self._weights = run.weights
        self._samples: dict[Module | None, list[int]] = collections.defaultdict(list)
        for weight in self.mapping.holders:
            if weight.is_parameter:
                raise ValueError(
                    f"buffers has a leaf for {weight.name!r}, which is a parameter; expected buffers."
                )
        for layer in run.model.modules():
            if "_BatchNorm" in class_names(layer):
                layer.register_forward_pre_hook(self._count_samples)

    def _count_samples(self, layer: Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs:
            self._samples[layer].append(inputs[0].numel() // layer.num_features)

    def begin_step(self) -> dict[str, np.ndarray]:
        """Returns `values`, before a forward pass."""
        self._samples.clear()
        return self.values()

    def values(self, twin: TorchRun | None = None) -> dict[str, np.ndarray]:
        """The buffers of the reference or of a twin, under the links' labels and in the JAX tree's layout."""
        copies = dict(zip(self._weights, self._weights if twin is None else twin.weights, strict=True))
        values = {}
        for label, link in self._links.items():
            values[label] = link.to_jax([to_numpy(copies[weight].current()) for weight in link.weights])
        return values

    def tree(self, values: dict[str, np.ndarray]) -> PyTree:
        """The port's tree, with `values`."""
        return with_values(self.start, self.mapping, values)

    def sliced(self, tree: PyTree) -> dict[str, np.ndarray]:
        """Undoes `tree`."""
        leaves = {path: np.asarray(leaf) for path, leaf in flatten(tree).by_path().items()}
        return {label: link.within(leaves[link.path]) for label, link in self._links.items()}

    def differences(self, other: dict[str, np.ndarray]) -> list[Difference]:
        """Another run's values beside the reference's."""
        return [Difference("buffer", label, "buffer", other[label], x) for label, x in self.values().items()]

    def _layer_of(self, label: str) -> Module | None:
        return next(iter(self._links[label].weights[0].layers.values()))

    def _batch_norm(self, label: str) -> BatchNormCalls | None:
        """The BatchNorm that has updated this buffer in the last pass, if one has."""
        layer = self._layer_of(label)
        if layer is None or not self._samples.get(layer):
            return None
        return BatchNormCalls(momentum_of(layer), len(self._samples[layer]))

    def is_biased_variance(self, pair: Difference, before: np.ndarray, allowed: float) -> bool:
        """Whether the port's buffer is torch's but for Bessel's correction, which Flax leaves out."""
        batch_norm = self._batch_norm(pair.path)
        if batch_norm is None or not self._links[pair.path].weights[0].name.endswith("running_var"):
            return False
        sample_size = self._samples[self._layer_of(pair.path)][0]
        kept = (1 - batch_norm.momentum) ** batch_norm.calls * before
        ours, theirs = pair.arrays
        return distance(ours, kept + (theirs - kept) * (1 - 1 / sample_size)) <= allowed

    def diagnose(self, pair: Difference, before: np.ndarray, allowed: float) -> Diagnosis:
        """`diagnose_buffer`, with what the last pass has shown of the layer."""
        return diagnose_buffer(pair, before, allowed, self._batch_norm(pair.path))


def momentum_of(layer: Module) -> float:
    """The weight that a BatchNorm has given its last batch."""
    return 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum


def diagnose_buffer(
    pair: Difference, before: np.ndarray, allowed: float, batch_norm: BatchNormCalls | None
) -> Diagnosis:
    """The cause of a difference in a buffer that was `before` on both sides.

    `batch_norm` describes the BatchNorm that it belongs to, if any.
    """
    ours, theirs = pair.arrays
    if not distance(ours, before):
        return Diagnosis(
            "stale-buffer", "torch updates it and JAX does not, as if the layer were in evaluation mode."
        )
    if not distance(theirs, before):
        return Diagnosis(
            "stale-buffer", "JAX updates it and torch does not, as if torch's layer were in evaluation mode."
        )
    ratio = factor_between(ours - before, theirs - before, allowed)
    if batch_norm is None or ratio is None:
        return Diagnosis("unknown", "The losses agree, so the rule that updates this buffer differs.")
    momentum, calls = batch_norm
    acts_as = 1 - math.pow(max(1 - ratio * (1 - (1 - momentum) ** calls), 0), 1 / calls)
    return Diagnosis(
        "batch-norm-momentum",
        f"BatchNorm's momentum differs: JAX gives the batch a weight of {acts_as:.4g}, and torch "
        f"{momentum:.4g}. torch's momentum is that weight, and Flax's is 1 minus it, so Flax needs "
        f"momentum={1 - momentum:.4g}.",
    )
