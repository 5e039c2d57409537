"""The averages, SWALR and the recipe for batch statistics, against the installed torch."""

import inspect
import re

import jax
import numpy as np
import pytest

import functional_optim as fo
from tests.schedulers import cases
from tests.schedulers.cases import Case, simple
from tests.support import ROOT, require

torch = require("torch")
swa_utils = torch.optim.swa_utils
STEPS = 40
RNG = np.random.default_rng(0)
PATH = {"w": RNG.normal(size=(STEPS, 2, 3)), "z": RNG.normal(size=(STEPS, 2)) * (1 + 2j)}


def warm_up(n):
    return min(0.9, (1 + n) / (10 + n))


def scheduled(average, new, n_averaged):
    return swa_utils.get_ema_avg_fn(warm_up(int(n_averaged)))(average, new, n_averaged)


@pytest.mark.parametrize(
    ("averager", "arguments"),
    [
        (fo.swa(), {}),
        (fo.swa(start_step=7, interval=3), {}),
        (fo.ema(), {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn()}),
        (fo.ema(0.3, interval=2), {"avg_fn": swa_utils.get_ema_avg_fn(0.3)}),
        (fo.ema(0.0), {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.0)}),
        (fo.ema(1.0, start_step=4), {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(1.0)}),
        (fo.ema(warm_up, start_step=2, interval=2), {"avg_fn": scheduled}),
    ],
)
def test_an_average_in_scan_equals_averaged_model(averager, arguments):
    start = {name: np.ones_like(path[0]) for name, path in PATH.items()}
    _, found = jax.lax.scan(lambda old, p: (averager.update(old, p),) * 2, averager.init(start), PATH)
    model = torch.nn.ParameterDict({name: torch.tensor(value) for name, value in start.items()})
    averaged = swa_utils.AveragedModel(model, **arguments)
    for step in range(STEPS):
        model.load_state_dict({name: torch.tensor(path[step]) for name, path in PATH.items()})
        if step >= averager.start_step and step % averager.interval == 0:
            averaged.update_parameters(model)
        assert found.n_averaged[step] == averaged.n_averaged.item()
        for name, expected in averaged.module.state_dict().items():
            np.testing.assert_allclose(np.asarray(found.params[name])[step], expected, atol=1e-14, rtol=0)


def test_swalr_has_torchs_arguments():
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(module.SWALR).parameters.values()]
        for module in (fo.schedulers, swa_utils)
    )
    assert ours == theirs[1:]


def combined(name, *milestones):
    return Case(
        name, lambda make: make(name, [make("ExponentialLR", 0.9), make("SWALR", 0.02, 6)], *milestones)
    )


@pytest.mark.parametrize(
    "case",
    [
        cases.SWALR,
        simple("SWALR", 0.3, 5, "linear"),
        simple("SWALR", 0.3, 0),
        combined("SequentialLR", [7]),
        combined("ChainedScheduler"),
    ],
    ids=["cos", "linear", "at once", "after another", "chained"],
)
def test_swalr(case):
    assert cases.largest_difference(case, steps=20) < 1e-12


@pytest.mark.parametrize("framework", ["nnx", "linen"])
def test_the_documented_update_bn(framework):
    require("flax")
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/averaging.md").read_text(), re.S | re.M)
    page = {"fo": fo, "jax": jax, "jnp": jax.numpy, "np": np}
    exec(next(snippet for snippet in snippets if f"import {framework}" in snippet), page)
    layer = torch.nn.BatchNorm1d(3)
    swa_utils.update_bn(list(torch.tensor(page["batches"])), layer)
    mean, variance = jax.tree.leaves(page["statistics"].params)
    rows = page["batches"].shape[1]
    np.testing.assert_allclose(mean, layer.running_mean, rtol=1e-6)  # Flax keeps them in float32
    np.testing.assert_allclose(variance * rows / (rows - 1), layer.running_var, rtol=1e-6)
