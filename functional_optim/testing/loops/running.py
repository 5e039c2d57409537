"""Running several copies of a user's loop in turn, each as if it were alone in the process."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from functional_optim.base.messages import describe
from functional_optim.interop.state.param_groups import TorchGroup
from functional_optim.interop.torch_types import LiveOptimizer, Module, Tensor
from functional_optim.interop.weights import class_names
from functional_optim.testing.buffers import momentum_of
from functional_optim.testing.loops.draws import Draw, TorchDraws
from functional_optim.testing.torch_operations import Handler, handled_by

Yielded: TypeAlias = Mapping[str, Any]


class Globals:
    """The global generators, and the settings of torch's that a loop may hold across a yield."""

    def __init__(self) -> None:
        import torch

        partial = functools.partial
        self._restorers: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(torch.set_default_dtype, torch.get_default_dtype()),
            partial(torch.set_grad_enabled, torch.is_grad_enabled()),
        ]
        for device in ("cpu", "cuda"):
            self._restorers.append(
                partial(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            )
            self._restorers.append(
                partial(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            )
        if torch.cuda.is_available():
            self._restorers.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))

    def restore(self) -> None:
        """Puts them back as they were when this was made."""
        for restorer in self._restorers:
            restorer()


class Loop:
    """One run of a loop, with global generators of its own, which start as `start` has them."""

    def __init__(self, name: str, function: Callable[[], Iterable[Yielded]], start: Globals) -> None:
        self._name, self._function, self._globals = name, function, start
        self._iterator: Iterator[Yielded] | None = None

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        outside = Globals()
        self._globals.restore()
        try:
            yield
        finally:
            self._globals = Globals()
            outside.restore()

    def advance(self) -> Yielded | None:
        """Runs to the next yield. Returns `None` at the end."""
        with self._alone():
            if self._iterator is None:
                result = self._function()
                if not isinstance(result, Iterator):
                    raise TypeError(f"{self._name} returned {describe(result)}; expected a generator.")
                self._iterator = result
            try:
                values = next(self._iterator)
            except StopIteration:
                return None
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise TypeError(
                f"{self._name} yielded {describe(values)}; expected a dict of names, such as "
                "{'loss': loss, 'model': model}."
            )
        return values

    def variables(self) -> dict[str, Any]:
        """The local variables of the generator, and of those that it delegates to."""
        variables, generator = {}, self._iterator
        while (frame := getattr(generator, "gi_frame", None)) is not None:
            variables.update(frame.f_locals)
            generator = getattr(generator, "gi_yieldfrom", None)
        return variables

    def close(self) -> None:
        """Leaves the loop's `with` blocks, which would otherwise change torch's settings at a later time."""
        with self._alone():
            getattr(self._iterator, "close", lambda: None)()


class OptimizerStep(NamedTuple):
    """One call of a torch optimizer's `step`.

    Attributes:
        groups: A copy of the group of each parameter that had a gradient, under the parameter's `id`.
        held: All its parameters at that time. The loop may replace one before it yields.
    """

    optimizer: LiveOptimizer
    groups: dict[int, TorchGroup]
    held: list[Tensor]


class TorchLoop(Loop):
    """A run of the torch loop. The attributes describe the last step, which is what ran up to the last yield.

    Args:
        is_biased: Whether to make BatchNorm keep the biased variance, as Flax does.

    Attributes:
        gradients: The last gradient of each parameter that was stepped, under the parameter's `id`.
        called: The modules that ran, each with the number of its calls.
    """

    def __init__(
        self, function: Callable[[], Iterable[Yielded]], start: Globals, is_biased: bool = False
    ) -> None:
        super().__init__("torch_loop", function, start)
        self._is_biased = is_biased
        self._variances: dict[Module, Tensor] = {}
        self.steps_taken = -1
        self.draws: list[Draw] = []
        self.optimizer_steps: list[OptimizerStep] = []
        self.gradients: dict[int, Tensor] = {}
        self.called: dict[Module, int] = {}

    def step(
        self, jitter: Handler | None = None, watcher: Handler | None = None, forced: Iterable[Draw] = ()
    ) -> Yielded | None:
        """`advance`, with the operations of all but the start going through the handlers."""
        from torch.nn.modules import module
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        self.steps_taken += 1
        self.optimizer_steps, self.gradients, self.called = [], {}, {}
        draws = TorchDraws(list(forced))
        with contextlib.ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(module.register_module_forward_pre_hook(self._before_call))
            stack.enter_context(module.register_module_forward_hook(self._after_call))
            stack.enter_context(handled_by(jitter, draws, watcher) if self.steps_taken else handled_by())
            values = self.advance()
        self.draws = draws.draws
        return values

    def _before_step(self, optimizer: LiveOptimizer, args: object, kwargs: object) -> None:
        groups = {}
        for options in optimizer.param_groups:
            group = TorchGroup(optimizer, copy.deepcopy({**options, "params": None}))
            for param in options["params"]:
                if param.grad is None:
                    continue
                groups[id(param)] = group
                self.gradients[id(param)] = param.grad.detach().clone()
        self.optimizer_steps.append(OptimizerStep(optimizer, groups, parameters_of(optimizer)))

    def _before_call(self, layer: Module, inputs: object) -> None:
        self.called[layer] = self.called.get(layer, 0) + 1
        if self._is_biased and is_tracking(layer):
            self._variances[layer] = layer.running_var.clone()

    def _after_call(self, layer: Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if (old := self._variances.pop(layer, None)) is not None:
            taken_in = layer.running_var - (1 - momentum_of(layer)) * old
            layer.running_var.data.sub_(taken_in * layer.num_features / output.numel())


def parameters_of(optimizer: LiveOptimizer) -> list[Tensor]:
    """Those of all its groups."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def is_tracking(layer: Module) -> bool:
    """Whether it is a BatchNorm that updates its running statistics."""
    return "_BatchNorm" in class_names(layer) and layer.training and layer.running_var is not None
