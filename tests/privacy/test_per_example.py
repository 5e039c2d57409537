"""Per-example gradients in all their forms, against `jax.grad` of each example."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functional_optim.privacy import Batch
from tests.privacy.setups import private
from tests.support import require


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def check(loss, params, batch):
    """Compares losses, gradients and the clipped sum, and returns the gradients as `backward` gave them."""
    dp = private(max_grad_norm=0.5, expected_batch_size=1)

    @jax.jit
    def both(params, batch, state):
        mean, backward = dp.forward(loss, params, batch, state)
        grads = backward()
        values = jax.tree.map(lambda _, grad: grad.value, params, grads)
        moved = jax.tree.map(jnp.subtract, params, dp.step(params, grads, state)[0])
        losses, rows = jax.lax.map(lambda example: jax.value_and_grad(loss)(params, example), batch)
        norms = jnp.linalg.norm(jnp.hstack([g.reshape(len(g), -1) for g in jax.tree.leaves(rows)]), axis=1)
        sums = jax.tree.map(lambda g: jnp.tensordot(jnp.minimum(1, 0.5 / (norms + 1e-6)), g, 1), rows)
        return grads, (mean, values, moved), (losses.mean(), rows, sums)

    grads, found, expected = both(params, batch, dp.init(params, jax.random.key(0)))
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-11, rtol=1e-11)
    return grads


LAYERS = {
    "vector": (True, lambda w, x: x @ w.reshape(6, 4)),
    "batch of one": (True, lambda w, x: x[None] @ w.reshape(6, 4)),
    "torch's layout": (True, lambda w, x: w.reshape(4, 6) @ x),
    "two input axes": (True, lambda w, x: jnp.einsum("ba,abc->c", x.reshape(3, 2), w)),
    "inside jit": (True, jax.jit(lambda w, x: jax.jit(jnp.dot)(w.reshape(4, 6), x))),
    "interleaved axes": (True, lambda w, x: jnp.einsum("b,abc->ac", x[:3], w)),
    "tied": (False, lambda w, x: w.reshape(6, 4) @ jnp.tanh(x @ w.reshape(6, 4))),
    "penalised": (False, lambda w, x: x @ w.reshape(6, 4) + jnp.sum(w**2)),
    "sequence": (False, lambda w, x: x.reshape(3, 2) @ w.reshape(2, 12)),
    "embedding": (True, lambda w, x: w[jnp.argmax(x[:2])]),
    "branch": (False, lambda w, x: jax.lax.cond(x[0] > 0, lambda: x @ w.reshape(6, 4), lambda: x[:4])),
    "scan and remat": (
        False,
        lambda w, x: jax.lax.scan(jax.checkpoint(lambda h, v: (jnp.tanh(h @ v @ v.T), None)), x[:3], w)[0],
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    factored, layer = LAYERS[name]
    grads = check(lambda w, x: jnp.sum(jnp.sin(layer(w, x))), random(2, 3, 4), random(5, 6))
    assert (sum(leaf.size for leaf in jax.tree.leaves(grads)) < 5 * 24) == factored


CONVOLUTIONS = [
    # layout, kernel, options
    (("NHWC", "HWIO", "NHWC"), (3, 3), {"window_strides": (1, 1), "padding": "SAME"}),
    (("NCHW", "OIHW", "NCHW"), (3, 4), {"window_strides": (2, 3), "padding": [(1, 2), (3, 0)]}),
    (("NHWC", "OHWI", "CNWH"), (1, 2), {"window_strides": (2, 3), "padding": [(0, 0), (-1, 1)]}),
    (
        ("NHWC", "HWIO", "NHWC"),
        (2, 2),
        {"window_strides": (1, 2), "padding": "VALID", "rhs_dilation": (2, 1)},
    ),
    (
        ("NHWC", "HWIO", "NHWC"),
        (3, 2),
        {"window_strides": (1, 1), "padding": [(2, 1), (0, 4)], "lhs_dilation": (2, 3)},
    ),
    (
        ("NHWC", "HWIO", "NHWC"),
        (3, 3),
        {"window_strides": (2, 2), "padding": "SAME", "feature_group_count": 2},
    ),
    (("NHC", "HIO", "NHC"), (5,), {"window_strides": (2,), "padding": "SAME"}),
    (("NHWDC", "HWDIO", "NHWDC"), (2, 3, 1), {"window_strides": (2, 1, 2), "padding": "SAME"}),
]


def convolution_model(layout, kernel, options):
    """The loss, its parameters, and an example's shape."""
    image = {"N": 2, "C": 2, "H": 7, "W": 8, "D": 3}
    taps = {"I": 2 // options.get("feature_group_count", 1), "O": 4, **dict(zip("HWD", kernel, strict=False))}
    shape = [image[axis] for axis in layout[0]]

    def loss(params, x):
        y = jax.lax.conv_general_dilated(x + params["x"], params["w"], dimension_numbers=layout, **options)
        return jnp.sum(jnp.sin(y + random(*y.shape)))

    return loss, {"w": random(*(taps[axis] for axis in layout[1])), "x": random(*shape)}, shape


@pytest.mark.sample(every=3)
@pytest.mark.parametrize(("layout", "kernel", "options"), CONVOLUTIONS)
def test_convolutions(layout, kernel, options):
    loss, params, shape = convolution_model(layout, kernel, options)
    examples = 35 if kernel == (3, 4) else 3  # more than one chunk, with a remainder
    check(loss, params, random(examples, *shape))


def gradients_on_a_mesh(split_by, loss, params, batch):
    dp = private()
    kind = jax.sharding.AxisType.Explicit if split_by == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    shardings = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))

    def values(params, batch):
        grads = dp.forward(loss, params, batch, dp.init(params, jax.random.key(0)))[1]()
        return jax.tree.map(lambda _, grad: grad.value, params, grads)

    if split_by == "in_shardings":
        return jax.jit(values, in_shardings=shardings)(params, batch)
    return jax.jit(values)(*jax.device_put((params, batch), shardings))


every_split = pytest.mark.parametrize("split_by", ["automatic", "explicit", "in_shardings"])


@pytest.mark.sample(every=5)
@every_split
@pytest.mark.parametrize(("layout", "kernel", "options"), CONVOLUTIONS)
def test_convolutions_on_a_mesh(layout, kernel, options, split_by):
    loss, params, shape = convolution_model(layout, kernel, options)
    batch = random(4, *shape)
    found = gradients_on_a_mesh(split_by, loss, params, batch)
    expected = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params, batch)
    for name in params:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-11)


@every_split
def test_a_single_image_that_xla_would_partition_wrongly(split_by):
    def loss(w, x):
        return jnp.sum(jnp.sin(jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", rhs_dilation=(2, 2))))

    w, batch = random(3, 3, 3, 3), random(4, 1, 3, 12, 12)
    expected = [jax.grad(loss)(w, x) for x in batch]
    np.testing.assert_allclose(gradients_on_a_mesh(split_by, loss, w, batch), expected, atol=1e-11)


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((2, 2), (2, 2), "VALID"), ((3, 3), (2, 1), "SAME"), ((2, 1), (3, 2), [(1, 1), (0, 0)])],
)
def test_max_pooling_with_ties(window, strides, padding):
    def loss(shift, x):
        y = jax.lax.reduce_window(x + shift, -jnp.inf, jax.lax.max, window, strides, padding)
        return jnp.sum(y * random(*y.shape))

    check(loss, np.zeros((7, 6)), np.round(random(4, 7, 6)))


def test_a_convolution_without_jit(x32):
    def loss(w, x):
        return jnp.sum(jax.lax.conv(x[None], w, (2,), "SAME") ** 2)

    dp, (w, batch) = private(), (jnp.asarray(random(*shape)) for shape in ((2, 1, 3), (3, 1, 6)))
    found = dp.forward(loss, w, batch, dp.init(w, jax.random.key(0)))[1]().value
    np.testing.assert_allclose(found, jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(w, batch), atol=1e-5)


def test_flax_models():
    linen, nnx = require("flax.linen"), require("flax.nnx")
    model = linen.Sequential(
        [linen.Dense(3, param_dtype=float), linen.LayerNorm(param_dtype=float), jnp.sin, jnp.sum]
    )
    check(model.apply, model.init(jax.random.key(0), jnp.ones(4)), random(5, 4))
    graph, params = nnx.split(nnx.Linear(4, 3, param_dtype=float, rngs=nnx.Rngs(0)))
    check(lambda p, x: jnp.sum(jnp.sin(nnx.merge(graph, p)(x))), params, random(5, 4))


def test_an_equinox_model_with_dropout_keys_in_the_batch():
    eqx = require("equinox")
    params, rest = eqx.partition(eqx.nn.MLP(4, "scalar", 3, 1, key=jax.random.key(0)), eqx.is_array)

    def loss(params, example):
        x, key = example
        return eqx.combine(params, rest)(eqx.nn.Dropout(0.3)(x, key=key))

    check(loss, params, (random(5, 4), jax.random.split(jax.random.key(1), 5)))


def test_the_loss_and_the_gradients_leave_padding_out_and_aux_has_every_row():
    dp, params = private(), jnp.ones(2)
    batch = Batch(jnp.array([[1.0, 2.0], [3.0, 4.0], [jnp.nan, 0.0]]), jnp.array([True, True, False]))
    state = dp.init(params, jax.random.key(0))
    (loss, aux), backward = dp.forward(lambda p, x: (p @ x, x[1]), params, batch, state, has_aux=True)
    assert (loss, aux.tolist(), backward().value.tolist()) == (5, [2, 4, 0], [[1, 2], [3, 4], [0, 0]])


def test_a_dense_layers_step_never_holds_a_matrix_for_each_example():
    dp, params, batch = private(noise_multiplier=1.0), jnp.ones((128, 128)), jnp.ones((256, 128))

    def step(params, state, batch):
        return dp.step(
            params, dp.forward(lambda w, x: jnp.sum(jnp.tanh(x @ w)), params, batch, state)[1](), state
        )

    program = jax.jit(step).lower(params, dp.init(params, jax.random.key(0)), batch).as_text()
    assert "256x128x" in program
    assert "256x128x128x" not in program
