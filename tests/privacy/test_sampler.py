"""The Poisson sampler."""

import itertools

import jax
import numpy as np
import pytest
from scipy import stats

from tests.privacy.setups import advance, compiled, linear, private, start
from tests.support import assert_same_bits

DATA = {"w": np.arange(1.0, 9.0)[:, None]}


def samples(batches):
    """The rows of each logical batch."""
    found = [[]]
    for batch in batches:
        found[-1] += batch.data[batch.mask].tolist()
        if batch.last:
            found.append([])
    return found[:-1]


@pytest.mark.parametrize("rate", [0.5, 0.1])
def test_each_example_is_an_independent_coin(rate):
    dp, steps = private(sample_rate=rate), 10_000
    drawn = samples(dp.batches(np.arange(8), start(dp)[1], physical_batch_size=3, steps=steps))
    assert len(drawn) == steps
    inside = np.array([np.bincount(rows, minlength=8) for rows in drawn])
    assert inside.max() == 1
    sizes = inside.sum(1)
    assert sizes.mean() == pytest.approx(8 * rate, abs=0.05)
    assert sizes.var() == pytest.approx(8 * rate * (1 - rate), rel=0.05)
    for half in (inside[:, :3], inside[:, 5:]):
        patterns = np.bincount(half @ [1, 2, 4], minlength=8)
        chances = [rate ** n.bit_count() * (1 - rate) ** (3 - n.bit_count()) for n in range(8)]
        assert stats.chisquare(patterns, np.multiply(chances, steps)).pvalue > 1e-3
    neighbours = np.hstack([inside[1:], inside[:-1]])
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(16)).max() < 4.5 / np.sqrt(steps)


def test_an_epoch_compiles_once_and_nan_padding_adds_nothing():
    dp, traces = private(sample_rate=0.25), []

    @jax.jit
    def step(params, state, batch):
        traces.append(1)
        loss, backward = dp.forward(linear, params, batch, state)
        return *dp.step(params, backward(), state), loss

    params, state = start(dp)
    drawn = samples(dp.batches(DATA["w"][:, 0], state, physical_batch_size=8, steps=100))
    assert {0, 1, 2, 3, 4} <= set(map(len, drawn))
    for _ in range(25):
        for batch in dp.batches(DATA, state, physical_batch_size=2):
            data = {"w": np.where(batch.mask[:, None], batch.data["w"], np.nan)}
            params, state, loss = step(params, state, batch._replace(data=data))
            assert np.isfinite(loss)
    assert (len(traces), state.steps, state.refused) == (1, 100, 0)
    assert params["w"] == -sum(map(sum, drawn)) / 4


def test_a_rate_of_one_takes_every_example():
    dp = private(sample_rate=1.0)
    (rows,) = samples(dp.batches(np.arange(8), start(dp)[1], physical_batch_size=4))
    assert sorted(rows) == list(range(8))


def test_the_key_decides_the_samples():
    dp = private()
    first, again, other = (
        samples(dp.batches(np.arange(99), start(dp, seed)[1], physical_batch_size=64)) for seed in (0, 0, 1)
    )
    assert first == again != other


def train(dp, carry, batches):
    for batch in batches:
        carry = compiled(dp, *carry, batch)
    return carry


def test_the_state_does_not_tell_how_the_batches_were_split():
    dp = private(noise_multiplier=1.0)
    carry = start(dp)
    small, large = (
        train(dp, carry, dp.batches(DATA, carry[1], physical_batch_size=n, steps=5)) for n in (2, 8)
    )
    assert_same_bits(small, large)


def test_an_interrupted_logical_batch_starts_again_and_is_not_added_to():
    dp = private(sample_rate=1.0)
    carry = start(dp)
    carry = train(dp, carry, itertools.islice(dp.batches(DATA, carry[1], physical_batch_size=2), 3))
    assert carry[1].pieces == 3
    params, state = train(dp, carry, dp.batches(DATA, carry[1], physical_batch_size=2))
    assert (params["w"], state.steps, state.refused) == (-36 / 4, 1, 0)


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 0], [0, 1, 1], [0, 2], [4]], ids=str)
def test_a_replayed_or_skipped_batch_is_refused(order):
    dp = private(sample_rate=1.0)
    carry = start(dp)
    batches = list(dp.batches(DATA, carry[1], physical_batch_size=2, steps=2))
    carry = train(dp, carry, [batches[index] for index in order[:-1]])
    with pytest.raises(ValueError, match="Poisson sampling every batch must be used once and in order"):
        advance(dp, *carry, batches[order[-1]])
    params, state = compiled(dp, *carry, batches[order[-1]])
    assert_same_bits((params, state), (carry[0], carry[1]._replace(refused=carry[1].refused + 1)))
