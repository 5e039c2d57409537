"""torch, then JAX, then torch again, against a torch run that was never interrupted."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop
from tests.support import assert_same_bits, require, torch_in_double

torch = require("torch")

from tests.interop import runs  # noqa: E402

OPTIMIZERS = {
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"betas": (0.8, 0.9), "maximize": True},
    "SGD": {"momentum": 0.9, "dampening": 0.5},
    "Adamax": {"weight_decay": 0.1},
    "NAdam": {"momentum_decay": 0.5},
    "RAdam": {"weight_decay": 0.1, "decoupled_weight_decay": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "Adadelta": {"rho": 0.5},
    "ASGD": {"t0": 2, "lambd": 0.1},
    "Rprop": {"etas": (0.4, 1.3)},
    "Adafactor": {"weight_decay": 0.1},
    "Muon": {"momentum": 0.9},
}


@pytest.fixture(autouse=True)
def double():
    with torch_in_double():
        yield


def make(kind, seed=0):
    model = runs.make_model(seed, bias=kind != "Muon")  # for Muon, the first group is empty
    groups = runs.two_groups(model, named=kind != "Muon", lr=0.03)
    return model, getattr(torch.optim, kind)(groups, lr=0.01, **OPTIMIZERS[kind])


def flax_layout(model):
    """Kernels as (in, out)."""
    like = {name: {"kernel": np.zeros(layer.weight.shape[::-1])} for name, layer in model.items()}
    for name, layer in model.items():
        like[name] |= {} if layer.bias is None else {"bias": np.zeros(layer.bias.shape)}
    return interop.Layout(like)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_optimizer_continues_through_objects_and_through_state_dicts(kind, tmp_path):
    unbroken = make(kind)
    runs.train_torch(*unbroken, range(9))
    model, optimizer = make(kind)
    runs.train_torch(model, optimizer, range(3))
    layout = flax_layout(model)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")

    params, opt, state = interop.from_torch(model, optimizer, layout=layout)
    named = {"param_names": runs.names_by_id(model, optimizer)} if kind == "Muon" else {}
    saved_params, saved_opt, saved_state = interop.from_checkpoint(
        tmp_path / "run.pt", layout=layout, **named
    )
    assert saved_opt == opt
    assert_same_bits((saved_params, saved_state), (params, state))
    params, state = runs.train_jax(params, opt, state, range(3, 6))

    written, loaded = make(kind, seed=1), make(kind, seed=2)
    interop.to_torch(params, opt, state, *written)
    torch.save(interop.to_checkpoint(params, opt, state, tmp_path / "run.pt", **named), tmp_path / "next.pt")
    for each, part in zip(loaded, torch.load(tmp_path / "next.pt").values(), strict=True):
        each.load_state_dict(part)
    for run in (written, loaded):
        runs.train_torch(*run, range(6, 9))
        # Muon's update is computed in bfloat16, and may round the other way: one unit of that, times lr.
        runs.assert_same_run(run, unbroken, atol=2**-8 * 0.01 if kind == "Muon" else 1e-12)


def test_a_leaf_that_never_stepped_gets_no_entry():
    unbroken, (model, optimizer) = make("AdamW"), make("AdamW")
    runs.train_torch(*unbroken, range(6))
    runs.train_torch(model, optimizer, range(3))
    params, opt, state = interop.from_torch(model, optimizer)
    counts = {path: int(steps) for path, steps in opt.step_counts(params, state).items()}
    assert [counts[f"{name}.weight"] for name in model] == [3, 3, 2, 0]
    assert params.keys() == dict(model.named_parameters()).keys() and state.count == 3
    params, state = runs.train_jax(params, opt, state, range(3, 6))
    runs.train_torch(model, optimizer, [8])  # gives `idle` an entry, which must go again
    interop.to_torch(params, opt, state, model, optimizer)
    runs.assert_same_run((model, optimizer), unbroken)
    assert model["idle"].weight not in optimizer.state


def test_one_group_gives_the_plain_constructor():
    model = runs.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.25), foreach=False)
    assert interop.from_torch(model, optimizer)[1] == fo.adamw(lr=0.25)
    opt = interop.from_torch(model, optimizer, max_grad_norm=1.0, eps=0.5)[1]
    assert opt == fo.adamw(lr=0.25, max_grad_norm=1.0, eps=0.5)
    with pytest.raises(TypeError, match="Did you mean 'lr'"):
        interop.from_torch(model, optimizer, learning_rate=0.1)


def test_a_run_that_began_in_jax_goes_into_fresh_torch_objects_with_its_options():
    unbroken = runs.make_model()
    reference = torch.optim.AdamW(runs.two_groups(unbroken, weight_decay=0.0), lr=0.05, weight_decay=0.2)
    params = flax_layout(unbroken).read(unbroken)
    runs.train_torch(unbroken, reference, range(6))
    opt = fo.fused_adam(lr=0.05, weight_decay=0.2, groups=[fo.Group("*.bias", weight_decay=0.0)])
    params, state = runs.train_jax(params, opt, opt.init(params), range(3))
    model = runs.make_model(seed=1)
    optimizer = torch.optim.Adam(runs.two_groups(model), lr=torch.tensor(1.0), fused=True)
    interop.to_torch(params, opt, state, model, optimizer)
    assert torch.is_tensor(optimizer.param_groups[0]["lr"])
    optimizer.param_groups[0]["lr"] = optimizer.param_groups[1]["lr"] = 0.05
    runs.train_torch(model, optimizer, range(3, 6))
    runs.assert_same_run((model, optimizer), (unbroken, reference))


def test_several_optimizers_and_parameters_in_none():
    def make():
        model = runs.make_model()
        first = torch.optim.SGD(model["first"].parameters(), lr=0.1, momentum=0.9)
        return model, [first, torch.optim.NAdam(model["second"].parameters())]

    unbroken, (model, optimizers) = make(), make()
    runs.train_torch(*unbroken, range(6))
    runs.train_torch(model, optimizers, range(3))
    params, opt, state = interop.from_torch(model, optimizers)
    params, state = runs.train_jax(params, opt, state, range(3, 6))  # `trunk` gets gradients, and must stay
    interop.to_torch(params, opt, state, model, optimizers)
    for ours, theirs in zip(optimizers, unbroken[1], strict=True):
        runs.assert_same_run((model, ours), (unbroken[0], theirs))


def test_complex_scalar_and_empty_parameters():
    def make():
        values = {
            "z": torch.tensor([1 + 2j, -1j]),
            "s": torch.tensor(0.5),
            "a": torch.ones(0),
            "b": torch.ones(0),
        }
        model = torch.nn.ParameterDict(values)
        return model, torch.optim.NAdam(model.parameters())

    unbroken, run = make(), make()
    runs.train_torch(*unbroken, range(4))
    runs.train_torch(*run, range(2))
    params, opt, state = interop.from_torch(*run)
    params, state = runs.train_jax(params, opt, state, range(2, 4))
    interop.to_torch(params, opt, state, *run)
    runs.assert_same_run(run, unbroken)


def test_no_array_shares_memory_with_a_tensor():
    model = torch.nn.Linear(256, 256)  # large and aligned enough for JAX to adopt a buffer
    optimizer = torch.optim.Adam(model.parameters())
    runs.train_torch(model, optimizer, range(2))
    params, opt, state = interop.from_torch(model, optimizer)
    before = jax.tree.map(np.array, (params, state))
    runs.train_torch(model, optimizer, range(2, 4))
    assert_same_bits((params, state), before)

    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}  # these alias the live tensors
    with runs.unchanged(model, optimizer):
        interop.to_checkpoint(params, opt, state, saved)
        runs.assert_equal_trees(saved["optimizer"], optimizer.state_dict())
        interop.to_torch(params, opt, state, saved["model"], saved["optimizer"])
    interop.to_torch(params, opt, state, model, optimizer)
    runs.train_torch(model, optimizer, range(2, 4))
    assert_same_bits((params, state), before)


def test_bfloat16_tensors_are_read_exactly_and_float32_moments_are_saved_whole():
    model = runs.make_model().bfloat16()
    optimizer = torch.optim.AdamW(model.named_parameters())
    runs.train_torch(model, optimizer, range(3))
    params, opt, state = interop.from_torch(model, optimizer)
    weight, moment = params["trunk.weight"], state.slots["exp_avg"]["trunk.weight"]
    assert (weight.dtype, moment.dtype) == (jnp.bfloat16, jnp.float32)
    assert weight.tolist() == model["trunk"].weight.tolist()
    assert moment.tolist() == optimizer.state[model["trunk"].weight]["exp_avg"].tolist()

    params, state = runs.train_jax(params, opt, state, range(3, 5))
    like = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    again, _, again_state = interop.from_checkpoint(interop.to_checkpoint(params, opt, state, like))
    assert_same_bits((again, again_state), (params, state))
    interop.to_torch(params, opt, state, model, optimizer)
    runs.train_torch(model, optimizer, [5])  # torch needs its moments in the parameters' dtype
    assert optimizer.state[model["trunk"].weight]["step"] == 6


def test_master_weights_are_what_a_float32_model_receives():
    model = runs.make_model().bfloat16()
    params, opt, state = interop.from_torch(model, torch.optim.Adam(model.parameters()), master_weights=True)
    params, state = runs.train_jax(params, opt, state, range(2))
    model = model.float()
    interop.to_torch(params, opt, state, model, torch.optim.Adam(model.parameters()))
    assert model["trunk"].weight.tolist() == state.slots["master"]["trunk.weight"].tolist()
    assert model["trunk"].weight.tolist() != params["trunk.weight"].tolist()


def test_float64_is_not_rounded_in_silence(x32):
    with pytest.raises(ValueError, match="is float64, which JAX would round.*jax_enable_x64"):
        interop.from_torch(*make("Adam"))


def test_the_state_takes_the_layouts_shardings():
    model, optimizer = make("Adam")
    runs.train_torch(model, optimizer, range(2))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    sharding = jax.sharding.NamedSharding(mesh, jax.P("x"))
    like = {
        n: jax.ShapeDtypeStruct(p.shape, "float32", sharding=sharding) for n, p in model.named_parameters()
    }
    params, _, state = interop.from_torch(model, optimizer, layout=interop.Layout(like))
    assert {leaf.sharding for leaf in jax.tree.leaves((params, state.slots))} == {sharding}
    assert state.steps.sharding.device_set == state.count.sharding.device_set == sharding.device_set
    runs.assert_moments(state, model, optimizer)


def test_muons_unclamped_spectral_rate_loads_and_matches():
    """torch 2.14 added it. An older Muon takes the same step on a wide matrix if its rate is scaled."""

    def make(**options):
        torch.manual_seed(0)
        model = torch.nn.ModuleDict({"wide": torch.nn.Linear(8, 2, bias=False)})
        return model, torch.optim.Muon(model.named_parameters(), weight_decay=0.0, **options)

    options = {"lr": 0.02, "adjust_lr_fn": "spectral_unclamped"}
    unbroken = make(**(options if torch.__version__ >= "2.14" else {"lr": 0.02 * (2 / 8) ** 0.5}))
    runs.train_torch(*unbroken, range(2))
    saved = copy.deepcopy({"model": unbroken[0].state_dict(), "optimizer": unbroken[1].state_dict()})
    saved["optimizer"]["param_groups"][0].update(options)
    params, opt, state = interop.from_checkpoint(saved, layout=flax_layout(unbroken[0]))
    params, _ = runs.train_jax(params, opt, state, range(2, 5))
    runs.train_torch(*unbroken, range(2, 5))
    expected = unbroken[0]["wide"].weight.detach().T
    np.testing.assert_allclose(params["wide"]["kernel"], expected, rtol=0, atol=2**-8 * 0.01)
