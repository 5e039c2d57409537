"""Accumulating on a mesh: the values of one device, and one sum over devices in a step."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import functional_optim as fo
from tests.autodiff.layered import assert_close, dropped, layer, scanned

RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.normal(size=(4, 4, 4)) / 2, "b": RNG.normal(size=(4, 4))}
XS, WEIGHTS = RNG.normal(size=(3, 8, 4)), np.array([0.5, 0.2, 0.3])
BY_EXAMPLE = P(None, "data")
KEEP = np.array([True, False, True, True])

MODELS = {
    "scan": lambda p, x: scanned(x, p["w"], p["b"], KEEP),
    "layer drop": lambda p, x: scanned(x, p["w"], p["b"], KEEP, dropped),
    "unrolled": lambda p, x: layer(layer(x, (p["w"][0], p["b"][0]))[0], (p["w"][1].T, p["b"][1]))[0],
    "recurrent": lambda p, x: lax.scan(lambda h, _: layer(h, (p["w"][0], p["b"][1])), x, length=2)[0],
    "switch": lambda p, x: lax.switch(1, [lambda: x * p["b"][0], lambda: x @ p["w"].sum(0)]),
    "convolution": lambda p, x: lax.conv(x[..., None], p["w"], (1,), "SAME")[..., 0] + p["b"][0],
}


def mesh(kind, shape=(4,), names=("data",)):
    return jax.set_mesh(jax.make_mesh(shape, names, (kind,) * len(names)))


def penalised(model, mean=lambda value: value):
    """A loss with a term that every device computes alike, and that must count once."""
    return lambda p, x: mean(jnp.sin(model(p, x)).mean()) + (p["b"] ** 2).sum()


def dense_gradient(loss, weights=WEIGHTS):
    return lambda p, xs: fo.densify(fo.microbatched(loss)(p, xs, weights=weights)[1], p)[0]


def on_one_device(model):
    return jax.jit(
        jax.grad(lambda p: sum(w * penalised(model)(p, x) for w, x in zip(WEIGHTS, XS, strict=True)))
    )(PARAMS)


def arrays_summed_in_loops(compiled):
    """The shapes of the all-reduces outside the entry computation, apart from scalars such as the loss."""
    inner = compiled.as_text().partition("\nENTRY")[0]
    results = re.findall(r"= (.*?) all-reduce(?:-start)?\(", inner)
    return [shape for result in results for shape in re.findall(r"f64\[[\d,]+\]", result)]


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("axes", ["automatic", "explicit", "manual", "unchecked"])
def test_replicated_gradients_are_summed_once(axes, model):
    expected = on_one_device(model)
    with mesh(AxisType.Explicit if axes == "explicit" else AxisType.Auto):
        step = dense_gradient(penalised(model))
        if axes == "manual":
            local = dense_gradient(penalised(model, lambda value: lax.pmean(value, "data")))
            step = jax.shard_map(local, in_specs=(P(), P(None, "data")), out_specs=P())
        elif axes == "unchecked":  # JAX sums nothing there, and the caller does
            averaged = lambda p, xs, local=step: lax.pmean(local(p, xs), "data")  # noqa: E731
            step = jax.shard_map(averaged, in_specs=(P(), P(None, "data")), out_specs=P(), check_vma=False)
        args = jax.device_put((PARAMS, XS), (P(), P(None, "data")))
        compiled = jax.jit(step).lower(*args).compile()
        assert_close(compiled(*args), expected)
    assert arrays_summed_in_loops(compiled) == []


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_leaf_that_is_sharded_along_one_axis_and_replicated_along_another(kind):
    def model(p, x):
        gather = jax.reshard if kind is AxisType.Explicit and jax.typeof(x).sharding.mesh.size > 1 else None
        body = lambda h, own: layer(h, (gather(own[0], P()) if gather else own[0], own[1]))  # noqa: E731
        return scanned(x, p["w"], p["b"], KEEP, body)

    expected, specs = on_one_device(model), {"w": P(None, "fsdp"), "b": P()}
    with mesh(kind, (2, 2), ("data", "fsdp")):
        args = jax.device_put((PARAMS, XS), (specs, P(None, ("data", "fsdp"))))
        found = jax.jit(dense_gradient(penalised(model)))(*args)
    assert_close(found, expected)
    assert found["w"].addressable_shards[0].data.shape == (4, 2, 4)


def on_a_mesh(kind, loss, params, xs, spec=BY_EXAMPLE):
    """Checks the gradient against one device's, and returns the compiled step."""
    expected = jax.jit(dense_gradient(loss))(params, xs)
    with mesh(kind):
        args = jax.device_put((params, xs), (P(), spec))
        compiled = jax.jit(dense_gradient(loss)).lower(*args).compile()
        assert_close(compiled(*args), expected)
    assert "all-gather" not in compiled.as_text() and "all-to-all" not in compiled.as_text()
    return compiled


both_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


@both_kinds
def test_heads_that_share_a_buffer_are_summed_once(kind):
    def loss(heads, batch):
        x, task = batch
        return jnp.sin(lax.switch(task, [lambda head=head: x @ head for head in heads])).mean()

    compiled = on_a_mesh(kind, loss, list(PARAMS["w"]), (XS, np.array([0, 2, 0])), (P(None, "data"), P()))
    assert arrays_summed_in_loops(compiled) == []


@both_kinds
def test_a_convolution_of_one_image_on_each_device(kind):
    def loss(w, x):
        return jnp.sin(lax.conv(x / 255, w, (1, 1), "SAME")).mean()

    compiled = on_a_mesh(kind, loss, RNG.normal(size=(3, 3, 3, 3)), RNG.normal(size=(3, 4, 3, 12, 12)))
    assert arrays_summed_in_loops(compiled) == []


@both_kinds
@pytest.mark.parametrize(
    "weight",
    [lambda w: w.astype(jnp.bfloat16).astype(float), lambda w: w[:, :2] @ w[:2], lambda w: w / w.std(0)],
    ids=["rounded", "of low rank", "normalised"],
)
def test_what_the_loss_computes_from_a_weight_is_neither_split_nor_changed(weight, kind):
    w, xs = RNG.normal(size=(16, 16)), RNG.normal(size=(3, 8, 16))
    on_a_mesh(kind, lambda w, x: jnp.sin(x @ weight(w)).mean(), w, xs)


def language_loss(p, words):
    """A tied table and positions, flattened tokens, and a statistic over all examples of a micro-batch."""
    x = (p["table"][words] + p["positions"]).reshape(-1, 4)
    x = scanned(x - x.mean(0), p["w"], p["b"], KEEP, jax.checkpoint(layer))
    return jnp.sin(x @ p["table"].T).mean()


LANGUAGE = {**PARAMS, "table": RNG.normal(size=(12, 4)), "positions": RNG.normal(size=(16, 4))}
WORDS = RNG.integers(0, 12, (3, 8, 16))


def constrained(step):
    """The step for one flat batch, which says only inside the program how the micro-batches are split."""
    return lambda p, words: step(p, lax.with_sharding_constraint(words.reshape(3, 8, 16), P(None, "data")))


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["mean", "weights"])
@pytest.mark.parametrize("declared", ["arguments", "constraint"])
def test_automatic_axes_sum_a_language_models_gradients_once(declared, weights):
    step = dense_gradient(language_loss, weights)
    expected = jax.jit(step)(LANGUAGE, WORDS)
    with mesh(AxisType.Auto), jax.checking_leaks():
        args = jax.device_put((LANGUAGE, WORDS), (P(), P(None, "data")))
        if declared == "constraint":
            step, args = constrained(step), (args[0], WORDS.ravel())
        compiled = jax.jit(step).lower(*args).compile()
        assert_close(compiled(*args), expected)
    assert set(arrays_summed_in_loops(compiled)) == {"f64[4]"}  # the statistic, and its cotangent


@pytest.mark.parametrize(
    "transformed",
    [
        lambda step: step,
        lambda step: jax.jit(lambda *args: jax.jit(step)(*args)),
        lambda step: jax.jit(lambda p, xs: jax.vmap(step, (None, 0))(p, jnp.stack([xs, 2 * xs]))),
        lambda step: fo.grad(jax.jit(lambda p, xs: jnp.sum(step(p, xs)["b"] ** 2))),
    ],
    ids=["eager", "inner jit", "vmap", "second derivative"],
)
def test_automatic_axes_whose_shardings_do_not_show_give_the_same_gradients(transformed):
    step = transformed(dense_gradient(penalised(MODELS["scan"])))
    params = {**PARAMS, "unused": np.ones(2)}
    expected = step(params, XS)
    with mesh(AxisType.Auto):
        assert_close(step(*jax.device_put((params, XS), (P(), P(None, "data")))), expected)


def documented_loop(loss, params, xs):
    add = lambda total, x: (fo.accumulate(total, fo.grad(loss)(params, x), weight=1 / 3), None)  # noqa: E731
    return lax.scan(add, fo.absent_like(params), xs)[0]


def in_place_loop(loss, params, xs):
    add = lambda total, x: (fo.forward(loss, params, x)[1](total, weight=1 / 3), None)  # noqa: E731
    return lax.scan(add, fo.absent_like(params), xs)[0]


every_loop = pytest.mark.parametrize(
    "loop", [documented_loop, in_place_loop, lambda loss, *args: fo.microbatched(loss)(*args)[1]]
)


@every_loop
def test_fsdp_by_hand_keeps_replicated_leaves_and_counts_replicated(loop):
    opt, specs = fo.sgd(0.1), {"w": P(None, "data"), "b": P()}

    def loss(p, x):
        body = lambda h, own: layer(h, (lax.all_gather(own[0], "data", tiled=True), own[1]))  # noqa: E731
        return lax.pmean(jnp.sin(scanned(x, p["w"], p["b"], KEEP, body)).mean(), "data")

    whole = jax.grad(lambda p: jnp.sin(MODELS["scan"](p, XS.reshape(-1, 4))).mean())(PARAMS)
    with mesh(AxisType.Auto):
        step = jax.shard_map(
            lambda p, state, xs: opt.step(p, loop(loss, p, xs), state),
            in_specs=(specs, P(), P(None, "data")),
            out_specs=(specs, P()),
        )
        found = jax.jit(step)(PARAMS, opt.init(PARAMS), XS)
    assert_close(found, opt.step(PARAMS, whole, opt.init(PARAMS)))


@every_loop
def test_replicas_that_step_alone_keep_their_own_flags(loop):
    def loss(p, x):
        return lax.cond(x > 0, lambda: p[0] * x, lambda: 0 * x)

    with mesh(AxisType.Auto):
        flags = jax.shard_map(
            lambda p, xs: loop(loss, p, xs[:, 0]).present[None],
            in_specs=(P("data"), P(None, "data")),
            out_specs=P("data"),
        )
        xs = np.array([[1.0, -1, -1, -1], [-1, -1, 1, -1], [-1, -1, -1, -1]])
        assert jax.jit(flags)(np.ones(4), xs).tolist() == [True, False, True, False]


@every_loop
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "manual"])
def test_unreduced_gradients_stay_unreduced(manual, loop):
    def loss(w, x):
        return jnp.tanh(x @ w).sum()

    def gradient(w, xs):
        w = lax.pcast(w, "data", to="reduced") if manual else jax.reshard(w, P(reduced={"data"}))
        total = loop(loss, w, xs)
        total = getattr(total, "value", total)
        return lax.psum(total, "data") if manual else jax.reshard(total, P())

    expected = jax.grad(loss)(PARAMS["b"], XS) / 3
    with mesh(AxisType.Explicit):
        if manual:
            gradient = jax.shard_map(gradient, in_specs=(P(), P(None, "data")), out_specs=P())
        args = jax.device_put((PARAMS["b"], XS), (P(), P(None, "data")))
        compiled = jax.jit(gradient).lower(*args).compile()
        assert_close(compiled(*args), expected)
    assert arrays_summed_in_loops(compiled) == []
