"""Carrying the budget that an Opacus run has spent into a private state, and back."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from functional_optim.base.messages import describe, listing
from functional_optim.base.types import PyTree
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.state import State
from functional_optim.interop.tensors import in_place_of
from functional_optim.privacy import PrivateOptimizer, PrivateState, make_private
from functional_optim.privacy.state import Ledger
from functional_optim.quasi_newton.iteration import LBFGSState
from functional_optim.quasi_newton.optimizer import LBFGS

_ACCOUNTANT = "privacy_accountant_state_dict"
_NEEDED = ("key", "max_grad_norm", "expected_batch_size")


def with_budget(
    checkpoint: Mapping[str, Any],
    private: Mapping[str, Any] | None,
    params: PyTree,
    opt: Optimizer,
    state: State,
) -> tuple[Optimizer, State] | tuple[PrivateOptimizer, PrivateState]:
    """Returns `opt` and `state`, or if `private` is given, private ones that hold the checkpoint's budget."""
    history = checkpoint[_ACCOUNTANT]["history"] if _ACCOUNTANT in checkpoint else None
    if private is None:
        if history is not None:
            warnings.warn(
                f"The checkpoint records a privacy budget, spent in {sum(row[2] for row in history)} steps, "
                "and what is returned is not private. To carry the budget, pass private= a dict with "
                f"{listing(_NEEDED)}.",
                stacklevel=3,
            )
        return opt, state
    if history is None:
        raise ValueError(
            f"private= is given, but there is no {_ACCOUNTANT!r}, so the budget that was spent is unknown. "
            "Save the run with PrivacyEngine.save_checkpoint."
        )
    last = dict(zip(("noise_multiplier", "sample_rate"), history[-1], strict=False)) if history else {}
    arguments = {**last, **private}
    if missing := [name for name in (*_NEEDED, "noise_multiplier", "sample_rate") if name not in arguments]:
        raise ValueError(f"private= lacks {listing(missing)}, which Opacus does not save.")
    key = arguments.pop("key")
    dp = make_private(opt, **arguments)
    fresh = dp.init(params, key)
    ledger = fresh.ledger
    for row in history:
        ledger = _charged(ledger, *row)
    steps = in_place_of(fresh.steps, sum(row[2] for row in history))
    return dp, fresh._replace(inner=state, ledger=ledger, steps=steps)


@jax.jit
def _charged(ledger: Ledger, noise_multiplier: float, sample_rate: float, steps: int) -> Ledger:
    ledger = ledger.with_room()
    once = ledger.charged(noise_multiplier, sample_rate)
    return once._replace(steps=ledger.steps + (once.steps - ledger.steps) * steps)


def record_budget(
    checkpoint: dict[str, Any],
    opt: Optimizer | PrivateOptimizer | LBFGS,
    state: State | PrivateState | LBFGSState,
) -> tuple[Optimizer | LBFGS, State | LBFGSState]:
    """Puts a private run's budget into an Opacus checkpoint. Returns the inner optimizer and its state."""
    if not isinstance(opt, PrivateOptimizer):
        if isinstance(state, PrivateState):
            raise TypeError(
                f"The state is private, and opt is {describe(opt)}; expected its PrivateOptimizer."
            )
        if _ACCOUNTANT in checkpoint:
            warnings.warn(
                "The checkpoint records a privacy budget, which does not cover the steps of this optimizer, "
                "as it is not private. Opacus' epsilon for the result does not hold.",
                stacklevel=4,
            )
        return opt, state
    if not isinstance(state, PrivateState):
        raise TypeError(f"The state is {describe(state)}; expected the PrivateState that dp.init returned.")
    if _ACCOUNTANT not in checkpoint:
        raise ValueError(f"like has no {_ACCOUNTANT!r}, so the budget that was spent would be lost.")
    if int(state.pieces):
        raise ValueError("The private state is in the middle of a logical step; expected one between steps.")
    # The ledger has single precision. A setting that Opacus already has keeps its own value.
    exact = {np.float32(x): x for row in checkpoint[_ACCOUNTANT]["history"] for x in row[:2]}
    checkpoint[_ACCOUNTANT]["history"] = [
        (exact.get(noise, float(noise)), exact.get(rate, float(rate)), int(steps))
        for noise, rate, steps in zip(*jax.device_get(state.ledger), strict=True)
        if steps
    ]
    return opt.optimizer, state.inner
