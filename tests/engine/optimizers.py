"""Every constructor, with options that give it all of its slots."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo

ELEMENTWISE = {
    "adam": functools.partial(fo.adam, amsgrad=True, weight_decay=0.1),
    "adamw": fo.adamw,
    "adamw-xla": functools.partial(fo.adamw, fused=False),
    "fused_adam": fo.fused_adam,
    "sgd": functools.partial(fo.sgd, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "rmsprop": functools.partial(fo.rmsprop, momentum=0.9, centered=True),
    **{
        name: getattr(fo, name)
        for name in ["adamax", "nadam", "radam", "adagrad", "adadelta", "asgd", "rprop"]
    },
}
ALL = {**ELEMENTWISE, "adafactor": fo.adafactor, "muon": fo.muon}

every_optimizer = pytest.mark.parametrize("make", ALL.values(), ids=ALL)
both_paths = pytest.mark.parametrize("fused", [None, False], ids=["fastest", "xla"])


def random_like(tree, seed):
    rng = np.random.default_rng(seed)

    def draw(leaf):
        real, imaginary = rng.standard_normal((2, *leaf.shape))
        return jax.device_put(
            np.asarray(real + 1j * imaginary if jnp.iscomplexobj(leaf) else real).astype(leaf.dtype)
        )

    return jax.tree.map(draw, tree)


def matrices(seed=0, dtype=np.float64):
    return random_like({"a": np.empty((3, 4), dtype), "b": np.empty((5, 2), dtype)}, seed)


def train(opt, params, grads, state=None):
    """Takes a step for each entry along the gradients' first axis, in one scan."""
    carry = params, opt.init(params) if state is None else state
    return jax.lax.scan(lambda carry, g: (opt.step(carry[0], g, carry[1]), None), carry, grads)[0]
