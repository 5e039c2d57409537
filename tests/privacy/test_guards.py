"""The life cycle's guards: eagerly, while tracing, and while a compiled program runs."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim.privacy import guards
from tests.privacy.setups import advance, compiled, gradients, linear, ones, private, start
from tests.support import assert_same_bits


def follow(dp, order, params, state):
    """F is forward, B the newest waiting backward, Z zero_grad and S step."""
    grads, waiting = None, []
    for call in order:
        if call == "F":
            waiting.append(dp.forward(linear, params, ones(2), state)[1])
        elif call == "B":
            grads = waiting.pop()(grads)
        elif call == "Z":
            grads = dp.zero_grad(grads)
        else:
            params, state = dp.step(params, grads, state)
    return params, state


def in_scan(dp, order, *carry):
    return jax.lax.scan(lambda carry, _: (follow(dp, order, *carry), None), carry, length=1)[0]


MODES = {"eager": follow, "jit": jax.jit(follow, static_argnums=(0, 1)), "scan": in_scan}


@pytest.mark.sample(every=4)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", ["ZFBSZFBS", "FBSFZBS", "FBSZFBSZ", "FBZFBSZFFBZBS", "FFBSZFBS"])
def test_every_valid_order_gives_the_same_two_steps(mode, order):
    dp = private(
        noise_multiplier=1.0 if mode == "eager" or order == "FBSFZBS" else 0.0
    )  # noise compiles slowly
    expected = advance(dp, *advance(dp, *start(dp), ones(2)), ones(2))
    params, state = MODES[mode](dp, order, *start(dp))
    np.testing.assert_allclose(params["w"], expected[0]["w"], rtol=1e-14)
    assert (state.steps, state.refused, state.ledger.steps.sum()) == (2, 0, 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("poisson", "order", "message"),
    [
        (True, "FBFB", "Poisson sampling.*zero_grad"),
        (True, "FBSFB", "Poisson sampling.*zero_grad"),
        (True, "FFBB", "Poisson sampling.*zero_grad"),
        (True, "FBSS", "used once"),
        (True, "FFBSZBS", "used once"),
        (True, "S", "no gradients"),
        (True, "FBZS", "no gradients"),
        (False, "FBSS", "used once"),
        (False, "FBSFBS", "used once"),
    ],
)
def test_invalid_orders_raise_at_their_last_call(mode, poisson, order, message):
    dp = private(poisson_sampling=poisson)
    follow(dp, order[:-1], *start(dp))
    with pytest.raises(ValueError, match=message):
        MODES[mode](dp, order, *start(dp))


def test_uncleared_gradients_are_caught_across_compiled_calls():
    dp = private()
    params, state = start(dp)
    backward = jax.jit(lambda grads: gradients(dp, params, state, ones(2), grads))
    grads = backward(None)
    with pytest.raises(ValueError, match="Poisson"):
        backward(grads)
    assert_same_bits(backward(fo.zero_grad(grads)), grads)


def test_reuse_across_compiled_calls_changes_only_the_report():
    dp = private(fo.fused_adam(lr=0.1), noise_multiplier=1.0)
    params, state = start(dp)
    grads, step = gradients(dp, params, state, ones(2)), jax.jit(dp.step)
    params, state = step(params, grads, state)
    again = step(params, grads, state)
    assert again[1].refused == 1
    assert_same_bits((again[0], again[1]._replace(refused=state.refused)), (params, state))
    assert compiled(dp, *again, ones(2))[1].steps == 2


def test_a_scan_that_reuses_gradients_steps_once():
    dp = private()
    params, state = start(dp)
    grads = gradients(dp, params, state, ones(2))
    (params, state), _ = jax.lax.scan(
        lambda c, _: (dp.step(c[0], grads, c[1]), None), (params, state), length=3
    )
    assert (params["w"], state.steps, state.refused) == (-0.5, 1, 2)


def test_gradients_can_be_a_loop_carry():
    dp = private()
    params, state = start(dp)

    def body(carry, _):
        params, grads, state = carry
        params, state = dp.step(params, grads, state)
        return (params, gradients(dp, params, state, ones(2), dp.zero_grad(grads)), state), None

    (params, _, state), _ = jax.lax.scan(
        body, (params, gradients(dp, params, state, ones(2)), state), length=3
    )
    assert (params["w"], state.steps, state.refused) == (-1.5, 3, 0)


def test_one_step_may_be_traced_in_two_branches():
    dp, other = private(), private(fo.sgd(lr=2.0))

    @jax.jit
    def step(params, state, fast):
        grads = gradients(dp, params, state, ones(2))
        return jax.lax.cond(fast, other.step, dp.step, params, grads, state)

    params, state = step(*step(*start(dp), True), False)
    assert (params["w"], state.steps, state.refused) == (-1.5, 2, 0)


def test_everything_can_be_donated():
    dp = private()
    params, state = start(dp, w=1, v=1)
    grads = gradients(dp, params, state, ones(2))
    params, state = jax.jit(lambda *args: (dp.step(*args), args[1]), donate_argnums=(0, 1, 2))(
        params, grads, state
    )[0]
    assert (params["w"], state.steps) == (-0.5, 1)


def test_tracing_leaves_nothing_behind():
    dp = private()
    gc.collect()
    before = set(guards._descent)
    with jax.checking_leaks():
        jax.eval_shape(lambda *carry: follow(dp, "FBSZFBS", *carry), *start(dp))
    gc.collect()
    assert set(guards._descent) <= before


def test_a_saturated_count_never_repeats_a_key():
    dp = private(noise_multiplier=1.0)
    params, state = start(dp)
    params, state = compiled(dp, params, state._replace(steps=jnp.int32(2**31 - 1)), ones(2))
    assert (params["w"], state.steps, state.refused) == (0, 2**31 - 1, 1)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda grads: fo.accumulate(grads, grads),
        lambda grads: fo.mask(grads, jnp.array(True)),
        lambda grads: fo.clip_grad_norm(grads, 1.0)[0],
        lambda grads: {"w": jnp.ones(1)},
    ],
    ids=["row by row sum", "run-time absence", "clipped as a batch", "ordinary gradients"],
)
def test_gradients_that_bypass_the_mechanism_are_refused(rewrite):
    dp = private()
    params, state = start(dp)
    with pytest.raises(TypeError, match="'w'.*expected per-example gradients"):
        dp.step(params, rewrite(gradients(dp, params, state, ones(2))), state)


def test_the_plain_optimizer_refuses_per_example_gradients():
    dp = private()
    params, state = start(dp)
    with pytest.raises(ValueError, match="'w' has shape"):
        dp.optimizer.step(params, gradients(dp, params, state, ones(2)), state.inner)
