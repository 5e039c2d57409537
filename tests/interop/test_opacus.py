"""A private run crosses from live Opacus and back."""

import jax
import numpy as np
import pytest

from functional_optim import interop
from tests.support import assert_same_bits, require

torch = require("torch")
opacus = require("opacus")
nn = torch.nn


@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook", "ignore:Optimal order")
def test_an_opacus_checkpoint_keeps_its_budget_in_both_directions(tmp_path):
    require("dp_accounting")

    def private_run():
        model, engine = nn.Linear(3, 1), opacus.PrivacyEngine(accountant="rdp")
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

    engine, model, optimizer, loader = private_run()
    train(model, optimizer, loader)
    optimizer.noise_multiplier = 0.9
    train(model, optimizer, loader)
    engine.save_checkpoint(path=tmp_path / "old.pt", module=model, optimizer=optimizer)
    with pytest.warns(UserWarning, match="privacy budget, spent in 10 steps"):
        interop.from_checkpoint(tmp_path / "old.pt")
    with pytest.warns(UserWarning, match="not private"):
        live = interop.from_torch(model, optimizer)
    with pytest.raises(ValueError, match="lacks 'max_grad_norm', 'expected_batch_size'"):
        interop.from_checkpoint(tmp_path / "old.pt", private={"key": jax.random.key(0)})

    private = {"key": jax.random.key(0), "max_grad_norm": 1.0, "expected_batch_size": 8}
    params, dp, state = interop.from_checkpoint(tmp_path / "old.pt", private=private)
    assert set(params) == {"weight", "bias"}
    assert_same_bits((params, state.inner), live[::2])
    assert dp.epsilon(state, 1e-5) == pytest.approx(engine.get_epsilon(1e-5), rel=1e-5)

    @jax.jit
    def step(params, state):
        backward = dp.forward(
            lambda p, x: (p["weight"] @ x + p["bias"]).sum(), params, np.ones((8, 3), "f"), state
        )[1]
        return dp.step(params, backward(None), state)

    for _ in range(5):
        params, state = step(params, state)
    interop.save_checkpoint(tmp_path / "new.pt", params, dp, state, like=tmp_path / "old.pt")
    resumed, *objects, _ = private_run()
    resumed.load_checkpoint(path=tmp_path / "new.pt", module=objects[0], optimizer=objects[1])
    train(model, optimizer, loader)
    assert resumed.accountant.history == engine.accountant.history
    np.testing.assert_array_equal(objects[0]._module.bias.detach(), params["bias"])
