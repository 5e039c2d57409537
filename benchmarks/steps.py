"""One form of step for our optimizers and for optax's, so that a benchmark treats them alike."""

from collections.abc import Callable
from typing import Any

import optax

import functional_optim as fo

Step = Callable[[Any, Any, Any], tuple[Any, Any]]
"""`params, state = step(params, inputs, state)`."""


def through_update(opt: optax.GradientTransformation) -> Step:
    """optax's `update` and `apply_updates`. The inputs are gradients."""

    def step(params: Any, grads: Any, state: Any) -> tuple[Any, Any]:
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def update_step(opt: optax.GradientTransformation) -> Step:
    """The fastest way to apply gradients with `opt`."""
    return opt.step if isinstance(opt, fo.Optimizer) else through_update(opt)


def training_step(opt: optax.GradientTransformation, gradient: Callable[..., Any]) -> Step:
    """The forward pass, the backward pass and the update. The inputs are a tuple of the loss's arguments."""
    return lambda params, batch, state: update_step(opt)(params, gradient(params, *batch), state)
