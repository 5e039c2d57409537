"""How far apart two correct implementations may be, judged by torch's distance from itself."""

import collections
from collections.abc import Mapping

import numpy as np
from jax.typing import ArrayLike

from functional_optim.testing.snapshot import Difference, Snapshot, gaps, pairs, widened

# A margin over torch's own rounding error. JAX rounds as much as torch does but at other points, and the one
# error of torch's that we measure may happen to be small.
_MARGIN = 16
# In units of the dtype's epsilon. optax's float32 bias correction alone is some hundreds of epsilons from
# torch's.
_OPTIMIZER_SLACK = 1024


def distance(found: ArrayLike, expected: ArrayLike) -> float:
    """The largest distance between two arrays' elements."""
    return float(np.max(gaps(found, expected), initial=0.0))


def magnitude(array: ArrayLike) -> float:
    """The largest finite magnitude in an array."""
    sizes = np.abs(widened(array))
    return float(np.max(sizes, where=np.isfinite(sizes), initial=0.0))


class Rounding:
    """Keeps the largest distance so far between torch's float32 and float64 results, for each quantity.

    For a float64 run that distance is scaled by the ratio of the two epsilons. `update_rtols` widens the
    tolerance of single parameters' updates.
    """

    def __init__(self, real: np.dtype, rtol: float, update_rtols: Mapping[str, float]) -> None:
        self.eps = float(np.finfo(real).eps)
        self.scale = self.eps / float(np.finfo(np.float32).eps)
        self.rtol, self._update_rtols = rtol, update_rtols
        self._noise: dict[tuple[str, str], float] = collections.defaultdict(float)
        self._sizes: dict[tuple[str, str], float] = collections.defaultdict(float)
        self._largest_gradient = self._loss_size = 0.0

    def observe(self, losses: tuple[float, float], runs: tuple[Snapshot, Snapshot], before: Snapshot) -> None:
        """Takes in one step of the twin and of the reference, both of which started from `before`."""
        for pair in (Difference("loss", "", "loss", *losses), *pairs(*runs)):
            self.observe_pair(pair, before[pair.path].param if pair.kind == "update" else 0)
        present = [(leaf.grad, before[path].param) for path, leaf in runs[1].items() if leaf.grad is not None]
        self._largest_gradient = max((magnitude(grad) for grad, _ in present), default=0.0)
        # A loss near 0 still has rounding errors. Their scale is how much the loss would change if every
        # parameter changed by its own size.
        self._loss_size = sum(magnitude(np.sum(np.abs(grad * param))) for grad, param in present)

    def observe_pair(self, pair: Difference, start: np.ndarray | int = 0) -> None:
        """Takes in torch's two values of one quantity. Its size is measured from `start`."""
        if pair.found is None or pair.expected is None:
            return
        key = pair.path, pair.name
        if np.isfinite(noise := distance(pair.found, pair.expected)):
            self._noise[key] = max(self._noise[key], noise * self.scale)
        earlier = self._sizes[key] if pair.kind == "state" else 0
        self._sizes[key] = max(magnitude(widened(pair.expected) - start), earlier)

    def noise(self, pair: Difference) -> float:
        """torch's own rounding in this quantity."""
        return self._noise[pair.path, pair.name]

    def allowed(self, pair: Difference) -> float:
        """The largest distance that still counts as rounding."""
        size = self._sizes[pair.path, pair.name]
        if pair.kind == "loss":
            floor = _MARGIN * max(size, self._loss_size)
        elif pair.kind == "gradient":  # a small gradient may be what is left of large terms
            floor = _MARGIN * self._largest_gradient
        elif pair.kind in ("state", "buffer"):
            floor = _OPTIMIZER_SLACK * size
        else:
            floor = _OPTIMIZER_SLACK * size + 4 * magnitude(pair.arrays[1])
        rtol = max(self.rtol, self._update_rtols.get(pair.path, 0.0) if pair.kind == "update" else 0.0)
        return _MARGIN * self.noise(pair) + self.eps * floor + rtol * size

    def excuses(self, pair: Difference) -> bool:
        """Whether rounding can explain the pair's distance."""
        if pair.found is None or pair.expected is None or np.shape(pair.found) != np.shape(pair.expected):
            return False
        return distance(pair.found, pair.expected) <= (0 if pair.name == "step" else self.allowed(pair))
