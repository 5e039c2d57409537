"""An operation without a derivative is an error only if the loss's gradient needs one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functional_optim as fo
from tests.autodiff.kinds import kinds, letters


def on_host(x):
    return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def with_target(p):
    target = on_host(2 * p["b"])
    return jnp.sum(p["a"] * lax.stop_gradient(target)), target


def scanned(f):
    def loss(p):
        (total, _), aux = lax.scan(lambda c, _: ((c[0] + f(c[1])[0], p), f(c[1])[1]), (0.0, p), length=1)
        return total, aux[0]

    return loss


def sharded(f):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": scanned,
    "cond": lambda f: lambda p: lax.cond(p["a"][0] > 0, f, f, p),
    "shard_map": sharded,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_it_may_feed_aux_and_stop_gradient(wrap):
    params = letters()
    grads, target = jax.jit(fo.grad(wrap(with_target), has_aux=True))(params)
    assert kinds(grads) == "a"
    assert grads["a"].tolist() == target.tolist() == (-2 * params["b"]).tolist()


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_loss_that_needs_it_gets_the_error_of_jax(wrap):
    def loss(p):
        return jnp.sum(p["a"] * on_host(p["b"])), p["c"]

    with pytest.raises(ValueError, match="callbacks do not support JVP"):
        jax.eval_shape(fo.grad(wrap(loss), has_aux=True), letters())


def test_outside_jit_the_loss_runs_once_and_may_share_a_leaf_with_it():
    calls = []

    def loss(w):
        calls.append(None)
        return w * w, on_host(w)

    grad, aux = fo.grad(loss, has_aux=True)(jnp.array(3.0))
    assert (grad, aux, len(calls)) == (6, -3, 1)
    with pytest.raises(ValueError, match="support JVP"):  # an outer derivative is not silently zero
        jax.grad(lambda w: fo.grad(loss, has_aux=True)(w)[1])(jnp.array(3.0))


def test_outside_jit_a_closure_cannot_hide_that_the_loss_needs_it():
    def loss(w):
        negated = on_host(w)
        return jax.jit(lambda: negated.sum())()

    with pytest.raises(ValueError, match="support JVP"):
        fo.grad(loss)(jnp.ones(2))
