"""The time that it takes to trace and compile a step, as the number of leaves grows."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import functional_optim as fo
from benchmarks.contenders import optax_adamw, optax_step
from benchmarks.models import small_leaves


def _seconds(opt: Any, step: Callable[..., Any], leaves: int) -> tuple[float, float]:
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in small_leaves(leaves)]
    state = jax.eval_shape(opt.init, params)
    jax.clear_caches()
    start = time.perf_counter()
    lowered = jax.jit(step, donate_argnums=0, keep_unused=True).lower((params, state), params)
    middle = time.perf_counter()
    lowered.compile()
    return middle - start, time.perf_counter() - middle


def report() -> None:
    """Prints a table. A program that only returns its arguments shows what JAX and XLA need for any step."""
    opt, peer = fo.adamw(), optax_adamw()
    steps: dict[str, tuple[Any, Callable[..., Any]]] = {
        "fo.adamw": (opt, lambda carry, grads: opt.step(carry[0], grads, carry[1])),
        "returning the arguments": (opt, lambda carry, _: carry),
        "optax": (peer, optax_step(peer)),
    }
    print("\n### Compiling, small leaves\n")
    print(f"| | leaves | trace and lower, s | XLA, s | ours / this |\n|{' --- |' * 5}")
    for leaves, rounds in ((1000, 5), (3000, 1), (10_000, 1)):
        names = [name for name in steps if leaves == 1000 or name != "optax"]
        medians = np.median([[_seconds(*steps[name], leaves) for name in names] for _ in range(rounds)], 0)
        for name, (lowering, compiling) in zip(names, medians, strict=True):
            ratio = medians[0].sum() / (lowering + compiling)
            print(f"| {name} | {leaves} | {lowering:.1f} | {compiling:.1f} | {ratio:.2f} |", flush=True)
