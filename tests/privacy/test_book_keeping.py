"""Layers over a sequence keep their gradients as factors, with `jax.grad`'s values and within the bound."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import functional_optim as fo
from functional_optim.privacy import Batch
from tests.privacy.sequence_models import FACTORED, STACKINGS, WHOLE, D, generated, model, routed
from tests.privacy.setups import private
from tests.privacy.test_per_example import check, random


def holds_a_whole_gradient(grads, params):
    return any(leaf.size >= 3 * params["w"].size / 2 for leaf in jax.tree.leaves(grads["w"]))


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("layer", FACTORED)
def test_a_layer_is_found_inside_a_scan_and_a_checkpoint(layer):
    loss, params = model([(layer, "scan and checkpoint")])
    assert not holds_a_whole_gradient(check(loss, params, random(3, 3, D))[0], params[0])


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("stacking", STACKINGS)
def test_a_layer_is_found_however_it_is_stacked(stacking):
    loss, params = model([("heads", stacking)])
    assert not holds_a_whole_gradient(check(loss, params, random(3, 2, D))[0], params[0])


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(("layer", "tokens"), [*((layer, 3) for layer in WHOLE), ("dense", 13), ("tied", 7)])
def test_other_layers_and_long_sequences_get_whole_gradients(layer, tokens):
    loss, params = model([(layer, "alone")])
    assert holds_a_whole_gradient(check(loss, params, random(3, tokens, D))[0], params[0])


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("seed", range(6))
def test_a_generated_model(seed):
    check(*generated(seed))


@pytest.mark.parametrize("inside", ["shard_map", "while_loop"])
def test_ragged_experts_where_no_factors_are_found(inside):
    mesh = jax.make_mesh((2,), ("model",), (AxisType.Auto,))

    def loss(w, x):
        if inside == "shard_map":
            specs = {"in_specs": (P(None, None, "model"), P()), "out_specs": P(None, "model")}
            return jnp.sum(jnp.sin(jax.shard_map(routed, mesh=mesh, **specs)({"w": w}, x)))
        fixed = {"w": jax.lax.stop_gradient(w)}
        _, y = jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, routed(fixed, c[1])), (0, x))
        return jnp.sum(jnp.sin(y @ w[0]))

    check(loss, random(3, D, D) / 4, random(3, 4, D))


def test_an_image_convolution_with_few_pixels():
    def loss(w, x):
        layout = ("NCHW", "OIHW", "NHWC")
        return jnp.sum(jnp.sin(jax.lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=layout)))

    params = random(24, 8, 3, 2)
    assert not holds_a_whole_gradient({"w": check(loss, params, random(3, 1, 8, 4, 3))}, {"w": params})


ROUNDED = {
    "product": lambda rounded, w, x: x @ rounded(w),
    "scaled and transposed": lambda rounded, w, x: x @ (0.3 * rounded(w / 0.3).T),
    "lookup": lambda rounded, w, x: rounded(w)[jnp.argmax(x, axis=1)],
    "tied": lambda rounded, w, x: jnp.tanh(x @ rounded(w)) @ w,
    "loop": lambda rounded, w, x: jax.lax.scan(lambda h, v: (jnp.tanh(h @ rounded(w) + v),) * 2, x[0], x)[1],
}


@pytest.mark.sample(every=4)
@pytest.mark.parametrize("narrow", [jnp.float8_e4m3fn, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("layer", ROUNDED)
def test_a_weight_that_is_cast_down_and_up_has_its_gradient_rounded(layer, narrow):
    def loss(w, x):
        return jnp.sum(jnp.sin(ROUNDED[layer](lambda w: w.astype(narrow).astype(float), w, x)))

    check(loss, random(D, D) / 4, random(3, 3, D))


def test_a_product_in_float8_has_its_gradient_rounded():
    def loss(w, x):
        w, x = w.astype(jnp.float8_e4m3fn), x.astype(jnp.float8_e4m3fn)
        return jnp.sum(jnp.sin(jnp.dot(x, w, preferred_element_type=float)))

    check(loss, random(D, D) / 4, random(3, 3, D))


@pytest.mark.parametrize(
    ("held", "computed"), [("float32", "bfloat16"), ("float32", "float16"), ("bfloat16", "float32")]
)
def test_mixed_precision_keeps_the_factors(held, computed, x32):
    loss, params = model([("tied lookup", "scan and checkpoint"), ("scaled", "alone")], compute=computed)
    params, dp = jax.tree.map(lambda leaf: jnp.asarray(leaf, held), params), private()
    state = dp.init(params, jax.random.key(0))
    grads = jax.eval_shape(lambda: dp.forward(loss, params, random(3, 3, D), state)[1]())
    assert not any(map(holds_a_whole_gradient, grads, params))


def clipped_sum(loss, params, bound):
    """A compiled function of a batch and its mask, which returns the sum in float32 or wider."""
    dp = private(max_grad_norm=bound, expected_batch_size=1)
    state = dp.init(params, jax.random.key(0))

    @jax.jit
    def pending(batch, mask):
        grads = dp.forward(loss, params, Batch(batch, mask, last=False), state)[1]()
        return dp.step(params, grads, state)[1].pending

    return lambda *args: np.concatenate([np.float64(x).ravel() for x in jax.tree.leaves(pending(*args))])


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(
    ("seed", "dtype"),
    [
        *enumerate([jnp.bfloat16, jnp.float16] * 2, 100),
        *((seed, jnp.bfloat16) for seed in (298, 376)),  # a long run of additions would lose part of the norm
        *((seed, jnp.bfloat16) for seed in (392, 364)),  # XLA would round for the norm, and not for the sum
    ],
)
def test_one_example_never_moves_the_sum_past_the_bound(seed, dtype, x32):
    loss, params, batch = generated(seed, dtype)
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype if seed % 4 < 2 else jnp.float32), params)
    total = clipped_sum(loss, params, 0.01)
    batch = batch * np.array([1e-3, 1, 1, 30])[:, None, None]
    everyone = total(batch, np.ones(4, bool))
    moves = [np.linalg.norm(everyone - total(batch, np.arange(4) != left_out)) for left_out in range(4)]
    assert 0.01 * 0.999 < max(moves) <= 0.01 * (1 + 1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_bound_holds_where_large_tokens_cancel(dtype, x32):
    total = clipped_sum(lambda w, x: jnp.vdot(x[0] @ w, x[1]), jnp.zeros((256, 256), dtype), 1.0)
    rng, moves = np.random.default_rng(0), []
    for gap in np.logspace(-7, 0, 200):
        inputs = np.tile(rng.uniform(1, 2, 256), (8, 1)) + gap * rng.normal(size=(8, 256))
        cotangents = 1e4 * np.outer([1, -1] * 4, rng.uniform(1, 2, 256))
        moves.append(np.linalg.norm(total(jnp.asarray([[inputs, cotangents]], dtype), np.ones(1, bool))))
    assert 0.999 < max(moves) <= 1 + 1e-6


def bilinear(params, example):
    """Its gradient for `w` has the example's two halves as factors."""
    return jnp.vdot(example[0] @ params["w"] + params["b"], example[1])


def hard_batch():
    """Ordinary examples, and those whose factors do not show their norm in float32."""
    batch = np.random.default_rng(0).normal(size=(8, 2, 8, 64))
    batch[1, 0] = batch[1, 0, 0] + batch[1, 0] / 100  # the tokens cancel to a hundredth
    batch[1, 1] = np.outer([1, -1] * 4, batch[1, 1, 0])
    batch[3] *= np.array([1e-21, 1e17])[:, None, None]  # one factor's squares underflow
    batch[4] *= np.array([1e20, 1e-20])[:, None, None]  # or they overflow
    batch[6] = np.nan
    return np.float32(batch)


def whole_clipped_sum(params, batch, bound):
    """By `jax.grad`, with a bound for each leaf."""
    grads = jax.vmap(jax.grad(bilinear), (None, 0))(params, batch)
    rows = [grads[name].reshape(len(batch), -1) for name in ("b", "w")]
    weights = [jnp.minimum(1, bound / (jnp.linalg.norm(leaf, axis=1) + 1e-6)) for leaf in rows]
    return jnp.concatenate([weight @ leaf for weight, leaf in zip(weights, rows, strict=True)])


@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit])
def test_an_example_whose_factors_hide_its_norm_is_clipped_by_its_true_one(kind, x32):
    params, batch = {"b": jnp.zeros(64), "w": jnp.zeros((64, 64))}, hard_batch()
    masks = [*np.eye(8, dtype=bool)[[1, 3, 4]], np.arange(8) < 7]
    expected = [whole_clipped_sum(params, batch[mask & (np.arange(8) != 6)], 1e-3) for mask in masks]
    with contextlib.nullcontext() if kind is None else jax.set_mesh(jax.make_mesh((4,), ("d",), (kind,))):
        if kind is not None:
            batch = jax.device_put(batch, P("d"))
        total = clipped_sum(bilinear, params, {"b": 1e-3, "w": 1e-3})
        sums = [total(batch, mask) for mask in masks]
    for ours, theirs in zip(sums, expected, strict=True):
        assert np.linalg.norm(ours[64:] - theirs[64:]) < 2e-5 * np.linalg.norm(theirs[64:])


def test_a_step_with_such_an_example_can_be_differentiated():
    params, batch = {"b": jnp.zeros(64), "w": jnp.zeros((64, 64))}, np.float64(hard_batch()[:3])
    batch[1, 1, 0] += 1e-3  # or the norm of `b` is 0, which has no derivative
    dp = private(max_grad_norm={"b": 0.5, "w": 0.5}, expected_batch_size=1)
    state, direction = dp.init(params, jax.random.key(0)), random(64 + 64 * 64)

    def ours(batch):
        new, _ = dp.step(params, dp.forward(bilinear, params, batch, state)[1](), state)
        return -jnp.concatenate([new["b"], new["w"].ravel()]) @ direction

    expected = jax.grad(lambda batch: whole_clipped_sum(params, batch, 0.5) @ direction)(batch)
    np.testing.assert_allclose(jax.jit(jax.grad(ours))(batch), expected, rtol=1e-8, atol=1e-10)


@pytest.mark.usual_compiler
@pytest.mark.parametrize("side", [16, 17], ids=["one token", "four tokens"])
def test_the_bound_holds_where_small_inputs_vanish_beside_a_large_one(side, x32):
    def loss(w, x):
        return jax.lax.conv_general_dilated(x[None], w, (1, 1), "VALID").sum()

    total = clipped_sum(loss, jnp.zeros((16, 256, 16, 16)), 1.0)
    for small in (1e-4, 2e-4):
        image = np.full((1, 256, side, side), small)
        image[0, 0, 0, 0] = 1
        assert 0.999 < np.linalg.norm(total(image, np.ones(1, bool))) <= 1 + 1e-6


def test_the_allowance_for_rounding_leaves_an_ordinary_example_alone(x32):
    total = clipped_sum(lambda w, x: jnp.vdot(x[0] @ w, x[1]), jnp.zeros((1024, 1024)), 1.0)
    batch = random(1, 2, 256, 1024) + np.array([1, 0])[:, None, None]
    assert 1 - 2e-5 < np.linalg.norm(total(batch, np.ones(1, bool))) <= 1


@pytest.mark.parametrize(("layer", "tokens", "trained"), [("merged lora", 5, "a"), ("recurrent", 101, "w")])
def test_a_scan_stacks_no_factors_that_are_larger_than_their_gradients(layer, tokens, trained):
    loss, params = model([(layer, "scan and checkpoint")])
    dp = private(frozen=["0.w", "0.b"] if trained == "a" else None)
    state, batch = dp.init(params, jax.random.key(0)), random(3, tokens, D)
    jaxpr = jax.make_jaxpr(lambda: dp.forward(loss, params, batch, state)[1]())().jaxpr
    backward = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan"][-1]
    assert max(var.aval.size for var in backward.outvars) <= max(3 * params[0][trained].size, batch.size)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_large_whole_gradients_are_summed_row_by_row(dtype, x32):
    def loss(w, x):
        return jnp.sum(jnp.sin(w * x))

    params, batch = jnp.asarray(random(70, 64), dtype), jnp.asarray(random(5, 70, 64), dtype)
    rows = np.float64(jax.vmap(jax.grad(loss), (None, 0))(params, batch[:3])).reshape(3, -1)
    expected = (rows * 0.5 / np.linalg.norm(rows, axis=1, keepdims=True)).sum(0)
    total = clipped_sum(loss, params, 0.5)(batch.at[3:].set(jnp.nan), np.arange(5) < 4)
    np.testing.assert_allclose(
        total, expected, rtol=0, atol=2 * jnp.finfo(dtype).eps * abs(expected).max() + 1e-8
    )


def test_a_batch_of_no_rows_adds_nothing():
    loss, params = model([("tied lookup", "alone"), ("ragged experts", "alone")])
    assert not clipped_sum(loss, params, 0.5)(random(0, 3, D), np.ones(0, bool)).any()


def test_padding_and_an_example_that_is_not_finite_add_nothing():
    loss, params = model([("tied lookup", "alone"), ("ragged experts", "alone")])
    total, batch = clipped_sum(loss, params, 0.5), random(4, 3, D)
    expected = total(batch, np.arange(4) < 2)
    batch[2, 1], batch[3] = np.inf, np.nan
    np.testing.assert_array_equal(total(batch, np.arange(4) < 3), expected)


@pytest.mark.parametrize(
    ("kind", "tokens"), [(AxisType.Explicit, 2), (AxisType.Auto, 2), (AxisType.Explicit, 16)]
)
def test_fsdp_takes_the_step_of_one_device(kind, tokens):
    params = {
        "words": random(40, D),
        "layers": {"w": random(2, D, D) / 4, "b": random(2, D), "experts": random(2, 3, D, D) / 4},
    }
    specs = {
        "words": P("fsdp", "model"),
        "layers": {"w": P(None, "fsdp", "model"), "b": P(None, "fsdp"), "experts": P(None, None, "fsdp")},
    }
    words = np.random.default_rng(0).integers(0, 40, (4, tokens))
    dp = private(fo.adamw(), noise_multiplier=0.01, max_grad_norm=0.5)

    def step(params, state, words, gathered):
        @jax.checkpoint
        def layer(x, p):
            p = gathered(p)
            x = jnp.tanh(x @ p["w"] + p["b"])
            return x + routed({"w": p["experts"]}, x), None

        def loss(params, words):
            table = gathered(params["words"])
            return jnp.sum(jnp.sin(jax.lax.scan(layer, table[words], params["layers"])[0] @ table.T))

        grads = dp.forward(loss, params, words, state)[1]()
        return *dp.step(params, grads, state), grads["words"].value

    step = jax.jit(step, static_argnums=3)
    expected = step(params, dp.init(params, jax.random.key(0)), words, lambda tree: tree)
    with jax.set_mesh(jax.make_mesh((2, 2), ("fsdp", "model"), (kind,) * 2)):
        params, words = jax.device_put((params, words), (specs, P("fsdp")))
        state = dp.init(params, jax.random.key(0))
        found = step(
            params, state, words, lambda tree: jax.reshard(tree, P()) if kind == AxisType.Explicit else tree
        )
    for new, old in zip(*map(jax.tree.leaves, (found[:2], (params, state))), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, new.ndim)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-10, rtol=1e-10)
