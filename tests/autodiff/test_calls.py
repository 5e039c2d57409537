"""The three functions as users call them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functional_optim as fo
from tests.autodiff.kinds import assert_dense_equal, kinds, letters
from tests.support import assert_same_bits


def routed(p, task):
    return lax.switch(task, [lambda h: h * p["b"], lambda h: h * p["c"]], jnp.sin(p["a"])).sum()


def test_other_arguments_and_aux_may_be_anything():
    marker = object()

    def loss(p, head, activation, *, f, params):
        h = activation(p[head]) * f
        return h.sum(), {"h": h, "count": (h > 0).sum(), "name": head, "marker": params, "none": None, "n": 3}

    (value, aux), grads = fo.value_and_grad(loss, has_aux=True)(letters(), "b", jnp.abs, f=2, params=marker)
    assert kinds(grads) == "b"
    np.testing.assert_allclose([value, *aux.pop("h"), aux.pop("count")], [3.0, 2.6, 0.4, 2])
    assert aux == {"name": "b", "marker": marker, "none": None, "n": 3}
    assert type(aux["n"]) is int


def test_each_function_places_aux_as_jax_does():
    def loss(x):
        return x * x, "aux"

    value, backward = fo.forward(loss, 3.0, has_aux=True)
    assert (value, backward(None)) == fo.value_and_grad(loss, has_aux=True)(3.0) == ((9.0, "aux"), 6.0)
    assert fo.grad(loss, has_aux=True)(3.0) == (6.0, "aux")
    assert fo.grad(loss).__name__ == "loss"


def test_dtypes_and_the_complex_convention_are_those_of_jax(x32):
    params = {
        "half": jnp.ones(2, jnp.bfloat16),
        "z": jnp.array(1 + 2j),
        "numpy": np.ones(2),
        "empty": jnp.ones(0),
    }

    def loss(p):
        return sum((leaf * leaf.conj()).real.sum().astype(jnp.float32) for leaf in p.values())

    grads = fo.grad(loss)(params)
    assert_same_bits(grads, jax.tree.map(jnp.conj, jax.grad(loss)(params)))
    assert grads["z"] == 2 + 4j


PYTHON_FLOW = {
    "if on an argument": lambda p, task: (p["b"] if task == 0 else p["c"]).sum(),
    "if on a parameter": lambda p, task: (p["b"] if p["a"][0] > 0 else p["c"]).sum(),
    "int of an argument": lambda p, task: p["abc"[int(task + 1)]].sum(),
    "boolean mask": lambda p, task: p["b"][p["a"] > 0].sum(),
    "shape from a value": lambda p, task: (p["b"][0] * jnp.ones(task + 2)).sum(),
}


@pytest.mark.parametrize("loss", PYTHON_FLOW.values(), ids=PYTHON_FLOW)
def test_outside_jit_a_loss_may_use_concrete_values(loss):
    value, grads = fo.value_and_grad(loss)(letters(), jnp.array(0))
    assert kinds(grads) == "b"
    assert value == loss(letters(), jnp.array(0))
    assert_dense_equal(grads, jax.grad(loss)(letters(), jnp.array(0)))


def test_python_control_flow_beside_compiled_branches():
    runs = []

    def loss(p, tasks):
        jax.debug.callback(runs.append, 0)
        total = lax.map(jax.checkpoint(lambda task: routed(p, task)), tasks).sum()
        return (total * lax.stop_gradient(p["d"][0]) if total < 100 else p["d"].sum()), "aux"

    grads, aux = fo.grad(loss, has_aux=True)(letters("abcd"), jnp.array([1, 1]))
    jax.effects_barrier()
    assert (kinds(grads), aux, len(runs)) == ("a b- c+", "aux", 1)
    assert_dense_equal(grads, jax.grad(loss, has_aux=True)(letters("abcd"), jnp.array([1, 1]))[0])


@jax.jit
def looped(p, tasks):
    return lax.scan(lambda total, task: (total + routed(p, task), None), 0.0, tasks)[0]


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, tasks: jax.nn.relu(p["a"] * tasks).sum(),
        lambda p, tasks: looped(p, tasks) * 2,
        lambda p, tasks: looped(p, tasks) if tasks[0] < 5 else 0.0,
    ],
    ids=["no branch", "branches", "python control flow"],
)
def test_repeated_calls_outside_jit_compile_nothing(loss, caplog):
    params, first, second = letters(), jnp.array([0, 0]), jnp.array([1, 0])
    with jax.log_compiles():
        fo.grad(loss)(params, first)
        assert "Compiling" in caplog.text
        caplog.clear()
        fo.grad(loss)(params, second)
    assert "Compiling" not in caplog.text


def test_no_tracer_is_kept():
    with jax.checking_leaks():
        grads = jax.jit(fo.grad(lambda p, tasks: jax.nn.relu(looped(p, tasks))))(letters(), jnp.array([1]))
    assert kinds(grads) == "a b- c+"


def test_backward_accumulates_and_can_cross_jit():
    _, first = jax.jit(lambda p, task: fo.forward(routed, p, task))(letters("abcd"), 0)
    _, second = fo.forward(routed, letters("abcd"), 1)
    grads = jax.jit(lambda backward: backward(None))(first)
    assert kinds(grads) == "a b+ c-"
    grads = second(grads)
    assert kinds(grads) == "a b+ c+"
    assert_dense_equal(grads, jax.grad(lambda p: routed(p, 0) + routed(p, 1))(letters("abcd")))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_three_orders_of_clearing_give_identical_parameters(set_to_none):
    opt = fo.adamw(lr=0.1)

    def train(order):
        params, grads = letters("abcd"), None
        state = opt.init(params)
        for head in "bbcbc":
            if order == "before forward":
                grads = fo.zero_grad(grads, set_to_none)
            _, backward = fo.forward(lambda p, head: (p["a"] * p[head]).sum(), params, head)
            if order == "before backward":
                grads = fo.zero_grad(grads, set_to_none)
            grads = backward(grads)
            params, state = opt.step(params, grads, state)
            if order == "after step":
                grads = fo.zero_grad(grads, set_to_none)
        return params, state

    params, state = train("after step")
    assert state.steps.tolist() == ([5, 3, 2, 0] if set_to_none else [5, 5, 3, 0])
    assert_same_bits(train("before forward"), (params, state))
    assert_same_bits(train("before backward"), (params, state))


@pytest.mark.parametrize(
    ("loss", "params", "has_aux", "message"),
    [
        (lambda p: p["a"], letters(), False, r"The loss is float64\[2\]; expected a real"),
        (lambda p: p["a"].argmax(), letters(), False, r"The loss is int64\[\]"),
        (lambda p: p["a"].sum() * 1j, letters(), False, r"The loss is complex128\[\]"),
        (lambda p: None, letters(), False, "The loss is a value of type NoneType"),
        (lambda p: (p["a"].sum(), 1), letters(), False, "pass has_aux=True"),
        (lambda p: p["a"].sum(), letters(), True, r"expected \(loss, aux\)"),
        (lambda p: 1.0, {"enc": {"ids": np.arange(2)}}, False, r"'enc.ids' is int64\[2\]"),
        (jnp.ones(2), letters(), False, "expected a function"),
    ],
)
def test_bad_input(loss, params, has_aux, message):
    with pytest.raises(TypeError, match=message):
        fo.grad(loss, has_aux=has_aux)(params)


def test_an_error_in_the_loss_comes_through_as_it_is():
    with pytest.raises(KeyError, match="missing") as caught:
        fo.grad(lambda p: p["missing"])(letters())
    assert caught.value.__context__ is None
