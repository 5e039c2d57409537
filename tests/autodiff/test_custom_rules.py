"""Custom derivatives: the rule, not the function, says where a gradient goes."""

import jax
import jax.experimental
import jax.numpy as jnp
import pytest
from flax import linen
from jax import lax

import functional_optim as fo
from tests.autodiff.kinds import assert_dense_equal, checked_kinds, kinds, letters
from tests.autodiff.programs import pick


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


def test_a_branch_that_a_rule_replaces_does_not_count():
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


@jax.custom_vjp
def measured(x, scale):
    return x / scale


measured.defvjp(lambda x, scale: (x / scale, x), lambda x, g: (None, abs(x)))


def chained(p):
    return straight_through(p["a"], jnp.exp(measured(p["b"], p["c"]))).sum()


CHAINS = {
    "plain": chained,
    "jit": jax.jit(chained),
    "scan": lambda p: lax.map(lambda _: chained(p), jnp.ones(2)).sum(),
    "across a branch": lambda p: straight_through(
        p["a"], lax.cond(p["d"][0] > 0, measured, lambda b, c: measured(b, c) * 2, p["b"], p["c"])
    ).sum(),
}


@pytest.mark.parametrize("loss", CHAINS.values(), ids=CHAINS)
def test_a_rule_runs_although_a_later_one_returns_none_for_its_result(loss):
    assert checked_kinds(loss, letters("abcd")) == "a c"


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_rule_that_the_loss_does_not_need_is_not_run(wrap):
    def refuse(*_):
        raise ValueError("no gradient")

    def unfinished(*_):
        raise NotImplementedError

    hard, flat = jax.custom_vjp(jnp.sin), jax.custom_vjp(jnp.sin)
    hard.defvjp(lambda x: (jnp.sin(x), None), refuse)
    flat.defvjp(lambda x: (jnp.sin(x), None), unfinished)

    def loss(p, x):
        unused = lax.stop_gradient(hard(p["b"])) + lax.stop_gradient(measured(p["b"], p["c"]))
        return (p["a"] * hard(x) * unused * flat(jnp.round(p["d"]))).sum()

    assert checked_kinds(wrap(loss), letters("abcd"), jnp.ones(2)) == "a d"


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_type_whose_tangent_has_another_dtype(wrap):
    dtype = jax.experimental.primal_tangent_dtype(jnp.int8, jnp.float32)
    pack = jax.custom_vjp(lambda x: lax.convert_element_type(x.astype(jnp.int8), dtype))
    pack.defvjp(lambda x: (pack(x), None), lambda _, g: (g.astype(float),))
    unpack = jax.custom_vjp(lambda q: lax.convert_element_type(q, jnp.int8).astype(float))
    unpack.defvjp(lambda q: (unpack(q), None), lambda _, g: (g.astype(jnp.float32),))
    assert checked_kinds(wrap(lambda p: unpack(pack(p["a"])).sum()), letters()) == "a"
    as_leaf = jax.jit(lambda x: fo.grad(wrap(lambda q: unpack(q).sum()))(pack(x)))
    assert as_leaf(jnp.ones(2)).tolist() == [1, 1]


LAYERS = {
    "fp8 direct": lambda: linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp),
    "fp8": lambda: linen.Dense(4, dot_general_cls=linen.Fp8DotGeneralOp),
    "fp8 in remat": lambda: linen.remat(linen.Dense)(4, dot_general_cls=linen.Fp8DirectDotGeneralOp),
    "attention": lambda: linen.SelfAttention(2),
    "recurrent": lambda: linen.RNN(linen.GRUCell(4)),
}


@pytest.mark.sample(every=3)
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_real_layers_lose_no_gradient(layer, x32):
    model, x = layer(), jnp.arange(24.0).reshape(2, 3, 4) / 8
    variables = jax.jit(model.init)(jax.random.key(0), x)
    loss = lambda variables: (model.apply(variables, x) ** 2).sum()  # noqa: E731
    grads, expected = jax.jit(lambda v: (fo.grad(loss)(v), jax.grad(loss)(v)))(variables)
    assert_dense_equal(grads, expected)


@jax.custom_jvp
def rounded(x, size):
    return jnp.round(x / size) * size


rounded.defjvps(lambda tangent, *_: tangent, None)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"])
def test_an_input_whose_tangent_a_rule_drops_is_absent(wrap):
    loss = wrap(lambda p: (rounded(p["a"], jnp.exp(p["b"])) + rounded(jnp.ones(2), p["c"])).sum())
    assert checked_kinds(loss, letters()) == kinds(fo.grad(loss)(letters())) == "a"


def test_outside_jit_a_forward_rule_may_read_its_operands():
    @jax.custom_jvp
    def larger(x, y):
        return jnp.maximum(x, y)

    larger.defjvp(lambda xs, ts: (larger(*xs), ts[0] if xs[0][0] > xs[1][0] else ts[1]))
    assert kinds(fo.grad(lambda p: larger(p["a"], p["b"]).sum())(letters())) == "b"


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_branch_on_the_tangents_of_a_rule_is_followed(wrap):
    loss = wrap(lambda p, is_first: pick(is_first, p["a"], p["b"]).sum())
    assert [checked_kinds(loss, letters(), flag) for flag in (True, False)] == ["a+ b-", "a- b+"]


def test_none_from_a_rule_that_jax_skips_since_its_result_is_rounded():
    assert checked_kinds(lambda p: jnp.round(straight_through(p["a"], p["b"])).sum(), letters()) == "a"


def test_a_preconditioner_gets_no_gradient():
    def loss(p):
        return jax.scipy.sparse.linalg.cg(
            lambda x: x * (1 + p["a"] ** 2), p["b"], M=lambda x: x * p["c"] ** 2
        )[0].sum()

    assert checked_kinds(loss, letters()) == "a b"


def test_a_backward_rule_is_linked_through_a_forward_rule_that_drops_its_result():
    loss = lambda p: rounded(jnp.ones(2), straight_through(p["a"], p["b"])).sum()  # noqa: E731
    assert checked_kinds(loss, letters()) == checked_kinds(jax.jit(loss), letters()) == "a"
