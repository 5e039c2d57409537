"""Each slice of a stack against a module of its own in live PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import functional_optim as fo
from functional_optim.backends.choice import pretend
from functional_optim.jax_compat.lowering import Target
from tests.support import require

torch = require("torch")

from tests.equivalence.lockstep import CASES, Case, iterations, programs  # noqa: E402
from tests.equivalence.partial_lockstep import Stacks  # noqa: E402

# The last case of each rule, and those of Adam and SGD with amsgrad and dampening.
ONE_OF_EACH = [*{case.name: case for case in CASES if case.fused is None}.values(), CASES[1], CASES[9]]
ADAMW = Case("AdamW", {"lr": 0.1, "eps": 1e-3})


@pytest.mark.sample(every=5)
@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
@settings(max_examples=3, phases=["generate"])
@given(program=programs)
def test_float64(case, program):
    Stacks(case).run(program)


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("target", [Target(), Target("cuda")], ids=["portable", "cuda"])
def test_the_programs_for_other_devices(target):
    with pretend(target):
        Stacks(ADAMW).run(iterations(12))


@pytest.mark.usual_compiler
def test_float32(x32):
    Stacks(ADAMW, np.float32).run(iterations(12))


def test_gradients_that_start_from_none():
    everything = ("backward", ["matrix", "scalar", "vector"])
    Stacks(ADAMW, carry=False).run([everything, ("step",), everything, ("step",), ("zero_grad", True)] * 2)


def test_update_with_flags_beside_dense_gradients():
    run = Stacks(ADAMW)

    @jax.jit
    def step(params, grads, state):
        dense, present = fo.densify(grads, params)
        updates, state = run.opt.update(dense, state, params, present=present)
        return jax.tree.map(jnp.add, params, updates), state

    run.take_step = step
    run.run(iterations(8))


def test_one_clipping_norm_over_the_whole_model():
    run = Stacks(ADAMW)
    stacked = {name: axes for name, (_, axes) in run.leaves.items() if axes}
    run.take_step = ADAMW.ours(stacked=stacked, max_grad_norm=0.5).step
    for _ in range(4):
        run.backward(["matrix", "scalar", "vector"])
        torch.nn.utils.clip_grad_norm_(run.modules.parameters(), 0.5)
        run.step()
        run.run([("zero_grad", True)])


def test_layers_unfreeze_one_by_one_at_their_own_rates_in_one_program():
    start, rates = np.random.default_rng(0).normal(size=(3, 2)), np.array([0.1, 0.2, 0.3])
    layers = [torch.nn.Parameter(torch.tensor(row)) for row in start]
    theirs = torch.optim.AdamW([{"params": [p], "lr": lr} for p, lr in zip(layers, rates, strict=True)])
    opt = fo.adamw(lr=jnp.asarray(rates), stacked={"layers": 0})

    @jax.jit
    def step(params, state):
        grads = fo.grad(lambda p: jnp.sum(jnp.sin(p["layers"]).prod(0)))(params)
        return opt.step(params, fo.freeze(grads, "layers", when=jnp.arange(3) < 2 - state.count // 2), state)

    params = {"layers": jnp.asarray(start)}
    state = opt.init(params)
    for count in range(6):
        for depth, layer in enumerate(layers):
            layer.requires_grad_(depth >= 2 - count // 2)
        theirs.zero_grad()
        torch.stack(layers).sin().prod(0).sum().backward()
        theirs.step()
        params, state = step(params, state)
    np.testing.assert_allclose(params["layers"], torch.stack(layers).detach(), rtol=0, atol=1e-12)
    assert opt.step_counts(params, state)["layers"].tolist() == [2, 4, 6]
    assert step._cache_size() == 1
