"""A user's program, which `mypy` checks and nothing runs. Each `type: ignore` marks a slip that it must find.

mypy is set to fail on a `type: ignore` that is not needed.
"""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, assert_type

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import functional_optim as fo
from functional_optim import interop, privacy, schedulers, testing
from functional_optim.rules import BELOW_ONE, NON_NEGATIVE, Coefficients, Domain, Options, Slots, tuple_of

Params = dict[str, jax.Array]


def loss_fn(params: Params, x: jax.Array, *, smoothing: float = 0.0) -> jax.Array:
    return jnp.mean((x @ params["w"]) ** 2) + smoothing


def loss_and_logs(params: Params, x: jax.Array) -> tuple[jax.Array, dict[str, float]]:
    return loss_fn(params, x), {}


def warm_up(step: int) -> float:
    return min(1.0, step / 100)


def decay(count: jax.Array) -> jax.Array:
    return 0.99**count


def building() -> list[fo.Optimizer]:
    stacked = {"experts.*": 0}
    groups = [fo.Group("*.bias", weight_decay=0.0), fo.Group(lambda path, leaf: leaf.ndim == 2, fo.muon())]
    return [
        fo.adamw(3e-4, betas=(0.9, 0.95), groups=groups, max_grad_norm=1, frozen=["base.*"]),
        fo.adam(warm_up, moment_dtype=jnp.int8, master_weights="compact"),
        fo.sgd(decay, momentum=np.float32(0.9), scheduler=fo.schedulers.StepLR(30)),
        fo.sgd(lambda count: 0.1 / (1 + count), stacked={"layers.*": (0, 1), ("a", "b"): 0}),
        fo.fused_adam(lr=[0.1, 0.2], stacked=stacked, master_weights=True),
        fo.adamw(lr="3e-4"),  # type: ignore[arg-type]
        fo.adamw(learning_rate=3e-4),  # type: ignore[call-arg]
        fo.adamw(betas=0.9),  # type: ignore[arg-type]
        fo.adamw(scheduler=decay),  # type: ignore[arg-type]
        fo.fused_adam(skip_nonfinite="yes"),  # type: ignore[arg-type]
    ]


def training(opt: fo.Optimizer, params: Params, x: jax.Array) -> None:
    state = opt.init(params)
    loss, grads = fo.value_and_grad(loss_fn)(params, x, smoothing=0.1)
    assert_type(loss, jax.Array)
    assert_type(opt.step(params, grads, state), tuple[Params, fo.State])
    grads, logs = fo.grad(loss_and_logs, has_aux=True)(params, x)
    assert_type(logs, dict[str, float])
    (loss, logs), backward = fo.forward(loss_and_logs, params, x, has_aux=True)
    grads, loss = fo.clip_grad_norm(fo.freeze(backward(grads), "w", when=state.count < 3), 1.0)
    params, state, metrics = opt.step_with_metrics(params, grads, state)
    assert_type(metrics.lr[0], jax.Array)
    by_hand = {"w": fo.Maybe(1.0, True), "table": fo.Rows([0], np.ones((1, 2))), "idle": None}
    params, state = opt.step(params, by_hand, state)
    assert_type(fo.Maybe(x, x > 0).present, jax.Array)

    opt.step(params, state, grads)  # type: ignore[arg-type]
    opt.step(grads, state, params)  # type: ignore[arg-type]
    opt.update(state, grads, params)  # type: ignore[arg-type]
    fo.grad(loss_fn)(params)  # type: ignore[call-arg]
    fo.grad(loss_fn)(params, x, smoothing="a little")  # type: ignore[arg-type]
    fo.grad(loss_and_logs)  # type: ignore[arg-type]


@dataclasses.dataclass
class Layer:
    weight: jax.Array


class Pair(NamedTuple):
    first: jax.Array
    second: jax.Array


def other_trees(opt: fo.Optimizer, state: fo.State, layer: Layer, pair: Pair, x: jax.Array) -> None:
    assert_type(opt.step(layer, layer, state)[0], Layer)
    assert_type(opt.step(pair, pair, state)[0], Pair)
    assert_type(opt.step([x, x], [x, None], state)[0], list[jax.Array])
    assert_type(opt.step(x, x, state)[0], jax.Array)


def scaling(opt: fo.Optimizer, params: Params, x: jax.Array) -> None:
    scaler = fo.GradScaler()
    state, scaler_state = opt.init(params), scaler.init()
    grads = fo.grad(lambda p: scaler.scale(loss_fn(p, x), scaler_state))(params)
    grads, scaler_state = scaler.unscale(grads, scaler_state)
    params, state, scaler_state = scaler.step(opt, params, grads, state, scaler_state)
    scaler.step(opt, params, grads, scaler_state, state)  # type: ignore[arg-type]


def scheduling(first: schedulers.Scheduler) -> schedulers.Scheduler:
    parts = [first, schedulers.LambdaLR([warm_up, decay]), schedulers.SWALR([0.1, np.float32(0.2)])]
    schedulers.StepLR("30")  # type: ignore[arg-type]
    schedulers.PerEpoch(warm_up)  # type: ignore[arg-type]
    return schedulers.PerEpoch(schedulers.SequentialLR(parts, milestones=[10, 20]), steps_per_epoch=5)


def averaging_and_lbfgs(params: Params, x: jax.Array) -> None:
    opt, averager = fo.lbfgs(scheduler=schedulers.StepLR(3)), fo.ema(decay)
    params, state, loss = opt.step(params, lambda p: fo.value_and_grad(loss_fn)(p, x), opt.init(params))
    state, average = opt.step_scheduler(state, loss), averager.update(averager.init(params), params)
    assert_type(averager.averaged_params(average, params), Params)
    opt.step(params, params, state)  # type: ignore[arg-type]
    averager.update(params, average)  # type: ignore[arg-type]


def privately(params: Params, x: jax.Array) -> None:
    dp = privacy.make_private(
        fo.sgd(), noise_multiplier=1, max_grad_norm={"w": 1.0}, sample_rate=0.1, expected_batch_size=8
    )
    state, grads = dp.init(params), None
    for batch in dp.batches(x, state, physical_batch_size=8):
        loss, backward = dp.forward(loss_fn, params, batch, state)
        (loss, logs), backward = dp.forward(loss_and_logs, params, batch, state, has_aux=True)
        assert_type((loss, logs), tuple[jax.Array, dict[str, float]])
        params, state = dp.step(params, backward(dp.zero_grad(grads)), state)
    dp.epsilon(state.inner, 1e-5)  # type: ignore[arg-type]


def porting(model: torch.nn.Linear, optimizer: torch.optim.AdamW, key: jax.Array) -> None:
    def torch_loss(model: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
        return (x @ model.weight).sum()

    layout = interop.Layout({"w": np.ones((2, 2))}, names={"w": "weight"}, axes={"w": (1, 0)})
    params, opt, state = interop.from_torch(model.state_dict(), [optimizer], layout=layout, max_grad_norm=1)
    params, state = opt.step(params, params, state)
    interop.to_torch(params, opt, state, model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3))
    assert_type(interop.from_checkpoint("run.pt", layout=layout)[1], fo.Optimizer)
    assert_type(interop.from_checkpoint("run.pt", private={"key": key})[2], privacy.PrivateState)
    assert_type(interop.from_checkpoint("run.pt", constructor=fo.lbfgs)[1], fo.LBFGS)
    testing.compare(model, optimizer, torch_loss, loss_fn, optax.adam(0.1), [], state=state).plot("a.png")
    testing.assert_equivalent(
        model, optimizer, torch_loss, loss_fn, opt, [], value_and_grad=fo.value_and_grad
    )
    testing.assert_equivalent(model, optimizer, torch_loss, loss_fn, opt)  # type: ignore[call-arg]


class Lion(fo.Rule):
    domains: ClassVar[Mapping[str, Domain]] = {"lr": NON_NEGATIVE, "betas": tuple_of(BELOW_ONE, BELOW_ONE)}

    def init(self, param: jax.Array, options: Options) -> Slots:
        return {"exp_avg": jnp.zeros_like(param)}

    def coefficients(self, options: Options, step: jax.Array, scalars: Slots) -> dict[str, jax.Array]:
        return {"rate": options["lr"] / jnp.sqrt(step)}

    def update(
        self, param: jax.Array, grad: jax.Array, slots: Slots, c: Coefficients
    ) -> tuple[jax.Array, Slots]:
        m = c.betas[0] * slots["exp_avg"] + (1 - c.betas[0]) * grad
        return param - c.rate * jnp.sign(m), {"exp_avg": m}


lion = fo.Optimizer(Lion(), {"lr": 1e-4, "betas": (0.9, 0.99)}, max_grad_norm=1.0)
fo.Optimizer(Lion, {"lr": 1e-4})  # type: ignore[arg-type]
