"""SGD's buffer starts, undampened, at a leaf's first step with a momentum above 0."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim import interop
from tests.support import require

torch = require("torch")

MOMENTA = jnp.array([0, 0, 0.5, 0.75, 0, 0, 0.5, 0.5], jnp.float32)
RNG = np.random.default_rng(0)
GRADS = RNG.normal(size=(8, 4, 3))
GRADS[2, 3] = 0  # a buffer that starts as zeros has started
PRESENT = np.array([[1] * 8, [1, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1, 0, 1], [1] * 8], bool).T


def torch_step(optimizer, step, dampening):
    optimizer.param_groups[0].update(momentum=float(MOMENTA[step]), dampening=float(dampening(step)))
    for param, grad, present in zip(
        optimizer.param_groups[0]["params"], GRADS[step], PRESENT[step], strict=True
    ):
        param.grad = torch.tensor(grad) if present else None
    optimizer.step()


@pytest.mark.parametrize(
    "dampening", [lambda _: 0.75, lambda n: MOMENTA[n]], ids=["fixed", "like the momentum"]
)
@pytest.mark.parametrize("form", ["schedule", "array", "stack", "xla"])
def test_against_torch(form, dampening):
    theirs = [torch.zeros(3, dtype=torch.float64, requires_grad=True) for _ in range(4)]
    optimizer = torch.optim.SGD(theirs, lr=0.1)
    options = {"stack": {"stacked": {"": 0}}, "xla": {"fused": False}}.get(form, {})
    opt = fo.sgd(0.1, momentum=lambda n: MOMENTA[n], dampening=dampening, **options)
    tree = jnp.asarray if form == "stack" else list

    @jax.jit
    def step(params, state, grads, present):
        own = (
            fo.sgd(0.1, MOMENTA[state.count], jnp.asarray(dampening(state.count))) if form == "array" else opt
        )
        return own.step(params, fo.mask(tree(grads), tree(present)), state)

    params = tree(jnp.zeros((4, 3)))
    state = opt.init(params)
    for n in range(8):
        torch_step(optimizer, n, dampening)
        params, state = step(params, state, GRADS[n], PRESENT[n])
        np.testing.assert_allclose(params, torch.stack(theirs).detach(), atol=1e-15, rtol=0)
        counts = np.ravel(list(opt.step_counts(params, state).values()))
        assert counts.tolist() == PRESENT[: n + 1].sum(0).tolist()


def test_a_buffer_that_has_not_started_is_not_written_to_torch():
    model = torch.nn.ParameterDict({"w": torch.zeros(3)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, dampening=0.75)
    opt = fo.sgd(0.1, momentum=lambda n: MOMENTA[n], dampening=0.75)
    params = {"w": jnp.zeros(3, jnp.float32)}
    state = opt.init(params)
    for has_buffer in (False, False, True):
        params, state = opt.step(params, {"w": jnp.ones(3, jnp.float32)}, state)
        interop.to_torch(params, opt, state, model, optimizer)
        assert (model["w"] in optimizer.state) == has_buffer
