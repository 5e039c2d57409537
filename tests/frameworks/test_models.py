"""Flax and Equinox give the same results as a plain dict of arrays."""

import jax
import jax.numpy as jnp
import pytest

import functional_optim as fo
from tests.frameworks import models
from tests.frameworks.models import BATCHES, assert_same_parameters, eqx, linen, nnx


@pytest.fixture(scope="module")
def expected():
    return models.train_plain(models.grouped_adamw())


def mesh():
    return jax.make_mesh(
        (4,), ("model",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )


@pytest.mark.parametrize("framework", models.FRAMEWORKS)
def test_the_same_patterns_give_the_same_run(framework, expected):
    assert_same_parameters(models.trained_in(framework), expected)


def test_a_sharded_nnx_model(expected):
    with jax.set_mesh(mesh()):
        found = models.train_nnx(models.grouped_adamw(), out_sharding=(None, "model"))
    assert found["trunk.weight"].sharding.shard_shape((4, 3)) == (1, 3)
    assert_same_parameters(found, expected)


def test_factored_moments_do_not_inherit_a_sharding_that_they_cannot_have():
    specs = linen.get_partition_spec(jax.eval_shape(lambda: models.linen_state(fo.adafactor())))
    assert specs.opt_state.slots["col_var"]["trunk"]["kernel"] == jax.P()
    with jax.set_mesh(mesh()):
        model = models.NnxModel(out_sharding=(None, "model"))
        optimizer = nnx.Optimizer(model, fo.adafactor(), wrt=nnx.Param)
        models.nnx_step(model, optimizer, BATCHES[0])
    assert optimizer.opt_state.slots["row_var"]["trunk"]["kernel"][...].all()


def test_the_state_inside_nnx_optimizer_can_be_read():
    opt = fo.adamw(lr=lambda count: 0.5**count, groups=[fo.Group("heads.1.kernel", weight_decay=0.0)])
    model = models.NnxModel()
    optimizer = nnx.Optimizer(model, opt, wrt=nnx.Param)
    models.nnx_step(model, optimizer, BATCHES[0])
    counts = opt.step_counts(nnx.state(model, nnx.Param), optimizer.opt_state)
    assert [path for path, count in counts.items() if count] == [
        f"{layer}.{name}" for layer in ("heads.0", "trunk") for name in ("bias", "kernel")
    ]
    assert opt.learning_rate(optimizer.opt_state) == 0.5


def test_nnx_batch_statistics_and_dropout_leave_through_aux():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    twin, x = nnx.clone(model), BATCHES[0][0].astype("float32")
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params):
        model = nnx.merge(graph, params, rest, copy=True)
        return (model(x) ** 2).sum(), nnx.state(model, nnx.Not(nnx.Param))

    grads, rest = jax.jit(fo.grad(loss, has_aux=True))(params)
    nnx.update(model, rest)
    expected = nnx.jit(nnx.grad(lambda model: (model(x) ** 2).sum()))(twin)
    assert jax.tree.all(jax.tree.map(jnp.allclose, grads, expected))
    assert jnp.allclose(model.layers[0].mean[...], twin.layers[0].mean[...])
    assert model.layers[1].rngs.count[...] == 1


def test_linen_partition_specs_cover_the_state():
    specs = linen.get_partition_spec(jax.eval_shape(lambda: models.linen_state(fo.adam()))).opt_state
    assert specs.slots["exp_avg"]["heads_1"]["kernel"] == jax.P("model", None)
    assert specs.steps == jax.P()


def test_grad_passes_over_the_functions_in_an_equinox_model():
    mlp = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0))
    loss = lambda mlp: mlp(BATCHES[0][0][0]).sum()  # noqa: E731
    assert eqx.tree_equal(eqx.filter_jit(fo.grad(loss))(mlp), eqx.filter_jit(eqx.filter_grad(loss))(mlp))


def test_an_unfiltered_equinox_model_is_an_error_that_names_the_leaf():
    with pytest.raises(TypeError, match="'activation'.*Put None in its place"):
        fo.adam().init(models.equinox_model())
    with pytest.raises(TypeError, match="'dropout.inference' is a value of type bool"):
        fo.grad(lambda model: model.loss(*BATCHES[0]))(models.equinox_model())


def test_update_does_not_filter_away_an_array_that_the_state_lacks():
    params = {"w": jnp.ones(2)}
    with pytest.raises(ValueError, match="Only in the parameters: 'v'"):
        fo.adam().update(params, fo.adam().init(params), {**params, "v": jnp.ones(2)})
