"""`fo.memory_report` on steps of many shapes."""

import functools
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest

import functional_optim as fo
from tests.support import require

pytestmark = [pytest.mark.usefixtures("x32"), pytest.mark.usual_compiler]
OPT = fo.adamw()
PARAMS = {name: jax.ShapeDtypeStruct((64, 64), jnp.float32) for name in ("first", "second")}
BATCH = jax.ShapeDtypeStruct((8, 64), jnp.float32)
SIZE = 2 * 64 * 64 * 4


def loss_fn(params, x):
    return jnp.sum(jnp.tanh(x @ params["first"]) @ params["second"])


def dropped(params, state, x):
    return OPT.step(params, fo.grad(loss_fn)(params, x), state)


def state_of(params=PARAMS, opt=OPT):
    return jax.eval_shape(opt.init, params)


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def report_on(*args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = fo.memory_report(*args, **kwargs)
    assert {str(warning.message) for warning in caught} >= set(report.warnings)
    return report


def test_the_figures_are_the_compiled_programs(capsys):
    step, args = jax.jit(dropped, donate_argnums=(0, 1)), (PARAMS, state_of(), BATCH)
    report, sizes = report_on(step, *args), step.lower(*args).compile().memory_analysis()
    assert (report.parameters, report.gradients, report.warnings) == (SIZE, 0, ())
    assert (report.optimizer_state, report.other_inputs) == (nbytes(args[1]), nbytes(BATCH))
    assert report.temporaries == sizes.temp_size_in_bytes > 0
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    assert report.total == held + sizes.temp_size_in_bytes
    assert "parameters         32.00 KiB   1.00x" in capsys.readouterr().out


@pytest.mark.parametrize(("donate", "names", "copies"), [(None, "params, state", 3), (0, "state", 2)])
def test_state_that_is_not_donated(donate, names, copies):
    report = report_on(dropped, PARAMS, state_of(), BATCH, donate_argnums=donate)
    (warning,) = report.warnings
    assert f"not donated, so the step holds it twice: {names}." in warning
    assert report.new_outputs // SIZE == copies


def test_a_donation_that_cannot_be_used():
    def step(params, state, x):
        params, state = dropped(params, state, x)
        return jax.tree.map(lambda p: p.astype(jnp.bfloat16), params), state

    (warning,) = report_on(step, PARAMS, state_of(), BATCH, donate_argnums=(0, 1)).warnings
    assert warning.startswith("32.00 KiB of state is donated but not reused")


def cleared_early(params, state, buffers, x):
    buffers = fo.accumulate(fo.zero_grad(buffers, set_to_none=False), fo.grad(loss_fn)(params, x))
    return *OPT.step(params, buffers, state), buffers


def cleared_late(params, state, buffers, x):
    buffers = fo.accumulate(buffers, fo.grad(loss_fn)(params, x))
    return *OPT.step(params, buffers, state), fo.zero_grad(buffers, set_to_none=False)


@pytest.mark.parametrize("step", [cleared_early, cleared_late])
@pytest.mark.parametrize("kind", ["arrays", "maybe", "none"])
def test_carried_gradients_under_any_name(step, kind):
    grads = {"arrays": PARAMS, "maybe": jax.eval_shape(fo.absent_like, PARAMS), "none": None}[kind]
    report = report_on(step, PARAMS, state_of(), grads, BATCH, donate_argnums=(0, 1, 2))
    (warning,) = report.warnings
    assert "gradient buffers are carried between steps" in warning
    assert (report.gradients, report.other_inputs) == (nbytes(grads) or SIZE, nbytes(BATCH))


def test_gradients_that_only_enter_are_not_carried():
    report = report_on(OPT.step, PARAMS, {**PARAMS, "second": None}, state_of(), donate_argnums=(0, 2))
    assert (report.parameters, report.gradients, report.warnings) == (SIZE, SIZE // 2, ())


def test_copies_of_the_weights_are_not_gradients():
    def step(frozen, carry, x):
        slow, params, state = carry["slow"], carry["params"], carry["state"]
        params, state = dropped(params, state, x * loss_fn(frozen, x))
        return {"slow": jax.tree.map(jnp.add, slow, params), "params": params, "state": state}

    carry = {"slow": PARAMS, "params": PARAMS, "state": state_of()}
    report = report_on(step, PARAMS, carry, BATCH, donate_argnums=1)
    assert (report.gradients, report.other_inputs, report.warnings) == (0, 2 * SIZE + nbytes(BATCH), ())


def test_one_bare_array_of_parameters_after_the_batch():
    def step(x, w, state):
        return OPT.step(w, fo.grad(lambda w: jnp.sum(x @ w))(w), state)

    report = report_on(step, BATCH, PARAMS["first"], state_of(PARAMS["first"]), donate_argnums=(1, 2))
    assert (report.parameters, report.warnings) == (SIZE // 2, ())


def test_static_and_keyword_arguments_with_a_scaler_and_a_key():
    scaler = fo.GradScaler()

    @functools.partial(jax.jit, static_argnums=0, donate_argnames=("params", "state"))
    def step(rows, key, scaler_state, *, params, state):
        grads = fo.grad(loss_fn)(params, jax.random.normal(key, (rows, 64)))
        return scaler.step(OPT, params, grads, state, scaler_state)

    report = report_on(step, 8, jax.random.key(0), scaler.init(), params=PARAMS, state=state_of())
    assert (report.parameters, report.other_inputs, report.warnings) == (SIZE, 8, ())


@pytest.mark.parametrize("tx", [OPT, optax.adamw(1e-3)], ids=["ours", "optax"])
def test_a_flax_train_state(tx):
    make = functools.partial(require("flax.training.train_state").TrainState.create, apply_fn=None, tx=tx)
    train = jax.eval_shape(lambda params: make(params=params), PARAMS)
    report = report_on(lambda t, x: t.apply_gradients(grads=jax.grad(loss_fn)(t.params, x)), train, BATCH)
    assert (report.parameters, report.optimizer_state) == (SIZE, nbytes(train.opt_state))
    assert "t.params, t.opt_state" in report.warnings[0]


def test_sharded_state_is_counted_for_one_device():
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    params = {name: p.update(sharding=jax.NamedSharding(mesh, jax.P())) for name, p in PARAMS.items()}
    state = fo.distributed.init_sharded(OPT, params, "data")
    unread = state.slots["exp_avg"]
    report = report_on(
        lambda p, s, grads: dropped(p, s, jnp.ones(64)), params, state, unread, donate_argnums=(0, 1)
    )
    assert (report.devices, report.parameters, report.gradients) == (4, SIZE, SIZE // 4)
    assert (report.optimizer_state, report.warnings) == (SIZE // 2 + nbytes(state._replace(slots={})), ())


def test_seven_billion_parameters_need_no_memory(capsys):
    params = {name: jax.ShapeDtypeStruct((60_000, 60_000), jnp.float32) for name in PARAMS}
    batch = jax.ShapeDtypeStruct((8, 60_000), jnp.float32)
    report = report_on(dropped, params, state_of(params), batch, donate_argnums=(0, 1))
    assert report.parameters == 4 * 7_200_000_000
    assert "53.64 GiB   2.00x" in capsys.readouterr().out


def test_errors():
    with pytest.raises(TypeError, match="expected a function"):
        fo.memory_report(PARAMS)


def test_an_average_that_is_not_donated():
    params, opt, averager = {"w": jax.ShapeDtypeStruct((64, 64), "float32")}, fo.sgd(), fo.ema()

    def step(params, state, average):
        return *opt.step(params, params, state), averager.update(average, params)

    arguments = params, jax.eval_shape(opt.init, params), jax.eval_shape(averager.init, params)
    with pytest.warns(UserWarning, match="not donated, so the step holds it twice: average"):
        fo.memory_report(step, *arguments, donate_argnums=(0, 1))
    assert not fo.memory_report(step, *arguments, donate_argnums=(0, 1, 2)).warnings
