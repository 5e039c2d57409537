"""Arithmetic over a tree that holds flags or row numbers raises, and what only moves its leaves works."""

import operator
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import functional_optim as fo
from tests.support import assert_same_bits, require

VALUES = jnp.ones((2, 3), jnp.float32)
ROWS = fo.Rows([1, 2], VALUES, length=5)
KINDS = {
    "flag": fo.Maybe(VALUES, jnp.array(True)),
    "slices": fo.Maybe(VALUES, jnp.array([True, False])),
    "rows": ROWS,
    "flagged rows": fo.Maybe(ROWS, jnp.array(True)),
}
every_kind = pytest.mark.parametrize("grads", [{"g": g, "w": VALUES} for g in KINDS.values()], ids=KINDS)
with_and_without_jit = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def stacked(grads):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), grads)


def under_vmap(collective):
    return lambda grads: jax.vmap(lambda g: collective(g, "data"), axis_name="data")(stacked(grads))


def under_shard_map(collective):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    reduce = jax.shard_map(
        lambda g: collective(g, "data"), mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P()
    )
    return lambda grads: reduce(stacked(grads))


ARITHMETIC = {
    "optax's norm": optax.tree.norm,
    "a norm after a cast": lambda grads: optax.tree.norm(jax.tree.map(jnp.float32, grads)),
    "optax's clipping": lambda grads: optax.clip_by_global_norm(1.0).update(grads, optax.EmptyState()),
    "squares": lambda grads: sum((g**2).sum() for g in jax.tree.leaves(grads)),
    "squares in float32": lambda grads: sum(
        jnp.sum(g.astype("float32") ** 2) for g in jax.tree.leaves(grads)
    ),
    "add": lambda grads: jax.tree.map(jnp.add, grads, grads),
    "+": lambda grads: jax.tree.map(operator.add, grads, grads),
    "clip": lambda grads: optax.clip(1.0).update(grads, optax.EmptyState()),
    "minimum": lambda grads: jax.tree.map(lambda g: jnp.minimum(g, 1), grads),
    "threshold": lambda grads: jax.tree.map(lambda g: jnp.where(g > 100, 0, g), grads),
    "halving": lambda grads: jax.tree.map(lambda g: g / 2, grads),
    "sum over a stack": lambda grads: jax.tree.map(lambda g: jnp.sum(g, 0), stacked(grads)),
    "psum under vmap": under_vmap(jax.lax.psum),
    "pmean under vmap": under_vmap(jax.lax.pmean),
    "psum under shard_map": under_shard_map(jax.lax.psum),
}


@every_kind
@with_and_without_jit
@pytest.mark.parametrize("arithmetic", ARITHMETIC.values(), ids=ARITHMETIC)
def test_arithmetic_raises_and_names_the_cure(arithmetic, wrap, grads):
    with pytest.raises(TypeError, match="holds a Maybe or Rows.*all_reduce.*accumulate.*grad_norm.*densify"):
        wrap(arithmetic)(grads)


@every_kind
@pytest.mark.parametrize("total", [np.linalg.norm, np.sum, np.max])
def test_numpy_refuses_too(total, grads):
    with pytest.raises(TypeError, match="holds a Maybe or Rows"):
        list(map(total, jax.tree.leaves(grads)))


SUMS = {
    "square": lambda grads: sum(jnp.sum(jnp.square(g)) for g in jax.tree.leaves(grads)),
    "cast": lambda grads: sum(jnp.sum(jnp.square(g.astype("float32"))) for g in jax.tree.leaves(grads)),
    "norms": lambda grads: jnp.linalg.norm(jnp.array([jnp.linalg.norm(g) for g in jax.tree.leaves(grads)])),
    "ravel": ravel_pytree,
}


@every_kind
@with_and_without_jit
@pytest.mark.parametrize("total", SUMS.values(), ids=SUMS)
def test_jax_refuses_to_sum_over_the_leaves(total, wrap, grads):
    with pytest.raises(ValueError, match="no available implicit dtype promotion"):
        wrap(total)(grads)


@with_and_without_jit
def test_a_threshold_on_the_size_does_not_rewrite_row_numbers(wrap):
    with pytest.raises(TypeError, match="holds a Maybe or Rows"):
        wrap(lambda rows: jax.tree.map(lambda g: jnp.where(jnp.abs(g) > 1, 0, g), rows))(ROWS)


@with_and_without_jit
@pytest.mark.parametrize("zeros", [jnp.zeros_like, lambda g: np.zeros(g.shape, g.dtype)])
@pytest.mark.parametrize("rows", [ROWS, fo.Rows(jnp.array(3), jnp.ones(3), length=5)], ids=["two", "scalar"])
def test_zeros_like_rows_list_no_row(zeros, rows, wrap):
    total = wrap(lambda rows: fo.accumulate(jax.tree.map(zeros, rows), rows))(rows)
    assert_same_bits(*(fo.densify(each, jnp.ones((5, 3), rows.values.dtype)) for each in (total, rows)))


def cast_floats(leaf):
    return leaf.astype(jnp.float32) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


MOVES = {
    "copy": lambda grads: jax.tree.map(jnp.copy, grads),
    "cast of the floats": lambda grads: jax.tree.map(cast_floats, grads),
    "index": lambda grads: jax.tree.map(lambda leaf: leaf[1], stacked(grads)),
    "take": lambda grads: jax.tree.map(lambda leaf: jnp.take(leaf, jnp.array(-1), 0), stacked(grads)),
    "where": lambda grads: optax.tree.where(jnp.array(True), grads, optax.tree.zeros_like(grads)),
    "cond": lambda grads: jax.lax.cond(True, lambda: grads, lambda: fo.zero_grad(grads, set_to_none=False)),
    "carry": lambda grads: jax.lax.fori_loop(0, 2, lambda _, carry: carry, grads),
    "vmap": lambda grads: jax.tree.map(lambda leaf: leaf[0], jax.vmap(lambda g: g)(stacked(grads))),
    "device_put": jax.device_put,
}


@every_kind
@with_and_without_jit
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_what_moves_the_leaves_changes_nothing(move, wrap, grads):
    assert_same_bits(wrap(move)(grads), grads)


@every_kind
def test_a_tree_can_be_fetched_compared_and_saved(grads, tmp_path):
    chex.assert_trees_all_close(jax.device_get(grads), grads)
    jax.tree.map(np.testing.assert_allclose, grads, grads)
    assert_same_bits(pickle.loads(pickle.dumps(grads)), grads)
    eqx = require("equinox")
    eqx.tree_serialise_leaves(tmp_path / "grads.eqx", grads)
    assert_same_bits(eqx.tree_deserialise_leaves(tmp_path / "grads.eqx", grads), grads)
    with require("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "grads", grads)
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(tmp_path / "grads", grads), grads)


@pytest.mark.parametrize("axes", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_flags_are_split_by_a_tree_of_specs(axes):
    specs = fo.Maybe(jax.P("data"), jax.P("data"))
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (axes,), devices=jax.devices("cpu")[:2])):
        grad = jax.device_put(KINDS["slices"], specs)
        assert_same_bits(jax.jit(jax.shard_map(lambda g: g, in_specs=(specs,), out_specs=specs))(grad), grad)
        assert_same_bits(jax.vmap(lambda g: g)(grad), grad)
