"""Counts, hyperparameters, skipping and the reading of state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functional_optim as fo
from tests.engine.optimizers import both_paths, matrices, train
from tests.support import assert_same_bits


@both_paths
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_nonfinite_step_is_skipped_and_reported(bad, fused):
    opt = fo.adam(0.1, skip_nonfinite=True, fused=fused)
    params, state = train(opt, [1.0, 1.0], [jnp.array([1.0, bad, 1.0]), jnp.ones(3)])
    np.testing.assert_allclose(params, [0.8, 0.8], atol=1e-8)
    assert (state.count, state.skipped, state.steps.tolist()) == (3, 1, [2, 2])


@both_paths
def test_neither_an_absent_nan_nor_a_norm_that_overflows_is_a_skip(fused):
    opt, params = fo.adam(skip_nonfinite=True, max_grad_norm=1.0, fused=fused), [jnp.ones(2, "float32")] * 2
    grads = [jnp.full(2, 1e20, "float32"), fo.Maybe(jnp.full(2, jnp.nan, "float32"), jnp.array(False))]
    _, state = opt.step(params, grads, opt.init(params))
    assert (state.skipped, state.steps.tolist()) == (0, [1, 0])


@both_paths
def test_counts_pass_float32s_limit_and_never_wrap(fused, x32):
    opt, params, top = fo.adam(0.1, fused=fused), [jnp.ones(2)] * 2, 2**31 - 1
    state = opt.init(params)._replace(count=jnp.int32(top), steps=jnp.array([2**24, top], jnp.int32))
    params, state = opt.step(params, params, state)
    assert (state.count, state.steps.tolist()) == (top, [2**24 + 1, top])
    np.testing.assert_allclose(params, 1 - 0.1 * 0.1 / np.sqrt(0.001), rtol=1e-6)


def test_the_learning_rate_and_the_counts_can_be_read_by_name():
    groups = [fo.Group("head.*", lr=0.5), fo.Group(["bias"], momentum=0.5)]
    opt = fo.sgd(lambda count: jnp.array([0.1, 0.01])[count], groups=groups)
    params = {"head": {"w": 1.0}, "trunk": [1.0], "bias": 1.0}
    state = opt.init(params)
    assert opt.learning_rate(state) == 0.1
    params, state = opt.step(params, {"trunk": [1.0]}, state)
    assert params["trunk"][0] == 0.9
    assert opt.learning_rate(state) == opt.learning_rate(state, ["bias"]) == 0.01
    assert opt.learning_rate(state, "head.*") == opt.learning_rate(state, 0) == 0.5
    assert opt.hyperparams(state, 1)["momentum"] == 0.5
    assert opt.step_counts(params, state) == {"bias": 0, "head.w": 0, "trunk.0": 1}


def test_an_optax_schedule_keeps_double_precision():
    param, _ = train(fo.sgd(optax.linear_schedule(0.3, 0.0, 3)), 1.0, jnp.ones(3))
    assert param == pytest.approx(0.4, abs=1e-15)


@both_paths
def test_every_hyperparameter_can_be_a_number_an_array_or_a_function(fused):
    def run(wrap):
        opt = fo.adamw(
            wrap(0.1), (wrap(0.4), wrap(0.9)), wrap(0.01), wrap(0.2), max_grad_norm=wrap(2.0), fused=fused
        )
        return train(opt, matrices(0), jax.tree.map(lambda *xs: jnp.stack(xs), matrices(1), matrices(2)))

    for wrap in (jnp.array, np.array, lambda value: lambda _: value):
        chex.assert_trees_all_close(run(wrap), run(float), atol=1e-14)


def test_a_momentum_that_is_scheduled_to_zero_is_plain_sgd():
    param, _ = train(fo.sgd(0.1, momentum=lambda _: 0.0, dampening=0.5), 1.0, jnp.ones(3))
    assert param == pytest.approx(0.7, abs=1e-15)


def test_an_eager_step_is_one_compiled_call_that_equal_optimizers_share():
    params = {f"p{i}": jnp.ones(i + 1) for i in range(20)}
    state, rates, compiled = fo.adamw().init(params), [jnp.array(0.1), jnp.array(0.2)], []

    def listener(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        for lr in rates:
            params, state = fo.adamw(lr, groups=[fo.Group("p1*", eps=0.1)]).step(params, params, state)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert len(compiled) == 1


@pytest.mark.parametrize("static", [(), (0,)])
def test_an_optimizer_can_be_an_argument_of_jit(static):
    opt, params = fo.adamw(jnp.array(0.1)), matrices()
    step = jax.jit(lambda opt, *args: opt.step(*args), static_argnums=static)
    args = params, matrices(1), opt.init(params)
    chex.assert_trees_all_close(step(opt, *args), opt.step(*args), atol=1e-15)


def test_none_among_the_parameters_is_no_parameter():
    opt, params = fo.adam(0.1), {"w": jnp.ones(2), "activation": None}
    new, state = opt.step(params, {"w": jnp.ones(2), "activation": None}, opt.init(params))
    assert new["activation"] is None
    assert state.steps.tolist() == [1]


def test_the_first_group_that_matches_wins():
    opt, params = fo.sgd(groups=[fo.Group("a", lr=0.25), fo.Group("*", lr=0.5)]), {"a": 1.0, "b": 1.0}
    assert opt.step(params, params, opt.init(params))[0] == {"a": 0.75, "b": 0.5}


def test_a_users_rule_gets_absence_groups_and_schedules():
    class Lion(fo.Rule):
        def init(self, param, options):
            return {"exp_avg": jnp.zeros_like(param)}

        def update(self, param, grad, slots, c):
            m = slots["exp_avg"]
            return param - c.lr * jnp.sign(0.9 * m + 0.1 * grad), {
                "exp_avg": c.beta * m + (1 - c.beta) * grad
            }

    opt = fo.Optimizer(
        Lion(), {"lr": lambda count: 0.5**count, "beta": 0.5}, groups=[fo.Group("b", lr=0.125)]
    )
    grads = {"a": fo.Maybe(jnp.ones(3), jnp.array([True, False, True])), "b": jnp.ones(3)}
    params, state = train(opt, {"a": 0.0, "b": 0.0}, grads)
    assert params == {"a": -1.25, "b": -0.375}
    assert state.slots["exp_avg"] == {"a": 0.75, "b": 0.875}
    assert_same_bits(state.steps, np.array([2, 3], np.int32))
