"""The example that compares ways of clearing gradients with PyTorch's."""

import pytest

from tests.support import require, run_example

torch = require("torch")
require("matplotlib")


@pytest.mark.sweep
@pytest.mark.usual_compiler
def test_the_example_measures_both_sides_and_plots(x32, tmp_path):
    printed = run_example("gradient_memory", "--layers=8", "--width=64", "--batch=16", cwd=tmp_path)
    rows = [line.replace("x", "").split() for line in printed.splitlines()[1:5]]
    peaks = {" ".join(row[:2]): (float(row[2]), float(row[4])) for row in rows}
    ours, theirs = peaks["None, early"]
    assert 3 < ours < peaks["zeros, early"][0]
    assert theirs == pytest.approx(4, abs=0.2)  # parameters, two moments and all the gradients
    assert theirs < peaks["None, late"][1] <= peaks["zeros, late"][1]
    assert (tmp_path / "gradient_memory.png").stat().st_size > 0
