"""Finding one factor on all of an optimizer's gradients, and telling where it comes from.

Summed micro-batches, other clipping and a weight on the loss all leave the same trace in the moments. The
factor counts only if torch gives the port's numbers once it has that factor too.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from functional_optim.testing.causes import Diagnosis, factor_between, times_as_large
from functional_optim.testing.loops.loss_weights import miscounted
from functional_optim.testing.loops.measuring import pairs_of
from functional_optim.testing.loops.rescaling import Rescaled, norm_of
from functional_optim.testing.loops.scene import Scene
from functional_optim.testing.rounding import distance
from functional_optim.testing.snapshot import Difference, widened

_SAME_FACTOR = 1e-3  # a factor may have been fitted to steps that are near the weights' last bits
_SAME_NORM = 2e-5  # narrow, since a norm is looked for among all the numbers of a step


def of_factor(scene: Scene, paths: Collection[str], pair: Difference) -> Diagnosis | None:
    """Explains `pair`, and all of its kind among one optimizer's parameters `paths`, by one factor."""
    try:
        doubled = scene.rescaled(paths, 2.0)
        factors = _fitted_factors(scene, pair, doubled)
        factor = next((each for each in factors if _reproduces_port(scene, paths, pair, each)), None)
        if factor is None:
            return None
        return _source_of(factor, _unclipped(scene, paths, doubled), scene.port_numbers())
    except Exception:  # a loop may not survive other gradients. The verdict stands without this cause.
        return None


def _fitted_factors(scene: Scene, pair: Difference, doubled: Rescaled) -> list[float]:
    """The factor if the quantity grows with the gradient, and the factor if it grows with its square."""
    ours, theirs = map(widened, pair.arrays)
    growth = widened(np.asarray(doubled.values[pair.key])) - theirs
    share = factor_between(ours - theirs, growth, scene.rounding.allowed(pair))
    if share is None:
        return []
    return [factor for factor in (1 + share, math.sqrt(max(1 + 3 * share, 0))) if factor]


def _reproduces_port(scene: Scene, paths: Collection[str], pair: Difference, factor: float) -> bool:
    for other in pairs_of(scene.ours, scene.rescaled(paths, factor).values):
        if other.kind != pair.kind or other.path not in paths or not other.is_comparable:
            continue
        if distance(*other.arrays) > max(1, factor**2) * scene.rounding.allowed(other):
            return False
    return True


class _Unclipped(NamedTuple):
    """One optimizer's gradient in torch, as any clipping has found it.

    Attributes:
        passes: The backward passes that it adds up.
        norms: Its norm, and that of all the step's gradients, since a loop may clip by either.
        kept: The share of it that clipping has left.
    """

    passes: int
    norms: list[float]
    kept: float


def _unclipped(scene: Scene, paths: Collection[str], run: Rescaled) -> _Unclipped:
    accumulated = {path: each for path, each in run.accumulated.items() if path in paths}
    passes = max(len(each.passes) for each in accumulated.values())
    norm = math.hypot(*(each.norm for each in accumulated.values()))
    total_norm = math.hypot(*(each.norm for each in run.accumulated.values()))
    stepped = [np.asarray(scene.expected["gradient", path, "grad"]) for path in accumulated]
    shrunk = math.hypot(*map(norm_of, stepped)) / norm
    for averaged in (1, 1 / passes):  # the loop may divide the sum before it clips
        norms = [averaged * norm, averaged * total_norm]
        if shrunk < averaged * (1 - _SAME_NORM) and _any_agree(run.numbers, norms, _SAME_NORM):
            return _Unclipped(passes, norms, shrunk / averaged)
    return _Unclipped(passes, [shrunk * norm, shrunk * total_norm], 1.0)


def _source_of(factor: float, theirs: _Unclipped, port_numbers: list[float]) -> Diagnosis | None:
    """A side is taken to clip only if it has shortened the gradient, and has computed its norm."""
    found = f"The gradient {times_as_large(factor)}"
    port_keeps = factor * theirs.kept
    miscounts = [theirs.passes, 1 / theirs.passes] if theirs.passes > 1 else []
    miscounted_norms = [norm * miscount for norm in theirs.norms for miscount in miscounts]
    has_miscounted_norm = _any_agree(port_numbers, miscounted_norms, _SAME_NORM)
    if has_miscounted_norm or _any_agree([port_keeps], miscounts, _SAME_FACTOR):
        return Diagnosis("accumulation", f"{found} {miscounted(theirs.passes)}")
    if 0 < port_keeps < 1 and _any_agree(port_numbers, theirs.norms, _SAME_NORM):
        text = f"Clipping leaves {port_keeps:.4g} of it in the port, and {theirs.kept:.4g} in torch."
        return Diagnosis("clipping", f"{found} {text}")
    if theirs.kept == 1:
        return Diagnosis("scale", f"{found} Is a mean a sum, or has the loss another weight?")
    if _any_agree([port_keeps], [1], _SAME_FACTOR):
        return Diagnosis("clipping", f"{found} torch clips it, and the port does not.")
    return None  # the port clips by another norm, to which any wrong gradient would lead


def _any_agree(numbers: Iterable[float], others: Sequence[float], share: float) -> bool:
    return any(math.isclose(number, other, rel_tol=share) for number in numbers for other in others)
