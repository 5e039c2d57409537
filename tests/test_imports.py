"""What a fresh interpreter loads along with the package."""

from tests.support import run_python

SCRIPT = """
import sys, jax, functional_optim as fo

def assert_no_framework():
    loaded = {"torch", "flax", "equinox", "dp_accounting"} & sys.modules.keys()
    assert not loaded, loaded

fo.adamw(fused=True)
assert_no_framework()
jax.config.update("jax_num_cpu_devices", 2)  # raises once a backend is up
fo.grad(lambda w: w * w)(1.0)
assert_no_framework()
from functional_optim import interop, testing
assert_no_framework()
"""


def test_no_framework_is_loaded_unasked_and_importing_starts_no_backend():
    run_python("-c", SCRIPT)
