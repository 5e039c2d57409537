"""The time that it takes to trace and compile a step: `python -m benchmarks.compiling`."""

import argparse
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import functional_optim as fo
from benchmarks.models import small_leaves
from benchmarks.steps import Step, update_step

Steps = Mapping[str, tuple[optax.GradientTransformation, Step]]


def _steps(optimizers: Mapping[str, optax.GradientTransformation]) -> Steps:
    return {name: (opt, update_step(opt)) for name, opt in optimizers.items()}


def _seconds(step: Step, params: Any, state: Any) -> tuple[float, float]:
    jax.clear_caches()
    start = time.perf_counter()
    jitted = jax.jit(step, donate_argnums=(0, 2), keep_unused=True)
    lowered = jitted.lower(params, params, state)
    middle = time.perf_counter()
    lowered.compile()
    return middle - start, time.perf_counter() - middle


def _report(title: str, steps: Steps, leaves: int, rounds: int, sharding: Any = None) -> None:
    params = jax.device_put([np.zeros(shape, jnp.float32) for shape in small_leaves(leaves)], sharding)
    states = [opt.init(params) for opt, _ in steps.values()]
    samples = [
        [_seconds(step, params, state) for (_, step), state in zip(steps.values(), states, strict=True)]
        for _ in range(rounds)
    ]
    medians = np.median(samples, 0)
    print(
        f"\n### {title}\n\n| | trace and lower, s | first / this | XLA, s | first / this |\n|{' --- |' * 5}"
    )
    for name, times in zip(steps, medians, strict=True):
        cells = (f"{own:.2f} | {first / own:.2f}" for own, first in zip(times, medians[0], strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


_PEERS = _steps({"fo.adamw": fo.adamw(), "optax": optax.adamw(1e-3)})


def _leaves(rounds: int) -> None:
    # A program that only returns its arguments shows what JAX and XLA need for any step.
    floor: Steps = {"returning the arguments": (fo.adamw(), lambda params, grads, state: (params, state))}
    _report("1,000 leaves", {**_PEERS, **floor}, 1000, rounds)
    _report("3,000 leaves", {"fo.adamw": _PEERS["fo.adamw"], **floor}, 3000, 1)


def _sharded(rounds: int) -> None:
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        sharding = jax.NamedSharding(jax.make_mesh((4,), ("d",), (kind,)), jax.P("d"))
        _report(f"300 leaves on 4 devices, {kind.name.lower()} axes", _PEERS, 300, rounds, sharding)


def _groups(rounds: int) -> None:
    groups = [fo.Group(str(i), lr=1e-3 * 0.999**i) for i in range(1000)]
    for title, scheduler in (("", None), (", under a scheduler", fo.schedulers.CosineAnnealingLR(100))):
        optimizers = {
            "a group each": fo.adamw(groups=groups, scheduler=scheduler),
            "one group": fo.adamw(scheduler=scheduler),
        }
        _report(f"1,000 leaves with a rate each{title}", _steps(optimizers), 1000, rounds)


CASES = {"leaves": _leaves, "sharded": _sharded, "groups": _groups}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiling", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    for name in args.cases:
        CASES[name](args.rounds)


if __name__ == "__main__":
    main()
