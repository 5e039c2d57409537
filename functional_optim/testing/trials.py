"""Trial steps in float64, which show options whose effect on a real step is smaller than its rounding.

They are for optimizers whose options cannot be compared by name: optax's, and a recipe's own class in torch.
A loop may make up for a difference between the two optimizers, say by decaying the weights itself. So a
difference counts only if it is too small for the real step, which agreed, to have shown it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_optim.base.paths import flatten
from functional_optim.engine.state import State
from functional_optim.interop.state.optimizer_options import plain
from functional_optim.interop.tensors import to_numpy
from functional_optim.interop.torch_types import LiveOptimizer
from functional_optim.testing.jitter import Jitter
from functional_optim.testing.options import in_words, is_own_class
from functional_optim.testing.rounding import MARGIN, distance, magnitude
from functional_optim.testing.snapshot import widened
from functional_optim.testing.trial_steps import PortOptimizer, Trained, Trial, TrialSteps, compiled_step

_GRADIENT = 1e-4  # too small to be clipped
_TINY_GRADIENT = 1e-24  # far below any epsilon
_GROWTH = 1024  # of the weights, so that their decay outweighs the rest of the step
_SHARE = 0.05  # by which two estimates must differ
_SIZE_SHARE = 1e-3  # the same for the size of an update, which needs no estimate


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
        try:
            return _Trials(self._steps(optimizer, port, untried), self._rtol).difference()
        except Exception as error:  # a class of the user's may depend on its dtype or on a closure
            self.obstacles[type(optimizer).__name__] = repr(error)
            return None

    def rate(self, port: PortOptimizer, trained: Trained) -> float | None:
        """The `lr` at which torch's optimizer steps as far as the port's last did, if that can be told."""
        optimizer, lr = trained.group.source, plain(trained.group.options.get("lr"))
        if trained.options == {} and not is_own_class(optimizer):
            return lr
        if lr is None or port.accumulates():  # whether it should sum or average depends on the loop
            return None
        steps, tried_lr = self._steps(optimizer, port, [trained]), lr or 1.0
        try:
            ours = steps.in_port(0, _GRADIENT, afresh=True).size(0)
            theirs = steps.in_torch(0, _GRADIENT, afresh=True, options={"lr": tried_lr}).size(0)
        except Exception:  # as in `difference`
            return None
        return tried_lr * ours / theirs if theirs else None

    def _steps(self, optimizer: LiveOptimizer, port: PortOptimizer, trained: Sequence[Trained]) -> TrialSteps:
        step = self._compiled.setdefault(id(port.opt), compiled_step(port.opt))
        return TrialSteps(optimizer, port, step, trained)


class _Trials:
    """Looks for each kind of option in the trial steps that show it."""

    def __init__(self, steps: TrialSteps, rtol: float) -> None:
        self._steps, self._trained, self._rtol = steps, steps.trained, rtol
        self._port, self._torch = steps.in_port, steps.in_torch

    def difference(self) -> OtherOptions | None:
        for trial in (self._of_names, self._of_decay, self._of_epsilon, self._of_size):
            if (other := trial()) is not None:
                return other
        return None

    @functools.cached_property
    def _twins(self) -> list[Trial]:
        return [self._torch(0, _GRADIENT, afresh=True, jitter=jitter) for jitter in (None, Jitter(0))]

    def _rounding(self, index: int) -> float:
        """What counts as rounding in a step from cleared moments. Muon keeps its bfloat16 in a trial."""
        exact, jittered = self._twins
        return MARGIN * distance(jittered.updates[index], exact.updates[index])

    def _of_decay(self) -> OtherOptions | None:
        our_plain, our_grown = self._port(1, _GRADIENT), self._port(_GROWTH, _GRADIENT)
        their_plain, their_grown = self._torch(1, _GRADIENT), self._torch(_GROWTH, _GRADIENT)
        # After a step that has differed, the port's weights are not torch's.
        port_weights = flatten(self._steps.port.params).by_path()
        for index, each in enumerate(self._trained):
            our_weight, weight = widened(each.read(port_weights)), widened(to_numpy(each.tensor))
            ours = _decay(our_weight, our_plain.updates[index], our_grown.updates[index])
            theirs = _decay(weight, their_plain.updates[index], their_grown.updates[index])
            if ours is None or theirs is None:
                continue
            gap = abs(ours.share - theirs.share)
            is_within_error = gap <= 5 * (ours.error + theirs.error) + 1e-14
            would_have_shown = gap * magnitude(weight) > 2 * each.allowed
            if is_within_error or would_have_shown or not _differ(ours.share, theirs.share):
                continue
            # Another rate scales both parts of an update alike. After a step that has differed, the weights'
            # signs do too, and only an update from cleared moments shows the rate.
            our_size = self._port(0, _GRADIENT, afresh=True).size(index)
            their_size = self._torch(0, _GRADIENT, afresh=True).size(index)
            is_rate = our_size > 0 and not _differ(ours.share * their_size, theirs.share * our_size)
            if not is_rate and _differ(ours.share / ours.rest, theirs.share / theirs.rest):
                text = (
                    f"weight_decay differs: in a trial step in float64, the port shrinks the weight by "
                    f"{_shown_share(ours)} of itself, and torch by {_shown_share(theirs)}."
                )
                return OtherOptions(each.path, text)
        return None

    def _of_epsilon(self) -> OtherOptions | None:
        """An adaptive step divides a tiny gradient by the epsilon, or by its root if it is under one."""
        our_tiny, their_tiny = (step(0, _TINY_GRADIENT, afresh=True) for step in (self._port, self._torch))
        our_usual, their_usual = (step(0, _GRADIENT, afresh=True) for step in (self._port, self._torch))
        for index, each in enumerate(self._trained):
            ours = _damping(our_tiny.size(index), our_usual.size(index))
            theirs = _damping(their_tiny.size(index), their_usual.size(index))
            if ours is None or theirs is None or not _differ(ours, theirs):
                continue
            if not _differ(ours, theirs, _SHARE + self._rounding(index) / their_usual.size(index)):
                continue
            if _share_a_slot(our_usual, their_usual):
                text = f"eps differs: in a trial step, the port's acts as {ours / theirs:.2g} times torch's."
                return OtherOptions(each.path, text)
            # With equal epsilons, this is a factor on the gradient, for which the loop may make up.
            factor = our_tiny.size(index) / their_tiny.size(index)
            if not _share_a_slot(our_usual, self._torch(0, factor * _GRADIENT, afresh=True)):
                raise ValueError("Tiny gradients give other steps, and the states have nothing in common.")
        return None

    def _of_size(self) -> OtherOptions | None:
        """The size of an update, where the real step is too near the weight's last bits to show it.

        The moments cannot vouch for the rate, and at the start of a warm-up the weights may not move at all.
        """
        if isinstance(self._steps.port.state, State):
            return None
        # Each trial is taken at most once, and only if some parameter needs it.
        port = functools.cache(functools.partial(self._port, 0, afresh=True))
        torch = functools.cache(functools.partial(self._torch, 0, afresh=True))

        def agree(index: int, size: float, is_next: bool) -> bool:
            ours, theirs = port(size, is_next=is_next), torch(size, is_next=is_next)
            return not _differ(ours.size(index), theirs.size(index), _SIZE_SHARE / 10)

        # The last step cannot be repeated if the loop has since injected a rate, or if torch's class keeps
        # its schedule to itself. Then the next steps agree.
        may_have_moved_on = is_own_class(self._steps.optimizer) or not self._steps.port.schedule_counts()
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
            if gap > self._rounding(index) + 1e-14:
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


def _decay(weight: np.ndarray, usual: np.ndarray, grown: np.ndarray) -> _Decay | None:
    """From the updates of a weight and of the same weight grown. `None` if they show nothing."""
    norm = np.linalg.norm(weight.ravel())
    if not norm or not np.isfinite(usual).all() or not np.isfinite(grown).all():
        return None
    change = (grown - usual) / (_GROWTH - 1)
    share = -float(np.vdot(weight, change).real / norm**2)
    error = float(np.linalg.norm((change + share * weight).ravel()) / norm / np.sqrt(weight.size))
    rest = magnitude(usual + share * weight)
    return _Decay(share, error, rest) if rest else None


def _damping(tiny_step: float, usual_step: float) -> float | None:
    """How much shorter the tiny gradient's step is, which is in proportion to the epsilon."""
    return usual_step / tiny_step if tiny_step and usual_step else None


def _share_a_slot(ours: Trial, theirs: Trial) -> bool:
    """Whether both states took in the same gradient. A trial's elements all have one magnitude."""
    our_sizes, their_sizes = ({magnitude(slot) for slot in trial.slots} - {0} for trial in (ours, theirs))
    return any(not _differ(*both) for both in itertools.product(our_sizes, their_sizes))


def _differ(first: float, second: float, share: float = _SHARE) -> bool:
    return abs(first - second) > share * max(abs(first), abs(second))


def _shown_share(decay: _Decay) -> str:
    return f"{decay.share if abs(decay.share) > 1e-14 else 0:.2g}"
