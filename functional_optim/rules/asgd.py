"""Averaged stochastic gradient descent."""

from collections.abc import Mapping
from typing import ClassVar, Unpack

import jax
import jax.numpy as jnp

from functional_optim.base.types import Hyperparameter, Slots
from functional_optim.engine.constructor import Common, build, constructor
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.options import NON_NEGATIVE, NUMBER, Domain, Options, boolean
from functional_optim.engine.rule import Coefficients, Rule, SlotKind
from functional_optim.rules.arithmetic import Number, lerp, with_l2, zeros


class ASGD(Rule):
    """Polyak and Juditsky's averaging, https://doi.org/10.1137/0330046, as `torch.optim.ASGD` has it.

    The average is the slot `ax`.
    """

    domains: ClassVar[Mapping[str, Domain]] = {
        "lr": NON_NEGATIVE,
        "lambd": NUMBER,
        "alpha": NUMBER,
        "t0": NUMBER,
        "weight_decay": NON_NEGATIVE,
        "maximize": boolean,
    }

    def init(self, param: jax.Array, options: Options) -> Slots:
        return zeros(param, "ax")

    def slot_kinds(self, options: Options) -> dict[str, SlotKind]:
        return {"ax": "weight"}

    def init_scalars(self, options: Options) -> dict[str, Number]:
        return {"eta": options["lr"], "mu": 1.0}

    def coefficients(self, options: Options, step: jax.Array, scalars: Slots) -> dict[str, Number]:
        # A step uses the rates that the leaf's previous step stored; its first uses the current lr.
        lr = options["lr"]
        return {
            "rate": jnp.where(step == 1, lr, scalars["eta"]),
            "weight": scalars["mu"],
            "eta": lr / (1 + options["lambd"] * lr * step) ** options["alpha"],
            "mu": 1 / jnp.maximum(1, step - options["t0"]),
        }

    def update(
        self, param: jax.Array, grad: jax.Array, slots: Slots, c: Coefficients
    ) -> tuple[jax.Array, Slots]:
        param = param * (1 - c.lambd * c.rate) - c.rate * with_l2(grad, param, c.weight_decay)
        return param, {"ax": lerp(slots["ax"], param, c.weight)}


@constructor
def asgd(
    lr: Hyperparameter = 1e-2,
    lambd: Hyperparameter = 1e-4,
    alpha: Hyperparameter = 0.75,
    t0: Hyperparameter = 1e6,
    weight_decay: Hyperparameter = 0.0,
    *,
    maximize: bool = False,
    **common: Unpack[Common],
) -> Optimizer:
    """`torch.optim.ASGD`. `Optimizer` describes the arguments that all constructors share.

    Args:
        lr: The learning rate.
        lambd: The decay of the parameter and of the learning rate.
        alpha: The power in the learning rate's decay.
        t0: The step at which averaging starts.
        weight_decay: An L2 penalty, added to the gradient.
        maximize: Ascends instead of descending.

    Examples:
        >>> opt = fo.asgd(lr=0.01, t0=1000)
        >>> averaged = opt.init({"w": jnp.ones(2)}).slots["ax"]
    """
    return build(
        ASGD(), common, lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay, maximize=maximize
    )
