"""Branches on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functional_optim as fo
from tests.autodiff.kinds import assert_dense_equal, checked_kinds, kinds, letters


def mesh_of(kind=jax.sharding.AxisType.Auto, shape=(4,), names=("data",)):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape), devices=jax.devices("cpu"))


def varying(tree):
    return jax.tree.map(lambda x: lax.pcast(x, "data", to="varying"), tree)


def routed(p, tasks):
    """One device's loss: a scan over nested branches, the last of which detaches the carry."""

    def step(h, task):
        second = lambda h: lax.cond(task == 1, lambda: h * p["c"], lambda: lax.stop_gradient(h) * p["d"])  # noqa: E731
        return lax.cond(task == 0, lambda h: h * p["b"], second, h), None

    return lax.scan(step, p["a"], tasks)[0].sum()


TASKS = jnp.array([0, 0, 1, 0])


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_inside_the_loss_reaches_what_any_device_reaches(check_vma):
    def loss(p, tasks):
        def shard(tasks):
            return lax.pmean(routed(varying(p), tasks), "data")

        specs = {"in_specs": jax.P("data"), "out_specs": jax.P()}
        return jax.shard_map(shard, mesh=mesh_of(), check_vma=check_vma, **specs)(tasks)

    assert checked_kinds(loss, letters("abcde"), TASKS) == "a+ b+ c+ d-"


def test_shard_map_over_one_of_two_explicit_axes():
    @jax.shard_map(in_specs=(jax.P(), jax.P("data")), out_specs=jax.P(), axis_names={"data"})
    def loss(p, tasks):
        return lax.psum(routed(varying(p), tasks), "data")

    with jax.set_mesh(mesh_of(jax.sharding.AxisType.Explicit, (2, 2), ("data", "model"))):
        tasks = jax.device_put(np.array(TASKS), jax.P("data"))
        assert checked_kinds(loss, letters("abcde"), tasks) == "a+ b+ c+ d-"


def test_inside_shard_map_a_replicated_leaf_that_one_device_uses_is_present_on_all():
    def loss(p, tasks):
        return lax.pmean(routed(varying(p), tasks), "data")

    @jax.jit
    @jax.shard_map(mesh=mesh_of(), in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def both(p, tasks):
        return fo.grad(loss)(p, tasks), jax.grad(loss)(p, tasks)

    grads, expected = both(letters("abcde"), TASKS)
    assert kinds(grads) == "a+ b+ c+ d-"
    assert_dense_equal(grads, expected)


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map_a_local_loss_has_local_flags(check_vma):
    @jax.jit
    @jax.shard_map(
        mesh=mesh_of(), in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"), check_vma=check_vma
    )
    def flags(p, tasks):
        return fo.grad(routed)(varying(p), tasks)["c"].present[None]

    assert flags(letters("abcd"), TASKS).tolist() == [False, False, True, False]


@pytest.mark.parametrize("hidden", [False, True], ids=["collective", "collective in a backward rule"])
def test_a_gradient_that_arrives_from_another_lane_is_present(hidden):
    gathered = jax.custom_vjp(lambda x: x)
    gathered.defvjp(lambda x: (x, None), lambda _, g: (lax.psum(g, "lane"),))

    def loss(w, flag):
        shared = gathered(w) if hidden else lax.psum(w, "lane")
        return lax.cond(flag, lambda: shared * 2, lambda: 0.0)

    grads = jax.vmap(fo.grad(loss), axis_name="lane")(jnp.ones(2), jnp.array([True, False]))
    assert grads.value.tolist() == [2.0, 2.0]
    assert grads.present.all()


def test_a_jit_that_holds_a_branch_keeps_its_output_sharding():
    sharding = jax.NamedSharding(mesh_of(), jax.P("data"))
    inner = jax.jit(lambda p, i: lax.switch(i, [lambda: p["a"], lambda: p["b"]]), out_shardings=sharding)

    def loss(p, task):
        h = inner(p, task)
        return h.sum(), h

    grads, h = jax.jit(fo.grad(loss, has_aux=True))({"a": np.ones(4), "b": np.ones(4)}, 1)
    assert kinds(grads) == "a- b+"
    assert h.sharding.is_equivalent_to(sharding, 1)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_none_from_a_rule_with_a_collective_inside_shard_map(outer, inner, check_vma):
    rule = jax.custom_vjp(lambda x, y: x)
    rule.defvjp(lambda x, y: (x, None), lambda _, g: (g * lax.axis_index("data"), None))

    def loss(p):
        specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
        return jax.shard_map(inner(rule), mesh=mesh_of(), check_vma=check_vma, **specs)(p["a"], p["b"]).sum()

    assert checked_kinds(outer(loss), dict.fromkeys("abc", jnp.ones(4))) == "a"


def with_parts(p, route):
    """One device's loss: a row that a later branch may discard, and a stack whose layers may be dropped."""
    h = lax.cond(route[0] > 0, jnp.sin, lax.stop_gradient, p["table"][route[1]]) + jnp.round(
        p["table"][route[1] + 4]
    )
    layer = lambda h, own: (lax.cond(own[1] == route[1], lambda: h * own[0], lambda: h), None)  # noqa: E731
    return lax.scan(layer, h, (p["stack"], jnp.arange(5)))[0].sum()


@pytest.mark.parametrize("where", ["around", "inside", "inside a jit", "inside, explicit"])
def test_the_rows_and_slices_of_replicated_leaves_are_those_of_any_device(where):
    params = {"table": jnp.linspace(1, 2, 18).reshape(9, 2), "stack": jnp.full((5, 2), 1.5)}
    routes = jnp.array([[1, 0], [0, 1], [1, 3], [0, 3]])
    mesh = mesh_of(jax.sharding.AxisType.Explicit) if "explicit" in where else mesh_of()
    on_devices = jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())

    def loss(p, routes):
        return lax.pmean(with_parts(varying(p), routes[0]), "data")

    def both(loss):
        return lambda *args: (fo.grad(loss, sparse="*")(*args), jax.grad(loss)(*args))

    wrap = jax.jit if where == "inside a jit" else lambda f: f
    program = on_devices(both(loss)) if where == "around" else both(wrap(on_devices(loss)))
    with jax.set_mesh(mesh):
        grads, expected = jax.jit(program)(params, jax.device_put(np.array(routes), jax.P("data")))
        assert_dense_equal(grads, expected)
        present = jax.device_get(fo.densify(grads, params)[1])
    assert [present[name].nonzero()[0].tolist() for name in params] == [[0, 3, 4, 5, 7], [0, 1, 3]]
