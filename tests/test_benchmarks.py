"""The benchmarks' timer, and the script for a GPU. No time is asserted."""

import os
import re
import subprocess

import pytest

from benchmarks import timing
from tests.support import ROOT


def test_every_contender_queues_as_many_calls_for_one_wait(monkeypatch):
    monkeypatch.setattr(timing, "_WARM_UP_SECONDS", 0)
    events = []

    def contender(name):
        return timing.Contender(lambda: events.append(name), lambda _: events.append("wait"))

    timing.race({name: contender(name) for name in "ab"}, rounds=2)
    calls = timing.calls_per_wait()
    assert calls > 1
    assert events == [*"a" * calls, "wait", *"b" * calls, "wait"] * 2


def test_a_failing_contender_is_reported_and_the_others_are_timed(capsys):
    builders = {
        "unbuilt": lambda: {}["no such kernel"],
        "broken": lambda: timing.Contender(lambda: 1 / 0),
        "sound": lambda: timing.Contender(lambda: None),
    }
    assert not timing.report("A case", builders, rounds=1)
    printed = capsys.readouterr().out
    for expected in (r"\| unbuilt \| failed", r"\| broken \| failed", r"\| sound \| \d", "no such kernel"):
        assert re.search(expected, printed)


def run_stage(stage, folder, script, **environment):
    """Runs the stage with a shell script in place of Python, and returns its status and its log."""
    python = folder / "python"
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    environment = {**os.environ, "PYTHON": str(python), "OUT": str(folder), **environment}
    result = subprocess.run([ROOT / "benchmarks/on_gpu.sh", stage], env=environment, capture_output=True)
    return result.returncode, (folder / f"{stage}.log").read_text()


def test_the_stages_run_every_case_once(tmp_path):
    cases = re.findall(r'(?m)^    "([\w-]+)": ', (ROOT / "benchmarks/__main__.py").read_text())
    statuses, logs = zip(
        *(run_stage(s, tmp_path, 'echo "ran $3"') for s in ("speed", "updates")), strict=True
    )
    assert statuses == (0, 0)
    assert sorted(re.findall(r"ran (\S+)", "".join(logs))) == sorted(cases)


@pytest.mark.parametrize("failure", ["kill -KILL $$", "exit 1", "exec sleep 60"])
def test_a_case_that_dies_or_hangs_does_not_end_the_stage(tmp_path, failure):
    script = f'[ "$3" = gpt2 ] && {failure}; echo "ran $3"'
    status, log = run_stage("speed", tmp_path, script, CASE_LIMIT="1")
    assert status == 1
    assert re.findall(r"FAILED: (\S+)", log) == ["gpt2"]
    assert "ran absent" in log
