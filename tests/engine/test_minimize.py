"""`opt.minimize` gives what `opt.step` gives on the gradients of `fo.grad`, and says what it holds whole."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import functional_optim as fo
from functional_optim.backends.choice import pretend
from functional_optim.jax_compat.lowering import Target
from tests.autodiff.layered import (
    STREAMED,
    WHOLE,
    assert_close,
    batch,
    cast,
    held_whole,
    language_model,
    layer,
    parameters,
    scanned,
    turned,
)
from tests.support import assert_same_bits

BATCHES = batch(3, keep=np.array([[1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]], bool))
STACKS = {"w": 0, "b": 0}


def both_runs(opt, loss, params, batches=BATCHES, sparse=None, state=None):
    """The parameters, the state, and each step's loss and metrics, after `minimize` and after `step`."""

    def minimize(carry, x):
        params, state, result = opt.minimize(loss, *carry, x, sparse=sparse)
        return (params, state), (result.loss, result.metrics)

    def step(carry, x):
        value, grads = fo.value_and_grad(loss, sparse=sparse)(carry[0], x)
        params, state, metrics = opt.step_with_metrics(carry[0], grads, carry[1])
        return (params, state), (value, metrics)

    start = params, opt.init(params) if state is None else state
    whole = held_whole(minimize, start, jax.tree.map(lambda x: x[0], batches))
    run = jax.jit(lambda start: (lax.scan(minimize, start, batches), lax.scan(step, start, batches)))
    return *run(start), whole


def check(*args, **options):
    found, expected, whole = both_runs(*args, **options)
    assert_close(found, expected)
    return whole


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("name", STREAMED)
def test_layers_are_updated_inside_the_scan(name):
    opt = fo.adamw(0.1, max_grad_norm=0.1 if len(name) % 2 else None)
    assert check(opt, language_model(STREAMED[name]), parameters()).keys() == {"table"}


@pytest.mark.parametrize(("body", "axis"), [(turned, 1), (cast, 0)])
def test_a_cast_or_a_moved_axis_goes_into_the_loop(body, axis):
    assert check(fo.sgd(0.1, momentum=0.9), language_model(body), parameters(axis=axis)).keys() == {"table"}


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("reason", list(WHOLE)[:-1])
def test_any_other_leaf_takes_the_ordinary_path(reason):
    assert reason in check(fo.adamw(0.1, max_grad_norm=0.1), language_model(WHOLE[reason]), parameters())["w"]


ELEMENTWISE = [fo.sgd, fo.adam, fo.adamw, fo.nadam, fo.radam, fo.adamax, fo.adagrad, fo.adadelta]
ELEMENTWISE += [fo.rmsprop, fo.rprop, fo.asgd, fo.fused_adam]


@pytest.mark.sample(every=4)
@pytest.mark.parametrize("seed", range(len(ELEMENTWISE) + 4))
def test_generated_combinations(seed):
    rng = random.Random(seed)
    rule = ELEMENTWISE[seed % len(ELEMENTWISE)]
    body, is_stacked = rng.choice(["layer drop", "layer drop", "in blocks", "remat"]), rng.random() < 0.7
    choices = {
        "max_grad_norm": 0.05,
        "skip_nonfinite": True,
        "groups": [fo.Group("b", lr=0.2), fo.Group("unused", fo.adam())],
        "scheduler": fo.schedulers.ExponentialLR(0.5),
        "frozen": "table",
        "fused": False,
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.5}
    opt = rule(lr=0.1, stacked=STACKS if is_stacked else None, **options)
    params = jax.tree.map(lambda x: x * (1 + 0.5j) if seed % 5 == 1 else x, parameters())
    model = language_model(STREAMED[body], tied=rng.random() < 0.5)
    with pretend(Target("cuda") if seed % 3 == 0 else None):
        whole = check(
            opt, lambda *args: abs(model(*args)), params, sparse=list(STACKS) if is_stacked else None
        )
    assert whole.keys() == (set() if "frozen" in options else {"table"})


def test_a_table_gets_rows_beside_layers_that_are_updated_early():
    opt = fo.adamw(0.1, max_grad_norm=0.1, groups=[fo.Group("table", fo.sparse_adam(0.1))])
    assert check(opt, language_model(tied=False), parameters(), sparse="table") == {}


@pytest.mark.parametrize("stacked", [STACKS, None], ids=["stacked", "not stacked"])
def test_a_rule_that_mixes_elements_needs_stacked(stacked):
    whole = check(fo.adafactor(0.1, stacked=stacked), language_model(), parameters())
    assert whole.keys() == {"table"} if stacked else "Adafactor, needs the whole leaf" in whole["w"]


STORAGES = {
    "8-bit, compact": ({"moment_dtype": jnp.int8, "master_weights": "compact"}, jnp.bfloat16),
    "bfloat16, master": ({"moment_dtype": jnp.bfloat16, "master_weights": True}, jnp.float16),
    "8-bit, stacked": ({"moment_dtype": jnp.int8, "stacked": {"w": (0, 1)}}, jnp.float32),
}


@pytest.mark.usual_compiler
@pytest.mark.sample(every=2)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", STORAGES)
def test_every_storage_gets_the_same_bits(name, axis):
    options, dtype = STORAGES[name]

    def loss(p, x):
        """Its gradients are exact, so that any difference comes from the update."""
        body = lambda total, w: (total + (w.astype(jnp.float32) * x).sum(), None)  # noqa: E731
        return lax.scan(body, jnp.float32(0), jnp.moveaxis(p["w"], axis, 0))[0]

    rng = np.random.default_rng(0)
    params, xs = {"w": jnp.asarray(rng.normal(size=(4, 4, 256)), dtype)}, rng.normal(size=(3, 4, 256))
    opt = fo.adamw(0.1, fused=None if axis == 0 else False, **options)
    (found, _), (expected, _), whole = both_runs(opt, loss, params, xs.astype(np.float32))
    assert whole == {}
    assert_same_bits(found, expected)


def test_one_bad_layer_skips_the_step_for_all():
    opt, params = fo.adamw(skip_nonfinite=True), jnp.array([1.0, 0.0, 4.0])
    loss = lambda w: lax.scan(lambda total, w: (total + jnp.sqrt(w), None), 0.0, w)[0]  # noqa: E731
    new, state, result = jax.jit(lambda *args: opt.minimize(loss, *args))(params, opt.init(params))
    assert result.metrics.skipped and state.skipped == 1 and not state.steps.any()
    assert_same_bits(new, params)


@pytest.mark.parametrize("clips", [False, True])
def test_an_effect_in_the_backward_pass_happens_once(clips):
    calls = []
    logged = jax.custom_vjp(lambda h: h)
    logged.defvjp(lambda h: (h, None), lambda _, g: (jax.debug.callback(lambda: calls.append(1)) or g,))
    loss = lambda w: lax.scan(lambda h, w: (logged(h * w), None), 1.0, w)[0]  # noqa: E731
    opt, params = fo.sgd(0.25, max_grad_norm=100.0 if clips else None), jnp.full(3, 2.0)
    step = lambda *args: opt.minimize(loss, *args)[0]  # noqa: E731
    assert jax.jit(step)(params, opt.init(params)).tolist() == [1, 1, 1]
    jax.effects_barrier()
    assert len(calls) == 3 and len(held_whole(step, params, opt.init(params))) == clips


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_aux_keywords_and_frozen_integers(wrap):
    def loss(p, x, *, scale):
        return scale * language_model()(p, x) * p["codes"][0], {"tokens": x[0].size}

    opt, params = fo.sgd(0.1, frozen="codes"), parameters() | {"codes": jnp.ones(2, int)}
    new, _, result = wrap(lambda *args: opt.minimize(loss, *args, has_aux=True, scale=2))(
        params, opt.init(params), batch()
    )
    grads, aux = fo.grad(loss, has_aux=True, frozen="codes")(params, batch(), scale=2)
    assert result.aux == aux
    assert_close(new, opt.step(params, grads, opt.init(params))[0])


def test_an_outer_gradient_and_a_vmap_go_through():
    opt, loss = fo.sgd(0.1, max_grad_norm=0.1), language_model(STREAMED["layer drop"])

    def adapted(p, early):
        if early:
            return loss(opt.minimize(loss, p, opt.init(p), batch())[0], batch())
        return loss(opt.step(p, fo.grad(loss)(p, batch()), opt.init(p))[0], batch())

    twice = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), parameters())
    outer = jax.jit(jax.vmap(jax.grad(adapted), (0, None)), static_argnums=1)
    assert_close(outer(twice, True), outer(twice, False))


@pytest.mark.parametrize("placement", ["fsdp", "sharded state"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_on_a_mesh(kind, placement):
    def loss(p, x):
        def body(h, own):
            return layer(h, (jax.reshard(own[0], P()) if kind is AxisType.Explicit else own[0], own[1]))

        return jnp.sin(scanned(x, p["w"], p["b"], None, body)).mean()

    opt, params = fo.adamw(0.1, max_grad_norm=0.1), {name: parameters()[name] for name in "wb"}
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))):
        params = jax.device_put(params, {"w": P(None, "data") if placement == "fsdp" else P(), "b": P()})
        state = opt.init(params) if placement == "fsdp" else fo.distributed.init_sharded(opt, params, "data")
        xs = jax.device_put(np.random.default_rng(0).normal(size=(2, 4, 6)), P(None, "data"))
        found, expected, whole = both_runs(opt, loss, params, xs, state=state)
        once = jax.jit(lambda *args: opt.minimize(loss, *args)[:2])(params, state, xs[0])
    is_split_by_layer = kind is AxisType.Explicit and placement == "sharded state"
    assert list(whole.values()) == ["it or its state is sharded over its layers"] * 2 * is_split_by_layer
    assert_close(found, expected)
    for after, before in zip(*map(jax.tree.leaves, (once, (params, state))), strict=True):
        assert after.sharding.is_equivalent_to(before.sharding, before.ndim)


@pytest.mark.parametrize("placement", ["tensor parallel", "sharded state"])
def test_no_stack_takes_on_the_sharding_of_its_gradient_or_its_state(placement):
    def loss(p, x):
        return jnp.sin(scanned(x, p["w"], p["b"], None, layer)).mean()

    opt, params = fo.adamw(0.1), {"w": np.ones((3, 8, 8)) / 8, "b": np.ones((3, 8))}
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (AxisType.Auto,))):
        if placement == "tensor parallel":
            params, x = jax.device_put((params, np.eye(8)), ({"w": P(None, None, "d"), "b": P()}, P()))
            state = opt.init(params)
        else:
            params, x = jax.device_put((params, np.eye(8)), (P(), P("d")))
            state = fo.distributed.init_sharded(opt, params, "d")
        step = jax.jit(lambda *args: opt.minimize(loss, *args)[:2]).lower(params, state, x).compile()
        assert_close(step(params, state, x), opt.step(params, fo.grad(loss)(params, x), state))
        step(*step(params, state, x), x)  # it raises for any other sharding
    assert not re.search(r"= f64\[3,8,8\]\S* all-gather", step.as_text())


def test_inside_shard_map():
    opt, specs = fo.sgd(0.1), {"w": P(None, "data"), "b": P()}
    params, x = {name: parameters()[name] for name in "wb"}, np.random.default_rng(0).normal(size=(4, 6))

    def loss(p, x):
        body = lambda h, own: layer(h, (lax.all_gather(own[0], "data", tiled=True), own[1]))  # noqa: E731
        return lax.pmean(jnp.sin(scanned(x, p["w"], p["b"], None, jax.checkpoint(body))).mean(), "data")

    grads = jax.grad(lambda p: jnp.sin(scanned(x, p["w"], p["b"], None)).mean())(params)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Auto,))):
        step = jax.shard_map(
            lambda *args: opt.minimize(loss, *args)[:2],
            in_specs=(specs, P(), P("data")),
            out_specs=(specs, P()),
        )
        assert held_whole(step, params, opt.init(params), x) == {}
        found = jax.jit(step)(params, opt.init(params), x)
    assert_close(found, opt.step(params, grads, opt.init(params)))


@pytest.mark.usual_compiler
@pytest.mark.parametrize("body", ["remat", "plain"])
@pytest.mark.parametrize("opt", [fo.adamw(), fo.nadam(stacked=STACKS)], ids=["kernel", "xla"])
def test_a_cpu_copies_no_whole_array(opt, body):
    params = parameters(width=128)
    params |= {name: jnp.concatenate([params[name]] * 8) for name in "wb"}
    step = jax.jit(
        lambda *args: opt.minimize(language_model(STREAMED[body]), *args)[:2], donate_argnums=(0, 1)
    )
    compiled = step.lower(params, opt.init(params), (batch()[0], None)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < params["w"].nbytes / 2
