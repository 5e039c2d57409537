"""A port that scans its blocks, takes micro-batches, clips, and is sharded over a mesh, all at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop, testing
from tests.support import require

torch = require("torch")
nn = torch.nn

DATA = np.random.default_rng(0).normal(size=(2, 2, 12, 4))  # steps, micro-batches, examples, width


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(4, 1e-5, False)
        self.mlp = nn.Sequential(nn.Linear(4, 8, False), nn.SiLU(), nn.Linear(8, 4, False))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def compare(slip, precision, axis_type, torch_passes=2, port_passes=2):
    data = DATA.astype(precision)
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    max_norm = 100.0 if slip == "sum" else 0.01  # clipping would hide the sum

    def theirs():
        torch.manual_seed(0)
        model = nn.ModuleDict({"blocks": nn.Sequential(Block(), Block())}).to(getattr(torch, precision))
        optimizer = torch.optim.AdamW(model.parameters())
        yield {"model": model, "optimizer": optimizer}
        for batch in torch.tensor(data):
            optimizer.zero_grad()
            total = 0
            for x in batch.reshape(torch_passes, -1, 4):
                loss = model["blocks"](x).sin().mean() / torch_passes
                loss.backward()
                total += loss.detach()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            yield {"loss": total, "model": model, "optimizer": optimizer}

    def block(x, inputs):
        weights, is_last = inputs
        normed = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)
        hidden = normed @ weights["0"]["weight"].T
        active = jax.lax.cond(is_last & (slip == "activation"), jax.nn.gelu, jax.nn.silu, hidden)
        kept = jnp.where(is_last & (slip == "residual"), normed, x)
        return kept + active @ weights["2"]["weight"].T, None

    def loss_of(params, x):
        x, _ = jax.lax.scan(block, x, (params["blocks"]["mlp"], jnp.array([False, True])))
        return jnp.sin(x).mean()

    opt = fo.adamw(max_grad_norm=2 * max_norm if slip == "threshold" else max_norm)

    @jax.jit
    def step(params, state, batch):
        if slip == "sum":
            total, grads = fo.microbatched(loss_of)(params, batch, weights=jnp.ones(port_passes))
            loss = total / port_passes
        else:
            loss, grads = fo.microbatched(loss_of)(params, batch)
        return *opt.step(params, grads, state), loss

    def ours(start):
        mlp = {
            "0": {"weight": np.zeros((2, 8, 4), precision)},
            "2": {"weight": np.zeros((2, 4, 8), precision)},
        }
        params = interop.Layout({"blocks": {"mlp": mlp}}).read(start["model"])
        params = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
        state = opt.init(params)
        yield {"model": params, "optimizer": (params, opt, state)}
        for batch in data:
            batch = batch.reshape(port_passes, -1, 4)
            batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P(None, "data")))
            params, state, loss = step(params, state, batch)
            yield {"loss": loss, "model": params, "optimizer": (params, opt, state)}

    with jax.enable_x64(precision == "float64"), jax.set_mesh(mesh):
        return testing.compare_loops(theirs, ours)


AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit


@pytest.mark.parametrize(("precision", "axis_type"), [("float32", AUTO), ("float64", EXPLICIT)])
def test_the_right_port_passes(precision, axis_type):
    compare(None, precision, axis_type).check()


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(
    ("slip", "axis_type", "passes", "cause", "module"),
    [
        ("activation", AUTO, (2, 2), "forward", "model.blocks.1.mlp.1"),
        ("residual", EXPLICIT, (1, 2), "forward", "model.blocks.1"),
        ("threshold", AUTO, (2, 1), "clipping", None),
        ("sum", EXPLICIT, (2, 2), "accumulation", None),
        ("residual", AUTO, (2, 2), "forward", "model.blocks.1"),
    ],
)
def test_a_slip_is_named(slip, axis_type, passes, cause, module):
    report = compare(slip, "float32", axis_type, *passes)
    assert (report.step, report.cause, report.module) == (1, cause, module), str(report)
