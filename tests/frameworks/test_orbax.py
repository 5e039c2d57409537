"""Saving and restoring with Orbax."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from tests.support import assert_same_bits, require, run_python

require("orbax.checkpoint")

from tests.frameworks.saved_run import OPT, four_steps, restore, save, start  # noqa: E402


@pytest.mark.sweep
def test_a_new_process_continues_bit_for_bit(tmp_path, x32):
    halfway = four_steps(start())
    save(tmp_path / "halfway", halfway)
    run_python("-m", "tests.frameworks.saved_run", tmp_path / "halfway", tmp_path / "end")
    assert_same_bits(restore(tmp_path / "end", start()), four_steps(halfway))


def test_a_state_of_format_1_still_opens_and_continues(x32):
    run = restore(Path(__file__).parent / "state_format_1", start())
    counts = {"half": 3, "heads.0": 2, "heads.1": 1, "late": 0, "plain": 3}
    assert OPT.step_counts(run["params"], run["state"]) == counts
    assert (run["state"].count, run["state"].skipped, *run["state"].layout.values()) == (4, 1, 1)
    assert {*run["state"].slots, *run["state"].scalars} == {"exp_avg", "exp_avg_sq", "master", "mu_product"}

    def close(found, expected):  # another machine may round float32 differently
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(np.float32(found), np.float32(expected), rtol=1e-5)

    jax.tree.map(close, run, four_steps(start()))
    jax.tree.map(close, four_steps(run), four_steps(four_steps(start())))


@pytest.mark.parametrize("opt", [fo.adam(), fo.sgd()], ids=["slots", "no slots"])
@pytest.mark.parametrize("names", ["bcd", "ab", "abcd"], ids=["shifted", "fewer", "more"])
def test_restoring_into_another_tree_is_an_error(tmp_path, opt, names):
    save(tmp_path / "state", opt.init(dict.fromkeys("abc", jnp.ones(2))))
    with pytest.raises(ValueError, match="paths_"):
        restore(tmp_path / "state", opt.init(dict.fromkeys(names, jnp.ones(2))))


def test_an_abstract_target_restores_into_other_shardings(tmp_path):
    opt, params = fo.adam(), {"w": jnp.arange(4.0)}
    _, state = opt.step(params, params, opt.init(params))
    save(tmp_path / "state", state)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("model",))
    like = opt.init(jax.device_put(params, jax.NamedSharding(mesh, jax.P("model"))))
    outline = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like)
    restored = restore(tmp_path / "state", outline)
    assert_same_bits(restored, state)
    assert restored.slots["exp_avg"]["w"].sharding.spec == jax.P("model")
