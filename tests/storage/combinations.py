"""Runs a rule with a storage and a drawn set of other features, against torch in float32.

`python -m tests.storage.combinations 0 3` runs every rule with every storage, for the seeds 0 to 2.
"""

import itertools
import random
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import functional_optim as fo
from functional_optim.backends.choice import pretend
from functional_optim.engine.storage.encoding import ENCODINGS
from functional_optim.engine.storage.masters import MASTERS
from functional_optim.jax_compat.lowering import Target
from tests.support import assert_same_bits, require

torch = require("torch")

# torch's class, and options with which a weight moves by far more than bfloat16's last place.
RULES = {
    "adam": ("Adam", {"lr": 0.1, "amsgrad": True, "weight_decay": 0.01}),
    "adamw": ("AdamW", {"lr": 0.1}),
    "fused_adam": ("AdamW", {"lr": 0.1, "weight_decay": 0.1}),
    "sparse_adam": ("SparseAdam", {"lr": 0.1}),
    "nadam": ("NAdam", {"lr": 0.1}),
    "radam": ("RAdam", {"lr": 0.2}),
    "adamax": ("Adamax", {"lr": 0.1}),
    "sgd": ("SGD", {"lr": 0.1, "momentum": 0.9}),
    "asgd": ("ASGD", {"lr": 0.2}),
    "adagrad": ("Adagrad", {"lr": 0.1}),
    "adadelta": ("Adadelta", {"lr": 50.0}),
    "rmsprop": ("RMSprop", {"lr": 0.01, "momentum": 0.5}),
    "rprop": ("Rprop", {"lr": 0.1}),
    "adafactor": ("Adafactor", {"lr": 0.5}),
    "muon": ("Muon", {"lr": 1.0}),
}
# The rules that must take each encoding. The others must refuse it. One that is not listed may do either.
TAKEN_BY = {
    "None": RULES.keys(),
    "bfloat16": RULES.keys() - {"asgd"},
    "int8": {"adam", "adamw", "fused_adam", "sparse_adam", "nadam", "radam", "sgd"},
}
SHAPE, SLICES, STEPS, MAX_NORM, SCALE = (64, 64), 2, 4, 50.0, 4.0
OVERFLOWING_STEP, PRUNED_AFTER = 1, 2


class Case(NamedTuple):
    rule: str
    moment_dtype: Any
    master_weights: Any
    dtype: str
    absence: bool
    stacked: bool
    clipping: bool
    call: str
    place: str
    on_host: bool

    def __str__(self):
        return "-".join(
            name if value is True else str(value) for name, value in self._asdict().items() if value
        )


def draw(rule, moment_dtype, master_weights, seed):
    rng = random.Random(f"{rule} {moment_dtype} {master_weights} {seed}")
    dtypes = {False: ["float32", "bfloat16"], True: ["float16", "bfloat16"]}.get(master_weights, ["bfloat16"])
    absence, stacked, clipping = (rng.random() < 0.6 for _ in range(3))
    return Case(
        *(rule, moment_dtype, master_weights, rng.choice(dtypes), absence),
        stacked=stacked and rule != "sparse_adam",  # there, torch counts the steps of a whole table
        clipping=clipping,
        call=rng.choice(["step", "scaler", "scaler", "update"]),
        place=rng.choice(["cpu", "cpu", "accelerator", "Auto", "Explicit"]),
        on_host=rng.random() < 0.3,
    )


def _inputs(case):
    """The weights, and each step's gradients and flags, all exact in the case's dtype."""
    rng, shape = np.random.default_rng(0), (SLICES, *SHAPE) if case.stacked else SHAPE
    weights = (0.25 * rng.standard_normal(shape)).astype(jnp.dtype(case.dtype))
    grads = (rng.standard_normal(shape) + 0.5 * rng.standard_normal((STEPS, *shape))).astype(weights.dtype)
    flags = np.ones((STEPS, SLICES if case.stacked else 1), bool)
    flags[2, 0] = not case.absence
    if case.absence:
        grads[2].reshape(-1, *SHAPE)[0] = np.nan
    if case.call == "scaler":
        grads[OVERFLOWING_STEP].flat[-1] = np.inf
    return weights, grads, flags


def _in_torch(case, weights, grads, flags):
    name, options = RULES[case.rule]
    tensors = [torch.tensor(x, requires_grad=True) for x in np.float32(weights).reshape(-1, *SHAPE)]
    opt = getattr(torch.optim, name)(tensors, **options)
    for step in range(STEPS):
        for tensor, grad, flag in zip(
            tensors, np.float32(grads[step]).reshape(-1, *SHAPE), flags[step], strict=True
        ):
            tensor.grad = torch.tensor(grad) if flag else None
        if case.clipping:
            torch.nn.utils.clip_grad_norm_(tensors, MAX_NORM)
        if name == "SparseAdam" and flags[step, 0]:
            tensors[0].grad = tensors[0].grad.to_sparse(1)
        if case.call != "scaler" or step != OVERFLOWING_STEP:
            opt.step()
        for tensor in tensors:
            if not case.master_weights:
                tensor.data = tensor.data.to(getattr(torch, case.dtype)).float()
            if step == PRUNED_AFTER:
                tensor.data[:, ::4] = 0
    return np.stack([tensor.detach().numpy() for tensor in tensors]).reshape(weights.shape)


def _placed(case, opt, weights):
    devices = jax.devices("cpu")[: 4 if case.place in ("Auto", "Explicit") else 1]
    kind = jax.sharding.AxisType.Explicit if case.place == "Explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((len(devices),), ("d",), (kind,), devices=devices)
    params = jax.device_put(
        weights, jax.NamedSharding(mesh, jax.P(None, "d") if case.stacked else jax.P("d"))
    )
    state = jax.jit(opt.init)(params)
    if case.on_host:
        state = jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")), state)
    return params, state


def _here(case, opt, weights, grads, flags):
    scaler = fo.GradScaler(SCALE)

    def take(params, state, grad, flag):
        grad = grad * SCALE if case.call == "scaler" else grad
        grad = fo.Rows(jnp.arange(len(grad)), grad) if case.rule == "sparse_adam" else grad
        grad = fo.Maybe(grad, flag if case.stacked else flag[0]) if case.absence else grad
        if case.call == "scaler":
            return scaler.step(opt, params, grad, state, scaler.init())[:2]
        if case.call == "update":
            updates, state = opt.update(grad, state, params)
            return optax.apply_updates(params, updates), state
        return opt.step(params, grad, state)

    def first_slice(params, state):
        return jax.tree.map(lambda x: np.asarray(x)[0] if case.stacked else x, (params, state.slots))

    params, state = _placed(case, opt, weights)
    jitted = jax.jit(take, out_shardings=jax.tree.map(lambda x: x.sharding, (params, state)))
    for step in range(STEPS):
        before = params, state
        grad = grads[step] if case.rule == "sparse_adam" else jax.device_put(grads[step], params.sharding)
        params, state = jitted(params, state, grad, flags[step])
        assert jax.tree.map(jax.typeof, (params, state)) == jax.tree.map(jax.typeof, before)
        if not flags[step, 0] or (case.call == "scaler" and step == OVERFLOWING_STEP):
            assert_same_bits(first_slice(params, state), first_slice(*before))
        if step == PRUNED_AFTER:
            pruned = np.array(params)
            pruned[..., ::4] = 0
            params = jax.device_put(pruned, params.sharding)
    return np.float32(params)


def check(case):
    options = {
        "moment_dtype": case.moment_dtype,
        "master_weights": case.master_weights,
        **RULES[case.rule][1],
    }
    options |= {
        "stacked": {"*": 0} if case.stacked else None,
        "max_grad_norm": MAX_NORM if case.clipping else None,
    }
    taken_by = TAKEN_BY.get(str(case.moment_dtype))
    try:
        opt = getattr(fo, case.rule)(**options)
    except ValueError as error:
        assert f"moment_dtype={case.moment_dtype} expects" in str(error), error
        assert taken_by is None or case.rule not in taken_by
        return
    assert taken_by is None or case.rule in taken_by
    inputs = _inputs(case)
    with pretend(Target("cuda") if case.place == "accelerator" else None):
        found = _here(case, opt, *inputs)
    expected = _in_torch(case, *inputs)
    # As a share of how far the weights that were not pruned have moved. torch's Muon computes in bfloat16.
    allowed = 1e-4 + 0.02 * (case.moment_dtype is not None) + 0.03 * (case.rule == "muon")
    moved = np.linalg.norm(np.delete(expected - np.float32(inputs[0]), np.s_[::4], -1))
    rounding = float(jnp.finfo(case.dtype).eps) * np.linalg.norm(expected)
    assert np.linalg.norm(found - expected) < allowed * moved + rounding


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    for seed, *choice in itertools.product(range(*map(int, sys.argv[1:])), RULES, ENCODINGS, MASTERS):
        print(case := draw(*choice, seed), flush=True)
        check(case)
