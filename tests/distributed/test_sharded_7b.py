"""The 7B model's sharded step, compiled for eight H100s. No GPU is needed."""

import importlib.util
import os
import re
import shutil

import pytest

from tests.support import missing, run_python

pytestmark = pytest.mark.h100


def test_each_device_holds_an_eighth_and_the_update_exchanges_only_the_norm():
    if importlib.util.find_spec("jax_cuda13_plugin") is None or shutil.which("nvcc") is None:
        missing("The cuda-compile extra, or nvcc,")
    output = run_python("-m", "benchmarks.sharded_7b", "--layout", "sharded", env=dict(os.environ))
    count = int(re.search(r"([\d,]+) parameters", output)[1].replace(",", ""))
    gibibytes = {name: float(size) for name, size in re.findall(r"  (\w[\w ]*?) +([\d.]+) GiB", output)}
    assert gibibytes["optimizer state"] == pytest.approx(12 * count / 8 / 2**30, rel=0.01)
    assert gibibytes["total"] < 20
    assert re.search(r"with clipping: +\d all-reduce \(\d+ elements\)\n", output)
    assert re.search(r"without: +none", output)
