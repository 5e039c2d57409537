"""The README's first command, as far as a test can see it."""

import re

from tests.support import ROOT, require, run_python


def test_the_quickstart_learns_and_shows_the_idle_head(tmp_path):
    require("sklearn")
    output = run_python(ROOT / "examples/quickstart.py", cwd=tmp_path)
    accuracies = list(map(float, re.findall(r"accuracy ([\d.]+)%", output)))
    assert len(accuracies) == 6
    assert min(accuracies) > 90
    with_none, with_zeros = map(float, re.findall(r"moved by ([\d.]+)%", output))
    assert with_none == 0
    assert with_zeros > 10
    assert (tmp_path / "quickstart.png").read_bytes().startswith(b"\x89PNG")
