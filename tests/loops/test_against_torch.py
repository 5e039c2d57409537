"""Compiled loops against the Python loops that they port."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functional_optim as fo
from tests.support import require, torch_in_double

torch = require("torch")

RNG = np.random.default_rng(0)
PARAMS = {name: RNG.normal(size=3) for name in ("head0", "head1", "head2", "trunk")}
XS = RNG.normal(size=(12, 3, 3))


def tensors_of(params):
    return {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}


def torch_loss(p, x, task):
    return (torch.tanh(torch.tensor(x) * p["trunk"]) @ p[f"head{task}"] - 1) ** 2


def loss(p, x, task):
    heads = [lambda h, name=name: h @ p[name] for name in sorted(p) if name.startswith("head")]
    return (lax.switch(task, heads, jnp.tanh(x * p["trunk"])) - 1) ** 2


def assert_same(opt, params, state, reference, tensors):
    for name, tensor in tensors.items():
        np.testing.assert_allclose(params[name], tensor.detach(), rtol=0, atol=1e-12, err_msg=name)
    expected = {name: int(reference.state[tensor].get("step", 0)) for name, tensor in tensors.items()}
    assert opt.step_counts(params, state) == expected


def test_weighted_accumulation_over_micro_batches():
    tasks, tokens = RNG.choice(3, (12, 3), p=[0.7, 0.2, 0.1]), RNG.integers(1, 100, (12, 3))
    weights = tokens / tokens.sum(axis=1, keepdims=True)
    tensors = tensors_of(PARAMS)
    reference = torch.optim.AdamW(tensors.values(), lr=0.05)
    for window in zip(XS, tasks, weights, strict=True):
        for x, task, weight in zip(*window, strict=True):
            (torch_loss(tensors, x, task) * weight).backward()
        reference.step()
        reference.zero_grad()

    opt = fo.adamw(lr=0.05)

    def step(carry, window):
        def add(grads, batch):
            return fo.accumulate(grads, fo.grad(loss)(carry[0], *batch[:2]), weight=batch[2]), None

        return opt.step(carry[0], lax.scan(add, fo.absent_like(carry[0]), window)[0], carry[1]), None

    (params, state), _ = lax.scan(step, (PARAMS, opt.init(PARAMS)), (XS, tasks, weights))
    assert_same(opt, params, state, reference, tensors)
    assert 0 < state.steps.min() < 12


def test_unfreezing_at_a_given_step_compiles_once():
    tensors = tensors_of(PARAMS)
    reference = torch.optim.AdamW(tensors.values(), lr=0.05)
    opt, traces = fo.adamw(lr=0.05), []

    @jax.jit
    def step(params, state, x, task):
        traces.append(1)
        return opt.step(
            params, fo.freeze(fo.grad(loss)(params, x, task), "trunk", when=state.count < 5), state
        )

    params, state = PARAMS, opt.init(PARAMS)
    for count, x in enumerate(XS[:, 0]):
        tensors["trunk"].requires_grad_(count >= 5)
        torch_loss(tensors, x, count % 2).backward()
        reference.step()
        reference.zero_grad()
        params, state = step(params, state, x, count % 2)
    assert_same(opt, params, state, reference, tensors)
    assert len(traces) == 1


@pytest.mark.parametrize("name", ["AdamW", "NAdam"])
def test_adding_a_parameter_in_mid_run(name):
    params = {key: value for key, value in PARAMS.items() if key != "head2"}
    tensors = tensors_of(params)
    reference = getattr(torch.optim, name)(tensors.values(), lr=0.05)
    make = getattr(fo, name.lower())
    opt = make(lr=0.05)
    state = opt.init(params)
    step = jax.jit(lambda opt, params, state, *batch: opt.step(params, fo.grad(loss)(params, *batch), state))
    with torch_in_double():
        for count, x in enumerate(XS[:, 0]):
            if count == 5:  # the newcomer lands in the middle of the flattening order
                tensors |= tensors_of({"head2": PARAMS["head2"]})
                reference.add_param_group({"params": [tensors["head2"]], "lr": 0.2})
                opt = make(lr=0.05, groups=[fo.Group("head2", lr=0.2)])
                grown = {**params, "head2": PARAMS["head2"]}
                params, state = grown, opt.extend(state, params, grown)
            task = count % (len(params) - 1)
            torch_loss(tensors, x, task).backward()
            reference.step()
            reference.zero_grad()
            params, state = step(opt, params, state, x, task)
    assert_same(opt, params, state, reference, tensors)


def test_stacked_experts_each_keep_their_own_count():
    experts = {"w": RNG.normal(size=(4, 3)), "b": RNG.normal(size=4)}
    routes = RNG.choice(4, (12, 3), p=[0.6, 0.3, 0.1, 0.0])
    modules = [tensors_of({name: value[i] for name, value in experts.items()}) for i in range(4)]
    reference = torch.optim.AdamW([tensor for module in modules for tensor in module.values()], lr=0.05)
    for tokens, route in zip(torch.tensor(XS), routes, strict=True):
        sum(
            (x @ modules[i]["w"] + modules[i]["b"]) ** 2 for x, i in zip(tokens, route, strict=True)
        ).backward()
        reference.step()
        reference.zero_grad()

    opt = fo.adamw(lr=0.05)

    def step(carry, batch):
        (experts, state), (tokens, route) = carry, batch
        grads = fo.grad(lambda p: (((tokens * p["w"][route]).sum(1) + p["b"][route]) ** 2).sum())(experts)
        used = jnp.zeros(4, bool).at[route].set(True)
        return jax.vmap(opt.step)(experts, jax.vmap(fo.mask)(grads, used), state), None

    result, _ = lax.scan(step, (experts, jax.vmap(opt.init)(experts)), (XS, routes))
    for i, module in enumerate(modules):
        assert_same(opt, *jax.tree.map(lambda x, i=i: x[i], result), reference, module)
    assert len(set(result[1].steps[:, 0].tolist())) == 4
