"""Inputs that have gone wrong in other optimizers. Each value is checked here and in PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from tests.support import require

torch = require("torch")


def both(name, grads, start=1.0, lrs=None, **options):
    """Steps one element beside another that always has a gradient, and returns its value in each library."""
    lrs = lrs or [0.1] * len(grads)
    tensors = [torch.tensor(np.asarray(start)) for _ in range(2)]
    theirs = getattr(torch.optim, name)(tensors, lr=0.1, **options)
    opt = getattr(fo, name.lower())(lr=lambda count: jnp.array(lrs)[count], **options)
    params = [jnp.asarray(start)] * 2
    state = opt.init(params)
    for grad, lr in zip(grads, lrs, strict=True):
        pair = [None if grad is None else np.asarray(grad, params[0].dtype), np.ones_like(start)]
        for tensor, value in zip(tensors, pair, strict=True):
            tensor.grad = None if value is None else torch.tensor(value)
        theirs.param_groups[0]["lr"] = lr
        theirs.step()
        params, state = opt.step(params, pair, state)
    return params[0].item(), tensors[0].item()


@pytest.mark.parametrize(
    ("name", "options", "grads", "expected"),
    [
        ("Adam", {}, [1, None, None], 0.9),
        ("Adam", {}, [1, 0, 0], 0.781198),
        ("SGD", {"momentum": 0.9}, [1, None], 0.9),
        ("SGD", {"momentum": 0.9}, [1, 0], 0.81),
        ("AdamW", {}, [0], 0.999),
        ("AdamW", {}, [None], 1.0),
        ("Adam", {}, [None] * 999 + [1], 0.9),
        ("Adam", {"amsgrad": True}, [1, 0, 0, 0, 0], 0.703130),
        ("Adam", {"weight_decay": 0.1}, [0], 0.9),
        ("AdamW", {"weight_decay": 0.1}, [0], 0.99),
        ("RMSprop", {"eps": 0.01}, [0.1], 0.5),
        ("RMSprop", {"momentum": 0.9, "lrs": [0.1, 0.01]}, [1, 1], -0.160888),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}, [None, 1, 1], 0.76),
        ("Adam", {"start": 1 + 1j}, [3 + 4j], 0.9 + 0.9j),
        (
            "Rprop",
            {"lrs": [0.5, 0.2, 0.01]},
            [None, 1, 1],
            0.56,
        ),  # the first gradient's lr seeds the step size
    ],
)
def test_value(name, options, grads, expected):
    ours, theirs = both(name, grads, **options)
    assert ours == pytest.approx(theirs, abs=1e-12)
    assert ours == pytest.approx(expected, abs=1e-6)


def test_asgd_sees_a_new_learning_rate_one_step_late():
    ours, theirs = both("ASGD", [None, 1, 1, 1], lrs=[1.0, 0.5, 0.25, 0.125], lambd=0.0)
    assert ours == theirs == 1 - 0.5 - 0.5 - 0.25


@pytest.mark.usual_compiler
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize(("grad", "expected"), [(0.0, 1.0), (1e-3, 0.999023)])
def test_float16_adam_stays_finite_like_torchs_fused_path(grad, expected, fused):
    tensor = torch.ones(1, dtype=torch.float16)
    tensor.grad = torch.full_like(tensor, grad)
    torch.optim.Adam([tensor], fused=True).step()
    opt, param = fo.adam(fused=fused), jnp.ones(1, jnp.float16)
    param, _ = opt.step(param, jnp.full_like(param, grad), opt.init(param))
    assert param.item() == tensor.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.usual_compiler
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_float32_is_as_near_to_float64_as_torchs_float32(name, fused, x32):
    rng = np.random.default_rng(0)
    start, grads = rng.standard_normal(1024, np.float32), rng.standard_normal((1000, 1024), np.float32)

    def in_torch(dtype):
        tensor = torch.tensor(start, dtype=dtype)
        opt = getattr(torch.optim, name)([tensor])
        for grad in grads:
            tensor.grad = torch.tensor(grad, dtype=dtype)
            opt.step()
        return tensor.numpy()

    opt = getattr(fo, name.lower())(fused=fused)
    (ours, _), _ = jax.lax.scan(lambda c, g: (opt.step(c[0], g, c[1]), None), (start, opt.init(start)), grads)
    exact = in_torch(torch.float64)
    assert np.abs(np.asarray(ours) - exact).max() <= 2 * np.abs(in_torch(torch.float32) - exact).max()
