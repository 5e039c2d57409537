"""What LBFGS promises beyond torch's values."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim.quasi_newton.iteration import iterate
from tests.support import assert_same_bits, require

OPT = fo.lbfgs(line_search_fn="strong_wolfe", history_size=4)
PARAMS = {"w": np.zeros((4, 2)), "b": np.ones(3)}


def towards(target):
    return fo.value_and_grad(lambda p: jnp.sum((p["w"] - target) ** 2) + jnp.sum(p["b"] ** 2))


def solved(target, opt=OPT, params=PARAMS):
    return opt.step(params, towards(target), opt.init(params))


def test_outside_jit_a_new_closure_is_seen_and_not_compiled_again():
    target = jnp.ones(2)

    def closure(params):
        return towards(target)(params)

    assert OPT.step(PARAMS, closure, OPT.init(PARAMS))[0]["w"][0, 0] == pytest.approx(1)
    compilations, target = iterate._cache_size(), target * 2
    assert OPT.step(PARAMS, closure, OPT.init(PARAMS))[0]["w"][0, 0] == pytest.approx(2)
    assert solved(target + 1)[0]["w"][0, 0] == pytest.approx(3)
    assert iterate._cache_size() == compilations
    assert [solved(number)[0]["w"][0, 0] for number in (4.0, 5.0)] == pytest.approx([4, 5])


def test_a_sweep_is_a_vmap():
    def run(lr):
        return solved(3.0, fo.lbfgs(lr, max_iter=2, history_size=2))[0]["w"]

    np.testing.assert_allclose(jax.vmap(run)(jnp.array([0.1, 0.5]))[1], run(0.5), rtol=1e-14)


def test_the_rate_may_follow_the_count():
    opt = fo.lbfgs(lambda count: 0.5**count, max_iter=1, history_size=1)
    state = opt.init(PARAMS)._replace(count=jnp.int32(3), n_iter=jnp.int32(1))
    assert opt.step(PARAMS, towards(1.0), state)[1].t == 0.125


def test_a_scheduler_under_scan():
    scheduler = fo.schedulers.MultiplicativeLR(lambda index: 0.5)
    opt = fo.lbfgs(0.1, max_iter=1, history_size=1, scheduler=scheduler)

    def step(carry, _):
        params, state, _ = opt.step(carry[0], towards(1.0), carry[1])
        return (params, state), state.t

    assert jax.lax.scan(step, (PARAMS, opt.init(PARAMS)), length=3)[1][1:].tolist() == [0.05, 0.025]


def test_an_optimizer_that_was_pickled_without_a_scheduler():
    old = fo.lbfgs()
    del vars(old)["scheduler"]
    assert pickle.loads(pickle.dumps(old)) == fo.lbfgs()


def test_at_a_minimum_only_the_counts_change():
    params = {"w": jnp.ones((4, 2)), "b": jnp.zeros(3)}
    one = jnp.int32(1)
    assert_same_bits(
        solved(1.0, params=params)[:2], (params, OPT.init(params)._replace(count=one, func_evals=one))
    )


def test_frozen_leaves_rows_and_half_precision(x32):
    opt = fo.lbfgs(line_search_fn="strong_wolfe", history_size=2, frozen="codes")
    params = {"codes": jnp.array([2], jnp.int8), "table": jnp.zeros((3, 2), jnp.bfloat16)}

    def closure(params):
        error = params["table"][1:2].astype(jnp.float32) - params["codes"]
        return jnp.sum(error**2), {"table": fo.Rows(jnp.array([1]), 2 * error)}

    state = opt.init(params)
    assert (state.d.shape, state.d.dtype) == ((6,), jnp.float32)
    found, _, _ = jax.jit(lambda *args: opt.step(args[0], closure, args[1]), donate_argnums=1)(params, state)
    assert_same_bits(found, {**params, "table": params["table"].at[1].set(2)})


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_parameters_stay_sharded(axis_type):
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,))):
        params = jax.device_put(PARAMS, {"w": jax.P("x"), "b": jax.P()})
        found, _, _ = jax.jit(lambda p, s: OPT.step(p, towards(3.0), s))(params, OPT.init(params))
    np.testing.assert_allclose(found["w"], 3)
    assert found["w"].sharding.is_equivalent_to(params["w"].sharding, 2)


def test_the_optimizer_and_its_state_can_be_saved():
    serialization = require("flax.serialization")
    state = solved(3.0)[1]
    assert pickle.loads(pickle.dumps(OPT)) == OPT
    assert_same_bits(serialization.from_bytes(OPT.init(PARAMS), serialization.to_bytes(state)), state)


def stepping(closure=None, params=PARAMS, opt=OPT):
    return lambda: opt.step(params, closure or towards(1.0), OPT.init(PARAMS))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fo.lbfgs(groups=[fo.Group("b")]), ValueError, "takes no groups=.*one direction"),
        (lambda: fo.lbfgs(history=3), TypeError, "Did you mean 'history_size'"),
        (lambda: fo.lbfgs(-1), ValueError, "lr is -1.0"),
        (lambda: fo.lbfgs(history_size=0), ValueError, "history_size is 0"),
        (
            lambda: fo.lbfgs(line_search_fn="armijo"),
            ValueError,
            "'armijo'; expected one of None, 'strong_wolfe'",
        ),
        (lambda: fo.sgd(groups=[fo.Group("b", OPT)]), TypeError, "LBFGS; expected an fo.Optimizer"),
        (lambda: OPT.init({"n": np.ones(2, int)}), TypeError, "'n' is int64.*frozen="),
        (stepping(PARAMS), TypeError, "closure is .* expected a function"),
        (stepping(lambda p: p["b"].sum()), TypeError, r"float64\[\], and no gradients"),
        (stepping(lambda p: (p["b"].sum(), None)), ValueError, "no gradient for any"),
        (stepping(lambda p: (p["b"], p)), TypeError, r"loss is float64\[3\]"),
        (stepping(lambda p: (1.0, {"b": p["w"]})), ValueError, "'b' has shape"),
        (stepping(params={**PARAMS, "w": np.zeros((2, 4))}), ValueError, "another parameter tree"),
        (stepping(params=collections.OrderedDict(PARAMS)), ValueError, "another parameter tree"),
        (stepping(opt=fo.lbfgs()), ValueError, r"float64\[4, 11\]; expected float64\[100, 11\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
