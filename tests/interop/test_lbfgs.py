"""The history of LBFGS crosses to and from the live torch, whose unbroken run is the oracle."""

import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop
from tests.support import require

torch = require("torch")
X = np.random.default_rng(0).normal(size=(8, 3))
LAYERS = {"second": (3, 4), "first": (4, 4), "fixed": (4, 2)}
LAYOUT = interop.Layout({k: {"kernel": np.zeros(s), "bias": np.zeros(s[1])} for k, s in LAYERS.items()})


def start(history_size=4):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(*size) for name, size in LAYERS.items()}).double()
    model.fixed.requires_grad_(False)
    trained = [pair for pair in model.named_parameters() if pair[1].requires_grad]
    options = {"max_iter": 3, "max_eval": 9, "line_search_fn": "strong_wolfe"}
    return model, torch.optim.LBFGS(trained, history_size=history_size, **options)


def train(model, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        x = torch.tensor(X)
        for layer in model.values():
            x = layer(x).tanh()
        (loss := (x - torch.tensor(X[:, :2])).square().mean()).backward()
        return loss.detach()

    for _ in range(steps):
        optimizer.step(closure)
    return model, optimizer


@fo.value_and_grad
def closure(params):
    x = X
    for name in LAYERS:
        x = jnp.tanh(x @ params[name]["kernel"] + params[name]["bias"])
    return jnp.mean((x - X[:, :2]) ** 2)


@pytest.mark.parametrize(("before", "through_file"), [(0, False), (1, False), (2, True)])
def test_a_run_goes_on_in_jax_and_comes_back(before, through_file, tmp_path):
    model, optimizer = train(*start(), before)
    path = tmp_path / "run.pt"
    if through_file:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        params, opt, state = interop.from_checkpoint(path, layout=LAYOUT)
    else:
        params, opt, state = interop.from_torch(model, optimizer, layout=LAYOUT)
    params, state, _ = opt.step(params, closure, state)
    model, optimizer = start(history_size=99)
    if through_file:
        interop.save_checkpoint(path, params, opt, state, like=path, layout=LAYOUT)
        model.load_state_dict(torch.load(path)["model"])
        optimizer.load_state_dict(torch.load(path)["optimizer"])
    else:
        interop.to_torch(params, opt, state, model, optimizer, layout=LAYOUT)
    runs = train(model, optimizer, 1), train(*start(), before + 2)
    torch.testing.assert_close(*(model.state_dict() for model, _ in runs), rtol=0, atol=1e-11)
    found, expected = (optimizer.state_dict()["state"][0] for _, optimizer in runs)
    for name in ("func_evals", "n_iter", "old_dirs", "old_stps"):
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=1e-11)


def test_complex_parameters_keep_their_places():
    model = torch.nn.ParameterDict({"z": torch.tensor([1 + 2j, 3j]), "a": torch.tensor([2.0])})
    optimizer = torch.optim.LBFGS([model["z"], model["a"]], max_iter=1)
    model["z"].grad, model["a"].grad = torch.tensor([1 + 2j, 3 + 4j]), torch.tensor([5.0])
    optimizer.step(lambda: 0.0)
    assert interop.from_torch(model, optimizer)[2].prev_flat_grad.tolist() == [5, 1, 2, 3, 4]


def test_bad_input():
    model, optimizer = start()
    run = interop.from_torch(model, optimizer)
    with pytest.raises(ValueError, match="expected the one of an LBFGS"):
        interop.to_torch(*run, model, torch.optim.Adam(model.parameters()))
    with pytest.raises(ValueError, match="Only one side trains 'fixed.bias'"):
        interop.to_torch(*run, model, torch.optim.LBFGS(model.parameters()))
    with pytest.raises(ValueError, match="Pass count="):
        interop.from_torch(*train(model, optimizer, 1), lr=lambda count: 0.5**count)


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(
    ("make", "metric"),
    [
        (lambda o: torch.optim.lr_scheduler.StepLR(o, 1, 0.5), ()),
        (lambda o: torch.optim.lr_scheduler.MultiplicativeLR(o, lambda i: 0.9**i), ()),
        (lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0), (1.0,)),
    ],
    ids=["closed form", "recursion", "plateau"],
)
def test_a_scheduler_goes_on_in_jax_and_comes_back(make, metric):
    def run(steps, objects=None):
        model, optimizer, scheduler = objects or (*(pair := start()), make(pair[1]))
        for _ in range(steps):
            train(model, optimizer, 1)
            scheduler.step(*metric)
        return model, optimizer, scheduler

    params, opt, state = interop.from_torch(*run(2), layout=LAYOUT, interval="step")
    params, state, _ = opt.step(params, closure, state)
    state = opt.step_scheduler(state, *metric) if metric else state
    interop.to_torch(params, opt, state, *(fresh := run(0)), layout=LAYOUT)
    found, expected = run(1, fresh), run(4)
    torch.testing.assert_close(found[0].state_dict(), expected[0].state_dict(), rtol=0, atol=1e-10)
    assert found[2].get_last_lr() == pytest.approx(expected[2].get_last_lr(), rel=1e-12)


def test_held_parameters_without_requires_grad_stay_as_they_are():
    def run(steps):
        model = start()[0]
        return train(model, torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=2), steps)

    model, optimizer = run(1)
    params, opt, state = interop.from_torch(model, optimizer, layout=LAYOUT)
    params, state, _ = opt.step(params, closure, state)
    interop.to_torch(params, opt, state, model, optimizer, layout=LAYOUT)
    found = train(model, optimizer, 1)[0].state_dict()
    torch.testing.assert_close(found, run(3)[0].state_dict(), rtol=0, atol=1e-11)
    model.first.requires_grad_(False)
    with pytest.raises(ValueError, match="torch goes on moving them"):
        interop.from_torch(model, optimizer)


def test_a_saved_history_does_not_show_the_order_of_its_parameters():
    model = start()[0].requires_grad_()
    names = [name for name, _ in model.named_parameters()][::-1]
    optimizer = train(model, torch.optim.LBFGS(map(model.get_parameter, names), max_iter=2), 1)[1]
    with pytest.raises(ValueError, match="do not show the order.* Pass param_names="):
        interop.from_torch(model, optimizer.state_dict())
    found = interop.from_torch(model, optimizer.state_dict(), param_names=names)[2]
    np.testing.assert_array_equal(found.d, interop.from_torch(model, optimizer)[2].d)
