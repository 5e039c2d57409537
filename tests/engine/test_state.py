"""No state is silently misread or changed: restored containers, and a rule's integer slots."""

import collections

import chex
import jax
import jax.numpy as jnp
import pytest

import functional_optim as fo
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
        return {"hits": jnp.full(param.shape, 2**24, jnp.int32), "seen": jnp.zeros((), bool), "total": 0.0}

    def init_scalars(self, options):
        return {"calls": 2**24, "half": 1.0}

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


def test_floats_for_an_integer_slot_or_scalar_are_an_error():
    class FloatSlot(Counting):
        def init(self, param, options):
            return {**super().init(param, options), "total": 0}

    class FloatScalar(Counting):
        def init_scalars(self, options):
            return {"calls": 0, "half": 1}

    for rule, name in ((FloatSlot(), "total"), (FloatScalar(), "half")):
        opt, param = fo.Optimizer(rule, {"lr": 0.1}), jnp.ones(2)
        with pytest.raises(TypeError, match=f"for '{name}'; expected int.*0.0"):
            opt.step(param, param, opt.init(param))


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
