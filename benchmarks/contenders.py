"""Optimizer steps on given shapes: ours, optax's, PyTorch's, and a plain pass over the same bytes."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import functional_optim as fo
from benchmarks.models import Shapes
from benchmarks.steps import through_update
from benchmarks.timing import Contender, jitted, stepping

LR, DECAY = 1e-3, 1e-2


@functools.cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(1 << 20, np.float32) * 0.02


def _values(shape: tuple[int, ...]) -> np.ndarray:
    return np.resize(_noise()[: math.prod(shape)], shape)


def arrays(shapes: Shapes, dtype: Any = jnp.float32) -> list[jax.Array]:
    """Fresh arrays, in buffers that XLA allocated and can be given back."""
    return [jnp.array(_values(shape), dtype) + 0 for shape in shapes]


def torch_device() -> str:
    """The device that JAX uses, under torch's name."""
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def wait_for_torch(_result: None) -> None:
    """Returns when torch's device has finished its work."""
    if torch_device() == "cuda":
        torch.cuda.synchronize()


def tensors(shapes: Shapes) -> list[torch.Tensor]:
    """torch's parameters, with the values of `arrays`."""
    return [torch.tensor(_values(shape), device=torch_device(), requires_grad=True) for shape in shapes]


def ours(
    shapes: Shapes,
    rule: str = "AdamW",
    *,
    dtype: Any = jnp.float32,
    flags: Any = None,
    steps: int = 1,
    **options: Any,
) -> Contender:
    """The step of torch's `rule` here, with a run-time flag on each leaf if `flags` are given."""
    opt = getattr(fo, rule.lower())(LR, weight_decay=DECAY, **options)
    params, grads = arrays(shapes, dtype), arrays(shapes, dtype)
    if flags is not None:
        grads = fo.mask(grads, [jnp.array(flag) for flag in flags])
    return stepping(opt, opt.step, params, grads, steps=steps)


def ours_scaled(shapes: Shapes) -> Contender:
    """Unscaling, the finite check, clipping and the step."""
    opt, scaler, params = fo.adamw(LR, weight_decay=DECAY, max_grad_norm=1.0), fo.GradScaler(), arrays(shapes)
    carry = params, opt.init(params), scaler.init()
    return jitted(lambda carry, g: scaler.step(opt, carry[0], g, *carry[1:]), carry, [arrays(shapes)])


def optax_adamw(**options: Any) -> optax.GradientTransformation:
    """optax's AdamW with the same hyperparameters."""
    return optax.adamw(LR, weight_decay=DECAY, **options)


def through_optax(shapes: Shapes, opt: optax.GradientTransformation, steps: int = 1) -> Contender:
    """Any optax transformation, jitted and donated."""
    return stepping(opt, through_update(opt), arrays(shapes), arrays(shapes), steps=steps)


def streaming(shapes: Shapes, *, steps: int = 1) -> Contender:
    """Moves AdamW's 28 bytes a parameter through a few flat arrays, with next to no arithmetic."""
    flat: Shapes = [(sum(map(math.prod, shapes)),)]
    grad, *carry = arrays(flat * 4)

    def step(carry: Any, grad: jax.Array) -> Any:
        param, *state = carry
        return param + grad, *(-array for array in state)

    return jitted(step, tuple(carry), [grad], steps)


def pytorch(
    shapes: Shapes, rule: str = "AdamW", *, clip: bool = False, unscale: bool = False, **options: Any
) -> Contender:
    """One of `torch.optim`'s steps, after `GradScaler.unscale_` and `clip_grad_norm_` if asked."""
    device, params = torch_device(), tensors(shapes)
    for param in params:
        param.grad = param.detach().clone()
    opt = getattr(torch.optim, rule)(params, LR, weight_decay=DECAY, **options)
    # torch unscales in place, so any other scale would shrink the gradients from one round to the next.
    scaler = torch.amp.GradScaler(device, init_scale=1.0, growth_interval=10**9, enabled=unscale)
    scaler.scale(torch.ones((), device=device))

    def run() -> None:
        scaler.unscale_(opt)
        if clip:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        scaler.step(opt)
        scaler.update()

    run()  # allocates the state
    return Contender(run, wait_for_torch, temporary_bytes=_peak_bytes(run, device))


def fastest_in_torch(rule: str) -> str:
    """`"fused"`, or `"foreach"` where torch refuses that, as 2.11 does for Adagrad on CUDA."""
    (param,) = tensors([(1,)])
    param.grad = param.detach().clone()
    try:
        getattr(torch.optim, rule)([param], fused=True).step()
    except RuntimeError:
        return "foreach"
    return "fused"


def _peak_bytes(run: Callable[[], None], device: str) -> int:
    """The most that torch holds during `run`, beyond what it held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
