"""Ordinary slips that would void the guarantee are refused, or are harmless."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from functional_optim.privacy import Batch
from functional_optim.privacy.stamps import implausible_size
from tests.privacy.setups import advance, compiled, gradients, ones, private, start
from tests.support import assert_same_bits

DATA = {"w": np.arange(1.0, 9.0)[:, None]}
WHOLE = private(sample_rate=1.0)


def assert_refused(dp, carry, batch, message):
    with pytest.raises(ValueError, match=message):
        advance(dp, *carry, batch)
    assert_same_bits(compiled(dp, *carry, batch), (carry[0], carry[1]._replace(refused=carry[1].refused + 1)))


def pieces(size, dp=WHOLE, data=DATA, seed=0):
    return list(dp.batches(data, start(dp, seed)[1], physical_batch_size=size, steps=1))


@pytest.mark.parametrize(
    "slip",
    [
        lambda batch: batch._replace(mask=None, data={"w": batch.data["w"] / 2}),
        lambda batch: batch._replace(mask=~batch.mask),
        lambda batch: batch._replace(last=False),
    ],
    ids=["no mask", "inverted mask", "another last"],
)
def test_a_batch_that_lost_what_the_sampler_gave_it_is_refused(slip):
    assert_refused(WHOLE, start(WHOLE), slip(pieces(10)[0]), "counts padding as examples")


def test_no_value_of_an_example_stops_a_run():
    padding = pieces(10)[0].data["w"][-1, 0]
    for value in (padding, 0.0, np.nan, np.inf):
        (batch,) = pieces(10, data={"w": np.full((8, 1), value)})
        state = compiled(WHOLE, *start(WHOLE), batch)[1]
        assert (state.steps, state.refused) == (1, 0)


def test_row_numbers_are_padded_with_distinct_rows():
    dp = private(sample_rate=0.1)
    batches = list(dp.batches(np.arange(100), start(dp)[1], physical_batch_size=30, steps=50))
    assert all(len(set(batch.data)) == 30 for batch in batches)
    assert np.bincount(np.concatenate([batch.data for batch in batches])).max() < 35


@pytest.mark.parametrize("rate", [0.01, 0.99])
def test_a_batch_drawn_at_another_rate_is_refused(rate):
    assert_refused(
        WHOLE, start(WHOLE), pieces(10, private(sample_rate=rate))[0], f"drawn at the rate {rate};"
    )


def test_a_position_comes_from_the_sampler():
    batch = pieces(5)[1]
    assert (batch.position.step, batch.position.piece) == (0, 1)
    with pytest.raises(TypeError, match=r"position is int64\[2\]; expected None"):
        advance(WHOLE, *start(WHOLE), batch._replace(position=np.array([0, 1])))


def test_a_samplers_batches_can_be_stacked_and_scanned():
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *pieces(3))
    (params, state), _ = jax.lax.scan(
        lambda c, batch: (advance(WHOLE, *c, batch), None), start(WHOLE), stacked
    )
    assert (params["w"], state.steps, state.refused) == (-9, 1, 0)


@pytest.mark.sample(every=3)
@pytest.mark.parametrize(
    ("dp", "second"),
    [
        (private(sample_rate=1.0, max_grad_norm=0.1), pieces(5)[1]),
        (private(sample_rate=1.0, max_grad_norm={"w": 10.0}), pieces(5)[1]),
        (WHOLE, pieces(3)[1]),
        (WHOLE, pieces(5, seed=1)[1]),
        (WHOLE, ones(5)),
    ],
    ids=["bound", "layers", "physical size", "key", "own batch"],
)
def test_a_pending_sum_is_finished_as_it_began(dp, second):
    halfway = advance(WHOLE, *start(WHOLE), pieces(5)[0])
    assert_refused(dp, halfway, second, "began with another")
    assert advance(private(sample_rate=1.0, noise_multiplier=2.0), *halfway, pieces(5)[1])[1].steps == 1


def test_a_pending_sum_of_the_first_format_goes_on():
    dp = private(expected_batch_size=100)
    params, before = start(dp)
    halfway = advance(dp, params, before, Batch(ones(98), last=False))[1]._replace(ledger=before.ledger)
    assert advance(dp, params, halfway, ones(2))[0]["w"] == -1


def test_an_absurd_size_is_refused():
    dp = private(expected_batch_size=100)
    assert_refused(dp, start(dp), Batch(ones(300), np.ones(300, bool)), "holds 300 examples.*size of 100")
    assert_refused(dp, start(dp), Batch(ones(2)), "holds 2 examples")
    with pytest.raises(ValueError, match="300 examples and no mask"):
        jax.eval_shape(lambda batch: advance(dp, *start(dp), batch), Batch(ones(300)))
    carry = start(dp)
    for _ in range(2):
        carry = advance(dp, *carry, Batch(ones(98), last=False))
    assert_refused(dp, carry, Batch(ones(98)), "holds 294 examples")
    shuffled = private(expected_batch_size=100, poisson_sampling=False)
    assert advance(shuffled, *start(shuffled), ones(2))[1].steps == 1
    assert_refused(shuffled, start(shuffled), Batch(ones(300), np.ones(300, bool)), "holds 300 examples")


@pytest.mark.parametrize("rows", [2, 300])
def test_plain_arrays_of_any_size_train(rows):
    dp = private(expected_batch_size=100)
    params, state = compiled(dp, *start(dp), ones(rows))
    assert (params["w"], state.steps) == (-rows / 100, 1)


@pytest.mark.parametrize("mean", [0.5, 6, 64, 4096, 10**6])
def test_a_true_sample_is_never_absurd(mean):
    sizes = np.arange(3 * mean + 99, dtype=int)
    many, few = implausible_size(sizes, mean, np)
    assert many.any()
    assert stats.poisson(mean).pmf(sizes[many | few]).sum() < 2e-18


def test_gradients_of_two_batches_cannot_be_joined():
    dp = private()
    params, state = start(dp, w=1, v=1)
    one, other = (gradients(dp, params, state, Batch(ones(2), np.array([True, n]))) for n in (True, False))
    with pytest.raises(ValueError, match="different batches"):
        dp.step(params, {"w": one["w"], "v": other["v"]}, state)
    with pytest.raises(TypeError, match="changed leaf by leaf"):
        dp.step(params, jax.tree.map(lambda a, b: (a + b) / 2, one, other), state)
    adding = private(sample_rate=1.0, poisson_sampling=False)
    (params, state), (batch,) = start(adding), pieces(8)
    twice = gradients(adding, params, state, batch, gradients(adding, params, state, batch))
    with pytest.raises(ValueError, match="add up batches"):
        adding.step(params, twice, state)


def test_a_pending_sum_is_read_and_written_by_path():
    dp = private()
    params, state = start(dp, w=1, v=2)
    batch = {"w": jnp.ones((1, 1)), "v": jnp.full((1, 2), 2.0)}
    state = advance(dp, params, state, Batch(batch, last=False))[1]
    state = state._replace(pending=collections.OrderedDict(reversed(state.pending.items())))
    params, _ = advance(dp, params, state, batch)
    assert (params["w"].tolist(), params["v"].tolist()) == ([-0.5], [-1, -1])
