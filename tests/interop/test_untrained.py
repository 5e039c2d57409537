"""What torch would not train stays frozen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functional_optim import interop
from tests.support import require

torch = require("torch")

from tests.interop import runs  # noqa: E402


def partly_frozen():
    """A run whose trunk was frozen after it had trained, with a group of its own."""
    model, optimizer = runs.trained(
        lambda model: [{"params": list(layer.named_parameters(name))} for name, layer in model.items()],
        steps=8,
    )
    model["trunk"].requires_grad_(False)
    return model, optimizer


def step_torch(model, optimizer):
    optimizer.zero_grad()
    sum(param.sum() for param in model.parameters()).backward()
    optimizer.step()


def step_jax(params, opt, state):
    params, state = opt.step(params, jax.tree.map(jnp.ones_like, params), state)
    return params, opt, state


READERS = {
    "objects": interop.from_torch,
    "the model's state dict": lambda model, optimizer: interop.from_torch(model.state_dict(), optimizer),
    "the optimizer's state dict": lambda model, optimizer: interop.from_torch(model, optimizer.state_dict()),
    "a file": lambda model, optimizer: interop.from_checkpoint(runs.saved(model, optimizer), model=model),
}


@pytest.mark.parametrize("name", READERS)
def test_a_held_parameter_without_requires_grad_keeps_its_value_and_its_state(name):
    run, unbroken = partly_frozen(), partly_frozen()
    params, opt, state = step_jax(*READERS[name](*run))
    assert state.slots["exp_avg"]["trunk.weight"] is None
    interop.to_torch(params, opt, state, *run)
    step_torch(*unbroken)
    runs.assert_same_run(run, unbroken)


@pytest.mark.parametrize(("frozen", "expected"), [("idle.*", {"idle", "trunk"}), (None, set())])
def test_a_pattern_adds_to_them_and_none_trains_them(frozen, expected):
    run = interop.from_torch(*partly_frozen(), frozen=frozen)
    still = {name for name, new in step_jax(*run)[0].items() if np.array_equal(new, run[0][name])}
    assert {name.partition(".")[0] for name in still} == expected


def test_what_cannot_be_frozen_as_in_torch_is_refused():
    model = torch.nn.ModuleDict({"layers": torch.nn.ParameterList([torch.ones(2), torch.ones(2)])})
    optimizer = torch.optim.Adam(model.parameters())
    model["layers"][0].requires_grad_(False)
    with pytest.raises(ValueError, match="'layers.0', .* requires_grad=False. A leaf is frozen as a whole"):
        interop.from_torch(model, optimizer, layout=interop.Layout({"layers": np.zeros((2, 2))}))
    with pytest.raises(ValueError, match="Every parameter .* pass frozen=None"):
        interop.from_torch(model.requires_grad_(False), optimizer)
