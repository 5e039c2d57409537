"""Flax's `nnx.Optimizer` and `TrainState`, on `opt.step` in place of optax's `update`."""

from functional_optim.flax.nnx_optimizer import Optimizer
from functional_optim.flax.shared import ScaledState
from functional_optim.flax.train_state import TrainState

__all__ = ["Optimizer", "ScaledState", "TrainState"]
