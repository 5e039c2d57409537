"""Bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from functional_optim import privacy
from tests.privacy.setups import gradients, linear, ones, private, start


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"noise_multiplier": -1.0}, ValueError, "noise_multiplier is -1.0; expected .* at least 0"),
        ({"noise_multiplier": np.nan}, ValueError, "noise_multiplier is nan"),
        (
            {"noise_multiplier": lambda count: 1.0},
            TypeError,
            "noise_multiplier is .*; expected a finite number",
        ),
        ({"sample_rate": 0}, ValueError, r"sample_rate is 0.0; expected a rate in \(0, 1\]"),
        ({"sample_rate": 1.5}, ValueError, "sample_rate is 1.5"),
        ({"max_grad_norm": np.inf}, ValueError, "max_grad_norm is inf"),
        ({"max_grad_norm": None}, TypeError, "max_grad_norm is None"),
        ({"max_grad_norm": {"w": 1.0, "v": -1.0}}, ValueError, "max_grad_norm at 'v' is -1.0"),
        ({"max_grad_norm": {"w": 1.0}}, ValueError, "no bound for 'v'"),
        ({"max_grad_norm": [1.0, 1.0]}, ValueError, "bound at '0', but there is no such parameter"),
        ({"expected_batch_size": 0}, ValueError, "expected_batch_size is 0.0"),
        ({"poisson_sampling": "no"}, TypeError, "poisson_sampling is 'no'"),
        ({"frozen": "u"}, ValueError, "'u' of frozen= matches no parameter"),
        ({"frozen": "*"}, ValueError, "matches every parameter"),
        ({"optimizer": optax.sgd(0.1)}, TypeError, "expected an fo.Optimizer"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        start(private(**options), w=1, v=1)


@pytest.mark.parametrize(
    ("loss", "batch", "error", "message"),
    [
        (linear, {"w": np.ones((2, 1)), "y": np.ones(3)}, ValueError, "'y' has 3 rows; expected 2, like 'w'"),
        (linear, {"w": 1.0}, ValueError, "leaf 'w' is .*; expected an array with a row for each example"),
        (linear, {}, ValueError, "expected at least one array"),
        (
            linear,
            privacy.Batch({"w": np.ones((2, 1))}, np.ones(3, bool)),
            ValueError,
            r"mask has shape \(3,\)",
        ),
        (linear, privacy.Batch({"w": np.ones((2, 1))}, np.ones(2)), TypeError, "mask is float64"),
        (linear, privacy.Batch({"w": np.ones((2, 1))}, last=1), TypeError, "last is"),
        (
            lambda p, x: p["w"] * x,
            np.ones(2),
            ValueError,
            r"float64\[1\] for one example; expected one scalar",
        ),
        (lambda p, x: (p["w"][0], x), np.ones(2), ValueError, "has_aux=True"),
        (lambda p, x: jnp.int32(1), np.ones(2), TypeError, "expected a real floating-point scalar"),
    ],
)
def test_bad_batches_and_losses(loss, batch, error, message):
    dp = private()
    params, state = start(dp)
    with pytest.raises(error, match=message):
        dp.forward(loss, params, batch, state)


def test_bad_keys_states_and_gradients():
    dp = private()
    params, state = start(dp)
    grads = gradients(dp, params, state, ones(2))
    with pytest.raises(TypeError, match="key is .*; expected a random key"):
        dp.init(params, 0)
    with pytest.raises(ValueError, match="expected a single key"):
        dp.init(params, jax.random.split(jax.random.key(0)))
    with pytest.raises(TypeError, match="expected the PrivateState"):
        dp.step(params, grads, state.inner)
    with pytest.raises(ValueError, match="gradient at 'v', but no such parameter"):
        dp.step(params, {"v": grads["w"]}, state)
    with pytest.raises(ValueError, match=r"'w' has shape \(1,\); expected \(2,\)"):
        dp.step({"w": jnp.ones(2)}, grads, state)
    with pytest.raises(ValueError, match="another parameter tree"):
        dp.step(params, grads, start(dp, w=1, v=1)[1])
    with pytest.raises(ValueError, match=r"state of 'w' has shape \(3,\); expected \(1,\)"):
        dp.step(params, grads, start(dp, w=3)[1])
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda state: dp.epsilon(state, 1e-5))(state)


def test_bad_sampling():
    dp = private()
    state = start(dp)[1]
    with pytest.raises(ValueError, match="physical_batch_size is 0"):
        dp.batches(np.ones(4), state, physical_batch_size=0)
    with pytest.raises(TypeError, match="steps is 2.5"):
        dp.batches(np.ones(4), state, physical_batch_size=1, steps=2.5)
    with pytest.raises(ValueError, match="'1' has 3 rows; expected 4"):
        dp.batches((np.ones(4), np.ones(3)), state, physical_batch_size=1)
    with pytest.raises(ValueError, match="no rows"):
        dp.batches(np.ones(0), state, physical_batch_size=1)
    with pytest.raises(ValueError, match="poisson_sampling is False"):
        private(poisson_sampling=False).batches(np.ones(4), state, physical_batch_size=1)


def test_shard_map_is_refused_since_it_adds_examples_before_the_clip():
    dp = private()
    params, state = start(dp)
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    loss = jax.shard_map(
        lambda batch: dp.forward(linear, params, batch, state)[0],
        mesh=mesh,
        in_specs=jax.P("data"),
        out_specs=jax.P(),
    )
    with pytest.raises(ValueError, match="Shard the batch under jit"):
        jax.eval_shape(loss, ones(4))
