"""The program that a GPU or TPU gets, run on whatever device there is, against the portable one."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim.backends.choice import pretend
from functional_optim.jax_compat.lowering import Target
from tests.engine.optimizers import random_like
from tests.support import assert_same_bits


def step_for(target, opt, *args):
    with pretend(target):
        return opt.step(*args)


@pytest.mark.parametrize("entries", [0, 300], ids=["short vectors", "vectors too long to merge on"])
def test_each_leaf_gets_its_own_count_and_flag(entries):
    count = 24
    params = random_like([np.empty(entries or 1), *(np.empty(1 + i % 3) for i in range(count))], 0)
    flags = [i != 5 and jnp.array(i % 4 != 1) for i in range(count + 1)]
    grads = fo.mask(random_like(params, 1), flags)
    groups = [fo.Group("1?", lr=0.3)]
    opt = fo.adamw(0.1, groups=groups, stacked={"0": 0}, max_grad_norm=1.0, skip_nonfinite=True)
    state = opt.init(params)
    state = state._replace(steps=jnp.arange(len(state.steps), dtype=jnp.int32))
    found, expected = (step_for(target, opt, params, grads, state) for target in (Target("cuda"), Target()))
    chex.assert_trees_all_close(found, expected, rtol=1e-13, atol=0)


def test_a_large_leaf_is_skipped_by_a_loop(x32):
    opt, params = fo.sgd(0.5, momentum=0.9, skip_nonfinite=True), jnp.ones((4096, 4096))
    state = opt.init(params)
    with pretend(Target("cuda")):
        assert "stablehlo.while" not in jax.jit(opt.step).lower(params, params, state).as_text()
        assert "stablehlo.while" in jax.jit(opt.step).lower(params, fo.Maybe(params, True), state).as_text()
        absent = opt.step(params, fo.Maybe(params * jnp.nan, False), state)
        present = opt.step(params, fo.Maybe(params, True), state)
    assert_same_bits((absent[0], absent[1].slots), (params, state.slots))
    assert (present[0] == 0.5).all() and (present[1].slots["momentum_buffer"] == 1).all()
