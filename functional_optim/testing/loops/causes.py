"""Explaining the quantities that differ at one yield. Many follow from one cause, so the order matters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from functional_optim.base.messages import listing
from functional_optim.interop.state.param_groups import TorchGroup
from functional_optim.testing.buffers import diagnose_buffer
from functional_optim.testing.causes import (
    Cause,
    Diagnosis,
    Evidence,
    common_factor,
    diagnose,
    factor_between,
    fitted_options,
)
from functional_optim.testing.loops.torch_values import Values
from functional_optim.testing.modules.culprit import Culprit
from functional_optim.testing.report import Finding
from functional_optim.testing.rounding import Rounding, distance, magnitude
from functional_optim.testing.snapshot import Difference, Kind, Leaf, Snapshot, widened

_OTHER_GRADIENT = (
    "The gradient that reaches the optimizer differs, and the forward pass before it agrees. Look for a "
    "missing stop_gradient, a custom derivative, a kink or other clipping; or for a slip in the loss' own "
    "code to which its value is blind."
)


@dataclasses.dataclass(frozen=True)
class Scene:
    """What is known about a step in which something differs.

    Attributes:
        differing: The quantities that do.
        before: The state that both sides had when they last yielded it.
        groups: The group in torch of each parameter that it has stepped.
        skipped: The parameters that a torch optimizer holds, and has skipped in some step.
        named: The parameters whose options are known to agree.
        same_gradients: Those whose gradients are known to agree from a state that names cannot pair.
        batch_norms: For each buffer of a BatchNorm that has run, its momentum and its number of calls.
        complaints: Sentences about the port's draws for which torch had none.
        unused_draws: torch's draws that the port has not asked for.
        find_culprit: Looks for the module at fault, given torch's value of something that differs.
        other_options: Looks for options that differ, by trial steps.
        options_in_doubt: Says which of a parameter's options may have differed between two yields.
    """

    step: int
    differing: Sequence[Difference]
    rounding: Rounding
    before: Values
    expected: Values
    found: Values
    groups: Mapping[str, TorchGroup]
    skipped: set[str]
    named: set[str]
    same_gradients: set[str]
    batch_norms: Mapping[str, tuple[float, int]]
    complaints: Sequence[str]
    unused_draws: Sequence[str]
    find_culprit: Callable[[np.ndarray | None], Culprit]
    other_options: Callable[[], tuple[str, str] | None]
    options_in_doubt: Callable[[str], str]

    def of_kind(self, *kinds: Kind) -> list[Difference]:
        """Those of `differing`."""
        return [pair for pair in self.differing if pair.kind in kinds]

    def evidence(self, pair: Difference) -> Evidence:
        """The step in the form that the causes of `compare` take."""
        before, expected, found = map(_snapshot, (self.before, self.expected, self.found))
        options = {path: group.options for path, group in self.groups.items()}
        return Evidence(before, expected, found, self.rounding.allowed(pair), options)

    def finding(self, pair: Difference, diagnosis: Diagnosis, kind: Kind | None = None) -> Finding:
        """Blames `pair`."""
        lines = [self.rounding.in_words(pair), f"Cause: {diagnosis[1]}"]
        others = dict.fromkeys(other.path for other in self.differing if other.path != pair.path)
        if others:
            lines.append(f"These differ too: {listing(others, most=4)}.")
        return Finding(self.step, kind or pair.kind, pair.path, diagnosis[0], "\n".join(lines))


def _snapshot(values: Values) -> Snapshot:
    slots: dict[str, dict[str, np.ndarray]] = {}
    for (kind, path, name), value in values.items():
        if kind == "state" and name != "step" and value is not None:
            slots.setdefault(path, {})[name] = value
    params = {
        path: value for (kind, path, _), value in values.items() if kind == "update" and value is not None
    }
    return {path: Leaf(value, slots=slots.get(path, {})) for path, value in params.items()}


def explain(scene: Scene) -> Finding:
    """The difference that the others follow from, with its cause."""
    first = scene.differing[0]
    if scene.step == 0:
        return _of_start(scene, first)
    if misshapen := [pair for pair in scene.of_kind("update") if not pair.is_comparable]:
        return scene.finding(misshapen[0], ("shape", "The loops add or remove other rows."))
    return (
        _of_forward_pass(scene)
        or _of_resizing(scene)
        or _of_presence(scene)
        or _of_training(scene)
        or _of_the_rest(scene)
    )


def _of_start(scene: Scene, pair: Difference) -> Finding:
    diagnosis: Diagnosis = (
        "unknown",
        (
            "The first yield holds the starting values, before any training. Read the port's from the "
            "argument of jax_loop, with interop.from_torch or Layout.read."
        ),
    )
    if pair.kind == "update" and pair.is_comparable:
        found = diagnose(dataclasses.replace(pair, kind="start"), scene.evidence(pair))
        diagnosis = diagnosis if found[0] == "unknown" else found
    return scene.finding(pair, diagnosis, "start")


def _of_forward_pass(scene: Scene) -> Finding | None:
    values = scene.of_kind("loss", "value")
    pair = (values or scene.differing)[0]
    if scene.complaints:
        unused = f" The port has not drawn torch's {listing(scene.unused_draws, most=4)}." * bool(
            scene.unused_draws
        )
        return scene.finding(pair, ("draws", " ".join(scene.complaints) + unused))
    culprit = scene.find_culprit(pair.arrays.expected if values and pair.is_comparable else None)
    if culprit.is_order:
        return scene.finding(pair, ("order", culprit.text))
    if pair.name == "law" and (culprit.module is None or "categorical" not in pair.path):
        text = "The port draws with other probabilities or bounds than torch."
        return scene.finding(pair, ("draws", text))._replace(module=culprit.module, drawn=culprit.drawn)
    is_alone = len(values) == len(scene.differing)
    if not culprit.is_forward and not is_alone:
        return None
    cause: Cause = "forward" if culprit.is_forward else "unknown"
    text = culprit.text or "The modules' outputs and the state agree, so look at how this value is computed."
    if culprit.module is None and (factor := _common_factor(scene, pair)) is not None:
        text = f"The value and the gradients are {factor:.6g} times torch's. Is a mean a sum?"
        return scene.finding(pair, ("scale", text))
    if scene.unused_draws:
        cause = "draws"
        text += (
            f" The port has not drawn torch's {listing(scene.unused_draws, most=4)}. A draw is replayed if "
            "the port calls it as jax.random.normal or the like, between the same two yields."
        )
    return scene.finding(pair, (cause, text))._replace(module=culprit.module, drawn=culprit.drawn)


def _common_factor(scene: Scene, loss: Difference) -> float | None:
    """The factor on a loss, if the first moments that differ have it too."""
    moments = [x for x in scene.differing if x.name in ("exp_avg", "momentum_buffer") and x.is_comparable]
    if not moments or loss.name != "value" or not loss.is_comparable or loss.arrays.expected.size != 1:
        return None
    ours = np.concatenate([np.ravel(pair.arrays.found) for pair in moments])
    theirs = np.concatenate([np.ravel(pair.arrays.expected) for pair in moments])
    return common_factor(*loss.arrays, ours, theirs)


def _of_resizing(scene: Scene) -> Finding | None:
    """Differences that are all in parameters whose shape has just changed."""
    pairs = scene.of_kind("update", "state")
    for pair in pairs:
        old, new = (run.get(("update", pair.path, "param")) for run in (scene.before, scene.expected))
        if old is None or new is None or old.shape == new.shape:
            return None
    text = (
        "Its shape has changed in this step. The loops keep other rows, or start new rows or state otherwise."
    )
    return scene.finding(pairs[0], ("shape", text)) if pairs else None


def _of_presence(scene: Scene) -> Finding | None:
    for pair in scene.of_kind("state", "update"):
        is_count = pair.name == "step"
        is_idle = pair.path in scene.skipped and pair.path not in scene.groups
        if pair.path in scene.skipped and (
            is_idle or (is_count and pair.arrays.found > pair.arrays.expected)
        ):
            return scene.finding(
                pair,
                (
                    "zeros-for-none",
                    (
                        "torch skips this parameter where its gradient is None: no weight decay, no moment "
                        "decay, and no step counted. The port steps it. Take gradients with fo.grad and "
                        "step with one of fo's optimizers, or look for a missing stop_gradient."
                    ),
                ),
                "presence",
            )
        if is_count:
            cause: Cause = "order" if pair.arrays.found > pair.arrays.expected else "frozen"
            text = (
                "The port has stepped it more often than torch."
                if cause == "order"
                else (
                    "torch has stepped it more often. In the port its gradient is absent, or its update "
                    "comes later."
                )
            )
            return scene.finding(pair, (cause, text), "presence")
    return None


def _of_training(scene: Scene) -> Finding | None:
    """A difference in a parameter that an optimizer has stepped, or in its moments."""
    if gradients := scene.of_kind("gradient"):
        pair = max(gradients, key=lambda pair: pair.arrays.expected.size > 1)
        if pair.arrays.expected.size > 1 and (
            factor := factor_between(*pair.arrays, scene.rounding.allowed(pair))
        ):
            text = f"The optimizers' states show a gradient {factor:.6g} times torch's. Look at clipping too."
            return scene.finding(pair, ("scale", text))
        return scene.finding(pair, ("backward", _OTHER_GRADIENT))
    moments, weights = _stepped(scene, "state"), _stepped(scene, "update")
    if not moments and not weights:
        return None
    if other := scene.other_options():
        pair = next((pair for pair in (*weights, *moments) if pair.path == other[0]), (*weights, *moments)[0])
        return scene.finding(pair, ("hyperparameters", other[1]))
    # Under clipping, one wrong gradient changes the norm and so scales all the others. That one is the cause.
    scaled = None
    for pair in sorted(moments, key=lambda pair: (pair.arrays.found.size == 1, pair.name == "exp_avg_sq")):
        if scaled and (pair.name == "exp_avg_sq" or pair.arrays.found.size == 1):
            break
        fitted = _fitted(scene, pair)
        if fitted is None or (pair.path in scene.named and fitted[0] != "clipping"):
            return scene.finding(pair, ("backward", _OTHER_GRADIENT), "gradient")
        if fitted[0] == "clipping" and _has_right_peer(scene, pair.path):
            text = "Its gradient is a multiple of torch's, and those of other parameters are right."
            return scene.finding(pair, ("scale", text), "gradient")
        scaled = scaled or scene.finding(pair, fitted)
    if scaled:
        return scaled
    pair = max(weights, key=lambda pair: pair.arrays.found.size > 1)
    has_moments = any(
        kind == "state" and path == pair.path and name != "step" for kind, path, name in scene.found
    )
    has_moments |= pair.path in scene.same_gradients
    if pair.path in scene.named and not has_moments:
        return scene.finding(pair, ("backward", _OTHER_GRADIENT), "gradient")
    if pair.path in scene.named and (text := scene.options_in_doubt(pair.path)):
        return scene.finding(pair, ("hyperparameters", f"In one of the updates since the last yield, {text}"))
    if pair.path in scene.named:
        text = (
            "The moments agree, and so do the options where the yields show them. Look at what else changes "
            "it, or at a schedule between two yields."
        )
        return scene.finding(pair, ("unknown", text))
    text = (
        "The optimizers' options or formulas differ."
        if has_moments
        else ("The gradient or the optimizer differs. Yield the gradients to tell which.")
    )
    return scene.finding(
        pair, _fitted(scene, pair) or ("hyperparameters" if has_moments else "unknown", text)
    )


def _stepped(scene: Scene, kind: Kind) -> list[Difference]:
    """What differs for the stepped parameters. Rounding alone, as in a bias before a norm, shows no cause."""
    pairs = [pair for pair in scene.of_kind(kind) if pair.path in scene.groups and pair.is_comparable]
    return [pair for pair in pairs if magnitude(pair.arrays.expected) > scene.rounding.allowed(pair)] or pairs


def _has_right_peer(scene: Scene, path: str) -> bool:
    """Whether another first moment in that optimizer agrees, and is well above its rounding."""
    differing = {pair.path for pair in scene.differing}
    for other, group in scene.groups.items():
        moment = scene.expected.get(("state", other, "exp_avg"))
        if other not in differing and group.source is scene.groups[path].source and moment is not None:
            allowed = scene.rounding.allowed(Difference("state", other, "exp_avg", moment, moment))
            if magnitude(moment) > 100 * allowed:
                return True
    return False


def _fitted(scene: Scene, pair: Difference) -> Diagnosis | None:
    start = scene.before.get(("update", pair.path, "param"))
    if start is None or start.shape != np.asarray(scene.expected["update", pair.path, "param"]).shape:
        return None
    return fitted_options(pair, scene.evidence(pair))


def _of_the_rest(scene: Scene) -> Finding:
    """A difference in something that no optimizer has stepped."""
    buffers = scene.of_kind("buffer")
    tracked = [pair for pair in buffers if pair.path in scene.batch_norms]
    pair = (tracked or scene.of_kind("update") or buffers or scene.of_kind("state") or scene.differing)[0]
    before = scene.before.get(pair.key)
    if (
        not pair.is_comparable
        or before is None
        or before.shape != pair.arrays.expected.shape
        or pair.kind == "state"
    ):
        return scene.finding(
            pair, ("unknown", "No optimizer has stepped it, so look at what else changes it.")
        )
    allowed = scene.rounding.allowed(pair)
    if pair.kind == "buffer":
        return scene.finding(pair, diagnose_buffer(pair, before, allowed, scene.batch_norms.get(pair.path)))
    ours, theirs = (widened(array) - before for array in pair.arrays)
    if not theirs.any() and (source := _source_of(scene, pair, before)) is not None:
        text = f"The port moves it towards {source!r} in this step, and torch does not. The timing differs."
        return scene.finding(pair, ("average", text))
    if not theirs.any():
        return scene.finding(
            pair, ("frozen", "torch leaves it as it is in this step, and the port changes it.")
        )
    text = "No optimizer trains it, as with a target network or an average. "
    if distance(ours, 0) <= allowed:
        text += (
            "The port has not moved it. It may skip this step, or average before the update and not after."
        )
    elif factor := factor_between(ours, theirs, allowed):
        text += f"The port moves it {factor:.6g} times as far as torch, so the rate differs."
    else:
        text += "The port moves it another way. It may average before the update and not after."
    return scene.finding(pair, ("average", text))


def _source_of(scene: Scene, pair: Difference, before: np.ndarray) -> str | None:
    """The trained parameter that the port has copied into this one, or averaged it with."""
    moved = widened(pair.arrays.found) - before
    for path in scene.groups:
        for run in (scene.found, scene.before):
            source = run.get(("update", path, "param"))
            if source is None or source.shape != before.shape:
                continue
            if factor_between(moved, widened(source) - before, scene.rounding.allowed(pair)):
                return path
    return None
