"""One of the two processes of test_processes.py. It saves its part of the result, or is killed on the way."""

import os
import runpy
import signal
import sys
import types
from pathlib import Path

import jax
import numpy as np

EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel.py"
example = types.SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
STEPS, SAVE_EVERY = 12, 5

if __name__ == "__main__":
    directory, (process_id, port, last_step) = Path(sys.argv[1]), map(int, sys.argv[2:])
    jax.config.update("jax_enable_x64", True)
    example.connect(2, process_id, port)
    for step, _, *result in example.train(directory / "checkpoints", STEPS, SAVE_EVERY):  # noqa: B007
        print("step", step, flush=True)
        if step == last_step:
            os.kill(os.getpid(), signal.SIGKILL)
    parts = [np.stack([shard.data for shard in leaf.addressable_shards]) for leaf in jax.tree.leaves(result)]
    np.savez(directory / f"{process_id}.npz", *parts)
