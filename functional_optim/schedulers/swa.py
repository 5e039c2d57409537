"""The scheduler of stochastic weight averaging."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp

from functional_optim.engine.options import NON_NEGATIVE, Domain, one_of
from functional_optim.schedulers.arguments import LONGEST, ForEachGroup, PerGroup, scalar, single, steps
from functional_optim.schedulers.arithmetic import Index, cosine_rise, real
from functional_optim.schedulers.curve import Curve, Values


@dataclasses.dataclass(frozen=True, eq=False)
class SWALR(Curve):
    """Moves the rate to `swa_lr`, where it stays. After another scheduler, it starts from that one's rate.

    Args:
        swa_lr: The final rate.
        anneal_epochs: The steps that it takes to get there.
        anneal_strategy: Whether the rate gets there along a cosine or a straight line.
        last_epoch: The index before the first step. `-1 - n` keeps the group's own rate for n steps first.

    Examples:
        >>> scheduler = fo.schedulers.SWALR(swa_lr=0.05, anneal_epochs=100)
        >>> opt = fo.sgd(lr=0.1, scheduler=scheduler)
    """

    swa_lr: PerGroup
    anneal_epochs: int = 10
    anneal_strategy: Literal["cos", "linear"] = "cos"
    last_epoch: int = -1

    domains: ClassVar[Mapping[str, Domain]] = {
        "swa_lr": ForEachGroup(scalar(NON_NEGATIVE)),
        "anneal_epochs": steps(0),
        "anneal_strategy": one_of("cos", "linear"),
        "last_epoch": steps(-LONGEST),
    }

    @property
    def separable(self) -> bool:
        return False

    def remaining(self, epoch: Index) -> jax.Array:
        """The share of the way from the first rate to `swa_lr` that is left."""
        if not self.anneal_epochs:
            return real(epoch < 0)
        left = real(self.anneal_epochs - jnp.clip(epoch, 0, self.anneal_epochs)) / self.anneal_epochs
        return cosine_rise(left) if self.anneal_strategy == "cos" else left

    def at(self, epoch: Index) -> Values:
        left = self.remaining(epoch)
        return {"lr": self.base * left + single(self.swa_lr) * (1 - left)}

    def follow(self, values: Values, epoch: Index) -> Values:
        before = self.remaining(epoch - 1)
        kept = self.remaining(epoch) / jnp.where(before == 0, 1.0, before)
        return {**values, "lr": values["lr"] * kept + single(self.swa_lr) * (1 - kept)}

    def restart(self, values: Values) -> Values:
        return self.begin(values)
