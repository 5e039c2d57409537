"""Stepping copies of a torch optimizer and of the port's in float64, with made-up weights and gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from functional_optim.base.dtypes import is_inexact
from functional_optim.base.paths import flatten
from functional_optim.base.types import PyTree
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.state import State
from functional_optim.interop.state.param_groups import TorchGroup
from functional_optim.interop.tensors import is_tensor, to_numpy
from functional_optim.interop.torch_types import LiveOptimizer, Tensor
from functional_optim.testing.jax_port import take_step
from functional_optim.testing.jitter import Jitter
from functional_optim.testing.precision import in_full_precision, is_array
from functional_optim.testing.rounding import magnitude
from functional_optim.testing.snapshot import widened
from functional_optim.testing.torch_operations import handled_by, tensors_in
from functional_optim.testing.torch_run import copy_of


def _is_schedule(node: object) -> bool:
    """Whether a state has a `count` that schedules follow. optax keeps nothing else in such a state."""
    return isinstance(node, State) or getattr(node, "_fields", None) == ("count",)


def _with_counts(state: PyTree, function: Callable[[Any], Any]) -> PyTree:
    def changed(node: Any) -> Any:
        return node._replace(count=function(node.count)) if _is_schedule(node) else node

    return jax.tree.map(changed, state, is_leaf=_is_schedule)


def _windows(state: PyTree) -> list[optax.MultiStepsState]:
    def is_window(node: object) -> bool:
        return isinstance(node, optax.MultiStepsState)

    return list(filter(is_window, jax.tree.leaves(state, is_window)))


class PortOptimizer(NamedTuple):
    """The port's optimizer, with the tree that it trains and its state."""

    params: PyTree
    opt: Optimizer | optax.GradientTransformation
    state: PyTree

    def earlier(self) -> PortOptimizer:
        """With its schedules put back to where its last step found them."""
        return self._replace(state=_with_counts(self.state, lambda count: jnp.maximum(count - 1, 0)))

    def schedule_counts(self) -> list[int]:
        """Where each of its schedules stands."""
        return [int(node.count) for node in jax.tree.leaves(self.state, _is_schedule) if _is_schedule(node)]

    def accumulates(self) -> bool:
        """Whether it steps only once for several gradients, as `optax.MultiSteps` does."""
        return bool(_windows(self.state))

    def settings(self) -> Hashable:
        """What may change an optax transformation's options: its schedules, and injected numbers."""
        if isinstance(self.state, State):
            return ()  # the options of ours are known by name
        scalars = (leaf for leaf in jax.tree.leaves(self.state) if is_array(leaf) and not leaf.ndim)
        return *self.schedule_counts(), *(leaf.item() for leaf in scalars if is_inexact(leaf))


class Trained(NamedTuple):
    """A parameter that both optimizers have just stepped.

    Attributes:
        path: What the report calls it.
        read: Gives its values in torch's layout, from the leaves of a tree like the port's parameters.
        allowed: The distance that counted as rounding in that step.
        moved: How far the step moved it.
        group: Its group in torch, as that step found it.
        options: Those of the port's options for it that have another value there, or `None` if the two
            cannot be paired by name.
    """

    path: str
    tensor: Tensor
    read: Callable[[Mapping[str, Any]], np.ndarray]
    allowed: float
    moved: float
    group: TorchGroup
    options: Mapping[str, Any] | None


class Trial(NamedTuple):
    """One side's update of each parameter, and the arrays that its state then holds."""

    updates: list[np.ndarray]
    slots: list[np.ndarray]

    def size(self, index: int) -> float:
        """The size of one parameter's update."""
        return magnitude(self.updates[index])


class TrialSteps:
    """Each step starts from `growth` times the parameters, with the gradient `size * sign(parameter)`.

    It has the last real step's options, or with `is_next` the next one's. `afresh` clears the moments.

    Args:
        step: `compiled_step` of the port's optimizer.
    """

    def __init__(
        self,
        optimizer: LiveOptimizer,
        port: PortOptimizer,
        step: Callable[..., Any],
        trained: Sequence[Trained],
    ) -> None:
        self.optimizer, self.port, self.trained = optimizer, port, trained
        self._step = step

    def in_torch(
        self,
        growth: float,
        size: float,
        afresh: bool = False,
        is_next: bool = False,
        options: Mapping[str, Any] | None = None,
        jitter: Jitter | None = None,
    ) -> Trial:
        """A step of torch's optimizer, in which `options` replace those of every group."""
        import torch

        def prepared(slot: Any) -> Any:
            if not is_tensor(slot) or not (slot.is_floating_point() or slot.is_complex()):
                return slot
            wide = slot.to(torch.promote_types(slot.dtype, torch.float64))
            return 0 * wide if afresh and slot.ndim else wide

        optimizer, tensors = copy_of((self.optimizer, [each.tensor for each in self.trained]))
        last = {id(tensor): each.group.options for tensor, each in zip(tensors, self.trained, strict=True)}
        for group in optimizer.param_groups:
            params = group["params"]
            if not is_next:
                group.update(next((last[id(param)] for param in params if id(param) in last), {}))
            group.update(options or {}, params=params)
            for param in params:
                wide = param.data.to(torch.promote_types(param.dtype, torch.float64))
                signs = wide.sgn() + (wide == 0)
                param.grad, param.data = None, growth * wide
                param.grad = size * signs if param.requires_grad else None
        for entry in optimizer.state.values():
            for name in entry.keys() - {"step"}:
                entry[name] = jax.tree.map(prepared, entry[name])
        before = [to_numpy(tensor) for tensor in tensors]
        with handled_by(jitter):
            optimizer.step()
        updates = [to_numpy(tensor) - old for tensor, old in zip(tensors, before, strict=True)]
        slots = tensors_in([optimizer.state.get(tensor) for tensor in tensors])
        return Trial(updates, [to_numpy(slot) for slot in slots if slot.ndim])

    def in_port(self, growth: float, size: float, afresh: bool = False, is_next: bool = False) -> Trial:
        """A step of the port's optimizer."""

        def scaled(tree: PyTree, function: Callable[[np.ndarray], np.ndarray]) -> PyTree:
            return jax.tree.map(lambda x: function(widened(x)) if is_array(x) and is_inexact(x) else x, tree)

        port = self.port if is_next else self.port.earlier()
        params = scaled(port.params, lambda x: growth * x)
        grads = scaled(port.params, lambda x: size * (np.sign(x) + (x == 0)))
        state = scaled(in_full_precision(port.state), lambda x: 0 * x if afresh and x.ndim else x)
        if not isinstance(state, State):  # from an int32, optax computes its schedules in float32
            state = _with_counts(state, np.int64)
        # MultiSteps keeps a float32 sum in one branch of a cond, so it cannot be compiled for float64.
        with jax.enable_x64(True), jax.disable_jit(port.accumulates()):
            stepped, state = self._step(params, grads, state)
            while any(window.mini_step for window in _windows(state)):
                stepped, state = self._step(params, grads, state)
        old, new = flatten(params).by_path(), flatten(stepped).by_path()
        updates = [each.read(new) - each.read(old) for each in self.trained]
        slots = [x for x in jax.tree.leaves(state) if is_array(x) and is_inexact(x) and x.ndim]
        return Trial(updates, [np.asarray(slot) for slot in slots])


def compiled_step(opt: Optimizer | optax.GradientTransformation) -> Callable[..., Any]:
    """`take_step` of one optimizer."""
    return jax.jit(functools.partial(take_step, opt))
