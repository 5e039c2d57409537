"""Accumulation inside `scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functional_optim as fo


def summed(params, gradients_of, batches, weights=None):
    def add(grads, item):
        return fo.accumulate(grads, gradients_of(item[0]), weight=item[1]), None

    return lax.scan(add, fo.absent_like(params), (batches, weights))[0]


def test_flags_are_ored_and_absent_values_are_ignored():
    def gradients_of(flags):
        maybes = {
            name: fo.Maybe(jnp.where(flag, 1.0, jnp.nan), flag)
            for name, flag in zip("ab", flags, strict=True)
        }
        return {**maybes, "c": None, "d": 1.0}

    grads = summed(dict.fromkeys("abcd", 0.0), gradients_of, jnp.array([[0, 0], [1, 0], [0, 0]], bool))
    assert [bool(grad.present) for grad in grads.values()] == [True, False, False, True]
    assert (grads["a"].value, grads["d"].value) == (1, 3)


def test_half_precision_gradients_are_summed_in_float32():
    param = jnp.ones((), jnp.bfloat16)
    total = summed(param, lambda one: one, jnp.ones(512, jnp.bfloat16))
    assert (total.value, total.value.dtype) == (512, jnp.float32)
    assert fo.sgd().step(param, total, fo.sgd().init(param))[0].dtype == jnp.bfloat16


def test_weights_give_the_mean_over_tokens():
    total = summed(0.0, lambda mean: mean, jnp.array([1.0, 2.0]), jnp.array([10, 100]) / 110)
    assert total.value == pytest.approx(1.90909, abs=1e-5)


@pytest.mark.parametrize(
    ("opt", "gradients", "expected", "skipped"),
    [
        (fo.sgd(lr=0.1, skip_nonfinite=True), [np.nan, 1, 1, 1, 1, 1], 0.8, 1),
        (fo.sgd(lr=lambda count: jnp.array([0.1, 0.01])[count]), [1.0, 1, 1, 1], 0.89, 0),
    ],
    ids=["a NaN window does not poison the next", "a schedule counts windows"],
)
def test_a_stream_of_micro_batches_with_a_step_after_every_second(opt, gradients, expected, skipped):
    def micro_step(carry, item):
        (param, state, grads), (index, gradient) = carry, item
        grads = fo.accumulate(grads, gradient, weight=0.5)
        step = lambda: (*opt.step(param, grads, state), fo.absent_like(param))  # noqa: E731
        return lax.cond(index % 2 == 1, step, lambda: (param, state, grads)), None

    param = jnp.ones(())
    start, items = (
        (param, opt.init(param), fo.absent_like(param)),
        (jnp.arange(len(gradients)), jnp.array(gradients)),
    )
    (param, state, grads), _ = lax.scan(micro_step, start, items)
    assert (param, state.skipped) == (pytest.approx(expected, abs=1e-12), skipped)
    assert (grads.value, grads.present) == (0, False)


@pytest.mark.usual_compiler
def test_accumulation_allocates_at_most_one_more_gradient_tree(x32):
    params = jax.device_put([np.ones((256, 256), np.float32)] * 6, jax.devices("cpu")[0])
    tree_bytes, opt = sum(w.nbytes for w in params), fo.adamw()

    def loss(params, x):
        for w in params:
            x = lax.cond(x[0] > 0, lambda x, w: jnp.tanh(x @ w), lambda x, w: x, x, w)
        return x.sum()

    def temporary_bytes(gradients, batches):
        step = jax.jit(lambda p, state, xs: opt.step(p, gradients(p, xs), state), donate_argnums=(0, 1))
        return step.lower(params, opt.init(params), batches).compile().memory_analysis().temp_size_in_bytes

    single = temporary_bytes(fo.grad(loss), np.ones(256))
    window = temporary_bytes(lambda p, xs: summed(p, lambda x: fo.grad(loss)(p, x), xs), np.ones((16, 256)))
    assert window - single <= 1.01 * tree_bytes  # the hundredth is for flags and the loop's counter
