"""GradScaler inside `scan`, step for step against torch.amp.GradScaler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from tests.support import require

torch = require("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")

STEPS = 40
RNG = np.random.default_rng(0)
GRADS = RNG.normal(size=(STEPS, 2, 3))
PRESENT = np.stack([np.ones(STEPS, bool), RNG.random(STEPS) < 0.7], axis=1)
for step, leaf, value in [(0, 0, np.inf), (7, 1, np.nan), (8, 0, -np.inf), (20, 1, np.inf), (30, 1, np.nan)]:
    GRADS[step, leaf, 1], PRESENT[step, leaf] = value, step != 30  # the last one is absent, and harmless


def torch_run(options, clip, optimizers):
    params = [torch.ones(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    opts = [torch.optim.AdamW(part, 0.1) for part in ([params] if optimizers == 1 else [[p] for p in params])]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(opt, 0.9) for opt in opts]
    scaler, rows = torch.amp.GradScaler("cpu", **options), []
    for grads, present in zip(GRADS, PRESENT, strict=True):
        loss = sum(p @ torch.tensor(g) for p, g, used in zip(params, grads, present, strict=True) if used)
        scaler.scale(loss).backward()
        for opt, scheduler in zip(opts, schedulers, strict=True):
            if any(p.grad is not None for p in opt.param_groups[0]["params"]):
                if clip:
                    scaler.unscale_(opt)
                    clip(params)
                scaler.step(opt)
            opt.zero_grad()
            scheduler.step()
        scaler.update()
        counts = [int(opts[i % optimizers].state[p].get("step", 0)) for i, p in enumerate(params)]
        values = torch.stack(params).detach().numpy()
        rows.append((values, counts, scaler.get_scale(), scaler.state_dict()["_growth_tracker"]))
    return [np.array(column) for column in zip(*rows, strict=True)]


def our_run(options, clip=None, optimizers=1, **extra):
    opt = fo.adamw(0.1, scheduler=fo.schedulers.ExponentialLR(0.9), **extra)
    scaler = fo.GradScaler(**options)

    def parts(leaves):
        return [leaves] if optimizers == 1 else [[leaf] for leaf in leaves]

    def step(carry, inputs):
        (params, states, scaler_state), (slopes, present) = carry, inputs
        grads = fo.grad(lambda p: scaler.scale(p[0] @ slopes[0] + p[1] @ slopes[1], scaler_state))(params)
        new_params, new_states = [], []
        for i, (p, g, state) in enumerate(
            zip(parts(params), parts(fo.mask(grads, list(present))), states, strict=True)
        ):
            if clip:
                g, scaler_state = scaler.unscale(g, scaler_state)
                g = clip(g)
            p, state, scaler_state = scaler.step(opt, p, g, state, scaler_state, update=i == optimizers - 1)
            new_params += p
            new_states.append(state)
        counts = jnp.concatenate([state.steps for state in new_states])
        return (new_params, new_states, scaler_state), (jnp.stack(new_params), counts, *scaler_state)

    params = [jnp.ones(3), jnp.ones(3)]
    start = (params, [opt.init(part) for part in parts(params)], scaler.init())
    return jax.lax.scan(step, start, (GRADS, PRESENT))[1]


def assert_same_run(found, expected):
    np.testing.assert_allclose(found[0], expected[0], atol=1e-12, rtol=0)
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_array_equal(ours, theirs)


FAST = {"growth_interval": 3}
ODD = {"init_scale": 1000.1, "growth_factor": 1.7, "backoff_factor": 0.3, **FAST}


@pytest.mark.parametrize(("options", "fused"), [({}, None), (ODD, None), (ODD, False)])
def test_step_for_step(options, fused):
    assert_same_run(our_run(options, fused=fused), torch_run(options, None, 1))


def test_unscaling_comes_before_clipping():
    expected = torch_run(FAST, lambda params: torch.nn.utils.clip_grad_norm_(params, 2.0), 1)
    assert_same_run(our_run(FAST, max_grad_norm=2.0), expected)
    assert_same_run(our_run(FAST, lambda grads: fo.clip_grad_norm(grads, 2.0)[0]), expected)


def test_clipping_by_value_does_not_hide_an_overflow():
    expected = torch_run(FAST, lambda params: torch.nn.utils.clip_grad_value_(params, 0.5), 1)
    assert_same_run(our_run(FAST, lambda grads: fo.clip_grad_value(grads, 0.5)), expected)


def test_two_optimizers_share_one_scale():
    assert_same_run(our_run(FAST, optimizers=2), torch_run(FAST, None, 2))
