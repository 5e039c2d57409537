"""What real files hold, and what is refused because it could mean two things."""

import argparse

import jax
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop
from tests.support import assert_same_bits, require

torch = require("torch")

from tests.interop import runs  # noqa: E402
from tests.interop.runs import saved, trained  # noqa: E402


def assert_reads_as(checkpoint, run, **arguments):
    (params, opt, state), expected = (
        interop.from_checkpoint(checkpoint, **arguments),
        interop.from_torch(*run),
    )
    assert opt == expected[1]
    assert_same_bits((params, state), expected[::2])
    runs.assert_moments(state, *run)


@pytest.mark.parametrize("steps", [3, 8], ids=["one layer idle", "all stepped"])
@pytest.mark.parametrize("groups", [lambda model: model.parameters(), runs.two_groups])
def test_without_names_equal_shapes_are_refused_even_in_the_models_order(groups, steps):
    run = trained(groups, steps=steps)
    for arguments in ({}, {"model": run[0]}):
        with pytest.raises(ValueError, match="no param_names.*cannot tell .* apart. Pass param_names="):
            interop.from_checkpoint(saved(*run), **arguments)
    assert_reads_as(saved(*run), run, param_names=runs.names_by_id(*run))


def test_ids_without_state_are_read_only_where_their_order_cannot_matter():
    run = trained(lambda model: list(model.parameters())[::-1], torch.optim.SGD)
    assert interop.from_checkpoint(saved(*run))[1] == interop.from_torch(*run)[1]
    run = trained(lambda model: runs.two_groups(model, lr=0.5), torch.optim.SGD)
    with pytest.raises(ValueError, match="fits the 8 that have no state. Pass param_names="):
        interop.from_checkpoint(saved(*run))


def test_a_state_dict_without_names_gets_none_so_that_torch_can_add_a_group():
    _, optimizer = run = trained(lambda model: model.parameters())
    names = runs.names_by_id(*run)
    new = interop.to_checkpoint(*interop.from_torch(*run), saved(*run), param_names=names)
    optimizer.load_state_dict(new["optimizer"])
    optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
    assert not any("param_names" in group for group in optimizer.param_groups)


def test_a_model_that_was_saved_in_parts_is_joined_by_the_user():
    model = torch.nn.ModuleDict({"enc": torch.nn.Linear(2, 3), "dec": torch.nn.Linear(3, 1)})
    rest = {"optimizer": torch.optim.SGD(model.named_parameters()).state_dict()}
    file = {name: part.state_dict() for name, part in model.items()} | rest
    with pytest.raises(ValueError, match="each of 'enc', 'dec'.*join them into one state dict"):
        interop.from_checkpoint(file)
    with pytest.raises(TypeError, match="weights is .*list; expected one key"):
        interop.from_checkpoint(file, weights=["enc", "dec"])
    run = interop.from_checkpoint({"model": model.state_dict()} | rest)
    with pytest.raises(TypeError, match="weights is .*; expected a key of the checkpoint"):
        interop.to_checkpoint(*run, file, weights=model.state_dict(), average=None)  # file would not get them


def test_moments_are_not_written_to_ids_on_a_guess():
    def backwards(steps):
        return trained(lambda model: list(model.parameters())[::-1], steps=steps)

    run, fresh = backwards(8), backwards(0)
    with pytest.raises(ValueError, match="state could go to other parameters. Pass param_names="):
        interop.to_checkpoint(*interop.from_torch(*run), saved(*fresh))
    unstepped = interop.to_checkpoint(*interop.from_torch(*fresh), saved(*fresh))
    assert "param_names" not in unstepped["optimizer"]["param_groups"][0]
    new = interop.to_checkpoint(*interop.from_torch(*run), saved(*fresh), param_names=runs.names_by_id(*run))
    runs.assert_equal_trees(new["optimizer"]["state"], run[1].state_dict()["state"])


@pytest.mark.filterwarnings("error")
def test_shapes_that_are_all_different_settle_any_order():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 4)).double()
    optimizer = torch.optim.Adam(list(model.parameters())[::-1])
    runs.train_torch(model, optimizer, range(2))
    assert_reads_as(saved(model, optimizer), (model, optimizer))


@pytest.mark.parametrize(
    "layers",
    [[["first", "idle"], ["trunk", "second"]], [["first", "idle"]], [["idle", "first", "second", "trunk"]]],
)
def test_same_shaped_layers_that_could_be_swapped_are_refused_until_named(layers):
    names = [[f"{layer}.{key}" for layer in group for key in ("weight", "bias")] for group in layers]
    run = trained(
        lambda model: [{"params": list(map(model.get_parameter, group))} for group in names], steps=8
    )
    with pytest.raises(ValueError, match="more than one assignment.*Pass param_names="):
        interop.from_checkpoint(saved(*run))
    assert_reads_as(saved(*run), run, param_names=[name for group in names for name in group])


def test_wrong_names_are_caught_by_shape_and_by_count():
    checkpoint = saved(*trained(lambda model: model.parameters()))
    names = list(checkpoint["model"])
    with pytest.raises(ValueError, match=r"state for 'idle.bias' has shape \(4, 3\); expected \(2,\)"):
        interop.from_checkpoint(checkpoint, param_names=names[::-1])
    with pytest.raises(ValueError, match="expected 8 names"):
        interop.from_checkpoint(checkpoint, param_names=names[1:])
    with pytest.raises(ValueError, match="Did you mean 'trunk.weight'"):
        interop.from_checkpoint(checkpoint, param_names=["trunk.weigth", *names[1:]])


def test_sorted_keys_say_nothing_about_order():
    checkpoint = saved(*trained(lambda model: model.parameters()))
    with pytest.raises(ValueError, match="keys have been sorted"):
        interop.from_checkpoint({**checkpoint, "model": dict(sorted(checkpoint["model"].items()))})


def test_an_old_file_has_integer_steps_and_does_not_say_which_adam_it_is():
    run = trained()
    checkpoint = saved(*run)
    for entry in checkpoint["optimizer"]["state"].values():
        entry["step"] = int(entry["step"])
    for key in ("decoupled_weight_decay", "maximize", "foreach", "fused", "capturable", "differentiable"):
        del checkpoint["optimizer"]["param_groups"][0][key]
    with pytest.raises(ValueError, match="saved Adam and AdamW alike"):
        interop.from_checkpoint(checkpoint)
    assert_reads_as(checkpoint, run, constructor=fo.adamw)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("named_after_wrapping", [False, True])
def test_wrappers_prefixes_are_dropped_and_put_back(prefix, named_after_wrapping):
    run = trained()
    checkpoint = saved(*run)
    checkpoint["model"] = {prefix + key: value for key, value in checkpoint["model"].items()}
    if named_after_wrapping:
        checkpoint["optimizer"]["param_groups"][0]["param_names"] = list(checkpoint["model"])
    assert_reads_as(checkpoint, run)
    runs.assert_equal_trees(interop.to_checkpoint(*interop.from_torch(*run), checkpoint), checkpoint)


def test_live_wrappers_are_seen_through():
    model, optimizer = trained()
    expected = interop.from_torch(model, optimizer)[0]
    wrapped = torch.nn.Module()
    wrapped._orig_mod = torch.nn.DataParallel(model).cpu()  # as torch.compile holds it
    assert_same_bits(interop.from_torch(wrapped, optimizer)[0], expected)


def test_a_lightning_checkpoint(tmp_path):
    model, optimizer = trained(steps=0)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    runs.train_torch(model, optimizer, range(3), lambda _: scheduler.step())
    checkpoint = {
        "epoch": 0,
        "state_dict": {f"net.{key}": value for key, value in model.state_dict().items()},
        "callbacks": {"ModelCheckpoint": {"best_k_models": {"a.ckpt": torch.tensor(0.5)}}},
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [scheduler.state_dict()],
    }
    torch.save(checkpoint, tmp_path / "last.ckpt")
    layout = interop.Layout({name: np.zeros(param.shape) for name, param in model.named_parameters()})
    assert_same_bits(
        interop.from_checkpoint(checkpoint)[0]["net.first.bias"], layout.read(model)["first.bias"]
    )
    params, opt, state = interop.from_checkpoint(str(tmp_path / "last.ckpt"), layout=layout)
    runs.assert_moments(state, model, optimizer)
    assert opt.learning_rate(state) == pytest.approx(1e-4)
    again = interop.to_checkpoint(params, opt, state, checkpoint)
    for key in ("epoch", "state_dict", "callbacks"):
        runs.assert_equal_trees(again[key], checkpoint[key])
    runs.assert_equal_trees(again["optimizer_states"][0]["state"], optimizer.state_dict()["state"])


def test_a_trainer_folder_takes_its_values_from_the_files(tmp_path):
    save_file = require("safetensors.torch").save_file
    model, optimizer = run = trained(runs.two_groups, steps=8)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="no optimizer.pt"):
        interop.from_checkpoint(tmp_path)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    with pytest.raises(ValueError, match="safetensors file does not keep the order"):
        interop.from_checkpoint(tmp_path)
    other, names = runs.make_model(seed=1), runs.names_by_id(*run)
    assert_reads_as(tmp_path, run, model=other, param_names=names)
    with runs.unchanged(other):
        new = interop.to_checkpoint(*interop.from_torch(*run), tmp_path, model=other, param_names=names)
    assert_reads_as(new, run, param_names=names)


def test_a_checkpoint_with_two_candidates_needs_a_key():
    run = trained()
    checkpoint = {"gen": saved(*run), "ema": runs.make_model(seed=1).state_dict()}
    assert_reads_as(checkpoint, run)  # an average is no candidate
    checkpoint["twin"] = checkpoint["ema"]
    with pytest.raises(ValueError, match="a model under each of 'gen.model', 'ema', 'twin'"):
        interop.from_checkpoint(checkpoint)
    assert_reads_as(checkpoint, run, model="gen.model")
    with pytest.raises(ValueError, match="no optimizer's state_dict"):
        interop.from_checkpoint({"model": checkpoint["ema"]})


def test_a_file_with_other_objects_is_not_unpickled(tmp_path):
    torch.save({**saved(*trained()), "args": argparse.Namespace(lr=0.1)}, tmp_path / "run.pt")
    with pytest.raises(ValueError, match="holds more than tensors and plain data"):
        interop.from_checkpoint(tmp_path / "run.pt")


def test_other_optimizers_are_not_taken_for_ours():
    class Cautious(torch.optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    class Renamed(torch.optim.Adam):
        pass

    class Damped(torch.optim.LBFGS):
        def step(self, closure):
            return super().step(closure)

    assert interop.from_torch(*trained(kind=Renamed))[1] == fo.adam()
    for kind in (Cautious, Damped):
        with pytest.raises(ValueError, match=f"is a {kind.__name__}; expected one that functional_optim has"):
            interop.from_torch(*trained(lambda model: model.parameters(), kind, steps=0))
    assert interop.from_torch(*trained(kind=Cautious), constructor=fo.adam)[1] == fo.adam()
    checkpoint = saved(*trained())
    checkpoint["optimizer"]["param_groups"][0]["trust_clip"] = True
    with pytest.raises(ValueError, match="also hold 'trust_clip'"):
        interop.from_checkpoint(checkpoint)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slow_buffer": torch.zeros(4, 3)}, "'trunk.weight' holds .*'slow_buffer'; expected"),
        ({"exp_avg_sq": torch.zeros(3, 4)}, r"exp_avg_sq of 'trunk.weight' has shape \(3, 4\)"),
        ({"step": 1.5}, "step of 'trunk.weight' is 1.5"),
        ({"step": None}, "'trunk.weight' has no step"),
    ],
)
def test_a_damaged_entry_is_named(change, message):
    checkpoint = saved(*trained())
    checkpoint["optimizer"]["state"][0].update(change)
    with pytest.raises(ValueError, match=message):
        interop.from_checkpoint(checkpoint)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda m: torch.optim.SGD(runs.two_groups(m)), "trained by Adam, and in torch by SGD"),
        (lambda m: torch.optim.AdamW(runs.two_groups(m)), "one decouples the weight decay"),
        (lambda m: torch.optim.Adam(m.parameters()), "group 0 holds both .* whose lr is"),
        (lambda m: torch.optim.Adam(runs.two_groups(m)[:1]), "'first.weight'.* would be lost"),
        (lambda m: torch.optim.Adam(runs.two_groups(runs.make_model())), "is not in the model"),
    ],
)
def test_a_refusal_leaves_the_torch_objects_as_they_were(target, message):
    ours = interop.from_torch(
        *trained(lambda m: runs.two_groups(m, lr=0.5), torch.optim.Adam, weight_decay=0.1)
    )
    model = runs.make_model(seed=1)
    optimizer = target(model)
    runs.train_torch(model, optimizer, [8])
    with runs.unchanged(model, optimizer), pytest.raises(ValueError, match=message):
        interop.to_torch(*ours, model, optimizer)


def test_a_fault_in_the_last_leaf_is_found_before_the_first_is_written():
    params, opt, _ = interop.from_torch(*trained())
    params["trunk.weight"] = params["trunk.weight"] + 1j
    run = trained(steps=1)
    with runs.unchanged(*run), pytest.raises(ValueError, match="'trunk.weight' is complex128"):
        interop.to_torch(params, opt, opt.init(params), *run)
    with runs.unchanged(*run), pytest.raises(ValueError, match="made for another parameter tree"):
        interop.to_torch(params, opt, opt.init(jax.tree.leaves(params)), *run)


def test_a_parameter_without_state_that_shares_a_shape_is_an_ambiguity_and_not_another_model():
    model = torch.nn.ModuleDict({"idle": torch.nn.Linear(2, 3), "head": torch.nn.Linear(5, 3)})
    optimizer = torch.optim.AdamW(model.parameters())
    model["head"](torch.ones(5, dtype=model["head"].bias.dtype)).sum().backward()
    optimizer.step()
    with pytest.raises(ValueError, match="cannot tell 'idle.bias'.*'head.bias' apart"):
        interop.from_checkpoint({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
