"""The gradient norm, the skipped steps and the rates that a loop logs, against a live PyTorch loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from tests.support import assert_same_bits, require

torch = require("torch")


@pytest.mark.parametrize("order", [2, 1, 0, 0.5, np.inf, -np.inf])
def test_grad_norm_is_get_total_norm(order):
    stack, whole = np.random.default_rng(0).normal(size=(2, 3, 4))
    flags = np.array([True, False, True])
    grads = [fo.Maybe(stack, flags), whole, fo.Maybe(whole * np.nan, False), None]
    expected = torch.nn.utils.get_total_norm([*torch.tensor(stack[flags]), torch.tensor(whole)], order)
    np.testing.assert_allclose(fo.grad_norm(grads, order), expected, rtol=1e-14)


@pytest.mark.parametrize("scaled", [False, True], ids=["optimizer", "scaler"])
@pytest.mark.parametrize("hold", [False, True], ids=["schedule goes on", "schedule held"])
def test_a_loop_with_overflows(scaled, hold):
    rng = np.random.default_rng(0)
    params = {"bias": rng.normal(size=2), "w": rng.normal(size=3)}
    tensors = {name: torch.nn.Parameter(torch.tensor(value)) for name, value in params.items()}
    theirs = torch.optim.AdamW([{"params": [tensors["bias"]], "lr": 0.3}, {"params": [tensors["w"]]}], 0.1)
    schedule, their_scaler = torch.optim.lr_scheduler.ExponentialLR(theirs, 0.5), torch.amp.GradScaler("cpu")
    opt = fo.adamw(
        0.1,
        groups=[fo.Group("bias", lr=0.3)],
        scheduler=fo.schedulers.ExponentialLR(0.5),
        max_grad_norm=1.0,
        skip_nonfinite=not scaled,
        hold_schedule_on_skip=hold,
    )
    scaler = fo.GradScaler(enabled=scaled)
    state, scaler_state = opt.init(params), scaler.init()
    for count in range(7):
        grads = {name: rng.normal(size=value.shape) for name, value in params.items()}
        grads["w"][0] = np.inf if count in (2, 3) else grads["w"][0]
        names = ["w"] if count == 5 else list(grads)
        theirs.zero_grad()
        their_scaler.scale(sum(tensors[name] @ torch.tensor(grads[name]) for name in names)).backward()
        their_scaler.unscale_(theirs)
        norm, rates = torch.nn.utils.clip_grad_norm_(tensors.values(), 1.0), schedule.get_last_lr()
        scale = their_scaler.get_scale()
        their_scaler.step(theirs)
        their_scaler.update()
        skipped = their_scaler.get_scale() < scale
        if not (hold and skipped):
            schedule.step()

        grads = fo.mask(scaler.scale(grads, scaler_state), {name: jnp.array(name in names) for name in grads})
        args = opt, params, grads, state, scaler_state
        params, state, scaler_state, metrics = scaler.step_with_metrics(*args)
        assert_same_bits((params, state, scaler_state), scaler.step(*args))
        assert metrics.skipped == skipped
        np.testing.assert_allclose([metrics.grad_norm, *metrics.lr], [norm, *rates], rtol=1e-12)
        for name, tensor in tensors.items():
            np.testing.assert_allclose(params[name], tensor.detach(), rtol=0, atol=1e-12)


@pytest.mark.usual_compiler
def test_metrics_add_no_pass_over_clipped_gradients():
    opt, params = fo.adamw(max_grad_norm=1.0, fused=False), jnp.ones(10**5)
    plain, measured = (
        jax.jit(step).lower(params, params, opt.init(params)).compile().cost_analysis()["bytes accessed"]
        for step in (opt.step, opt.step_with_metrics)
    )
    assert measured - plain < params.nbytes / 10
