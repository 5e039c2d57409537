"""Groups, several rules at once, and Apex's FusedAdam where it agrees with PyTorch."""

import numpy as np
import pytest

import functional_optim as fo
from tests.support import require

torch = require("torch")

from tests.equivalence.lockstep import Case, Lockstep, iterations  # noqa: E402


class Together:
    """Several torch optimizers as one."""

    def __init__(self, *optimizers):
        self.optimizers, self.defaults = optimizers, optimizers[0].defaults

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self, set_to_none):
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)


@pytest.mark.parametrize("fused", [None, False])
def test_groups_have_their_own_options(fused):
    first, second = {"lr": 0.3, "amsgrad": True}, {"weight_decay": 0.0, "betas": (0.5, 0.7), "maximize": True}
    groups = [fo.Group("mat*", **first), fo.Group(lambda path, leaf: leaf.ndim >= 1, **second)]
    run = Lockstep(Case("AdamW", {}), flags=True, opt=fo.adamw(0.1, groups=groups, fused=fused))
    matrix, scalar, vector = run.tensors.values()
    run.theirs = torch.optim.AdamW(
        [{"params": matrix, **first}, {"params": vector, **second}, {"params": scalar}], 0.1
    )
    run.run(iterations(20))


def test_each_group_can_have_its_own_rule():
    groups = [fo.Group("matrix", fo.muon(lr=0.02)), fo.Group("scalar", fo.nadam(), lr=0.05)]
    run = Lockstep(Case("AdamW", {}), flags=True, opt=fo.adamw(0.1, groups=groups))
    matrix, scalar, vector = run.tensors.values()
    run.theirs = Together(
        torch.optim.Muon([matrix], 0.02), torch.optim.NAdam([scalar], 0.05), torch.optim.AdamW([vector], 0.1)
    )
    for operation, *args in iterations(10):
        getattr(run, operation)(*args)
    for name, bound in (("matrix", 10 * 0.02 * 2**-5), ("scalar", 1e-12), ("vector", 1e-12)):
        np.testing.assert_allclose(run.params[name], run.tensors[name].detach(), rtol=0, atol=bound)
    assert run.state.slots["momentum_buffer"]["vector"] is None
    assert run.state.slots["exp_avg"]["matrix"] is None


@pytest.mark.parametrize("shape", [(32, 4), (4, 32), (8, 8)])
def test_muon_on_a_transposed_kernel(shape):
    weight, grad = np.random.default_rng(0).standard_normal((2, *shape))
    tensor = torch.tensor(weight)
    tensor.grad = torch.tensor(grad)
    torch.optim.Muon([tensor], lr=1.0).step()

    def distance(transposed):
        opt = fo.muon(lr=1.0, transposed=transposed)
        return np.abs(opt.step(weight.T, grad.T, opt.init(weight.T))[0].T - tensor.numpy()).max()

    assert distance(True) <= 2**-5
    assert shape[0] == shape[1] or distance(False) > 0.3


def test_adafactor_factors_the_last_two_axes():
    shapes = {"matrix": (2, 3, 4, 5), "scalar": (1, 1), "vector": (2, 1, 3)}
    Lockstep(Case("Adafactor", {"lr": 0.1, "eps": (1e-3, 0.5)}), flags=True, shapes=shapes).run(
        iterations(10)
    )


@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize(("adam_w_mode", "name"), [(True, "AdamW"), (False, "Adam")])
def test_fused_adam(adam_w_mode, name, fused):
    opt = fo.fused_adam(lr=0.1, weight_decay=0.1, adam_w_mode=adam_w_mode, fused=fused)
    Lockstep(Case(name, {"lr": 0.1, "weight_decay": 0.1}), flags=True, opt=opt).run(iterations(20))
