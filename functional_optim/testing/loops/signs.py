"""The elements whose Adam step has no settled sign, since their first moment is nothing but rounding.

Adam's first steps have their full size however small the gradient is, so rounding can reverse such a step.
These elements are left out of the port's update, since no twin need reverse the same one. They are left out
of the twins' too, where a single one would excuse any fault of a step's size in the whole tensor.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from functional_optim.testing.loops.torch_values import Values
from functional_optim.testing.rounding import MARGIN, distance
from functional_optim.testing.snapshot import Difference, Key, gaps

# An exact moment has an error of a few epsilons. One that is all rounding has an error of its own size, and
# among thousands of those a few have much less in every twin.
_INEXACT = 1 / 64


class UnsettledSigns:
    """Measures each element's rounding, so that a small but exact moment is not taken for noise."""

    def __init__(self, before: Values, expected: Values) -> None:
        self._before, self._expected = before, expected
        self._noise: dict[str, np.ndarray] = {}
        self._longest_step: dict[str, float] = {}

    def observe(self, twin: Values) -> None:
        """Takes in a twin's yield."""
        for key in self._expected:
            _, path, name = key
            if name != "exp_avg":
                continue
            weight_key: Key = "update", path, "param"
            moments = Difference(*key, twin.get(key), self._expected[key])
            weights = Difference(*weight_key, twin.get(weight_key), self._expected.get(weight_key))
            start = self._before.get(weight_key)
            if start is None or not moments.is_comparable or not weights.is_comparable:
                continue
            if start.size and start.shape == moments.arrays.expected.shape == weights.arrays.expected.shape:
                self._noise[path] = np.maximum(self._noise.get(path, 0.0), gaps(*moments.arrays))
                longest = max(distance(weight, start) for weight in weights.arrays)
                self._longest_step[path] = max(self._longest_step.get(path, 0.0), longest)

    def _is_noise(self, path: str) -> np.ndarray:
        """The elements whose moment is within the tensor's rounding of 0, and is inexact itself."""
        noise, size = self._noise[path], gaps(np.asarray(self._expected["state", path, "exp_avg"]), 0)
        return (size <= MARGIN * noise.max()) & (noise > _INEXACT * size)

    def are_in(self, pair: Difference) -> bool:
        """Whether it is an update with such elements. A few twins may not have found them all."""
        return pair.name == "param" and pair.path in self._noise and bool(self._is_noise(pair.path).any())

    def left_out_of(self, pair: Difference, run: Values) -> Difference:
        """A quantity of the port's or a twin's `run`. In an update, those elements get torch's values."""
        if pair.name != "param" or not pair.is_comparable or pair.path not in self._noise:
            return pair
        key: Key = "state", pair.path, "exp_avg"
        ours, theirs = run.get(key), self._expected[key]
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return pair
        is_noise = self._is_noise(pair.path) & (gaps(ours, theirs) <= MARGIN * self._noise[pair.path].max())
        # A reversed step is two steps away, and rounding may have lengthened it too.
        is_within_reach = gaps(*pair.arrays) <= 3 * self._longest_step[pair.path]
        port_weight, torch_weight = pair.arrays
        return dataclasses.replace(
            pair, found=np.where(is_noise & is_within_reach, torch_weight, port_weight)
        )
