"""A large leaf with 8-bit moments is updated in parts, which changes no value and adds no collective."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim.backends import parts
from functional_optim.backends.choice import pretend
from functional_optim.jax_compat.lowering import Target
from tests.engine.optimizers import random_like
from tests.support import assert_same_bits

pytestmark = pytest.mark.usefixtures("x32")


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "_SMALLEST_PART", 1)
    monkeypatch.setattr(parts, "_PARTS_OF_A_MODEL", 5)


def compiled(target, function, *args):
    with pretend(target):
        return jax.jit(function).lower(*args).compile()


def assert_nearly_the_same(found, expected):
    """XLA fuses multiplications and additions as it likes, which can tip a rare code over."""
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        assert np.mean(~np.isclose(np.asarray(a, float), np.asarray(b, float), rtol=1e-5, atol=1e-6)) < 3e-3


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(
    ("shape", "stacked", "as_updates"),
    [((2, 67, 50), {"*": 0}, False), ((4128,), None, False), ((131, 40), {"*": 0}, True)],
    ids=["a last part that overlaps", "along a line", "along the slices"],
)
def test_the_parts_get_what_the_whole_leaf_gets(shape, stacked, as_updates):
    opt = fo.adamw(0.123, moment_dtype=jnp.int8, master_weights=True, stacked=stacked)
    params, grads = (random_like(np.empty(shape, jnp.bfloat16), seed) for seed in (0, 1))
    state = opt.step(params, params, opt.init(params))[1]
    flags = np.arange(shape[0]) % 3 != 1
    args = params, fo.Maybe(grads, flags) if stacked else grads, state

    def step(params, grads, state):
        return opt.update(grads, state, params) if as_updates else opt.step(params, grads, state)

    in_parts, whole = (compiled(target, step, *args) for target in (Target("cuda"), Target()))
    assert " while(" in in_parts.as_text() and " while(" not in whole.as_text()
    found = in_parts(*args)
    assert_nearly_the_same(found, whole(*args))
    if stacked:
        assert_same_bits(*(jax.tree.map(lambda x: np.asarray(x)[~flags], s.slots) for s in (found[1], state)))


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_no_part_needs_a_collective(kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))
    plain = random_like([np.empty(shape, np.float32) for shape in ((68, 128), (8192,))], 0)
    specs = [jax.P("x", "y"), jax.P(("x", "y"))]
    params = jax.device_put(plain, [jax.NamedSharding(mesh, spec) for spec in specs])
    opt = fo.adamw(0.123, moment_dtype=jnp.int8)
    state = jax.jit(opt.init)(params)
    step = compiled(None, opt.step, params, params, state)
    assert step.as_text().count(" while(") == 2
    assert not re.findall(r" (all-\w+|collective-\w+|reduce-scatter)\(", step.as_text())
    assert_nearly_the_same(step(params, params, state), opt.step(plain, plain, opt.init(plain)))


def test_replicas_step_on_their_own_gradients_under_shard_map():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "d")
    opt, params = fo.adamw(0.123, moment_dtype=jnp.int8), random_like(np.empty((70, 64), np.float32), 0)
    grads, state = random_like(np.empty((2, 70, 64), np.float32), 1), opt.init(params)

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("d"), jax.P()), out_specs=jax.P("d"))
    def local(params, grads, state):
        return opt.step(params, grads[0], state)[0][None]

    step = compiled(None, local, params, grads, state)
    assert " while(" in step.as_text()
    assert_nearly_the_same(step(params, grads, state)[1], opt.step(params, grads[1], state)[0])


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_layer_that_minimize_updates_gets_what_its_part_of_the_leaf_gets(axis):
    def loss(stack, x):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, jnp.moveaxis(stack, axis, 0))[0].sum()

    opt = fo.adamw(0.123, moment_dtype=jnp.int8)
    params = jnp.moveaxis(random_like(np.empty((4, 64, 64), np.float32), 0), 0, axis) / 8
    args = params, opt.init(params), jnp.ones(64)
    step = compiled(Target("cuda"), lambda p, state, x: opt.minimize(loss, p, state, x)[:2], *args)
    assert_nearly_the_same(step(*args), opt.step(params, fo.grad(loss)(params, args[2]), args[1]))
