"""The loss runs once, and sees what it sees under `jax.grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functional_optim as fo
from tests.autodiff.kinds import assert_dense_equal, kinds, letters
from tests.autodiff.test_custom_rules import straight_through
from tests.autodiff.test_static import mixed


def test_python_state_advances_once_for_each_call():
    batches = iter(range(1, 9))

    def loss(w):
        value = w * next(batches)
        return value if jnp.isfinite(value) else 0.0

    assert [float(fo.grad(loss)(1.0)) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_what_the_loss_stores_is_no_leaked_tracer(wrap):
    def run(transform, key):
        state = {"key": key}

        def loss(p, state):
            state["key"], key = jax.random.split(state["key"])
            state["mean"] = lax.stop_gradient(p["a"]).mean()
            return (p["a"] * jax.random.normal(key)).sum()

        return [transform(loss)(letters("a"), state) for _ in range(2)], state["mean"] + 1

    ours, expected = wrap(lambda key: (run(fo.grad, key), run(jax.grad, key)))(jax.random.key(0))
    assert_dense_equal(ours, expected)


def test_values_are_concrete_where_they_are_under_jax_grad():
    class Log:
        pass

    def loss(p, lengths):
        log = Log()
        log.values = [lengths * 2.0, jnp.round(p["a"]), lax.stop_gradient(p["a"]), p["a"] > 0]
        h = lax.fori_loop(0, lengths.max(), lambda _, h: h * p["a"], jnp.ones(2))
        return h.sum() * float(np.asarray(log.values[2])[0]), log

    grads, log = fo.grad(loss, has_aux=True)(letters("ab"), jnp.array([2, 3]))
    assert not any(isinstance(value, jax.core.Tracer) for value in log.values)
    assert kinds(grads) == "a"
    np.testing.assert_allclose(grads["a"], 3 * letters()["a"] ** 2 * 0.3)


def test_the_pattern_of_none_is_that_under_jit_even_beside_python_control_flow():
    def loss(p):
        total = mixed(p)[0] + straight_through(p["a"], p["j"]).sum() + lax.stop_gradient(jnp.floor(p["k"]))[0]
        return total if p["a"][0] > 0 else 0.0

    assert kinds(fo.grad(loss)(letters("abcdefghijkl"))) == "a b c d"


def test_a_backward_rule_runs_once_and_on_concrete_values():
    seen = []
    hook = jax.custom_vjp(lambda x: x)
    hook.defvjp(lambda x: (x, None), lambda _, g: (seen.append(np.asarray(g).tolist()) or g,))
    grads = fo.grad(lambda p: lax.cond(True, lambda h: h * 2, lambda h: p["b"], hook(p["a"])).sum())(
        letters()
    )
    assert (kinds(grads), seen) == ("a+ b-", [[2.0, 2.0]])


def test_a_loss_that_raises_has_run_once_and_leaves_nothing_behind():
    runs = []

    def loss(p):
        runs.append(1)
        raise RuntimeError("bad batch")

    with pytest.raises(RuntimeError, match="bad batch"):
        fo.grad(loss)(letters())
    assert runs == [1]
    assert kinds(fo.grad(lambda p: p["a"].sum())(letters())) == "a"


def test_under_jit_a_rule_that_closes_over_a_computed_value_does_not_rerun_the_loss():
    runs = []

    def loss(p):
        runs.append(1)
        strength = lax.stop_gradient(p["b"])
        reverse = jax.custom_vjp(lambda x: x)
        reverse.defvjp(lambda x: (x, None), lambda _, g: (-strength * g,))
        return reverse(p["a"]).sum()

    grads = jax.jit(fo.grad(loss))(letters())
    assert (kinds(grads), runs) == ("a", [1])
    np.testing.assert_array_equal(grads["a"], -letters()["b"])


def test_a_shard_map_outside_jit():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

    def loss(p, task):
        shard = lambda a: lax.switch(task, [lambda: a * p["b"][0], lambda: a * p["c"][0]])  # noqa: E731
        return jax.shard_map(shard, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))(p["a"]).sum()

    grads = fo.grad(loss)(letters("abcd"), 1)
    assert kinds(grads) == "a b- c+"
    assert grads["c"].value[0] == letters()["a"].sum()


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: lambda: lax.cond(True, jax.jit(f), f)])
def test_a_closure_cannot_hide_a_value_of_slope_zero(wrap):
    def loss(p):
        rounded = jnp.round(p["a"])  # a plain array outside jit
        return wrap(lambda: (rounded * 2).sum())()

    assert kinds(fo.grad(loss)(letters())) == kinds(jax.jit(fo.grad(loss))(letters())) == "a"
