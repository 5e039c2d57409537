"""Layouts, judged by whether the real Flax and Equinox layers then compute what torch's do."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functional_optim import interop
from tests.support import require

torch = require("torch")
linen, nnx, eqx = require("flax.linen"), require("flax.nnx"), require("equinox")

from tests.interop import runs  # noqa: E402

nn = torch.nn
TOKENS = np.array([[1, 4, 2, 0, 3]])
DOUBLE = {"param_dtype": jnp.float64}


class Torch(nn.Module):
    """Every axis has length 3 or 5, and the head is tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.norm = nn.Embedding(5, 3), nn.Conv1d(3, 3, 3), nn.LayerNorm(3, eps=1e-6)
        self.blocks = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.norm(self.conv(self.embed(tokens).mT).mT)
        return self.head(self.blocks[1](self.blocks[0](x).tanh()))


def flax_forward(m, tokens):
    return m.embed.attend(m.blocks[1](jnp.tanh(m.blocks[0](m.norm(m.conv(m.embed(tokens)))))))


class Linen(linen.Module):
    def setup(self):
        self.embed, self.conv = linen.Embed(5, 3), linen.Conv(3, (3,), padding="VALID")
        self.norm, self.blocks = linen.LayerNorm(), [linen.Dense(3), linen.Dense(3)]

    def __call__(self, tokens):
        return flax_forward(self, tokens)


class NNX(nnx.Module):
    def __init__(self):
        made = {"rngs": nnx.Rngs(0), **DOUBLE}
        self.embed, self.conv = nnx.Embed(5, 3, **made), nnx.Conv(3, 3, (3,), padding="VALID", **made)
        self.norm = nnx.LayerNorm(3, **made)
        self.blocks = nnx.List([nnx.Linear(3, 3, **made), nnx.Linear(3, 3, **made)])


class Equinox(eqx.Module):
    embed: eqx.Module
    conv: eqx.Module
    norm: eqx.Module
    blocks: eqx.Module

    def __init__(self, key):
        self.embed, self.conv = eqx.nn.Embedding(5, 3, key=key), eqx.nn.Conv1d(3, 3, 3, key=key)
        self.norm = eqx.nn.LayerNorm(3, eps=1e-6)
        self.blocks = eqx.nn.Sequential([eqx.nn.Linear(3, 3, key=key), eqx.nn.Linear(3, 3, key=key)])

    def __call__(self, tokens):
        def position(x):
            return self.embed.weight @ self.blocks[1](jnp.tanh(self.blocks[0](self.norm(x))))

        return jax.vmap(position)(self.conv(jax.vmap(self.embed)(tokens[0]).T).T)[None]


def port(framework):
    if framework == "linen":
        return jax.eval_shape(Linen().init, jax.random.key(0), TOKENS), lambda p: Linen().apply(p, TOKENS)
    if framework == "nnx":
        graph, like = nnx.split(nnx.eval_shape(NNX), nnx.Param)
        return like, lambda p: flax_forward(nnx.merge(graph, p), TOKENS)
    return eqx.filter_eval_shape(Equinox, jax.random.key(0)), lambda p: p(TOKENS)


def make(steps):
    torch.manual_seed(0)
    model = Torch().double()
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.tensor(TOKENS)).sin().sum().backward()
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox"])
def test_a_real_port_continues_the_run(framework):
    like, forward = port(framework)
    layout, run = interop.Layout(like), make(2)
    params, opt, state = interop.from_torch(*run, layout=layout)
    saved = interop.from_torch(*(each.state_dict() for each in run), layout=layout)
    assert jax.tree.all(jax.tree.map(np.array_equal, saved[::2], (params, state)))
    assert jax.tree.structure(params) == jax.tree.structure(like) and len(state.steps) == 9

    step = jax.jit(lambda p, s: opt.step(p, jax.grad(lambda p: jnp.sin(forward(p)).sum())(p), s))
    params, state = step(*step(params, state))
    interop.to_torch(params, opt, state, *run)
    runs.assert_same_run(run, make(4))
    assert run[0].head.weight is run[0].embed.weight


def test_tied_weights_are_one_leaf_and_are_written_under_both_names(tmp_path):
    model, optimizer = make(1)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")
    params, opt, state = interop.from_checkpoint(tmp_path / "run.pt")
    assert "head.weight" not in params
    params["embed.weight"] += 1
    written = interop.to_checkpoint(params, opt, state, tmp_path / "run.pt")["model"]
    assert written["head.weight"] is written["embed.weight"]
    np.testing.assert_array_equal(written["head.weight"], params["embed.weight"])
    with pytest.raises(ValueError, match="both stand for.*Tied weights are one parameter"):
        interop.Layout({**params, "head.weight": params["embed.weight"]}).read(model)


def dense(inputs, outputs):
    return {"kernel": np.zeros((inputs, outputs)), "bias": np.zeros(outputs)}


def mlp(*sizes):
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers)


def assert_is(leaf, tensor):
    np.testing.assert_array_equal(leaf, tensor.detach().numpy())


def test_layers_with_other_names_are_paired_by_shape_only_if_that_is_certain():
    model = mlp(2, 4, 4, 1)
    params = interop.Layout({"Dense_0": dense(2, 4), "Dense_1": dense(4, 4), "Dense_2": dense(4, 1)}).read(
        model
    )
    assert_is(params["Dense_1"]["kernel"], model[2].weight.T)

    model, like = mlp(4, 4, 4), {"params": {"Dense_0": dense(4, 4), "Dense_1": dense(4, 4)}}
    with pytest.raises(ValueError, match="'0.bias', '2.bias' all have its shape.*names="):
        interop.Layout(like).read(model)
    params = interop.Layout(like, names={"Dense_0": "2", "Dense_1": "0"}).read(model)
    assert_is(params["params"]["Dense_0"]["kernel"], model[2].weight.T)


def test_a_list_that_leaves_out_the_activations_is_not_paired_by_index():
    with pytest.raises(ValueError, match="'1.bias'.*all have its shape"):
        interop.Layout([dense(4, 4)] * 3).read(mlp(4, 4, 4, 4))


def test_names_with_stars_and_axes_with_splits():
    model = nn.ModuleDict({"h": nn.ModuleList(nn.ModuleDict({"q": nn.Linear(4, 4)}) for _ in range(2))})
    query = {"kernel": np.zeros((4, 2, 2)), "bias": np.zeros((2, 2))}  # as Flax's attention splits the heads
    layout = interop.Layout(
        {f"block{i}": {"query": query} for i in range(2)}, names={"block*.query": "h.*.q"}
    )
    params = layout.read(model)
    assert_is(params["block1"]["query"]["kernel"], model["h"][1]["q"].weight.T.reshape(4, 2, 2))
    before = model["h"][0]["q"].weight.clone()
    layout.write(jax.tree.map(jnp.negative, params), model)
    assert torch.equal(model["h"][0]["q"].weight, -before)


def test_a_square_matrix_of_unknown_convention_is_refused_until_its_axes_are_given():
    model, like = nn.Linear(3, 3, bias=False), {"w": np.zeros((3, 3))}
    with pytest.raises(ValueError, match="fits both as it is and transposed"):
        interop.Layout(like, names={"w": "weight"}).read(model)
    assert_is(
        interop.Layout(like, names={"w": "weight"}, axes={"w": (1, 0)}).read(model)["w"], model.weight.T
    )


def test_a_square_matrix_is_not_forgotten_among_corrected_ones():
    model = mlp(2, 3, 3)
    like = {"0": {"weight": np.zeros((2, 3))}, "2": {"weight": np.zeros((3, 3))}}
    with pytest.raises(ValueError, match=r"has shape \(2, 3\), and torch's '0.weight' has \(3, 2\)"):
        interop.Layout(like).read(model)
    with pytest.raises(ValueError, match="'2.weight' is square"):
        interop.Layout(like, axes={"0.weight": (1, 0)}).read(model)
    assert_is(interop.Layout(like, axes={"*": (1, 0)}).read(model)["2"]["weight"], model[2].weight.T)


def test_transformers_conv1d_is_not_transposed():
    layer = require("transformers.pytorch_utils").Conv1D(3, 3)
    assert_is(interop.Layout(dense(3, 3)).read(layer)["kernel"], layer.weight)


def test_a_transposed_convolution_needs_its_axes():
    layer = nn.ConvTranspose2d(2, 2, 2).double()
    flax = linen.ConvTranspose(2, (2, 2), padding="VALID", transpose_kernel=True)
    x = np.random.default_rng(0).normal(size=(1, 3, 3, 2))
    like = jax.eval_shape(flax.init, jax.random.key(0), x)
    with pytest.raises(ValueError, match="transposed convolution"):
        interop.Layout(like).read(layer)
    found = flax.apply(interop.Layout(like, axes={"*kernel": (2, 3, 1, 0)}).read(layer), x)
    expected = layer(torch.tensor(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-12)


def test_a_2d_convolution_and_batch_statistics():
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2)).double()
    x = torch.randn(3, 2, 4, 4, dtype=torch.float64)
    model(x)
    flax = linen.Sequential(
        [linen.Conv(2, (2, 2), padding="VALID"), linen.BatchNorm(use_running_average=True)]
    )
    inputs = x.permute(0, 2, 3, 1).numpy()
    variables = interop.Layout(jax.eval_shape(flax.init, jax.random.key(0), inputs)).read(model)
    expected = model.eval()(x).permute(0, 2, 3, 1).detach()
    np.testing.assert_allclose(flax.apply(variables, inputs), expected, atol=1e-12)
    with pytest.raises(ValueError, match="Adafactor works on a parameter's last two axes.*layers_0.kernel"):
        interop.from_torch(
            model, torch.optim.Adafactor(model.parameters()), layout=interop.Layout(variables["params"])
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": {"hed": "0"}}, "names has 'hed', which starts no path"),
        ({"names": {"head": "1"}}, "which the torch model lacks"),
        ({"axes": {"hed.*": (1, 0)}}, "matches no leaf"),
        ({"axes": {"*.kernel": (1, 1)}}, "expected a permutation"),
        ({"axes": {"*.kernel": (0, 1)}, "names": {"head": "0"}}, "does not fit"),
        ({}, "torch trains '2.weight', '2.bias', for which the JAX tree has no leaf"),
    ],
)
def test_a_wrong_layout_is_explained(arguments, message):
    model = mlp(2, 3, 4)
    with pytest.raises(ValueError, match=message):
        layout = interop.Layout({"head": dense(2, 3)}, **arguments)
        interop.from_torch(model, torch.optim.Adam(model.parameters()), layout=layout)
