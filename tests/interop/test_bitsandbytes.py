"""The live bitsandbytes makes each state on the CPU, and decodes it."""

import jax
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop
from tests.support import require

torch, bnb = require("torch"), require("bitsandbytes")

from tests.interop import runs, tools  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("x32")]


def make(kind, steps=0):
    """The weight gets 8 bits, in blocks of which the last is not full. The bias is too small for them."""
    torch.manual_seed(0)
    model = torch.nn.Linear(70, 61)
    optimizer = kind(model.parameters(), lr=1e-2, weight_decay=0.1)
    tools.take_steps(model, [optimizer], [], steps)
    return model, optimizer


def decoded(entry, suffix):
    codes = entry[f"state{suffix}"]
    if codes.dtype != torch.uint8:
        return codes.numpy()
    scales, levels = entry[f"absmax{suffix}"], entry[f"qmap{suffix}"]
    return bnb.functional.dequantize_blockwise(codes, absmax=scales, code=levels, blocksize=256).numpy()


def assert_holds_the_moments(state, model, optimizer):
    for name, param in model.named_parameters():
        for slot, suffix in (("exp_avg", 1), ("exp_avg_sq", 2)):
            np.testing.assert_array_equal(state.slots[slot][name], decoded(optimizer.state[param], suffix))


def assert_next_step_agrees(run, model, optimizer):
    tools.take_steps(model, [optimizer], [], 1)
    for name, expected in tools.weights_of(model).items():
        np.testing.assert_allclose(tools.continued(*run, 1)[0][name], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", ["AdamW8bit", "PagedAdamW8bit", "PagedAdamW32bit", "Adam8bit"])
def test_the_state_is_read_into_our_moments(kind, tmp_path):
    model, optimizer = make(getattr(bnb.optim, kind), 3)
    torch.save(runs.saved(model, optimizer), tmp_path / "run.pt")
    for run in (interop.from_torch(model, optimizer), interop.from_checkpoint(tmp_path / "run.pt")):
        assert run[1] == fo.adamw(1e-2, weight_decay=0.1) and run[2].count == 3
        assert_holds_the_moments(run[2], model, optimizer)
    assert_next_step_agrees(run, model, optimizer)


def test_bitsandbytes_resumes_from_what_we_write():
    like = runs.saved(*make(bnb.optim.AdamW8bit, 2))
    run = tools.continued(*interop.from_checkpoint(like), 1)
    new, (model, optimizer) = interop.to_checkpoint(*run, like), make(bnb.optim.AdamW8bit)
    model.load_state_dict(new["model"])
    optimizer.load_state_dict(new["optimizer"])
    unbroken = make(bnb.optim.AdamW8bit, 3)
    ours, theirs = optimizer.state[model.weight], unbroken[1].state[unbroken[0].weight]
    assert ours["step"] == 3 and ours["state1"].dtype == torch.uint8
    for key in ("state1", "state2"):  # a moment on the border of two levels may round to either
        apart = (ours[key].int() - theirs[key].int()).abs()
        assert apart.max() <= 1 and apart.float().mean() < 0.01
    interop.to_torch(*run, *(fresh := make(bnb.optim.AdamW8bit)))
    assert_next_step_agrees(run, *fresh)


def test_a_moment_that_has_not_stepped_keeps_its_bits():
    model, optimizer = make(bnb.optim.AdamW8bit, 3)
    like, (other_model, other) = runs.saved(model, optimizer), make(bnb.optim.AdamW8bit)
    other.load_state_dict(interop.to_checkpoint(*interop.from_checkpoint(like), like)["optimizer"])
    for key in ("state1", "state2", "absmax1", "absmax2"):
        assert torch.equal(other.state[other_model.weight][key], optimizer.state[model.weight][key])


@pytest.mark.parametrize("kind", ["LAMB8bit", "Lion8bit", "AdEMAMix8bit"])
def test_its_other_optimizers_are_not_taken_for_adamw(kind):
    run = make(getattr(bnb.optim, kind), 1)
    with pytest.raises(ValueError, match=f"is a {kind}; expected one that functional_optim has"):
        interop.from_torch(*run)
    with pytest.raises(ValueError, match="'unorm_vec'|has the options|betas|absmax1"):
        interop.from_checkpoint(runs.saved(*run))


def test_a_lora_run_of_trainer_with_paged_8_bit_state_needs_no_argument(tmp_path):
    def build():
        model = tools.Net()
        model.first = torch.nn.Linear(600, 3)
        return tools.peft.get_peft_model(model.float(), tools.peft.LoraConfig(r=8, target_modules=["first"]))

    tool = tools.TOOLS["Trainer"]
    arguments = tool.recipe(tmp_path, optim="paged_adamw_8bit", save_steps=2)
    model = tool.train(arguments, 3, model=build())
    params = tools.continued(*interop.from_checkpoint(tmp_path / "checkpoint-2", model=build()), 1)[0]
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, rtol=0, atol=1e-6), params, tools.weights_of(model)
    )
