"""The schedulers of `torch.optim.lr_scheduler`, with the same names and arguments, but no optimizer.

Give one to an optimizer's constructor as `scheduler=`. It then advances with each step, unless it is wrapped
in `PerEpoch`. A list gives one value for each of `groups=`, and then one for the remaining leaves.

Examples:
    >>> opt = fo.adamw(lr=1e-3, scheduler=fo.schedulers.CosineAnnealingLR(T_max=1000))
"""

from functional_optim.engine.schedule import Scheduler
from functional_optim.schedulers.composite import ChainedScheduler, SequentialLR
from functional_optim.schedulers.cosine import CosineAnnealingLR, CosineAnnealingWarmRestarts
from functional_optim.schedulers.cyclic import CyclicLR, OneCycleLR
from functional_optim.schedulers.epochs import PerEpoch
from functional_optim.schedulers.functions import LambdaLR, MultiplicativeLR
from functional_optim.schedulers.plateau import ReduceLROnPlateau
from functional_optim.schedulers.scaling import (
    ConstantLR,
    ExponentialLR,
    LinearLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from functional_optim.schedulers.swa import SWALR

__all__ = [
    "SWALR",
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PerEpoch",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "Scheduler",
    "SequentialLR",
    "StepLR",
]
