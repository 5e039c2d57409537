"""Differentially private training (DP-SGD), with Opacus' gradient life cycle."""

from functional_optim.privacy import exporting as _exporting  # noqa: F401  # registers our containers
from functional_optim.privacy.accounting import get_noise_multiplier
from functional_optim.privacy.batches import Batch
from functional_optim.privacy.constructor import make_private
from functional_optim.privacy.optimizer import PrivateOptimizer
from functional_optim.privacy.state import PrivateState

__all__ = ["Batch", "PrivateOptimizer", "PrivateState", "get_noise_multiplier", "make_private"]
