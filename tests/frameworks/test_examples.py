"""The framework examples learn, and leave their third head alone."""

import re

import pytest

from tests.support import require, run_example


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(
    ("name", "package"),
    [("nnx", "flax"), ("linen", "flax"), ("equinox", "equinox"), ("optax", "optax"), ("orbax", "orbax")],
)
def test_example(name, package, tmp_path, x32):
    require(package)
    printed = run_example(f"with_{name}", cwd=tmp_path)
    counts = set(re.findall(r"^(trunk|heads)\D?(\d?)\S*: (\d+) steps", printed, re.MULTILINE))
    assert counts == {("trunk", "", "100"), ("heads", "0", "75"), ("heads", "1", "25"), ("heads", "2", "0")}
    if name == "orbax":
        assert "same as the unbroken run: True" in printed
    else:
        first, last = map(float, re.search(r"loss: (\S+) -> (\S+)", printed).groups())
        assert last < first / 10
