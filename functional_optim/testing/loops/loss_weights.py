"""Telling whether the port has torch's terms of a loss, and only sums or weighs them otherwise."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from functional_optim.testing.causes import Diagnosis, common_factor, factor_between
from functional_optim.testing.loops.scene import Scene
from functional_optim.testing.rounding import distance, magnitude
from functional_optim.testing.snapshot import Difference, widened

_FIRST_MOMENTS = ("exp_avg", "momentum_buffer")


def of_loss_weights(scene: Scene, loss: Difference) -> Diagnosis | None:
    """Explains a loss that differs although no module is at fault."""
    factor = _factor_on(scene, loss)
    if factor is None:
        return of_unequal_passes(scene, scene.first_to_differ())
    found = f"The loss is {factor:.6g} times torch's."
    count = max(map(len, scene.passes(scene.groups).values()), default=1)
    if count > 1 and any(math.isclose(factor, each, rel_tol=1e-3) for each in (count, 1 / count)):
        return Diagnosis("accumulation", f"{found} {miscounted(count)}")
    return Diagnosis("scale", f"{found} Is a mean a sum?")


def miscounted(passes: int) -> str:
    """A sentence about a factor that is the number of backward passes, or one over it."""
    return f"torch adds up {passes} backward passes, and one side sums what the other averages."


def _factor_on(scene: Scene, loss: Difference) -> float | None:
    """Any loss is some multiple of another. The factor counts only if more than that speaks for it."""
    if loss.name != "value" or not loss.is_comparable or loss.arrays.expected.size != 1:
        return None
    if moments := [pair for pair in scene.differing if pair.name in _FIRST_MOMENTS and pair.is_comparable]:
        ours = np.concatenate([np.ravel(pair.arrays.found) for pair in moments])
        theirs = np.concatenate([np.ravel(pair.arrays.expected) for pair in moments])
        if (factor := common_factor(*loss.arrays, ours, theirs)) is not None:
            return factor

    # Clipping may have taken the factor out of the gradients. Then it must be a count, or one over a count.
    our_loss, their_loss = (widened(array).item().real for array in loss.arrays)
    if loss.kind != "loss" or not 0 < our_loss * their_loss < math.inf:
        return None
    count = round(max(our_loss / their_loss, their_loss / our_loss))
    factor = count if abs(our_loss) > abs(their_loss) else 1 / count
    allowed = scene.rounding.allowed(loss)
    is_telling = count > 1 and 100 * count * allowed < abs(their_loss)  # a large ratio is near some count
    return factor if is_telling and abs(our_loss / factor - their_loss) <= allowed else None


def of_unequal_passes(scene: Scene, paths: Collection[str]) -> Diagnosis | None:
    """Finds that the port gives each of torch's backward passes into `paths` a weight of its own.

    A mean of means does that, if the micro-batches have unequal numbers of tokens. Both sides start from one
    state, so whatever is linear in the gradient then differs by a weighted sum of the passes' gradients.
    """
    pairs = _linear_in_gradient(scene, paths)
    if not pairs:
        return None
    passes = scene.passes(paths)
    count = max(map(len, passes.values()), default=0)
    pairs = [pair for pair in pairs if _has_passes(pair, passes.get(pair.path, ()), count)]
    if count < 2 or sum(pair.arrays.expected.size for pair in pairs) < 4 * count:  # few numbers fit anything
        return None

    # In units of each quantity's rounding, so that one limit serves them all.
    gaps, bases = [], []
    for pair in pairs:
        ours, theirs = map(widened, pair.arrays)
        unit = scene.rounding.allowed(pair) * max(1, magnitude(ours) / magnitude(theirs))
        gaps.append((ours - theirs).ravel() / unit)
        bases.append(np.stack([widened(gradient).ravel() for gradient in passes[pair.path]], 1) / unit)
    gap, basis = np.concatenate(gaps), np.concatenate(bases)
    if not np.isfinite(basis).all() or not np.isfinite(gap).all() or magnitude(gap) < 16:
        return None
    weights, *_ = np.linalg.lstsq(basis, gap)
    if distance(basis @ weights, gap) > 1 or factor_between(gap, basis.sum(1), 1) is not None:
        return None
    text = (
        f"The port has the gradients of torch's {count} backward passes, and weighs them otherwise. Does it "
        "leave one out? Or does one side divide each micro-batch by its count, and the other by the total?"
    )
    return Diagnosis("accumulation", text)


def _linear_in_gradient(scene: Scene, paths: Collection[str]) -> list[Difference]:
    """For all of `paths`, the sharpest such quantity that differs for any. A plain SGD's step is one."""
    differing = [pair for pair in scene.differing if pair.path in paths]
    for name in ("grad", *_FIRST_MOMENTS, "param"):
        if any(pair.name == name for pair in differing):
            keys = [key for key in scene.expected if key[1] in paths and key[2] == name and key in scene.ours]
            pairs = [Difference(*key, scene.ours[key], scene.expected[key]) for key in keys]
            return [pair for pair in pairs if pair.is_comparable and magnitude(pair.arrays.expected)]
    return []


def _has_passes(pair: Difference, gradients: Collection[np.ndarray], count: int) -> bool:
    """A parameter that some pass has missed is left out, since nothing shows which one that was."""
    return len(gradients) == count and all(each.shape == pair.arrays.expected.shape for each in gradients)
