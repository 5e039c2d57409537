"""Slips of a loop that leave every layer right: other weights, another order, other shares of a batch."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functional_optim as fo
from functional_optim import interop, testing
from tests.support import require

torch = require("torch")
nn = torch.nn
pytestmark = pytest.mark.usefixtures("x32")

X = np.random.default_rng(0).normal(size=(2, 6, 4)).astype("float32")
MASKS = (np.arange(6) < np.array([[5], [2]])).astype("float32")


def dense(params, x, name=""):
    return x @ params[f"{name}weight"].T + params[f"{name}bias"]


def mlp(params, x):
    return dense(params, jnp.tanh(dense(params, x, "0.")), "2.")


def make_mlp():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))


@pytest.mark.parametrize(
    ("slip", "expected"),
    [
        ("twice the first", ("swap", "second")),
        ("the first's head", ("forward", "second.2")),
        ("a bias is missing", ("forward", "second.0")),
    ],
)
@pytest.mark.parametrize("again", [0, 1], ids=["once", "also called rightly"])
def test_a_slip_in_one_twin_is_told_from_running_the_other(slip, expected, again):
    def theirs():
        torch.manual_seed(0)
        twins = {"first": make_mlp(), "second": make_mlp()}
        yield twins
        first, second = (twin(torch.tensor(X[0])) for twin in twins.values())
        loss = (torch.minimum(first, second + 0.5).sin() + first * second).mean()
        yield {"loss": loss + twins["second"](torch.tensor(X[1])).mean() if again else loss}

    def ours(start):
        twins = {
            name: interop.from_torch(twin, torch.optim.SGD(twin.parameters()))[0]
            for name, twin in start.items()
        }
        yield twins
        wrong = {
            "twice the first": twins["first"],
            "the first's head": twins["second"] | {"2.bias": twins["first"]["2.bias"]},
            "a bias is missing": twins["second"] | {"0.bias": 0.0},
        }[slip]
        first, second = mlp(twins["first"], X[0]), mlp(wrong, X[0])
        loss = (jnp.sin(jnp.minimum(first, second + 0.5)) + first * second).mean()
        yield {"loss": loss + mlp(twins["second"], X[1]).mean() if again else loss}

    report = testing.compare_loops(theirs, ours)
    assert (report.cause, report.module) == expected, report


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("port_reads", ["before", "after", "twice the weight"])
@pytest.mark.parametrize("torch_reads", ["before", "after"])
@pytest.mark.parametrize("through_a_module", [True, False])
def test_a_weight_that_is_read_on_the_other_side_of_an_update(port_reads, torch_reads, through_a_module):
    def theirs():
        torch.manual_seed(0)
        run = {"model": nn.Linear(4, 3), "probe": nn.Linear(4, 2).requires_grad_(False)}
        run["optimizer"] = torch.optim.AdamW(run["model"].parameters(), lr=0.1)
        yield run
        rows = {"before": run["model"].weight.detach().clone()}
        run["model"](torch.tensor(X[0])).sin().mean().backward()
        run["optimizer"].step()
        rows["after"] = run["model"].weight.detach()
        read = rows[torch_reads][1:]
        probed = run["probe"](read) if through_a_module else read
        yield run | {"score": probed.cos().mean()}

    def ours(start):
        params, opt, state = interop.from_torch(start["model"], start["optimizer"])
        probe = {name: weight.numpy() for name, weight in start["probe"].named_parameters()}
        yield {"model": params, "probe": probe, "optimizer": (params, opt, state)}
        rows = {"before": params["weight"], "twice the weight": 2 * params["weight"]}
        params, state = opt.step(params, fo.grad(lambda p: jnp.sin(dense(p, X[0])).mean())(params), state)
        read = (rows | {"after": params["weight"]})[port_reads][1:]
        score = jnp.cos(dense(probe, read) if through_a_module else read).mean()
        yield {"model": params, "probe": probe, "optimizer": (params, opt, state), "score": score}

    report = testing.compare_loops(theirs, ours)
    assert report.ok == (port_reads == torch_reads) and report.module is None, report
    assert (report.cause == "order") == ({port_reads, torch_reads} == {"before", "after"}), report


def accumulating_loop(make_optimizer, clip):
    """The mean over all tokens, in two micro-batches that have five and two of them."""
    torch.manual_seed(0)
    model = make_mlp()
    optimizer = make_optimizer(model.parameters())
    yield {"model": model, "optimizer": optimizer}
    total = 0
    for x, mask in zip(torch.tensor(X), torch.tensor(MASKS), strict=True):
        loss = (model(x)[:, 0].exp() * mask).sum() / MASKS.sum()
        loss.backward()
        total += loss.detach()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    yield {"model": model, "optimizer": optimizer, "loss": total}


@pytest.mark.sample(every=5)
@pytest.mark.parametrize("slip", ["mean of means", "sum of means", "gradient alone", "sum", "loss", None])
@pytest.mark.parametrize("clip", [0.1, None])
@pytest.mark.parametrize("make_optimizer", [torch.optim.AdamW, functools.partial(torch.optim.SGD, lr=0.1)])
def test_micro_batches_with_other_weights_are_named(slip, clip, make_optimizer):
    shares = MASKS.sum(1) / MASKS.sum()
    wrong = {"mean of means": None, "gradient alone": None, "sum of means": np.ones(2), "sum": 2 * shares}

    def loss(params, batch):
        x, mask = batch
        terms = (jnp.cosh if slip == "loss" else jnp.exp)(mlp(params, x)[:, 0])
        return (terms * mask).sum() / mask.sum()

    def ours(start):
        params, opt, state = interop.from_torch(start["model"], start["optimizer"], max_grad_norm=clip)
        yield {"model": params, "optimizer": (params, opt, state)}
        value, grads = fo.microbatched(loss)(params, (X, MASKS), weights=wrong.get(slip, shares))
        if slip == "gradient alone":
            value, _ = fo.microbatched(loss)(params, (X, MASKS), weights=shares)
        params, state = opt.step(params, grads, state)
        yield {"model": params, "optimizer": (params, opt, state), "loss": value}

    report = testing.compare_loops(functools.partial(accumulating_loop, make_optimizer, clip), ours)
    expected = {None: None, "loss": "forward"}.get(slip, "accumulation")
    assert (report.cause, report.module) == (expected, None), report


@pytest.mark.parametrize(
    ("slip", "cause"), [("detach", "backward"), ("momentum", "unknown"), ("rate", "hyperparameters")]
)
def test_a_wrong_gradient_is_named_under_an_optax_sgd_that_has_no_state(slip, cause):
    def theirs():
        torch.manual_seed(0)
        model = nn.Linear(4, 3)
        run = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
        yield run
        for x in torch.tensor(X):
            model.zero_grad()
            (model(x).sin() * model(x).detach()).mean().backward()
            run["optimizer"].step()
            yield run

    def loss(params, x):
        y = dense(params, x)
        return (jnp.sin(y) * (y if slip == "detach" else jax.lax.stop_gradient(y))).mean()

    def ours(start):
        opt = optax.sgd(0.2 if slip == "rate" else 0.1, momentum=0.9 if slip == "momentum" else None)
        params, *_ = interop.from_torch(start["model"], start["optimizer"])
        state = opt.init(params)
        yield {"model": params, "optimizer": (params, opt, state)}
        for x in X:
            updates, state = opt.update(jax.grad(loss)(params, x), state)
            params = optax.apply_updates(params, updates)
            yield {"model": params, "optimizer": (params, opt, state)}

    report = testing.compare_loops(theirs, ours)
    assert report.cause == cause, report


def test_another_rate_is_not_taken_for_another_decay():
    """The rate is so high that the step turns the signs of some weights on one side alone."""

    def theirs():
        torch.manual_seed(0)
        model = make_mlp()
        run = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.3, weight_decay=0.1)}
        yield run
        for x in torch.tensor(X):
            model.zero_grad()
            model(x).sin().mean().backward()
            run["optimizer"].step()
            yield run

    def ours(start):
        opt = optax.adamw(optax.piecewise_constant_schedule(0.3, {1: 0.5}), weight_decay=0.1)
        params, *_ = interop.from_torch(start["model"], start["optimizer"])
        state = opt.init(params)
        yield {"model": params, "optimizer": (params, opt, state)}
        for x in X:
            grads = jax.grad(lambda params, x: jnp.sin(mlp(params, x)).mean())(params, x)
            updates, state = opt.update(grads, state, params)
            params = optax.apply_updates(params, updates)
            yield {"model": params, "optimizer": (params, opt, state)}

    report = testing.compare_loops(theirs, ours)
    rate = re.search(r"as if lr were (\S+)", " ".join(report.message.split()))
    assert report.step == 2 and rate and float(rate[1]) == pytest.approx(0.15, 1e-3), report
