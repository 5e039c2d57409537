"""Stochastic gradient descent with momentum."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Unpack

import jax
import jax.numpy as jnp

from functional_optim.base.types import Hyperparameter, Slots
from functional_optim.engine.constructor import Common, build, constructor
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.options import NON_NEGATIVE, NUMBER, Domain, Options, boolean, known
from functional_optim.engine.rule import Coefficients, Rule, SlotKind
from functional_optim.rules.arithmetic import (
    Number,
    check_no_decay,
    decays,
    is_off,
    unless_off,
    with_l2,
    zeros,
)


class SGD(Rule):
    """PyTorch's SGD. The momentum buffer starts as the first gradient with momentum, without dampening.

    See https://docs.pytorch.org/docs/stable/generated/torch.optim.SGD.html for how it differs from others.
    """

    kernel = "sgd"
    domains: ClassVar[Mapping[str, Domain]] = {
        "lr": NON_NEGATIVE,
        "momentum": NON_NEGATIVE,
        "dampening": NUMBER,
        "weight_decay": NON_NEGATIVE,
        "nesterov": boolean,
        "maximize": boolean,
    }

    def check(self, options: Options) -> None:
        momentum, dampening = known(options["momentum"]), known(options["dampening"])
        if options["nesterov"] and (momentum == 0 or dampening):
            raise ValueError(
                f"nesterov is True with momentum {momentum} and dampening {dampening}; "
                "expected a positive momentum and no dampening."
            )

    def init(self, param: jax.Array, options: Options) -> Slots:
        return {} if is_off(options["momentum"]) else zeros(param, "momentum_buffer")

    def slot_kinds(self, options: Options) -> dict[str, SlotKind]:
        return {} if is_off(options["momentum"]) else {"momentum_buffer": "first moment"}

    def coefficients(self, options: Options, step: jax.Array, scalars: Slots) -> dict[str, Number]:
        dampening = options["dampening"]
        return {"intake": 1.0 if is_off(dampening) else jnp.where(step <= 1, 1.0, 1 - dampening)}

    def _postpones_start(self, options: Options) -> jax.Array | None:
        momentum = options["momentum"]
        return momentum == 0 if isinstance(momentum, jax.Array) else None

    def sparse(self, options: Options) -> Literal["rows", "dense"]:
        check_no_decay(options)
        return "rows" if is_off(options["momentum"]) else "dense"  # momentum moves the other rows too

    def needs_params(self, options: Options) -> bool:
        return decays(options)

    def update(
        self, param: jax.Array, grad: jax.Array, slots: Slots, c: Coefficients
    ) -> tuple[jax.Array, Slots]:
        grad = with_l2(grad, param, c.weight_decay)
        if not slots:
            return param - c.lr * grad, slots
        # The buffer starts at zero and the first intake is 1, which gives torch's copy of the first gradient.
        buffer = c.momentum * slots["momentum_buffer"] + c.intake * grad
        direction = grad + c.momentum * buffer if c.nesterov else buffer
        buffer = unless_off(c.momentum, buffer, slots["momentum_buffer"])
        return param - c.lr * unless_off(c.momentum, direction, grad), {"momentum_buffer": buffer}


@constructor
def sgd(
    lr: Hyperparameter = 1e-3,
    momentum: Hyperparameter = 0.0,
    dampening: Hyperparameter = 0.0,
    weight_decay: Hyperparameter = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    **common: Unpack[Common],
) -> Optimizer:
    """`torch.optim.SGD`. `Optimizer` describes the arguments that all constructors share.

    Args:
        lr: The learning rate.
        momentum: The factor that multiplies the momentum buffer at each step. With the number 0 there is
            no buffer, so to turn momentum on later, make it an array or a function from the start.
        dampening: Each gradient that enters the buffer, but the first, is multiplied by `1 - dampening`.
        weight_decay: An L2 penalty, added to the gradient.
        nesterov: Steps along the gradient plus `momentum` times the new buffer.
        maximize: Ascends instead of descending.

    Examples:
        >>> opt = fo.sgd(lr=0.1, momentum=0.9, nesterov=True)
    """
    return build(
        SGD(),
        common,
        lr=lr,
        momentum=momentum,
        dampening=dampening,
        weight_decay=weight_decay,
        nesterov=nesterov,
        maximize=maximize,
    )
