"""The calls that clear, add and mask gradients, on each kind of leaf."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from tests.support import assert_same_bits


def kinds():
    return {
        "array": jnp.array([2.0]),
        "none": None,
        "on": fo.Maybe(jnp.array([3.0]), jnp.array(True)),
        "off": fo.Maybe(jnp.array([jnp.nan]), jnp.array(False)),
    }


def meaning(leaf):
    if isinstance(leaf, fo.Maybe):
        leaf = leaf.value if leaf.present else None
    return None if leaf is None else leaf.item()


def meanings(grads):
    return {name: meaning(leaf) for name, leaf in grads.items()}


def test_zero_grad_drops_by_default_and_changes_nothing():
    grads = kinds()
    assert fo.zero_grad(grads) == fo.adam().zero_grad(grads) == dict.fromkeys(grads)
    assert_same_bits(grads, kinds())
    assert fo.zero_grad(None) is fo.zero_grad(None, set_to_none=False) is None


def test_zeroing_keeps_each_kind_and_flag():
    zeroed = fo.zero_grad(kinds() | {"inf": jnp.array([jnp.inf])}, set_to_none=False)
    assert meanings(zeroed) == {"array": 0, "none": None, "on": 0, "off": None, "inf": 0}
    assert zeroed["off"].value == 0


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("new", kinds())
def test_accumulate_over_every_pair_of_kinds(new, wrap):
    total = wrap(fo.accumulate)(kinds(), dict.fromkeys(kinds(), kinds()[new]))
    for name, old in kinds().items():
        parts = [part for part in (meaning(old), meaning(kinds()[new])) if part is not None]
        assert meaning(total[name]) == (sum(parts) if parts else None)
        assert old is None or jax.tree.structure(total[name]) == jax.tree.structure(old)


def test_accumulate_joins_missing_keys_and_subtrees():
    total = fo.accumulate({"a": {"x": 1.0}, "b": None}, {"a": {"x": 2.0, "y": 4.0}, "b": [8.0], "c": 16.0})
    assert total == {"a": {"x": 3.0, "y": 4.0}, "b": [8.0], "c": 16.0}
    assert fo.accumulate(None, total) == fo.accumulate(total, None) == total


def test_accumulate_keeps_the_carrys_dtype():
    half, single = jnp.ones(2, jnp.bfloat16), jnp.ones(2, jnp.float32)
    assert fo.accumulate(half, single).dtype == jnp.bfloat16
    assert fo.accumulate(fo.absent_like(half), half, weight=np.float64(2)).value.dtype == jnp.float32
    assert fo.accumulate(None, half, weight=jnp.float32(2)).dtype == jnp.bfloat16


def test_a_nan_weight_does_not_reach_an_absent_leaf():
    assert meaning(fo.accumulate(kinds()["on"], kinds()["off"], weight=jnp.nan)) == 3


def test_absent_like_is_wide_and_can_be_donated():
    grads = fo.absent_like([jnp.ones(1, dtype) for dtype in ("float16", "float32", "float64", "complex64")])
    assert [leaf.value.dtype.name for leaf in grads] == ["float32", "float32", "float64", "complex64"]
    grads = jax.jit(lambda g: fo.zero_grad(g, False), donate_argnums=0)(grads)
    assert [meaning(leaf) for leaf in grads] == [None] * 4


def test_frozen_leaves_take_no_room_in_a_carry():
    params = {"base": jnp.ones(2, jnp.int8), "scale": jnp.ones(1), "adapter": jnp.ones(1)}
    grads = fo.accumulate(fo.absent_like(params, frozen="scale"), {"adapter": jnp.ones(1)})
    assert meanings(grads) == {"base": None, "scale": None, "adapter": 1}
    assert fo.densify(grads, params)[1] == {"base": False, "scale": False, "adapter": True}


def test_mask():
    assert fo.mask(kinds(), False) == dict.fromkeys(kinds())
    assert_same_bits(fo.mask(kinds(), True), kinds())
    assert meanings(fo.mask(kinds(), jnp.array(True))) == meanings(kinds())
    masked = fo.mask(kinds(), jnp.array(False))
    assert isinstance(masked["array"], fo.Maybe)
    assert meanings(masked) == dict.fromkeys(kinds())
    assert fo.mask({"a": [1.0, 2.0], "ab": [3.0, 4.0]}, {"a": False, "ab": [True, False]}) == {
        "a": [None, None],
        "ab": [3.0, None],
    }


def test_freeze():
    grads = {"enc": {"w": 1.0, "b": 2.0}, "head": {"w": 3.0}, "idle": None}
    assert fo.freeze(grads, "enc.*") == {**grads, "enc": {"w": None, "b": None}}
    assert fo.freeze(grads, lambda path, leaf: leaf > 2) == {**grads, "head": {"w": None}}
    assert fo.freeze(grads, "enc.*", when=False) == fo.freeze(grads, "idle.w") == grads
    for when in (True, False):
        frozen = jax.jit(lambda when: fo.freeze(grads, "*.w", when))(when)
        assert (frozen["head"]["w"].present, frozen["enc"]["b"]) == (not when, 2.0)


def test_densify_and_mask_undo_each_other():
    params = dict.fromkeys([*kinds(), "missing"], jnp.ones(1))
    dense, present = fo.densify(kinds(), params)
    assert meanings(dense) == {"array": 2, "none": 0, "on": 3, "off": 0, "missing": 0}
    assert meanings(fo.mask(dense, present)) == {**meanings(kinds()), "missing": None}


def test_the_norm_of_half_precision_gradients_is_summed_in_float32():
    grads, norm = fo.clip_grad_norm([jnp.full(10_000, 1000.0, jnp.float16), jnp.zeros(0, jnp.float16)], 100.0)
    assert (norm.dtype, grads[0].dtype) == (jnp.float32, jnp.float16)
    assert norm == pytest.approx(1e5, rel=1e-5)
    np.testing.assert_array_equal(grads[0], 1.0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fo.accumulate({"w": np.ones(2)}, {"w": np.ones(1)}), ValueError, r"'w' has shape \(1,\)"),
        (lambda: fo.accumulate({"w": [1.0, 1.0]}, {"w": [1.0]}), ValueError, "At 'w'"),
        (lambda: fo.accumulate({"w": 1.0}, {"w": {"x": 1.0}}), ValueError, "At 'w'"),
        (lambda: fo.accumulate(1.0, 1.0, weight=np.ones(2)), ValueError, "weight has shape"),
        (
            lambda: fo.mask({"a": 1.0, "b": 1.0}, {"a": True}),
            ValueError,
            "No flag covers the gradient at 'b'",
        ),
        (lambda: fo.mask({"a": 1.0}, {"a": 1}), TypeError, "flag at 'a'"),
        (lambda: fo.mask({"a": np.ones(3)}, np.ones(2, bool)), ValueError, r"shape \(2,\)"),
        (
            lambda: fo.freeze({"enc": {"w": 1.0}, "x": None}, "enc"),
            ValueError,
            "'enc' matches no gradient.*'enc.w'",
        ),
        (lambda: fo.densify({"c": 1.0}, {"a": 1.0}), ValueError, "'c', but no such parameter"),
        (lambda: fo.clip_grad_value({"z": 1j}, 1.0), TypeError, "'z'"),
        (lambda: fo.clip_grad_norm({"n": np.ones(1, int)}, 1.0), TypeError, "'n' is int64"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
