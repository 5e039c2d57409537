"""Repeating a step of the torch loop with a factor on some gradients, to see if the port has that factor."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from functional_optim.interop.tensors import to_numpy
from functional_optim.interop.torch_types import LiveOptimizer, Tensor
from functional_optim.testing.loops.draws import Draw
from functional_optim.testing.loops.measuring import values_of
from functional_optim.testing.loops.running import parameters_of
from functional_optim.testing.loops.torch_values import Values
from functional_optim.testing.loops.twins import Follower, TorchLoops
from functional_optim.testing.snapshot import widened
from functional_optim.testing.torch_operations import tensors_in


class Accumulated(NamedTuple):
    """What each backward pass has added to a gradient, and its norm after the last, before any clipping."""

    passes: tuple[np.ndarray, ...]
    norm: float


class Rescaled(NamedTuple):
    """The repeated step.

    Attributes:
        values: What it has yielded.
        accumulated: For each parameter that it has stepped, how the gradient came about.
        numbers: The lone floats that it has computed, among which is any norm that it clips by.
    """

    values: Values
    accumulated: dict[str, Accumulated]
    numbers: list[float]


def rescaled_step(loops: TorchLoops, draws: list[Draw], paths: Collection[str], factor: float) -> Rescaled:
    """Repeats the current step. The gradients of `paths` get `factor` as they enter their optimizer."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    probe = _Probe(paths, factor)
    with loops.passing() as run:
        run.catch_up(probe.watch)  # the sum may have begun before the last yield
        with register_optimizer_step_pre_hook(probe.before_step):
            run.step(draws, probe)
        return Rescaled(values_of(run), probe.stepped, probe.numbers)


class _Probe:
    """Hooks for the parameters and the optimizers, and a handler of torch's operations."""

    def __init__(self, paths: Collection[str], factor: float) -> None:
        self._scaled, self._factor = paths, factor
        self._paths: dict[Tensor, str] = {}
        self._incoming: dict[Tensor, np.ndarray] = {}
        self._sums: dict[Tensor, Accumulated] = {}
        self.stepped: dict[str, Accumulated] = {}
        self.numbers: list[float] = []

    def watch(self, run: Follower) -> None:
        for (kind, path, _), param in run.values.tensors.items():
            if kind != "update" or param in self._paths:
                continue
            self._paths[param] = path
            if param.requires_grad:
                param.register_hook(lambda gradient, param=param: self._before_pass(param, gradient))
                param.register_post_accumulate_grad_hook(self._after_pass)

    def _before_pass(self, param: Tensor, gradient: Tensor) -> None:
        self._incoming[param] = to_numpy(gradient)
        if param.grad is None or not to_numpy(param.grad).any():
            self._sums.pop(param, None)

    def _after_pass(self, param: Tensor) -> None:
        earlier = self._sums[param].passes if param in self._sums else ()
        self._sums[param] = Accumulated((*earlier, self._incoming[param]), norm_of(to_numpy(param.grad)))

    def before_step(self, optimizer: LiveOptimizer, args: object, kwargs: object) -> None:
        for param in parameters_of(optimizer):
            if param.grad is None or param not in self._paths:
                continue
            path = self._paths[param]
            gradient = to_numpy(param.grad)
            assigned = Accumulated((gradient,), norm_of(gradient))  # by a loop that sets `grad` itself
            self.stepped[path] = self._sums.get(param, assigned)
            if path in self._scaled:
                param.grad = self._factor * param.grad

    def __call__(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operation(*args, **kwargs)
        self.numbers += [x.item() for x in tensors_in(result) if x.numel() == 1 and x.is_floating_point()]
        return result


def norm_of(array: np.ndarray) -> float:
    """The Euclidean norm of all its elements."""
    return float(np.linalg.norm(widened(array).ravel()))
