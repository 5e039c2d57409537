"""GradScaler on its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from tests.support import ROOT, assert_same_bits

OPT = fo.sgd(1.0)


def one_step(scaler, grad, opt=OPT):
    params = jnp.ones(2, jnp.float32)
    return scaler.step(opt, params, jnp.full(2, grad, jnp.float32), opt.init(params), scaler.init())


def test_an_overflow_keeps_every_bit_but_the_clocks(x32):
    opt, scaler = fo.nadam(master_weights=True), fo.GradScaler()
    params = {"a": jnp.ones(3, jnp.float16), "b": jnp.ones(3, jnp.float16)}
    params, state, scaler_state = scaler.step(opt, params, params, opt.init(params), scaler.init())
    after = scaler.step(opt, params, {**params, "b": params["b"].at[1].set(jnp.inf)}, state, scaler_state)
    kept = state._replace(count=state.count + 1, skipped=state.skipped + 1)
    assert_same_bits(after, (params, kept, fo.ScalerState(jnp.float32(2**15), jnp.int32(0))))


def test_scaling_rescues_float16_gradients(x32):
    def train(scaler):
        opt, params = fo.adam(0.05, eps=1e-12, master_weights=True), jnp.ones(2, jnp.float16)

        def step(_, carry):
            params, state, scaler_state = carry
            grads = fo.grad(lambda p: scaler.scale(1e-9 * jnp.sum(p).astype(jnp.float32), scaler_state))(
                params
            )
            return scaler.step(opt, params, grads, state, scaler_state)

        return jax.lax.fori_loop(0, 10, step, (params, opt.init(params), scaler.init()))[0]

    np.testing.assert_array_equal(train(fo.GradScaler(enabled=False)), 1)
    np.testing.assert_allclose(train(fo.GradScaler()), 0.5, atol=1e-3)


def test_a_float16_loss_and_gradient_are_widened():
    scaler = fo.GradScaler()
    assert_same_bits(scaler.scale([jnp.float16(2)], scaler.init()), [jnp.float32(2**17)])
    grads, _ = scaler.unscale({"a": jnp.float16(2**-20), "b": None}, scaler.init())
    assert_same_bits(grads, {"a": jnp.float32(2**-36), "b": None})


def test_the_scale_stays_where_its_inverse_is_usable(x32):
    params, _, top = one_step(fo.GradScaler(2.0**100, growth_interval=1), 2.0**100)
    assert (params[0], top.scale) == (0, 2.0**100)
    assert one_step(fo.GradScaler(2.0**-100), jnp.nan)[2].scale == 2.0**-100


def test_disabled_is_the_plain_step():
    scaler = fo.GradScaler(enabled=False)
    params, _, scaler_state = one_step(scaler, 0.25)
    assert (params[0], scaler_state.scale, scaler.scale(3.0, scaler_state)) == (0.75, 1, 3.0)
    assert scaler.unscale(3.0, scaler_state)[0] == 3.0


def test_no_gradients_at_all_is_no_overflow():
    scaler, params = fo.GradScaler(), jnp.ones(2)
    grads, midway = scaler.unscale(None, scaler.init())
    for scaler_state in (scaler.init(), midway):
        _, state, after = scaler.step(OPT, params, grads, OPT.init(params), scaler_state)
        assert (state.skipped, after.scale) == (0, 2**16)


def test_state_saved_by_the_first_release_still_fits():
    with np.load(ROOT / "tests" / "scaler" / "scaler_v1.npz") as file:
        assert_same_bits(fo.ScalerState(**file), one_step(fo.GradScaler(), 1.0)[2])


def unscale_twice():
    scaler = fo.GradScaler()
    return scaler.unscale(*scaler.unscale(jnp.ones(2), scaler.init()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fo.GradScaler("cuda"), TypeError, "no device argument"),
        (lambda: fo.GradScaler(0), ValueError, "init_scale is 0.0"),
        (
            lambda: fo.GradScaler(growth_factor=1),
            ValueError,
            "growth_factor is 1.0; expected a number above 1",
        ),
        (lambda: fo.GradScaler(backoff_factor=1), ValueError, "backoff_factor is 1.0"),
        (lambda: fo.GradScaler(growth_interval=0), ValueError, "growth_interval is 0"),
        (lambda: jax.jit(fo.GradScaler)(2.0), TypeError, "init_scale is"),
        (
            lambda: fo.GradScaler().scale(1.0, OPT.init(jnp.ones(2))),
            TypeError,
            "what GradScaler.init returned",
        ),
        (lambda: fo.GradScaler().unscale({"a": jnp.int32(1)}, fo.GradScaler().init()), TypeError, "at 'a'"),
        (unscale_twice, RuntimeError, "already called"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
