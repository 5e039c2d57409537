"""Where `fo.fused_adam` follows Apex rather than PyTorch. Apex needs CUDA, so these are worked values."""

import inspect

import jax.numpy as jnp
import pytest

import functional_optim as fo
from tests.engine.optimizers import both_paths, train


def test_arguments_are_apexs():
    parameters = inspect.signature(fo.fused_adam).parameters.values()
    assert [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == [
        ("lr", 1e-3),
        ("bias_correction", True),
        ("betas", (0.9, 0.999)),
        ("eps", 1e-8),
        ("adam_w_mode", True),
        ("weight_decay", 0.0),
        ("amsgrad", False),
        ("set_grad_none", True),
        ("capturable", False),
        ("master_weights", False),
    ]
    assert fo.fused_adam().active_path() == fo.adamw().active_path()
    with pytest.raises(RuntimeError, match="amsgrad"):
        fo.fused_adam(amsgrad=True)


@pytest.mark.parametrize(
    ("set_grad_none", "set_to_none", "dropped"),
    [
        (True, None, True),
        (True, True, True),
        (True, False, False),
        (False, None, False),
        (False, True, True),
        (False, False, False),
    ],
)
def test_zero_grad(set_grad_none, set_to_none, dropped):
    opt = fo.fused_adam(0.1, set_grad_none=set_grad_none)
    params, state = opt.step([1.0], [1.0], opt.init([1.0]))
    grads = opt.zero_grad([1.0], set_to_none=set_to_none)
    assert grads == ([None] if dropped else [0.0])
    assert (opt.step(params, grads, state)[0] == params) == dropped


@both_paths
@pytest.mark.parametrize(
    ("step_count", "expected", "steps"), [("per_group", 0.951558, 10), ("per_parameter", 0.9, 1)]
)
def test_a_late_gradient(step_count, expected, steps, fused):
    opt = fo.fused_adam(0.1, step_count=step_count, fused=fused)
    param, state = train(opt, 1.0, fo.Maybe(jnp.ones(10), jnp.arange(10) == 9))
    assert param == pytest.approx(expected, abs=1e-6)
    assert state.steps.tolist() == [steps]


def test_a_shared_count_advances_over_none_but_not_over_a_skip_and_passes_to_a_newcomer():
    opt = fo.fused_adam(step_count="per_group", skip_nonfinite=True)
    params, state = opt.step({"b": 1.0}, None, opt.init({"b": 1.0}))
    params, state = opt.step(params, {"b": jnp.inf}, state)
    assert opt.extend(state, params, {"a": 1.0, **params}).steps.tolist() == [1, 1]


@both_paths
def test_without_bias_correction(fused):
    param, _ = train(fo.fused_adam(0.1, bias_correction=False, fused=fused), 1.0, jnp.ones(1))
    assert param == pytest.approx(0.683772, abs=1e-6)  # 1 - 0.1 * 0.1 / sqrt(0.001)
