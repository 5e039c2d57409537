"""The life cycle of gradients that are present in part: flags for each slice, and `Rows`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim.gradients.leaves import map_values
from functional_optim.gradients.rows import coalesced
from tests.support import assert_same_bits

NAN = np.nan
PARAM = jnp.zeros((4, 2))


def traced_rows(indices, values, length):
    """Only a traced index may lie past the end."""
    return jax.jit(fo.Rows, static_argnums=2)(np.asarray(indices), values, length)


def column(*values):
    return jnp.array(values, float)[:, None] * jnp.ones(2)


def kinds():
    """Each kind of leaf, and what it means for each of the four rows."""
    rows = traced_rows([2, -1, 0, 2, 7], column(1, NAN, 2, 4, NAN), length=4)
    return {
        "array": (column(1, 2, 3, 4), [1, 2, 3, 4]),
        "slices": (fo.Maybe(column(NAN, 8, 16, NAN), jnp.array([0, 1, 1, 0], bool)), [None, 8, 16, None]),
        "rows": (rows, [2, None, 5, None]),
        "grid of rows": (fo.Rows([[3], [-1]], column(32, NAN)[:, None]), [None, None, None, 32]),
        "one row": (fo.Rows(1, jnp.zeros(2)), [None, 0, None, None]),
        "rows on": (fo.Maybe(rows, jnp.array(True)), [2, None, 5, None]),
        "rows off": (fo.Maybe(fo.Rows([1], column(NAN)), jnp.array(False)), [None] * 4),
    }


def meaning(grad):
    dense, present = fo.densify(grad, PARAM)
    assert not np.asarray(dense)[~np.broadcast_to(present, 4)].any()
    return [row if flag else None for row, flag in zip(dense[:, 0].tolist(), np.broadcast_to(present, 4))]  # noqa: B905


def added(first, second, weight=1):
    pairs = zip(first, second, strict=True)
    return [None if a is None and b is None else (a or 0) + weight * (b or 0) for a, b in pairs]


each_kind = pytest.mark.parametrize("kind", kinds())


@each_kind
def test_densify_and_mask_undo_each_other(kind):
    grad, expected = kinds()[kind]
    assert meaning(grad) == meaning(fo.mask(*fo.densify(grad, PARAM))) == expected


@pytest.mark.sample(every=2)
@each_kind
def test_accumulate_over_every_pair_of_kinds(kind):
    new, meant = kinds()[kind]
    olds = {name: grad for name, (grad, _) in kinds().items()}
    total = jax.jit(fo.accumulate)(olds, dict.fromkeys(olds, new), weight=2.0)
    for name, (_, so_far) in kinds().items():
        assert meaning(total[name]) == added(so_far, meant, 2), name


@pytest.mark.parametrize("kind", ["slices", "rows", "rows off"])
def test_a_nan_weight_reaches_only_what_is_present(kind):
    new, meant = kinds()[kind]
    total = fo.accumulate(column(1, 1, 1, 1), new, weight=NAN)
    assert np.isnan(total[:, 0]).tolist() == [value is not None for value in meant]


@each_kind
def test_mask_and_freeze_take_a_flag_for_each_slice(kind):
    grad, meant = kinds()[kind]
    keep = jnp.array([False, True, True, False])
    expected = [value if flag else None for value, flag in zip(meant, keep, strict=True)]
    assert meaning(fo.mask(grad, keep)) == meaning(fo.freeze([grad], "0", when=~keep)[0]) == expected
    assert meaning(fo.mask(grad, jnp.array(False))) == [None] * 4


def test_flags_along_different_axes_combine():
    columns = jnp.array([[True, False]])
    for kind, rows in [("slices", [0, 1, 1, 0]), ("rows", [1, 0, 1, 0])]:
        masked = fo.mask(kinds()[kind][0], columns)
        np.testing.assert_array_equal(masked.present, np.outer(rows, [1, 0]))
    total = fo.accumulate(kinds()["slices"][0], fo.Maybe(PARAM, columns))
    np.testing.assert_array_equal(total.present, [[1, 0], [1, 1], [1, 1], [1, 0]])


def test_zeroing_keeps_the_flags_of_slices_and_empties_rows():
    zeroed = fo.zero_grad({name: grad for name, (grad, _) in kinds().items()}, set_to_none=False)
    assert meaning(zeroed["slices"]) == [None, 0, 0, None]
    assert meaning(zeroed["rows"]) == meaning(zeroed["rows on"]) == [None] * 4
    assert zeroed["rows on"].present
    assert fo.zero_grad([kinds()["rows"][0]]) == [None]


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("order", [2, 1, 3.5, np.inf, -np.inf, -1])
def test_norms_count_what_is_present_after_summing_repeats(order):
    names = ["slices", "rows", "grid of rows", "rows on", "rows off"]
    grads = [kinds()[name][0] for name in names]
    elements = np.repeat([value for name in names for value in kinds()[name][1] if value is not None], 2)
    expected = np.linalg.norm(elements, order)
    clipped, norm = fo.clip_grad_norm(grads, 0.1, order)
    np.testing.assert_allclose([norm, fo.grad_norm(grads, order)], expected, rtol=1e-14)
    assert meaning(clipped[1])[2] == pytest.approx(5 * 0.1 / (expected + 1e-6))


def test_grad_norm_leaves_flags_out():
    grads = {"on": fo.Maybe(jnp.array([0.03, 0.04]), True), "off": fo.Maybe(jnp.ones(2), False), "none": None}
    assert fo.grad_norm(grads) == pytest.approx(0.05)
    assert fo.grad_norm(None) == fo.grad_norm(grads["off"], -1) == 0
    assert fo.grad_norm(kinds()["slices"][0], 0) == 2


def test_clamping_sums_repeats_first():
    for kind in ("rows", "rows on"):
        assert meaning(fo.clip_grad_value(kinds()[kind][0], 4.5)) == [2, None, 4.5, None]


@each_kind
def test_unscale_looks_only_at_what_is_present(kind):
    scaler = fo.GradScaler(init_scale=4)
    grad, meant = kinds()[kind]
    unscaled, state = scaler.unscale(grad, scaler.init())
    assert all(jax.tree.leaves(state.unscaled))
    assert meaning(unscaled) == added([None] * 4, meant, 0.25)
    spoilt = fo.accumulate(None, grad, weight=np.inf)
    assert all(jax.tree.leaves(scaler.unscale(spoilt, scaler.init())[1].unscaled)) == (kind == "rows off")


def test_coalesced_rows_are_sorted_unique_and_wide():
    rows = coalesced(traced_rows(np.uint8([3, 0, 3, 9]), jnp.array([256, 1, 1, NAN], jnp.bfloat16), length=5))
    assert (rows.indices.tolist(), rows.values.tolist()) == ([0, 3, 7, 8], [1, 257, 0, 0])
    assert coalesced(fo.Rows([], jnp.ones((0, 2)))).values.shape == (0, 2)


def window(carry, new):
    return jax.lax.scan(lambda total, grad: (fo.accumulate(total, grad), None), carry, new)[0]


@pytest.mark.parametrize("told", [{"stacked": {"": 0}}, {"rows": {"": 12}}], ids=["stack", "table"])
def test_rows_accumulate_in_a_loop_carry(told):
    rng, table = np.random.default_rng(0), jnp.zeros((30, 2))
    run = jax.jit(lambda new: fo.densify(window(fo.absent_like(table, **told), new), table))
    for _ in range(20):
        indices = rng.choice([-1, 99, *rng.choice(30, 12, replace=False)], (5, 8))
        values, flags = rng.normal(size=(5, 8, 2)), rng.random(5) < 0.8
        counted = (indices >= 0) & (indices < 30) & flags[:, None]
        values[~counted] = NAN
        expected = np.zeros((30, 2))
        np.add.at(expected, indices[counted], values[counted])
        dense, present = run(fo.Maybe(fo.Rows(indices, values), flags))
        np.testing.assert_allclose(dense, expected, atol=1e-14)
        np.testing.assert_array_equal(present, np.isin(np.arange(30), indices[counted]))


def test_flags_accumulate_in_a_loop_carry_on_any_axis():
    flags = jnp.array([[[True, False, False]], [[True, False, True]]])
    carry = fo.absent_like(jnp.zeros((2, 3), jnp.bfloat16), stacked={"": -1})
    total = window(carry, fo.Maybe(jnp.ones((2, 2, 3), jnp.bfloat16), flags))
    assert_same_bits(total, fo.Maybe(np.float32([[2, 0, 1]] * 2), np.array([[True, False, True]])))


def test_rows_that_were_dropped_from_a_carry_make_room():
    full = fo.accumulate(fo.absent_like(PARAM, rows={"": 2}), fo.Rows([0, 1], column(1, 2)))
    for flag, expected in [(jnp.arange(4) == 1, [None, 2, None, 4]), (jnp.array(False), [None] * 3 + [4])]:
        assert meaning(fo.accumulate(fo.mask(full, flag), fo.Rows([3], column(4)))) == expected


def test_overflowing_a_carry_is_an_error():
    carry = fo.absent_like({"table": PARAM}, rows={"table": 2})
    fits, too_many = ({"table": fo.Rows([[0, 1], [1, last]], jnp.ones((2, 2, 2)))} for last in (0, 3))
    message = "'table' hold 3 distinct rows so far; expected at most 2"
    with pytest.raises(ValueError, match=message):
        fo.accumulate(carry, too_many)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(jax.jit(window)(carry, too_many))
    mapped = jax.vmap(window, (None, 0))(carry, jax.tree.map(lambda x: jnp.stack([x, x]), fits))
    assert mapped["table"].value.values.sum() == 16


def rows(indices=(0,), shape=(1, 2), **options):
    return {"w": fo.Rows(indices, jnp.ones(shape), **options)}


W = {"w": PARAM}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fo.densify(rows([0.0]), W), TypeError, r"indices of the Rows at 'w' are float64\[1\]"),
        (
            lambda: fo.densify(rows(shape=(1, 3)), W),
            ValueError,
            r"'w' have shape \(1, 3\); expected \(1, 2\)",
        ),
        (lambda: fo.grad_norm(rows(shape=(2, 2))), ValueError, r"'w' have shape \(2, 2\); expected \(1, 2\)"),
        (lambda: fo.densify(rows(shape=1), {"w": 1.0}), ValueError, "'w' is Rows.*scalar"),
        (lambda: rows([-2]), ValueError, "index -2.*do not count from the end"),
        (lambda: rows(length=2.5), TypeError, "length is 2.5"),
        (lambda: fo.densify(fo.mask(rows(), np.ones(3, bool)), W), ValueError, "'w'.*3 rows; expected 4"),
        (lambda: fo.mask(rows(length=4), np.ones(3, bool)), ValueError, r"'w' has shape \(3,\)"),
        (lambda: fo.mask(rows(), np.ones((1, 2), bool)), ValueError, "'w'.*length="),
        (
            lambda: fo.freeze(W, "w", np.ones(2, bool)),
            ValueError,
            r"'w' has shape \(2,\).*prefix of \(4, 2\)",
        ),
        (lambda: fo.grad_norm({"w": fo.Maybe(rows()["w"], np.ones(4, bool))}), ValueError, "'w'.*scalar"),
        (lambda: fo.grad_norm(W, NAN), ValueError, "norm_type"),
        (lambda: fo.accumulate(rows(), rows(shape=(1, 3))), ValueError, "'w' have shape"),
        (lambda: fo.accumulate(rows(length=5), W), ValueError, "'w' has shape"),
        (lambda: fo.accumulate(fo.absent_like(W), rows()), TypeError, "At 'w'.*rows=.*stacked="),
        (lambda: fo.accumulate(fo.absent_like(W, rows={"w": 2}), W), TypeError, "'w' is dense"),
        (lambda: fo.absent_like(W, rows={"v": 2}), ValueError, "'v' of rows= matches no parameter"),
        (lambda: fo.absent_like(W, rows={"w": 0}), ValueError, "positive whole number"),
        (lambda: fo.absent_like(W, rows="w"), TypeError, "rows is 'w'"),
        (lambda: fo.absent_like(W, stacked={"*": 2}), ValueError, r"'w' has shape \(4, 2\)"),
        (lambda: fo.absent_like(W, stacked={"*": (1, -1)}), ValueError, "distinct axes"),
        (lambda: fo.absent_like(W, stacked="w"), TypeError, "stacked is 'w'"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_life_cycle_under_strict_promotion(dtype):
    params, scaler = {"stack": PARAM.astype(dtype), "table": PARAM.astype(dtype)}, fo.GradScaler()

    def chain(new, keep):
        grads = fo.absent_like(params, stacked={"stack": 0}, rows={"table": 3})
        grads = fo.accumulate(fo.accumulate(grads, new, weight=0.5), fo.zero_grad(new, set_to_none=False))
        grads = fo.clip_grad_value(fo.accumulate(fo.mask(new, keep), grads), 3.0)
        grads = scaler.unscale(fo.clip_grad_norm(grads, 1.0, 3)[0], scaler.init())[0]
        return fo.densify(grads, params), fo.grad_norm(grads)

    new = {"stack": kinds()["slices"][0], "table": kinds()["rows"][0]}
    args = map_values(lambda value: value.astype(dtype), new), jnp.arange(4) > 0
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jax.jit(chain)(*args)
    assert found[0][1]["table"].tolist() == [True, False, True, False]
    assert 0 < found[1] < 1
