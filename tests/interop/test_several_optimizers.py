"""Several torch optimizers cross with a scheduler each, and a group can have a scheduler of its own."""

import copy

import jax
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop
from tests.support import require

torch = require("torch")

from tests.interop import runs, tools  # noqa: E402

S = torch.optim.lr_scheduler
pytestmark = pytest.mark.filterwarnings("ignore")


def make():
    """The first two differ only in their rates, so their groups would be computed together."""
    model = runs.make_model()
    optimizers = {
        "trunk": torch.optim.AdamW(runs.two_groups(model["trunk"], lr=0.03), 0.01),
        "second": torch.optim.AdamW(model["second"].parameters(), 0.02),
        "first": torch.optim.Adagrad(model["first"].parameters(), 0.1),
        "idle": torch.optim.SGD(model["idle"].parameters(), 0.1, momentum=0.9),
    }
    trunk = optimizers["trunk"]
    schedulers = {
        "trunk": S.ChainedScheduler([S.CosineAnnealingLR(trunk, 20, 1e-3), S.StepLR(trunk, 3)]),
        "second": S.ReduceLROnPlateau(optimizers["second"], factor=0.5, patience=1),
        "idle": S.OneCycleLR(optimizers["idle"], 0.1, 14),
    }
    return model, optimizers, schedulers


def train(run, steps):
    model, optimizers, schedulers = run

    def after(step):
        for name, scheduler in schedulers.items():
            scheduler.step(*[1.0 + step] * (name == "second"))

    runs.train_torch(model, list(optimizers.values()), steps, after)
    return run


def saved(run):
    parts = [{name: each.state_dict() for name, each in part.items()} for part in run[1:]]
    return copy.deepcopy({"model": run[0].state_dict(), "optimizers": parts[0], "schedulers": parts[1]})


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=1e-12)


def test_each_optimizer_keeps_its_own_scheduler_or_none():
    model, optimizers, schedulers = run = train(make(), range(3))
    params, opt, state = interop.from_torch(*run)
    names = [name for each in optimizers.values() for name in runs.names_by_id(model, each)]
    file = saved(run)
    assert interop.from_torch(model, list(optimizers.values()), list(schedulers.values())[::-1])[1] == opt
    assert interop.from_torch(model, file["optimizers"], file["schedulers"], param_names=names)[1] == opt
    assert interop.from_checkpoint(file, param_names=names)[1] == opt

    params, state = runs.train_jax(
        params, opt, state, range(3, 9), lambda step, state: opt.step_scheduler(state, 1.0 + step)
    )
    interop.to_torch(params, opt, state, *(written := make()))
    new, loaded = interop.to_checkpoint(params, opt, state, file, param_names=names), make()
    loaded[0].load_state_dict(new["model"])
    for objects, key in zip(loaded[1:], ("optimizers", "schedulers"), strict=True):
        for name, each in objects.items():
            each.load_state_dict(new[key][name])
    for other in (written, loaded):
        assert_same_weights(train(other, range(9, 13))[0], train(make(), range(13))[0])


def test_a_scheduler_that_is_left_out_or_would_act_on_all_is_refused():
    model, optimizers, schedulers = train(make(), range(3))
    with pytest.raises(ValueError, match="has had a scheduler, and none was passed"):
        interop.from_torch(model, optimizers, schedulers["trunk"])
    with pytest.raises(ValueError, match="Only some of the torch optimizers have had a scheduler"):
        interop.from_torch(model, optimizers, fo.schedulers.StepLR(2))
    with pytest.raises(ValueError, match="scheduler has 'trunc'; expected the optimizers' keys"):
        interop.from_torch(model, optimizers, {"trunc": None})
    with pytest.raises(ValueError, match="two entries for the optimizer 'idle'"):
        interop.from_torch(model, optimizers, [*schedulers.values(), S.StepLR(optimizers["idle"], 1)])


def test_equal_rates_do_not_say_whose_a_saved_scheduler_is():
    model = tools.Net()
    optimizers = [torch.optim.Adam(layer.parameters(), 0.1) for layer in model.children()]
    schedulers = [S.StepLR(optimizers[0], 5), S.StepLR(optimizers[1], 7)]
    tools.take_steps(model, optimizers, schedulers, 2)
    file = {"model": model.state_dict()} | {
        key: [each.state_dict() for each in part] for key, part in (("opts", optimizers), ("lrs", schedulers))
    }
    with pytest.raises(ValueError, match="scheduler under 'lrs.0', 'lrs.1'.*Pass scheduler= a key"):
        interop.from_checkpoint(file)
    found = tools.continued(*interop.from_checkpoint(file, scheduler=["lrs.0", "lrs.1"]))[0]
    tools.take_steps(model, optimizers, schedulers, tools.MORE_STEPS)
    tools.assert_same_weights(found, tools.weights_of(model))


def test_each_optimizer_may_have_a_constructor():
    class Own(torch.optim.SGD):
        def step(self):
            super().step()

    model = tools.Net()
    optimizers = [torch.optim.AdamW(model.first.parameters()), Own(model.second.parameters(), 0.1, 0.9)]
    tools.take_steps(model, optimizers, [], 2)
    found = tools.continued(*interop.from_torch(model, optimizers, constructor=[None, fo.sgd]))[0]
    tools.take_steps(model, optimizers, [], tools.MORE_STEPS)
    tools.assert_same_weights(found, tools.weights_of(model))


def test_groups_with_schedulers_of_their_own_follow_torch():
    ours = fo.schedulers
    chained = ours.ChainedScheduler([ours.CosineAnnealingLR(20, 1e-3), ours.StepLR(3)])
    groups = [
        fo.Group("trunk.bias", lr=0.03),
        fo.Group("second.*", lr=0.02, scheduler=ours.ReduceLROnPlateau(factor=0.5, patience=1)),
        fo.Group("first.*", fo.adagrad(0.1), scheduler=None),
        fo.Group("idle.*", fo.sgd(0.1, momentum=0.9, scheduler=ours.OneCycleLR(0.1, 14))),
    ]
    opt = fo.adamw(0.01, groups=groups, scheduler=chained)
    params = jax.tree.map(jax.numpy.asarray, tools.weights_of(make()[0]))
    params, state = runs.train_jax(
        params, opt, opt.init(params), range(9), lambda step, state: opt.step_scheduler(state, 1.0 + step)
    )
    interop.to_torch(params, opt, state, *(written := make()))
    assert_same_weights(train(written, range(9, 11))[0], train(make(), range(11))[0])

    late = fo.Group("late", lr=0.5, scheduler=ours.PerEpoch(ours.ExponentialLR(0.5)))
    wider, grown = fo.adamw(0.01, groups=[*groups, late], scheduler=chained), {**params, "late": np.ones(2)}
    extended = wider.extend(state, params, grown)
    for group in (0, 1, 2, 3, None):
        assert wider.learning_rate(extended, group) == opt.learning_rate(state, group)
    assert wider.learning_rate(wider.step_scheduler(extended, 0.0), "late") == 0.25
    with pytest.raises(ValueError, match="that group has no scheduler of its own now"):
        fo.adamw(groups=[late, *groups], scheduler=chained).extend(state, params, grown)


def test_a_groups_scheduler_is_checked():
    assert fo.sgd(groups=[fo.Group("a", scheduler=None)]) == fo.sgd(groups=[fo.Group("a")])
    with pytest.raises(TypeError, match="expected one of fo.schedulers"):
        fo.sgd(groups=[fo.Group("a", scheduler=lambda count: 1.0)])
    opt = fo.sgd(groups=[fo.Group("a", scheduler=fo.schedulers.StepLR(1))])
    with pytest.raises(ValueError, match="advances with the optimizer's steps"):
        opt.step_scheduler(opt.init({"a": np.ones(1)}))


class Pair(tools.Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, *_):
        tools.take_steps(self, self.optimizers(), [self.lr_schedulers()], 1)

    def configure_optimizers(self):
        first, second = (torch.optim.Adam(layer.parameters(), 0.1) for layer in self.net.children())
        return [first, second], [S.ExponentialLR(second, 0.5)]


def test_lightning_resumes_with_both_of_its_optimizers(tmp_path):
    unbroken = tools.fit(Pair(), tmp_path, max_epochs=4)
    like = tmp_path / "4.ckpt"  # two steps of each
    _, opt, state = interop.from_checkpoint(like, optimizer="optimizer_states.0")
    assert opt.learning_rate(state) == 0.1
    run = tools.continued(*interop.from_checkpoint(like), 4)
    interop.save_checkpoint(tmp_path / "ours.ckpt", *run, like=like)
    ours, theirs = (torch.load(tmp_path / name) for name in ("ours.ckpt", "12.ckpt"))
    assert (ours["global_step"], ours["loops"]) == (theirs["global_step"], theirs["loops"])
    assert_same_weights(tools.fit(Pair(), tmp_path, tmp_path / "ours.ckpt", max_epochs=4), unbroken)


@pytest.mark.parametrize("second", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("scheduled", [1, 2])
def test_optimizers_that_a_distributed_checkpoint_has_merged_cross(second, scheduled, tmp_path):
    def objects():
        model = tools.Net()
        groups = [{"params": [model.first.weight], "lr": 0.01}, {"params": [model.first.bias]}]
        optimizers = [torch.optim.AdamW(groups, 0.05), second(model.second.parameters(), 0.02)]
        gammas = (0.9, 0.7)[:scheduled]
        return model, optimizers, [S.ExponentialLR(*each) for each in zip(optimizers, gammas, strict=False)]

    def content(model, optimizers, schedulers):
        weights, moments = tools.sharded.get_state_dict(model, optimizers)
        return {"model": weights, "optim": moments, "lrs": [each.state_dict() for each in schedulers[::-1]]}

    unbroken, path = objects(), tmp_path / "state"
    tools.take_steps(*unbroken, 2)
    tools.dcp.save(content(*unbroken), checkpoint_id=path, no_dist=True)
    interop.save_checkpoint(path, *tools.continued(*interop.from_checkpoint(path), 2), like=path)
    model, optimizers, schedulers = resumed = objects()
    tools.dcp.load(saved := content(*resumed), checkpoint_id=path, no_dist=True)
    tools.sharded.set_state_dict(
        model, optimizers, model_state_dict=saved["model"], optim_state_dict=saved["optim"]
    )
    for scheduler, state in zip(schedulers[::-1], saved["lrs"], strict=True):
        scheduler.load_state_dict(state)
    tools.take_steps(*resumed, 2)
    tools.take_steps(*unbroken, 4)
    tools.assert_same_weights(tools.weights_of(model), tools.weights_of(unbroken[0]))


def test_what_cannot_be_told_apart_is_refused_with_its_cause(tmp_path, monkeypatch):
    model = tools.Net()
    first = torch.optim.Adam([{"params": [param]} for param in model.first.parameters()])
    optimizers = [first, torch.optim.Adam(model.second.parameters())]
    schedulers = [S.StepLR(first, 3).state_dict(), S.StepLR(optimizers[1], 5).state_dict()]
    weights, merged = tools.sharded.get_state_dict(model, optimizers)
    monkeypatch.chdir(tmp_path)
    torch.save({"model": weights, "optim": merged, "lrs": schedulers}, "checkpoint")  # all rates are equal
    with pytest.raises(ValueError, match="^checkpoint: .*'lrs.0', 'lrs.1'; expected at most one"):
        interop.from_checkpoint("checkpoint")
    options = tools.sharded.StateDictOptions(flatten_optimizer_state_dict=True)
    flat = tools.sharded.get_optimizer_state_dict(model, first, options=options)
    with pytest.raises(ValueError, match="'optim' was saved with flatten_optimizer_state_dict"):
        interop.from_checkpoint({"model": weights, "optim": flat})


def test_one_of_our_schedulers_stands_for_two_saved_ones():
    model = tools.Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    schedulers = [S.ExponentialLR(optimizer, 0.9), S.ExponentialLR(optimizer, 0.8)]
    tools.take_steps(model, [optimizer], schedulers, 2)
    saved = copy.deepcopy(runs.saved(model, optimizer) | {"lrs": [each.state_dict() for each in schedulers]})
    with pytest.raises(ValueError, match="joint schedule from fo.schedulers"):
        interop.from_checkpoint(saved)
    with pytest.raises(ValueError, match="schedule or its position differs"):
        interop.from_checkpoint(saved, scheduler=fo.schedulers.ExponentialLR(0.9))
    run = interop.from_checkpoint(saved, scheduler=fo.schedulers.ExponentialLR(0.9 * 0.8))
    tools.take_steps(model, [optimizer], schedulers, 2)
    tools.assert_same_weights(tools.continued(*run, 2)[0], tools.weights_of(model))
