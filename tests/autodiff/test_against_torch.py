"""Live PyTorch says which gradients are None, and where a routed model ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functional_optim as fo
from tests.autodiff.programs import jax_loss, program
from tests.support import require

torch = require("torch")


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, offset):
        return torch.round(x + offset)

    @staticmethod
    def backward(ctx, g):
        return g, None


def in_torch(tree, p, h, route):
    def run(tree, h=h, shift=0):
        return in_torch(tree, p, h, route + shift)

    match tree:
        case ("h",):
            return h
        case ("param", name):
            return p[name]
        case ("add", x, y):
            return run(x) + run(y)
        case ("mul", x, y):
            return torch.sin(run(x)) * run(y)
        case ("then", x, y):
            return run(y, run(x))
        case ("switch", entry, *branches):
            return run(branches[route[entry] % len(branches)])
        case ("scan", length, reverse, use_outputs, x, y):
            carry, outputs = (h, p["a"]), []
            for i in reversed(range(length)) if reverse else range(length):
                outputs.append(run(y, carry[0], i))
                carry = (run(x, carry[1], i), carry[0])
            return carry[0] + sum(outputs) if use_outputs else carry[0]
        case ("fori", length, x):
            for i in range(length):
                h = run(x, h, i)
            return h
        case ("jit" | "remat", x):
            return run(x)
        case ("detach", x):
            return run(x).detach()
        case ("round", x):
            return torch.round(run(x))
        case ("zero", x):
            return run(x) * 0
        case ("compare", x):
            return (run(x) > 0) * h
        case ("quantize", x):
            return Quantize.apply(h, run(x))


@pytest.mark.parametrize("seed", range(16))
def test_generated_programs_leave_the_same_gradients_absent(seed):
    tree, params, routes = program(seed)
    gradients = jax.jit(lambda p, route: fo.densify(fo.grad(jax_loss(tree))(p, route), p))
    for route in routes:
        tensors = {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}
        loss = in_torch(tree, tensors, torch.ones(2, dtype=torch.float64), route).sum()
        if loss.requires_grad:
            loss.backward()
        dense, present = gradients(params, route)
        assert present == {name: tensor.grad is not None for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            np.testing.assert_allclose(dense[name], 0 if tensor.grad is None else tensor.grad, atol=1e-12)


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
