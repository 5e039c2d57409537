"""Each framework, and each way of using optax, ends where PyTorch does although heads are idle."""

import optax
import pytest

import functional_optim as fo
from tests.frameworks import models
from tests.frameworks.models import BATCHES, START, assert_same_parameters, train_plain
from tests.support import require

torch = require("torch")


def train_torch(make, before_step=lambda count, optimizers, tensors: None):
    p = {path: torch.tensor(value, requires_grad=True) for path, value in START.items()}
    optimizers = make(p)
    for count, (x, y, task) in enumerate(BATCHES):
        h = torch.tanh(torch.tensor(x) @ p["trunk.weight"].T + p["trunk.bias"])
        ((h @ p[f"heads.{task}.weight"].T + p[f"heads.{task}.bias"] - torch.tensor(y)) ** 2).mean().backward()
        before_step(count, optimizers, p.values())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return {path: tensor.detach().numpy() for path, tensor in p.items()}


def adamw(p):
    return [torch.optim.AdamW(p.values(), lr=0.1, weight_decay=0.2)]


def grouped_adamw(p):
    groups = [
        {"params": [p[path] for path in p if path.endswith("bias")], "weight_decay": 0.0},
        {"params": [p["trunk.weight"]], "lr": 0.01},
        {"params": [p[f"heads.{i}.weight"] for i in range(3)]},
    ]
    return [torch.optim.AdamW(groups, lr=0.1, weight_decay=0.2)]


@pytest.mark.parametrize("framework", models.FRAMEWORKS)
def test_frameworks(framework):
    assert_same_parameters(models.trained_in(framework), train_torch(grouped_adamw))


def test_last_link_of_a_chain():
    tx = optax.chain(optax.clip(0.3), fo.adamw(lr=0.1, weight_decay=0.2))
    expected = train_torch(adamw, lambda _, __, tensors: torch.nn.utils.clip_grad_value_(tensors, 0.3))
    assert_same_parameters(train_plain(tx, dense=True), expected)


@pytest.mark.parametrize("dense", [False, True])
def test_partition(dense):
    def two(p):
        biases, weights = ([p[path] for path in p if path.endswith(end)] for end in ("bias", "weight"))
        return [torch.optim.SGD(biases, lr=0.1, momentum=0.9), torch.optim.AdamW(weights, lr=0.1)]

    labels = {path: path.rpartition(".")[2] for path in START}
    tx = optax.partition({"bias": fo.sgd(lr=0.1, momentum=0.9), "weight": fo.adamw(lr=0.1)}, labels)
    assert_same_parameters(train_plain(tx, dense), train_torch(two))


@pytest.mark.parametrize("how", ["direct", "injected"])
def test_optax_schedules(how):
    def set_lr(count, optimizers, _):
        optimizers[0].param_groups[0]["lr"] = [0.125, 0.03125][count >= 3]

    schedule = optax.piecewise_constant_schedule(0.125, {3: 0.25})
    make = fo.adamw if how == "direct" else optax.inject_hyperparams(fo.adamw)
    found = train_plain(make(lr=schedule, weight_decay=0.2))
    assert_same_parameters(found, train_torch(adamw, set_lr))


def test_a_run_that_passes_through_orbax(tmp_path):
    ocp = require("orbax.checkpoint")

    def fresh():
        model = models.NnxModel()
        return model, models.nnx.Optimizer(model, models.grouped_adamw(), wrt=models.nnx.Param)

    first, second = fresh(), fresh()
    for batch in BATCHES[:4]:
        models.nnx_step(*first, batch)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", models.nnx.state(first))
        checkpointer.wait_until_finished()
        models.nnx.update(second, checkpointer.restore(tmp_path / "run", models.nnx.state(second)))
    for batch in BATCHES[4:]:
        models.nnx_step(*second, batch)
    assert_same_parameters(models.nnx_result(second[0]), train_torch(grouped_adamw))
