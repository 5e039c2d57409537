"""Custom derivatives: the rule, not the function, says where a gradient goes."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import functional_optim as fo
from tests.autodiff.kinds import assert_dense_equal, checked_kinds, kinds, letters


@jax.custom_vjp
def also_second(x, y):
    return x


also_second.defvjp(lambda x, y: (x, None), lambda _, g: (g, 2 * g))


@jax.custom_jvp
def also_second_jvp(x, y):
    return x


also_second_jvp.defjvp(lambda primals, tangents: (primals[0], tangents[0] + 2 * tangents[1]))


@jax.custom_vjp
def straight_through(x, scale):
    return lax.stop_gradient(jnp.round(x / scale)) * scale


straight_through.defvjp(lambda x, scale: (straight_through(x, scale), None), lambda _, g: (g, None))


@pytest.mark.parametrize("rule", [also_second, also_second_jvp])
def test_a_rule_may_reach_an_input_that_the_function_ignores(rule):
    assert checked_kinds(lambda p: rule(p["a"], p["b"]).sum(), letters()) == "a b"


def test_none_from_a_backward_rule_is_absent_and_zeros_are_present():
    zeros = jax.custom_vjp(lambda x, y: x * y)
    zeros.defvjp(lambda x, y: (x * y, y), lambda y, g: (g * y, jnp.zeros_like(y)))

    def loss(p):
        return zeros(straight_through(p["a"], jnp.exp(p["b"])), p["c"]).sum()

    assert checked_kinds(loss, letters()) == "a c"


def test_rules_inside_branches_inside_a_scan():
    def loss(p, tasks):
        heads = [
            lambda h: also_second(h, p["b"]),
            lambda h: jax.nn.relu(straight_through(h * p["c"], p["d"])),
        ]
        return lax.scan(lambda h, i: (lax.switch(i, heads, h), None), p["a"], tasks)[0].sum()

    assert checked_kinds(loss, letters("abcd"), jnp.array([1, 1])) == "a b- c+"


def test_a_branch_inside_a_rule_counts_as_taken():
    @jax.custom_jvp
    def pick(x, y):
        return lax.cond(x[0] > 0, lambda: x, lambda: y)

    pick.defjvp(lambda primals, tangents: (pick(*primals), tangents[0] + tangents[1]))
    assert checked_kinds(lambda p: pick(p["a"], p["b"]).sum(), letters()) == "a b"


def test_implicit_differentiation_through_a_while_loop():
    def loss(p):
        matrix = jnp.diag(p["a"] ** 2 + 1)
        return jax.scipy.sparse.linalg.cg(lambda x: matrix @ x, p["b"])[0].sum()

    assert checked_kinds(loss, letters()) == "a b"


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_rule_may_close_over_a_value_that_the_loss_computed(mode, wrap):
    runs = []

    def loss(p, progress):
        jax.debug.callback(runs.append, progress)
        strength = jnp.tanh(progress)
        if mode == "jvp":
            reverse = jax.custom_jvp(lambda x: x)
            reverse.defjvp(lambda primals, tangents: (primals[0], -strength * tangents[0]))
        else:
            reverse = jax.custom_vjp(lambda x: x)
            reverse.defvjp(lambda x: (x, None), lambda _, g: (-strength * g,))
        return lax.cond(progress > 0, lambda h: h * p["b"], lambda h: h * p["c"], reverse(p["a"])).sum()

    grads = wrap(fo.grad(loss))(letters("abcd"), 0.5)
    jax.effects_barrier()
    assert (kinds(grads), len(runs)) == ("a b+ c-", 1)
    assert_dense_equal(grads, wrap(jax.grad(loss))(letters("abcd"), 0.5))
