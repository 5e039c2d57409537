"""Each scheduler beside torch's, and the largest difference between the two."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import functional_optim as fo

RATES = [0.5, 0.1]
METRICS = 1 + np.abs(np.random.default_rng(0).normal(size=200)) / (1 + np.arange(200)) ** 0.3


class Case(NamedTuple):
    """`build` takes a maker, such that `make("StepLR", 3)` is either library's scheduler."""

    name: str
    build: Callable[[Callable[..., Any]], Any]

    def ours(self):
        return self.build(lambda name, *args, **kwargs: getattr(fo.schedulers, name)(*args, **kwargs))

    def theirs(self, optimizer):
        from torch.optim import lr_scheduler, swa_utils

        def make(name, *args, **kwargs):
            first = () if name == "ChainedScheduler" else (optimizer,)
            return getattr(swa_utils if name == "SWALR" else lr_scheduler, name)(*first, *args, **kwargs)

        return self.build(make)


def simple(name, *args, **kwargs):
    return Case(name, lambda make: make(name, *args, **kwargs))


CASES = [
    simple("LambdaLR", [lambda e: 0.95**e, lambda e: 1 / (1 + e // 4)]),
    simple("MultiplicativeLR", [lambda e: 0.95, lambda e: e / (e + 1)]),
    simple("StepLR", 7, gamma=0.5),
    simple("MultiStepLR", [20, 3, 9, 9], gamma=0.5),
    simple("ConstantLR"),
    simple("LinearLR", 0.1, 0.8, total_iters=12),
    simple("ExponentialLR", 0.93),
    simple("PolynomialLR", total_iters=30, power=1.7),
    simple("CosineAnnealingLR", 11, eta_min=0.01),
    simple("CosineAnnealingWarmRestarts", 3, T_mult=2, eta_min=0.01),
    simple("CyclicLR", [0.01, 0.02], [0.3, 0.1], step_size_up=4, step_size_down=7, mode="triangular2"),
    simple("OneCycleLR", [0.3, 0.1], total_steps=40, max_momentum=[0.95, 0.9]),
    Case(
        "SequentialLR",
        lambda make: make("SequentialLR", [make("LinearLR", 0.1), make("CosineAnnealingLR", 30)], [5]),
    ),
    Case(
        "ChainedScheduler",
        lambda make: make("ChainedScheduler", [make("LinearLR", 0.1), make("CosineAnnealingLR", 30, 0.01)]),
    ),
    simple("ReduceLROnPlateau", factor=0.5, patience=2, cooldown=1, min_lr=[0.05, 0.0]),
]
SWALR = simple("SWALR", [0.05, 0.2], anneal_epochs=12)


def _momentum(options):
    return options["betas"][0] if "betas" in options else options["momentum"]


def our_run(scheduler, grads, rule="adam", after_step=None):
    """Trains two groups in one `scan`. Returns each group's rate, momentum and parameter at each step."""
    opt = getattr(fo, rule)(RATES[1], groups=[fo.Group("a", lr=RATES[0])], scheduler=scheduler)
    fed = isinstance(scheduler, fo.schedulers.ReduceLROnPlateau)

    def step(carry, inputs):
        (params, state), (grad, metric) = carry, inputs
        options = [opt.hyperparams(state, group) for group in ("a", None)]
        params, state = opt.step(params, {"a": grad[0], "b": grad[1]}, state)
        state = opt.step_scheduler(state, metric) if fed else state
        state = after_step(opt, state) if after_step else state
        rows = [[o["lr"], _momentum(o), params[name]] for o, name in zip(options, "ab", strict=True)]
        return (params, state), jnp.array(rows)

    def run(grads):
        params = {"a": jnp.ones(()), "b": jnp.ones(())}
        return jax.lax.scan(step, (params, opt.init(params)), (grads, METRICS[: len(grads)]))[1]

    return np.asarray(jax.jit(run)(grads))


def torch_optimizer(rule="adam"):
    import torch

    groups = [{"params": [torch.ones((), dtype=torch.float64, requires_grad=True)], "lr": lr} for lr in RATES]
    return {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[rule](groups)


def torch_run(case, grads, rule="adam", every=1):
    """The same as `our_run`, with the scheduler stepped after every few steps."""
    import torch

    optimizer = torch_optimizer(rule)
    scheduler = case.theirs(optimizer)
    rows = []
    for step, grad in enumerate(grads):
        for group, value in zip(optimizer.param_groups, grad, strict=True):
            group["params"][0].grad = torch.tensor(value, dtype=torch.float64)
        optimizer.step()
        rows.append([[g["lr"], _momentum(g), g["params"][0].item()] for g in optimizer.param_groups])
        if (step + 1) % every == 0:
            scheduler.step(*([METRICS[step]] if case.name == "ReduceLROnPlateau" else []))
    return np.array(rows)


def gradients(steps):
    return np.random.default_rng(1).normal(size=(steps, 2))


def largest_difference(case, steps=40, rule="adam"):
    """The most that a rate, a momentum or a parameter differs from torch's, over two groups, in float64."""
    grads = gradients(steps)
    with jax.enable_x64(True):
        return float(np.max(np.abs(our_run(case.ours(), grads, rule) - torch_run(case, grads, rule))))
