"""Trainer's `epoch`, which counts batches as a fraction of the data's length, which is not saved."""

import math
from collections.abc import Mapping
from typing import Any

from functional_optim.interop.formats.declared_loop import DeclaredLoop


def epoch_at(step: int, progress: Mapping[str, Any], accumulation: int, loop: DeclaredLoop) -> float:
    """The `epoch` at `step`, for the run whose `trainer_state.json` is `progress`."""
    if loop.batches_per_epoch is not None:
        return _epoch(step, loop.batches_per_epoch, accumulation)
    lengths = _fitting_lengths(progress, accumulation)
    epochs = {_epoch(step, batches, accumulation) for batches in lengths}
    if len(epochs) != 1:
        fitting = f"{lengths[0]} and {lengths[-1]} both fit" if lengths else "no length fits"
        raise ValueError(
            f"The folder does not show how many batches an epoch has: {fitting} its epoch "
            f"{progress.get('epoch')} at step {progress['global_step']}. Pass batches_per_epoch=, or "
            "ignore=['epoch'] to keep that number, which Trainer only logs."
        )
    return epochs.pop()


def _epoch(step: int, batches: int, accumulation: int) -> float:
    """An epoch's last step may have fewer batches than the others."""
    epochs, steps = divmod(step, math.ceil(batches / accumulation))
    return epochs + steps * accumulation / batches


def _fitting_lengths(progress: Mapping[str, Any], accumulation: int) -> list[int]:
    """The lengths that give the saved epoch. At an epoch's end, only the log may narrow them to one."""
    step, epoch = progress["global_step"], progress.get("epoch")
    if not step or not epoch:
        return []
    longest = math.ceil(step / epoch + 1) * accumulation
    lengths = []
    for batches in range(max(longest - 3 * accumulation, 0) + 1, longest + 1):
        if math.isclose(_epoch(step, batches, accumulation), epoch, rel_tol=1e-12):
            lengths.append(batches)
    for entry in progress.get("log_history") or ():
        if len(lengths) > 1 and {"step", "epoch"} <= entry.keys():
            logged = entry["epoch"]
            lengths = [n for n in lengths if math.isclose(_epoch(entry["step"], n, accumulation), logged)]
    return lengths
