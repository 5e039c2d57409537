"""What a loop shows of the port's gradients, which it need not yield.

A step may hide a wrong gradient: Muon's rounds coarsely, Adam's is blind to a scale, and at a small rate any
step is near the weight's last bits. An optimizer's state shows the gradient far more sharply.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from functional_optim.testing.causes import factor_between
from functional_optim.testing.loops.torch_values import Values
from functional_optim.testing.rounding import along_gradient, distance, magnitude
from functional_optim.testing.snapshot import Difference, Key, widened

# Arrays that are this near, as a share of their size, are taken for one quantity under two names.
_SAME = 1e-3


class Slots(NamedTuple):
    """The arrays of one parameter's shape in each optimizer's state, where their names cannot pair them."""

    ours: Mapping[str, np.ndarray]
    theirs: list[np.ndarray]

    def _factors(self) -> list[float]:
        """Each number by which one of the port's arrays is a multiple of one of torch's."""
        factors = [_factor(*both) for both in itertools.product(self.ours.values(), self.theirs)]
        return [factor for factor in factors if factor is not None]

    def agree(self) -> bool:
        """Whether the states share an array, so that both optimizers have had the same gradients."""
        return any(abs(factor - 1) <= _SAME for factor in self._factors())

    def are_rescaled(self) -> bool:
        """Whether they share one only up to a factor, which may be the gradient's or the optimizers' own."""
        return bool(self._factors()) and not self.agree() and all(array.size > 1 for array in self.theirs)

    def scale(self) -> float | None:
        """The factor on the port's gradient, if one moment has that factor and another has its square.

        One moment alone proves nothing, since a class may keep a sum where another keeps an average.
        """
        if self.agree():
            return None
        for first, second in itertools.permutations(self._factors(), 2):
            if abs(first * first - second) <= _SAME * abs(second):
                return first
        return None

    def decay_otherwise(self, earlier: Slots) -> bool:
        """Whether an array has taken in the same gradient as torch's, and kept another share of itself."""
        for name, theirs in itertools.product(self.ours.keys() & earlier.ours.keys(), self.theirs):
            if theirs.size > 1 and _factor(self.ours[name] - theirs, earlier.ours[name]) is not None:
                return True
        return False


def _factor(array: np.ndarray, basis: np.ndarray) -> float | None:
    if array.shape != basis.shape or not array.any():
        return None
    return factor_between(array, basis, _SAME * min(magnitude(array), magnitude(basis)))


def is_yielded(gradient: np.ndarray, values: Iterable[np.ndarray]) -> bool:
    """Whether one of torch's yielded values is this gradient, perhaps from before it was clipped."""
    if gradient.size == 1:  # of which any number is a multiple
        return any(value.size == 1 and not distance(value, gradient) for value in values)
    return any(_factor(value, gradient) is not None for value in values)


def matrix_steps(before: Values, run: Values, expected: Values, paths: Iterable[str]) -> list[Difference]:
    """The step of each matrix among `paths`, multiplied by torch's gradient."""
    steps = []
    for path in paths:
        key: Key = "update", path, "param"
        update = Difference(*key, run.get(key), expected.get(key))
        start, gradient = before.get(update.key), expected.get(("gradient", path, "grad"))
        if start is None or gradient is None or gradient.ndim != 2 or not update.is_comparable:
            continue
        if start.shape == update.arrays.found.shape == gradient.shape:
            steps.append(along_gradient(update, start, gradient))
    return steps


def implied_gradient(path: str, gradient: np.ndarray, before: Values, state: Values) -> np.ndarray | None:
    """The gradient that the port's momentum implies after one step, up to its scale.

    Whatever the options, the new momentum must be made of the old one, the weight, and torch's `gradient`.
    What is left over is an error in the port's.
    """
    name = "exp_avg" if ("state", path, "exp_avg") in state else "momentum_buffer"
    new, old = state.get(("state", path, name)), before.get(("state", path, name))
    weight = before.get(("update", path, "param"))
    if new is None or old is None or weight is None or not new.shape == old.shape == weight.shape:
        return None
    parts = [widened(part).ravel() / (magnitude(part) or 1) for part in (gradient, old, weight)]
    basis = np.stack(parts, 1)
    if not magnitude(new) or not np.isfinite(basis).all() or not np.isfinite(new).all():
        return None
    shares, *_ = np.linalg.lstsq(basis, widened(new).ravel())
    left_over = new - (basis @ shares).reshape(new.shape)
    return gradient + left_over * magnitude(gradient) / magnitude(new)
