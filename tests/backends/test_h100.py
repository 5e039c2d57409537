"""What the step compiles to for an H100. No GPU is needed, only XLA's CUDA plugin and a CUDA toolkit."""

import importlib.util
import json
import shutil

import pytest

from tests.support import missing, run_python

pytestmark = pytest.mark.h100

CUBLAS_WORKSPACE = 32 << 20


def run(*args):
    if importlib.util.find_spec("jax_cuda13_plugin") is None or shutil.which("nvcc") is None:
        missing("The cuda-compile extra, or nvcc,")
    return run_python(*args, timeout=600)


def compiled(*steps):
    return [json.loads(line) for line in run("-m", "benchmarks.h100", *steps).splitlines()]


@pytest.mark.parametrize(("model", "share"), [("mlp", 1.05), ("transformer", 1.05), ("switch", 0.5)])
def test_a_whole_step_needs_no_more_memory_than_with_optax(model, share):
    ours, theirs = compiled(model, f"{model}-optax")
    assert ours["temporary bytes"] <= share * theirs["temporary bytes"]
    assert ours["largest copy"] < 1024 * 1024  # the smallest matrix


def test_nothing_has_the_size_of_a_stack_or_a_table():
    for found, elements in zip(compiled("stack", "table"), (32 * 512 * 512, 1_000_000 * 64), strict=True):
        assert found["largest copy"] <= elements / 32
        assert found["temporary bytes"] - CUBLAS_WORKSPACE < 4 * elements / 2


def test_large_absent_leaves_are_skipped_without_a_copy():
    (found,) = compiled("large-flagged-leaves")
    assert (found["loops"], found["conditionals"], found["copies"]) == (4, 0, 0)
    assert found["temporary bytes"] < 1e6


def test_hundreds_of_small_leaves_are_merged():
    (found,) = compiled("300-small-leaves")
    assert 0 < found["kernels"] <= 40
    assert found["copies"] <= 1  # the vector of step counts


@pytest.mark.parametrize(
    ("peer", "steps"),
    [
        ("adamw-optax", ["adamw", "master-weights", "bfloat16-moments"]),
        ("clipped-optax", ["clipped", "loss-scaled"]),
    ],
)
def test_one_pass_in_place_with_under_half_of_optaxs_kernels(peer, steps):
    theirs, *ours = compiled(peer, *steps)
    for found in ours:
        assert 0 < found["kernels"] + found["loops"] < theirs["kernels"] / 2
        assert found["copies"] == found["conditionals"] == 0
        assert found["temporary bytes"] < 1e6


OFFLOADED = """
from benchmarks import h100
import jax, optax, functional_optim as fo
from jax.experimental.compute_on import compute_on

device = jax.NamedSharding(jax.sharding.Mesh(h100.h100_devices(), "d"), jax.P())
host = device.with_memory_kind("pinned_host")
opt, params = fo.adamw(max_grad_norm=1.0), [jax.ShapeDtypeStruct((1024, 1024), "float32")] * 3
args = params, params, jax.eval_shape(opt.init, params)
on_host = lambda step: lambda *args: compute_on("device_host")(jax.jit(step))(*args)
def through_update(params, grads, state):
    updates, state = opt.update(grads, state, params)
    return optax.apply_updates(params, updates), state
cases = [(on_host(through_update), device, device), (on_host(opt.step), host, host), (opt.step, device, host)]
for step, most, state in cases:
    placed = [jax.tree.map(lambda x: x.update(sharding=to), a) for a, to in zip(args, (most, most, state))]
    lowered = jax.jit(step).lower(*placed)
    print('execution_thread="host"' in lowered.compile().as_text(), "pinned_host" in lowered.as_text())
"""


def test_the_update_or_its_state_can_be_offloaded_to_the_host():
    assert run("-c", OFFLOADED).splitlines() == ["True False", "True True", "False True"]
