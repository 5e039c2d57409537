"""Running the JAX loop with torch's draws, and running it again to look inside one step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from functional_optim.base.dtypes import is_inexact
from functional_optim.jax_compat.stepping import Stepper, Watcher
from functional_optim.testing.loops.draws import Draw
from functional_optim.testing.loops.jax_random import replaying
from functional_optim.testing.loops.replay import Replay, Turns
from functional_optim.testing.loops.running import Loop, Yielded
from functional_optim.testing.loops.twins import TorchLoops


class Port:
    """One run of the JAX loop.

    Attributes:
        start: What it was called with: the first yield of a run of the torch loop.
    """

    def __init__(
        self, function: Callable[[Yielded], Iterable[Yielded]], loops: TorchLoops, turns: Turns
    ) -> None:
        self._function, self._loops, self._turns = function, loops, turns
        self.start, self.replay = loops.start(), Replay(turns)
        self._loop = Loop("jax_loop", functools.partial(function, self.start), loops.globals)
        self._has_started = False

    def step(self, draws: Sequence[Draw]) -> Yielded | None:
        """Runs to the next yield. What it draws before the first, to initialize a model, is its own."""
        self.replay.begin_step(draws if self._has_started else None)
        self._has_started = True
        with replaying(self.replay):
            return self._loop.advance()

    def close(self) -> None:
        """Ends the run."""
        self._loop.close()

    def _repeat(
        self,
        draws: Sequence[Sequence[Draw]],
        stepper: Stepper | None = None,
        read: Callable[[Any], object] | None = None,
    ) -> None:
        """Takes a step of a new run for each of `draws`. The last is watched: see `Watcher`."""
        watcher = Watcher()
        # NNX lets an object change only under the trace that it was made in, so one trace covers the whole
        # run.
        with contextlib.closing(Port(self._function, self._loops, self._turns)) as port, watcher.watching():
            for earlier in draws[:-1]:
                port.step(earlier)
            watcher.stepper, watcher.read = stepper, read
            port.step(draws[-1])

    def run_through(self, draws: Sequence[Sequence[Draw]], stepper: Stepper) -> None:
        """Repeats the steps that draw `draws`, and runs the last through `stepper`."""
        self._repeat(draws, stepper=stepper)

    def reads(self, draws: Sequence[Sequence[Draw]]) -> list[np.ndarray]:
        """The floating-point arrays that the last of those steps computes with."""
        arrays: list[np.ndarray] = []

        def keep(value: Any) -> None:
            if hasattr(value, "dtype") and is_inexact(value):
                arrays.append(np.array(value))

        self._repeat(draws, read=keep)
        return arrays
