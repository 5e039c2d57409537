"""The peak memory of a deep MLP's AdamW step, for four ways of clearing gradients, beside PyTorch's.

Gradients are cleared to None or to zeros, and either early (after the step) or late (between the next forward
and backward passes). JAX's figures are the compiled program's, and PyTorch's are its allocator's.

    python examples/gradient_memory.py
"""

import argparse
import contextlib
import functools
import io
import itertools
import os
import warnings
from collections.abc import Callable

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # silences the profiler that counts torch's bytes

import jax
import jax.numpy as jnp
import numpy as np
import torch
from matplotlib.figure import Figure

import functional_optim as fo

WAYS = {
    "None, early": (True, True),
    "None, late": (True, False),
    "zeros, early": (False, True),
    "zeros, late": (False, False),
}

Params = list[jax.Array]
Grads = list[jax.Array | None] | None


def loss_fn(params: Params, x: jax.Array) -> jax.Array:
    for weight in params:
        x = jnp.tanh(x @ weight)
    return jnp.mean(x**2)


def jax_peak(opt: fo.Optimizer, layers: int, width: int, batch: int, set_to_none: bool, early: bool) -> float:
    """The bytes of a step, as a multiple of the parameters'. Nothing is allocated."""

    def step(params: Params, state: fo.State, grads: Grads, x: jax.Array) -> tuple[Params, fo.State, Grads]:
        _, backward = fo.forward(loss_fn, params, x)
        grads = backward(grads if early else opt.zero_grad(grads, set_to_none))
        params, state = opt.step(params, grads, state)
        return params, state, opt.zero_grad(grads, set_to_none) if early else grads

    params = [jax.ShapeDtypeStruct((width, width), jnp.float32)] * layers
    x, state = jax.ShapeDtypeStruct((batch, width), jnp.float32), jax.eval_shape(opt.init, params)
    grads = jax.eval_shape(step, params, state, None, x)[2]  # what one step hands to the next
    # jit drops an argument that is not read, and then cannot reuse its memory.
    jitted = jax.jit(step, donate_argnums=(0, 1, 2), keep_unused=True)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        report = fo.memory_report(jitted, params, state, grads, x)
    return report.total / report.parameters


def torch_peak(layers: int, width: int, batch: int, set_to_none: bool, early: bool) -> float:
    """The most that is allocated at once in two steps, as a multiple of the parameters' bytes."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        params = [torch.randn(width, width).div_(width**0.5).requires_grad_() for _ in range(layers)]
        optimizer, inputs = torch.optim.AdamW(params, fused=True), torch.randn(batch, width)
        for _ in range(2):
            x = inputs
            for weight in params:
                x = torch.tanh(x @ weight)
            loss = torch.mean(x**2)
            if not early:
                optimizer.zero_grad(set_to_none)
            loss.backward()
            optimizer.step()
            if early:
                optimizer.zero_grad(set_to_none)
        del params, optimizer, inputs, x, weight, loss  # so that the next run's record has no stray frees
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)) / (4 * layers * width**2)


def plot(peaks: dict[str, list[float]], title: str) -> Figure:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    ax, places = figure.subplots(), np.arange(len(WAYS))
    for shift, (name, values) in zip((-0.28, 0, 0.28), peaks.items(), strict=True):
        ax.bar_label(ax.bar(places + shift, values, 0.26, label=name), fmt="%.2f", padding=2, fontsize=8)
    ax.axhline(3, color="black", linestyle="--", linewidth=1, label="parameters and moments")
    ax.set(ylabel="peak memory / parameters' bytes", xlabel="gradients cleared to", title=title)
    ax.set_xticks(places, list(WAYS))
    ax.margins(y=0.35)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(ncols=2, loc="upper center", frameon=False, fontsize=9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares ways of clearing gradients by their peak memory.")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=256)
    args = parser.parse_args()
    contenders: dict[str, Callable[..., float]] = {
        "fo.adamw()": functools.partial(jax_peak, fo.adamw()),
        "fo.adamw(fused=False)": functools.partial(jax_peak, fo.adamw(fused=False)),
        "PyTorch, fused": torch_peak,
    }
    peaks = {
        name: [peak(args.layers, args.width, args.batch, *way) for way in WAYS.values()]
        for name, peak in contenders.items()
    }
    print(" " * 14 + "".join(f"{name:>24}" for name in peaks))
    for way, *row in zip(WAYS, *peaks.values(), strict=True):
        print(f"{way:14}" + "".join(f"{value:23.2f}x" for value in row))
    title = f"An AdamW step: {args.layers} layers of {args.width}, batch {args.batch}"
    plot(peaks, title).savefig("gradient_memory.png", dpi=110)
    print("Wrote gradient_memory.png")


if __name__ == "__main__":
    main()
