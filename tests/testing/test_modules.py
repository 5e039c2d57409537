"""`report.module` names the innermost module at fault, in a port that computes other values than torch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop, testing
from tests.support import require

torch = require("torch")
nn = torch.nn
BATCHES = [np.random.default_rng(0).normal(size=(2, 3, 4))]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(4, 12, bias=False), nn.Linear(4, 4, bias=False)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (2, 2)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention, self.unused = nn.RMSNorm(4, 1e-5, False), Attention(), nn.Tanh()

    def forward(self, x):
        self.unused(x)
        return x + self.attention(x=self.norm(x))


def jax_loss(params, x, slip):
    """It splits torch's fused layer, and scans. The slip is in the second block."""

    def block(x, weights, slip):
        normed = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + (1e-6 if slip == "epsilon" else 1e-5))
        q, k, v = (
            (normed @ part.T).reshape(-1, 3, 2, 2).swapaxes(1, 2)
            for part in jnp.split(weights["qkv"]["weight"], 3)
        )
        heads = jax.nn.softmax(q @ k.mT * (1 if slip == "scale" else 2**-0.5)) @ v
        merged = (heads if slip == "heads" else heads.swapaxes(1, 2)).reshape(x.shape)
        out = weights["out"]["weight"] * (1.01 if slip == "layer" else 1)
        out = jnp.roll(out, 1, 0) if slip == "rolled" else out
        return (normed if slip == "residual" else x) + merged @ out.T

    def layer(x, inputs):
        branches = [functools.partial(block, slip=own) for own in (None, slip)]
        return jax.lax.switch(inputs[1], branches, x, inputs[0]), None

    x = 2 * x if slip == "scaled input" else x
    x, _ = jax.lax.scan(layer, x, (params["blocks"]["attention"], jnp.arange(2)), reverse=slip == "reversed")
    return jnp.sin(x).mean() + (0.1 if slip == "loss" else 0)


SLIPS = [
    ("scale", "blocks.1.attention"),
    ("heads", "blocks.1.attention"),
    ("residual", "blocks.1"),
    ("epsilon", "blocks.1.norm"),
    ("loss", None),
    ("layer", "blocks.1.attention.out"),
    ("rolled", "blocks.1.attention.out"),
    ("reversed", "blocks"),
    ("scaled input", None),
]


def compare_blocks(loss, dtype=torch.float64):
    torch.manual_seed(0)
    model = nn.ModuleDict({"blocks": nn.Sequential(Block(), Block())}).to(dtype)
    like = {"qkv": {"weight": np.zeros((2, 12, 4))}, "out": {"weight": np.zeros((2, 4, 4))}}
    return testing.compare(
        *(model, torch.optim.SGD(model.parameters()), lambda model, x: model["blocks"](x).sin().mean()),
        *(loss, fo.sgd(), BATCHES),
        layout=interop.Layout({"blocks": {"attention": like}}),
    )


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(("slip", "module"), SLIPS)
def test_the_module_at_fault_is_named(slip, module):
    report = compare_blocks(functools.partial(jax_loss, slip=slip))
    assert (report.kind, report.module) == ("loss", module), report
    assert report.cause == "forward"


def on_devices(loss, check_vma=True):
    """The batch is split over one axis of the mesh, and repeated over the other."""
    mesh = jax.make_mesh((2, 2), ("copies", "data"), 2 * (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P(), check_vma=check_vma)
    def mean_loss(params, x):
        return jax.lax.pmean(loss(params, x), "data")

    return mean_loss


@pytest.mark.sample(every=5)
@pytest.mark.parametrize(("slip", "module"), SLIPS)
@pytest.mark.parametrize("check_vma", [True, False])
def test_the_module_is_named_inside_a_shard_map(slip, module, check_vma):
    report = compare_blocks(on_devices(functools.partial(jax_loss, slip=slip), check_vma))
    assert (report.cause, report.module) == ("forward", module), report


@pytest.mark.parametrize("slip", [None, pytest.param("epsilon", marks=pytest.mark.sweep)])
def test_an_epsilon_is_checked_inside_a_shard_map(slip, x32):
    report = compare_blocks(on_devices(functools.partial(jax_loss, slip=slip)), torch.float32)
    assert (report.ok, report.module) == ((False, "blocks.1.norm") if slip else (True, None)), report
    assert not report.unchecked


def test_no_layer_is_blamed_for_running_in_a_while_loop_inside_a_shard_map():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh()).requires_grad_(False)
    model.append(nn.Linear(4, 1, bias=False))

    def loss(params, x):
        def layer(carry):
            return jnp.sin(carry[0] @ params["0.weight"].T), False

        start = jax.lax.stop_gradient(x), True
        params = params | {"0.weight": jax.lax.stop_gradient(params["0.weight"])}
        hidden, _ = jax.lax.while_loop(lambda carry: carry[1], layer, start)
        return (hidden @ params["2.weight"].T).mean()

    run = model, torch.optim.SGD(model[2].parameters()), lambda model, x: model(x).mean()
    report = testing.compare(*run, on_devices(loss), fo.sgd(), BATCHES)
    assert (report.cause, report.module) == ("forward", None) and "while_loop" in report.message


def test_a_slip_behind_a_layer_of_zeros_is_named_and_one_in_the_backward_pass_is_not():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.GELU(), nn.Linear(4, 4, bias=False))

    def compare(activation):
        def loss(p, x):
            return jnp.sin(x + activation(x @ p["0.weight"].T) @ p["2.weight"].T).mean()

        run = model, torch.optim.SGD(model.parameters()), lambda model, x: (x + model(x)).sin().mean()
        report = testing.compare(*run, loss, fo.sgd(), BATCHES)
        return report.kind, report.module

    assert compare(lambda x: jax.nn.gelu(jax.lax.stop_gradient(x), False) + 0 * x) == ("gradient", None)
    nn.init.zeros_(model[2].weight)
    assert compare(jax.nn.gelu) == ("gradient", "1")


@pytest.mark.parametrize("slip", ["scaled input", "order of a concatenation"])
def test_a_right_layer_with_a_wrong_input_is_not_blamed(slip):
    class Merge(nn.Module):
        def __init__(self):
            super().__init__()
            self.out = nn.Conv1d(6, 2, 1, bias=False)

        def forward(self, x):
            return self.out(torch.cat([x.sin(), x.cos()], 1))

    def channels_last(params, x):
        parts = [jnp.sin(x.mT), jnp.cos(x.mT)]
        merged = (
            2 * jnp.concatenate(parts, -1) if slip == "scaled input" else jnp.concatenate(parts[::-1], -1)
        )
        return jnp.sin(merged @ params["0.out.weight"][..., 0].T).mean()

    torch.manual_seed(0)
    model = nn.Sequential(Merge())
    run = model, torch.optim.SGD(model.parameters()), lambda model, x: model(x).sin().mean()
    assert testing.compare(*run, channels_last, fo.sgd(), BATCHES).module == "0"


@pytest.mark.parametrize(("slip", "module"), [("halves", "0"), ("axis", "0.norm"), ("formula", "0.norm")])
def test_a_norm_that_gets_the_other_half_is_not_blamed(slip, module):
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.norm = nn.Linear(4, 6, bias=False), nn.RMSNorm(3, 1e-2, False)

        def forward(self, x):
            value, gate = self.up(x).chunk(2, -1)
            return value * self.norm(gate)

    def loss(params, x):
        value, gate = jnp.split(x @ params["0.up.weight"].T, 2, -1)[:: -1 if slip == "halves" else 1]
        size = jnp.mean(gate**2, -2 if slip == "axis" else -1, keepdims=True)
        root = jnp.sqrt(size) + 1e-2 if slip == "formula" else jnp.sqrt(size + 1e-2)
        return jnp.sin(value * (gate / root)).mean()

    torch.manual_seed(0)
    model = nn.Sequential(Gate())
    run = model, torch.optim.SGD(model.parameters()), lambda model, x: model(x).sin().mean()
    assert testing.compare(*run, loss, fo.sgd(), BATCHES).module == module


def test_the_search_survives_a_module_that_refuses_other_inputs_and_leaves_the_generator_alone():
    class Picky(nn.Sequential):
        def forward(self, x):
            assert abs(x.sum().item() - BATCHES[0].sum()) < 1e-3
            if not torch.is_grad_enabled():
                torch.rand(1)
            return super().forward(x)

    torch.manual_seed(0)
    model = Picky(nn.Linear(4, 4, bias=False), nn.Tanh())
    run = model, torch.optim.SGD(model.parameters()), lambda model, x: model(x).mean()
    generator = torch.get_rng_state()
    report = testing.compare(*run, lambda p, x: jnp.sin(x @ p["0.weight"].T).mean(), fo.sgd(), BATCHES)
    assert report.module == "1" and torch.equal(torch.get_rng_state(), generator)


class Parallel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.RMSNorm(4, 1e-5, False) for _ in range(2))
        self.mix, self.mlp = (nn.Linear(4, 4, bias=False) for _ in range(2))

    def forward(self, x):
        x = x + self.mix(self.first(x))
        return x + self.mlp(self.second(x))


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(
    ("slip", "module", "words"),
    [
        ("no middle block", "1", "does not run it here"),
        ("the first block twice", "", "runs '0' in the place of '1'"),
        ("no last block", "2", "does not run it here"),
        ("parallel", "0", "goes on with the output of '0.first'"),
        ("no norm", "0.second", "does not run it here"),
    ],
)
def test_a_module_that_the_port_goes_around_is_named(slip, module, words):
    def norm(x):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)

    def loss(params, x):
        blocks = {"no middle block": "02", "no last block": "01", "the first block twice": "002"}
        for block in blocks.get(slip, "012"):
            mixed = x + norm(x) @ params[f"{block}.mix.weight"].T
            normed = mixed if slip == "no norm" else norm(x if slip == "parallel" else mixed)
            x = mixed + normed @ params[f"{block}.mlp.weight"].T
        return jnp.sin(norm(x)).mean()

    torch.manual_seed(0)
    model = nn.Sequential(Parallel(), Parallel(), Parallel(), nn.RMSNorm(4, 1e-5, False))
    run = model, torch.optim.SGD(model.parameters()), lambda model, x: model(x).sin().mean()
    report = testing.compare(*run, loss, fo.sgd(), BATCHES)
    assert report.module == module and words in " ".join(report.message.split()), report
