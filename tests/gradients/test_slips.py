"""Habits from JAX and optax that do not suit flags, rows or patterns get an error with the cure."""

import fnmatch
import functools

import jax
import jax.numpy as jnp
import numpy as np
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


@pytest.mark.parametrize(
    "grads",
    [optax.tree.cast(FLAGGED, jnp.bfloat16), optax.tree.cast(SPARSE, jnp.float32)],
    ids=["flag", "rows"],
)
def test_flags_and_indices_that_were_cast(grads):
    opt = fo.sgd()
    for call in (
        lambda: opt.step(PARAMS, grads, opt.init(PARAMS)),
        lambda: fo.accumulate(grads, PARAMS),
        lambda: fo.accumulate(PARAMS, grads),
        lambda: fo.clip_grad_norm(grads, 1.0),
        lambda: fo.mask(grads, jnp.array(True)),
    ):
        with pytest.raises(TypeError, match="at 'w'.*pmean.*all_reduce.*accumulate.*densify"):
            call()


@pytest.mark.parametrize("index", [3, np.uint8(200), 2**31 - 1])
def test_a_known_row_past_the_end_is_an_error(index):
    opt, scaler = fo.sgd(), fo.GradScaler()
    rows = fo.Rows(np.array([index]), jnp.ones((1, 2)))
    for grads in ({"w": rows}, {"w": fo.Maybe(rows, jnp.array(True))}):
        for call in (
            lambda grads: opt.step(PARAMS, grads, opt.init(PARAMS)),
            lambda grads: opt.step_with_metrics(PARAMS, grads, opt.init(PARAMS)),
            lambda grads: opt.update(grads, opt.init(PARAMS), PARAMS),
            lambda grads: scaler.step(opt, PARAMS, grads, opt.init(PARAMS), scaler.init()),
            lambda grads: jax.jit(lambda: opt.step(PARAMS, grads, opt.init(PARAMS)))(),
            lambda grads: fo.densify(grads, PARAMS),
            lambda grads: fo.accumulate(PARAMS, grads),
            lambda grads: fo.accumulate(fo.absent_like(PARAMS, rows={"w": 2}), grads),
        ):
            with pytest.raises(ValueError, match=f"Rows at 'w' got the index {index}; expected one below 3"):
                call(grads)
    with pytest.raises(ValueError, match="expected one below 3"):
        fo.Rows(rows.indices, rows.values, length=3)


def test_rows_of_an_unknown_length_are_added_whatever_their_indices():
    assert fo.accumulate(SPARSE, {"w": fo.Rows([9], jnp.ones((1, 2)))})["w"].indices.tolist() == [2, 9]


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


@given(st.sets(st.text("ab.]", max_size=4)), st.lists(st.text("ab.*?[]!", max_size=5), max_size=2))
def test_select_agrees_with_fnmatch(paths, globs):
    paths = sorted(paths, key=lambda path: path[::-1])
    expected = [i for i, p in enumerate(paths) if any(fnmatch.fnmatchcase(p, g) for g in globs)]
    assert patterns.select(globs, Flat(paths, paths, None)) == expected


@pytest.mark.parametrize("glob", ["layers.{}.w", "layers.{}.*", "*.{}.w"])
def test_a_pattern_for_each_layer_is_not_tried_on_every_leaf(glob, monkeypatch):
    flat, tried = flatten({"layers": [{"w": 0.0}] * 200}), []
    monkeypatch.setattr(fnmatch, "fnmatchcase", lambda *args: tried.append(args) or True)
    assert [patterns.select(glob.format(i), flat) for i in range(200)] == [[i] for i in range(200)]
    assert len(tried) <= 200
