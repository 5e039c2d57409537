"""No state is silently misread or changed: restored containers, integer slots, and many groups."""

import collections

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functional_optim as fo
from tests.engine.optimizers import ALL, matrices, random_like
from tests.support import assert_same_bits

REORDERED = {
    "string keys": lambda tree: {str(key): value for key, value in tree.items()},
    "reversed": lambda tree: collections.OrderedDict(reversed(tree.items())),
    "list": lambda tree: list(tree.values()),
}


@pytest.mark.parametrize("restore", REORDERED.values(), ids=REORDERED)
def test_slots_that_came_back_in_another_order_stay_with_their_leaves(restore):
    opt, params = fo.adam(0.1), {i: jnp.full(2, i + 1.0) for i in range(12)}
    params, state = opt.step(params, params, opt.init(params))
    restored = state._replace(slots={name: restore(tree) for name, tree in state.slots.items()})
    expected, found = (opt.step(params, params, each) for each in (state, restored))
    assert_same_bits(found[0], expected[0])
    assert_same_bits(found[1].slots, {name: restore(tree) for name, tree in expected[1].slots.items()})


def test_parameters_that_came_back_in_another_order_are_refused():
    opt, params = fo.adam(), dict.fromkeys(range(12), jnp.ones(2))
    restored = REORDERED["string keys"](params)
    with pytest.raises(ValueError, match="another parameter tree.* in order"):
        opt.step(restored, restored, opt.init(params))


class Counting(fo.Rule):
    """Counts from past the last integer that float32 holds."""

    def init(self, param, options):
        return {"hits": jnp.full(param.shape, 2**24, jnp.int32), "seen": jnp.zeros((), bool), "total": 0}

    def init_scalars(self, options):
        return {"calls": 2**24, "half": 1}

    def coefficients(self, options, step, scalars):
        return {"calls": scalars["calls"] + 1, "half": scalars["half"] / 2}

    def update(self, param, grad, slots, c):
        return param - c.lr * grad, {
            "hits": slots["hits"] + (grad > 0),
            "seen": jnp.ones((), bool),
            "total": slots["total"] + grad.sum(),
        }


@pytest.mark.parametrize("options", [{}, {"moment_dtype": "bfloat16"}, {"stacked": {"": 0}}], ids=str)
def test_integer_slots_and_scalars_stay_integers(options, x32):
    opt, param = fo.Optimizer(Counting(), {"lr": 0.1}, **options), jnp.full((2, 1), 0.25)
    state = opt.step(param, fo.Maybe(param, jnp.array(True)), opt.init(param))[1]
    chex.assert_trees_all_equal_shapes_and_dtypes(state, opt.init(param))
    assert state.slots["hits"].tolist() == [[2**24 + 1]] * 2
    assert state.slots["seen"].dtype == bool
    assert state.slots["total"].sum() == 0.5
    assert (state.scalars["calls"][0].item(), state.scalars["half"][0].item()) == (2**24 + 1, 0.5)


def test_integer_slots_that_format_1_stored_as_floats_go_on(x32):
    opt, param = fo.Optimizer(Counting(), {"lr": 0.1}), jnp.ones(2)
    state = opt.init(param)
    state = state._replace(slots=jax.tree.map(lambda slot: jnp.ones(slot.shape), state.slots))
    assert opt.step(param, param, state)[1].slots["hits"].tolist() == [2.0, 2.0]


def test_a_misspelt_coefficient_is_named():
    class Misspelt(fo.Rule):
        def update(self, param, grad, slots, c):
            return param - c.lrr * grad, slots

    opt = fo.Optimizer(Misspelt(), {"lr": 0.1})
    with pytest.raises(AttributeError, match="c.lrr is neither .* Did you mean 'lr'"):
        opt.step(1.0, 1.0, opt.init(1.0))


@pytest.mark.parametrize("scheduler", [None, fo.schedulers.StepLR(1), fo.schedulers.ReduceLROnPlateau()])
def test_the_program_does_not_grow_with_the_groups(scheduler):
    params = random_like([np.empty(2)] * 40, 0)
    rates = [0.1 * 0.9**i for i in range(40)]
    opt = fo.adamw(groups=[fo.Group(str(i), lr=lr) for i, lr in enumerate(rates)], scheduler=scheduler)
    text = jax.jit(opt.step).lower(params, params, opt.init(params)).as_text()
    assert text.count("exponential_minus_one") == 2  # the two bias corrections
    expected = [p * (1 - lr * 0.01) - lr * p / (abs(p) + 1e-8) for p, lr in zip(params, rates, strict=True)]
    chex.assert_trees_all_close(opt.step(params, params, opt.init(params))[0], expected, rtol=1e-13)


@pytest.mark.parametrize("name", ALL)
def test_update_needs_no_params_unless_it_depends_on_them(name):
    opt = ALL[name](**{} if name in ("rprop", "adafactor", "asgd") else {"weight_decay": 0.0})
    params, grads = matrices(), {"a": matrices(1)["a"], "b": None}
    state = opt.init(params)
    if name in ("adafactor", "asgd"):
        with pytest.raises(ValueError, match="params is None.*update depends on them"):
            opt.update(grads, state)
        return
    updates, new_state = opt.update(updates=grads, state=state)
    found = optax.apply_updates(params, updates), new_state
    chex.assert_trees_all_close(found, opt.step(params, grads, state), rtol=1e-12)


def test_update_takes_both_names_for_the_gradients():
    opt, params = fo.sgd(0.5), {"w": jnp.ones(1), "idle": jnp.ones(1), "nothing": None}
    for name in ("grads", "updates"):
        updates, _ = opt.update(**{name: params}, state=opt.init(params))
        assert updates["w"] == -0.5
    with pytest.raises(ValueError, match="params is None.* a place for each"):
        opt.update({"w": params["w"]}, opt.init(params))


@pytest.mark.parametrize(
    "opt",
    [
        fo.nadam(scheduler=fo.schedulers.ReduceLROnPlateau(), groups=[fo.Group("a", lr=0.1)]),
        fo.muon(),
        optax.chain(optax.clip(1.0), fo.adam(stacked={"a": 0})),
    ],
    ids=["nadam", "muon", "chain"],
)
def test_tree_map_params_finds_the_slots(opt):
    state = opt.init(matrices())
    specs = {"a": jax.P("x"), "b": jax.P("y")}
    mapped = optax.tree.map_params(
        opt, lambda _, spec: spec, state, specs, transform_non_params=lambda _: jax.P()
    )
    mapped = optax.tree.get(mapped, "State") if not isinstance(mapped, fo.State) else mapped
    assert mapped.slots and all(tree == specs for tree in mapped.slots.values())
    assert mapped.steps == mapped.count == jax.P()


@pytest.mark.parametrize("opt", [fo.adafactor(), fo.adam(groups=[fo.Group("a", fo.sgd())])])
def test_tree_map_params_takes_slots_that_only_some_leaves_have(opt):
    state = opt.init(matrices())
    mapped = optax.tree.map_params(opt, lambda slot: slot + 1, state)
    assert_same_bits(mapped, state._replace(slots=jax.tree.map(jnp.ones_like, state.slots)))


def test_optaxs_get_and_set_reach_the_count_and_the_slots():
    tx, params = optax.chain(optax.clip(1.0), fo.adam(lambda count: 0.5**count)), jnp.ones(1)
    state = optax.tree.set(tx.init(params), count=jnp.int32(2))
    updates, state = tx.update(params, state)
    np.testing.assert_allclose((updates[0], optax.tree.get(state, "exp_avg")[0]), (-0.25, 0.1))
    assert optax.tree.get(state, "count") == 3
