"""A private run crosses from live Opacus and back, and never as a plain one."""

import copy
import functools
import math

import jax
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop, privacy
from tests.support import assert_same_bits, require

torch = require("torch")
opacus = require("opacus")
dcp = require("torch.distributed.checkpoint")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings(
    "ignore:Secure RNG", "ignore:Full backward hook", "ignore:Optimal order", "ignore:torch.distributed is"
)
PRIVATE = {"max_grad_norm": 1.0, "expected_batch_size": 8}
ACCOUNTANT = "privacy_accountant_state_dict"
X = np.ones((8, 3), "f")


def private_run(accountant="rdp"):
    model, engine = nn.Linear(3, 1), opacus.PrivacyEngine(accountant=accountant)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(40, 3)), batch_size=8)
    settings = {"data_loader": loader, "noise_multiplier": 1.1, "max_grad_norm": 1.0}
    return engine, *engine.make_private(
        module=model, optimizer=torch.optim.Adam(model.parameters()), **settings
    )


def train(model, optimizer, loader):
    for (x,) in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def saved_run(path, accountant="rdp"):
    """Saves five steps, and returns the engine, the model and the optimizer."""
    engine, model, optimizer, loader = private_run(accountant)
    train(model, optimizer, loader)
    engine.save_checkpoint(path=path, module=model, optimizer=optimizer)
    return engine, model, optimizer


@jax.jit(static_argnums=0)
def _step(dp, params, state, batch):
    backward = dp.forward(lambda p, x: (p["weight"] @ x + p["bias"]).sum(), params, batch, state)[1]
    return dp.step(params, backward(None), state)


def train_jax(params, dp, state, steps):
    for _ in range(steps):
        params, state = _step(dp, params, state, privacy.Batch(X))
    return params, dp, state


def test_an_opacus_checkpoint_keeps_its_budget_in_both_directions(tmp_path):
    require("dp_accounting")
    engine, model, optimizer, loader = private_run()
    train(model, optimizer, loader)
    optimizer.noise_multiplier = 0.9
    train(model, optimizer, loader)
    engine.save_checkpoint(path=tmp_path / "old.pt", module=model, optimizer=optimizer)
    with pytest.raises(ValueError, match="lacks 'max_grad_norm', 'expected_batch_size'"):
        interop.from_checkpoint(tmp_path / "old.pt", private={})

    params, dp, state = interop.from_checkpoint(tmp_path / "old.pt", private=PRIVATE)
    assert set(params) == {"weight", "bias"}
    assert_same_bits((params, state.inner), interop.from_torch(model, optimizer, private=False)[::2])
    assert dp.epsilon(state, 1e-5) == pytest.approx(engine.get_epsilon(1e-5), rel=1e-5)

    params, dp, state = train_jax(params, dp, state, 5)
    interop.save_checkpoint(tmp_path / "new.pt", params, dp, state, like=tmp_path / "old.pt")
    resumed, *objects, _ = private_run()
    resumed.load_checkpoint(path=tmp_path / "new.pt", module=objects[0], optimizer=objects[1])
    train(model, optimizer, loader)
    assert resumed.accountant.history == engine.accountant.history
    np.testing.assert_array_equal(objects[0]._module.bias.detach(), params["bias"])


def test_a_new_state_of_the_optimizer_that_was_read_keeps_the_budget(tmp_path):
    require("dp_accounting")
    engine, *_ = saved_run(tmp_path / "run.pt")
    params, dp, _ = interop.from_checkpoint(tmp_path / "run.pt", private=PRIVATE)
    for state in (dp.init(params), jax.jit(dp.init)(params)):
        assert dp.epsilon(state, 1e-5) == pytest.approx(engine.get_epsilon(1e-5), rel=1e-5)
    saved = interop.to_checkpoint(*train_jax(params, dp, state, 5), tmp_path / "run.pt")
    assert [steps for _, _, steps in saved["privacy_accountant_state_dict"]["history"]] == [10]


def test_each_reading_has_a_key_of_its_own_unless_one_is_given(tmp_path):
    saved_run(tmp_path / "run.pt")

    def keys(**more):
        states = (interop.from_checkpoint(tmp_path / "run.pt", private=PRIVATE | more)[2] for _ in range(2))
        return {tuple(state.noise_key.tolist()) for state in states}

    assert (len(keys()), len(keys(key=jax.random.key(0)))) == (2, 1)


def test_no_form_of_a_private_run_crosses_as_a_plain_one(tmp_path):
    engine, model, optimizer = saved_run(tmp_path / "run.pt")
    plain = interop.from_torch(model, optimizer, private=False)
    unwrapped = {"model": model._module.state_dict(), "optimizer": optimizer.state_dict()}
    own_file = {**unwrapped, "extra": {"accountant": engine.accountant.state_dict()}}
    dcp.save(own_file, checkpoint_id=tmp_path / "folder")
    for objects in (
        (model, optimizer),
        (model._module, optimizer.original_optimizer),
        (model._module, optimizer.state_dict()),
        (model.state_dict(prefix="net."), optimizer.state_dict()),
    ):
        with pytest.raises(ValueError, match="private one of Opacus.*private=False"):
            interop.from_torch(*objects)
        with pytest.raises(ValueError, match="private run of Opacus.*private=False"):
            interop.to_torch(*plain, *objects)
    for file in (
        tmp_path / "run.pt",
        own_file,
        tmp_path / "folder",
        unwrapped | {"model": model.state_dict()},
    ):
        with pytest.raises(ValueError, match="private one of Opacus.*private=False"):
            interop.from_checkpoint(file)
        with pytest.raises(ValueError, match="private run of Opacus.*private=False"):
            interop.save_checkpoint(tmp_path / "new", *plain, like=file)
        assert isinstance(interop.from_checkpoint(file, private=False)[1], fo.Optimizer)
    assert not (tmp_path / "new").exists()
    assert interop.from_checkpoint(tmp_path / "folder", private=PRIVATE)[2].steps == 5
    with pytest.raises(TypeError, match="Only from_checkpoint takes a dict"):
        interop.from_torch(model, optimizer, private=PRIVATE)


def test_plain_steps_that_are_written_on_request_leave_no_finite_epsilon(tmp_path):
    engine, model, optimizer = saved_run(path := tmp_path / "run.pt")
    params, opt, state = interop.from_checkpoint(path, private=False)
    params, state = opt.step(params, params, state)
    interop.save_checkpoint(path, params, opt, state, like=path, private=False)
    engine.load_checkpoint(path=path, module=model, optimizer=optimizer)
    assert engine.get_epsilon(1e-5) == math.inf
    with pytest.raises(ValueError, match="lacks 'noise_multiplier'"):
        interop.from_checkpoint(path, private=PRIVATE)


def test_a_private_run_loses_its_budget_only_on_request(tmp_path):
    live = saved_run(tmp_path / "run.pt")[1:]
    run = train_jax(*interop.from_checkpoint(tmp_path / "run.pt", private=PRIVATE), 1)
    optimizer = torch.optim.Adam((model := nn.Linear(3, 1)).parameters())
    like = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    for write in (
        lambda **more: interop.to_torch(*run, *live, **more),
        lambda **more: interop.to_torch(*run, model, optimizer, **more),
        lambda **more: interop.to_checkpoint(*run, like, **more),
    ):
        with pytest.raises(ValueError, match="budget that was spent would be lost.*private=False"):
            write()
        write(private=False)
    np.testing.assert_array_equal(model.bias.detach(), run[0]["bias"])


def test_a_saved_budget_never_shrinks(tmp_path):
    saved_run(old := tmp_path / "old.pt")
    params, dp, state = early = interop.from_checkpoint(old, private=PRIVATE)
    for noise, steps in ((1.1, 4), (2.0, 6)):
        other = privacy.make_private(dp.optimizer, noise_multiplier=noise, sample_rate=0.2, **PRIVATE)
        with pytest.raises(ValueError, match="budget in like would shrink"):
            interop.to_checkpoint(*train_jax(params, other, other.init(params), steps), old)

    interop.save_checkpoint(new := tmp_path / "new.pt", *train_jax(*early, 1), like=old)
    plain = {"model": nn.Linear(3, 1).state_dict(), "optimizer": torch.load(old)["optimizer_state_dict"]}
    for run, like in ((early, old), ((params, dp.optimizer, state.inner), plain)):
        with pytest.raises(ValueError, match="budget in .*new.pt would shrink"):
            interop.save_checkpoint(new, *run, like=like)
    interop.save_checkpoint(new, *train_jax(*early, 2), like=old)
    assert torch.load(new)[ACCOUNTANT]["history"] == [(1.1, 0.2, 7)]

    params, state = _step(dp, params, state, X)
    with pytest.raises(ValueError, match="plain arrays"):
        interop.to_checkpoint(params, dp, state, old)


def test_a_history_longer_than_the_ledger_comes_back_as_a_bound(tmp_path):
    engine, *_ = saved_run(tmp_path / "run.pt")
    for step in range(70):
        engine.accountant.step(noise_multiplier=2 * 0.99**step, sample_rate=0.2)
    epsilon = functools.partial(engine.accountant.get_epsilon, 1e-5, alphas=[2, 3, 4, 8])
    file, before = torch.load(tmp_path / "run.pt"), epsilon()
    file[ACCOUNTANT] = engine.accountant.state_dict()
    new = interop.to_checkpoint(*interop.from_checkpoint(file, private=PRIVATE), file)
    engine.accountant.load_state_dict(new[ACCOUNTANT])
    assert before <= epsilon() < 1.01 * before


def test_the_gdp_accountant_gets_one_setting(tmp_path):
    with pytest.warns(UserWarning, match="GDP"):
        saved_run(path := tmp_path / "run.pt", "gdp")
    private = {**PRIVATE, "noise_multiplier": 2.0}
    with pytest.raises(ValueError, match="'gdp' accountant would leave all but the last"):
        interop.to_checkpoint(*train_jax(*interop.from_checkpoint(path, private=private), 1), path)


def test_steps_that_were_no_poisson_samples_stay_so_in_a_file(tmp_path):
    path = tmp_path / "run.pt"
    engine, model, optimizer = saved_run(path)
    unsampled = {**PRIVATE, "poisson_sampling": False}
    with pytest.raises(ValueError, match="may sum several batches.*expected a sample_rate"):
        interop.from_checkpoint(path, private=unsampled)
    params, dp, state = interop.from_checkpoint(path, private={**unsampled, "sample_rate": 0.2})
    interop.save_checkpoint(path, *train_jax(params, dp, state, 2), like=path)
    _, strict, state = interop.from_checkpoint(path, private=PRIVATE)
    with pytest.raises(ValueError, match="expected Poisson samples"):
        strict.epsilon(state, 1e-5)
    engine.load_checkpoint(path=path, module=model, optimizer=optimizer)
    assert dp.epsilon(state, 1e-5) == pytest.approx(engine.get_epsilon(1e-5), rel=1e-5)


def test_a_noise_schedule_is_not_dropped(tmp_path):
    engine, model, optimizer, loader = private_run()
    schedule = require("opacus.schedulers").ExponentialNoise(optimizer, gamma=2.0)
    train(model, optimizer, loader)
    engine.save_checkpoint(
        path=tmp_path / "run.pt", module=model, optimizer=optimizer, noise_scheduler=schedule
    )
    with pytest.raises(ValueError, match="noise_scheduler_state_dict.*expected a noise_multiplier"):
        interop.from_checkpoint(tmp_path / "run.pt", private=PRIVATE)
    assert (
        interop.from_checkpoint(tmp_path / "run.pt", private={**PRIVATE, "noise_multiplier": 2.2})[2].steps
        == 5
    )
