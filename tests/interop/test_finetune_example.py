"""The fine-tuning example, on its tiny configuration."""

import re
import runpy

from tests.support import ROOT, require

torch = require("torch")
for module in ("accelerate", "flax", "peft", "transformers"):
    require(module)


def test_the_example_ends_where_the_unbroken_run_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["finetune_smollm.py", "--tiny", "--float64"])
    runpy.run_path(str(ROOT / "examples" / "finetune_smollm.py"), run_name="__main__")
    rows = re.findall(r"^(full|LoRA) +(\d) +(JAX|resumed) +(\S+)", capsys.readouterr().out, re.MULTILINE)
    sides = [(str(step), "JAX" if step <= 4 else "resumed") for step in range(3, 7)]
    assert [row[:3] for row in rows] == [(name, *side) for name in ("full", "LoRA") for side in sides]
    assert max(float(row[3]) for row in rows) < 1e-10
    assert (tmp_path / "finetune_smollm.png").stat().st_size > 0
