"""Groups that differ only in their rates are computed together."""

import chex
import jax
import numpy as np
import pytest

import functional_optim as fo
from tests.engine.optimizers import random_like


@pytest.mark.parametrize("scheduler", [None, fo.schedulers.StepLR(1), fo.schedulers.ReduceLROnPlateau()])
def test_the_program_does_not_grow_with_the_groups(scheduler):
    params = random_like([np.empty(2)] * 40, 0)
    rates = [0.1 * 0.9**i for i in range(40)]
    opt = fo.adamw(groups=[fo.Group(str(i), lr=lr) for i, lr in enumerate(rates)], scheduler=scheduler)
    text = jax.jit(opt.step).lower(params, params, opt.init(params)).as_text()
    assert text.count("exponential_minus_one") == 2  # the two bias corrections
    expected = [p * (1 - lr * 0.01) - lr * p / (abs(p) + 1e-8) for p, lr in zip(params, rates, strict=True)]
    chex.assert_trees_all_close(opt.step(params, params, opt.init(params))[0], expected, rtol=1e-13)
