"""Snapshots and their first difference."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from functional_optim.testing import first_difference, jax_snapshot, torch_snapshot
from tests.support import require

torch = require("torch")


def stepped(kind, constructor, **options):
    tensors = {name: torch.ones(2, dtype=torch.float64, requires_grad=True) for name in ("idle", "used")}
    optimizer = kind(tensors.values(), **options)
    tensors["used"].grad = torch.ones(2, dtype=torch.float64)
    optimizer.step()
    params, opt = dict.fromkeys(tensors, jnp.ones(2)), constructor(**options)
    grads = {"idle": fo.Maybe(jnp.full(2, jnp.nan), jnp.array(False)), "used": jnp.ones(2)}
    params, state = opt.step(params, grads, opt.init(params))
    return jax_snapshot(params, grads, state), torch_snapshot(tensors, optimizer)


def test_no_state_equals_step_0_and_sgd_keeps_no_step():
    assert first_difference(*stepped(torch.optim.Rprop, fo.rprop)) is None
    found, expected = stepped(torch.optim.SGD, fo.sgd, momentum=0.9)
    assert expected["used"].step is None and first_difference(found, expected) is None


@pytest.mark.parametrize(
    ("path", "change", "kind", "name"),
    [
        ("idle", {"grad": np.zeros(2), "param": np.zeros(2)}, "presence", "grad"),
        ("used", {"grad": np.full(2, 1 + 1e-11), "step": 2}, "gradient", "grad"),
        ("idle", {"step": 1, "param": np.zeros(2)}, "state", "step"),
        ("idle", {"slots": {"exp_avg": np.ones(2)}}, "state", "exp_avg"),
        ("used", {"slots": {}}, "state", "exp_avg"),
        ("used", {"param": np.full(2, np.nan)}, "update", "param"),
        ("idle", {"param": np.ones(1)}, "update", "param"),
    ],
)
def test_causes_come_before_effects(path, change, kind, name):
    found, expected = stepped(torch.optim.Adam, fo.adam)
    difference = first_difference({**found, path: dataclasses.replace(found[path], **change)}, expected)
    assert (difference.kind, difference.path, difference.name) == (kind, path, name)
    assert f"{name} of {path!r}" in str(difference)


def test_equal_nans_and_infinities_agree_and_other_trees_are_an_error():
    snapshot = jax_snapshot({"p": np.array([np.nan, np.inf])})
    assert first_difference(snapshot, snapshot) is None
    assert first_difference(jax_snapshot({"p": np.array([np.nan, 1.0])}), snapshot).kind == "update"
    with pytest.raises(ValueError, match="Only found: 'q'"):
        first_difference(jax_snapshot({"q": 1.0}), snapshot)


def test_a_stacked_leaf_gives_a_parameter_for_each_slice():
    tensors = {f"w[{i}]": torch.ones(2, dtype=torch.float64, requires_grad=True) for i in range(3)}
    optimizer = torch.optim.Adam(tensors.values())
    tensors["w[1]"].grad = torch.ones(2, dtype=torch.float64)
    optimizer.step()
    opt, start = fo.adam(stacked={"w": 0}), {"w": jnp.ones((3, 2))}
    for grad in (fo.Maybe(jnp.ones((3, 2)), jnp.arange(3) == 1), fo.Rows([1, 1], jnp.full((2, 2), 0.5))):
        params, state = opt.step(start, {"w": grad}, opt.init(start))
        assert (
            first_difference(jax_snapshot(params, {"w": grad}, state), torch_snapshot(tensors, optimizer))
            is None
        )


def test_a_leaf_named_like_a_slice_does_not_hide_it():
    params = {"w": jnp.ones((2, 3)), "w[0]": jnp.ones(3)}
    with pytest.raises(ValueError, match=r"'w\[0\]' is both a leaf's path and the name of a slice"):
        jax_snapshot(params, None, fo.sgd(stacked={"w": 0}).init(params))
