"""Saved weight averages and a saved LBFGS state still open, whole, and continue.

`python -m tests.compatibility.test_averages_and_lbfgs FOLDER` wrote the folder `averages_and_lbfgs`. Never
write it again: it stands for the files that users already have.
"""

import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import pytest

import functional_optim as fo
from tests.compatibility import files

FOLDER = Path(__file__).with_name("averages_and_lbfgs")
METHODS = {
    "lbfgs": fo.lbfgs(max_iter=2, max_eval=9, history_size=2, line_search_fn="strong_wolfe", frozen="target"),
    "ema": fo.ema(0.5, frozen="target"),
    "swa": fo.swa(interval=2, frozen="target"),
}

pytestmark = pytest.mark.usefixtures("x32")


def start():
    params = {"w": jnp.arange(6.0).reshape(2, 3), "b": jnp.zeros(()), "target": jnp.int8(3)}
    return {"params": params, **{name: method.init(params) for name, method in METHODS.items()}}


def loss(params):
    bowl = jnp.sum(jnp.arange(1, 7).reshape(2, 3) * (params["w"] - 1) ** 2)
    return bowl + (params["b"] - params["target"]) ** 2


@jax.jit(static_argnames=list(METHODS))
def step(run, lbfgs, ema, swa):
    params, state, _ = lbfgs.step(run["params"], fo.value_and_grad(loss, frozen="target"), run["lbfgs"])
    averages = {"ema": ema.update(run["ema"], params), "swa": swa.update(run["swa"], params)}
    return {"params": params, "lbfgs": state, **averages}


def two_steps():
    """They store three pairs, so the history of two has begun to overwrite itself."""
    return step(step(start(), **METHODS), **METHODS)


def test_they_open_from_each_kind_of_file_and_continue():
    methods, run = files.load(FOLDER, start())
    assert methods == METHODS
    assert (run["lbfgs"].count, run["lbfgs"].n_iter, run["lbfgs"].history.pairs) == (2, 4, 3)
    assert (run["ema"].n_averaged, run["swa"].n_averaged, run["swa"].count) == (2, 1, 2)
    found, expected = step(run, **methods), step(two_steps(), **METHODS)
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-5)  # another machine rounds differently
    assert loss(found["params"]) < loss(run["params"]) / 2


if __name__ == "__main__":
    files.save(Path(sys.argv[1]), METHODS, two_steps())
