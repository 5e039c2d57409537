"""Trial steps in float64, which show options whose effect on a real step is smaller than its rounding.

They are for optimizers whose options cannot be compared by name: optax's, and a recipe's own class in torch.
A loop may make up for a difference between the two optimizers, say by decaying the weights itself. So a
difference counts only if it is too small for the real step, which agreed, to have shown it.
"""

from __future__ import annotations

import functools
import math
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
from functional_optim.testing.jax_port import adam_moments, take_step
from functional_optim.testing.jitter import Jitter
from functional_optim.testing.options import in_words, is_own_class
from functional_optim.testing.precision import in_full_precision, is_array
from functional_optim.testing.rounding import MARGIN, distance, magnitude
from functional_optim.testing.snapshot import widened
from functional_optim.testing.torch_operations import handled_by
from functional_optim.testing.torch_run import copy_of

_GRADIENT = 1e-4  # too small to be clipped
_TINY_GRADIENT = 1e-8  # as small as the usual epsilons
_GROWTH = 1024  # of the weights, so that their decay outweighs the rest of the step
_SHARE = 0.05  # by which two estimates must differ
_SIZE_SHARE = 1e-3  # the same for the size of an update, which needs no estimate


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

    def settings(self) -> Hashable:
        """What may change an optax transformation's options: its schedules, and injected numbers."""
        if isinstance(self.state, State):
            return ()  # the options of ours are known by name
        scalars = (leaf for leaf in jax.tree.leaves(self.state) if is_array(leaf) and not leaf.ndim)
        return *self.schedule_counts(), *(leaf.item() for leaf in scalars if is_inexact(leaf))


class Trained(NamedTuple):
    """A parameter that both optimizers have just stepped, with the same result.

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


class OtherOptions(NamedTuple):
    """A parameter whose options differ, and a sentence on how they do."""

    path: str
    text: str


class OptionCheck:
    """Compares the options of each torch optimizer with the port's, after a step whose results agreed.

    Args:
        rtol: A further relative difference that the user accepts.

    Attributes:
        obstacles: Why trial steps failed, under the name of the class of each optimizer for which they did.
    """

    def __init__(self, rtol: float) -> None:
        self.obstacles: dict[str, str] = {}
        self._rtol = rtol
        self._tried: dict[str, Hashable] = {}
        self._compiled: dict[int, Callable[..., Any]] = {}

    def difference(
        self, optimizer: LiveOptimizer, port: PortOptimizer, trained: Sequence[Trained]
    ) -> OtherOptions | None:
        """The first of `trained` whose options differ, by name or in a trial."""
        is_own = is_own_class(optimizer)
        untried, settings = [], port.settings()
        for each in trained:
            if not is_own and each.options is not None:  # the names settle it
                if each.options:
                    return OtherOptions(each.path, in_words(each.options, each.group))
                continue
            # A trial holds until either side's options change, unless the weight is zero or has not moved.
            options = settings, repr({**each.group.options, "params": None}), repr(each.options)
            if self._tried.get(each.path) != options:
                untried.append(each)
                self._tried[each.path] = options if each.moved and each.tensor.any() else None
        if not untried:
            return None
        step = self._compiled.setdefault(id(port.opt), jax.jit(functools.partial(take_step, port.opt)))
        try:
            return _Trials(optimizer, port, step, untried, self._rtol).difference()
        except Exception as error:  # a class of the user's may depend on its dtype or on a closure
            self.obstacles[type(optimizer).__name__] = repr(error)
            return None


class _Trial(NamedTuple):
    """One side's update of each parameter, and Adam's first moment if there is one."""

    updates: list[np.ndarray]
    moments: list[np.ndarray | None]

    def size(self, index: int) -> float:
        """The size of one parameter's update."""
        return magnitude(self.updates[index])


class _Trials:
    """Steps copies of a torch optimizer and of the port's, with the gradient `size * sign(parameter)`."""

    def __init__(
        self,
        optimizer: LiveOptimizer,
        port: PortOptimizer,
        step: Callable[..., Any],
        trained: Sequence[Trained],
        rtol: float,
    ) -> None:
        self._optimizer, self._ours, self._step = optimizer, port, step
        self._trained, self._rtol = trained, rtol

    def difference(self) -> OtherOptions | None:
        for trial in (self._of_names, self._of_decay, self._of_epsilon, self._of_size):
            if (other := trial()) is not None:
                return other
        return None

    def _torch(
        self,
        growth: float,
        size: float,
        afresh: bool = False,
        is_next: bool = False,
        options: Mapping[str, Any] | None = None,
        jitter: Jitter | None = None,
    ) -> _Trial:
        """With the options of the last step, or else of the next. `afresh` clears the moments."""
        import torch

        optimizer, tensors = copy_of((self._optimizer, [each.tensor for each in self._trained]))
        last = {id(tensor): each.group.options for tensor, each in zip(tensors, self._trained, strict=True)}
        for group in optimizer.param_groups:
            used = next((last[id(param)] for param in group["params"] if id(param) in last), {})
            params = group["params"]
            if not is_next:
                group.update(used)
            group.update(options or {}, params=params)
            for param in group["params"]:
                wide = torch.complex128 if param.is_complex() else torch.float64
                signs = param.data.to(wide).sgn() + (param.data == 0)
                param.grad, param.data = None, param.data.to(wide) * growth
                param.grad = size * signs if param.requires_grad else None
        for entry in optimizer.state.values():
            for name, slot in entry.items():
                if is_tensor(slot) and slot.is_floating_point() and name != "step":
                    entry[name] = slot.double() * (0 if afresh and slot.ndim else 1)
        before = [to_numpy(tensor) for tensor in tensors]
        with handled_by(jitter):
            optimizer.step()
        moments = [optimizer.state.get(tensor, {}).get("exp_avg") for tensor in tensors]
        return _Trial(
            [to_numpy(tensor) - old for tensor, old in zip(tensors, before, strict=True)],
            [None if moment is None else to_numpy(moment) for moment in moments],
        )

    def _port(self, growth: float, size: float, afresh: bool = False, is_next: bool = False) -> _Trial:
        def scaled(tree: PyTree, function: Callable[[np.ndarray], np.ndarray]) -> PyTree:
            return jax.tree.map(lambda x: function(widened(x)) if is_array(x) and is_inexact(x) else x, tree)

        port = self._ours if is_next else self._ours.earlier()
        params = scaled(port.params, lambda x: growth * x)
        grads = scaled(port.params, lambda x: size * (np.sign(x) + (x == 0)))
        state = scaled(in_full_precision(port.state), lambda x: 0 * x if afresh and x.ndim else x)
        if not isinstance(state, State):  # from an int32, optax computes its schedules in float32
            state = _with_counts(state, np.int64)
        # MultiSteps keeps a float32 sum in one branch of a cond, so it cannot be compiled for float64.
        with jax.enable_x64(True), jax.disable_jit(bool(_windows(state))):
            stepped, state = self._step(params, grads, state)
            while any(window.mini_step for window in _windows(state)):
                stepped, state = self._step(params, grads, state)
        old, new = flatten(params).by_path(), flatten(stepped).by_path()
        first = adam_moments(state).get("exp_avg", {})
        return _Trial(
            [each.read(new) - each.read(old) for each in self._trained],
            [each.read(first) if first.keys() >= old.keys() else None for each in self._trained],
        )

    def _of_decay(self) -> OtherOptions | None:
        our_plain, our_grown = self._port(1, _GRADIENT), self._port(_GROWTH, _GRADIENT)
        their_plain, their_grown = self._torch(1, _GRADIENT), self._torch(_GROWTH, _GRADIENT)
        for index, each in enumerate(self._trained):
            weight = widened(to_numpy(each.tensor))
            ours = _decay(weight, our_plain.updates[index], our_grown.updates[index])
            theirs = _decay(weight, their_plain.updates[index], their_grown.updates[index])
            if ours is None or theirs is None:
                continue
            gap = abs(ours.share - theirs.share)
            is_within_error = gap <= 5 * (ours.error + theirs.error) + 1e-14
            would_have_shown = gap * magnitude(weight) > 2 * each.allowed
            if is_within_error or would_have_shown or not _differ(ours.share, theirs.share):
                continue
            # A rate that the loop sets between the steps scales both parts of an update alike.
            if _differ(ours.share / ours.rest, theirs.share / theirs.rest):
                text = (
                    f"weight_decay differs: in a trial step in float64, the port shrinks the weight by "
                    f"{_shown(ours)} of itself, and torch by {_shown(theirs)}."
                )
                return OtherOptions(each.path, text)
        return None

    def _of_epsilon(self) -> OtherOptions | None:
        """Adam's epsilon, which shortens the step of a gradient that is as small as itself."""
        if not adam_moments(self._ours.state):
            return None
        our_tiny, our_usual = (
            self._port(0, _TINY_GRADIENT, afresh=True),
            self._port(0, _GRADIENT, afresh=True),
        )
        their_tiny = self._torch(0, _TINY_GRADIENT, afresh=True)
        their_usual = self._torch(0, _GRADIENT, afresh=True)
        for index, each in enumerate(self._trained):
            our_moment, their_moment = our_tiny.moments[index], their_tiny.moments[index]
            if our_moment is None or their_moment is None:
                continue
            if _differ(magnitude(our_moment), magnitude(their_moment)):
                continue  # the gradient is scaled on its way to one of them
            if not our_usual.size(index) or not their_usual.size(index):
                continue
            ours = our_tiny.size(index) / our_usual.size(index)
            theirs = their_tiny.size(index) / their_usual.size(index)
            if _differ(ours, theirs):
                text = (
                    f"eps differs: in a trial step, a gradient of {_TINY_GRADIENT} gives the port "
                    f"{ours:.2g} of the update that {_GRADIENT} gives, and torch {theirs:.2g}."
                )
                return OtherOptions(each.path, text)
        return None

    def _of_size(self) -> OtherOptions | None:
        """The size of an update, where the real step is too near the weight's last bits to show it.

        The moments cannot vouch for the rate, and at the start of a warm-up the weights may not move at all.
        """
        if isinstance(self._ours.state, State):
            return None
        # Each trial is taken at most once, and only if some parameter needs it.
        port = functools.cache(functools.partial(self._port, 0, afresh=True))
        torch = functools.cache(functools.partial(self._torch, 0, afresh=True))
        twin = functools.cache(lambda: self._torch(0, _GRADIENT, afresh=True, jitter=Jitter(0)))

        def agree(index: int, size: float, is_next: bool) -> bool:
            ours, theirs = port(size, is_next=is_next), torch(size, is_next=is_next)
            return not _differ(ours.size(index), theirs.size(index), _SIZE_SHARE / 10)

        # The last step cannot be repeated if the loop has since injected a rate, or if torch's class keeps
        # its schedule to itself. Then the next steps agree.
        may_have_moved_on = is_own_class(self._optimizer) or not self._ours.schedule_counts()
        for index, each in enumerate(self._trained):
            is_blurred = _SIZE_SHARE * each.moved < each.allowed < math.inf
            if not is_blurred or not each.tensor.ndim:
                continue
            ours, theirs = port(_GRADIENT).size(index), torch(_GRADIENT).size(index)
            if not _differ(ours, theirs, _SIZE_SHARE + self._rtol):
                continue
            # Clipping spares the tiny gradient, and Adam does not mind a scale on the usual one.
            if agree(index, _TINY_GRADIENT, is_next=False):
                continue
            if may_have_moved_on and agree(index, _GRADIENT, is_next=True):
                continue
            gap = abs(ours - theirs)
            real_gap = gap * max(1, each.moved / theirs) if theirs else gap
            if real_gap > 2 * each.allowed:  # which the real step would have shown
                continue
            if gap > MARGIN * distance(twin().updates[index], torch(_GRADIENT).updates[index]) + 1e-14:
                text = (
                    f"lr, its schedule or the betas differ: in a trial step in float64, the port moves the "
                    f"weight by {ours:.4g}, and torch by {theirs:.4g}."
                )
                return OtherOptions(each.path, text)
        return None

    def _of_names(self) -> OtherOptions | None:
        """An option that has another value under the same name in a recipe's own class.

        If the port's value would have moved torch's step beyond rounding, the class means another thing by
        it.
        """

        @functools.cache
        def updates_with(**options: Any) -> list[np.ndarray]:
            return self._torch(1, _GRADIENT, options=options).updates

        for index, each in enumerate(self._trained):
            if not each.moved or not each.options:
                continue
            for name, value in each.options.items():
                usual, other = updates_with()[index], updates_with(**{name: value})[index]
                if distance(other, usual) * each.moved <= 2 * each.allowed * magnitude(usual):
                    return OtherOptions(each.path, in_words({name: value}, each.group))
        return None


class _Decay(NamedTuple):
    """The share of a weight that a step takes off, the error of that estimate, and the size of the rest."""

    share: float
    error: float
    rest: float


def _decay(weight: np.ndarray, plain: np.ndarray, grown: np.ndarray) -> _Decay | None:
    """From the updates of a weight and of the same weight grown. `None` if they show nothing."""
    norm = np.linalg.norm(weight.ravel())
    if not norm or not np.isfinite(plain).all() or not np.isfinite(grown).all():
        return None
    change = (grown - plain) / (_GROWTH - 1)
    share = -float(np.vdot(weight, change).real / norm**2)
    error = float(np.linalg.norm((change + share * weight).ravel()) / norm / np.sqrt(weight.size))
    rest = magnitude(plain + share * weight)
    return _Decay(share, error, rest) if rest else None


def _differ(first: float, second: float, share: float = _SHARE) -> bool:
    return abs(first - second) > share * max(abs(first), abs(second))


def _shown(decay: _Decay) -> str:
    return f"{decay.share if abs(decay.share) > 1e-14 else 0:.2g}"
