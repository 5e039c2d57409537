"""Clipping, alone and inside the step, against torch.nn.utils."""

import numpy as np
import pytest

import functional_optim as fo
from tests.support import require

torch = require("torch")

from tests.equivalence.lockstep import Case, Lockstep, iterations  # noqa: E402

GRADIENTS = {
    "plain": [[3.0, -4.0, 0.5], None, [[1.0, 0.25]]],
    "tiny": [[3e-6, 4e-6]],
    "at the limit": [[1.0]],
    "with zeros": [[0.0, 0.0], [2.0, 0.0]],
    "none": [None, None],
    "nan": [[np.nan, 1.0], [2.0]],
    "inf": [[np.inf, 1.0], [2.0]],
}


def tensors_with(grads, dtype=torch.float64):
    tensors = [torch.zeros(np.shape(grad), dtype=dtype) for grad in grads]
    for tensor, grad in zip(tensors, grads, strict=True):
        tensor.grad = None if grad is None else torch.tensor(grad, dtype=dtype)
    return tensors


def ours_with(grads, flags, dtype=np.float64):
    if flags:
        return [
            fo.Maybe(np.array([np.nan] if g is None else g, dtype), np.bool_(g is not None)) for g in grads
        ]
    return [None if grad is None else np.array(grad, dtype) for grad in grads]


def assert_match(found, tensors):
    for grad, tensor in zip(found, tensors, strict=True):
        if isinstance(grad, fo.Maybe):
            grad = grad.value if grad.present else None
        assert (grad is None) == (tensor.grad is None)
        if grad is not None:
            np.testing.assert_allclose(grad, tensor.grad, rtol=1e-12)


@pytest.mark.parametrize("flags", [False, True])
@pytest.mark.parametrize("norm_type", [2.0, 1, 3.5, "inf", 0, -np.inf])
@pytest.mark.parametrize("name", ["plain", "with zeros", "none"])
def test_norm_types(name, norm_type, flags):
    tensors = tensors_with(GRADIENTS[name])
    expected = torch.nn.utils.clip_grad_norm_(tensors, 0.1, norm_type)
    found, norm = fo.clip_grad_norm(ours_with(GRADIENTS[name], flags), 0.1, norm_type)
    np.testing.assert_allclose(norm, expected, rtol=1e-12)
    assert_match(found, tensors)


@pytest.mark.parametrize(
    ("name", "max_norm"), [("tiny", 1e-6), ("at the limit", 1.0), ("nan", 1.0), ("inf", 1.0)]
)
def test_edges(name, max_norm):
    tensors = tensors_with(GRADIENTS[name])
    torch.nn.utils.clip_grad_norm_(tensors, max_norm)
    assert_match(fo.clip_grad_norm(ours_with(GRADIENTS[name], False), max_norm)[0], tensors)


@pytest.mark.parametrize("flags", [False, True])
@pytest.mark.parametrize("name", ["plain", "nan", "inf"])
def test_value(name, flags):
    tensors = tensors_with(GRADIENTS[name])
    torch.nn.utils.clip_grad_value_(tensors, 0.75)
    assert_match(fo.clip_grad_value(ours_with(GRADIENTS[name], flags), 0.75), tensors)


@pytest.mark.sample(every=4)
@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.float32])
@pytest.mark.parametrize("fused", [None, False])
def test_max_grad_norm_is_clip_then_step(fused, dtype):
    opt = fo.adamw(lr=0.1, eps=0.1, max_grad_norm=3.0, skip_nonfinite=True, fused=fused)
    run = Lockstep(Case("AdamW", {"lr": 0.1, "eps": 0.1}), dtype, flags=True, opt=opt)
    kept = {}

    def clip(*_):
        kept.update({p: p.grad.clone() for p in run.tensors.values() if p.grad is not None})
        torch.nn.utils.clip_grad_norm_(run.tensors.values(), 3.0)

    def restore(*_):  # our step leaves the gradients as they were
        while kept:
            param, grad = kept.popitem()
            param.grad = grad

    run.theirs.register_step_pre_hook(clip)
    run.theirs.register_step_post_hook(restore)
    run.run(iterations(20))
