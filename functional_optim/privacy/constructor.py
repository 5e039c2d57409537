"""`make_private`, which checks the arguments of a private optimizer."""

import math

from functional_optim.base.paths import flatten
from functional_optim.base.patterns import check_pattern
from functional_optim.base.types import Pattern, PyTree, Scalar
from functional_optim.engine.optimizer import Optimizer, config_of
from functional_optim.engine.options import Range, boolean, known
from functional_optim.privacy.accounting import POSITIVE, RATE, constant
from functional_optim.privacy.mechanism import Mechanism
from functional_optim.privacy.optimizer import PrivateOptimizer

_NOISE = Range(lambda x: 0 <= x < math.inf, "a finite number of at least 0")


def make_private(
    optimizer: Optimizer,
    *,
    noise_multiplier: Scalar,
    max_grad_norm: Scalar | PyTree,
    sample_rate: Scalar,
    expected_batch_size: Scalar,
    poisson_sampling: bool = True,
    frozen: Pattern | None = None,
) -> PrivateOptimizer:
    """Wraps an optimizer in DP-SGD.

    Args:
        optimizer: Any `fo` optimizer. It only ever sees noised gradients.
        noise_multiplier: The noise's standard deviation, in units of `max_grad_norm`.
        max_grad_norm: The bound on the 2-norm of each example's gradient. For per-layer clipping, a prefix
            tree of the parameters with a bound for each leaf or subtree; the noise then follows their 2-norm.
        sample_rate: The probability that an example is in a batch.
        expected_batch_size: What the noised sum is divided by: `sample_rate` times the number of examples.
        poisson_sampling: If false, `epsilon` gives Opacus' customary figure for batches of any kind, which
            is no proven bound. `backward` then accumulates, and a step on k batches is divided by k times
            the size and accounted at k times the rate.
        frozen: A glob, a list of globs or a function of `(path, leaf)` for the parameters that get neither a
            gradient nor noise. The optimizer's own `frozen=` does the same, and also allocates no state for
            them. All others are noised in every step, with all their slices and rows.

    Examples:
        >>> from functional_optim import privacy
        >>> dp = privacy.make_private(
        ...     fo.sgd(), noise_multiplier=1.0, max_grad_norm=1.0, sample_rate=0.01, expected_batch_size=4
        ... )
        >>> params = {"w": jnp.ones(3)}
        >>> state = dp.init(params)
        >>> batch = next(dp.batches(jnp.ones((400, 3)), state, physical_batch_size=64))
        >>> loss, backward = dp.forward(lambda p, x: p["w"] @ x, params, batch, state)
        >>> params, state = dp.step(params, backward(None), state)
        >>> int(state.steps)
        1
    """
    for rule in (member.rule for member in config_of(optimizer).members):
        if not rule.takes_dense:
            raise ValueError(
                f"{type(rule).__name__} takes only sparse gradients, and private training noises every row, "
                "since the rows that a batch looked up would tell what it held; expected a rule such as Adam."
            )
    bounds = {
        path: constant(POSITIVE, f"max_grad_norm at {path!r}" if path else "max_grad_norm", bound)
        for path, bound in flatten(max_grad_norm).by_path().items()
    }
    if not bounds:
        raise TypeError(f"max_grad_norm is {max_grad_norm!r}; expected a number, or a tree of them.")
    noise = constant(_NOISE, "noise_multiplier", noise_multiplier)
    mechanism = Mechanism(
        None if known(noise) == 0 else noise,
        bounds,
        constant(RATE, "sample_rate", sample_rate),
        constant(POSITIVE, "expected_batch_size", expected_batch_size),
    )
    pattern = None if frozen is None else check_pattern(frozen)
    return PrivateOptimizer(optimizer, mechanism, boolean("poisson_sampling", poisson_sampling), pattern)
