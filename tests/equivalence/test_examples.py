"""The examples of stacks and rows learn, and the mixture of experts follows its PyTorch twin."""

import re
import runpy

from tests.support import ROOT, require

require("torch")


def run(name, steps, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("sys.argv", [name, "--steps", str(steps), "--plot", str(tmp_path / "plot.png")])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    return capsys.readouterr().out


def test_stacked_experts(monkeypatch, capsys, tmp_path):
    printed = run("stacked_experts", 200, monkeypatch, capsys, tmp_path)
    (accuracy, stacked), (_, whole) = re.findall(r"accuracy (\S+)%, (\S+) from PyTorch", printed)
    assert float(accuracy) > 85
    assert float(stacked) < 1e-12 < 0.01 < float(whole)


def test_word_vectors(monkeypatch, capsys, tmp_path, x32):
    printed = run("word_vectors", 1000, monkeypatch, capsys, tmp_path)
    loss, blind = map(float, re.search(r"training loss: (\S+);.* is (\S+)", printed).groups())
    assert loss < blind - 0.2
    assert re.search("^try: .*(except|finally)", printed, re.MULTILINE)
