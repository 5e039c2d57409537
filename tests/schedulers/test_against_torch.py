"""The schedulers against the installed torch."""

import dataclasses
import inspect
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from tests.schedulers import cases
from tests.schedulers.cases import CASES, RATES, Case, gradients, our_run, simple, torch_run
from tests.support import require

torch = require("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
BY_NAME = {case.name: case for case in CASES}
FIRST_MILESTONE = 0 if torch.__version__ >= "2.13" else 1  # torch 2.11 mishandles a milestone at 0


def sequential(milestones, *parts):
    return Case("SequentialLR", lambda make: make("SequentialLR", [p.build(make) for p in parts], milestones))


def chained(*parts):
    return Case("ChainedScheduler", lambda make: make("ChainedScheduler", [p.build(make) for p in parts]))


def values_by_count(scheduler, counts):
    """Each group's rate and momentum, from a fresh state in which only the count is set."""
    opt = fo.sgd(RATES[1], groups=[fo.Group("a", lr=RATES[0])], scheduler=scheduler)

    def read(count):
        state = opt.init({"a": jnp.ones(()), "b": jnp.ones(())})._replace(count=count)
        return jnp.array([[o["lr"], o["momentum"]] for o in (opt.hyperparams(state, g) for g in ("a", None))])

    return np.asarray(jax.jit(lambda counts: jax.lax.map(read, counts))(np.array(counts, np.int32)))


def torch_values(case, steps):
    optimizer = cases.torch_optimizer("sgd")
    scheduler, rows = case.theirs(optimizer), []
    for _ in range(steps):
        rows.append([[group["lr"], group["momentum"]] for group in optimizer.param_groups])
        scheduler.step()
    return np.array(rows)


def test_all_fifteen_have_torchs_arguments_and_defaults():
    names = set(torch.optim.lr_scheduler.__all__) - {"LRScheduler"}
    assert names == BY_NAME.keys()
    for name in names:
        ours, theirs = (
            [(p.name, p.default) for p in inspect.signature(getattr(m, name)).parameters.values()]
            for m in (fo.schedulers, torch.optim.lr_scheduler)
        )
        assert ours == [argument for argument in theirs if argument[0] != "optimizer"]


@pytest.mark.usual_compiler
@pytest.mark.parametrize("name", BY_NAME)
def test_training_in_scan_equals_torch(name):
    assert cases.largest_difference(BY_NAME[name]) < 1e-12


def test_cycling_gives_plain_sgd_a_momentum_buffer():
    assert cases.largest_difference(BY_NAME["OneCycleLR"], rule="sgd") < 1e-12


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "max", "patience": 3, "threshold": 0.05},
        {"mode": "max", "patience": 0, "threshold_mode": "abs", "cooldown": 3, "factor": 0.7},
        {"threshold_mode": "abs", "threshold": 0.02, "patience": 1, "eps": 1e-3, "min_lr": [1e-6, 0.2]},
    ],
)
def test_plateau_options(options):
    assert cases.largest_difference(simple("ReduceLROnPlateau", **options), rule="sgd") < 1e-12


def warm_cosine(step):
    if step < 4:
        return step / 4
    return max(0.1, 0.5 * (1 + math.cos(math.pi * (step - 4) / 12)))


VARIANTS = {
    "python lambda": simple("LambdaLR", [warm_cosine, lambda e: [1, 0.5, 0.3][e % 3]]),
    "integer arithmetic": simple(
        "LambdaLR", [lambda e: 10 ** -(e // 7), lambda e: np.interp(e, [0, 9], [1, 0.1])]
    ),
    "python product": simple("MultiplicativeLR", lambda e: 0.5 if e in {3, 4} else 1 - 0.1 / e),
    "exp_range": simple("CyclicLR", 0.1, 0.5, 3, mode="exp_range", gamma=0.95, cycle_momentum=False),
    "scale_fn by cycle": simple("CyclicLR", 0.1, 0.5, 2.5, 0, mode="other", scale_fn=lambda x: 1 / x),
    "scale_fn by step": simple("CyclicLR", 0.1, 0.5, 3, scale_fn=math.cos, scale_mode="iterations"),
    "three phases": simple("OneCycleLR", 1.0, None, 4, 5, 0.25, "linear", three_phase=True),
    "no rise": simple("OneCycleLR", 1.0, 20, pct_start=0.0),
    "equal restarts": simple("CosineAnnealingWarmRestarts", 6),
    "no warm-up": sequential(
        [FIRST_MILESTONE], simple("LinearLR", total_iters=0), simple("CosineAnnealingLR", 20)
    ),
    "two cycles": sequential([9], simple("OneCycleLR", 1.0, 9), simple("OneCycleLR", 0.3, 12)),
    "cycle in a chain": chained(simple("ExponentialLR", 0.9), simple("CyclicLR", 0.03, 0.4, 2)),
    "chain first": sequential(
        [8], chained(simple("ExponentialLR", 0.9), simple("CosineAnnealingLR", 9)), simple("StepLR", 2)
    ),
    "sequence first": sequential(
        [9], sequential([4], simple("LinearLR"), simple("PolynomialLR", 9)), BY_NAME["MultiplicativeLR"]
    ),
}


@pytest.mark.usual_compiler
@pytest.mark.parametrize("name", VARIANTS)
def test_variants_are_positioned_by_the_count_alone(name):
    case = VARIANTS[name]
    np.testing.assert_allclose(
        values_by_count(case.ours(), range(20)), torch_values(case, 20), atol=1e-13, rtol=0
    )


def random_case(rng, depth):
    if depth:
        parts = [random_case(rng, rng.randrange(depth)) for _ in range(rng.randint(2, 3))]
        milestones = sorted(max(rng.randrange(10), FIRST_MILESTONE) for _ in parts[1:])
        return rng.choice([sequential(milestones, *parts), chained(*parts)])
    few = rng.randint(1, 5)
    return rng.choice(
        [
            simple("LambdaLR", lambda e: 0.9**e),
            simple("MultiplicativeLR", lambda e: 0.97 - e / 100),
            simple("StepLR", few, 0.7),
            simple("MultiStepLR", [few - 1, 4], 0.6),
            simple("ConstantLR", 0.5, few - 1),
            simple("LinearLR", 0.2, 0.9, few * 1.5),
            simple("ExponentialLR", 0.92),
            simple("PolynomialLR", few * 4.5, 2),
            simple("CosineAnnealingLR", few, 0.01),
            simple("CosineAnnealingWarmRestarts", few, 2, 0.02),
            simple("CyclicLR", 0.03, [0.4, 0.2], few),
            simple("OneCycleLR", few / 7, 20),
        ]
    )


@pytest.mark.sample(every=4)
@pytest.mark.parametrize("seed", range(9))
def test_random_nestings(seed):
    rng = random.Random(seed)
    while True:
        case = random_case(rng, 1 + seed % 3)
        try:
            expected = torch_values(case, 14)
            break
        except NotImplementedError:  # torch cannot hand over to a combination
            continue
    np.testing.assert_allclose(values_by_count(case.ours(), range(14)), expected, atol=1e-13, rtol=0)


@pytest.mark.parametrize("name", ["MultiplicativeLR", "ExponentialLR", "OneCycleLR", "SequentialLR"])
def test_last_epoch_continues_torchs_unbroken_run(name):
    case = BY_NAME[name]
    found = values_by_count(dataclasses.replace(case.ours(), last_epoch=6), range(10))
    np.testing.assert_allclose(found, torch_values(case, 17)[7:], atol=1e-13, rtol=0)


@pytest.mark.parametrize("last_epoch", [1, 4, 10])
def test_warm_restarts_resume_as_torch_resumes_them(last_epoch):
    def build(make):
        make("ConstantLR", 1.0)  # gives torch's groups their initial_lr
        return make("CosineAnnealingWarmRestarts", 3, 2, last_epoch=last_epoch)

    case = Case("", build)
    np.testing.assert_allclose(values_by_count(case.ours(), range(12)), torch_values(case, 12), atol=1e-13)


@pytest.mark.parametrize("name", ["OneCycleLR", "ChainedScheduler"])
def test_once_per_epoch(name):
    case, grads = BY_NAME[name], gradients(30)
    expected = torch_run(case, grads, every=3)

    def end_of_epoch(opt, state):
        return jax.lax.cond(state.count % 3 == 0, opt.step_scheduler, lambda state: state, state)

    counted = our_run(fo.schedulers.PerEpoch(case.ours(), steps_per_epoch=3), grads)
    by_hand = our_run(fo.schedulers.PerEpoch(case.ours()), grads, after_step=end_of_epoch)
    np.testing.assert_allclose(counted, expected, atol=1e-12, rtol=0)
    np.testing.assert_allclose(by_hand, expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("decay", [simple("StepLR", 2, 0.5), simple("CosineAnnealingLR", 6, 0.01)])
def test_a_warm_up_by_step_with_a_decay_by_epoch(decay):
    warm_up, optimizer = simple("LinearLR", 0.1, total_iters=6), cases.torch_optimizer("sgd")
    by_step, by_epoch, expected = warm_up.theirs(optimizer), decay.theirs(optimizer), []
    for step in range(1, 21):
        expected.append([group["lr"] for group in optimizer.param_groups])
        by_step.step()
        if step % 4 == 0:
            by_epoch.step()
    ours = fo.schedulers.ChainedScheduler([warm_up.ours(), fo.schedulers.PerEpoch(decay.ours(), 4)])
    np.testing.assert_allclose(values_by_count(ours, range(20))[..., 0], expected, atol=1e-13, rtol=0)


LONG = 50_000


@pytest.mark.usual_compiler
@pytest.mark.parametrize(
    ("case", "tolerance"),
    [
        (simple("ExponentialLR", 0.9999), 1e-6),
        (simple("OneCycleLR", 1.0, LONG), 1e-6),
        (
            sequential([500], simple("LinearLR", 1e-3, total_iters=500), simple("CosineAnnealingLR", LONG)),
            1e-6,
        ),
        (simple("MultiplicativeLR", lambda _: 0.9999), 1e-4),
        (chained(simple("LinearLR", 1e-3, total_iters=500), simple("CosineAnnealingLR", LONG, 1e-5)), 1e-4),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_float32_does_not_drift(x32, case, tolerance):
    counts = [0, 1, 499, 20_000, LONG - 100, LONG - 1]
    found = values_by_count(case.ours(), counts)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, torch_values(case, LONG)[counts], rtol=tolerance)
