"""The program that a GPU or TPU gets, run on whatever device there is, against the portable one."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim.backends import accelerator as entries
from functional_optim.engine import grad_norm as screening
from functional_optim.engine import rule_call as leafwise
from functional_optim.engine.step import take_step
from tests.engine.optimizers import random_like


@pytest.mark.parametrize("windows", [False, True])
def test_each_leaf_gets_its_own_count_and_flag(windows, monkeypatch):
    if windows:  # as for hundreds of leaves
        monkeypatch.setattr(entries, "_MERGED_BYTES", 64)
        monkeypatch.setattr(entries, "_ROWS_PER_WINDOW", 8)
    count = 24
    params = random_like([np.empty(1 + i % 3) for i in range(count)], 0)
    grads = fo.mask(random_like(params, 1), [i != 5 and jnp.array(i % 4 != 1) for i in range(count)])
    opt = fo.adamw(0.1, groups=[fo.Group("1?", lr=0.3)], max_grad_norm=1.0, skip_nonfinite=True)
    state = opt.init(params)._replace(steps=jnp.arange(count, dtype=jnp.int32))

    def step_through(path):
        for module in (leafwise, screening):
            monkeypatch.setattr(module, "dispatch", lambda args, **paths: paths[path](*args))
        return jax.jit(lambda *args: take_step(opt._config, *args))(params, grads, state)

    chex.assert_trees_all_close(step_through("accelerator"), step_through("portable"), rtol=1e-13, atol=0)
