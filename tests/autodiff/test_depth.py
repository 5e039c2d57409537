"""`fo.grad` takes what `jax.grad` takes, however deeply it is nested and however often differentiated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functional_optim as fo
from tests.autodiff.kinds import assert_dense_equal, checked_kinds, kinds, letters
from tests.autodiff.programs import relay

LEVELS = {
    "cond": lambda inner: lambda w, i: lax.cond(i > 0, inner, lambda w, i: w[0].sum(), w, i),
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda inner: lambda w, i: lax.scan(lambda c, _: (c + inner(w, i), None), 0.0, length=2)[0],
}


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(("level", "depth"), [("cond", 60), ("jit", 70), ("scan", 32), ("remat", 40)])
def test_nesting_near_the_depth_at_which_jax_runs_out_of_stack(level, depth):
    def loss(w, i):
        return lax.cond(i > 1, lambda: w[1].sum(), lambda: w[2][i].sum())

    for _ in range(depth):
        loss = LEVELS[level](lambda w, i, inner=loss: inner(w, i))
    grads = jax.eval_shape(fo.grad(loss, sparse="2"), [jnp.ones(2)] * 3, 1)
    assert isinstance(grads[1], fo.Maybe) and isinstance(grads[2].value, fo.Rows)


def test_an_early_exit_network_of_24_layers():
    def loss(p, exit_at, layer=0, h=1.0):
        h = jnp.sin(h * p[f"{layer:02}"])
        return (
            h
            if layer == 23
            else lax.cond(exit_at == layer, lambda: h, lambda: loss(p, exit_at, layer + 1, h))
        )

    params = {f"{layer:02}": 1.0 for layer in range(24)}
    assert checked_kinds(loss, params, 2).split()[:5] == ["00", "01+", "02+", "03-", "04-"]


def test_a_hessian_vector_product_through_a_switch_with_a_backward_rule():
    def loss(p, task):
        heads = [lambda: jnp.ones(2), lambda: jnp.tanh(p["a"]), lambda: relay(jnp.ones(2), p["b"])]
        return lax.switch(task, heads).sum()

    def product(grad):
        def dense(p, task):
            return fo.densify(grad(loss)(p, task), p)[0]

        return jax.jit(lambda p, task: jax.jvp(lambda p: dense(p, task), (p,), (p,))[1])(letters("ab"), 1)

    assert_dense_equal(product(fo.grad), product(jax.grad))


def head(p, task):
    return lax.switch(task, [lambda name=name: jnp.sin(p[name]).sum() for name in "abc"])


def test_a_third_derivative():
    def norm_of(grad, f):
        return lambda p, task: sum((g**2).sum() for g in fo.densify(grad(f)(p, task), p)[0].values())

    def third(grad):
        return jax.jit(grad(norm_of(grad, norm_of(grad, head))))(letters("abcd"), 1)

    assert kinds(third(fo.grad)) == "a- b+ c-"
    assert_dense_equal(third(fo.grad), third(jax.grad))


@pytest.mark.parametrize("is_traced_before", [False, True])
def test_an_inner_step_gives_the_same_flags_wherever_it_was_first_traced(is_traced_before):
    opt = fo.sgd(0.1)
    adapt = jax.jit(lambda p, task: opt.step(p, fo.grad(head)(p, task), opt.init(p))[0])
    if is_traced_before:
        adapt(letters(), 0)
    assert checked_kinds(lambda p, task: head(adapt(p, task), task + 1), letters(), 0) == "a- b+ c-"


def test_flags_that_are_constants_of_an_inner_jit_stay_apart():
    @jax.jit
    def loss(p):
        grads = {"a": fo.Maybe(p["a"], np.True_), "b": fo.Maybe(p["b"], np.False_)}
        return sum(value.sum() for value in fo.densify(grads, p)[0].values())

    assert checked_kinds(loss, letters("ab")) == "a+ b-"
