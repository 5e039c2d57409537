"""The all-reduce and the local-steps recipe on four devices, against one device."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import functional_optim as fo
from tests.support import ROOT, assert_same_bits

PARAMS = {"trunk": np.linspace(1, 2, 3), "heads": list(np.eye(3) + 1), "idle": np.ones(2)}


def mesh_of(kind=AxisType.Explicit):
    return jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))


def split(tree, mesh):
    return jax.device_put(tree, jax.NamedSharding(mesh, P("data")))


def row(tree, *index):
    return jax.tree.map(lambda x: x[index], tree)


def loss_fn(params, batch):
    x, task = batch
    heads = [lambda h, head=head: jnp.sum(jnp.sin(h * head)) for head in params["heads"]]
    return jax.lax.switch(task, heads, x * params["trunk"])


def reduced(function, *args, mesh=None, axes="data", check_vma=True, **options):
    def body(*args):
        return fo.distributed.all_reduce(function(*row(args, 0)), axes, **options)

    mesh = mesh or mesh_of()
    mapped = jax.shard_map(body, mesh=mesh, in_specs=P(axes), out_specs=P(), check_vma=check_vma)
    return jax.jit(mapped)(*jax.device_put(args, jax.NamedSharding(mesh, P(axes))))


@pytest.mark.parametrize(
    ("kind", "check_vma"), [(AxisType.Explicit, True), (AxisType.Auto, True), (AxisType.Auto, False)]
)
def test_gradients_equal_those_of_the_mean_loss(kind, check_vma):
    batch = (np.random.default_rng(0).normal(size=(4, 3)), np.array([0, 0, 2, 0]))

    def own(*batch):
        return fo.grad(loss_fn)(jax.lax.pcast(jax.tree.map(jnp.asarray, PARAMS), "data", to="varying"), batch)

    found = reduced(own, *batch, mesh=mesh_of(kind), check_vma=check_vma)
    expected = jax.jit(jax.grad(lambda p: jax.vmap(loss_fn, (None, 0))(p, batch).mean()))(PARAMS)
    assert found["idle"] is None
    assert [bool(head.present) for head in found["heads"]] == [True, False, True]
    values = [found["trunk"], *(head.value for head in found["heads"])]
    np.testing.assert_allclose(values, [expected["trunk"], *expected["heads"]], atol=1e-14)


def test_an_absent_nan_is_left_out_and_the_dtype_stays():
    values, flags = np.array([np.nan, 60000, 60000, np.inf], np.float16), np.array([0, 1, 1, 0], bool)
    assert_same_bits(reduced(fo.Maybe, values, flags), fo.Maybe(np.float16(30000), np.True_))


def test_a_sum_over_two_axes():
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))
    found = reduced(fo.Maybe, np.arange(4.0), np.arange(4) > 1, mesh=mesh, axes=("x", "y"), mean=False)
    assert_same_bits(found, fo.Maybe(np.float64(5), np.True_))


def test_no_gradients():
    assert reduced(lambda _: {"a": None}, np.ones(4)) == {"a": None}


def test_a_gradient_that_jax_has_summed_already_is_refused():
    with pytest.raises(ValueError, match="at 'w' .* does not vary over 'data'.*pcast"):
        reduced(lambda x: jax.grad(lambda p: p["w"] * x)({"w": 1.0}), np.ones(4))


def test_local_steps_equal_four_separate_optimizers():
    decay = fo.schedulers.MultiplicativeLR(lambda _: 0.9)
    opt, mesh = fo.adamw(0.1, max_grad_norm=1.0, scheduler=decay), mesh_of()
    rng = np.random.default_rng(0)
    rounds = [(rng.normal(size=(4, 3, 3)), rng.integers(3, size=(4, 3))) for _ in range(2)]

    local_training = runpy.run_path(str(ROOT / "examples" / "local_steps.py"))["local_training"]
    init, train_round = local_training(opt, loss_fn, mesh)
    params = jax.device_put(PARAMS, jax.NamedSharding(mesh, P()))
    states = init(params)
    for batches in rounds:
        params, states, _ = train_round(params, states, split(batches, mesh))

    step = jax.jit(lambda params, state, batch: opt.step(params, fo.grad(loss_fn)(params, batch), state))
    average, alone = PARAMS, [opt.init(PARAMS)] * 4
    for batches in rounds:
        copies = [average] * 4
        for replica, index in np.ndindex(4, 3):
            batch = row(batches, replica, index)
            copies[replica], alone[replica] = step(copies[replica], alone[replica], batch)
        average = jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *copies)

    expected = (average, jax.tree.map(lambda *leaves: np.stack(leaves), *alone))
    assert len({tuple(steps) for steps in expected[1].steps}) > 1
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-12), (params, states), expected)


@pytest.mark.parametrize(
    ("kind", "check_vma"), [(AxisType.Explicit, True), (AxisType.Auto, True), (AxisType.Auto, False)]
)
def test_slices_and_rows_are_present_where_any_replica_has_them(kind, check_vma):
    def own(index, values, used):
        rows = fo.Rows(jnp.stack([index, index * 0 - 1]), values)
        return [fo.Maybe(jnp.tile(values[0], (5, 1)), (jnp.arange(5) == index) & used), fo.Maybe(rows, used)]

    values = np.array([[[1.0], [np.nan]], [[2], [np.nan]], [[4], [np.nan]], [[np.nan], [np.nan]]])
    found = reduced(
        own, np.array([0, 3, 0, 1]), values, np.arange(4) < 3, mesh=mesh_of(kind), check_vma=check_vma
    )
    for grad in jax.device_get(found):
        dense, present = fo.densify(grad, np.zeros((5, 1)))
        assert dense[:, 0].tolist() == [1.25, 0, 0, 0.5, 0]
        assert present.tolist() == [True, False, False, True, False]


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_tables_rows_accumulate_on_each_replica_and_then_step(kind):
    rng, opt = np.random.default_rng(0), fo.sparse_adam(lr=0.1)
    table, ids = rng.normal(size=(30, 2)), rng.integers(30, size=(4, 2, 3))
    gradient = fo.grad(lambda table, ids: jnp.sin(jnp.asarray(table)[ids]).sum(), sparse="*")

    def own(batches):
        local = jax.lax.pcast(jnp.asarray(table), "data", to="varying")
        add = lambda total, ids: (fo.accumulate(total, gradient(local, ids)), None)  # noqa: E731
        return jax.lax.scan(add, fo.absent_like(local, rows={"*": 6}), batches)[0]

    mesh = mesh_of(kind)
    placed = jax.device_put(table, jax.NamedSharding(mesh, P()))
    found = opt.step(placed, reduced(own, ids, mesh=mesh, mean=False), opt.init(placed))
    expected = opt.step(table, jax.jit(gradient)(table, ids), opt.init(table))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-14)
