"""The checks that a step divides gradients by the scale that their loss was multiplied by, and only once.

A gradient is a plain array, which does not show its scale. So these checks remember which calls each scale
has been through. A scale loses that history where it enters or leaves a trace, and there the order of the
scaler's own calls stands in for it. This memory only ever decides whether to raise.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from functional_optim.base.paths import flatten
from functional_optim.base.types import Grads, PyTree
from functional_optim.gradients.leaves import array_of, is_gradient
from functional_optim.jax_compat.provenance import scope_of


class _HeldStep(NamedTuple):
    """A step of one of Flax's classes.

    Attributes:
        scale: The scale that it divided by, unless that was traced.
        was_used: Whether that scale had multiplied a loss.
        next_scale: The scale that it left.
    """

    scale: jax.Array | None
    was_used: bool
    next_scale: Callable[[], object]


@dataclasses.dataclass
class _Notes:
    """What is known of a scale. Arrays are held weakly, so that no tracer leaks.

    Attributes:
        is_first: Whether `init` made the scale.
        was_used: Whether it has multiplied a loss.
        adjusted_for: The `count` of the optimizer whose step made this scale, if `update=` was left out.
        unscaled: The `id` of each gradient that went into an `unscale` whose state no step has got yet.
    """

    is_first: bool = False
    was_used: bool = False
    adjusted_for: Callable[[], object] | None = None
    unscaled: set[int] | None = None


@dataclasses.dataclass
class Calls:
    """The recent calls of one scaler, whichever trace made them.

    Attributes:
        first_scales: Those that its last calls of `init` made, and that were still held at the last of them.
            Each optimizer may have a state of its own.
        stepped: The paths and shapes of each set of parameters that has stepped without `update=`, since a
            loss was last scaled.
    """

    first_scales: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    stepped: list[set[object]] = dataclasses.field(default_factory=list)

    def note_init(self, scale: jax.Array) -> None:
        """Records a new state. After a step, that begins another run."""
        held = [] if self.stepped else [first for first in self.first_scales if first() is not None]
        self.first_scales = held if isinstance(scale, jax.core.Tracer) else [*held, weakref.ref(scale)]
        self.stepped.clear()

    def check_step(self, scale: jax.Array, params: PyTree, may_adjust: bool) -> None:
        """Raises if another optimizer's step may have made `scale`, on the far side of a `jit` or `cond`."""
        stepping: set[object] = {(path, np.shape(leaf)) for path, leaf in flatten(params).by_path().items()}
        others = [leaves for leaves in self.stepped if leaves != stepping]
        notes = _notes_on(scale)
        has_history = notes.was_used or notes.is_first or notes.adjusted_for is not None
        if len(others) >= max(len(self.first_scales), 1) and not has_history:
            raise ValueError(_ADJUSTED)
        if may_adjust:
            self.stepped = [*others, stepping]


_ADJUSTED = (
    "Another optimizer's step has adjusted this scaler_state, and no loss has been scaled since, so these "
    "gradients may have the scale from before; expected update=False in all steps but the last of an "
    "iteration. If these gradients do have the new scale, pass update=True in that other step."
)

_notes: dict[int, _Notes] = {}
_calls: dict[int, Calls] = {}
# The last step of one of Flax's classes, unless a loss has been scaled or another object made since.
_held_steps: list[_HeldStep] = []


def _notes_on(subject: object) -> _Notes:
    if id(subject) in _notes:
        return _notes[id(subject)]
    notes = _Notes()
    with contextlib.suppress(TypeError):  # a scale that is a plain number has no identity
        weakref.finalize(subject, _notes.pop, id(subject), None)
        _notes[id(subject)] = notes
    return notes


def calls_of(scaler: object) -> Calls:
    """The record of one scaler. It is kept here, so that a copy or a pickle of the scaler has none."""
    if id(scaler) not in _calls:
        weakref.finalize(scaler, _calls.pop, id(scaler), None)
        _calls[id(scaler)] = Calls()
    return _calls[id(scaler)]


def _ids(grads: Grads) -> set[int]:
    return {id(array_of(grad)) for grad in jax.tree.leaves(grads, is_leaf=is_gradient) if grad is not None}


def note_first(scale: jax.Array) -> None:
    """Records that `init` made `scale`."""
    _notes_on(scale).is_first = True


def note_scaled_loss(scale: jax.Array) -> None:
    """Records that `scale` has multiplied a loss."""
    _notes_on(scale).was_used = True
    forget_steps()


def forget_steps() -> None:
    """Keeps the steps so far out of `check_own_scale`."""
    _held_steps.clear()


def note_unscaled(scale: jax.Array, grads: Grads) -> None:
    """Records that `unscale` got `grads`."""
    _notes_on(scale).unscaled = _ids(grads)


def note_adjusted(scale: jax.Array, count: jax.Array) -> None:
    """Records that a step made `scale` and `count`, and was not told whether it ends the iteration."""
    _notes_on(scale).adjusted_for = weakref.ref(count)


def check_step(scale: jax.Array, is_midway: bool, grads: Grads, count: Any) -> None:
    """Raises if `grads` may not be scaled by `scale`. `count` is the optimizer's."""
    notes = _notes_on(scale)
    if notes.unscaled is not None and not is_midway and not _ids(grads) <= notes.unscaled:
        raise ValueError(
            "unscale was called, but the step did not get the state that it returned, and would divide by "
            "the scale again; expected that state as scaler_state=."
        )
    notes.unscaled = None
    earlier = None if notes.adjusted_for is None else notes.adjusted_for()
    if earlier is not None and earlier is not count and not notes.was_used:
        raise ValueError(_ADJUSTED)


def check_own_scale(scale: jax.Array, next_scale: jax.Array) -> None:
    """Raises if two of Flax's objects, each of which holds a scale, step on one scaled loss."""
    was_used = _notes_on(scale).was_used
    known = None if isinstance(scale, jax.core.Tracer) else scale
    before = _held_steps.pop() if _held_steps else None
    _held_steps.append(_HeldStep(known, was_used, weakref.ref(next_scale)))
    if before is None or before.was_used == was_used:
        return
    other = before.next_scale()
    if other is None or other is scale or scope_of(other) != scope_of(next_scale):
        return
    if known is None or before.scale is None or known != before.scale:
        raise ValueError(
            "Two of Flax's optimizers step on a loss that only one of them has scaled. Each holds "
            "a scale of its own; expected a loss from its own scale method. For one loss, use one optimizer "
            "with groups=, or call scaler.step for both, with update=False for the first."
        )
