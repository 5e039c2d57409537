"""Epsilon and its inverse, from dp-accounting, which is imported only when one of them is asked for."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias

import numpy as np

from functional_optim.engine.options import Range, one_of

Accountant: TypeAlias = Literal["rdp", "pld"]

# Opacus' Renyi orders, so that a ported run reports the same epsilon.
_ORDERS = [1 + tenth / 10 for tenth in range(1, 100)] + list(range(12, 64))
_MOST_NOISE = 2.0**20

POSITIVE = Range(lambda x: 0 < x < math.inf, "a finite number above 0")
RATE = Range(lambda x: 0 < x <= 1, "a rate in (0, 1]")
_DELTA = Range(lambda x: 0 < x < 1, "a probability in (0, 1)")


def constant(domain: Range, name: str, value: Any) -> Any:
    """Checks a number that has to be in `domain` and cannot follow a schedule."""
    if callable(value) or value is None or isinstance(value, str | bool):
        raise TypeError(f"{name} is {value!r}; expected {domain.expected}.")
    return domain(name, value)


def whole(name: str, value: Any, least: int) -> int:
    """Checks a count."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; expected a whole number.")
    if int(value) < least:
        raise ValueError(f"{name} is {value}; expected at least {least}.")
    return int(value)


def _library(accountant: Accountant) -> tuple[Any, Callable[[], Any]]:
    one_of("rdp", "pld")("accountant", accountant)
    try:
        import dp_accounting
    except ImportError as error:
        raise ImportError(
            "Privacy accounting needs dp-accounting: pip install 'functional_optim[privacy]'. Training works "
            "without it, and the state keeps all that is needed to compute epsilon later."
        ) from error
    if accountant == "pld":
        return dp_accounting, dp_accounting.pld.PLDAccountant
    return dp_accounting, lambda: dp_accounting.rdp.RdpAccountant(_ORDERS)


def _event(library: Any, noise_multiplier: float, rate: float, steps: int) -> Any:
    if not noise_multiplier > 0:
        return library.NonPrivateDpEvent()
    # Batches that are accumulated past a whole epoch hold an example more than once.
    event = library.GaussianDpEvent(noise_multiplier / math.ceil(rate))
    return library.SelfComposedDpEvent(
        library.PoissonSampledDpEvent(rate, event) if rate < 1 else event, steps
    )


def epsilon_of(rows: Iterable[tuple[Any, Any, Any]], delta: float, accountant: Accountant) -> float:
    """The epsilon of rows of noise multiplier, sample rate and steps."""
    delta = float(constant(_DELTA, "delta", delta))
    library, fresh = _library(accountant)
    events = [_event(library, float(noise), float(rate), int(steps)) for noise, rate, steps in rows if steps]
    return float(fresh().compose(library.ComposedDpEvent(events)).get_epsilon(delta)) if events else 0.0


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    steps: int,
    accountant: Accountant = "rdp",
) -> float:
    """Returns the least noise multiplier, to within 1e-4, with which a run stays inside a budget.

    Args:
        target_epsilon: The most that `dp.epsilon` may report after the run.
        target_delta: The delta at which it does.
        sample_rate: The probability that an example is in a batch.
        steps: The logical steps of the whole run.
        accountant: `"rdp"`, or the tighter and slower `"pld"`.
    """
    target = float(constant(POSITIVE, "target_epsilon", target_epsilon))
    delta = float(constant(_DELTA, "target_delta", target_delta))
    rate = np.float32(constant(RATE, "sample_rate", sample_rate))  # as the ledger will hold it
    steps = whole("steps", steps, 1)
    library, fresh = _library(accountant)

    def enough(noise: float) -> bool:
        return epsilon_of([(noise, rate, steps)], delta, accountant) <= target

    # The bracket is found from 1 outwards, because PLD is very slow for little noise.
    low = high = 1.0
    while not enough(high):
        low, high = high, high * 2
        if high > _MOST_NOISE:
            raise ValueError(
                f"No noise multiplier up to {_MOST_NOISE:.0f} reaches target_epsilon={target} by "
                f"{accountant!r}; expected a larger target, or for a small one accountant='pld'."
            )
    while enough(low):
        low, high = low / 1.5, low
    noise = library.calibrate_dp_mechanism(
        fresh,
        lambda noise: _event(library, float(np.float32(noise)), float(rate), steps),
        target,
        delta,
        library.ExplicitBracketInterval(low, high),
        tol=1e-4,
    )
    return float(np.float32(noise))
