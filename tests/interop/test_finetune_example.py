"""The fine-tuning example, on its tiny configuration."""

import re

import pytest

from tests.support import require, run_example

torch = require("torch")
for module in ("accelerate", "flax", "peft", "transformers"):
    require(module)


@pytest.mark.sweep
def test_the_example_ends_where_the_unbroken_run_does(tmp_path):
    printed = run_example("finetune_smollm", "--tiny", "--float64", cwd=tmp_path)
    rows = re.findall(r"^(full|LoRA) +(\d) +(JAX|resumed) +(\S+)", printed, re.MULTILINE)
    sides = [(str(step), "JAX" if step <= 4 else "resumed") for step in range(3, 7)]
    assert [row[:3] for row in rows] == [(name, *side) for name in ("full", "LoRA") for side in sides]
    assert max(float(row[3]) for row in rows) < 1e-10
    assert (tmp_path / "finetune_smollm.png").stat().st_size > 0
