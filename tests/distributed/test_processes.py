"""Two real processes over loopback: against one device, and through a kill and a restart."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import functional_optim as fo
from tests.support import ROOT, assert_same_bits, require

require("orbax.checkpoint")
worker = require("tests.distributed.worker")
example = worker.example
NEVER = -1


@contextlib.contextmanager
def two_processes(directory, kill_second_at=NEVER, script=worker.__file__):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "no_grpc_proxy": "127.0.0.1"}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, last in enumerate([NEVER, kill_second_at]):
            command = [sys.executable, script, *map(str, (directory, rank, port, last))]
            log = stack.enter_context((directory / f"{rank}.log").open("w"))
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            )
            stack.callback(processes[-1].kill)
        yield processes


def finish(directory):
    """Runs both processes to the end. Returns the steps that they took, and each leaf's four shards."""
    with two_processes(directory) as processes:
        for rank, process in enumerate(processes):
            assert process.wait(timeout=240) == 0, (directory / f"{rank}.log").read_text()
    lines = (directory / "0.log").read_text().splitlines()
    with np.load(directory / "0.npz") as first, np.load(directory / "1.npz") as second:
        shards = [np.concatenate([first[name], second[name]]) for name in first]
    return [int(line.split()[1]) for line in lines if line.startswith("step ")], shards


def on_one_device():
    opt = example.optimizer(worker.STEPS)

    def mean_loss(params, batch):
        rows = [jax.tree.map(lambda x, i=i: x[i], batch) for i in range(example.REPLICAS)]
        return sum(example.loss_fn(params, row) for row in rows) / len(rows)

    step = jax.jit(lambda params, state, batch: opt.step(params, fo.grad(mean_loss)(params, batch), state))
    params = example.first_params()
    state = opt.init(params)
    for index in range(1, worker.STEPS + 1):
        params, state = step(params, state, example.batch_at(index))
    return params, state


@pytest.mark.sweep
def test_two_processes_equal_one_device_and_survive_a_kill(tmp_path_factory):
    steps, unbroken = finish(tmp_path_factory.mktemp("unbroken"))
    assert steps == list(range(1, 13))
    params, state = on_one_device()
    assert 0 < state.steps.min() < worker.STEPS  # some head was unused on every replica
    slots = {id(leaf) for leaf in jax.tree.leaves(state.slots)}
    for shards, leaf in zip(unbroken, jax.tree.leaves((params, state)), strict=True):
        expected = np.split(np.asarray(leaf), 4) if id(leaf) in slots else [leaf] * 4
        np.testing.assert_allclose(shards, np.stack(expected), atol=1e-12, rtol=0)

    directory = tmp_path_factory.mktemp("broken")
    with two_processes(directory, kill_second_at=8) as (_, second):
        assert second.wait(timeout=240) == -signal.SIGKILL, (directory / "1.log").read_text()
    steps, resumed = finish(directory)
    assert steps == list(range(6, 13))
    assert_same_bits(resumed, unbroken)


def test_all_processes_get_the_same_fresh_private_key(tmp_path):
    with two_processes(tmp_path, script=ROOT / "tests" / "distributed" / "private_worker.py") as processes:
        for rank, process in enumerate(processes):
            assert process.wait(timeout=240) == 0, (tmp_path / f"{rank}.log").read_text()
    first, second = (np.load(tmp_path / f"{rank}.npy") for rank in range(2))
    assert np.array_equal(first, second) and len(np.unique(first, axis=0)) == 6
    assert "on 1 of 4 devices" in (tmp_path / "0.log").read_text()
