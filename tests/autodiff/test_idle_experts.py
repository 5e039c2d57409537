"""The branches that a switch does not take cost no memory, and their gradients stay right."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functional_optim as fo
from functional_optim.gradients.leaves import unzeroed
from tests.autodiff.kinds import assert_dense_equal, checked_kinds, kinds, letters

WIDTH = 48


def experts(count=4):
    rng = np.random.default_rng(0)
    return [{name: rng.normal(size=(WIDTH, WIDTH)) / 7 for name in ("up", "down")} for _ in range(count)]


def layer(p, h, task):
    return lax.switch(task, [lambda h, e=e: jnp.tanh(h @ e["up"]) @ e["down"].T for e in p], h)


def nested(p, h, task):
    return lax.cond(task < 2, lambda: layer(p[:2], h, task), lambda: layer(p[2:], h, task - 2))


def sharded(p, h, task):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("data"), jax.P()), "out_specs": jax.P("data")}
    return jax.shard_map(layer, mesh=mesh, **specs)(p, h, task)


LAYERS = {
    "plain": layer,
    "nested": nested,
    "jit and remat": jax.jit(jax.checkpoint(layer)),
    "remat in a branch": lambda p, h, i: lax.cond(i < 9, jax.checkpoint(layer), lambda p, h, i: h, p, h, i),
    "cast": lambda p, h, i: layer(jax.tree.map(lambda w: w.astype(jnp.float32), p), h, i),
    "shard_map": sharded,
}


def loss_of(model):
    return lambda p, task: (model(p, jnp.linspace(0, 1, 2 * WIDTH).reshape(2, WIDTH), task) ** 2).sum()


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("model", LAYERS.values(), ids=LAYERS)
def test_all_experts_share_the_gradients_of_one(model):
    loss = loss_of(model)

    @jax.jit
    def both(p, task):
        grads = fo.grad(loss)(p, task)
        buffers = {id(grad.value) for expert in unzeroed(grads) for grad in expert.values()}
        assert len(buffers) == (8 if model is sharded else 2)  # XLA merges a shard_map's equal results
        return grads, unzeroed(grads), jax.grad(loss)(p, task)

    for task in range(4):
        grads, shared, expected = both(experts(), task)
        assert [bool(expert["up"].present) for expert in grads] == [i == task for i in range(4)]
        assert_dense_equal(shared, expected)
        values = [{name: grad.value for name, grad in expert.items()} for expert in grads]
        assert_dense_equal(values, expected)  # an idle expert's value is still zeros
        np.testing.assert_array_equal(shared[task - 1]["up"].value, shared[task]["up"].value)


@pytest.mark.usual_compiler
def test_a_step_holds_one_gradient_for_each_layer_and_copies_no_weight():
    opt, params = fo.adamw(), [experts(8), experts(8)]
    loss = loss_of(lambda p, h, task: layer(p[1], layer(p[0], h, task), task))

    def step(params, state, task):
        return opt.step(params, unzeroed(fo.grad(loss)(params, task)), state)

    params = jax.tree.map(np.float32, params)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, opt.init(params), 0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * params[0][0]["up"].nbytes
    copies = re.findall(rf"\[{WIDTH},{WIDTH}\]\S* copy\(.*", compiled.as_text())
    assert len(copies) <= 2  # each layer's gradient of `down` is transposed
    assert all("transpose(jvp" in copy for copy in copies)


def test_the_program_grows_linearly_with_the_experts():
    def equations(count):
        return str(jax.make_jaxpr(fo.grad(loss_of(layer)))(experts(count), 0)).count("broadcast_in_dim")

    assert equations(12) <= 4 * equations(3)


def pick(p, task, names="abc"):
    return lax.switch(task, [lambda name=name: jnp.sin(p[name]) for name in names]).sum()


ALSO_USED = {
    "outside": (lambda p, i: pick(p, i) + (p["a"] ** 2).sum(), "a b+ c-"),
    "with slope zero": (lambda p, i: pick(p, i) + pick(jax.tree.map(jnp.round, p), i - 1), "a+ b+ c-"),
    "in a second switch": (lambda p, i: pick(p, i) * pick(p, i + 1), "a- b+ c+"),
    "in two branches": (lambda p, i: pick(p, i, "abac") * pick(p, i + 1, "ccc"), "a- b+ c"),
    "in a loop": (lambda p, i: lax.map(lambda j: pick(p, j), jnp.stack([i, i + 1])).sum(), "a- b+ c+"),
    "with slope zero in another's branch": (
        lambda p, i: lax.switch(
            i, [lambda: p["a"] ** 2, lambda: jnp.sign(p["a"]) * p["b"], lambda: p["c"] ** 2]
        ).sum(),
        "a+ b+ c-",
    ),
    "with slope zero in a branch": (
        lambda p, i: lax.cond(i > 0, lambda: pick(p, i) + jnp.round(p["a"]).sum(), lambda: 0.0),
        "a+ b+ c-",
    ),
}


@pytest.mark.parametrize(("loss", "expected"), ALSO_USED.values(), ids=ALSO_USED)
def test_an_expert_that_is_also_used_elsewhere_keeps_its_own_gradient(loss, expected):
    grads, dense = jax.jit(lambda *args: (unzeroed(fo.grad(loss)(*args)), jax.grad(loss)(*args)))(
        letters(), 1
    )
    assert kinds(grads) == expected
    assert_dense_equal(grads, dense)


@pytest.mark.parametrize("check_vma", [True, False])
def test_devices_that_take_different_branches_do_not_share(check_vma):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"), check_vma=check_vma)
    def both(p, tasks):
        loss = lambda p: lax.psum(pick(p, tasks[0]), "data")  # noqa: E731
        return fo.densify(unzeroed(fo.grad(loss)(p)), p)[0], jax.grad(loss)(p)

    assert_dense_equal(*both(letters(), jnp.arange(2)))


def test_vmap_and_second_derivatives_through_shared_gradients():
    def norm(transform):
        def squared(p, task):
            return sum((g**2).sum() for g in fo.densify(unzeroed(transform(pick)(p, task)), p)[0].values())

        return jax.vmap(jax.grad(squared), (None, 0))

    ours, expected = jax.jit(lambda *args: (norm(fo.grad)(*args), norm(jax.grad)(*args)))(
        letters(), jnp.arange(3)
    )
    assert_dense_equal(ours, expected)


def test_a_switch_keeps_what_jax_knows_to_be_zero():
    def loss(p, task, time):
        heads = [lambda w=p[name]: (w * 2, jnp.sqrt(w * 0), time + 1) for name in "ab"]
        h, singular, later = lax.switch(task, heads)
        # A while loop has no reverse mode, and the root has no finite slope.
        return h.sum() * lax.while_loop(lambda t: t < 5, lambda t: t * 2, later), singular

    grads, _ = jax.jit(fo.grad(loss, has_aux=True))(letters("ab"), 0, 0.0)
    assert kinds(grads) == "a+ b-"
    assert grads["a"].value.tolist() == [16.0, 16.0]


def test_what_a_switch_only_reports_or_detaches_is_not_transposed():
    def loss(p, task):
        looped = lax.while_loop(lambda h: h[0] < 9, lambda h: h * 2, p["c"])
        heads = [lambda name=name: (p[name] @ lax.stop_gradient(looped), looped * 2) for name in "ab"]
        return lax.switch(task, heads)[0]

    assert checked_kinds(loss, letters(), 1) == "a- b+"


def test_experts_that_keep_a_random_key_for_their_backward_pass():
    dropped = jax.checkpoint(lambda w, key: (jnp.sin(w) * jax.random.normal(key, w.shape)).sum())

    def loss(p, task, key):
        heads = [lambda name=name: dropped(p[name], jax.random.fold_in(key, 1)) for name in "ab"]
        return lax.switch(task, [*heads, lambda: 0.0])

    assert checked_kinds(loss, letters(), 1, jax.random.key(0)) == "a- b+"


def test_forward_mode_through_a_switch_that_only_the_outer_derivative_moves():
    def slope(transform, x):
        loss = lambda w: jax.jit(lambda w, x: w * pick(x, 1) + pick(x, 0))(w, x) * w  # noqa: E731
        return transform(loss)(2.0)

    ours, expected = (jax.jacfwd(slope, 1)(transform, letters()) for transform in (fo.grad, jax.grad))
    assert_dense_equal(ours, expected)
