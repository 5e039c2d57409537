"""Absence that is known while tracing."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import functional_optim as fo
from tests.autodiff.kinds import checked_kinds, kinds, letters


def mixed(p):
    used = jnp.sin(p["a"]) + p["b"] * 0 + jnp.round(p["c"]) + jnp.sign(p["d"])
    cut = lax.stop_gradient(p["e"]) + (p["f"] > 0) + jnp.argmax(p["g"]) + jnp.zeros_like(p["h"])
    return (used * cut).sum(), p["i"].sum()


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda p: lax.scan(lambda _, __: (f(p), None), (0.0, 0.0), length=2)[0],
    "fori_loop": lambda f: lambda p: lax.fori_loop(0, 2, lambda _, __: f(p), (0.0, 0.0)),
    "vmap": lambda f: lambda p: jax.tree.map(jnp.sum, jax.vmap(lambda _: f(p))(jnp.ones(2))),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_unused_and_detached_leaves_are_none_and_flat_ones_are_zeros(wrap):
    assert checked_kinds(lambda p: wrap(mixed)(p)[0], letters("abcdefghij")) == "a b c d"


@pytest.mark.parametrize(("length", "expected"), [(0, "a"), (1, "b"), (2, "c"), (3, "a"), (1001, "c")])
def test_a_carry_is_followed_for_exactly_the_length_of_the_scan(length, expected):
    def loss(p):
        rotate = lambda carry, _: ((carry[1] * 1.0, carry[2], carry[0]), None)  # noqa: E731
        return lax.scan(rotate, (p["a"], p["b"], p["c"]), length=length)[0][0].sum()

    assert checked_kinds(loss, letters()) == expected


def test_a_scan_of_length_zero_does_not_reach_its_body():
    def loss(p):
        carry, stacked = lax.scan(lambda x, _: (x * p["b"], p["c"]), p["a"], length=0)
        return carry.sum() + stacked.sum()

    assert checked_kinds(loss, letters()) == "a"


def test_a_while_loop_keeps_its_carries_apart():
    def loss(p, trips):
        body = lambda c: (c[0] + 1, c[1] * p["b"], c[2] * 2)  # noqa: E731
        _, power, scale = lax.while_loop(lambda c: c[0] < trips, body, (0, p["b"], 1.0))
        return (p["a"] * scale * lax.stop_gradient(power)).sum()

    assert checked_kinds(loss, letters(), 3) == "a"


def test_a_while_loop_that_the_gradient_must_cross_fails_as_in_jax():
    def loss(p, trips):
        return lax.fori_loop(0, trips, lambda _, x: x * p["b"], p["a"]).sum()

    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.jit(fo.grad(loss))(letters(), 3)


@pytest.mark.parametrize("through", [lax.optimization_barrier, jax.device_put])
def test_a_whole_tree_can_pass_through_one_operation(through):
    assert checked_kinds(lambda p: through(p)["b"].sum(), letters()) == "b"


def test_sort_keys_get_no_gradient():
    assert checked_kinds(lambda p: lax.sort_key_val(p["a"], p["b"])[1][0], letters()) == "b"


def test_a_constant_loss_reaches_nothing():
    loss, grads = fo.value_and_grad(lambda p: 2.0)(letters())
    assert (loss, kinds(grads)) == (2.0, "")


def test_gradients_flow_through_refs():
    def loss(p):
        total = jax.new_ref(p["a"])

        def add(i, _):
            total[...] += p["b"] * i

        lax.fori_loop(0, 3, add, None)
        result = total[...].sum()
        total[...] = p["c"]
        return result

    assert checked_kinds(loss, letters()) == "a b"


def test_a_loss_with_no_branch_compiles_to_the_program_of_jax_grad():
    def loss(p, x):
        def layer(h, w):
            return jax.nn.relu(jax.checkpoint(jnp.matmul)(h, w)), None

        h, _ = lax.scan(layer, jnp.tanh(x @ p["first"]), p["stack"])
        return -jax.nn.log_softmax(h)[:, 0].mean()

    def program(transform):
        params = {"first": jnp.ones((3, 4)), "stack": jnp.ones((2, 4, 4))}
        return jax.jit(transform(loss)).lower(params, jnp.ones((5, 3))).as_text()

    assert program(fo.value_and_grad) == program(jax.value_and_grad)


def test_an_empty_array_reaches_its_source_unless_it_is_detached_or_only_reported():
    def loss(p):
        bags = jax.ops.segment_sum(p["a"][:0], jnp.zeros(0, int), 2)
        return bags.sum() + lax.stop_gradient(p["b"][:0]).sum(), p["c"][:0]

    assert kinds(fo.grad(loss, has_aux=True)(letters() | {"d": jnp.ones(0)})[0]) == "a"
