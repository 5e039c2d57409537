"""Habits from JAX and optax that do not suit flags, rows or patterns get an error with the cure."""

import fnmatch
import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import functional_optim as fo
from functional_optim.base import patterns
from functional_optim.base.paths import Flat, flatten
from tests.support import require

PARAMS = {"w": jnp.ones((3, 2))}
FLAGGED = fo.mask(PARAMS, jnp.array(True))
SPARSE = {"w": fo.Rows([2], jnp.ones((1, 2)))}


def over_replicas(collective, grads):
    return jax.vmap(lambda _: collective(grads, "data"), axis_name="data", out_axes=None)(jnp.zeros(2))


SLIPS = {
    "pmean": lambda: over_replicas(jax.lax.pmean, FLAGGED),
    "psum": lambda: over_replicas(jax.lax.psum, FLAGGED),
    "halving": lambda: jax.tree.map(lambda g: g / 2, FLAGGED),
    "cast": lambda: optax.tree.cast(FLAGGED, jnp.bfloat16),
    "pmean of rows": lambda: over_replicas(jax.lax.pmean, SPARSE),
    "halving of rows": lambda: jax.tree.map(lambda g: g / 2, SPARSE),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_arithmetic_on_flags_and_indices(slip):
    opt, grads = fo.sgd(), SLIPS[slip]()
    for call in (
        lambda: opt.step(PARAMS, grads, opt.init(PARAMS)),
        lambda: fo.accumulate(grads, PARAMS),
        lambda: fo.accumulate(PARAMS, grads),
        lambda: fo.clip_grad_norm(grads, 1.0),
        lambda: fo.mask(grads, jnp.array(True)),
    ):
        with pytest.raises(TypeError, match="at 'w'.*pmean.*all_reduce.*accumulate.*densify"):
            call()


TAKE_A_PATTERN = {
    "Group": fo.Group,
    "frozen": lambda pattern: fo.sgd(frozen=pattern),
    "sparse": lambda pattern: fo.grad(jnp.sum, sparse=pattern),
    "freeze": functools.partial(fo.freeze, PARAMS),
}


@pytest.mark.parametrize("call", TAKE_A_PATTERN)
def test_a_mask_in_place_of_a_pattern(call):
    eqx = require("equinox")
    module = jax.tree.map(lambda leaf: leaf.ndim == 1, eqx.nn.Linear(2, 2, key=jax.random.key(0)))
    for mask in (module, {"weight": False, "bias": True}):
        with pytest.raises(TypeError, match=r"pattern is a tree of booleans.*\['bias'\]"):
            TAKE_A_PATTERN[call](mask)
    with pytest.raises(TypeError, match=r"function of \(path, leaf\). Unlike optax"):
        TAKE_A_PATTERN[call](lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params))


@given(st.sets(st.text("ab.[]", max_size=4)), st.lists(st.text("ab.*?[]!", max_size=5), max_size=2))
def test_select_agrees_with_fnmatch(paths, globs):
    paths = sorted(paths, key=lambda path: path[::-1])
    expected = [i for i, p in enumerate(paths) if p in globs or any(fnmatch.fnmatchcase(p, g) for g in globs)]
    assert patterns.select(globs, Flat(paths, paths, None)) == expected


@pytest.mark.parametrize("glob", ["layers.{}.w", "layers.{}.*", "*.{}.w"])
def test_a_pattern_for_each_layer_is_not_tried_on_every_leaf(glob, monkeypatch):
    flat, tried = flatten({"layers": [{"w": 0.0}] * 200}), []
    monkeypatch.setattr(patterns, "matches", lambda *args: tried.append(args) or True)
    assert [patterns.select(glob.format(i), flat) for i in range(200)] == [[i] for i in range(200)]
    assert len(tried) <= 200
