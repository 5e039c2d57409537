"""Explaining the quantities that differ at one yield. Many follow from one cause, so the order matters."""

from __future__ import annotations

import dataclasses

import numpy as np

from functional_optim.base.messages import listing
from functional_optim.testing.buffers import diagnose_buffer
from functional_optim.testing.causes import Cause, Diagnosis, diagnose, factor_between
from functional_optim.testing.loops.loss_weights import of_loss_weights
from functional_optim.testing.loops.scene import Scene
from functional_optim.testing.loops.training_causes import of_training
from functional_optim.testing.report import Finding
from functional_optim.testing.rounding import FLOOR, distance
from functional_optim.testing.snapshot import Difference, widened


def explain(scene: Scene) -> Finding:
    """The difference that the others follow from, with its cause."""
    first = scene.differing[0]
    if scene.step == 0:
        return _of_start(scene, first)
    if misshapen := [pair for pair in scene.of_kind("update") if not pair.is_comparable]:
        return scene.finding(misshapen[0], "shape", "The loops add or remove other rows.")
    for explainer in (_of_forward_pass, _of_resizing, _of_presence):
        if (finding := explainer(scene)) is not None:
            return finding
    if (narrow := scene.narrow_state) is not None:
        # Its rounding is in every number, and would keep any other cause from fitting them.
        beyond = scene.beyond(FLOOR * narrow.epsilon)
        if not beyond.differing:
            text = (
                f"The port's optimizer keeps {narrow.name!r} in {narrow.dtype}, whose rounding explains all "
                f"that differs. Compare with a wider dtype there, or pass rtol={FLOOR * narrow.epsilon:.0e}."
            )
            return scene.finding(first, "precision", text)
        scene = beyond
    return of_training(scene) or _of_the_rest(scene)


def _of_start(scene: Scene, pair: Difference) -> Finding:
    if pair.kind == "update" and pair.is_comparable:
        diagnosis = diagnose(dataclasses.replace(pair, kind="start"), scene.evidence(pair))
        if diagnosis.cause != "unknown":
            return scene.finding(pair, *diagnosis, kind="start")
    text = (
        "The first yield holds the starting values, before any training. Read the port's from the "
        "argument of jax_loop, with interop.from_torch or Layout.read."
    )
    return scene.finding(pair, "unknown", text, kind="start")


def _of_forward_pass(scene: Scene) -> Finding | None:
    values = scene.of_kind("loss", "value")
    pair = values[0] if values else scene.differing[0]
    undrawn = ""
    if scene.unused_draws:
        undrawn = f" The port has not drawn torch's {listing(scene.unused_draws, most=4)}."
    if scene.complaints:
        return scene.finding(pair, "draws", " ".join(scene.complaints) + undrawn)
    culprit = scene.find_culprit(pair.arrays.expected if values and pair.is_comparable else None)
    if culprit.cause == "order":
        return scene.finding(pair, "order", culprit.text)
    if culprit.cause == "unknown" and not values:  # the search cannot tell, and no value speaks for a miss
        return None
    # A categorical draw's probabilities come from a model, so a module at fault explains those.
    if pair.name == "law" and (culprit.module is None or "categorical" not in pair.path):
        text = "The port draws with other probabilities or bounds than torch."
        return scene.finding(pair, "draws", text)._replace(module=culprit.module, drawn=culprit.drawn)
    is_alone = len(values) == len(scene.differing)
    if culprit.cause is None and not is_alone:
        return None
    cause: Cause = culprit.cause or "unknown"
    text = culprit.text or "The modules' outputs and the state agree, so look at how this value is computed."
    if culprit.module is None and (diagnosis := of_loss_weights(scene, pair)) is not None:
        return scene.finding(pair, *diagnosis)
    if undrawn and (culprit.module is None or culprit.drawn):  # others cannot have misled that module
        cause = "draws"
        text += (
            f"{undrawn} A draw is replayed if the port calls it as jax.random.normal or the like, between "
            "the same two yields, and with a new key. In a scan whose iterations share a key, JAX may draw "
            "only once."
        )
    return scene.finding(pair, cause, text)._replace(module=culprit.module, drawn=culprit.drawn)


def _of_resizing(scene: Scene) -> Finding | None:
    """Differences that are all in parameters whose shape has just changed."""
    pairs = scene.of_kind("update", "state")
    for pair in pairs:
        old, new = (run.get(("update", pair.path, "param")) for run in (scene.before, scene.expected))
        if old is None or new is None or old.shape == new.shape:
            return None
    if not pairs:
        return None
    text = (
        "Its shape has changed in this step. The loops keep other rows, or start new rows or state otherwise."
    )
    return scene.finding(pairs[0], "shape", text)


def _of_presence(scene: Scene) -> Finding | None:
    """A parameter that one side has stepped more often than the other."""
    for pair in scene.of_kind("state", "update"):
        is_count = pair.name == "step"
        is_ahead = is_count and pair.arrays.found > pair.arrays.expected
        is_never_stepped = pair.path not in scene.groups
        if pair.path in scene.skipped and (is_never_stepped or is_ahead):
            text = (
                "torch skips this parameter where its gradient is None: no weight decay, no moment decay, "
                "and no step counted. The port steps it. Take gradients with fo.grad and step with one of "
                "fo's optimizers, or look for a missing stop_gradient."
            )
            return scene.finding(pair, "zeros-for-none", text, kind="presence")
        if is_ahead:
            return scene.finding(
                pair, "order", "The port has stepped it more often than torch.", kind="presence"
            )
        if is_count or _is_untouched(scene, pair.path):
            text = (
                "torch has stepped it more often. In the port its gradient is absent, or its update "
                "comes later."
            )
            return scene.finding(pair, "frozen", text, kind="presence")
    return None


def _is_untouched(scene: Scene, path: str) -> bool:
    """Whether the port has left a parameter and its moments as they were. optax counts no steps for each."""
    keys = [(kind, other, name) for kind, other, name in scene.ours if other == path]
    if path not in scene.groups or not any(kind == "state" for kind, _, _ in keys):
        return False
    pairs = [Difference(*key, scene.ours[key], scene.before.get(key)) for key in keys]
    return all(pair.is_comparable and not distance(*pair.arrays) for pair in pairs)


def _of_the_rest(scene: Scene) -> Finding:
    """A difference in something that no optimizer has stepped."""
    buffers = scene.of_kind("buffer")
    statistics = [pair for pair in buffers if pair.path in scene.batch_norms]
    # An average of the model inherits a slip in BatchNorm's statistics, so those come first.
    pair = [*statistics, *scene.of_kind("update"), *buffers, *scene.of_kind("state"), *scene.differing][0]
    if pair.path in scene.waiting:
        return scene.finding(
            pair, "order", "The port has stepped it, and torch's optimizer has taken no step."
        )
    before = scene.before.get(pair.key)
    if (
        before is None
        or not pair.is_comparable
        or before.shape != pair.arrays.expected.shape
        or pair.kind == "state"
    ):
        return scene.finding(pair, "unknown", "No optimizer has stepped it, so look at what else changes it.")
    if pair.kind == "buffer":
        allowed = scene.rounding.allowed(pair)
        return scene.finding(pair, *diagnose_buffer(pair, before, allowed, scene.batch_norms.get(pair.path)))
    return scene.finding(pair, *_of_untrained_weight(scene, pair, before))


def _of_untrained_weight(scene: Scene, pair: Difference, before: np.ndarray) -> Diagnosis:
    allowed = scene.rounding.allowed(pair)
    our_move, their_move = (widened(array) - before for array in pair.arrays)
    if not their_move.any():
        if (source := _source_of(scene, pair, before)) is None:
            return Diagnosis("frozen", "torch leaves it as it is in this step, and the port changes it.")
        text = f"The port moves it towards {source!r} in this step, and torch does not. The timing differs."
        return Diagnosis("average", text)
    if distance(our_move, 0) <= allowed:
        text = "The port has not moved it. It may skip this step, or average before the update and not after."
    elif factor := factor_between(our_move, their_move, allowed):
        text = f"The port moves it {factor:.6g} times as far as torch, so the rate differs."
    else:
        source = _source_of(scene, pair, before)
        way = "another way" if source is None else f"towards {source!r}"
        text = f"The port moves it {way}. It may follow other weights, or average before their update."
    return Diagnosis("average", f"No optimizer trains it, as with a target network or an average. {text}")


def _source_of(scene: Scene, pair: Difference, before: np.ndarray) -> str | None:
    """The parameter that the port has copied into this one, or averaged it with."""
    moved = widened(pair.arrays.found) - before
    for run in (scene.ours, scene.before):
        for (kind, path, _), source in run.items():
            if kind != "update" or path == pair.path or source is None or source.shape != before.shape:
                continue
            if factor_between(moved, widened(source) - before, scene.rounding.allowed(pair)):
                return path
    return None
