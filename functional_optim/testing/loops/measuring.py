"""The quantities of one yield, and how much of their distance rounding explains."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping

import jax
import numpy as np

from functional_optim.interop.tensors import is_tensor, to_numpy
from functional_optim.testing.loops.draws import Draw
from functional_optim.testing.loops.gradients import Slots, is_yielded, matrix_steps
from functional_optim.testing.loops.signs import UnsettledSigns
from functional_optim.testing.loops.torch_values import Values
from functional_optim.testing.loops.twins import Follower, TorchLoops
from functional_optim.testing.report import Distances
from functional_optim.testing.rounding import (
    FLOOR,
    MOST_TWINS,
    Rounding,
    distance,
    epsilon_of,
    magnitude,
    most_twins,
)
from functional_optim.testing.snapshot import Difference, Key

# A step vouches for a gradient only if a slip of this share in it would move the weight beyond its last bits.
_GRADIENT_SHARE = 0.01


def pairs_of(run: Values, expected: Values) -> list[Difference]:
    """The quantities that both runs name and at least one has, in torch's order."""
    pairs = []
    for key, value in expected.items():
        if key in run and (run[key] is not None or value is not None):
            pairs.append(Difference(*key, run[key], value))
    return pairs


def law_key(index: int, draw: Draw) -> Key:
    """The key of what a draw was made with."""
    return "value", f"draw {index + 1} ({draw.kind})", "law"


def values_of(run: Follower) -> Values:
    """What a torch run has just yielded, with the laws of its draws and the gradients that it has kept."""
    values: Values = {law_key(index, draw): draw.law for index, draw in enumerate(run.loop.draws)}
    values |= run.values.arrays
    for param, gradient in run.loop.gradients.items():
        if param in run.values.paths:
            values["gradient", run.values.paths[param], "grad"] = to_numpy(gradient)
    return values


def expected_of(run: Follower, port_values: Values) -> Values:
    """`values_of`, with the numbers of Python and NumPy in float32 where the port has no more.

    They are float64 even beside a float32 model.
    """
    expected = values_of(run)
    for key, ours in port_values.items():
        _, path, name = key
        is_host_number = name == "law" or (name == "value" and not is_tensor(run.values.items[path]))
        theirs = expected.get(key)
        if not is_host_number or ours is None or theirs is None or theirs.dtype != np.float64:
            continue
        if ours.dtype == np.float32 or not jax.enable_x64.value:
            expected[key] = theirs.astype(np.float32)
    return expected


def _last_bits(weight: Difference) -> float:
    return FLOOR * epsilon_of(weight.arrays.expected) * magnitude(weight.arrays.expected)


class Measurement:
    """One yield of the port, beside torch's.

    Args:
        matrices: The parameters whose steps may be Muon's.

    Attributes:
        before: The state that both had when they last yielded it.
        ours: The port's values.
        expected: torch's.
        differing: The quantities that the rounding measured so far does not explain.
        dtypes: Those in which the twins have rounded.
    """

    def __init__(
        self, before: Values, ours: Values, expected: Values, matrices: Collection[str], rtol: float
    ) -> None:
        self.before, self.ours, self.expected = before, ours, expected
        self.rounding, self.dtypes = Rounding(rtol), set[str]()
        self._matrices, self._signs = matrices, UnsettledSigns(before, expected)
        self._pairs = pairs_of(ours, expected)
        for pair in self._pairs:
            if pair.kind in ("gradient", "state"):
                self.rounding.observe_size(pair)
            elif pair.kind in ("update", "buffer"):
                self.rounding.observe_size(pair, self._start_of(pair))
        self.differing = [*self._pairs, *matrix_steps(before, ours, expected, matrices)]
        self._drop_excused()

    def _start_of(self, pair: Difference) -> np.ndarray:
        start, value = self.before.get(pair.key), np.asarray(pair.expected)
        return value if start is None or start.shape != value.shape else start

    def _drop_excused(self) -> None:
        differing = []
        for pair in self.differing:
            if not self.rounding.excuses(self._signs.left_out_of(pair, self.ours)):
                differing.append(pair)
        self.differing = differing

    def ask_twins(self, loops: TorchLoops, draws: list[Draw]) -> None:
        """Runs one twin, and then more for as long as something differs."""
        for seed in itertools.count():
            if (twin := loops.twin(seed, draws)) is not None and twin.jitter is not None:
                values = values_of(twin)
                self._signs.observe(values)
                for pair in pairs_of(values, self.expected):
                    self.rounding.observe(self._signs.left_out_of(pair, values))
                for pair in matrix_steps(self.before, values, self.expected, self._matrices):
                    self.rounding.observe(pair)
                self.dtypes |= twin.jitter.dtypes
            self._drop_excused()
            most = MOST_TWINS if any(map(self._signs.are_in, self.differing)) else most_twins(self.dtypes)
            if not self.differing or seed + 1 >= most:
                return

    def weights(self) -> list[Difference]:
        """The parameters that both have."""
        return [pair for pair in self._pairs if pair.kind == "update" and pair.is_comparable]

    def distances(self) -> Distances:
        """How far the port's parameters are from torch's, and how far the twins' are."""
        ours = max((distance(*pair.arrays) for pair in self.weights()), default=0.0)
        return Distances(ours, max(map(self.rounding.noise, self.weights()), default=0.0))

    def allowed_and_moved(self, path: str) -> tuple[float, float]:
        """What counts as rounding in a parameter, and how far torch has moved it since its last yield."""
        value = self.expected["update", path, "param"]
        pair = Difference("update", path, "param", value, value)
        return self.rounding.allowed(pair), distance(pair.arrays.expected, self._start_of(pair))

    def visible_steps(self) -> dict[str, bool]:
        """For each parameter that has moved, whether its step, moment or gradient exceeds its rounding."""
        visible = {}
        for pair in self.weights():
            allowed, moved = self.allowed_and_moved(pair.path)
            if moved:
                # A tolerance beyond a weight's last bits has built up over many steps, and is less to be
                # trusted.
                is_last_bits = allowed <= 4 * _last_bits(pair)
                visible[pair.path] = (2 if is_last_bits else 16) * allowed < moved
        for pair in self._pairs:
            if pair.kind in ("state", "gradient") and pair.name != "step" and pair.path in visible:
                visible[pair.path] |= 16 * self.rounding.allowed(pair) < magnitude(pair.arrays.expected)
        return visible

    def shown_gradients(self, slots: Mapping[str, Slots]) -> dict[str, bool]:
        """For each gradient that is more than rounding, whether anything compared would show a slip in it."""
        sharp = set()
        for pair in self._pairs:
            if pair.kind == "state" and pair.name != "step" and pair.is_comparable:
                sharp.add(pair.path)
        values = [np.asarray(x.expected) for x in self._pairs if x.name == "value" and x.is_comparable]
        shown = {}
        for pair in self.weights():
            gradient = self.expected.get(("gradient", pair.path, "grad"))
            if gradient is None:
                continue
            noise = self.rounding.noise(Difference("gradient", pair.path, "grad", gradient, gradient))
            if 16 * noise >= magnitude(gradient):  # as for a bias before a norm
                continue
            is_long = _last_bits(pair) < _GRADIENT_SHARE * distance(
                pair.arrays.expected, self._start_of(pair)
            )
            # An adaptive optimizer's step is blind to the scale of the gradient, however long it is.
            is_rescaled = pair.path in slots and slots[pair.path].are_rescaled()
            shown[pair.path] = (
                (is_long and not is_rescaled) or pair.path in sharp or is_yielded(gradient, values)
            )
        return shown
