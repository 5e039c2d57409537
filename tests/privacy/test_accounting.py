"""Epsilon, against Opacus' accountants."""

import jax
import numpy as np
import pytest

from functional_optim import privacy
from functional_optim.privacy import Batch
from functional_optim.privacy.accounting import epsilon_of
from functional_optim.privacy.state import LEDGER_ROWS
from tests.privacy.setups import advance, compiled, gradients, ones, private, start
from tests.support import require

torch = require("torch")
require("dp_accounting")
accountants = require("opacus.accountants")

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order")


@jax.jit
def run(carry, noise, rate, steps):
    dp = private(noise_multiplier=noise, sample_rate=rate)
    return jax.lax.fori_loop(0, steps, lambda _, carry: advance(dp, *carry, Batch(ones(1))), carry)


def spent_state(history):
    carry = start(private())
    for noise, rate, steps in history:
        carry = run(carry, float(noise), float(rate), steps)
    return carry[1]


def spent(history, delta=1e-5, accountant="rdp"):
    dp = private(noise_multiplier=123.0)  # today's settings have no say in what was spent
    return dp.epsilon(spent_state(history), delta, accountant)


def opacus_epsilon(history, delta=1e-5, kind="rdp"):
    accountant = accountants.create_accountant(kind)
    accountant.history = history
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize(
    ("history", "delta"),
    [
        ([(1.0, 0.01, 1000)], 1e-5),
        ([(1.1, 256 / 60000, 14062)], 1e-5),
        ([(2.0, 0.1, 100)], 1e-6),
        ([(10.0, 0.001, 3)], 1e-5),
        ([(3.0, 1.0, 10)], 1e-5),
        ([(1.0, 0.25, 2)], 1e-5),
        ([(1.0, 0.1, 200)], 1e-5),
        ([(0.6, 0.5, 50)], 1e-5),
        ([(1.0, 0.01, 100), (2.0, 0.02, 50), (1.0, 0.01, 30)], 1e-5),
        ([], 1e-5),
    ],
    ids=str,
)
def test_rdp(history, delta):
    assert spent(history, delta) == pytest.approx(opacus_epsilon(history, delta), abs=1e-4)


def test_pld_is_within_the_error_of_opacus_prv():
    history = [(2.0, 0.1, 100)]
    upper = opacus_epsilon(history, 1e-6, "prv")
    assert upper - 0.02 < spent(history, 1e-6, "pld") < upper


@pytest.mark.parametrize("accountant", ["rdp", "pld"])
def test_a_step_without_noise_spends_everything(accountant):
    assert spent([(1.0, 0.1, 2), (0.0, 0.1, 1)], accountant=accountant) == np.inf


def test_accumulated_batches_are_one_step_at_their_joint_rate():
    dp = private(noise_multiplier=1.0, sample_rate=0.01, poisson_sampling=False)
    params, state = start(dp)
    grads = gradients(dp, params, state, ones(1), gradients(dp, params, state, ones(1)))
    found = dp.epsilon(dp.step(params, grads, state)[1], 1e-5)
    assert found == pytest.approx(opacus_epsilon([(1.0, 0.02, 1)]), abs=1e-4)


def test_a_full_ledger_never_reports_too_little():
    history = [(2.0 + n / 100, 0.01, 1) for n in range(LEDGER_ROWS)] + [(1.0, 0.01, 5), (3.0, 0.02, 5)]
    assert opacus_epsilon(history) < spent(history) < opacus_epsilon([(1.0, 0.02, LEDGER_ROWS + 10)])


@pytest.mark.parametrize(("accountant", "target"), [("rdp", 1.0), ("rdp", 20.0), ("pld", 0.5)])
def test_the_noise_for_a_target_just_meets_it(accountant, target):
    noise = privacy.get_noise_multiplier(
        target_epsilon=target, target_delta=1e-5, sample_rate=0.05, steps=40, accountant=accountant
    )
    assert 0.998 * target < spent([(noise, 0.05, 40)], accountant=accountant) <= target


def test_a_step_that_was_refused_under_jit_raises_afterwards():
    dp = private(noise_multiplier=1.0)
    params, state = start(dp)
    grads = gradients(dp, params, state, Batch(ones(1)))
    params, state = compiled(dp, params, state, Batch(ones(1)))
    refused = jax.jit(dp.step)(params, grads, state)[1]
    with pytest.raises(ValueError, match="refused 1 "):
        dp.epsilon(refused, 1e-5)
    with pytest.raises(ValueError, match="refused 1 "):
        dp.batches(ones(8), refused, physical_batch_size=4)
    assert dp.epsilon(refused._replace(refused=0 * refused.refused), 1e-5) == dp.epsilon(state, 1e-5)


@pytest.mark.parametrize(
    ("poisson", "batches"),
    [
        (True, [ones(1)]),
        (True, [Batch(ones(1)), ones(1), Batch(ones(1), last=False), Batch(ones(1))]),
        (True, [Batch(ones(1), last=False), ones(1)]),
        (False, [Batch(ones(1))]),
    ],
    ids=["plain arrays", "once among samples", "as the last piece", "poisson_sampling=False"],
)
def test_only_declared_samples_earn_amplification(poisson, batches):
    dp = private(noise_multiplier=1.0, poisson_sampling=poisson)
    carry = start(dp)
    for batch in batches:
        carry = compiled(dp, *carry, batch)
    state = carry[1]
    assert state.refused == 0
    with pytest.raises(ValueError, match="expected Poisson samples.*poisson_sampling=False"):
        private().epsilon(state, 1e-5)
    customary = private(poisson_sampling=False).epsilon(state, 1e-5)
    assert customary == pytest.approx(opacus_epsilon([(1.0, 0.5, int(state.steps))]), abs=1e-4)


def test_merging_rows_forgets_no_plain_step():
    carry = compiled(private(), *start(private()), ones(1))
    for n in range(LEDGER_ROWS + 2):
        carry = run(carry, 1.0 + n, 0.5, 1)
    with pytest.raises(ValueError, match="expected Poisson samples"):
        private().epsilon(carry[1], 1e-5)


def test_a_saved_ledger_with_steps_in_every_row_goes_on():
    history = [(2.0 + n / 100, 0.01, 1) for n in range(LEDGER_ROWS)]
    params, state = start(private())
    columns = zip(zip(*history, strict=True), state.ledger, strict=True)
    ledger = type(state.ledger)(*(np.array(values, like.dtype) for values, like in columns))
    state = state._replace(ledger=ledger, steps=np.int32(LEDGER_ROWS))
    assert private().epsilon(state, 1e-5) == pytest.approx(opacus_epsilon(history), abs=1e-4)
    _, state = run((params, state), 1.0, 0.01, 1)
    exact = opacus_epsilon([*history, (1.0, 0.01, 1)])
    assert state.ledger.steps.sum() == LEDGER_ROWS + 1
    assert exact - 1e-4 < private().epsilon(state, 1e-5) < 1.01 * exact


@pytest.mark.parametrize("setting", [(1e-3, 0.1, 1), (0.03, 1e-6, 1), (1.0, 1.0, 10**9)], ids=str)
def test_pld_gives_the_rdp_bound_where_its_grid_would_not_fit(setting):
    assert epsilon_of([setting], 1e-5, "pld") == epsilon_of([setting], 1e-5, "rdp")


def test_bad_input():
    with pytest.raises(ValueError, match=r"delta is 0.0; expected a probability in \(0, 1\)"):
        spent([], delta=0)
    with pytest.raises(ValueError, match="accountant is 'prv'; expected one of 'rdp', 'pld'"):
        spent([], accountant="prv")
    with pytest.raises(ValueError, match="target_epsilon is -1.0"):
        privacy.get_noise_multiplier(target_epsilon=-1, target_delta=1e-5, sample_rate=0.1, steps=1)
    with pytest.raises(ValueError, match="accountant='pld'"):
        privacy.get_noise_multiplier(target_epsilon=0.01, target_delta=1e-5, sample_rate=0.1, steps=100)


def test_epsilon_never_rounds_to_zero():
    history = [(3.0, 1e-7, 10**6)]
    assert epsilon_of(history, 1e-10, "rdp") == pytest.approx(opacus_epsilon(history, 1e-10), abs=1e-4)
    assert all(epsilon_of([(1e3, 1e-9, 1)], 0.1, accountant) > 0 for accountant in ("rdp", "pld"))


SCHEDULES = {
    "falling": (np.linspace(2.0, 0.8, 600), np.full(600, 0.02)),
    "rising": (np.geomspace(0.7, 5.0, 600), np.full(600, 0.02)),
    "at random": (np.random.default_rng(0).uniform(0.9, 1.5, 600), np.full(600, 0.02)),
    "with the rate": (np.linspace(1.5, 1.0, 600), np.linspace(0.01, 0.03, 600)),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_setting_for_each_step_gets_a_tight_epsilon(name):
    history = [(noise, rate, 1) for noise, rate in zip(*SCHEDULES[name], strict=True)]
    accountant = accountants.RDPAccountant()
    accountant.history = history
    orders = list(range(2, 13))  # Opacus is slow at the others, and the best one is among these
    ledger = spent_state(history).ledger
    exact = accountant.get_epsilon(1e-5, alphas=orders)
    accountant.history = [(float(a), float(b), int(n)) for a, b, n in zip(*ledger, strict=True) if n]
    assert ledger.steps.sum() == 600
    assert exact <= accountant.get_epsilon(1e-5, alphas=orders) < 1.015 * exact


def test_epsilon_needs_the_whole_state():
    dp = private(noise_multiplier=1.0)
    state = spent_state([(1.0, 0.5, 2)])
    with pytest.raises(ValueError, match="accounts for 0 steps; expected all 2"):
        dp.epsilon(state._replace(ledger=start(dp)[1].ledger), 1e-5)
