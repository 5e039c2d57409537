"""What the engine promises for every rule."""

import copy
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functional_optim as fo
from tests.engine.optimizers import ALL, every_optimizer, matrices, random_like
from tests.support import assert_same_bits


def outline(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


@pytest.mark.sample(every=4)
@every_optimizer
def test_mixed_trees_keep_their_dtypes_and_absent_leaves_their_bits(make):
    dtypes = ["float16", "bfloat16", "float32", "float64"]
    dtypes += [] if make in (fo.adafactor, fo.muon) else ["complex64"]
    params = {dtype: np.empty((3, 2), jnp.dtype(dtype)) for dtype in dtypes}
    params |= {"empty": np.empty((0, 3)), "scalar": np.empty((1, 1) if make is fo.muon else ())}
    params = random_like(params, 0)
    params["float32"] = params["float32"].at[0].set(-0.0)
    opt = make(lr=0.5)
    start = params, opt.init(params)
    moved = opt.step(params, fo.mask(random_like(params, 1), jnp.array(True)), start[1])
    assert outline(moved) == outline(start)
    chex.assert_tree_all_finite(jax.tree.map(lambda x: np.asarray(x, complex), moved))
    assert all(np.any(np.asarray(moved[0][name]) != np.asarray(params[name])) for name in dtypes)

    poison = fo.mask(jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), params), jnp.array(False))
    for before in (start, moved):
        for absent in (poison, None, {}):
            params, state = opt.step(before[0], absent, before[1])
            assert state.count == before[1].count + 1
            assert_same_bits((params, state._replace(count=before[1].count)), before)


@pytest.mark.sample(every=4)
@every_optimizer
def test_vmap_sweeps_the_learning_rate_and_the_flags(make):
    params, grads = matrices(0), matrices(1)

    def run(lr, present):
        opt = make(lr=lr)
        new, state = opt.step(params, fo.mask(grads, {"a": True, "b": present}), opt.init(params))
        return new, state.steps

    lrs, flags = jnp.array([0.1, 0.3]), jnp.array([True, False])
    swept = jax.jit(jax.vmap(run))(lrs, flags)
    for i in range(2):
        chex.assert_trees_all_close(
            jax.tree.map(lambda x, i=i: x[i], swept), run(lrs[i], flags[i]), atol=1e-12
        )


@pytest.mark.sample(every=7)
@every_optimizer
def test_grad_through_steps_matches_finite_differences(make):
    params, grads = matrices(0), matrices(1)
    grads["a"] = grads["a"].at[0].set(0.0)  # the root of a zero moment has no finite derivative
    grads["b"] = fo.Maybe(jnp.full((5, 2), jnp.nan), jnp.array(False))

    @jax.jit
    def loss(lr, scale):
        opt = make(lr=lr, max_grad_norm=1.0)
        scaled = {**grads, "a": grads["a"] * scale ** jnp.arange(4)}
        new, _ = jax.lax.fori_loop(
            0, 2, lambda _, c: opt.step(c[0], scaled, c[1]), (params, opt.init(params))
        )
        return sum(jnp.sum(jnp.sin(leaf)) for leaf in new.values())

    by_lr, by_scale = jax.jit(jax.grad(loss, (0, 1)))(0.1, 1.5)
    assert by_lr == pytest.approx(float(loss(0.1 + 1e-6, 1.5) - loss(0.1 - 1e-6, 1.5)) / 2e-6, rel=1e-6)
    if make is fo.muon:  # a staircase in its gradient, which it rounds to bfloat16
        assert np.isfinite(by_scale)
    else:
        expected = float(loss(0.1, 1.5 + 1e-5) - loss(0.1, 1.5 - 1e-5)) / 2e-5
        assert by_scale == pytest.approx(expected, rel=1e-5, abs=1e-9)


@pytest.mark.sample(every=4)
@every_optimizer
def test_inputs_change_only_when_donated(make):
    opt, params, grads = (
        make(lr=0.1, master_weights=True),
        matrices(0, jnp.bfloat16),
        matrices(1, jnp.bfloat16),
    )
    params["b"] = params["b"].astype(jnp.float32)
    state = opt.init(params)
    before = jax.tree.map(np.array, (params, grads, state))
    expected = opt.step(params, grads, state)
    assert_same_bits((params, grads, state), before)
    params, state = jax.tree.map(jnp.copy, params), opt.init(params)  # numpy's views would block donation
    assert_same_bits(jax.jit(opt.step, donate_argnums=(0, 2))(params, grads, state), expected)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((params, state.slots)))
    assert_same_bits(grads, before[1])


@pytest.mark.sample(every=4)
@every_optimizer
def test_update_is_step_in_optaxs_form(make):
    opt, params = make(lr=0.1), matrices(0)
    params["b"] = params["b"].at[0].set(jnp.array([0.0, -0.0]))
    grads = {"a": matrices(1)["a"], "b": fo.Maybe(jnp.full((5, 2), jnp.nan), jnp.array(False))}
    updates, state = opt.update(grads, opt.init(params), params)
    new = optax.apply_updates(params, updates)
    chex.assert_trees_all_close((new, state), opt.step(params, grads, opt.init(params)), atol=1e-14)
    assert_same_bits(new["b"], params["b"])


@every_optimizer
def test_an_optimizer_is_an_immutable_value(make):
    def build(lr=0.1, pattern="a"):
        return make(lr=lr, groups=[fo.Group(pattern, lr=0.2)])

    opt = build()
    assert isinstance(opt, optax.GradientTransformationExtraArgs)
    assert len({opt, build(), copy.deepcopy(opt), pickle.loads(pickle.dumps(opt))}) == 1
    assert opt != build(lr=0.3)
    assert opt != build(pattern="b")
    assert build(jnp.array(0.1)) == build(jnp.array(0.1)) != build(jnp.array(0.2))
    with pytest.raises(AttributeError, match="immutable"):
        opt.lr = 1.0


def test_different_rules_are_different_optimizers():
    assert len({make() for make in ALL.values()}) == len(ALL)
