"""Complex parameters get torch's gradient, in every kind of leaf."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import privacy
from tests.support import require

torch = require("torch")

rng = np.random.default_rng(0)
PARAMS = {name: rng.normal(size=(3, 2)) + 1j * rng.normal(size=(3, 2)) for name in ("w", "a", "b", "table")}
X = rng.normal(size=(4, 3)) + 1j * rng.normal(size=(4, 3))


def loss(p, x, task, choose):
    hidden = x @ p["w"] + p["table"][np.array([2, 2])].sum(0)
    heads = [lambda: (hidden * p["a"]).sum(), lambda: (hidden * p["b"] ** 2).sum()]
    return abs(choose(task, heads) - 1j) ** 2


def torch_gradients(x):
    params = {name: torch.tensor(value, requires_grad=True) for name, value in PARAMS.items()}
    loss(params, torch.tensor(x), 1, lambda task, heads: heads[task]()).backward()
    return {
        name: np.zeros((3, 2)) if p.grad is None else p.grad.resolve_conj().numpy()
        for name, p in params.items()
    }


def ours(p, x, task=1):
    return loss(p, x, task, jax.lax.switch)


DIFFERENTIATE = {
    "grad": fo.grad(ours),
    "rows": fo.grad(ours, sparse="table"),
    "value_and_grad": lambda *args: fo.value_and_grad(ours)(*args)[1],
    "forward": lambda *args: fo.forward(ours, *args)[1](fo.absent_like(args[0])),
}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("differentiate", DIFFERENTIATE.values(), ids=DIFFERENTIATE)
def test_the_gradient_is_torchs(differentiate, wrap):
    params = jax.tree.map(jnp.asarray, PARAMS)
    dense, present = fo.densify(wrap(differentiate)(params, X[0], 1), params)
    assert not present["a"]
    for name, expected in torch_gradients(X[0]).items():
        np.testing.assert_allclose(dense[name], expected, rtol=1e-12)


def test_each_examples_gradient_is_torchs():
    dp = privacy.make_private(
        fo.sgd(), noise_multiplier=1.0, max_grad_norm=1.0, sample_rate=1.0, expected_batch_size=4
    )
    params = jax.tree.map(jnp.asarray, PARAMS)
    grads = dp.forward(ours, params, X, dp.init(params))[1]()
    for row, x in enumerate(X):
        for name, expected in torch_gradients(x).items():
            np.testing.assert_allclose(grads[name].value[row], expected, rtol=1e-12)
