"""The examples of stacks and rows learn, and the mixture of experts follows its PyTorch twin."""

import re

import pytest

from tests.support import require, run_example

require("torch")


def run(name, steps, tmp_path):
    printed = run_example(name, "--steps", steps, "--plot", "plot.png", cwd=tmp_path)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    return printed


@pytest.mark.sweep
def test_stacked_experts(tmp_path):
    printed = run("stacked_experts", 200, tmp_path)
    (accuracy, stacked), (_, whole) = re.findall(r"accuracy (\S+)%, (\S+) from PyTorch", printed)
    assert float(accuracy) > 85
    assert float(stacked) < 1e-12 < 0.01 < float(whole)


def test_word_vectors(tmp_path, x32):
    printed = run("word_vectors", 1000, tmp_path)
    loss, blind = map(float, re.search(r"training loss: (\S+);.* is (\S+)", printed).groups())
    assert loss < blind - 0.2
    assert re.search("^try: .*(except|finally)", printed, re.MULTILINE)
