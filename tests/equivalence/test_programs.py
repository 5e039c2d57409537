"""Generated programs of backward, zero_grad, clip and step, against live PyTorch."""

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings

import functional_optim as fo
from functional_optim.backends.choice import pretend
from functional_optim.jax_compat.lowering import Target
from functional_optim.rules.adam import Adam
from tests.support import require

torch = require("torch")

from tests.equivalence.lockstep import CASES, Case, Lockstep, iterations, programs  # noqa: E402

ONE_OF_EACH = list({(case.name, case.fused): case for case in CASES}.values())
ADAMW = Case("AdamW", {"lr": 0.1, "eps": 1e-3})


@pytest.mark.sample(every=9)
@pytest.mark.parametrize("flags", [False, True], ids=["None", "Maybe"])
@pytest.mark.parametrize("case", CASES, ids=str)
@settings(max_examples=10)
@given(program=programs)
def test_float64(case, flags, program):
    Lockstep(case, flags=flags).run(program)


@pytest.mark.usual_compiler
@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
@settings(max_examples=5)
@given(program=programs)
def test_float32(case, program):
    with jax.enable_x64(False):
        Lockstep(case, np.float32, flags=True).run(program)


@pytest.mark.sample(every=4)
@pytest.mark.parametrize("case", [c for c in ONE_OF_EACH if c.name not in ("Adafactor", "Muon")], ids=str)
def test_complex(case):
    Lockstep(case, np.complex128, flags=True).run(
        [*iterations(10), ("backward", ["vector"]), ("clip", 0.5, 2.0)]
    )


@pytest.mark.sample(every=17)
@pytest.mark.usual_compiler
@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
def test_a_long_run(case):
    Lockstep(case, flags=True).run(iterations(150))


@pytest.mark.sample(every=7)
@pytest.mark.parametrize("case", [case for case in ONE_OF_EACH if case.fused is None], ids=str)
def test_the_accelerators_program(case):
    with pretend(Target("cuda")):
        Lockstep(case, flags=True).run(iterations(20))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_step(self):
        run = Lockstep(ADAMW)
        run.take_step = self.variant(run.opt.step)
        run.run(iterations(8))

    def test_op_by_op(self):
        with chex.fake_jit(), jax.disable_jit():
            Lockstep(ADAMW, flags=True).run(iterations(4))


def test_flags_need_one_trace_for_every_pattern():
    run = Lockstep(ADAMW, flags=True)
    chex.clear_trace_counter()
    run.take_step = jax.jit(chex.assert_max_traces(lambda *args: run.opt.step(*args), n=1))
    run.run(iterations(20))


class EpsilonUnderTheCorrection(Adam):
    def update(self, param, grad, slots, c):
        c.eps = c.eps * c.root_correction
        return super().update(param, grad, slots, c)


def shared_count(run):
    run.take_step = lambda p, g, s: run.opt.step(p, g, s._replace(steps=s.steps * 0 + s.count))


def shared_count_behind_right_counts(run):
    def step(params, grads, state):
        params, new = run.opt.step(params, grads, state._replace(steps=state.steps * 0 + state.count))
        return params, new._replace(steps=state.steps + new.steps - state.count)

    run.take_step = step


def zeros_for_none(run):
    run.take_step = lambda p, g, s: run.opt.step(p, fo.densify(g, p)[0], s)


def misplaced_epsilon(run):
    run.take_step = fo.Optimizer(EpsilonUnderTheCorrection(), run.opt.hyperparams(run.state)).step


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (shared_count, "The step of"),
        (shared_count_behind_right_counts, "The param of"),
        (zeros_for_none, "The step of"),
        (misplaced_epsilon, "The param of"),
    ],
)
def test_the_suite_catches_a_planted_fault(plant, symptom):
    @settings(max_examples=10, phases=["generate"], report_multiple_bugs=False)
    @given(program=programs)
    def suite(program):
        run = Lockstep(CASES[0], flags=True)
        plant(run)
        run.run(program)

    with pytest.raises(AssertionError, match=symptom):
        suite()
