"""Which gradients a step holds whole, and what that comes to on an H100."""

import re

import jax
import jax.numpy as jnp
import pytest

import functional_optim as fo
from tests.support import require, require_cuda_compiler, run_example, run_python

OPT = fo.sgd()
PARAMS = {'"layers" %s': jnp.ones((3, 2)), "tied\n{0}": jnp.ones(2), "head": jnp.ones(2)}


def loss(params, x):
    layers, head, tied = jax.tree.leaves(params)
    return jax.lax.scan(lambda h, w: (h * w, None), x * tied, layers)[0] @ (tied + head)


@pytest.mark.parametrize(
    "step",
    [
        lambda params, state, xs: OPT.minimize(loss, params, state, xs[0])[:2],
        lambda params, state, xs: OPT.step(params, fo.microbatched(loss)(params, xs)[1], state),
    ],
    ids=["minimize", "microbatched"],
)
def test_the_report_says_which_gradients_are_whole_and_why(step, capsys):
    step = jax.jit(step, donate_argnums=(0, 1))
    for _ in range(2):  # the second report finds the step traced already
        report = fo.memory_report(step, PARAMS, OPT.init(PARAMS), jnp.ones((2, 2)))
        assert report.whole_gradients == {
            "head": "no scan computes it",
            "tied\n{0}": "the loss uses it in more than one place",
        }
    assert "held whole\n  'head': no scan computes it\n  'tied\\n{0}': the loss" in capsys.readouterr().out


def test_the_report_of_an_ordinary_step_names_the_other_ways(capsys):
    def step(params, state):
        return OPT.step(params, fo.grad(loss)(params, jnp.ones(2)), state)

    assert fo.memory_report(step, PARAMS, OPT.init(PARAMS), donate_argnums=(0, 1)).whole_gradients.keys() == {
        "*"
    }
    assert re.search(r"all: .*opt\.minimize", capsys.readouterr().out)


@pytest.mark.h100
@pytest.mark.sweep
def test_the_memory_on_an_h100():
    require_cuda_compiler()
    printed = run_python("-m", "benchmarks.step_memory", "micro", "turned", "clipped", timeout=600)
    rows = [list(map(float, re.findall(r"([\d.]+) P", line))) for line in printed.splitlines()[2:]]
    for (theirs, ordinary, least), target in zip(rows, (1.25, 1.9, 0.35), strict=True):
        assert ordinary <= 1.05 * theirs and least <= target


@pytest.mark.h100
@pytest.mark.sweep
def test_the_decoder_fits_on_one_h100_and_replicas_sum_once():
    require_cuda_compiler()
    printed = run_python("-m", "benchmarks.step_memory", "one", "replicated", timeout=600)
    one, replicated = (line.split("|")[-2].split()[0] for line in printed.splitlines()[2:])
    assert float(one) <= 52 and float(replicated) <= 1.01


@pytest.mark.sweep
def test_the_example_trains_alike_in_all_four_ways(tmp_path):
    require("tokenizers")
    rows = [
        line.split()[-2:] for line in run_example("smollm_memory", "--tiny", cwd=tmp_path).splitlines()[1:]
    ]
    assert rows == [rows[0]] * 4 and rows[0][0] != rows[0][1]
