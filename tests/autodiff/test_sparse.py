"""`sparse=`: rows for a table that is only indexed, and flags for a stack under `ragged_dot`."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import functional_optim as fo
from tests.autodiff.kinds import assert_dense_equal

ROWS, WIDTH = 37, 3
TABLE = np.random.default_rng(0).normal(size=(ROWS, WIDTH))
IDS = np.array([[5, 2], [5, 30]])


def take(table, ids):
    return jnp.take(table, ids, axis=0)


def scanned(lookup):
    return lambda table, ids: lax.scan(lambda c, i: (c, lookup(table, i)), 0.0, ids)[1]


def across_devices(lookup, spec=None, **options):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (spec or jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    return jax.shard_map(lookup, mesh=mesh, **specs, **options)


def listed(grad):
    rows = grad.value if isinstance(grad, fo.Maybe) else grad
    assert isinstance(rows, fo.Rows)
    return sorted(set(rows.indices.tolist()) - {-1})


def sparse_gradient(lookup, params, ids, pattern="*"):
    def loss(params, ids):
        return sum(jnp.sin(jnp.nan_to_num(x)).sum() for x in jax.tree.leaves(lookup(params, ids)))

    ours = fo.grad(loss, sparse=pattern)
    grads, expected = jax.jit(lambda *args: (ours(*args), jax.grad(loss)(*args)))(params, ids)
    dense = fo.densify(grads, expected)[0]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), dense, expected)
    return grads, jax.make_jaxpr(ours)(params, ids)


LOOKUPS = {
    "index": (lambda t, i: t[i], [2, 5, 30]),
    "take": (take, [2, 5, 30]),
    "linen": (lambda t, i: linen.Embed(ROWS, WIDTH).apply({"params": {"embedding": t}}, i), [2, 5, 30]),
    "twice": (lambda t, i: t[i] * take(t, i + 1), [2, 3, 5, 6, 30, 31]),
    "jit": (jax.jit(take), [2, 5, 30]),
    "remat": (jax.checkpoint(lambda t, i: jnp.cos(t[i])), [2, 5, 30]),
    "scan": (scanned(take), [2, 5, 30]),
    "nested scans, remat and a scalar": (
        scanned(scanned(jax.checkpoint(lambda t, i: t[i] ** 2))),
        [2, 5, 30],
    ),
    "vmap": (jax.vmap(jax.vmap(lambda t, i: t[i], (None, 0)), (None, 1)), [2, 5, 30]),
    "scalar": (lambda t, i: t[i[0, 1]], [2]),
    "constants": (lambda t, i: (t[7], t[-1], t[:4:2]), [0, 2, 7, 36]),
    "window": (jax.vmap(lambda t, i: lax.dynamic_slice_in_dim(t, i[1] + 6, 2), (None, 0)), [8, 9, 35, 36]),
    "part of a row": (lambda t, i: (t[i, 1:], t[i[0], i[0] % 3], t[i[0, 0], 1]), [2, 5, 30]),
    "parts of one row": (lambda t, i: (t[i[0, 0]][:2], t[i[0, 1]][i[0, 1]]), [2, 5]),
    "of a slice": (lambda t, i: t[3:][i], [5, 8, 33]),
    "negative": (lambda t, i: (t[-i], take(t, -i)), [7, 32, 35]),
    "dropped": (lambda t, i: (take(t, i + 10), t[i + 10], t.at[-i - 30].get(mode="fill")), [2, 5, 12, 15]),
    "clipped": (lambda t, i: (jnp.take(t, i + 10, axis=0, mode="clip"), t[i[0, 0] - 99]), [0, 12, 15, 36]),
    "unsigned": (lambda t, i: t[i.astype(jnp.uint8)], [2, 5, 30]),
    "no ids": (lambda t, i: (t[i[:0]], t[1]), [1]),
    "shard_map": (across_devices(take), [2, 5, 30]),
    "unchecked shard_map": (across_devices(take, check_vma=False), [2, 5, 30]),
}


@pytest.mark.sample(every=3)
@pytest.mark.parametrize(("lookup", "expected"), LOOKUPS.values(), ids=LOOKUPS)
def test_a_table_that_is_only_indexed_gets_rows(lookup, expected):
    grad, program = sparse_gradient(lookup, TABLE, IDS)
    assert listed(grad) == expected
    assert grad.length == ROWS
    assert not re.search(rf"f\d+\[{ROWS},{WIDTH}\]\S* = (?!pvary)", str(program))


def test_a_table_that_is_split_between_devices():
    grad, _ = sparse_gradient(across_devices(take, jax.P("data")), TABLE[:36], IDS % 18)
    assert listed(grad) == [2, 5, 23, 30]


@pytest.mark.usual_compiler
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_cast_table_gets_rows_of_its_own_dtype_and_is_never_allocated(dtype):
    table = jax.ShapeDtypeStruct((100_000, 8), "float32" if dtype == "bfloat16" else "bfloat16")
    grad = jax.jit(fo.grad(lambda t, i: (take(t.astype(dtype), i) ** 2).sum().astype(float), sparse="*"))
    assert grad.eval_shape(table, IDS).values.dtype == table.dtype
    assert grad.lower(table, IDS).compile().memory_analysis().temp_size_in_bytes < 10_000


def test_the_embeddings_of_nnx_and_equinox():
    embed = nnx.Embed(ROWS, WIDTH, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    grads = fo.grad(lambda m: m(IDS).sum(), sparse="embedding")(embed)
    assert listed(grads["embedding"].get_value()) == [2, 5, 30]
    embed = eqx.nn.Embedding(weight=jnp.asarray(TABLE))
    assert listed(fo.grad(lambda m: jax.vmap(m)(IDS[0]).sum(), sparse="weight")(embed).weight) == [2, 5]


def test_outside_jit_no_dense_gradient_is_made(monkeypatch):
    shapes, impl = [], lax.scatter_add_p.impl
    monkeypatch.setattr(
        lax.scatter_add_p, "impl", lambda x, *a, **k: shapes.append(x.shape) or impl(x, *a, **k)
    )
    loss = lambda table: table[IDS].sum()  # noqa: E731
    assert listed(fo.grad(loss, sparse="*")(jnp.asarray(TABLE))) == [2, 5, 30]
    assert shapes == []
    fo.grad(loss)(jnp.asarray(TABLE))
    assert shapes == [TABLE.shape]


@pytest.mark.parametrize(
    "lookup",
    [
        lambda t, i: t[i] @ t.T,
        lambda t, i: (t * 2)[i],
        lambda t, i: t[:, i],
        scanned(lambda t, i: t[i] * t.sum()),
    ],
    ids=["tied", "scaled", "columns", "in a scan"],
)
def test_a_table_that_is_also_used_densely_gets_an_array(lookup):
    assert isinstance(sparse_gradient(lookup, TABLE, IDS % 3)[0], jax.Array)


def test_only_matching_leaves_that_are_reached_get_rows():
    params = dict.fromkeys(["table", "other", "table_idle", "table_flat"], TABLE)
    lookup = lambda p, i: p["table"][i] * p["other"][i] + jnp.round(p["table_flat"][i])  # noqa: E731
    grads, _ = sparse_gradient(lookup, params, IDS, "table*")
    assert (listed(grads["table"]), listed(grads["table_flat"]), grads["table_idle"]) == (
        [2, 5, 30],
        [2, 5, 30],
        None,
    )
    assert isinstance(grads["other"], jax.Array)


@pytest.mark.parametrize("wrap", [lambda f: f, scanned], ids=["plain", "scan"])
def test_tables_under_a_switch(wrap):
    def lookup(p, ids):
        branches = [
            lambda: p["a"][ids].sum(),
            lambda: take(p["b"], ids).sum(),
            lambda: (p["head"] ** 2).sum(),
        ]
        return lax.switch(ids.min() % 3, branches)

    params = dict.fromkeys(["a", "b", "head"], TABLE)
    grads, _ = sparse_gradient(wrap(lookup), params, np.array([[7, 4], [4, 29]]))
    assert [bool(grads[name].present) for name in params] == [False, True, False]
    assert (listed(grads["a"]), listed(grads["b"])) == ([], [4, 7, 29])
    assert isinstance(grads["head"].value, jax.Array)


def test_vmap_and_second_derivatives_of_rows():
    def norm(transform):
        loss = lambda table, ids: jnp.sin(table[ids]).sum()  # noqa: E731
        squared = lambda table, ids: (fo.densify(transform(loss)(table, ids), table)[0] ** 2).sum()  # noqa: E731
        return jax.jit(jax.vmap(jax.grad(squared), (None, 0)))(TABLE, IDS)

    assert_dense_equal(norm(lambda loss: fo.grad(loss, sparse="*")), norm(jax.grad))


def test_under_explicit_axes_every_device_has_all_entries():
    def loss(p, ids):
        h = p["a"].at[ids].get(out_sharding=jax.P("data", "model"))
        return lax.cond(ids.sum() > 0, lambda: jnp.sin(h).sum() + (p["b"][1] ** 2).sum(), h.sum)

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)):
        params = dict.fromkeys("ab", jax.device_put(TABLE[:, :2], jax.P(None, "model")))
        ids = jax.device_put(IDS.ravel(), jax.P("data"))
        grads, expected = jax.jit(lambda *a: (fo.grad(loss, sparse="*")(*a), jax.grad(loss)(*a)))(params, ids)
        assert grads["a"].values.sharding.spec == jax.P(None, "model")
        assert grads["a"].indices.is_fully_replicated
        opt = fo.sgd(1.0)
        stepped, _ = jax.jit(opt.step)(params, grads, opt.init(params))
    np.testing.assert_allclose(stepped["a"], TABLE[:, :2] - np.asarray(expected["a"]), rtol=1e-12)
    assert listed(grads["b"]) == [1]


def test_export_with_a_symbolic_batch():
    def loss(p, ids):
        return lax.cond(ids[0] > 0, lambda: p[ids].sum() + p[1].sum(), lambda: p[0].sum())

    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch"), IDS.dtype)
    exported = jax.export.export(jax.jit(lambda *a: fo.grad(loss, sparse="*")(*a).indices))(TABLE, batch)
    assert sorted(exported.call(TABLE, IDS[0]).tolist()) == [1, 2, 5]


STACK = np.random.default_rng(1).normal(size=(2, 4, WIDTH, WIDTH))
SIZES = np.array([[4, 0, 2, 0], [0, 0, 1, 5]], np.int32)


def routed(stack, sizes, h=TABLE[:6]):
    return jnp.tanh(lax.ragged_dot(h, stack, sizes))


def layers(stack, sizes, layer=routed):
    return lax.scan(lambda h, each: (layer(*each, h), None), TABLE[:6], (stack, sizes))[0]


STACKS = {
    "one layer": (lambda s, n: routed(s, n[0]), STACK[0], SIZES[0] > 0),
    "transposed and cast": (
        lambda s, n: routed(s.mT.astype("float32").astype(float), n[0]),
        STACK[0],
        SIZES[0] > 0,
    ),
    "shared by layers": (scanned(routed), STACK[0], SIZES.any(0)),
    "also indexed": (lambda s, n: routed(s, n[0]) @ s[1], STACK[0], [True, True, True, False]),
    "scan": (layers, STACK, SIZES > 0),
    "scan and remat": (lambda s, n: layers(s, n, jax.checkpoint(routed)), STACK, SIZES > 0),
    "layers on axis 1": (lambda s, n: layers(s.swapaxes(0, 1), n), STACK.swapaxes(0, 1), SIZES.T > 0),
    "indexed twice": (lambda s, n: s[n[1, 2]][n[0, 2]], STACK, np.arange(8).reshape(2, 4) == 6),
    "unrolled": (lambda s, n: routed(s[1], n[1], routed(s[0], n[0])), STACK, SIZES > 0),
    "indexed in a scan": (
        lambda s, n: layers(s, n, lambda s, n, h: h @ s[n.argmax()]),
        STACK,
        SIZES.max(1)[:, None] == SIZES,
    ),
    "under a cond": (
        lambda s, n: lax.cond(n[0, 0] > 9, routed, lambda s, n: routed(s, n[::-1]), s, n[0]),
        STACK[0],
        SIZES[0, ::-1] > 0,
    ),
    "split over devices": (
        lambda s, n: across_devices(routed, jax.P("data"))(s, n[0]),
        STACK[0],
        SIZES[0] > 0,
    ),
    "on every device": (across_devices(lambda s, n: routed(s, n[0])), STACK[0], SIZES.any(0)),
}


@pytest.mark.sample(every=3)
@pytest.mark.parametrize(("model", "stack", "expected"), STACKS.values(), ids=STACKS)
def test_a_stack_gets_a_flag_for_each_expert_that_has_tokens(model, stack, expected):
    grad, _ = sparse_gradient(model, stack, SIZES)
    np.testing.assert_array_equal(grad.present, expected, strict=True)


def test_the_halves_of_a_fused_matrix_are_no_experts():
    gated = lambda matrix: matrix[:2] * matrix[2:]  # noqa: E731
    assert listed(sparse_gradient(lambda s, i: gated(s[i]), STACK, 1)[0]) == [1]
    assert isinstance(sparse_gradient(lambda s, _: lax.map(gated, s), STACK, 1)[0], jax.Array)


def test_a_head_for_each_example():
    grad, _ = sparse_gradient(
        lambda heads, tasks: jnp.einsum("bij,bj->bi", heads[tasks], TABLE[:3]), STACK[0], np.array([3, 0, 3])
    )
    assert (listed(grad), grad.values.shape) == ([0, 3], (3, WIDTH, WIDTH))


@pytest.mark.parametrize(
    ("pattern", "message"), [("emb*", r"'emb\*' of sparse= matches no"), ("*", "'gain', which is a scalar")]
)
def test_bad_patterns(pattern, message):
    with pytest.raises(ValueError, match=message):
        fo.grad(lambda p: p["table"][0, 0], sparse=pattern)({"table": TABLE, "gain": 1.0})


@pytest.mark.parametrize(
    "shift", [lambda t: t + 1, lambda t: 1 - t, lambda t: t + lax.stop_gradient(jnp.round(t) - t)]
)
def test_a_table_stays_one_when_a_constant_is_added(shift):
    assert listed(sparse_gradient(lambda t, i: shift(t)[i], jnp.asarray(TABLE), IDS)[0]) == [2, 5, 30]
