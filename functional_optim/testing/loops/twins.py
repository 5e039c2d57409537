"""The runs of the torch loop: the reference, and others that repeat it from a tape of the port's values."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from functional_optim.interop.torch_types import Module
from functional_optim.testing.jitter import Jitter
from functional_optim.testing.loops.draws import Draw
from functional_optim.testing.loops.running import Globals, TorchLoop, Yielded
from functional_optim.testing.loops.torch_values import TorchValues, Values
from functional_optim.testing.modules.recording import Change, Recording
from functional_optim.testing.torch_operations import Handler


class Taped(NamedTuple):
    """What torch drew in one step, and the state that the port had after it."""

    draws: list[Draw]
    state: Values


class Tape:
    """The steps so far. They are kept in a temporary file, so that memory does not grow with their number."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._starts: list[int] = []

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, step: int) -> Taped:
        self._file.seek(self._starts[step])
        return pickle.load(self._file)

    def append(self, taped: Taped) -> None:
        """Adds the next step."""
        self._starts.append(self._file.seek(0, 2))
        pickle.dump(taped, self._file)


class Follower:
    """A run of the torch loop that starts each step from the port's state.

    Attributes:
        values: What it yielded last.
        modules: All that it has yielded so far, with their names.
    """

    def __init__(self, loop: TorchLoop, tape: Tape, jitter: Jitter | None) -> None:
        self.loop, self.jitter, self._tape = loop, jitter, tape
        self.values = TorchValues({})
        self._has_followed = True
        self.modules: dict[Module, str] = {}

    def catch_up(self, observe: Callable[[Follower], object] = lambda run: None) -> None:
        """Repeats the steps of the tape that it has not taken, and calls `observe` after each."""
        while self.loop.steps_taken < len(self._tape) - 1:
            self._step(self._tape[self.loop.steps_taken + 1].draws, None)
            observe(self)
        self._follow()

    def step(self, draws: Iterable[Draw] = (), watcher: Handler | None = None) -> bool:
        """Takes the step that comes after the tape's last. Returns whether the loop has yielded again."""
        self.catch_up()
        return self._step(draws, watcher)

    def _follow(self) -> None:
        if not self._has_followed:
            self.values.follow(self._tape[self.loop.steps_taken].state)
            self._has_followed = True

    def _step(self, draws: Iterable[Draw], watcher: Handler | None) -> bool:
        self._follow()
        yielded = self.loop.step(self.jitter, watcher, draws if self.jitter else ())
        self.values, self._has_followed = TorchValues(yielded or {}), False
        self.modules = self.values.modules() | self.modules
        return yielded is not None


class TorchLoops:
    """Starts runs of the torch loop as they are needed. `stack` closes them.

    Attributes:
        is_biased: Whether BatchNorm keeps the biased variance in the runs that start from now on.
    """

    def __init__(self, function: Callable[[], Iterable[Yielded]], stack: contextlib.ExitStack) -> None:
        self._function, self._stack = function, stack
        self.globals, self.tape, self.is_biased = Globals(), Tape(stack), False
        self._twins: dict[int, Follower | None] = {}

    @contextlib.contextmanager
    def passing(self, jitter: Jitter | None = None) -> Iterator[Follower]:
        """A run that is closed again."""
        with contextlib.closing(TorchLoop(self._function, self.globals, self.is_biased)) as loop:
            yield Follower(loop, self.tape, jitter)

    def follower(self, jitter: Jitter | None = None) -> Follower:
        """A run that lasts."""
        return self._stack.enter_context(self.passing(jitter))

    def start(self) -> Yielded:
        """The first yield of a run that goes no further, for the port to start from."""
        yielded = self.follower().loop.step()
        if yielded is None:
            raise ValueError(
                "torch_loop yielded nothing; expected its starting values, and then each step's."
            )
        return yielded

    def twin(self, seed: int, draws: list[Draw]) -> Follower | None:
        """A jittered run that has just taken the current step, or `None` if its jitter has derailed it."""
        if seed not in self._twins:
            self._twins[seed] = self.follower(Jitter(seed))
        twin = self._twins[seed]
        try:
            if twin is not None and twin.loop.steps_taken < len(self.tape) and not twin.step(draws):
                self._twins[seed] = None
        except Exception:  # as when a threshold gives it other shapes. Without it, the tolerance is no wider.
            self._twins[seed] = None
        return self._twins[seed]

    def forget_twins(self) -> None:
        """Makes the twins start anew."""
        self._twins.clear()

    def record(self, draws: list[Draw], jitter: Jitter | None, change: Change | None = None) -> Recording:
        """Repeats the current step in a new run, and records its values."""
        with self.passing() as run:
            run.catch_up()
            recording = Recording(run.modules, change)
            with recording.hooked():
                run.loop.step(jitter, recording, draws)
        return recording
