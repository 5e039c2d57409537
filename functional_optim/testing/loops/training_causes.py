"""Telling a wrong gradient from a wrong optimizer, when stepped parameters or their moments differ."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from functional_optim.testing.causes import Diagnosis, factor_between, fitted_options
from functional_optim.testing.loops.factor_causes import of_factor
from functional_optim.testing.loops.loss_weights import of_unequal_passes
from functional_optim.testing.loops.scene import Scene
from functional_optim.testing.report import Finding
from functional_optim.testing.rounding import magnitude
from functional_optim.testing.snapshot import Difference, Kind, widened

_OTHER_GRADIENT = (
    "The gradient that reaches the optimizer differs, and the forward pass before it agrees. Look for a "
    "missing stop_gradient or psum, a custom derivative, a kink or other clipping; or for a slip in the "
    "loss' own code to which its value is blind."
)
_OWN_FACTOR = (
    "Its gradient reaches the optimizer as a multiple of torch's. Look for a weight on one term of the loss, "
    "or for clipping by the norm of other parameters."
)
_GRADIENT_OR_OPTIMIZER = "The gradient or the optimizer differs. Yield the gradients to tell which."
_TOO_COARSE = (
    "The gradient or the optimizer differs, and the rounding of half precision hides which. Compare without "
    "autocast and such casts."
)


def of_training(scene: Scene) -> Finding | None:
    """A difference in a parameter that an optimizer has stepped, or in its moments."""
    paths = scene.first_to_differ()
    if (diagnosis := of_unequal_passes(scene, paths)) is not None:
        return scene.finding(next(x for x in scene.differing if x.path in paths), *diagnosis, kind="gradient")
    gradients, moments, weights = (_telling(scene, kind, paths) for kind in ("gradient", "state", "update"))
    if gradients:
        return _of_gradient(scene, paths, _most_telling(gradients))
    stepped = [*weights, *moments]
    if not stepped:
        return None
    if (other := scene.other_options()) is not None:
        pair = next((pair for pair in stepped if pair.path == other.path), stepped[0])
        return scene.finding(pair, "hyperparameters", other.text)
    if moments:
        return _of_moments(scene, paths, moments)
    pair = _most_telling(weights)
    # In half precision, moments that agree do not vouch for the gradient.
    if scene.is_half_precision and scene.evidence(pair).has_same_rate(pair.path) is not False:
        return scene.finding(pair, "unknown", _TOO_COARSE)
    return _of_weight(scene, paths, pair)


def _is_lone_number(pair: Difference) -> bool:
    """Such a quantity is a multiple of any other, so every cause would fit it."""
    return pair.arrays.expected.size <= 1


def _most_telling(pairs: list[Difference]) -> Difference:
    return min(pairs, key=_is_lone_number)


def _of_gradient(scene: Scene, paths: Collection[str], pair: Difference) -> Finding:
    if (diagnosis := of_factor(scene, paths, pair)) is not None:
        return scene.finding(pair, *diagnosis)
    factor = factor_between(*pair.arrays, scene.rounding.allowed(pair))
    if not factor or _is_lone_number(pair):
        return scene.finding(pair, "backward", _OTHER_GRADIENT)
    return scene.finding(pair, "scale", _OWN_FACTOR)


def _of_moments(scene: Scene, paths: Collection[str], moments: list[Difference]) -> Finding:
    first, *others = _first_moments(moments)
    if (diagnosis := of_factor(scene, paths, first)) is not None:
        return scene.finding(first, *diagnosis, kind="gradient")
    fitted = _fitted(scene, first)
    is_multiple = fitted is not None and fitted.cause == "clipping"
    if is_multiple:
        # Under clipping, one wrong gradient changes the norm and so scales all the others, in any optimizer.
        others = _first_moments(_telling(scene, "state", scene.groups))
    for pair in (first, *others):
        its_own = _fitted(scene, pair)
        if its_own is None or (pair.path in scene.named and its_own.cause != "clipping"):
            return _of_other_gradient(scene, pair)
    if fitted is None or is_multiple:
        return scene.finding(first, "scale", _OWN_FACTOR, kind="gradient")
    return scene.finding(first, *fitted)


def _first_moments(moments: list[Difference]) -> list[Difference]:
    """Leaves out lone numbers and second moments, unless nothing else differs."""

    def rank(pair: Difference) -> tuple[bool, bool]:
        return _is_lone_number(pair), pair.name == "exp_avg_sq"

    best = min(map(rank, moments))
    return [pair for pair in moments if rank(pair) == best]


def _of_other_gradient(scene: Scene, pair: Difference) -> Finding:
    """Moments that no option explains. After several updates, a wrong first one would leave them so too."""
    if pair.path in scene.named or pair.path in scene.stepped_once:
        return scene.finding(pair, "backward", _OTHER_GRADIENT, kind="gradient")
    text = "The gradient or the optimizer differs. Yield after each of its updates to tell which."
    return scene.finding(pair, "unknown", text)


def _of_weight(scene: Scene, paths: Collection[str], pair: Difference) -> Finding:
    """A weight differs, and no moment does."""
    has_moments = any(
        kind == "state" and path == pair.path and name != "step" for kind, path, name in scene.ours
    )
    is_gradient_right = has_moments or pair.path in scene.same_gradients
    if not is_gradient_right and (diagnosis := _of_step_length(scene, paths, pair)) is not None:
        return scene.finding(pair, *diagnosis, kind=None if diagnosis.cause == "unknown" else "gradient")
    if pair.path not in scene.named:
        if (fitted := _fitted(scene, pair)) is not None:
            return scene.finding(pair, *fitted)
        if is_gradient_right:
            return scene.finding(pair, "hyperparameters", "The optimizers' options or formulas differ.")
        if not _is_same_plain_step(scene, pair):
            return scene.finding(pair, "unknown", _GRADIENT_OR_OPTIMIZER)
    if not is_gradient_right:
        return scene.finding(pair, "backward", _OTHER_GRADIENT, kind="gradient")
    if text := scene.options_in_doubt(pair.path):
        return scene.finding(pair, "hyperparameters", f"In one of the updates since the last yield, {text}")
    text = (
        "The moments agree, and so do the options where the yields show them. Look at what else changes "
        "it, or at a schedule between two yields."
    )
    return scene.finding(pair, "unknown", text)


def _is_same_plain_step(scene: Scene, pair: Difference) -> bool:
    """Whether both optimizers have just taken one step without a state, at one rate."""
    is_plain = pair.path in scene.stepped_once and pair.path in scene.stateless
    return is_plain and bool(scene.evidence(pair).has_same_rate(pair.path))


def _of_step_length(scene: Scene, paths: Collection[str], pair: Difference) -> Diagnosis | None:
    """A longer gradient moves a weight as a higher rate does, so a trial of the rate must tell them apart."""
    has_same_rate = scene.evidence(pair).has_same_rate(pair.path)
    if has_same_rate is False:
        return None
    if (diagnosis := of_factor(scene, paths, pair)) is not None:
        could_be_rate = has_same_rate is None and diagnosis.cause == "scale"
        return Diagnosis("unknown", _GRADIENT_OR_OPTIMIZER) if could_be_rate else diagnosis
    start = scene.before.get(pair.key)
    if not has_same_rate or start is None or start.shape != pair.arrays.found.shape or _is_lone_number(pair):
        return None
    our_move, their_move = (widened(weight) - start for weight in pair.arrays)
    is_multiple = factor_between(our_move, their_move, scene.rounding.allowed(pair))
    return Diagnosis("scale", _OWN_FACTOR) if is_multiple else None


def _telling(scene: Scene, kind: Kind, paths: Collection[str]) -> list[Difference]:
    """What differs for these parameters. Rounding alone, as in a bias before a norm, shows no cause."""
    pairs = [pair for pair in scene.of_kind(kind) if pair.path in paths and pair.is_comparable]
    telling = [pair for pair in pairs if magnitude(pair.arrays.expected) > scene.rounding.allowed(pair)]
    return telling if telling else pairs


def _fitted(scene: Scene, pair: Difference) -> Diagnosis | None:
    start = scene.before.get(("update", pair.path, "param"))
    if start is None or start.shape != np.asarray(scene.expected["update", pair.path, "param"]).shape:
        return None
    return fitted_options(pair, scene.evidence(pair))
