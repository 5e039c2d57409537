"""One multi-task model, trained in each framework. Head 1 is seldom used, and head 2 never.

Each function takes an optax transformation and returns the final parameters under PyTorch's names, with
weights laid out as PyTorch has them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import functional_optim as fo
from tests.support import require

nnx, linen, eqx = require("flax.nnx"), require("flax.linen"), require("equinox")
TrainState = require("flax.training.train_state").TrainState

_rng = np.random.default_rng(0)
SIZES = {"trunk": (3, 4), "heads.0": (4, 1), "heads.1": (4, 1), "heads.2": (4, 1)}
START = {
    f"{layer}.{name}": _rng.normal(size=shape)
    for layer, (inputs, outputs) in SIZES.items()
    for name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,)))
}
TASKS = [0, 0, 1, 0, 0, 0, 1, 0]
BATCHES = [(_rng.normal(size=(5, 3)), _rng.normal(size=(5, 1)), task) for task in TASKS]


def grouped_adamw():
    """The same patterns serve every framework."""
    groups = [fo.Group("*.bias", weight_decay=0.0), fo.Group("trunk.*", lr=0.01)]
    return fo.adamw(lr=0.1, weight_decay=0.2, groups=groups)


def routed_loss(trunk, heads, x, y, task):
    prediction = lax.switch(task, [lambda h, head=head: head(h) for head in heads], jnp.tanh(trunk(x)))
    return ((prediction - y) ** 2).mean()


def plain_loss(p, *batch):
    trunk, *heads = (lambda x, n=name: x @ p[f"{n}.weight"].T + p[f"{n}.bias"] for name in SIZES)
    return routed_loss(trunk, heads[:2], *batch)


def train_plain(tx, dense=False):
    @jax.jit
    def step(params, state, batch):
        grads, extra = fo.grad(plain_loss)(params, *batch), {}
        if dense:
            grads, extra["present"] = fo.densify(grads, params)
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params, state = START, tx.init(START)
    for batch in BATCHES:
        params, state = step(params, state, batch)
    return params


class NnxModel(nnx.Module):
    def __init__(self, **metadata):
        def layer(name):
            made = nnx.Linear(*SIZES[name], rngs=nnx.Rngs(0))
            made.kernel = nnx.Param(
                jnp.array(START[f"{name}.weight"].T), **(metadata if name == "trunk" else {})
            )
            made.bias = nnx.Param(jnp.array(START[f"{name}.bias"]))
            return made

        self.trunk = layer("trunk")
        self.heads = nnx.List([layer(f"heads.{i}") for i in range(3)])

    def loss(self, *batch):
        return routed_loss(self.trunk, self.heads[:2], *batch)


@nnx.jit
def nnx_step(model, optimizer, batch):
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    optimizer.update(model, fo.grad(lambda params: nnx.merge(graph, params, rest).loss(*batch))(params))


def _named(layers):
    return {
        f"{name}.{key}": value
        for name, (weight, bias) in zip(SIZES, layers, strict=True)
        for key, value in (("weight", weight), ("bias", bias))
    }


def nnx_result(model):
    return _named((layer.kernel[...].T, layer.bias[...]) for layer in (model.trunk, *model.heads))


def train_nnx(tx, **metadata):
    model = NnxModel(**metadata)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for batch in BATCHES:
        nnx_step(model, optimizer, batch)
    return nnx_result(model)


def train_nnx_state(opt):
    graph, params = nnx.split(NnxModel())

    def step(carry, batch):
        grads = fo.grad(lambda params: nnx.merge(graph, params).loss(*batch))(carry[0])
        return opt.step(carry[0], fo.accumulate(fo.absent_like(carry[0]), grads), carry[1]), None

    (params, _), _ = lax.scan(
        step, (params, opt.init(params)), tuple(map(np.array, zip(*BATCHES, strict=True)))
    )
    return nnx_result(nnx.merge(graph, params))


def _dense(name, **kwargs):
    kernel = linen.with_partitioning(lambda *_: jnp.array(START[f"{name}.weight"].T), ("model", None))
    bias = lambda *_: jnp.array(START[f"{name}.bias"])  # noqa: E731
    return linen.Dense(SIZES[name][1], kernel_init=kernel, bias_init=bias, **kwargs)


class LinenModel(linen.Module):
    def setup(self):
        self.trunk = _dense("trunk")
        self.heads = [_dense(f"heads.{i}") for i in range(3)]

    def __call__(self, x, y, task):
        h = jnp.tanh(self.trunk(x))
        if self.is_initializing():
            return [head(h) for head in self.heads]
        prediction = linen.switch(task, [lambda self, h, i=i: self.heads[i](h) for i in range(2)], self, h)
        return ((prediction - y) ** 2).mean()


def linen_state(tx):
    params = LinenModel().init(jax.random.key(0), *BATCHES[0])["params"]
    return TrainState.create(apply_fn=LinenModel().apply, params=params, tx=tx)


def train_linen(tx):
    @jax.jit
    def step(state, batch):
        return state.apply_gradients(
            grads=fo.grad(lambda p: state.apply_fn({"params": p}, *batch))(state.params)
        )

    state = linen_state(tx)
    for batch in BATCHES:
        state = step(state, batch)
    layers = [linen.unbox(state.params)[name.replace(".", "_")] for name in SIZES]
    return _named((layer["kernel"].T, layer["bias"]) for layer in layers)


class EquinoxModel(eqx.Module):
    trunk: eqx.nn.Linear
    heads: list
    activation: object = jax.nn.relu  # leaves that are no parameters
    dropout: eqx.nn.Dropout = eqx.field(default_factory=eqx.nn.Dropout)
    positions: jax.Array = eqx.field(default_factory=lambda: jnp.arange(3))

    def loss(self, *batch):
        return routed_loss(jax.vmap(self.trunk), [jax.vmap(head) for head in self.heads[:2]], *batch)


def equinox_model():
    def layer(name):
        values = tuple(jnp.array(START[f"{name}.{key}"]) for key in ("weight", "bias"))
        blank = eqx.filter_eval_shape(eqx.nn.Linear, *SIZES[name], key=jax.random.key(0))
        return eqx.tree_at(lambda linear: (linear.weight, linear.bias), blank, values)

    return EquinoxModel(layer("trunk"), [layer(f"heads.{i}") for i in range(3)])


def train_equinox(tx):
    @eqx.filter_jit
    def step(model, state, batch):
        params, rest = eqx.partition(model, eqx.is_inexact_array)
        grads = fo.grad(lambda params: eqx.combine(params, rest).loss(*batch))(params)
        updates, state = tx.update(grads, state, model)  # the whole model, as optax's AdamW accepts it
        return eqx.apply_updates(model, updates), state

    model = equinox_model()
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))
    for x, y, task in BATCHES:
        model, state = step(model, state, (x, y, jnp.array(task)))
    return _named((layer.weight, layer.bias) for layer in (model.trunk, *model.heads))


FRAMEWORKS = {"nnx": train_nnx, "nnx state": train_nnx_state, "linen": train_linen, "equinox": train_equinox}


@functools.cache
def trained_in(framework):
    return FRAMEWORKS[framework](grouped_adamw())


def assert_same_parameters(found, expected):
    assert found.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(found[path], expected[path], rtol=0, atol=1e-12, err_msg=path)
