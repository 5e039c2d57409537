"""Comparing the small constants that both forward passes add, such as a norm's epsilon.

Below float64, an epsilon of 1e-6 for 1e-5 moves a layer's output no further than rounding may. The two
constants are far apart, though. So they are compared themselves, and are paired by what they are added to.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from functional_optim.jax_compat.stepping import Stepper
from functional_optim.testing.jitter import Jitter
from functional_optim.testing.modules.recording import LARGEST_EPSILON, Epsilon, Recording
from functional_optim.testing.rounding import allowed_by, magnitude
from functional_optim.testing.snapshot import widened


class _Sum(NamedTuple):
    """A constant, and the distinct values that it is added to, in ascending order."""

    constant: float
    values: np.ndarray


class PortSums:
    """Keeps the port's additions of a small constant."""

    def __init__(self) -> None:
        self.sums: list[_Sum] = []

    def add(self, first: np.ndarray, second: np.ndarray) -> None:
        """Takes in the operands of an addition."""
        for values, number in ((first, second), (second, first)):
            if number.size != 1 or not values.size or np.iscomplexobj(number):
                continue
            if 0 < number.item() <= LARGEST_EPSILON:
                self.sums.append(_Sum(float(number.item()), np.unique(widened(values))))


class Verdict(NamedTuple):
    """How torch's epsilons compare with the port's.

    Attributes:
        wrong: The first in whose place the port has another.
        text: Says what that is.
        unseen: Those that the port was not seen to add.
        obstacle: The error that kept them all from being compared, if one did.
    """

    wrong: Epsilon | None = None
    text: str = ""
    unseen: tuple[Epsilon, ...] = ()
    obstacle: str = ""


def check_epsilons(
    record: Callable[[Jitter | None], Recording], run_port: Callable[[Stepper], object]
) -> Verdict:
    """Repeats a step that has agreed, with the arguments of `find_culprit`. The port runs only if it must."""
    try:
        recording = record(None)
        if not _hidden(recording):
            return Verdict()
        port = PortSums()
        run_port(Stepper(see_sum=port.add))
        twins = [record(Jitter(seed)) for seed in range(2)]
    except Exception as error:  # the step has agreed, so all that is lost is this check
        return Verdict(obstacle=repr(error))
    return compare_epsilons(recording, twins, port)


def compare_epsilons(recording: Recording, twins: list[Recording], port: PortSums) -> Verdict:
    """Looks for each of torch's epsilons among the port's sums."""
    torch_sums = [_Sum(each.constant, np.unique(each.added_to)) for each in recording.epsilons]
    unseen = []
    for index, epsilon in _hidden(recording).items():
        jittered = [twin.epsilons[index].added_to for twin in twins if index < len(twin.epsilons)]
        allowed = allowed_by(jittered, epsilon.added_to)
        values = torch_sums[index].values

        # Two norms may have one input and other epsilons, as on both sides of a layer that starts at zero.
        usual = [each.constant for each in torch_sums if _are_alike(each.values, values, allowed)]
        for constant, other_values in port.sums:
            if _are_alike(other_values, values, allowed) and not _is_among(constant, usual):
                text = f"The port adds an epsilon of {constant:.3g} where torch adds {epsilon.constant:.3g}."
                return Verdict(epsilon, text)

        # The port may take several of torch's calls at once, or one of them in parts.
        parts = [each.values for each in port.sums if _is_among(each.constant, [epsilon.constant])]
        if not any(_lies_in(values, part, allowed) or _lies_in(part, values, allowed) for part in parts):
            unseen.append(epsilon)
    return Verdict(unseen=tuple(unseen))


def _hidden(recording: Recording) -> dict[int, Epsilon]:
    """The forward pass's epsilons that are small beside what they are added to, under their indices."""
    forward = recording.forward_pass()
    hidden = {}
    for index, epsilon in enumerate(recording.epsilons):
        is_small = epsilon.constant < LARGEST_EPSILON * magnitude(epsilon.added_to)
        if epsilon.node in forward and is_small and np.isfinite(epsilon.added_to).all():
            hidden[index] = epsilon
    return hidden


def _is_among(constant: float, others: list[float]) -> bool:
    return bool(np.isclose(constant, others, rtol=2**-7, atol=0).any())  # the port's may be in bfloat16


def _lies_in(values: np.ndarray, others: np.ndarray, allowed: float) -> bool:
    """Whether each of `values` is near one of `others`, which are in ascending order."""
    starts = np.searchsorted(others, widened(values) - allowed, side="left")
    ends = np.searchsorted(others, widened(values) + allowed, side="right")
    return bool((starts < ends).all())


def _are_alike(values: np.ndarray, others: np.ndarray, allowed: float) -> bool:
    """Whether both hold the same numbers. Flax's GroupNorm repeats each variance, so counts do not matter."""
    return _lies_in(values, others, allowed) and _lies_in(others, values, allowed)
