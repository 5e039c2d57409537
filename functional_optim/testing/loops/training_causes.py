"""Telling a wrong gradient from a wrong optimizer, when stepped parameters or their moments differ."""

from __future__ import annotations

import numpy as np

from functional_optim.testing.causes import (
    Diagnosis,
    factor_between,
    fitted_options,
)
from functional_optim.testing.loops.scene import Scene
from functional_optim.testing.report import Finding
from functional_optim.testing.rounding import magnitude
from functional_optim.testing.snapshot import Difference, Kind

_OTHER_GRADIENT = (
    "The gradient that reaches the optimizer differs, and the forward pass before it agrees. Look for a "
    "missing stop_gradient, a custom derivative, a kink or other clipping; or for a slip in the loss' own "
    "code to which its value is blind."
)


def of_training(scene: Scene) -> Finding | None:
    """A difference in a parameter that an optimizer has stepped, or in its moments."""
    if gradients := scene.of_kind("gradient"):
        return _of_gradient(scene, _most_telling(gradients))
    moments, weights = _stepped(scene, "state"), _stepped(scene, "update")
    stepped = [*weights, *moments]
    if not stepped:
        return None
    if (other := scene.other_options()) is not None:
        pair = next((pair for pair in stepped if pair.path == other.path), stepped[0])
        return scene.finding(pair, "hyperparameters", other.text)
    if moments:
        return _of_moments(scene, moments)
    return _of_weight(scene, _most_telling(weights))


def _is_lone_number(pair: Difference) -> bool:
    """Such a quantity is a multiple of any other, so every cause would fit it."""
    return pair.arrays.expected.size <= 1


def _most_telling(pairs: list[Difference]) -> Difference:
    return min(pairs, key=_is_lone_number)


def _of_gradient(scene: Scene, pair: Difference) -> Finding:
    factor = factor_between(*pair.arrays, scene.rounding.allowed(pair))
    if not factor or _is_lone_number(pair):
        return scene.finding(pair, "backward", _OTHER_GRADIENT)
    text = f"The optimizers' states show a gradient {factor:.6g} times torch's. Look at clipping too."
    return scene.finding(pair, "scale", text)


def _of_moments(scene: Scene, moments: list[Difference]) -> Finding:
    """Blames an option or a factor only if it fits every first moment.

    Under clipping, one wrong gradient changes the norm and so scales all the others. That one is the cause.
    """
    fitting: list[Finding] = []
    for pair in sorted(moments, key=lambda pair: (_is_lone_number(pair), pair.name == "exp_avg_sq")):
        if fitting and (pair.name == "exp_avg_sq" or _is_lone_number(pair)):
            break
        fitted = _fitted(scene, pair)
        if fitted is None or (pair.path in scene.named and fitted.cause != "clipping"):
            return scene.finding(pair, "backward", _OTHER_GRADIENT, kind="gradient")
        if fitted.cause == "clipping" and _has_right_peer(scene, pair.path):
            text = "Its gradient is a multiple of torch's, and those of other parameters are right."
            return scene.finding(pair, "scale", text, kind="gradient")
        fitting.append(scene.finding(pair, *fitted))
    return fitting[0]


def _of_weight(scene: Scene, pair: Difference) -> Finding:
    """A weight differs, and no moment does."""
    has_moments = any(
        kind == "state" and path == pair.path and name != "step" for kind, path, name in scene.ours
    )
    is_gradient_right = has_moments or pair.path in scene.same_gradients
    if pair.path not in scene.named:
        if (fitted := _fitted(scene, pair)) is not None:
            return scene.finding(pair, *fitted)
        if is_gradient_right:
            return scene.finding(pair, "hyperparameters", "The optimizers' options or formulas differ.")
        text = "The gradient or the optimizer differs. Yield the gradients to tell which."
        return scene.finding(pair, "unknown", text)
    if not is_gradient_right:
        return scene.finding(pair, "backward", _OTHER_GRADIENT, kind="gradient")
    if text := scene.options_in_doubt(pair.path):
        return scene.finding(pair, "hyperparameters", f"In one of the updates since the last yield, {text}")
    text = (
        "The moments agree, and so do the options where the yields show them. Look at what else changes "
        "it, or at a schedule between two yields."
    )
    return scene.finding(pair, "unknown", text)


def _stepped(scene: Scene, kind: Kind) -> list[Difference]:
    """What differs for the stepped parameters. Rounding alone, as in a bias before a norm, shows no cause."""
    pairs = [pair for pair in scene.of_kind(kind) if pair.path in scene.groups and pair.is_comparable]
    telling = [pair for pair in pairs if magnitude(pair.arrays.expected) > scene.rounding.allowed(pair)]
    return telling if telling else pairs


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
