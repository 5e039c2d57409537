"""Slips that move the same numbers in the same way, and so could be taken for one another."""

import copy
import functools
import pathlib
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functional_optim as fo
from functional_optim import testing
from functional_optim.testing.causes import Cause
from functional_optim.testing.coverage import Subject
from functional_optim.testing.snapshot import Kind
from tests.support import require

torch = require("torch")
nn = torch.nn
pytestmark = pytest.mark.usefixtures("x32")

BATCHES = np.random.default_rng(0).normal(size=(4, 5, 3))
ADAM = functools.partial(torch.optim.Adam, lr=0.01)
SGD = functools.partial(torch.optim.SGD, lr=0.1)
MOMENTUM = functools.partial(SGD, momentum=0.9, weight_decay=0.01)


def arrays_of(model):
    return {name: jnp.array(weight.detach().numpy()) for name, weight in model.named_parameters()}


def linear(params, x):
    return x @ params["weight"].T + params["bias"]


def torch_loss(model, x):
    return (model(x) - 3).square().mean()


def jax_loss(params, x):
    return jnp.mean((linear(params, x) - 3) ** 2)


def compare_loops(make_optimizer, opt, passes=1, max_norm=None, warm_up=False, change=lambda grads: grads):
    """torch steps after every `passes` batches. The port's optimizer gets `change` of each gradient."""
    dtype = "float64" if jax.enable_x64.value else "float32"
    batches = BATCHES.astype(dtype)

    def theirs():
        torch.manual_seed(0)
        model = nn.Linear(3, 2).to(getattr(torch, dtype))
        optimizer = make_optimizer(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: count / 4 if warm_up else 1)
        yield {"model": model, "optimizer": optimizer}
        for number, x in enumerate(batches, start=1):
            (torch_loss(model, torch.tensor(x)) / passes).backward()
            if number % passes == 0:
                if max_norm:
                    nn.utils.clip_grad_norm_(model.parameters(), max_norm)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            yield {"model": model, "optimizer": optimizer}

    @jax.jit
    def step(params, state, x):
        updates, state = opt.update(change(jax.grad(jax_loss)(params, x)), state, params)
        return optax.apply_updates(params, updates), state

    def ours(start):
        params = arrays_of(start["model"])
        state = opt.init(params)
        yield {"model": params, "optimizer": (params, opt, state)}
        for x in batches:
            params, state = step(params, state, x)
            yield {"model": params, "optimizer": (params, opt, state)}

    return testing.compare_loops(theirs, ours)


def summing(opt):
    return optax.MultiSteps(opt, 2, use_grad_mean=False)


def clipped(opt, max_norm):
    return optax.chain(optax.clip_by_global_norm(max_norm), opt)


def doubled(grads):
    return jax.tree.map(lambda grad: 2 * grad, grads)


def with_other_bias(grads):
    return grads | {"bias": grads["bias"] * jnp.array([1, 3])}


@pytest.mark.parametrize(
    ("theirs", "ours", "loop", "cause"),
    [
        (ADAM, summing(optax.adam(0.01)), {"passes": 2}, "accumulation"),
        (SGD, summing(optax.sgd(0.1)), {"passes": 2}, "accumulation"),
        (ADAM, summing(clipped(optax.adam(0.01), 6)), {"passes": 2, "max_norm": 6}, "accumulation"),
        (ADAM, optax.MultiSteps(optax.adam(0.01), 2), {"passes": 2, "max_norm": 1}, "clipping"),
        (MOMENTUM, fo.sgd(0.1, momentum=0.9, weight_decay=0.01, max_grad_norm=1), {}, "clipping"),
        (SGD, clipped(optax.sgd(0.1), 0.5), {"max_norm": 1}, "clipping"),
        (SGD, optax.sgd(0.1), {"change": doubled}, "scale"),
        (SGD, optax.sgd(0.1), {"change": lambda grads: grads | {"bias": 2 * grads["bias"]}}, "scale"),
        (SGD, optax.sgd(0.2), {}, "hyperparameters"),
        (torch.optim.RMSprop, fo.rmsprop(), {"change": doubled}, "scale"),
        (ADAM, clipped(optax.adam(0.01), 1), {"max_norm": 1, "change": with_other_bias}, "backward"),
    ],
)
def test_a_factor_on_the_gradient_is_traced_to_its_source(theirs, ours, loop, cause):
    report = compare_loops(theirs, ours, **loop)
    assert (report.step, report.cause) == (loop.get("passes", 1), cause), str(report)


@pytest.mark.parametrize(
    ("opt", "cause"),
    [
        (optax.sgd(0.1), "clipping"),
        (fo.sgd(0.1), "clipping"),
        (clipped(optax.sgd(0.2), 1), "hyperparameters"),
    ],
)
def test_compare_tells_clipping_from_another_rate(opt, cause):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    report = testing.compare(
        *(model, SGD(model.parameters()), torch_loss, jax_loss, opt, BATCHES[:1]),
        before_step=lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1),
    )
    assert report.cause == cause, str(report)


def test_a_warm_up_from_zero_that_is_one_step_ahead():
    report = compare_loops(ADAM, optax.adam(lambda count: 0.01 * (count + 1) / 4), warm_up=True)
    assert (report.step, report.cause) == (1, "hyperparameters")
    assert "lr acts as 0.0025; torch has 0." in report.message


@pytest.mark.parametrize(
    ("opt", "cause", "text"),
    [
        (optax.MultiSteps(optax.adam(0.01), 2), "precision", "'acc_grads' in float32"),
        (optax.MultiSteps(optax.adam(0.02), 2), "hyperparameters", "as if lr were 0.02"),
        (summing(optax.adam(0.01)), "accumulation", "2 backward passes"),
    ],
)
def test_a_float32_sum_in_a_float64_run_is_named_and_hides_no_other_cause(opt, cause, text):
    with jax.enable_x64(True):
        report = compare_loops(ADAM, opt, passes=2)
    assert (report.step, report.cause) == (2, cause) and text in report.message, str(report)


def test_moments_in_half_precision_are_not_taken_for_a_wrong_gradient():
    assert compare_loops(ADAM, fo.adam(0.01, moment_dtype=jnp.bfloat16)).cause == "precision"


def adagrad(eps):
    return optax.adagrad(0.01, initial_accumulator_value=0, eps=eps)


@pytest.mark.parametrize(
    ("theirs", "ours", "text"),
    [
        (torch.optim.Adagrad, adagrad(1e-20), None),  # optax adds it under the root
        (torch.optim.Adagrad, adagrad(1e-10), "acts as 1e+05 times torch's"),
        (torch.optim.Adagrad, adagrad(0), "eps differs"),
        (torch.optim.RMSprop, optax.rmsprop(0.01, 0.99, eps=1e-9, eps_in_sqrt=False), "acts as 0.1 times"),
        (functools.partial(ADAM, eps=1e-15), optax.adam(0.01, eps=1e-12), "acts as 1e+03 times"),
    ],
)
def test_any_optimizers_epsilon_is_compared_however_small_it_is(theirs, ours, text):
    report = compare_loops(theirs, ours)
    if text is None:
        report.check()
    else:
        assert (report.step, report.cause) == (1, "hyperparameters") and text in report.message, str(report)


def test_a_factor_for_which_the_loop_makes_up_is_not_taken_for_an_epsilon():
    opt = optax.chain(optax.scale(0.5), optax.adam(0.01, eps=1e-5))
    compare_loops(functools.partial(ADAM, eps=1e-5), opt, change=doubled).check()


def compare_actors(critic=0, critic_rate=0.01, delay=True, averages_always=False):
    """Two critics train in each step. In the second, an actor trains on one of them, and a target moves."""
    inputs = BATCHES[:2].astype("float32")

    def theirs():
        torch.manual_seed(0)
        actor, critics = nn.Linear(3, 3), nn.ModuleList(nn.Linear(3, 2) for _ in range(2))
        for_actor, for_critics = ADAM(actor.parameters()), ADAM(critics.parameters())
        target = copy.deepcopy(critics)
        run = {"actor": actor, "critics": critics, "target": target}
        run |= {"for_actor": for_actor, "for_critics": for_critics}
        yield run
        for number, x in enumerate(torch.tensor(inputs)):
            sum(torch_loss(each, x) for each in critics).backward()
            for_critics.step()
            if number:
                torch_loss(critics[0], actor(x)).backward()
                for_actor.step()
                for old, new in zip(target.parameters(), critics.parameters(), strict=True):
                    old.data.lerp_(new.data, 0.1)
            for_critics.zero_grad()
            yield run

    def ours(start):
        actor, critics = arrays_of(start["actor"]), list(map(arrays_of, start["critics"]))
        for_actor = optax.adam(0.01)
        for_critics = optax.adam(lambda count: jnp.where(count, critic_rate, 0.01))
        target, actor_state, critics_state = critics, for_actor.init(actor), for_critics.init(critics)

        def run():
            return {
                **{"actor": actor, "critics": critics, "target": target},
                "for_actor": (actor, for_actor, actor_state),
                "for_critics": (critics, for_critics, critics_state),
            }

        yield run()
        for number, x in enumerate(inputs):
            critics, critics_state = train(for_critics, critics_loss, critics, critics_state, x)
            if number or not delay:
                actor, actor_state = train(for_actor, actor_loss, actor, actor_state, critics[critic], x)
            if number or averages_always:
                target = optax.incremental_update(critics, target, 0.1)
            yield run()

    return testing.compare_loops(theirs, ours)


def critics_loss(critics, x):
    return sum(jax_loss(each, x) for each in critics)


def actor_loss(actor, critic, x):
    return jax_loss(critic, linear(actor, x))


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(opt, loss, params, state, *inputs):
    updates, state = opt.update(jax.grad(loss)(params, *inputs), state)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize(
    ("slip", "expected"),
    [
        ({}, (None, None, None)),
        ({"critic": 1}, (2, "swap", "critics.0")),
        ({"critic_rate": 0.02}, (2, "hyperparameters", None)),  # which also changes the actor's gradient
        ({"delay": False}, (1, "order", None)),
        ({"averages_always": True}, (1, "average", None)),
    ],
)
def test_slips_among_several_models(slip, expected):
    report = compare_actors(**slip)
    assert (report.step, report.cause, report.module) == expected, str(report)


def test_the_guide_lists_each_kind_and_cause():
    guide = (pathlib.Path(__file__).parents[2] / "docs/testing.md").read_text()
    names = [*typing.get_args(Kind), *typing.get_args(Cause), *typing.get_args(Subject)]
    assert [name for name in names if f"\n| `{name}` |" not in guide] == []


@pytest.mark.parametrize(("weight", "cause"), [(1.0, "scale"), (0.25, "scale"), (0.7, "forward")])
def test_summed_losses_are_named_although_clipping_hides_their_factor(weight, cause):
    batches = np.float32(BATCHES[:2])

    def theirs():
        torch.manual_seed(0)
        model = nn.Linear(3, 2)
        optimizer = ADAM(model.parameters())
        yield {"model": model, "optimizer": optimizer}
        loss = sum(torch_loss(model, torch.tensor(x)) for x in batches) / 2
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        yield {"loss": loss, "model": model, "optimizer": optimizer}

    def ours(start):
        params, opt = arrays_of(start["model"]), fo.adam(0.01, max_grad_norm=0.1)
        yield {"model": params, "optimizer": (params, opt, opt.init(params))}
        loss, grads = fo.microbatched(jax_loss)(params, batches, weights=jnp.full(2, weight))
        params, state = opt.step(params, grads, opt.init(params))
        yield {"loss": loss, "model": params, "optimizer": (params, opt, state)}

    report = testing.compare_loops(theirs, ours)
    assert (report.step, report.kind, report.cause) == (1, "loss", cause)
