"""The evidence about a yield at which two loops differ."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from functional_optim.base.messages import listing
from functional_optim.interop.state.param_groups import TorchGroup
from functional_optim.testing.buffers import BatchNormCalls
from functional_optim.testing.causes import Cause, Evidence
from functional_optim.testing.loops.optimizers import NarrowState
from functional_optim.testing.loops.rescaling import Rescaled
from functional_optim.testing.loops.torch_values import Values
from functional_optim.testing.modules.culprit import Culprit
from functional_optim.testing.report import Finding
from functional_optim.testing.rounding import Rounding
from functional_optim.testing.snapshot import Difference, Kind, Leaf, Snapshot
from functional_optim.testing.trials import OtherOptions


@dataclasses.dataclass(frozen=True)
class Scene:
    """What is known about a step in which something differs.

    Attributes:
        differing: The quantities that do.
        before: The state that both sides had when they last yielded it.
        expected: torch's values after the step.
        ours: The port's.
        groups: The group in torch of each parameter that it has stepped, in the order of the steps.
        stepped_once: Those that it has stepped only once.
        waiting: The parameters of torch's optimizers that have taken no step.
        skipped: The parameters that a torch optimizer holds, and has skipped in some step.
        named: The parameters whose options are known to agree.
        same_gradients: Those whose gradients are known to agree from a state that names cannot pair.
        stateless: Those for which neither optimizer keeps an array, if names cannot pair the two.
        is_half_precision: Whether torch's forward pass has run in half precision, as under autocast.
        narrow_state: A part of the port's optimizers that is less precise than the parameters.
        batch_norms: For each buffer of a BatchNorm that has run, its momentum and its number of calls.
        complaints: Sentences about the port's draws for which torch had none.
        unused_draws: torch's draws that the port has not asked for.
        find_culprit: Looks for the module at fault, given torch's value of something that differs.
        other_options: Looks for options that differ, by trial steps.
        options_in_doubt: Says which of a parameter's options may have differed between two yields.
        port_rate: See `Evidence`.
        rescaled: Repeats torch's step with a factor on the gradients of some parameters.
        port_numbers: Repeats the port's step, and returns the lone floats that it computes.
    """

    step: int
    differing: Sequence[Difference]
    rounding: Rounding
    before: Values
    expected: Values
    ours: Values
    groups: Mapping[str, TorchGroup]
    stepped_once: set[str]
    waiting: set[str]
    skipped: set[str]
    named: set[str]
    same_gradients: set[str]
    stateless: set[str]
    is_half_precision: bool
    narrow_state: NarrowState | None
    batch_norms: Mapping[str, BatchNormCalls]
    complaints: Sequence[str]
    unused_draws: Sequence[str]
    find_culprit: Callable[[np.ndarray | None], Culprit]
    other_options: Callable[[], OtherOptions | None]
    options_in_doubt: Callable[[str], str]
    port_rate: Callable[[str], float | None]
    rescaled: Callable[[Collection[str], float], Rescaled]
    port_numbers: Callable[[], list[float]]

    def beyond(self, rtol: float) -> Scene:
        """With only what a further relative difference leaves unexplained. The verdict does not use this."""
        rounding = copy.copy(self.rounding)
        rounding.rtol += rtol
        differing = [pair for pair in self.differing if not rounding.excuses(pair)]
        return dataclasses.replace(self, differing=differing, rounding=rounding)

    def first_to_differ(self) -> list[str]:
        """The parameters of the first optimizer in which something differs. Later ones may inherit it."""
        differing = {pair.path for pair in self.differing if pair.is_comparable}
        first = next((group.source for path, group in self.groups.items() if path in differing), None)
        return [path for path, group in self.groups.items() if group.source is first]

    def passes(self, paths: Collection[str]) -> dict[str, tuple[np.ndarray, ...]]:
        """What each of torch's backward passes has added to the gradients of these parameters."""
        try:
            accumulated = self.rescaled(paths, 1.0).accumulated
        except Exception:  # the verdict stands without them
            return {}
        return {path: each.passes for path, each in accumulated.items() if path in paths}

    def of_kind(self, *kinds: Kind) -> list[Difference]:
        """Those of `differing`."""
        return [pair for pair in self.differing if pair.kind in kinds]

    def evidence(self, pair: Difference) -> Evidence:
        """The step in the form that the causes of `compare` take."""
        before, expected, ours = map(_snapshot, (self.before, self.expected, self.ours))
        options = {path: group.options for path, group in self.groups.items()}
        return Evidence(
            before, expected, ours, self.rounding.allowed(pair), options, port_rate=self.port_rate
        )

    def finding(self, pair: Difference, cause: Cause, text: str, *, kind: Kind | None = None) -> Finding:
        """Blames `pair`, under its own kind unless another is given."""
        lines = [self.rounding.in_words(pair), f"Cause: {text}"]
        others = dict.fromkeys(other.path for other in self.differing if other.path != pair.path)
        if others:
            lines.append(f"These differ too: {listing(others, most=4)}.")
        return Finding(self.step, kind or pair.kind, pair.path, cause, "\n".join(lines))


def _snapshot(values: Values) -> Snapshot:
    slots: dict[str, dict[str, np.ndarray]] = {}
    for (kind, path, name), value in values.items():
        if kind == "state" and name != "step" and value is not None:
            slots.setdefault(path, {})[name] = value
    params = {
        path: value for (kind, path, _), value in values.items() if kind == "update" and value is not None
    }
    return {path: Leaf(value, slots=slots.get(path, {})) for path, value in params.items()}
