"""`functional_optim.flax` against Flax's own two classes and the bare step."""

import pickle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functional_optim as fo
from tests.frameworks import models
from tests.frameworks.models import BATCHES, linen, nnx
from tests.privacy.setups import private
from tests.support import assert_same_bits, require

serialization = require("flax.serialization")
ocp = require("orbax.checkpoint")

from functional_optim.base.paths import flatten  # noqa: E402
from functional_optim.flax import Optimizer, TrainState  # noqa: E402

START = {"a": np.ones((3, 2), np.float32), "b": np.ones(2, np.float32)}


class Nnx:
    """One interface to both kinds of class, on the parameters `START`."""

    flax_class = nnx.Optimizer

    def __init__(self, tx, cls=Optimizer, **options):
        self.model = nnx.Dict({name: nnx.Param(jnp.array(value)) for name, value in START.items()})
        self.held = cls(self.model, tx, wrt=nnx.Param, **options)

    def step(self, grads, **options):
        if type(self.held) is nnx.Optimizer:  # it passes over arrays that are not in a variable
            grads = nnx.State(jax.tree.map(nnx.Param, grads))
        nnx.jit(lambda model, held, grads: held.update(model, grads, **options))(self.model, self.held, grads)

    def schedule(self, metric):
        self.held.step_scheduler(metric)

    def params(self):
        return {name: self.model[name][...] for name in START}

    def saved(self):
        return nnx.state((self.model, self.held))

    def load(self, saved):
        nnx.update((self.model, self.held), saved)


class Linen:
    flax_class = models.TrainState

    def __init__(self, tx, cls=TrainState, **options):
        self.held = cls.create(apply_fn=None, params=jax.device_put(START), tx=tx, **options)

    def step(self, grads, **options):
        self.held = jax.jit(lambda held, grads: held.apply_gradients(grads=grads, **options))(
            self.held, grads
        )

    def schedule(self, metric):
        self.held = self.held.step_scheduler(metric)

    def params(self):
        return self.held.params

    def saved(self):
        return self.held

    def load(self, saved):
        self.held = saved


both = pytest.mark.parametrize("run", [Nnx, Linen])


def test_a_changed_import_gives_the_same_runs(monkeypatch):
    expected = models.train_plain(models.grouped_adamw())
    monkeypatch.setattr(nnx, "Optimizer", Optimizer)
    monkeypatch.setattr(models, "TrainState", TrainState)
    monkeypatch.setattr(fo.Optimizer, "update", None)
    models.assert_same_parameters(models.train_nnx(models.grouped_adamw()), expected)
    models.assert_same_parameters(models.train_linen(models.grouped_adamw()), expected)


@both
def test_every_kind_of_gradient_gives_the_bare_steps_bits(run):
    opt = fo.adamw(lr=0.1)
    run, params, state = run(opt), START, opt.init(START)
    for grads in [
        START,
        None,
        {"b": START["b"]},
        fo.mask(START, {"a": jnp.array(True), "b": jnp.array(False)}),
    ]:
        run.step(grads)
        params, state = opt.step(params, grads, state)
        assert_same_bits(run.params(), params)
    assert run.held.step == 4
    with pytest.raises(ValueError, match="'c', but no such parameter"):
        run.step({"c": START["b"]})


@both
def test_rows_and_flags_for_each_slice(run):
    run = run(fo.sgd(lr=0.5, stacked={"b": 0}))
    run.step(
        {"a": fo.Rows([2], jnp.ones((1, 2), "float32")), "b": fo.Maybe(START["b"], np.array([False, True]))}
    )
    assert (run.params()["a"][:, 0].tolist(), run.params()["b"].tolist()) == ([1, 1, 0.5], [1, 0.5])


@pytest.mark.parametrize("scaler", [None, fo.GradScaler(init_scale=2)])
def test_metrics(scaler):
    first, second = (run(fo.sgd(lr=0.5), scaler=scaler) for run in (Nnx, Linen))
    grads = {"b": first.held.scale(jnp.float32([3, 4]))}
    second.held, metrics = second.held.apply_gradients_with_metrics(grads=grads)
    assert metrics == first.held.update_with_metrics(first.model, grads) == (5, False, (0.5,))
    assert first.params()["b"].tolist() == second.params()["b"].tolist() == [-0.5, -1]


@both
def test_a_scaler(run):
    run = run(fo.sgd(lr=0.5), scaler=fo.GradScaler(init_scale=8))
    run.step({"b": jnp.full(2, jnp.inf)})
    assert run.held.scale(1.0) == 4
    run.step(fo.grad(lambda p: run.held.scale(p["b"].sum()))(START))
    assert run.params()["b"].tolist() == [0.5, 0.5]
    grads, scaler_state = run.held.unscale({"b": jnp.float32([4, 8])})
    run.step(fo.clip_grad_value(grads, 1.5), scaler_state=scaler_state)
    assert run.params()["b"].tolist() == [0, -0.25]


@both
@pytest.mark.parametrize("scaler", [None, fo.GradScaler(init_scale=1)])
def test_a_schedulers_metric(run, scaler):
    run = run(
        fo.sgd(lr=0.5, scheduler=fo.schedulers.ReduceLROnPlateau(patience=0, factor=0.5)), scaler=scaler
    )
    run.schedule(1.0)
    run.schedule(2.0)
    run.step(START)
    assert (run.held.learning_rate(), run.params()["b"][0]) == (0.25, 0.75)


@pytest.mark.sample(every=5)
@both
@pytest.mark.parametrize("direction", ["from Flax", "to Flax", "with a scaler"])
def test_checkpoints(run, direction, tmp_path):
    ours, theirs = {}, {"cls": run.flax_class}
    options = {"from Flax": (theirs, ours), "to Flax": (ours, theirs)}.get(
        direction, [{"scaler": fo.GradScaler()}] * 2
    )
    first, second = (run(fo.adamw(lr=0.1), **given) for given in options)
    first.step(START)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", first.saved())
        checkpointer.wait_until_finished()
        second.load(checkpointer.restore(tmp_path / "run", second.saved()))
    assert_same_bits(*(jax.tree.map(np.float64, flatten(side.saved()).by_path()) for side in (first, second)))
    if run is Linen:
        blank = run(fo.adamw(lr=0.1), **options[1]).held
        second.load(
            pickle.loads(pickle.dumps(serialization.from_bytes(blank, serialization.to_bytes(first.held))))
        )
    first.step(START)
    second.step(START)
    np.testing.assert_allclose(second.params()["a"], first.params()["a"], rtol=1e-6)


@both
def test_other_transformations_are_left_to_flax(run):
    other = run(optax.sgd(0.5))
    other.step(START if run is Linen else nnx.state(other.model))
    assert other.params()["b"][0] == 0.5
    with pytest.raises(TypeError, match="scaler= expects an optimizer such as"):
        run(optax.sgd(0.5), scaler=fo.GradScaler())
    with pytest.raises(TypeError, match="tx is a PrivateOptimizer.*dp.forward and dp.step"):
        run(private())
    with pytest.raises(TypeError, match="scaler is a value of type bool"):
        run(fo.sgd(), scaler=True)


def test_update_takes_and_returns_what_flaxs_does():
    def updated(cls):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        optimizer = cls(model, fo.sgd(lr=0.5), wrt=nnx.PathContains("bias"))
        return optimizer.update(model, nnx.grad(lambda m: m(jnp.ones(2)).sum())(model), value=1.0), nnx.state(
            model
        )

    assert_same_bits(updated(Optimizer), updated(nnx.Optimizer))
    run = Nnx(fo.sgd())
    run.step(START, present={"a": False, "b": True})
    assert run.held.step_counts(run.model) == {"a": 0, "b": 1}
    with pytest.raises(TypeError, match="step_scheduler"):
        run.step(START, metric=1.0)


@pytest.mark.usual_compiler
@pytest.mark.parametrize("jit", [nnx.jit, jax.jit])
def test_a_donated_nnx_step_is_in_place(jit):
    def step(model, optimizer, grads):
        optimizer.update(model, grads)
        return (model, optimizer) if jit is jax.jit else None

    model = nnx.Linear(256, 256, rngs=nnx.Rngs(0))
    optimizer = Optimizer(model, fo.adamw(), wrt=nnx.Param)
    compiled = (
        jit(step, donate_argnums=(0, 1)).lower(model, optimizer, {"kernel": model.kernel[...] + 1}).compile()
    )
    memory = compiled.memory_analysis()
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes < 2**14


def test_an_nnx_model_with_a_table_a_shared_layer_and_a_quantised_base(x32):
    rngs = nnx.Rngs(0)
    layer, base = nnx.Linear(2, 2, rngs=rngs), nnx.Param(jnp.ones(2, jnp.int8))
    model = nnx.Dict(embed=nnx.Embed(5, 2, rngs=rngs), first=layer, second=layer, base=base)
    opt = fo.adamw(frozen="base", groups=[fo.Group("embed.*", fo.sparse_adam())])
    optimizer, before = Optimizer(model, opt, wrt=nnx.Param), np.array(model.embed.embedding[...])

    @nnx.jit
    def step(model, optimizer, ids):
        def loss(model):
            return (model.second(model.first(model.embed(ids))) * model.base[...]).sum()

        optimizer.update(model, fo.grad(loss, sparse="embed.*")(model))

    step(model, optimizer, jnp.array([3, 1, 3]))
    assert (model.embed.embedding[...] != before).any(1).tolist() == [False, True, False, True, False]
    assert optimizer.step_counts(model) == {
        "base": 0,
        "embed.embedding": 1,
        "first.bias": 1,
        "first.kernel": 1,
    }


def test_a_subclass_adds_fields_without_defaults():
    class WithStatistics(TrainState):
        batch_stats: Any

    state = WithStatistics.create(apply_fn=None, params=START, tx=fo.sgd(), batch_stats=0)
    state = state.apply_gradients(grads={"a": START["a"]}, batch_stats=1)
    assert (type(state), state.batch_stats, state.step_counts()) == (WithStatistics, 1, {"a": 1, "b": 0})


def test_fp8_scales_are_overwritten_unless_absent_or_skipped(x32):
    layer, x = (
        linen.Dense(2, dot_general_cls=linen.fp8_ops.Fp8DirectDotGeneralOp),
        BATCHES[0][0].astype("float32"),
    )
    params = jax.jit(layer.init)(jax.random.key(0), x)
    ours, theirs = (
        cls.create(apply_fn=None, params=params, tx=fo.sgd(skip_nonfinite=True))
        for cls in (TrainState, models.TrainState)
    )
    grads = jax.jit(jax.grad(lambda p: layer.apply(p, x).sum()))(params)
    found, expected = (state.apply_gradients(grads=grads).params for state in (ours, theirs))
    assert jax.tree.all(jax.tree.map(np.allclose, found, expected))
    for idle in (None, fo.mask(grads, jnp.array(False)), fo.accumulate(None, grads, weight=jnp.nan)):
        assert_same_bits(ours.apply_gradients(grads=idle).params, params)


def tied_model(**options):
    weight = nnx.Param(jnp.array([1.0, 2.0]), **options)
    return nnx.Dict(embedding=weight, head=weight, bias=nnx.Param(jnp.ones(2), **options))


def tied_loss(model):
    return (model.embedding[...] @ model.head[...] + model.bias[...]).sum()


@pytest.mark.parametrize("jit", [lambda f: f, nnx.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("options", "rate", "grad"),
    [
        ({}, jnp.array(0.125), nnx.grad),
        ({"ref": True}, 0.125, nnx.grad),
        ({}, 0.125, lambda f: nnx.grad(f, graph=True, graph_updates=False)),
    ],
    ids=["a rate that is an array", "refs", "gradients in a module with a tie"],
)
def test_the_optimizer_takes_what_flaxs_takes(options, rate, grad, jit):
    def trained(cls, constructor):
        model, grads = tied_model(**options), grad(tied_loss)(tied_model())
        optimizer = cls(model, constructor(rate, momentum=0.5), wrt=nnx.Param)
        for _ in range(2):
            jit(lambda model, optimizer, grads: optimizer.update(model, grads))(model, optimizer, grads)
        return model.head[...].tolist(), model.bias[...].tolist()

    assert trained(Optimizer, fo.sgd) == trained(nnx.Optimizer, optax.sgd)


class Prompt(nnx.Variable):
    pass


@pytest.mark.parametrize("wrt", [Prompt, (nnx.Param, Prompt)], ids=["none of wrt", "some of wrt"])
def test_gradients_that_were_taken_for_other_variables_are_refused(wrt):
    def loss(model):
        return model.w[...] @ model.prompt[...]

    model = nnx.Dict(w=nnx.Param(jnp.ones(2)), prompt=Prompt(jnp.ones(2)), idle=Prompt(jnp.ones(2)))
    optimizer = Optimizer(model, fo.sgd(0.5), wrt=wrt)
    with pytest.raises(ValueError, match=r"expected an entry for 'idle', 'prompt'.*DiffState"):
        optimizer.update(model, fo.grad(loss)(model))
    optimizer.update(model, fo.grad(loss, nnx.DiffState(0, wrt))(model))
    assert (model.prompt[0], model.idle[0]) == (0.5, 1)
