"""Timing contenders side by side, and printing them as ratios."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax

from benchmarks.steps import Step

# Each turn starts with untimed steps, as in a training loop. After another contender's turn, a short step
# takes several calls to reach its usual time, while threads wake and the caches refill.
_WARM_UP_SECONDS = 0.04


@dataclasses.dataclass
class Contender:
    """Something to time. `run` takes `steps` steps and returns when the device has finished them."""

    run: Callable[[], Any]
    steps: int = 1
    compile_seconds: float | None = None
    temporary_bytes: int | None = None


def jitted(step: Callable[[Any, Any], Any], carry: Any, inputs: Sequence[Any], steps: int = 1) -> Contender:
    """Compiles `carry = step(carry, x)` with the carry donated, where `x` is each of `inputs` in turn.

    If `steps` is above 1, each call takes that many steps in a `scan`.
    """
    supply = itertools.cycle(inputs)

    def loop(carry: Any, x: Any) -> Any:
        if steps == 1:
            return step(carry, x)
        return jax.lax.scan(lambda carry, _: (step(carry, x), None), carry, length=steps)[0]

    start = time.perf_counter()
    compiled = jax.jit(loop, donate_argnums=0).lower(carry, next(supply)).compile()
    seconds = time.perf_counter() - start

    def run() -> None:
        nonlocal carry
        carry = jax.block_until_ready(compiled(carry, next(supply)))

    return Contender(run, steps, seconds, compiled.memory_analysis().temp_size_in_bytes)


def stepping(
    opt: optax.GradientTransformation, step: Step, params: Any, *inputs: Any, steps: int = 1
) -> Contender:
    """Starts `opt` on `params`, and calls `step` with each of `inputs` in turn."""
    return jitted(lambda carry, x: step(carry[0], x, carry[1]), (params, opt.init(params)), inputs, steps)


def race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, float]:
    """Returns the median seconds a step. Contenders take turns, so that drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            warm = time.perf_counter() + _WARM_UP_SECONDS
            while time.perf_counter() < warm:
                contender.run()
            start = time.perf_counter()
            contender.run()
            samples[name].append((time.perf_counter() - start) / contender.steps)
    return {name: statistics.median(times) for name, times in samples.items()}


def report(
    title: str, contenders: Mapping[str, Contender], rounds: int, useful_bytes: int | None = None
) -> None:
    """Races the contenders and prints a table. The first is ours; GB/s counts `useful_bytes` for each."""
    seconds = race(contenders, rounds)
    ours = next(iter(seconds.values()))
    print(f"\n### {title}\n")
    print(f"| | ms a step | ours / this | GB/s | compile, s | temporaries, MB |\n|{' --- |' * 6}")
    for name, contender in contenders.items():
        cells = [
            name,
            f"{seconds[name] * 1e3:.3g}",
            f"{ours / seconds[name]:.2f}",
            "" if useful_bytes is None else f"{useful_bytes / seconds[name] / 1e9:.1f}",
            "" if contender.compile_seconds is None else f"{contender.compile_seconds:.1f}",
            "" if contender.temporary_bytes is None else f"{contender.temporary_bytes / 1e6:.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
