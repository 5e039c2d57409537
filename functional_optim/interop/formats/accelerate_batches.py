"""Accelerate's `step`, which it saves with the random generators.

It counts the batches that have gone through `accelerator.accumulate`, and starts anew at the end of a
prepared data loader. A batch ends a step if it brings the count to a multiple of the accumulation.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np

from functional_optim.interop.formats.declared_loop import DeclaredLoop
from functional_optim.interop.formats.interface import Run
from functional_optim.interop.saved.tensor_files import load_file

_KEEP = "To keep it as it is, pass ignore=['step']."


def load_random_states(path: Path) -> dict[str, Any]:
    """The content of a `random_states_*.pkl`, which has NumPy's generator as an array."""
    import torch

    rebuild_array = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [rebuild_array, np.ndarray, np.dtype, type(np.dtype(np.uint32))]
    allowed.append((rebuild_array, "numpy.core.multiarray._reconstruct"))  # its name in NumPy 1
    # Leaving the context takes its entries off torch's list, even those that the user has put there.
    already_allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([each for each in allowed if each not in already_allowed]):
        return load_file(path, mapped=False)


def batches_at(run: Run, saved_batches: int, saved_steps: int | None) -> int:
    """The count after `run`, given the one in a folder, and that folder's steps if they are known."""
    loop = DeclaredLoop.among(run.arguments)
    accumulation = loop.constant_accumulation("Accelerate")
    # 0 is the count of a loop that never calls accumulate. In any other, it also starts a whole step.
    if run.steps == saved_steps or (saved_batches == 0 and not loop.arguments()):
        return saved_batches
    if accumulation is None or not run.arguments.keys() & {"steps_per_epoch", "batches_per_epoch"}:
        raise ValueError(
            f"Accelerate has counted {saved_batches} batches as the 'step' in its random states, and the "
            "folder does not show how that count goes on. Pass accumulate_grad_batches=, and "
            "batches_per_epoch= the length of the prepared data loader, or None if there is none. " + _KEEP
        )
    length = loop.steps_per_epoch
    if loop.batches_per_epoch is not None:
        length = math.ceil(loop.batches_per_epoch / accumulation)
    if loop.steps_per_epoch not in (None, length):
        raise ValueError(f"The arguments {loop.arguments()} disagree; expected steps_per_epoch={length}.")

    def steps_into_epoch(steps: int) -> int:
        return steps if length is None else steps % length

    scheduler = run.scheduler
    if saved_steps is None and (scheduler is None or scheduler.is_stepped_by_hand):
        raise ValueError(
            "Neither the optimizer nor a scheduler counts the run's steps, so the 'step' in Accelerate's "
            f"random states does not follow from state.count. {_KEEP}"
        )
    if saved_steps is not None and saved_batches // accumulation != steps_into_epoch(saved_steps):
        raise ValueError(
            f"The 'step' in Accelerate's random states is {saved_batches}; expected "
            f"{steps_into_epoch(saved_steps) * accumulation} after {saved_steps} steps with "
            f"{loop.arguments()}. Correct those arguments. {_KEEP}"
        )
    return steps_into_epoch(run.steps) * accumulation
