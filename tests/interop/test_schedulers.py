"""A scheduler's arguments and position cross in both directions."""

import copy

import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop
from tests.support import require

torch = require("torch")

from tests.interop import runs  # noqa: E402

S = torch.optim.lr_scheduler
SCHEDULERS = {
    "LambdaLR": lambda o: S.LambdaLR(o, [lambda i: (i + 1) / 4 if i < 4 else 1.0, lambda i: 0.9**i]),
    "MultiplicativeLR": lambda o: S.MultiplicativeLR(o, lambda i: 1 - 0.02 * i),
    "StepLR": lambda o: S.StepLR(o, 2, 0.5),
    "MultiStepLR": lambda o: S.MultiStepLR(o, [2, 5, 5, 8], 0.5),
    "ConstantLR": lambda o: S.ConstantLR(o, 0.5, 8),
    "LinearLR": lambda o: S.LinearLR(o, 0.1, 0.9, 8),
    "ExponentialLR": lambda o: S.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: S.PolynomialLR(o, 12, 2.0),
    "CosineAnnealingLR": lambda o: S.CosineAnnealingLR(o, 7, 1e-3),
    "WarmRestarts": lambda o: S.CosineAnnealingWarmRestarts(o, 2, 2, 1e-3),
    "CyclicLR": lambda o: S.CyclicLR(o, [0.01, 0.02], 0.1, 2, 3, mode="exp_range", gamma=0.95),
    "OneCycleLR": lambda o: S.OneCycleLR(o, [0.1, 0.2], 12, three_phase=True, anneal_strategy="linear"),
    "SequentialLR": lambda o: S.SequentialLR(
        o, [S.LinearLR(o, 0.1, 1.0, 4), S.CosineAnnealingWarmRestarts(o, 3), S.ExponentialLR(o, 0.5)], [4, 8]
    ),
    "nested": lambda o: S.SequentialLR(
        o, [S.SequentialLR(o, [S.ConstantLR(o), S.ExponentialLR(o, 0.9)], [5]), S.StepLR(o, 1)], [8]
    ),
    "ChainedScheduler": lambda o: S.ChainedScheduler([S.CosineAnnealingLR(o, 20, 1e-3), S.StepLR(o, 3)]),
    "ReduceLROnPlateau": lambda o: S.ReduceLROnPlateau(
        o, factor=0.5, patience=1, cooldown=1, min_lr=[0, 4e-3]
    ),
}


def make(name, kind=torch.optim.AdamW, **options):
    model = torch.nn.Linear(2, 2).double()
    for param in model.parameters():
        torch.nn.init.constant_(param, 0.5)
    optimizer = kind(runs.two_groups(model, lr=0.03), lr=0.01, **options)
    return model, optimizer, SCHEDULERS[name](optimizer)


def metric(step):
    return abs(step - 1) + 1.0


def train(run, steps, every=1):
    model, optimizer, scheduler = run
    is_plateau = isinstance(scheduler, S.ReduceLROnPlateau)

    def after(step):
        if (step + 1) % every == 0:
            scheduler.step(*[metric(step)] * is_plateau)

    runs.train_torch(model, optimizer, steps, after)
    return run


def saved(run):
    return copy.deepcopy(
        {key: x.state_dict() for key, x in zip(["model", "optim", "sched"], run, strict=True)}
    )


@pytest.mark.sample(every=3)
@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_continues(name):
    run = train(make(name), range(3))
    params, opt, state = interop.from_torch(*run)
    function = {"scheduler": make(name)[2]} if name in ("LambdaLR", "MultiplicativeLR") else {}
    _, saved_opt, saved_state = interop.from_checkpoint(saved(run), **function)
    assert function or saved_opt == opt
    assert saved_opt.hyperparams(saved_state, 0) == opt.hyperparams(state, 0)

    def after(step, state):
        return opt.step_scheduler(state, metric(step)) if name == "ReduceLROnPlateau" else state

    params, state = runs.train_jax(params, opt, state, range(3, 6), after)
    written, loaded, unbroken = make(name), make(name), train(make(name), range(6))
    interop.to_torch(params, opt, state, *written)
    for each, part in zip(
        loaded, interop.to_checkpoint(params, opt, state, saved(run)).values(), strict=True
    ):
        each.load_state_dict(part)
    np.testing.assert_allclose(written[2].get_last_lr(), unbroken[2].get_last_lr(), rtol=1e-13)
    train(unbroken, range(6, 11))
    for other in (written, loaded):
        runs.assert_same_run(train(other, range(6, 11))[:2], unbroken[:2])


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_that_is_stepped_once_per_epoch():
    def fresh():
        return make("ExponentialLR", torch.optim.SGD, momentum=0.9)

    run = train(fresh(), range(4), every=2)
    with pytest.raises(ValueError, match="stepped 2 times and this optimizer does not count.*interval="):
        interop.from_torch(*run)
    params, opt, state = interop.from_torch(*run, interval="epoch")
    params, state = runs.train_jax(
        params, opt, state, range(4, 8), lambda step, state: opt.step_scheduler(state) if step % 2 else state
    )
    interop.to_torch(params, opt, state, *(run := fresh()))
    runs.assert_same_run(train(run, range(8, 12), every=2)[:2], train(fresh(), range(12), every=2)[:2])


def test_fewer_scheduler_steps_than_optimizer_steps_are_ambiguous():
    run = train(make("ExponentialLR"), range(5), every=2)
    with pytest.raises(ValueError, match="stepped 2 times and the optimizer 5 times"):
        interop.from_torch(*run)
    ours = fo.schedulers.PerEpoch(fo.schedulers.ExponentialLR(0.9), steps_per_epoch=2)
    _, opt, state = interop.from_torch(*run[:2], ours)
    assert state.count == 5 and opt.learning_rate(state) == pytest.approx(0.01 * 0.81, rel=1e-14)


def test_a_schedule_for_sgd_needs_the_count():
    model, optimizer, _ = train(make("ExponentialLR", torch.optim.SGD, momentum=0.9), range(4))
    rates = [lambda count: 0.03 * 0.9**count, lambda count: 0.01 * 0.9**count]
    with pytest.raises(ValueError, match="have the lr 0.03, 0.01, and one function.*Pass lr= a list"):
        interop.from_torch(model, optimizer, lr=rates[1], count=4)
    with pytest.raises(ValueError, match="Pass count="):
        interop.from_torch(model, optimizer, lr=rates)
    _, opt, state = interop.from_torch(model, optimizer, lr=rates, count=4)
    for index, group in enumerate(optimizer.param_groups):
        assert opt.learning_rate(state, index) == pytest.approx(group["lr"], rel=1e-14)
    _, opt, state = interop.from_torch(model, optimizer, fo.schedulers.ExponentialLR(0.9), count=4)
    assert opt.learning_rate(state) == pytest.approx(optimizer.param_groups[1]["lr"], rel=1e-14)


def test_a_function_that_was_not_saved_is_asked_for_and_checked():
    checkpoint = saved(train(make("LambdaLR"), range(3)))
    with pytest.raises(ValueError, match="defined by a function, which torch does not save"):
        interop.from_checkpoint(checkpoint)
    with pytest.raises(ValueError, match="In group 1 at count 3, lr is 0.01 in JAX and 0.00729 in torch"):
        interop.from_checkpoint(checkpoint, scheduler=fo.schedulers.LambdaLR(lambda i: 1.0))
    _, opt, state = interop.from_checkpoint(checkpoint, scheduler=None)
    assert opt.learning_rate(state) == pytest.approx(0.00729)


def test_a_rate_that_was_changed_by_hand_is_refused():
    run = train(make("StepLR"), range(3))
    run[1].param_groups[0]["lr"] *= 0.5
    with pytest.raises(ValueError, match="something else has changed the rate"):
        interop.from_torch(*run)


def test_schedulers_that_are_not_torchs_or_not_this_optimizers_are_refused():
    class Custom(S.StepLR):
        def get_lr(self):
            return [0.5, 0.5]

    model, optimizer = make("StepLR")[:2]
    with pytest.raises(ValueError, match="is a Custom; expected one of torch's own"):
        interop.from_torch(model, optimizer, Custom(optimizer, 1))
    with pytest.raises(ValueError, match="does not drive"):
        interop.from_torch(model, optimizer, make("StepLR")[2])


@pytest.mark.parametrize("other", ["ExponentialLR", "ReduceLROnPlateau"])
def test_writing_into_another_schedule_changes_nothing(other):
    ours = interop.from_torch(*train(make("StepLR"), range(3)))
    run = make(other)
    with runs.unchanged(*run), pytest.raises(ValueError, match="same arguments|another kind"):
        interop.to_torch(*ours, *run)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.LBFGS])
def test_a_scheduled_run_does_not_cross_without_its_scheduler(kind):
    model = torch.nn.Linear(2, 1)
    optimizer, fresh = (kind(model.named_parameters(), lr=0.1) for _ in range(2))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.5)
    file = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    for read in (lambda: interop.from_torch(model, optimizer), lambda: interop.from_checkpoint(file)):
        with pytest.raises(
            ValueError, match="has had a scheduler.* would stay at 0.05. Pass it as scheduler="
        ):
            read()
    for arguments, rate in (({"scheduler": None}, 0.05), ({"lr": 0.3}, 0.3)):
        constant = interop.from_torch(model, optimizer, **arguments)
        assert constant[1].learning_rate(constant[2]) == rate

    with pytest.raises(ValueError, match="stepped 0 times.*interval="):
        interop.from_torch(model, optimizer, scheduler)
    scheduled = interop.from_torch(model, optimizer, scheduler, interval="step")
    for run, target in ((scheduled, optimizer), (scheduled, fresh), (constant, optimizer)):
        with pytest.raises(ValueError, match="no torch scheduler was passed or found"):
            interop.to_torch(*run, model, target)
    with pytest.raises(ValueError, match="no torch scheduler was passed or found"):
        interop.to_checkpoint(*scheduled, file)
    interop.to_torch(*scheduled, model, fresh, scheduler=None)
    assert fresh.param_groups[0]["lr"] == pytest.approx(optimizer.param_groups[0]["lr"])


def test_a_live_plateau_scheduler_is_noticed_although_it_marks_no_group():
    model = torch.nn.Linear(2, 1)
    optimizer, other = (torch.optim.SGD(model.parameters(), lr=0.1) for _ in range(2))
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    with pytest.raises(ValueError, match="has had a scheduler"):
        interop.from_torch(model, optimizer)
    assert interop.from_torch(model, optimizer, scheduler)[1] != interop.from_torch(model, other)[1]
    with pytest.raises(ValueError, match="has had a scheduler"):
        interop.to_torch(*interop.from_torch(model, other), model, optimizer)


def test_a_new_rate_does_not_stand_in_for_a_cycled_momentum():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    with pytest.raises(ValueError, match="the betas of group 0 would stay"):
        interop.from_torch(model, optimizer, lr=0.1)


@pytest.mark.parametrize("other", [lambda o: S.MultiStepLR(o, [3]), S.ReduceLROnPlateau])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_second_live_scheduler_is_not_dropped(other, is_wrapped):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    first = S.ExponentialLR(optimizer, 0.9)
    if is_wrapped:
        optimizer = require("lightning").Fabric(accelerator="cpu").setup_optimizers(optimizer)
    second = other(optimizer)
    for given in (first, first.state_dict()):
        with pytest.raises(ValueError, match=r"joint schedule.*ignore=\['other schedulers'\]"):
            interop.from_torch(model, optimizer, given, interval="step")
    interop.from_torch(model, optimizer, first, interval="step", ignore="other schedulers")
    second.cycle = second  # so that only the garbage collector frees it
    del second
    interop.from_torch(model, optimizer, first, interval="step")
