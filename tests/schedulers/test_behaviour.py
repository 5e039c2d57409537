"""What the schedulers promise beyond torch's values."""

import dataclasses
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import schedulers as s
from tests.support import ROOT, assert_same_bits

PARAMS = {"a": np.ones(2), "b": np.ones(2)}
RECURSIVE = s.ChainedScheduler([s.LinearLR(0.1), s.CosineAnnealingLR(30, 0.01)])


def rates(opt, counts, group=None):
    state = opt.init(PARAMS)
    return [float(opt.learning_rate(state._replace(count=jnp.int32(n)), group)) for n in counts]


def test_worked_values():
    cosine = fo.sgd(1.0, scheduler=s.CosineAnnealingLR(4))
    assert rates(cosine, range(7)) == pytest.approx([1, 0.8536, 0.5, 0.1464, 0, 0.1464, 0.5], abs=5e-5)
    cycle = fo.adam(scheduler=s.OneCycleLR(1.0, 10))
    assert rates(cycle, range(4)) == pytest.approx([0.04, 0.52, 1, 0.9505], abs=5e-5)
    assert cycle.hyperparams(cycle.init(PARAMS))["betas"] == (0.95, 0.999)


def test_one_cycle_keeps_its_final_rate():
    opt = fo.sgd(scheduler=s.OneCycleLR(1.0, 10, anneal_strategy="linear"))
    assert rates(opt, [9, 11, 1000]) == pytest.approx([4e-6] * 3)


def test_a_saturated_count_does_not_wrap():
    opt = fo.sgd(1.0, scheduler=s.LinearLR(0.5, last_epoch=2))
    assert rates(opt, [2**31 - 1]) == [1.0]


def test_a_sequence_can_hand_over_to_a_combination():
    late = fo.sgd(0.5, scheduler=s.SequentialLR([s.ConstantLR(), RECURSIVE], [3]))
    assert rates(late, [3, 4]) == pytest.approx(rates(fo.sgd(0.5, scheduler=RECURSIVE), [0, 1]), abs=1e-15)


def test_a_pause_at_factor_zero_ends():
    opt = fo.sgd(1.0, scheduler=s.ChainedScheduler([s.ConstantLR(0.0, 2), s.MultiplicativeLR(lambda _: 1)]))
    assert rates(opt, [0, 1, 2]) == [0, 0, 1]


def test_schedulers_are_values():
    def build(gamma):
        return s.PerEpoch(s.SequentialLR([s.LinearLR(), s.MultiStepLR(iter([2, 4]), gamma)], [5]), 10)

    one = build(0.5)
    assert one == build(np.float64(0.5)) == pickle.loads(pickle.dumps(one)) != build(0.4)
    assert len({fo.adam(scheduler=build(gamma)) for gamma in (0.5, 0.5, 0.4)}) == 2
    assert not callable(one)
    with pytest.raises(dataclasses.FrozenInstanceError):
        one.steps_per_epoch = 3


@pytest.mark.parametrize("scheduler", [s.OneCycleLR(0.1, 9), s.PerEpoch(RECURSIVE), s.ReduceLROnPlateau()])
def test_one_trace_serves_a_donating_loop(x32, scheduler):
    opt, traces = fo.sgd(0.1, scheduler=scheduler), []

    def step(params, state):
        traces.append(None)
        return opt.step(params, params, state)

    step = jax.jit(step, donate_argnums=(0, 1))
    params = jnp.ones(2, jnp.float32)
    state = opt.init(params)
    for _ in range(3):
        params, state = step(params, state)
        if not isinstance(scheduler, s.OneCycleLR):
            state = opt.step_scheduler(state, *([1.0] if isinstance(scheduler, s.ReduceLROnPlateau) else []))
    assert len(traces) == 1


def test_closed_forms_need_no_state_and_no_loop():
    warm_cosine = s.SequentialLR([s.LinearLR(), s.CosineAnnealingLR(9)], [5])
    for scheduler in (warm_cosine, s.ChainedScheduler([s.LinearLR(), s.PerEpoch(s.StepLR(3), 5)])):
        opt = fo.sgd(scheduler=scheduler)
        state = opt.init(PARAMS)
        assert state.scheduler == {}
        assert "while" not in str(jax.make_jaxpr(opt.learning_rate)(state))


def test_only_an_untraceable_function_runs_on_the_host():
    def program(function):
        opt = fo.sgd(scheduler=s.LambdaLR(function))
        return str(jax.make_jaxpr(opt.learning_rate)(opt.init(PARAMS)))

    assert "callback" not in program(lambda e: 0.9**e) + program(lambda e: jnp.arange(3.0)[e])
    assert "callback" in program(math.cos)


def test_a_count_that_is_set_back_rewinds_the_recursion():
    opt = fo.sgd(1.0, scheduler=s.MultiplicativeLR(lambda _: 0.5))
    _, state = opt.step(PARAMS, PARAMS, opt.init(PARAMS)._replace(count=jnp.int32(4)))
    assert opt.learning_rate(state) == 0.5**5
    assert opt.learning_rate(state._replace(count=jnp.int32(2))) == 0.5**2


@pytest.mark.parametrize(
    "build",
    [
        lambda x: fo.sgd(scheduler=s.OneCycleLR(x, 10)),
        lambda x: fo.sgd(x, scheduler=s.ChainedScheduler([s.ExponentialLR(1 - x), s.CosineAnnealingLR(9)])),
    ],
)
def test_a_sweep_equals_separate_runs(build):
    def train(x):
        opt = build(x)
        step = lambda _, carry: opt.step(carry[0], carry[0], carry[1])  # noqa: E731
        return jax.lax.fori_loop(0, 5, step, (jnp.ones(()), opt.init(jnp.ones(()))))[0]

    swept = jax.jit(jax.vmap(train))(jnp.array([0.1, 0.3]))
    assert swept[0] != swept[1]
    np.testing.assert_allclose(swept[1], jax.jit(lambda: train(0.3))(), rtol=1e-13)


def test_the_clock_runs_through_absent_and_skipped_steps():
    opt = fo.sgd(1.0, skip_nonfinite=True, scheduler=s.ExponentialLR(0.5))
    _, state = opt.step(PARAMS, None, opt.init(PARAMS))
    _, state = opt.step(PARAMS, {"a": jnp.full(2, jnp.inf)}, state)
    assert (opt.learning_rate(state), state.skipped) == (0.25, 1)


def test_each_rule_has_its_own_momentum_cycled():
    opt = fo.adamw(groups=[fo.Group("a", fo.sgd())], scheduler=s.CyclicLR(0.1, 0.2, max_momentum=[0.7, 0.6]))
    state = opt.init(PARAMS)
    assert (opt.hyperparams(state, "a")["momentum"], opt.hyperparams(state)["betas"][0]) == (0.7, 0.6)


def test_a_list_may_leave_out_the_rest_only_if_there_is_none():
    scheduler = s.SequentialLR([s.CyclicLR([0.1], 1.0), s.ConstantLR()], [5])
    opt = fo.sgd(groups=[fo.Group("*")], scheduler=scheduler)
    assert rates(opt, [0], group=0) == pytest.approx([0.1])
    with pytest.raises(ValueError, match="base_lr has 1 values.*leaves that are in no group; expected 2"):
        fo.sgd(groups=[fo.Group("a")], scheduler=scheduler).init(PARAMS)


def test_plateau_acts_on_a_warm_up_and_takes_nan_as_bad():
    opt = fo.sgd(lambda count: jnp.minimum(count / 4, 1), scheduler=s.ReduceLROnPlateau(patience=0))
    state = opt.step_scheduler(opt.init(PARAMS), math.nan)  # the rate is 0, so there is nothing to lower
    state = opt.step_scheduler(state._replace(count=jnp.int32(2)), math.nan)
    assert opt.learning_rate(state) == pytest.approx(0.05)
    assert opt.learning_rate(state._replace(count=jnp.int32(9))) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("scheduler", "metric", "expected"),
    [
        (s.ReduceLROnPlateau(patience=0), [math.inf], (2.0, 0.1)),
        (s.PerEpoch(s.MultiplicativeLR(lambda _: 0.5)), [], (1.0, 0.5)),
    ],
)
def test_a_group_that_joins_later(scheduler, metric, expected):
    old, opt = {"b": PARAMS["b"]}, fo.sgd(1.0, scheduler=scheduler)
    state = opt.step_scheduler(opt.init(old), *metric)
    opt = fo.sgd(1.0, groups=[fo.Group("a", lr=2.0)], scheduler=scheduler)
    state = opt.extend(state, old, PARAMS)
    assert (opt.learning_rate(state, "a"), opt.learning_rate(state)) == pytest.approx(expected)


SAVED = {
    "plateau": (s.ReduceLROnPlateau(patience=1, cooldown=2), [1.0]),
    "recursion": (s.PerEpoch(s.SequentialLR([s.CyclicLR(0.1, 0.5, 2), s.StepLR(1)], [2])), []),
}


def state_to_save(name):
    scheduler, metric = SAVED[name]
    opt = fo.sgd(0.5, groups=[fo.Group("a", lr=0.25)], scheduler=scheduler)
    state = opt.init(PARAMS)
    for _ in range(3):
        state = opt.step_scheduler(state, *metric)
    return opt, state


@pytest.mark.parametrize("name", SAVED)
def test_state_saved_by_the_first_release_still_fits(name):
    opt, state = state_to_save(name)
    with np.load(ROOT / "tests" / "schedulers" / f"{name}_v1.npz") as file:
        saved = dict(file)
    assert_same_bits(*jax.tree.map(jnp.zeros_like, (saved, state.scheduler)))
    for group in ("a", None):
        found, expected = (opt.hyperparams(x, group) for x in (state._replace(scheduler=saved), state))
        np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), rtol=1e-14)


def stepped(scheduler, *metric):
    opt = fo.sgd(scheduler=scheduler)
    return opt.step_scheduler(opt.init(PARAMS), *metric)


def with_plain_state(scheduler):
    return fo.sgd(scheduler=scheduler).step(PARAMS, PARAMS, fo.sgd().init(PARAMS))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: s.StepLR(fo.sgd(), 3), TypeError, "takes no optimizer"),
        (lambda: s.StepLR(0), ValueError, "step_size is 0; expected a whole number from 1"),
        (lambda: jax.jit(s.StepLR)(3), TypeError, "cannot be traced"),
        (lambda: s.StepLR(3, last_epoch=-2), ValueError, "last_epoch is -2"),
        (lambda: s.MultiStepLR([3, 7.5]), ValueError, r"milestones\[1\] is 7.5"),
        (lambda: s.MultiStepLR(3), TypeError, "expected a list"),
        (lambda: s.ExponentialLR(math.cos), TypeError, "gamma is .* expected a number"),
        (lambda: s.ConstantLR(1.5), ValueError, r"factor is 1.5; expected a number in \[0, 1\]"),
        (lambda: s.LinearLR(0), ValueError, "start_factor is 0"),
        (lambda: s.LambdaLR(0.5), TypeError, "expected a function"),
        (lambda: rates(fo.sgd(scheduler=s.LambdaLR(lambda _: None)), [0]), TypeError, "returned None"),
        (lambda: s.CosineAnnealingWarmRestarts(5, 1.5), ValueError, "T_mult is 1.5"),
        (lambda: s.CyclicLR(0.1, 1, mode="saw"), ValueError, "mode is 'saw'"),
        (lambda: s.OneCycleLR(1.0, epochs=3), ValueError, "total_steps, or epochs and steps_per_epoch"),
        (lambda: s.ReduceLROnPlateau(factor=1), ValueError, "factor is 1"),
        (lambda: s.SequentialLR([s.LinearLR()], [3]), ValueError, "expected 0 in rising order"),
        (lambda: s.SequentialLR([s.LinearLR()] * 3, [3, 2]), ValueError, "rising order"),
        (lambda: s.SequentialLR([s.LinearLR(last_epoch=3)], []), ValueError, "on the SequentialLR"),
        (lambda: s.ChainedScheduler([]), ValueError, "at least one"),
        (lambda: s.ChainedScheduler([s.LinearLR(), s.LinearLR(last_epoch=3)]), ValueError, "the same"),
        (lambda: s.ChainedScheduler([s.ReduceLROnPlateau()]), ValueError, "on its own"),
        (lambda: s.ChainedScheduler([s.PerEpoch(s.LinearLR())]), ValueError, "outermost"),
        (lambda: s.PerEpoch(math.cos), TypeError, "one of fo.schedulers"),
        (lambda: fo.sgd(scheduler=s.OneCycleLR([1, 2], 9)), ValueError, "max_lr has 2 values"),
        (lambda: fo.adagrad(scheduler=s.OneCycleLR(1, 9)), ValueError, "cycle_momentum=False"),
        (lambda: fo.adam(scheduler=s.OneCycleLR(1, 9, max_momentum=1)), ValueError, r"sets betas\[0\]"),
        (lambda: stepped(s.LinearLR()), ValueError, "wrap it as fo.schedulers.PerEpoch"),
        (lambda: stepped(s.PerEpoch(s.LinearLR(), 5)), ValueError, "with no steps_per_epoch"),
        (lambda: stepped(s.PerEpoch(s.LinearLR()), 0.3), TypeError, "only ReduceLROnPlateau"),
        (lambda: stepped(s.ReduceLROnPlateau()), TypeError, "expects one real number"),
        (lambda: stepped(s.ReduceLROnPlateau(), jnp.ones(3)), TypeError, r"float64\[3\]"),
        (lambda: with_plain_state(s.ReduceLROnPlateau()), ValueError, "made for another scheduler"),
        (lambda: with_plain_state(RECURSIVE), ValueError, "made for another scheduler"),
        (lambda: with_plain_state(s.PerEpoch(s.LinearLR())), ValueError, "made for another scheduler"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
