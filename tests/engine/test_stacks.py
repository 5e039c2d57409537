"""A stacked leaf against the same slices as leaves of their own, and rows against whole tables."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim.backends.choice import pretend
from functional_optim.jax_compat.lowering import Target
from tests.engine.optimizers import ALL, both_paths, random_like
from tests.support import assert_same_bits


def slices(array, axes):
    moved = np.moveaxis(np.asarray(array), axes, range(len(axes)))
    return list(moved.reshape(-1, *moved.shape[len(axes) :]))


def two_steps(opt, params, *grads):
    state = opt.init(params)
    for each in grads:
        params, state = opt.step(params, each, state)
    return params, state


@pytest.mark.sample(every=7)
@pytest.mark.parametrize("axes", [(1,), (0, 1), (0, 2)], ids=str)
@pytest.mark.parametrize("name", ["adam", "adamw-xla", "nadam", "rprop", "adafactor"])
def test_slices_step_as_leaves_of_their_own(name, axes):
    param, *grads = random_like([np.empty((2, 3, 2, 5))] * 3, 0)
    shape = [n if axis in axes else 1 for axis, n in enumerate(param.shape[: axes[-1] + 1])]
    flags = [np.arange(np.prod(shape)).reshape(shape) % n == 0 for n in (3, 2)]
    rates = np.linspace(0.1, 0.2, flags[0].size)
    stacked = ALL[name](rates.reshape([param.shape[a] for a in axes]), stacked={"": axes}, max_grad_norm=1.0)
    apart = ALL[name](groups=[fo.Group(str(i), lr=lr) for i, lr in enumerate(rates)], max_grad_norm=1.0)
    found, state = two_steps(stacked, param, *map(fo.Maybe, grads, flags))
    masked = (fo.mask(slices(g, axes), list(f.ravel())) for g, f in zip(grads, flags, strict=True))
    expected, expected_state = two_steps(apart, slices(param, axes), *masked)
    chex.assert_trees_all_close(slices(found, axes), expected, rtol=1e-12)
    chex.assert_trees_all_close((state.steps, state.scalars), (expected_state.steps, expected_state.scalars))
    assert_same_bits(slices(found, axes)[1], slices(param, axes)[1])
    assert stacked.step_counts(found, state)[""].shape == tuple(param.shape[a] for a in axes)


@pytest.mark.sample(every=5)
@pytest.mark.parametrize(
    "target", [None, Target("cuda"), Target(sharded=True)], ids=["own", "gpu", "sharded"]
)
@pytest.mark.parametrize("options", [{}, {"moment_dtype": "bfloat16", "master_weights": True}], ids=len)
def test_rows_of_a_stack_are_its_present_slices(options, target, x32):
    param, values = random_like([np.empty((5, 2, 33), jnp.bfloat16), np.empty((4, 2, 33), "float32")], 0)
    # XLA fuses other multiplications and additions in each program, so an update's last bit may differ. Two
    # steps of 0.1 must then not cancel a weight, or that bit would be most of what is left.
    param += jnp.sign(param) / 2
    rows = fo.Rows(jnp.array([3, -1, 0, 3]), values.at[1].set(jnp.nan))
    flagged = fo.Maybe(fo.densify(rows, param.astype("float32"))[0], jnp.array([1, 0, 0, 1, 0], bool))
    opt = fo.adamw(0.1, stacked={"": (0, 1)}, skip_nonfinite=True, **options)
    with pretend(target):
        found, expected = (two_steps(opt, param, grad, grad) for grad in (rows, flagged))
    chex.assert_trees_all_close(found, expected, rtol=1e-6)
    assert found[1].steps.tolist() == [2, 2, 0, 0, 0, 0, 2, 2, 0, 0]


@pytest.mark.sample(every=3)
@both_paths
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_rows_of_a_table_round_as_the_whole_table_does(dtype, fused, x32):
    table, values = random_like([np.empty((6, 40), dtype), np.empty((2, 40), dtype)], 0)
    rows = fo.Rows(jnp.array([4, 1]), values)
    opt = fo.adagrad(0.1, moment_dtype="bfloat16", max_grad_norm=1.0, fused=fused)
    found, expected = (two_steps(opt, table, grad, grad) for grad in (rows, fo.densify(rows, table)[0]))
    chex.assert_trees_all_close(found, expected, rtol=1e-6)


@pytest.mark.parametrize("grad", [fo.Rows([], jnp.ones((0, 2))), fo.Rows([-1], jnp.ones((1, 2)))])
@both_paths
def test_no_rows_are_still_a_step_of_the_table(grad, fused):
    table = jnp.ones((3, 2))
    found, state = two_steps(fo.sparse_adam(fused=fused), table, grad, fo.Maybe(grad, jnp.array(False)))
    assert_same_bits(found, table)
    assert state.steps == 1


def test_update_and_extend_understand_stacks():
    opt, old = fo.nadam(0.1, stacked={"b": 0}), {"b": jnp.ones((3, 2))}
    grads = {"b": fo.Rows([2], jnp.ones((1, 2)))}
    updates, state = opt.update(grads, opt.init(old), old)
    chex.assert_trees_all_close(old["b"] + updates["b"], two_steps(opt, old, grads)[0]["b"])
    grown = {"a": jnp.ones(2), **old}
    extended = opt.extend(state, old, grown)
    assert extended.steps.tolist() == [0, 0, 0, 1]
    assert_same_bits(extended.scalars["mu_product"][1:], state.scalars["mu_product"])


def test_a_schedule_acts_on_the_rate_of_each_slice():
    scheduler = fo.schedulers.SequentialLR([fo.schedulers.ConstantLR(0.5, 1), fo.schedulers.StepLR(9)], [1])
    opt = fo.sgd(groups=[fo.Group("w", lr=[1.0, 4.0])], stacked={"w": 0}, scheduler=scheduler)
    ones = {"w": jnp.ones((2, 1))}
    assert two_steps(opt, ones, ones, ones)[0]["w"].tolist() == [[-0.5], [-5.0]]


PARAMS = {"w": jnp.ones((3, 2)), "b": jnp.ones(2)}
ROWS = {"w": fo.Rows([0], jnp.ones((1, 2)))}


@pytest.mark.parametrize(
    ("make", "grads", "message"),
    [
        (lambda: fo.sgd(stacked={"w": 2}), None, r"'w' has shape \(3, 2\); expected distinct axes"),
        (lambda: fo.sgd(stacked={"x": 0}), None, "'x' of stacked= matches no parameter"),
        (
            lambda: fo.sgd(np.ones(3), stacked={"w": 0}),
            None,
            r"lr has shape \(3,\), but .* 'b' is not stacked",
        ),
        (lambda: fo.sgd(np.ones(3), stacked={"*": 0}), None, r"'b' is stacked .* a prefix of \(2,\)"),
        (lambda: fo.sgd([1, -1], stacked={"*": 0}), None, r"lr\[1\] is -1.0"),
        (lambda: fo.sgd(np.ones(3)), None, r"lr has shape \(3,\); expected a scalar"),
        (lambda: fo.muon(stacked={"w": 0}, frozen="b"), None, r"a slice of the parameter 'w': .* \(2,\)"),
        (fo.sgd, {"w": fo.Maybe(PARAMS["w"], jnp.ones(3, bool))}, "'w' .* is not declared stacked"),
        (lambda: fo.sgd(stacked={"w": 1}), ROWS, "'w' is Rows, which list indices of axis 0"),
        (fo.adam, ROWS, "'w' is Rows, which this Adam does not take. Use fo.sparse_adam"),
        (lambda: fo.adagrad(weight_decay=0.1), ROWS, "'w' is Rows, .* weight_decay is not 0"),
        (fo.sparse_adam, PARAMS, "'b' is an array; SparseAdam expects fo.Rows"),
    ],
)
def test_bad_input(make, grads, message):
    with pytest.raises((TypeError, ValueError), match=message):
        two_steps(make(), PARAMS, grads)


@pytest.mark.parametrize("stacked", [None, {"w": 1}])
def test_a_state_made_with_another_stacked_is_refused(stacked):
    state = fo.sgd(stacked=stacked).init(PARAMS)
    with pytest.raises(ValueError, match=r"The state has 'w' .* axes \(0,\).* another stacked="):
        fo.sgd(stacked={"w": 0}).step(PARAMS, PARAMS, state)
    with pytest.raises(ValueError, match=r"The state has 'w' "):
        fo.sgd(stacked={"w": 0}).extend(
            fo.sgd(stacked=stacked).step(PARAMS, PARAMS, state)[1], PARAMS, PARAMS
        )


def test_a_step_can_be_differentiated_through_rows():
    opt = fo.adagrad(0.1, initial_accumulator_value=1.0)
    table, indices = jnp.ones((3, 2)), jnp.array([2, -1])

    def moved(values, sparse):
        rows = fo.Rows(indices, values)
        return opt.step(table, rows if sparse else fo.densify(rows, table)[0], opt.init(table))[0].sum()

    values = jnp.array([[1.0, 2.0], [jnp.nan, 1.0]])
    chex.assert_trees_all_close(*(jax.grad(moved)(values, sparse) for sparse in (True, False)))


@pytest.mark.sample(every=5)
@pytest.mark.parametrize("spec", [jax.P(), jax.P("d"), jax.P(None, "d")], ids=str)
@pytest.mark.parametrize("options", [{}, {"stacked": {"": 0}}], ids=["table", "stack"])
def test_rows_from_a_batch_that_an_explicit_axis_shards(options, spec):
    opt = fo.sparse_adam(0.1, max_grad_norm=1.0, **options)
    table, ids = random_like(np.empty((16, 4)), 0), jnp.array([[1, 2], [1, 5], [9, 1], [15, 0]])

    def step(table, ids, **sharding):
        grads = fo.grad(lambda t: jnp.sum(t.at[ids].get(**sharding) ** 3), sparse="*")(table)
        return opt.step(table, grads, opt.init(table))

    expected = jax.jit(step)(table, ids)
    with jax.set_mesh(
        jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))
    ):
        table, ids = jax.device_put(table, spec), jax.device_put(ids, jax.P("d"))
        found = jax.jit(lambda *args: step(*args, out_sharding=jax.P("d")))(table, ids)
    assert found[0].sharding.is_equivalent_to(table.sharding, 2)
    chex.assert_trees_all_close(jax.device_get(found), expected, rtol=1e-13)


@both_paths
def test_an_absent_slice_keeps_every_bit(fused):
    params = {"w": jnp.array([[-0.0, np.nan, np.inf, 1e-310], [1, 2, 3, 4]])}
    opt = fo.adamw(stacked={"w": 0}, fused=fused)
    state = opt.step(params, {"w": jnp.ones((2, 4))}, opt.init(params))[1]
    for grad in (fo.Maybe(params["w"], jnp.array([False, True])), fo.Rows([1, -1], params["w"][::-1])):
        new, after = opt.step(params, {"w": grad}, state)
        assert_same_bits(*jax.tree.map(lambda x: x[0], [(new, after.slots), (params, state.slots)]))
        assert opt.step_counts(params, after)["w"].tolist() == [1, 2]


W = {"w": jnp.ones((4, 3))}


def step(grad, made_with=None, **options):
    opt = fo.adamw(**options)
    return opt.step(W, {"w": grad}, (opt if made_with is None else fo.adamw(stacked=made_with)).init(W))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: step(None, stacked={"w": 2}), r"'w' has shape \(4, 3\)"),
        (lambda: step(None, stacked={"v": 0}), "'v'.* matches no parameter"),
        (lambda: step(fo.Maybe(W["w"], jnp.ones(3, bool)), stacked={"w": 0}), r"'w' has shape \(3,\)"),
        (lambda: step(fo.Maybe(W["w"], jnp.ones(4, bool))), "'w'.*not declared stacked"),
        (lambda: step(fo.Maybe(W["w"], jnp.ones(4, bool)), stacked={"w": 1}), r"'w'.*only along \(1,\)"),
        (lambda: step(None, made_with={}, stacked={"w": 0}), "(?s)(?=.*'w').*stacked"),
        (lambda: step(None, made_with={"w": 1}, stacked={"w": 0}), "(?s)(?=.*'w').*stacked"),
        (lambda: step(None, made_with={"w": 0}), "(?s)(?=.*'w').*stacked"),
        (lambda: step(W["w"], lr=jnp.ones(3), stacked={"w": 0}), "'w'"),
    ],
)
def test_bad_input_names_the_leaf(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_state_for_another_axis_of_the_same_length_is_refused():
    square = {"w": jnp.ones((3, 3))}
    with pytest.raises(ValueError, match="stacked"):
        fo.adamw(stacked={"w": 0}).step(square, square, fo.adamw(stacked={"w": 1}).init(square))


def test_float_indices_are_refused_by_name():
    opt, params = fo.sparse_adam(), {"table": jnp.ones((3, 2))}
    with pytest.raises(TypeError, match="indices of the Rows at 'table' are float"):
        opt.step(params, {"table": fo.Rows(jnp.zeros(1), jnp.ones((1, 2)))}, opt.init(params))
