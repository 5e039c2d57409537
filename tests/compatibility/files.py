"""Writes and reads a run with Orbax, Flax's msgpack and pickle."""

import pickle

import jax

from tests.support import assert_same_bits, require

ocp, serialization = require("orbax.checkpoint"), require("flax.serialization")


def save(folder, optimizer, run):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.absolute() / "orbax", run)
    (folder / "orbax/commit_success.txt").write_text("Checkpoint commit was successful")  # without the path
    (folder / "run.msgpack").write_bytes(serialization.to_bytes(run))
    (folder / "run.pickle").write_bytes(pickle.dumps((optimizer, jax.device_get(run))))


def load(folder, like):
    """Returns the pickled optimizer and run, after checking that the other two files hold the same run."""
    optimizer, run = pickle.loads((folder / "run.pickle").read_bytes())
    assert_same_bits(serialization.from_bytes(like, (folder / "run.msgpack").read_bytes()), run)
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same_bits(checkpointer.restore(folder / "orbax", like), run)
    return optimizer, run
