"""Saved state, and training without dp-accounting."""

from pathlib import Path

import numpy as np

import functional_optim as fo
from functional_optim.base.paths import flatten
from tests.privacy.setups import compiled, private, start
from tests.support import assert_same_bits, require, run_python

FIXTURE = Path(__file__).with_name("state_v1.npz")
DATA = {"w": np.arange(24.0).reshape(8, 3)}
DP = private(fo.adam(lr=0.1), noise_multiplier=1.5)


def train(carry, steps):
    for batch in DP.batches(DATA, carry[1], physical_batch_size=2, steps=steps):
        carry = compiled(DP, *carry, batch)
    return carry


def test_a_run_resumes_from_orbax_with_its_budget_noise_and_samples(tmp_path):
    ocp = require("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", train(start(DP, w=3), 3))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", start(DP, seed=99, w=3))
    assert_same_bits(train(restored, 2), train(start(DP, w=3), 5))


def test_the_first_format_still_opens():
    """The file holds `train(start(DP, w=3), 3)` under its paths."""
    outline = flatten(start(DP, seed=99, w=3))
    with np.load(FIXTURE) as saved:
        assert sorted(saved) == sorted(outline.paths)
        params, state = train(outline.rebuild(saved[path] for path in outline.paths), 2)
    assert [column[0] for column in state.ledger] == [1.5, 0.5, 5]
    np.testing.assert_allclose(params["w"], train(start(DP, w=3), 5)[0]["w"], rtol=1e-12)


def test_training_needs_no_dp_accounting():
    script = """
import sys
sys.modules["dp_accounting"] = None
from tests.privacy.setups import *
dp = private(noise_multiplier=1.0)
state = compiled(dp, *start(dp), privacy.Batch(ones(2)))[1]
try:
    dp.epsilon(state, 1e-5)
except ImportError as error:
    print(state.steps, "torch" in sys.modules, error)
"""
    printed = run_python("-c", script)
    assert printed.startswith("1 False")
    assert "functional_optim[privacy]" in printed
