"""The framework examples learn, and leave their third head alone."""

import re
import runpy

import pytest

from tests.support import ROOT, require


@pytest.mark.parametrize(
    ("name", "package"),
    [("nnx", "flax"), ("linen", "flax"), ("equinox", "equinox"), ("optax", "optax"), ("orbax", "orbax")],
)
def test_example(name, package, capsys, x32):
    require(package)
    runpy.run_path(str(ROOT / "examples" / f"with_{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    counts = set(re.findall(r"^(trunk|heads)\D?(\d?)\S*: (\d+) steps", printed, re.MULTILINE))
    assert counts == {("trunk", "", "100"), ("heads", "0", "75"), ("heads", "1", "25"), ("heads", "2", "0")}
    if name == "orbax":
        assert "same as the unbroken run: True" in printed
    else:
        first, last = map(float, re.search(r"loss: (\S+) -> (\S+)", printed).groups())
        assert last < first / 10
