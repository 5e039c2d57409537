"""Timing contenders side by side, and printing them as ratios."""

import dataclasses
import itertools
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import optax

from benchmarks.steps import Step

# Each turn starts with untimed steps, as in a training loop. After another contender's turn, a short step
# takes several calls to reach its usual time, while threads wake and the caches refill.
_WARM_UP_SECONDS = 0.04


@dataclasses.dataclass
class Contender:
    """Something to time. `run` queues `steps` steps, and `wait` takes its result and waits for the device."""

    run: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready
    steps: int = 1
    compile_seconds: float | None = None
    temporary_bytes: int | None = None


Builders = Mapping[str, Callable[[], Contender]]
"""What makes each contender, so that one which cannot be made does not stop the others."""


class Timing(NamedTuple):
    """Median seconds a step: in all, and until the host had queued it."""

    seconds: float
    host_seconds: float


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

    def run() -> Any:
        nonlocal carry
        carry = compiled(carry, next(supply))
        return carry

    temporaries = compiled.memory_analysis().temp_size_in_bytes
    return Contender(run, steps=steps, compile_seconds=seconds, temporary_bytes=temporaries)


def stepping(
    opt: optax.GradientTransformation, step: Step, params: Any, *inputs: Any, steps: int = 1
) -> Contender:
    """Starts `opt` on `params`, and calls `step` with each of `inputs` in turn."""
    return jitted(lambda carry, x: step(carry[0], x, carry[1]), (params, opt.init(params)), inputs, steps)


def calls_per_wait() -> int:
    """How many calls a turn queues, so that the host prepares each while the device runs the one before.

    With a wait after each call, the time would be the host's plus the device's. A CPU's steps are long, so a
    few calls are enough there.
    """
    return 4 if jax.default_backend() == "cpu" else 25


def _turn(contender: Contender, calls: int) -> Timing:
    warm = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < warm:
        contender.wait(contender.run())
    start = time.perf_counter()
    for _ in range(calls):
        result = contender.run()
    queued = time.perf_counter()
    contender.wait(result)
    steps = calls * contender.steps
    return Timing((time.perf_counter() - start) / steps, (queued - start) / steps)


def race(
    contenders: Mapping[str, Contender], rounds: int, calls: int | None = None
) -> tuple[dict[str, Timing], dict[str, Exception]]:
    """Returns the timings, and the error of each contender that failed.

    Contenders take turns, so that drift hits all alike. Each queues the same number of calls in a turn.
    """
    samples: dict[str, list[Timing]] = {name: [] for name in contenders}
    errors = {}
    for _ in range(rounds):
        for name in list(samples):
            try:
                samples[name].append(_turn(contenders[name], calls or calls_per_wait()))
            except Exception as error:
                errors[name] = error
                del samples[name]
    medians = {name: Timing(*map(statistics.median, zip(*own, strict=True))) for name, own in samples.items()}
    return medians, errors


def seconds_of(
    contenders: Mapping[str, Contender], rounds: int, calls: int | None = None
) -> dict[str, float]:
    """The median seconds a step, for a result that needs every contender."""
    timings, errors = race(contenders, rounds, calls)
    if errors:
        raise ExceptionGroup(f"These contenders failed: {', '.join(errors)}", list(errors.values()))
    return {name: timing.seconds for name, timing in timings.items()}


def report(title: str, builders: Builders, rounds: int, useful_bytes: int | None = None) -> bool:
    """Races the contenders, prints a table and any errors, and returns whether all of them ran.

    The first contender is ours. GB/s counts `useful_bytes` for each.
    """
    print(f"\n### {title}\n", flush=True)
    contenders, errors = {}, {}
    for name, build in builders.items():
        try:
            contenders[name] = build()
        except Exception as error:
            errors[name] = error
    timings, late_errors = race(contenders, rounds)
    errors |= late_errors
    ours = timings.get(next(iter(builders)))
    print("| | ms a step | ours / this | host, ms | GB/s | compile, s | temporaries, MB |")
    print(f"|{' --- |' * 7}")
    for name in builders:
        cells = ["failed"] if name in errors else _cells(contenders[name], timings[name], ours, useful_bytes)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for name, error in errors.items():
        print(f"\nFAILED: {name}\n\n```\n{''.join(traceback.format_exception(error))}```", flush=True)
    return not errors


def _cells(contender: Contender, timing: Timing, ours: Timing | None, useful_bytes: int | None) -> list[str]:
    return [
        f"{timing.seconds * 1e3:.3g}",
        "" if ours is None else f"{ours.seconds / timing.seconds:.2f}",
        f"{timing.host_seconds * 1e3:.3g}",
        "" if useful_bytes is None else f"{useful_bytes / timing.seconds / 1e9:.1f}",
        "" if contender.compile_seconds is None else f"{contender.compile_seconds:.1f}",
        "" if contender.temporary_bytes is None else f"{contender.temporary_bytes / 1e6:.1f}",
    ]
