"""A loss inside `auto_axes`, under FSDP over explicit axes, gives the step of one device in every call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import functional_optim as fo
from functional_optim import privacy

OPT = fo.sgd(lr=1.0, weight_decay=0.1, groups=[fo.Group("table", weight_decay=0.0)])
DP = privacy.make_private(OPT, noise_multiplier=0, max_grad_norm=0.01, sample_rate=0.1, expected_batch_size=4)


def model(kind, params, words):
    def layer(h, w):
        if "cond" in kind:
            return jax.lax.cond(w[0, 0] > 0, lambda: jnp.tanh(h @ w), lambda: h), None
        return jnp.tanh(h @ w), None

    layer, h = jax.checkpoint(layer) if "checkpoint" in kind else layer, params["table"][words]
    if "scan" in kind:
        h, _ = jax.lax.scan(layer, h, params["stack"])
    else:
        h, _ = layer(layer(h, params["stack"][0])[0], params["stack"][1])
    h = jax.lax.cond(words.sum() < 0, lambda: h * params["idle"], lambda: h)
    return jnp.sin(h @ params["table"].T if "tied" in kind else h + params["table"][words[..., ::-1]]).mean()


def stepped(params, grads):
    return OPT.step(params, grads, OPT.init(params))[0]


def private_step(loss, params, batches):
    state = DP.init(params, jax.random.key(0))
    return DP.step(params, DP.forward(loss, params, batches[0], state)[1](), state)[0]


CALLS = {
    "private": private_step,
    "microbatched": lambda loss, p, batches: stepped(p, fo.microbatched(loss)(p, batches)[1]),
    "sparse": lambda loss, p, batches: stepped(p, fo.grad(loss, sparse="table")(p, batches[0])),
    "forward": lambda loss, p, batches: stepped(p, fo.forward(loss, p, batches[0])[1](p)),
    "minimize": lambda loss, p, batches: OPT.minimize(loss, p, OPT.init(p), batches[0])[0],
}


@pytest.mark.sample(every=6)
@pytest.mark.parametrize(
    ("kind", "wrap"),
    [("scan cond", jax.jit), ("tied scan checkpoint", jax.jit), ("unrolled", lambda function: function)],
    ids=["scan cond", "tied scan checkpoint", "unrolled, without jit"],
)
@pytest.mark.parametrize("call", CALLS)
def test_the_step_is_that_of_one_device(call, kind, wrap):
    rng = np.random.default_rng(0)
    params = {"table": rng.normal(size=(40, 16)), "stack": rng.normal(size=(2, 16, 16)) / 4}
    params["idle"], params["stack"][:, 0, 0] = np.ones(16), [1, -1]
    batches, loss = rng.integers(0, 40, (2, 4, 3)), functools.partial(model, kind)
    expected = jax.jit(functools.partial(CALLS[call], loss))(params, batches)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        specs = {"table": P("data"), "stack": P(None, "data"), "idle": P()}, P(None, "data")
        step = wrap(functools.partial(CALLS[call], jax.sharding.auto_axes(loss, out_sharding=P())))
        result = step(*jax.device_put((params, batches), specs))
    for name in params:
        np.testing.assert_allclose(result[name], expected[name], rtol=0, atol=1e-12)
