"""Live PyTorch says which gradients are None, and where a routed model ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functional_optim as fo
from tests.autodiff.checking import check_program
from tests.autodiff.torch_twin import torch_presence
from tests.support import require

torch = require("torch")


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("seed", range(15))
def test_a_generated_loss_has_the_presence_of_torch(seed):
    check_program(seed, twin=torch_presence)


def test_a_routed_model_in_one_scan_ends_where_the_python_if_ends():
    rng = np.random.default_rng(0)
    shapes = {"trunk": (4, 6), "wide": (6, 6), "narrow": (6,), "head0": (6,), "head1": (6,), "head2": (6,)}
    params = {name: rng.normal(size=shape) / 2 for name, shape in shapes.items()}
    xs, ys = rng.normal(size=(300, 8, 4)), rng.normal(size=(300, 8))
    tasks = rng.choice(3, 300, p=[0.7, 0.25, 0.05])

    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}
    reference = torch.optim.AdamW(tensors.values(), lr=0.01, weight_decay=0.1)
    for x, y, task in zip(torch.tensor(xs), torch.tensor(ys), tasks, strict=True):
        h = torch.tanh(x @ tensors["trunk"])
        h = torch.tanh(h @ tensors["wide"]) if h.mean() > 0 else h * tensors["narrow"]
        ((h @ tensors[f"head{task}"] - y) ** 2).mean().backward()
        reference.step()
        reference.zero_grad()

    def loss(p, x, y, task):
        h = jnp.tanh(x @ p["trunk"])
        h = lax.cond(h.mean() > 0, lambda: jnp.tanh(h @ p["wide"]), lambda: h * p["narrow"])
        return ((lax.switch(task, [lambda i=i: h @ p[f"head{i}"] for i in range(3)]) - y) ** 2).mean()

    opt = fo.adamw(lr=0.01, weight_decay=0.1)

    def distance(transform):
        def step(carry, batch):
            return opt.step(carry[0], transform(loss)(carry[0], *batch), carry[1]), None

        (final, state), _ = lax.scan(step, (params, opt.init(params)), (xs, ys, tasks))
        apart = max(np.abs(final[name] - tensors[name].detach().numpy()).max() for name in params)
        return apart, opt.step_counts(final, state)

    apart, counts = distance(fo.grad)
    assert apart < 1e-9
    assert counts == {name: int(reference.state[tensor]["step"]) for name, tensor in tensors.items()}
    assert distance(jax.grad)[0] > 1e-2


def in_an_embedding(ids, **options):
    return lambda t: torch.nn.functional.embedding(torch.tensor(ids), t, sparse=True, **options)


IDS = np.array([[5, 0, 5], [2, 7, 0]])
LOOKUPS = {
    "repeats": (lambda t: t[IDS], in_an_embedding(IDS)),
    "a row whose gradient is zero": (
        lambda t: t[IDS] * (IDS != 7)[..., None],
        lambda t: in_an_embedding(IDS)(t) * torch.tensor(IDS != 7)[..., None],
    ),
    "in a loop": (
        lambda t: lax.map(lambda ids: jnp.take(t, ids, axis=0), IDS),
        lambda t: torch.stack([in_an_embedding(ids)(t) for ids in IDS]),
    ),
    "padding_idx": (
        lambda t: t.at[jnp.where(IDS == 0, len(t), IDS)].get(mode="fill", fill_value=0),
        in_an_embedding(IDS, padding_idx=0),
    ),
    "tied": (lambda t: t[IDS] @ t.T, lambda t: in_an_embedding(IDS)(t) @ t.T),
}


@pytest.mark.parametrize(("ours", "theirs"), LOOKUPS.values(), ids=LOOKUPS)
def test_rows_are_those_of_a_sparse_tensor(ours, theirs):
    table = np.random.default_rng(0).normal(size=(9, 2)) * (np.arange(9) > 0)[:, None]
    tensor = torch.tensor(table, requires_grad=True)
    torch.sin(theirs(tensor)).sum().backward()
    grad = jax.jit(fo.grad(lambda t: jnp.sin(ours(t)).sum(), sparse="*"))(table)
    assert isinstance(grad, fo.Rows) == tensor.grad.is_sparse
    if tensor.grad.is_sparse:
        assert sorted(set(grad.indices.tolist()) - {-1}) == tensor.grad.coalesce().indices()[0].tolist()
    np.testing.assert_allclose(fo.densify(grad, table)[0], tensor.grad.to_dense(), atol=1e-12)


def test_tokens_routed_through_ragged_dot_train_a_stack_as_a_module_list():
    rng = np.random.default_rng(0)
    stack, xs = rng.normal(size=(4, 3, 3)), rng.normal(size=(12, 5, 3))
    sizes = rng.multinomial(5, [0.6, 0.25, 0.1, 0.05], 12).astype(np.int32)

    experts = [torch.tensor(matrix, requires_grad=True) for matrix in stack]
    reference = torch.optim.AdamW(experts, lr=0.1)
    for x, counts in zip(torch.tensor(xs), sizes, strict=True):
        groups = zip(x.split(counts.tolist()), experts, strict=True)
        torch.cat([tokens @ expert for tokens, expert in groups if len(tokens)]).sin().sum().backward()
        reference.step()
        reference.zero_grad()

    opt = fo.adamw(lr=0.1, stacked={"experts": 0})
    grad = fo.grad(lambda p, x, n: jnp.sin(lax.ragged_dot(x, p["experts"], n)).sum(), sparse="experts")
    params = {"experts": jnp.asarray(stack)}
    step = lambda carry, batch: (opt.step(carry[0], grad(carry[0], *batch), carry[1]), None)  # noqa: E731
    (params, _), _ = lax.scan(step, (params, opt.init(params)), (xs, sizes))
    np.testing.assert_allclose(params["experts"], torch.stack(experts).detach(), atol=1e-12)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_the_sign_of_copysign_gets_zeros_and_the_odds_of_a_boolean_draw_get_none(wrap):
    values = {"size": [1.0, -2.0], "sign": [-3.0, 4.0], "odds": [1.0, 1.0]}
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}
    (
        torch.copysign(tensors["size"], tensors["sign"]) * torch.bernoulli(tensors["odds"]).bool()
    ).sum().backward()

    def loss(p):
        return (jnp.copysign(p["size"], p["sign"]) * jax.random.bernoulli(jax.random.key(0), p["odds"])).sum()

    grads = fo.grad(wrap(loss))({name: jnp.array(value) for name, value in values.items()})
    assert grads["odds"] is None and tensors["odds"].grad is None
    for name in ("size", "sign"):
        np.testing.assert_array_equal(grads[name], tensors[name].grad)
