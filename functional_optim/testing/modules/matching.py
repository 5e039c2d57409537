"""Which of torch's recorded values a port has too, up to rounding."""

from __future__ import annotations

import functools

import numpy as np

from functional_optim.testing.modules.pool import Pool, size_of
from functional_optim.testing.modules.recording import Node, Recording
from functional_optim.testing.rounding import allowed_by, distance

# A value of the port's that is this near, as a share of its size, is meant to be torch's.
NEAR = 1e-3


class Matching:
    """One step on both sides.

    Args:
        recording: torch's values.
        twins: Those of jittered runs, which measure each value's rounding.
        pool: The port's values.
    """

    def __init__(self, recording: Recording, twins: list[Recording], pool: Pool) -> None:
        self.recording, self.nodes, self.pool = recording, recording.nodes, pool
        self._twins = twins
        self.is_found = functools.cache(self._is_found)

    def allowed(self, index: int) -> float:
        """The distance from a node's value that counts as rounding."""
        value = self.nodes[index].value
        assert value is not None
        jittered = [twin.nodes[index].value for twin in self._twins if index < len(twin.nodes)]
        return allowed_by(jittered, value, size_of(value))

    def _is_found(self, index: int) -> bool:
        value = self.nodes[index].value
        return value is not None and self.port_has(value, index)

    def port_has(self, value: np.ndarray, index: int) -> bool:
        """Whether the port has a value that could stand in the place of a node."""
        return bool(self.pool.near(value, self.allowed(index)))

    def torch_has(self, value: np.ndarray, index: int) -> bool:
        """Whether torch has such a value anywhere."""
        return bool(self._torch_pool.near(value, self.allowed(index)))

    @functools.cached_property
    def _torch_pool(self) -> Pool:
        pool = Pool(self.recording.sizes())
        for node in self.nodes:
            if node.value is not None:
                pool.add(node.value)
        return pool


def is_blank(node: Node) -> bool:
    """Whether it has one value throughout, as the output of a layer that starts at zero has."""
    return node.value is not None and node.value.size > 1 and bool((node.value == node.value.flat[0]).all())


def is_same(value: np.ndarray | None, other: np.ndarray | None) -> bool:
    """Whether two of torch's values have exactly the same elements, in the same order."""
    if value is None or other is None or value.size != other.size:
        return False
    return distance(value.ravel(), other.ravel()) == 0
