"""How far apart two correct implementations may be, judged by torch's distance from its jittered twins."""

import collections
from collections.abc import Iterable

import numpy as np
from jax.typing import ArrayLike

from functional_optim.testing.snapshot import Difference, Key, gaps, widened

# A margin over the distance of a twin, whose errors are already a few times those of real rounding.
MARGIN = 4
# The rest are in units of the dtype's epsilon, as a share of the quantity's own size.
FLOOR = 8
# optax's float32 bias correction alone is some hundreds of epsilons from torch's.
_OPTIMIZER_SLACK = 1024

MOST_TWINS = 8
ALONG_GRADIENT = "step times the gradient"


def distance(array: ArrayLike, other: ArrayLike) -> float:
    """The largest distance between two arrays' elements."""
    return float(np.max(gaps(array, other), initial=0.0))


def magnitude(array: ArrayLike) -> float:
    """The largest finite magnitude in an array."""
    sizes = np.abs(widened(array))
    return float(np.max(sizes, where=np.isfinite(sizes), initial=0.0))


def epsilon_of(array: ArrayLike) -> float:
    """The epsilon of an array's dtype, but at most float32's: only the twins can vouch for more than that."""
    dtype = np.asarray(array).dtype
    if dtype.kind in "biuUO":
        return 0.0
    return float(np.finfo(np.float64 if dtype in (np.float64, np.complex128) else np.float32).eps)


def allowed_by(twins: Iterable[np.ndarray | None], value: np.ndarray, size: float | None = None) -> float:
    """The distance from `value` that counts as rounding, given the twins' values in its place."""
    noise = 0.0
    for other in twins:
        if other is not None and other.shape == value.shape and np.isfinite(gap := distance(other, value)):
            noise = max(noise, gap)
    return MARGIN * noise + FLOOR * epsilon_of(value) * (magnitude(value) if size is None else size)


def is_float64(dtypes: Iterable[str]) -> bool:
    """Whether a run that has rounded in these dtypes has done so in nothing narrower."""
    return set(dtypes) <= {"float64"}


def along_gradient(update: Difference, start: np.ndarray, gradient: np.ndarray) -> Difference:
    """A matrix's step, multiplied by its gradient.

    Muon makes every direction of a gradient equally long, also those that hold nothing but bfloat16's
    rounding. Two right steps can then be a quarter of their size apart. In this product those directions
    count for little.
    """
    dtype = np.promote_types(gradient.dtype, np.float32)

    def product(weight: np.ndarray) -> np.ndarray:
        step, transposed = widened(weight) - start, widened(gradient).T
        rows, columns = gradient.shape
        return (step @ transposed if rows <= columns else transposed @ step).astype(dtype)  # the smaller one

    return Difference("update", update.path, ALONG_GRADIENT, *map(product, update.arrays))


def most_twins(dtypes: Iterable[str]) -> int:
    """How many twins to ask before a difference counts, for a run that computes in these dtypes.

    Below float64, rounding puts some ReLU's input on the other side of 0. Each twin has about an even chance
    of tipping the same one as the port.
    """
    return 3 if is_float64(dtypes) else MOST_TWINS


class Rounding:
    """Keeps the largest distance between torch and a twin, for each quantity.

    Args:
        rtol: A further relative difference that the user accepts.
    """

    def __init__(self, rtol: float) -> None:
        self.rtol = rtol
        self._noise: dict[Key, float] = collections.defaultdict(float)
        self._sizes: dict[Key, float] = {}

    def forget(self, *names: str) -> None:
        """Drops what was measured under these names, which says nothing about the next step."""
        for table in (self._noise, self._sizes):
            for kind, path, name in list(table):
                if name in names:
                    del table[kind, path, name]

    def observe(self, pair: Difference) -> None:
        """Takes in a twin's value of one quantity, beside torch's."""
        if pair.is_comparable and np.isfinite(noise := distance(*pair.arrays)):
            self._noise[pair.key] = max(self._noise[pair.key], noise)

    def observe_size(self, pair: Difference, start: ArrayLike = 0) -> None:
        """Takes in how far the optimizer has moved a quantity from `start`. A moment keeps its largest."""
        if pair.expected is not None and np.shape(start) in ((), np.shape(pair.expected)):
            earlier = self._sizes.get(pair.key, 0.0) if pair.kind == "state" else 0.0
            self._sizes[pair.key] = max(magnitude(widened(pair.expected) - start), earlier)

    def noise(self, pair: Difference) -> float:
        """The twins' distance in this quantity."""
        return self._noise.get(pair.key, 0.0)

    def floor(self, pair: Difference) -> float:
        """The distance that counts as rounding even if no twin has moved."""
        expected = pair.arrays.expected
        eps, size = epsilon_of(expected), magnitude(expected)
        if pair.name == ALONG_GRADIENT:
            return eps * _OPTIMIZER_SLACK * size + self.rtol * size
        if pair.key not in self._sizes:
            return eps * FLOOR * size + self.rtol * size
        moved = self._sizes[pair.key]
        return eps * (_OPTIMIZER_SLACK * moved + 2 * size) + self.rtol * moved

    def allowed(self, pair: Difference) -> float:
        """The largest distance that still counts as rounding."""
        return MARGIN * self.noise(pair) + self.floor(pair)

    def excuses(self, pair: Difference) -> bool:
        """Whether rounding can explain the pair's distance."""
        if not pair.is_comparable:
            return False
        return distance(*pair.arrays) <= (0 if pair.name == "step" else self.allowed(pair))

    def in_words(self, pair: Difference) -> str:
        """A difference that is not excused, with what would have been."""
        if not pair.is_comparable or pair.name == "step" or pair.kind == "start":
            return str(pair)
        allowed = self.allowed(pair)
        is_near = distance(*pair.arrays) < 16 * allowed and epsilon_of(pair.arrays.expected) > 1e-10
        advice = " If the port's formulas only round worse, it will pass in float64." if is_near else ""
        return f"{pair} Rounding explains up to {allowed:.2g}.{advice}"

    def check_repeats(self, pair: Difference, what: str) -> None:
        """Raises unless an exact copy of the torch run gave torch's value again.

        Whatever else moves a twin, such as noise from NumPy, would be taken for rounding.
        """
        if pair.is_comparable and distance(*pair.arrays) <= self.floor(pair):
            return
        raise ValueError(
            f"{what} gives other numbers when it is run again from the same start. {pair} The comparison "
            "cannot tell such randomness from rounding. Put noise in the batches, or use compare_loops and "
            "seed each generator inside the loop. On a GPU, call torch.use_deterministic_algorithms(True)."
        )
