"""Resilient backpropagation."""

from collections.abc import Mapping
from typing import ClassVar, Unpack

import jax
import jax.numpy as jnp

from functional_optim.base.types import Hyperparameter, Slots
from functional_optim.engine.constructor import Common, build, constructor
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.options import NON_NEGATIVE, NUMBER, Domain, Options, Range, boolean, tuple_of
from functional_optim.engine.rule import Coefficients, Rule, SlotKind
from functional_optim.rules.arithmetic import Number


class Rprop(Rule):
    """Riedmiller and Braun's Rprop, https://doi.org/10.1109/ICNN.1993.298623.

    An element's step grows while its gradient keeps its sign.
    """

    domains: ClassVar[Mapping[str, Domain]] = {
        "lr": NON_NEGATIVE,
        "etas": tuple_of(
            Range(lambda x: 0 < x < 1, "a number in (0, 1)"), Range(lambda x: x > 1, "a number above 1")
        ),
        "step_sizes": tuple_of(NUMBER, NUMBER),
        "maximize": boolean,
    }

    def init(self, param: jax.Array, options: Options) -> Slots:
        return {"prev": jnp.zeros_like(param), "step_size": jnp.full_like(param, options["lr"])}

    def slot_kinds(self, options: Options) -> dict[str, SlotKind]:
        return {"prev": "other", "step_size": "other"}

    def coefficients(self, options: Options, step: jax.Array, scalars: Slots) -> dict[str, Number]:
        return {"first": step == 1}

    def needs_params(self, options: Options) -> bool:
        return False

    def update(
        self, param: jax.Array, grad: jax.Array, slots: Slots, c: Coefficients
    ) -> tuple[jax.Array, Slots]:
        shrinkage, growth = c.etas
        agreement = grad * slots["prev"]
        size = jnp.where(c.first, c.lr, slots["step_size"])
        size = jnp.where(agreement > 0, size * growth, jnp.where(agreement < 0, size * shrinkage, size))
        size = jnp.clip(size, *c.step_sizes)
        # After a change of sign the element rests, and the zero keeps its next step from shrinking again.
        grad = jnp.where(agreement < 0, 0, grad)
        change = jnp.where(grad > 0, size, jnp.where(grad < 0, -size, 0))
        return param - change, {"prev": grad, "step_size": size}


@constructor
def rprop(
    lr: Hyperparameter = 1e-2,
    etas: tuple[Hyperparameter, Hyperparameter] = (0.5, 1.2),
    step_sizes: tuple[Hyperparameter, Hyperparameter] = (1e-6, 50.0),
    *,
    maximize: bool = False,
    **common: Unpack[Common],
) -> Optimizer:
    """`torch.optim.Rprop`. `Optimizer` describes the arguments that all constructors share.

    Args:
        lr: The step size at a leaf's first step. Later values have no effect on it.
        etas: The factors that multiply the step size if the gradient's sign changes, and if it does not.
        step_sizes: The smallest and the largest step size.
        maximize: Ascends instead of descending.

    Examples:
        >>> opt = fo.rprop(lr=0.01, step_sizes=(1e-6, 1.0))
    """
    return build(Rprop(), common, lr=lr, etas=etas, step_sizes=step_sizes, maximize=maximize)
