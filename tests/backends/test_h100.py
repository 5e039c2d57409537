"""What the step compiles to for an H100. No GPU is needed, only XLA's CUDA plugin and a CUDA toolkit."""

import importlib.util
import json
import shutil

import pytest

from tests.support import missing, run_python

pytestmark = pytest.mark.h100


def compiled(step):
    if importlib.util.find_spec("jax_cuda13_plugin") is None or shutil.which("nvcc") is None:
        missing("The cuda-compile extra, or nvcc,")
    return json.loads(run_python("-m", "benchmarks.h100", step))


def test_hundreds_of_leaves_are_merged_too():
    found = compiled("300-small-leaves")
    assert 0 < found["kernels"] <= 40
    assert found["copies"] <= 1  # the vector of step counts


@pytest.mark.parametrize(
    ("step", "most_kernels"),
    # A clip adds two stages of reduction for each shape.
    [("adamw", 30), ("master-weights", 30), ("bfloat16-moments", 30), ("clipped", 60), ("loss-scaled", 70)],
)
def test_one_pass_in_place(step, most_kernels):
    found = compiled(step)
    assert 0 < found["kernels"] <= most_kernels
    assert found["copies"] == found["conditionals"] == 0
    assert found["temporary bytes"] < 1e6
