"""A linear model, whose per-example gradient is the example itself."""

import jax
import jax.numpy as jnp

import functional_optim as fo
from functional_optim import privacy


def linear(params, example):
    return sum(jnp.sum(params[name] * value) for name, value in example.items())


def private(optimizer=None, **changes):
    options = {"noise_multiplier": 0.0, "max_grad_norm": 10.0, "sample_rate": 0.5, "expected_batch_size": 4}
    return privacy.make_private(optimizer or fo.sgd(lr=1.0), **{**options, **changes})


def start(dp, seed=0, **sizes):
    params = {name: jnp.zeros(size) for name, size in (sizes or {"w": 1}).items()}
    return params, dp.init(params, jax.random.key(seed))


def ones(rows):
    return {"w": jnp.ones((rows, 1))}


def gradients(dp, params, state, batch, grads=None):
    return dp.forward(linear, params, batch, state)[1](grads)


def advance(dp, params, state, batch):
    return dp.step(params, gradients(dp, params, state, batch), state)


compiled = jax.jit(advance, static_argnums=0)
