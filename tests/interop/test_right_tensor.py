"""Every value comes from the right place in the file, or the call is refused with the cause."""

import argparse
import copy
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop
from tests.support import assert_same_bits, require

torch = require("torch")
dcp = require("torch.distributed.checkpoint")
state_dicts = require("torch.distributed.checkpoint.state_dict")

from tests.interop import runs  # noqa: E402
from tests.interop.runs import saved, trained  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def assert_is_run(found, model, optimizer):
    params, _, state = found
    assert_same_bits(params, {name: jnp.asarray(p.detach().numpy()) for name, p in model.named_parameters()})
    runs.assert_moments(state, model, optimizer)


def test_what_the_optimizer_does_not_hold_stays_out_of_the_clipping_norm():
    model = nn.ParameterDict({"base": torch.ones(2), "lora": torch.ones(2)}).double()
    model["base"].requires_grad_(False)
    optimizer = torch.optim.SGD([model["lora"]], lr=0.1)
    params, opt, state = interop.from_torch(model, optimizer, max_grad_norm=1.0)
    params, _ = opt.step(params, {"base": jnp.full(2, 100.0), "lora": jnp.full(2, 3.0)}, state)
    model["lora"].grad = torch.full((2,), 3.0, dtype=torch.float64)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    for name, param in model.items():
        np.testing.assert_allclose(params[name], param.detach(), rtol=1e-15)


def test_requires_grad_tells_which_parameters_a_file_without_names_trains():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).double()
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[1].parameters())
    runs.train_torch(model, optimizer, range(2))
    with pytest.raises(ValueError, match="more than one assignment"):
        interop.from_checkpoint(saved(model, optimizer))
    assert_is_run(interop.from_checkpoint(saved(model, optimizer), model=model), model, optimizer)


def test_a_module_does_not_stand_in_for_weights_that_the_file_lacks():
    optimizer = trained(steps=8)[1]
    with pytest.raises(ValueError, match="no model's state_dict"):
        interop.from_checkpoint({"optimizer": optimizer.state_dict()}, model=runs.make_model(seed=1))


def test_names_with_glob_characters_select_only_themselves():
    names = ("w[0]", "w0", "w*", "w?", "w1", "w[[]0]")

    def make():
        model = nn.ParameterDict({name: torch.ones(2).double() for name in names})
        rates = {"w[0]": 0.1, "w*": 0.2, "w0": 0.3, "w1": 0.4}
        return model, torch.optim.Adam([{"params": [model[name]], "lr": lr} for name, lr in rates.items()])

    run, unbroken = make(), make()
    params, opt, state = interop.from_torch(*run)
    params, state = runs.train_jax(params, opt, state, range(2))
    interop.to_torch(params, opt, state, *run)
    runs.train_torch(*unbroken, range(2))
    runs.assert_same_run(run, unbroken)


def test_a_layouts_keys_are_text_where_they_spell_a_path():
    shapes = {"C*": (2, 2), "Cp": (2, 2), "w[0]": (2, 2), "w0": (2, 2)}
    model = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})
    like = {"C*": np.zeros((2, 2)), "Cp": np.zeros((2, 2)), "w[0]": np.zeros((2, 2)), "w0": np.zeros((2, 2))}
    layout = interop.Layout(
        like,
        names={"C*": "w[0]", "w[0]": "C*"},
        axes={"w[0]": (1, 0), "*": (0, 1)},
        rearrange={"C*": np.flipud},
    )
    expected = {**dict(model.items()), "C*": model["w[0]"], "w[0]": model["C*"].flipud().T}
    assert_same_bits(layout.read(model), {name: x.detach().numpy() for name, x in expected.items()})
    with pytest.raises(ValueError, match="'w0' of axes= has no effect"):
        interop.Layout(like, axes={"*": (0, 1), "w0": (1, 0)}).read(model)


def test_a_star_of_names_may_stand_for_a_star():
    model = nn.ModuleDict({"t*": nn.ParameterDict({"ux": torch.arange(2.0)})})
    layout = interop.Layout({"a*": {"bx": np.zeros(2)}}, names={"a*.b*": "t*.u*"})
    assert layout.read(model)["a*"]["bx"].tolist() == [0, 1]


def sorted_groups():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(12))).double()
    named = sorted(model.named_parameters())  # "10" comes before "2"
    groups = [
        {"params": [param for _, param in part], "lr": lr}
        for part, lr in ((named[:5], 0.1), (named[5:], 0.2))
    ]
    optimizer = torch.optim.AdamW(groups)
    runs.train_torch(model, optimizer, range(2))
    return model, optimizer


def by_name(run):
    return dict(zip(("model", "optim"), state_dicts.get_state_dict(*run), strict=True))


@pytest.mark.filterwarnings("error:.*param_names")
def test_state_that_is_keyed_by_name_and_a_distributed_checkpoints_folder(tmp_path):
    run = sorted_groups()
    assert_is_run(interop.from_checkpoint(by_name(run)), *run)
    dcp.save({"app": by_name(run), "epoch": 3}, checkpoint_id=tmp_path / "old")
    assert_is_run(found := interop.from_checkpoint(tmp_path / "old"), *run)

    params, state = runs.train_jax(*found, range(2, 4))
    interop.save_checkpoint(tmp_path / "new", params, found[1], state, like=tmp_path / "old")
    resumed = sorted_groups()
    dcp.load(loaded := {"app": by_name(resumed), "epoch": 0}, checkpoint_id=tmp_path / "new")
    state_dicts.set_state_dict(
        *resumed, model_state_dict=loaded["app"]["model"], optim_state_dict=loaded["app"]["optim"]
    )
    runs.train_torch(*run, range(2, 4))
    runs.assert_same_run(resumed, run)
    assert loaded["epoch"] == 3


def test_a_distributed_checkpoint_with_plain_ids_and_ones_that_are_refused(tmp_path):
    run = trained(steps=8)
    dcp.save(saved(*run), checkpoint_id=tmp_path / "ids")
    assert_is_run(interop.from_checkpoint(tmp_path / "ids"), *run)
    (shard,) = (tmp_path / "ids").glob("*.distcp")
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ValueError, match="distcp is cut short"):
        interop.from_checkpoint(tmp_path / "ids")
    (tmp_path / "ids" / ".metadata").write_bytes(pickle.dumps(argparse.Namespace()))
    dcp.save({**saved(*run), "args": argparse.Namespace()}, checkpoint_id=tmp_path / "object")
    for folder in ("ids", "object"):
        with pytest.raises(ValueError, match=f"{folder}.* holds more than .*: argparse.Namespace"):
            interop.from_checkpoint(tmp_path / folder)


def test_wrappers_inside_a_model_are_seen_through():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = runs.make_model()
    model["first"], model["second"] = checkpoint_wrapper(model["first"]), torch.compile(model["second"])
    model["trunk"] = nn.DataParallel(model["trunk"]).cpu()
    optimizer = torch.optim.AdamW(model.named_parameters())
    runs.train_torch(model, optimizer, range(8))
    assert_is_run(interop.from_torch(model, optimizer), *trained(steps=8))
    for guide in (model, runs.make_model(seed=1)):
        assert_is_run(interop.from_checkpoint(saved(model, optimizer), model=guide), *trained(steps=8))
    layout = interop.Layout(interop.from_torch(*trained(steps=8))[0])
    assert_is_run(found := interop.from_checkpoint(saved(model, optimizer), layout=layout), *trained(steps=8))
    written = interop.to_checkpoint(*found, saved(model, optimizer))
    runs.assert_equal_trees(written, saved(model, optimizer))


def test_two_sets_of_weights():
    model, optimizer = trained(steps=8)
    average = torch.optim.swa_utils.AveragedModel(runs.make_model(seed=1))
    own, other, rest = model.state_dict(), average.module.state_dict(), {"optimizer": optimizer.state_dict()}
    for weights in (
        {"model": own, "model_ema": other},
        {"net": own, "model": average.state_dict()},
        {"ema": average.state_dict(), "unet": own},
        {"EMAModel": other, "schema": own},
    ):
        assert_is_run(interop.from_checkpoint(weights | rest), model, optimizer)
    for weights in (
        {"model": other, "raw_model": own},
        {"state_dict": other, "ema_state_dict": own, "message_hub": {}},
    ):
        with pytest.raises(ValueError, match="a model under each of .* Choose with weights="):
            interop.from_checkpoint(weights | rest)
        found = interop.from_checkpoint(
            weights | rest, weights=list(weights)[1], model=runs.make_model(seed=2)
        )
        assert_is_run(found, model, optimizer)
    with pytest.raises(ValueError, match="a model under each of 'critic', 'actor_ema'"):
        interop.from_checkpoint({"critic": nn.Linear(9, 9).state_dict(), "actor_ema": other} | rest)
    for weights in ({"ema": other}, {"model": average.state_dict()}):
        with pytest.raises(ValueError, match="look like an average"):
            interop.from_checkpoint(weights | rest)


def test_a_tied_weight_that_was_saved_as_two_copies():
    def build():
        model = nn.ModuleDict({"emb": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)}).double()
        model.head.weight = model.emb.weight
        return model

    model = build()
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.1)
    runs.train_torch(model, optimizer, range(1))
    file = {
        "model": {key: x.clone() for key, x in model.state_dict().items()},
        "optimizer": optimizer.state_dict(),
    }
    with pytest.raises(ValueError, match="'head.weight' equals the trained 'emb.weight'"):
        interop.from_checkpoint(file)
    tied = {"head.weight": "emb.weight"}
    params, opt, state = interop.from_checkpoint(file, tied=tied)
    params, state = runs.train_jax(params, opt, state, range(1, 3))
    with pytest.raises(ValueError, match=r"or tied=\{'head.weight': 'emb.weight'\} if they are"):
        interop.to_checkpoint(params, opt, state, file)
    for arguments in ({"tied": tied}, {"model": build()}):
        (back := build()).load_state_dict(
            interop.to_checkpoint(params, opt, state, file, **arguments)["model"]
        )
        np.testing.assert_array_equal(back.emb.weight.detach(), params["emb.weight"])
    separate = interop.to_checkpoint(params, opt, state, file, tied={}, buffers=None)
    assert separate["model"]["head.weight"].equal(file["model"]["head.weight"])
    with pytest.raises(ValueError, match="are tied, but have different values"):
        interop.from_checkpoint(separate, model=build())


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS])
def test_copies_of_a_tied_bias_that_is_still_zero(kind):
    model = nn.ParameterDict({"a": torch.zeros(2)})
    model["b"] = model["a"]
    copies, optimizer = (
        {key: x.clone() for key, x in model.state_dict().items()},
        kind(model.named_parameters()),
    )
    run = interop.from_torch(copies, optimizer.state_dict(), tied={"b": "a"})
    assert list(run[0]) == ["a"]
    with pytest.raises(ValueError, match="whether they are tied"):
        interop.from_torch(copies, optimizer.state_dict())
    with pytest.raises(ValueError, match="whether they are tied"):
        interop.to_torch(*run, copies, optimizer.state_dict())


def test_sparse_adam_crosses_through_objects_and_state_dicts():
    def make():
        torch.manual_seed(0)
        model = nn.ModuleDict({"table": nn.Embedding(6, 2, sparse=True), "head": nn.Linear(2, 1)}).double()
        table, head = (layer.named_parameters(prefix=name) for name, layer in model.items())
        return model, [torch.optim.SparseAdam(list(table), lr=0.1), torch.optim.AdamW(head)]

    def train(run, steps):
        for step in steps:
            run[0].zero_grad()
            run[0]["head"](run[0]["table"](torch.tensor([step % 6, 1, 1]))).sum().backward()
            for optimizer in run[1]:
                optimizer.step()
        return run

    model, optimizers = train(make(), range(2))
    params, opt, state = interop.from_torch(model, optimizers)
    dicts = [copy.deepcopy(optimizer.state_dict()) for optimizer in optimizers]
    assert interop.from_torch(model.state_dict(), dicts)[1] == opt
    for step in range(2, 4):
        ids = jnp.array([step, 1, 1])
        grads = {
            "table.weight": fo.Rows(ids, jnp.tile(params["head.weight"], (3, 1))),
            "head.weight": params["table.weight"][ids].sum(0, keepdims=True),
            "head.bias": jnp.full(1, 3.0),
        }
        params, state = opt.step(params, grads, state)
    written, loaded, unbroken = make(), make(), train(make(), range(6))
    interop.to_torch(params, opt, state, *written)
    interop.to_torch(params, opt, state, loaded[0], dicts)
    for optimizer, own in zip(loaded[1], dicts, strict=True):
        optimizer.load_state_dict(own)
    for run in (written, loaded):
        runs.assert_same_run(train(run, range(4, 6)), unbroken)
    with pytest.raises(ValueError, match="trained by SparseAdam, and in torch by Adam"):
        interop.to_torch(
            params, opt, state, model, [torch.optim.Adam(model["table"].parameters()), optimizers[1]]
        )
