"""What a release saved with pickle or Flax's msgpack still opens, whole, and continues."""

import functools
import pickle
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import functional_optim as fo
from tests.compatibility.saved_runs import optimizers, start, three_steps
from tests.support import assert_same_bits, require

FOLDER = Path(__file__).with_name("format_1")
NAMES = ["rules", "storage", "apex", "plateau", "recursion", "epochs", "scaled", "private"]

pytestmark = pytest.mark.usefixtures("x32")


@functools.cache
def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_close(found, expected):
    """Another machine may round float32 differently, and so tip a bfloat16 over to its neighbour."""
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        rtol = 1e-2 if a.dtype == "bfloat16" else 1e-4
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol=rtol, atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_optimizer_continues_its_pickled_state(name):
    old, new = unpickled("optimizers")[name], optimizers()[name]
    assert old == new
    assert hash(old) == hash(new)
    halfway = three_steps(name, new, start(name, new))
    assert_close(unpickled("states")[name], halfway)
    assert_close(three_steps(name, old, unpickled("states")[name]), three_steps(name, new, halfway))


def test_msgpack_restores_the_same_states():
    serialization = require("flax.serialization")
    target = {name: start(name, optimizers()[name]) for name in NAMES}
    restored = serialization.from_bytes(target, (FOLDER / "states.msgpack").read_bytes())
    assert_same_bits(restored, unpickled("states"))


def test_pickled_gradients_and_groups_open():
    saved = unpickled("optimizers")
    assert saved["group"] == fo.Group("*.bias", fo.sgd(), lr=0.5)
    params = dict.fromkeys("ab", np.ones(2, "float32"))
    assert_same_bits(fo.sgd().step(params, saved["grads"], fo.sgd().init(params))[0], params)
