"""Stacked, split, fused and rearranged leaves, judged by torch's unbroken run and by Flax's own layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop
from tests.support import assert_same_bits, require, torch_in_double

torch = require("torch")
linen, nnx = require("flax.linen"), require("flax.nnx")

from tests.interop import runs  # noqa: E402

nn = torch.nn
X = np.random.default_rng(0).normal(size=(1, 5, 6))


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float64)


def value(tensor):
    return tensor.detach().numpy()


def blocks(count=3, **sizes):
    torch.manual_seed(0)
    layers = (
        nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
        for _ in range(count)
    )
    return nn.ModuleDict({"layers": nn.ModuleList(layers)}).double()


def train_layers(model, optimizer, steps, scheduler=None):
    """Layer `i` has a gradient at every `i + 1`-th step from step `i` on."""
    for step in steps:
        for i, layer in enumerate(model["layers"]):
            for param in layer.parameters():
                param.grad = torch.sin(3 * param.detach() + step) if step % (i + 1) == i else None
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


@functools.partial(jax.jit, static_argnums=0)
def step_layers(axis, opt, params, state, step):
    flags = (step % jnp.arange(1, 4) == jnp.arange(3)).reshape((1,) * axis + (3,))
    return opt.step(params, jax.tree.map(lambda x: fo.Maybe(jnp.sin(3 * x + step), flags), params), state)


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(
    ("kind", "axis"), [("AdamW", 0), ("NAdam", 1), ("Rprop", 2), ("Adafactor", 1), ("Muon", 0)]
)
def test_a_stack_keeps_each_layers_count_and_rate(kind, axis):
    def make():
        model = blocks(up=(4, 5))
        groups = [
            {"params": layer.parameters(), "lr": 0.01 / (1 + i)} for i, layer in enumerate(model["layers"])
        ]
        optimizer = getattr(torch.optim, kind)(groups)
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9, 1e-3)

    with torch_in_double():
        run, unbroken = make(), make()
        train_layers(*unbroken[:2], range(9), unbroken[2])
        train_layers(*run[:2], range(2), run[2])  # the last layer has not stepped
        like = {"layers": {"up": {"kernel": shaped(*np.insert([4, 5], axis, 3))}}}
        layout = interop.Layout(like, stacked={"layers.*": axis} if axis else None)
        params, opt, state = interop.from_torch(*run, layout=layout, interval="step")
        assert opt.step_counts(params, state)["layers.up.kernel"].tolist() == [1 + (kind != "Muon"), 1, 0]
        for step in range(2, 6):
            params, state = step_layers(axis, opt, params, state, step)
        interop.to_torch(params, opt, state, *(run := make()), layout=layout)
        train_layers(*run[:2], range(6, 9), run[2])
    runs.assert_same_run(run[:2], unbroken[:2], atol=2**-8 * 0.01 if kind == "Muon" else 1e-12)


def test_layers_of_experts_on_any_axes_and_ranges_of_layers():
    model = nn.ModuleDict({"model": blocks(3, dense=(4, 4))})
    for layer in model["model"]["layers"][1:]:
        layer["experts"] = nn.ModuleList(nn.Linear(4, 6, bias=False).double() for _ in range(5))
    layers = model["model"]["layers"]
    experts = np.array([[value(expert.weight).T for expert in layer["experts"]] for layer in layers[1:]])
    found = interop.Layout({"layers": {"experts": {"kernel": shaped(2, 5, 4, 6)}}}).read(model)
    np.testing.assert_array_equal(found["layers"]["experts"]["kernel"], experts)

    like = {
        "first": {"dense": {"kernel": shaped(4, 4)}},
        "rest": {"dense": {"kernel": shaped(4, 2, 4)}, "experts": {"kernel": shaped(5, 2, 4, 6)}},
    }
    layout = interop.Layout(
        like, names={"first": "model.layers.0", "rest": "model.layers.1:"}, stacked={"rest.*": 1}
    )
    optimizer = torch.optim.Adam(model.parameters())
    layers[2]["experts"][3].weight.grad = torch.ones(6, 4).double()
    optimizer.step()
    params, opt, state = interop.from_torch(model, optimizer, layout=layout)
    np.testing.assert_array_equal(params["rest"]["dense"]["kernel"][:, 1], value(layers[2]["dense"].weight).T)
    np.testing.assert_array_equal(
        params["rest"]["experts"]["kernel"][3, 1], value(layers[2]["experts"][3].weight).T
    )
    assert np.argwhere(opt.step_counts(params, state)["rest.experts.kernel"]).tolist() == [[3, 1]]
    with runs.unchanged(model, optimizer):
        interop.to_torch(params, opt, state, model, optimizer, layout=layout)


def test_a_scanned_linen_model_needs_no_argument():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return linen.Dense(6)(jnp.tanh(linen.Dense(4)(x))), None

    scanned = linen.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=12)()
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 6)) for _ in range(12))
    ).double()
    params = interop.Layout(jax.eval_shape(scanned.init, jax.random.key(0), X, None)).read(model)
    np.testing.assert_allclose(scanned.apply(params, X, None)[0], value(model(torch.tensor(X))), atol=1e-12)


def attention_port(framework):
    if framework == "nnx":

        def attend(query, key, value, **_):  # NNX's own softmax is in float32
            return linen.dot_product_attention(query, key, value)

        options = {"decode": False, "attention_fn": attend}
        graph, like = nnx.split(
            nnx.eval_shape(lambda: nnx.MultiHeadAttention(3, 6, **options, rngs=nnx.Rngs(0)))
        )
        return like, lambda params: nnx.merge(graph, params)(X)

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.MultiHeadDotProductAttention(3)(x)

    return jax.eval_shape(Model().init, jax.random.key(0), X), lambda params: Model().apply(params, X)


@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_in_proj_weight_is_split_into_flaxs_attention_with_no_argument(framework):
    def make(steps):
        torch.manual_seed(0)
        model = nn.ModuleDict({"attn": nn.MultiheadAttention(6, 3, batch_first=True)}).double()
        optimizer = torch.optim.RMSprop(model.named_parameters(), eps=1e-3, momentum=0.5)
        for _ in range(steps):
            optimizer.zero_grad()
            model["attn"](*[torch.tensor(X)] * 3)[0].sin().sum().backward()
            optimizer.step()
        return model, optimizer

    (like, forward), run = attention_port(framework), make(2)
    params, opt, state = interop.from_torch(*run, layout=interop.Layout(like))
    saved = interop.from_torch(*(each.state_dict() for each in run), layout=interop.Layout(like))
    assert_same_bits(saved[::2], (params, state))
    np.testing.assert_allclose(forward(params), value(run[0]["attn"](*[torch.tensor(X)] * 3)[0]), atol=1e-14)
    params, state = opt.step(params, jax.jit(jax.grad(lambda p: jnp.sin(forward(p)).sum()))(params), state)
    interop.to_torch(params, opt, state, *run)
    runs.assert_same_run(run, make(3))


def test_gpt2s_c_attn_is_split_and_stacked():
    tr = require("transformers")
    model = (
        tr.GPT2Model(tr.GPT2Config(vocab_size=4, n_positions=5, n_embd=6, n_layer=2, n_head=3))
        .double()
        .eval()
    )
    flax = linen.MultiHeadDotProductAttention(3)
    one = jax.eval_shape(flax.init, jax.random.key(0), X)["params"]
    layout = interop.Layout({"h": {"attn": jax.tree.map(lambda x: shaped(2, *x.shape), one)}})
    last = jax.tree.map(lambda x: x[1], layout.read(model)["h"]["attn"])
    found = flax.apply({"params": last}, X, mask=np.tri(5, dtype=bool))
    np.testing.assert_allclose(found, value(model.h[1].attn(torch.tensor(X))[0]), atol=1e-8)

    names = {tuple(f"attn.{part}" for part in "qkv"): "h.0.attn.c_attn"}
    layout = interop.Layout({"attn": dict.fromkeys("qkv", one["query"])}, names=names)
    np.testing.assert_array_equal(
        layout.read(model)["attn"]["k"]["kernel"].reshape(6, 6), value(model.h[0].attn.c_attn.weight)[:, 6:12]
    )
    with pytest.raises(ValueError, match="Pass the torch module"):  # a state dict does not show the Conv1D
        layout.read(model.state_dict())


def interleaved(weight):
    """RoPE's halves as pairs, in each of the heads of 4 rows."""
    return weight.reshape(-1, 2, 2, weight.shape[-1]).swapaxes(1, 2).reshape(weight.shape)


SIZES = {"q": (6, 8), "k": (6, 4), "v": (6, 4), "gate": (6, 7), "up": (6, 7), "o": (6, 8)}
FUSED = {
    "names": {
        "layers.qkv": ("layers.q", "layers.k", "layers.v"),
        "layers.gating.w": ("layers.gate.weight", "layers.up.weight"),
    },
    "axes": {"*.gating.w": (0, 2, 1)},
    "rearrange": {"*.[qk].weight": interleaved},
}
FUSED_LIKE = {
    "layers": {
        "qkv": {"kernel": shaped(3, 6, 4, 4)},
        "gating": {"w": shaped(3, 2, 6, 7)},
        "o": {"kernel": shaped(3, 2, 6, 4)},
    }
}


def test_fused_rearranged_and_heads_first_leaves_continue_the_run():
    def make(steps):
        model = blocks(**SIZES)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, amsgrad=True)
        train_layers(model, optimizer, range(steps))
        return model, optimizer

    layout, run = interop.Layout(FUSED_LIKE, **FUSED), make(3)
    params, opt, state = interop.from_torch(*run, layout=layout)
    x, layer, ours = X[0, 0], run[0]["layers"][2], jax.tree.map(lambda leaf: leaf[2], params["layers"])
    q, k, v, gate, up, o = (value(layer[name](torch.tensor(x))) for name in SIZES)
    heads = np.concatenate([q, k, v]).reshape(4, 4)
    heads[:3] = heads[:3, [0, 2, 1, 3]]
    np.testing.assert_allclose(np.einsum("d,dnh->nh", x, ours["qkv"]["kernel"]), heads, atol=1e-14)
    np.testing.assert_allclose(np.einsum("d,gdf->gf", x, ours["gating"]["w"]), [gate, up], atol=1e-14)
    np.testing.assert_allclose(np.einsum("d,ndh->nh", x, ours["o"]["kernel"]), o.reshape(2, 4), atol=1e-14)
    for step in range(3, 6):
        params, state = step_layers(0, opt, params, state, step)
    interop.to_torch(params, opt, state, *run, layout=layout)
    runs.assert_same_run(run, make(6))


def test_packed_experts_are_split_and_must_keep_one_count():
    model = nn.ParameterDict({"gate_up": torch.randn(2, 6, 4, dtype=torch.float64)})
    like = {"gate": shaped(2, 4, 3), "up": shaped(2, 4, 3)}
    layout = interop.Layout(like, names={("gate", "up"): "gate_up"}, axes={"*": (0, 2, 1)})
    optimizer = torch.optim.Adam(model.parameters())
    params, opt, state = interop.from_torch(model, optimizer, layout=layout, stacked={"*": 0})
    np.testing.assert_array_equal(params["up"], value(model["gate_up"])[:, 3:].mT)
    for grads in ({"gate": params["gate"]}, fo.mask(params, jnp.array([True, False]))):
        with pytest.raises(
            ValueError, match=r"'gate_up' is 'gate', 'up', whose step takes the values \[0, 1\]"
        ):
            interop.to_torch(params, opt, opt.step(params, grads, state)[1], model, optimizer, layout=layout)


def two_groups(model, name, **options):
    chosen = [param for key, param in model.named_parameters() if name in key]
    return [
        {"params": chosen, **options},
        {"params": [p for key, p in model.named_parameters() if name not in key]},
    ]


def with_a_step_for_q(model):
    optimizer = torch.optim.Adam(model.parameters())
    model["layers"][1]["q"].weight.grad = torch.ones(8, 6).double()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (with_a_step_for_q, r"'layers.qkv.kernel\[1\]' fuses .* whose step is 1 and 0"),
        (
            lambda m: torch.optim.Adam(two_groups(m, ".k.", lr=0.5)),
            "'layers.0.k.weight', whose lr is 0.001 and 0.5",
        ),
        (lambda m: torch.optim.Adam(two_groups(m, ".1.", amsgrad=True)), "whose amsgrad is False and True"),
        (lambda m: torch.optim.Adam(m["layers"][1:].parameters()), "frozen as a whole.*takes ranges"),
        (lambda m: torch.optim.Muon(m.parameters()), "Muon works on a parameter's last two axes"),
        (
            lambda m: [
                torch.optim.SGD(m["layers"][0].parameters()),
                torch.optim.Adam(m["layers"][1:].parameters()),
            ],
            "which different optimizers train",
        ),
    ],
)
def test_what_cannot_keep_the_trajectory_is_refused(optimizer, message):
    model = blocks(**SIZES)
    with pytest.raises(ValueError, match=message):
        interop.from_torch(model, optimizer(model), layout=interop.Layout(FUSED_LIKE, **FUSED))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rearrange": {"*.q.weight": lambda w: w / 2}}, "rescales, shifts, repeats or drops"),
        ({"rearrange": {"*.q.weight": lambda w: w + 1}}, "rescales, shifts, repeats or drops"),
        ({"rearrange": {"*.q.weight": lambda w: -w}}, "rescales, shifts, repeats or drops"),
        ({"rearrange": {"*.q.weight": lambda w: w[[0] * 8]}}, "rescales, shifts, repeats or drops"),
        ({"rearrange": {"*.q.weight": np.transpose}}, "expected the same shape"),
        ({"rearrange": {"*.qkv.kernel": interleaved}}, "matches none of torch's names"),
        ({"stacked": {"*.o.*": 1}}, "stands for 3 of torch's 'layers.\\*.o.weight', which is not its length"),
        ({"stacked": {"layer.*": 1}}, "stacked has 'layer.\\*', which matches no leaf"),
        ({"axes": {"*.w": (2, 0, 1)}}, "'layers.gating.w' has shape .* Give the order"),
    ],
)
def test_a_wrong_layout_is_explained(change, message):
    with pytest.raises(ValueError, match=message):
        interop.Layout(FUSED_LIKE, **FUSED | change).read(blocks(**SIZES))


def test_a_stack_of_the_wrong_length_or_along_another_axis_is_explained():
    with pytest.raises(ValueError, match=r"is no stack of torch's 3 tensors 'layers.\*.up.weight'"):
        interop.Layout({"layers": {"up": {"kernel": shaped(2, 4, 5)}}}).read(blocks(up=(4, 5)))
    with pytest.raises(ValueError, match=r"along axis 0. Name the axis with Layout\(stacked="):
        interop.Layout({"layers": {"up": {"kernel": shaped(4, 3, 5)}}}).read(blocks(up=(4, 5)))


def test_every_other_layer_with_q_k_and_v_along_an_axis_of_their_own():
    model = blocks(4, q=(6, 8), k=(6, 8), v=(6, 8))
    names = {"even.w": tuple(f"layers.0::2.{part}.weight" for part in "qkv")}
    like = {"even": {"w": shaped(2, 3, 2, 6, 4)}}
    found = interop.Layout(like, names=names, axes={"*.w": (0, 1, 3, 2)}).read(model)
    np.testing.assert_array_equal(found["even"]["w"][1, 2, 1], value(model["layers"][2]["v"].weight)[4:].T)
    found = interop.Layout({"keys": {"kernel": shaped(4, 6, 8)}}, names={"keys": "layers.*.k"}).read(model)
    np.testing.assert_array_equal(found["keys"]["kernel"][3], value(model["layers"][3]["k"].weight).T)


def test_equinoxs_attention_needs_no_argument():
    biases = {f"use_{part}_bias": True for part in ("query", "key", "value", "output")}
    like = require("equinox").nn.MultiheadAttention(3, 6, **biases, key=jax.random.key(0))
    like = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else None, like)
    model = nn.MultiheadAttention(6, 3).double()
    nn.init.normal_(model.in_proj_bias)
    found = interop.Layout(like).read(model)(X[0], X[0], X[0], inference=True)
    np.testing.assert_allclose(found, value(model(*[torch.tensor(X[0])] * 3)[0]), atol=1e-14)


def test_large_stacked_moments_take_the_layouts_sharding():
    model = blocks(4, up=(64, 64))
    optimizer = torch.optim.Adam(model.parameters())
    train_layers(model, optimizer, range(3))
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), jax.P("x"))
    for place in (sharding, None):
        like = {"layers": {"up": {"kernel": jax.ShapeDtypeStruct((4, 64, 64), "float32", sharding=place)}}}
        params, opt, state = interop.from_torch(model, optimizer, layout=interop.Layout(like))
        assert (
            state.slots["exp_avg"]["layers"]["up"]["kernel"].sharding
            == params["layers"]["up"]["kernel"].sharding
        )
        with runs.unchanged(model, optimizer):
            interop.to_torch(params, opt, state, model, optimizer)
