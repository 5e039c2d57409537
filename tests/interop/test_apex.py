"""Apex's FusedAdam. Apex itself needs CUDA, so its state is built here from a run of torch's AdamW."""

import pytest

import functional_optim as fo
from functional_optim import interop
from tests.support import assert_same_bits, require

torch = require("torch")

from tests.interop import runs  # noqa: E402
from tests.interop.runs import saved, trained  # noqa: E402


def apex_layout(model, optimizer):
    """What Apex saves for a run in which every step had every gradient."""
    checkpoint = saved(model, optimizer)
    group = checkpoint["optimizer"]["param_groups"][0]
    steps = {int(entry.pop("step")) for entry in checkpoint["optimizer"]["state"].values()}
    kept = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay", "params")}
    checkpoint["optimizer"]["param_groups"] = [{**kept, "bias_correction": True, "step": max(steps)}]
    return checkpoint


def test_apex_state_loads_and_continues_as_torch_does():
    model = torch.nn.Linear(2, 3).double()
    optimizer = torch.optim.AdamW(model.parameters())
    runs.train_torch(model, optimizer, range(3))
    checkpoint = apex_layout(model, optimizer)
    with pytest.raises(ValueError, match="Pass adam_w_mode=True"):
        interop.from_checkpoint(checkpoint)
    params, opt, state = interop.from_checkpoint(checkpoint, adam_w_mode=True)
    assert opt == fo.fused_adam(weight_decay=0.01, step_count="per_group")
    params, state = runs.train_jax(params, opt, state, range(3, 6))
    runs.train_torch(model, optimizer, range(3, 6))
    found, expected = interop.to_checkpoint(params, opt, state, checkpoint), apex_layout(model, optimizer)
    assert found["optimizer"]["param_groups"][0]["step"] == 6
    torch.testing.assert_close(
        found["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=1e-12
    )
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=1e-12)


@pytest.mark.parametrize(("options", "expected"), [({}, 0.951558), ({"step_count": "per_parameter"}, 0.9)])
def test_apex_counts_for_a_parameter_that_has_no_entry(options, expected):
    group = {"lr": 0.1, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
    optimizer = {"state": {}, "param_groups": [{**group, "step": torch.tensor([9]), "params": [0]}]}
    params, opt, state = interop.from_torch({"p": torch.ones((), dtype=torch.float64)}, optimizer, **options)
    assert opt.step(params, {"p": 1.0}, state)[0]["p"] == pytest.approx(expected, abs=1e-6)


def test_a_live_optimizer_with_apexs_attributes():
    class FusedAdam(torch.optim.Optimizer):
        def __init__(self, params, adam_w_mode):
            super().__init__(
                params, {"lr": 1, "bias_correction": True, "betas": (0, 0), "eps": 0, "weight_decay": 0}
            )
            self.adam_w_mode = int(adam_w_mode)

    model = torch.nn.Linear(2, 2).bfloat16()
    opt = fo.fused_adam(adam_w_mode=False, weight_decay=0.1, step_count="per_group")
    params = interop.from_torch(model, FusedAdam(model.parameters(), False))[0]
    params, state = runs.train_jax(params, opt, opt.init(params), range(2))
    interop.to_torch(params, opt, state, model, apex := FusedAdam(model.parameters(), False))
    again = interop.from_torch(model, apex)
    assert again[1] == opt and apex.param_groups[0]["step"] == 2
    assert_same_bits(again[::2], (params, state))  # Apex's moments are float32 for any parameter
    with pytest.raises(ValueError, match="one decouples the weight decay"):
        interop.to_torch(params, opt, state, model, FusedAdam(model.parameters(), True))


def test_apex_cannot_take_differing_step_counts():
    run = trained(lambda model: model.parameters(), weight_decay=0.0)
    checkpoint = apex_layout(*run)
    with pytest.raises(ValueError, match=r"are \[0, 2, 3\], but Apex keeps one"):
        interop.to_checkpoint(*interop.from_torch(*run), checkpoint, param_names=list(checkpoint["model"]))
