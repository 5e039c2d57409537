"""The fine-tuning example, on its tiny configuration."""

import re
import runpy

from tests.support import ROOT, require

torch = require("torch")
require("transformers")


def test_the_example_ends_where_the_unbroken_run_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["finetune_gpt2.py", "--tiny"])
    runpy.run_path(str(ROOT / "examples" / "finetune_gpt2.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert float(re.search(r"unbroken PyTorch run: (\S+)", output)[1]) < 1e-12
    assert "8 for the lower layers, 16 for the rest" in output
    assert (tmp_path / "finetune_gpt2.png").stat().st_size > 0
