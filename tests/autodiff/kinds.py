"""A short way to write down which gradients are there."""

import jax
import jax.numpy as jnp
import numpy as np

import functional_optim as fo


def letters(names="abc"):
    """One small parameter for each letter."""
    return {name: jnp.array([0.3, -1.2]) + i for i, name in enumerate(names)}


def kinds(grads):
    """Spells a flat dict of gradients: `a` for an array, `a+` or `a-` for a `Maybe`, nothing for `None`."""
    return " ".join(
        name + ("-+"[bool(grad.present)] if isinstance(grad, fo.Maybe) else "")
        for name, grad in sorted(grads.items())
        if grad is not None
    )


def assert_dense_equal(grads, expected):
    """Checks that `grads` with zeros for what is absent is `expected`, so that nothing real was dropped."""
    dense, _ = fo.densify(grads, expected)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-12, atol=1e-14), dense, expected)


def checked_kinds(loss, params, *args):
    """`kinds` of a loss's gradients under `jit`, after comparing them with `jax.grad`'s."""
    grads, expected = jax.jit(lambda *args: (fo.grad(loss)(*args), jax.grad(loss)(*args)))(params, *args)
    assert_dense_equal(grads, expected)
    return kinds(grads)
