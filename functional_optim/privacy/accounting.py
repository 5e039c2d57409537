"""Computing epsilon, and the noise for a target epsilon. dp-accounting is imported only when needed.

The Rényi bound for a Poisson sample is that of Mironov et al., https://arxiv.org/abs/1908.10530.
"""

import math
import numbers
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, Literal, TypeAlias, cast

import jax
import numpy as np
from scipy import special

from functional_optim.base.types import Scalar
from functional_optim.engine.options import Range, one_of

Accountant: TypeAlias = Literal["rdp", "pld"]
Setting: TypeAlias = tuple[float, float, int]  # noise multiplier, sample rate and steps

# Opacus' Renyi orders, so that a ported run reports the same epsilon.
_WHOLE_ORDERS = [*range(2, 11), *range(12, 64)]
_FRACTIONAL_ORDERS = np.array([tenths / 10 for tenths in range(11, 110) if tenths % 10])
_MOST_NOISE = 2.0**12
_LEAST_EPSILON = 1e-4  # the spacing of the PLD accountant's grid
# That grid covers the range of the privacy loss. A wider one would take gigabytes, so RDP's bound stands.
_WIDEST_GRID = 400.0

POSITIVE = Range(lambda x: 0 < x < math.inf, "a finite number above 0")
RATE = Range(lambda x: 0 < x <= 1, "a rate in (0, 1]")
_DELTA = Range(lambda x: 0 < x < 1, "a probability in (0, 1)")


def constant(domain: Range, name: str, value: object) -> float | jax.Array:
    """Checks a number that has to be in `domain` and cannot follow a schedule."""
    if callable(value) or value is None or isinstance(value, str | bool):
        raise TypeError(f"{name} is {value!r}; expected {domain.expected}.")
    return cast(float | jax.Array, domain(name, value))


def whole(name: str, value: object, least: int) -> int:
    """Checks a count."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; expected a whole number.")
    if int(value) < least:
        raise ValueError(f"{name} is {value}; expected at least {least}.")
    return int(value)


def _library() -> ModuleType:
    try:
        import dp_accounting
    except ImportError as error:
        raise ImportError(
            "Privacy accounting needs dp-accounting: pip install 'functional_optim[privacy]'. Training works "
            "without it, and the state keeps all that is needed to compute epsilon later."
        ) from error
    return dp_accounting


def _fractional_rdp(noise: float, rate: float) -> np.ndarray:
    """One step's Renyi divergences at `_FRACTIONAL_ORDERS`.

    dp-accounting only bounds these, by dropping the signs in a series, and so exceeds Opacus at high rates.
    This integrates their definition by the trapezoid rule, which on this grid is exact to rounding.
    """
    orders = _FRACTIONAL_ORDERS
    # With very little noise the grid would be huge. Epsilon is huge then too, so the bound without sampling
    # will do.
    if rate == 1 or noise < 0.05:
        return orders / (2 * noise**2)
    spacing = min(0.25, noise / 3)
    z = np.arange(-15, orders[-1] / noise + 15, spacing)
    log_ratio = np.logaddexp(math.log1p(-rate), math.log(rate) + z / noise - 0.5 / noise**2)
    log_weights = -(z**2) / 2 - special.logsumexp(-(z**2) / 2)
    return np.maximum(special.logsumexp(orders[:, None] * log_ratio + log_weights, axis=1), 0) / (orders - 1)


def epsilon_of(rows: Iterable[tuple[Scalar, Scalar, int]], delta: float, accountant: Accountant) -> float:
    """The epsilon of rows of noise multiplier, sample rate and steps."""
    delta = float(constant(_DELTA, "delta", delta))
    one_of("rdp", "pld")("accountant", accountant)
    library = _library()
    # Accumulating batches can take the rate above 1. An example then occurs up to ceil(rate) times in a step.
    settings = []
    for noise, rate, steps in rows:
        if steps:
            settings.append((float(noise) / math.ceil(rate), min(float(rate), 1.0), int(steps)))
    if not settings:
        return 0.0
    if not all(noise > 0 for noise, _, _ in settings):
        return math.inf
    divergences = _divergences(library, settings)
    epsilon = _rdp_epsilon(library, divergences, delta)
    if accountant == "pld":
        # One step's privacy loss is kept to 10 deviations of the noise, and the run's to a mass of 1e-15.
        least_noise = min(noise for noise, _, _ in settings)
        span = 1 / least_noise**2 + 20 / least_noise + _rdp_epsilon(library, divergences, 1e-15)
        if span <= _WIDEST_GRID:
            tally = _composed(library, library.pld.PLDAccountant(), settings)
            epsilon = min(epsilon, float(tally.get_epsilon(delta)))
    return max(epsilon, _LEAST_EPSILON)


def _composed(library: ModuleType, tally: Any, settings: Sequence[Setting]) -> Any:
    for noise, rate, steps in settings:
        tally.compose(library.PoissonSampledDpEvent(rate, library.GaussianDpEvent(noise)), steps)
    return tally


def _divergences(library: ModuleType, settings: Sequence[Setting]) -> np.ndarray:
    """The run's Renyi divergences, at the whole orders and then at the fractional ones."""
    tally = _composed(library, library.rdp.RdpAccountant(_WHOLE_ORDERS), settings)
    fractional = sum(steps * _fractional_rdp(noise, rate) for noise, rate, steps in settings)
    return np.r_[tally.rdp, fractional]


def _rdp_epsilon(library: ModuleType, divergences: np.ndarray, delta: float) -> float:
    # dp-accounting reports an epsilon of 0 for a divergence below delta squared, and rounding can cause that.
    floor = -2 * math.log1p(-(delta**2))
    orders = np.r_[_WHOLE_ORDERS, _FRACTIONAL_ORDERS]
    epsilon, _ = library.rdp.compute_epsilon(orders, np.maximum(divergences, floor), delta)
    return float(epsilon)


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    steps: int,
    accountant: Accountant = "rdp",
) -> float:
    """Returns the least noise multiplier, to within 0.01%, with which a run stays inside a budget.

    Args:
        target_epsilon: The most that `dp.epsilon` may report after the run.
        target_delta: The delta at which it does.
        sample_rate: The probability that an example is in a batch.
        steps: The logical steps of the whole run.
        accountant: `"rdp"`, or the tighter and slower `"pld"`.

    Examples:
        >>> from functional_optim import privacy
        >>> noise = privacy.get_noise_multiplier(
        ...     target_epsilon=3.0, target_delta=1e-5, sample_rate=1.0, steps=10
        ... )
    """
    target = float(constant(POSITIVE, "target_epsilon", target_epsilon))
    delta = float(constant(_DELTA, "target_delta", target_delta))
    rate = np.float32(constant(RATE, "sample_rate", sample_rate))  # as the ledger will hold it
    steps = whole("steps", steps, 1)

    def enough(noise: float) -> bool:
        return epsilon_of([(np.float32(noise), rate, steps)], delta, accountant) <= target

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
    while high - low > 1e-4 * high:
        middle = (low + high) / 2
        if enough(middle):
            high = middle
        else:
            low = middle
    return float(np.float32(high))
