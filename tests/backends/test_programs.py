"""What JAX users do with a step besides running it: exporting, caching and offloading it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functional_optim as fo
from tests.engine.optimizers import matrices
from tests.support import run_python

OPT = fo.adamw(0.1, max_grad_norm=1.0, skip_nonfinite=True, stacked={"b": 0})
PARAMS = matrices()
GRADS = {"a": fo.Maybe(PARAMS["a"], jnp.array(True)), "b": fo.Rows([1, 3], PARAMS["b"][:2], 5)}


@pytest.mark.parametrize("platforms", [["cpu"], ["cpu", "cuda", "tpu"]], ids="-".join)
def test_a_step_is_exported_and_comes_back_from_its_bytes(platforms):
    scaler = fo.GradScaler(init_scale=2.0)
    step = jax.jit(lambda *args: scaler.step_with_metrics(OPT, *args))
    args = PARAMS, GRADS, OPT.init(PARAMS), scaler.init()
    exported = jax.export.export(step, platforms=platforms)(*args)
    with jax.default_device(jax.devices("cpu")[0]):
        found = jax.export.deserialize(exported.serialize()).call(*args)
    chex.assert_trees_all_close(found, step(*args), rtol=1e-13)


def test_a_whole_routed_step_is_exported_with_a_symbolic_batch():
    def loss(heads, x, task):
        return jax.lax.switch(task, [lambda head=head: jnp.mean(x @ head) for head in heads])

    opt, heads = fo.sgd(1.0), [jnp.ones(2), jnp.ones(2)]
    step = jax.jit(lambda p, s, *batch: opt.step(p, fo.grad(loss)(p, *batch), s))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), float)
    exported = jax.export.export(step)(heads, opt.init(heads), batch, 1)
    new, state = exported.call(heads, opt.init(heads), jnp.ones((3, 2)), 1)
    assert (np.array(new).tolist(), state.steps.tolist()) == ([[1, 1], [0, 0]], [0, 1])


def sharded(tree, **options):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "d")
    return jax.tree.map(
        lambda x: jax.device_put(
            x, jax.NamedSharding(mesh, jax.P(None, "d") if x.ndim == 2 else jax.P(), **options)
        ),
        tree,
    )


CACHED = """
import jax, sys, functional_optim as fo
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
mesh = jax.sharding.Mesh(jax.devices(), "d")
params = jax.device_put([jax.numpy.ones(8)], jax.NamedSharding(mesh, jax.P("d")))
opt = fo.adamw()
for _ in range(2):
    jax.clear_caches()
    def train(params):
        return opt.step(params, params, opt.init(params))
    jax.jit(train)(params)
"""


@pytest.mark.sweep
def test_the_persistent_cache_finds_a_sharded_step_again(tmp_path):
    run_python("-c", CACHED, tmp_path, env={"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"})
    assert len(list(tmp_path.glob("*train*-cache"))) == 1


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("on_host", [(2,), (0, 2), (0, 1, 2)], ids=["state", "parameters too", "everything"])
def test_arrays_in_pinned_host_memory_stay_there(on_host):
    args = PARAMS, GRADS, OPT.init(PARAMS)
    placed = [sharded(x, memory_kind="pinned_host" if i in on_host else "device") for i, x in enumerate(args)]

    def through_update(params, grads, state):
        updates, state = OPT.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for step in (OPT.step, through_update):
        found = jax.jit(step)(*placed)
        for result, given in zip(*map(jax.tree.leaves, (found, placed[::2])), strict=True):
            assert result.sharding.memory_kind == given.sharding.memory_kind
        chex.assert_trees_all_close(jax.device_get(found), OPT.step(*args), rtol=1e-13)
