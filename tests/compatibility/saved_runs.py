"""Short runs that between them hold every kind of optimizer and state of format 1.

`python -m tests.compatibility.saved_runs FOLDER` saves them after three steps, with pickle and with Flax's
msgpack. The folder `format_1` came from commit b6ec911. Never write it again: it stands for the files that
users already have.
"""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

import functional_optim as fo
from functional_optim import privacy
from functional_optim import schedulers as s


def decay(index):
    return 0.9


def _curves():
    return [
        s.LambdaLR(decay),
        s.StepLR(2),
        s.MultiStepLR([1, 4]),
        s.ConstantLR(),
        s.ExponentialLR(0.9),
        s.PolynomialLR(10),
        s.CosineAnnealingWarmRestarts(4),
    ]


def optimizers():
    """Every rule, every scheduler and every option of the engine, in as few optimizers as will hold them."""
    rules = [fo.adam(amsgrad=True), fo.adamax(), fo.nadam(), fo.radam(), fo.adagrad(), fo.adadelta()]
    rules += [fo.rmsprop(momentum=0.5), fo.asgd(), fo.rprop(), fo.adafactor(), fo.muon(transposed=False)]
    groups = [fo.Group(f"layers.{i}", rule) for i, rule in enumerate(rules)]
    warm_up = s.SequentialLR([s.LinearLR(0.1), s.CosineAnnealingLR(30)], [2])
    return {
        "rules": fo.sgd(0.1, momentum=0.9, groups=groups, max_grad_norm=1.0, scheduler=warm_up),
        "storage": fo.adamw(jnp.float32(0.1), master_weights=True, moment_dtype=jnp.bfloat16, fused=False),
        "apex": fo.fused_adam(set_grad_none=False, step_count="per_group", scheduler=s.OneCycleLR(0.1, 20)),
        "plateau": fo.sgd(0.1, skip_nonfinite=True, scheduler=s.ReduceLROnPlateau(patience=0)),
        "recursion": fo.sgd(0.1, scheduler=s.ChainedScheduler([s.MultiplicativeLR(decay), *_curves()])),
        "epochs": fo.sgd(0.1, momentum=0.9, scheduler=s.PerEpoch(s.CyclicLR(0.01, 0.1, 2))),
        "scaled": (fo.adam(0.1), fo.GradScaler(growth_interval=2)),
        "private": privacy.make_private(
            fo.adam(0.1), noise_multiplier=1.5, max_grad_norm=1.0, sample_rate=0.5, expected_batch_size=4
        ),
    }


def start(name, opt):
    matrix = jnp.arange(1.0, 7.0).reshape(2, 3)
    params = {"layers": [matrix / (i + 1) for i in range(12 if name == "rules" else 2)], "idle": matrix}
    if name == "storage":
        params["half"] = matrix.astype(jnp.bfloat16)
    if name == "scaled":
        return {"params": params, "state": opt[0].init(params), "scaler": opt[1].init()}
    return {"params": params, "state": opt.init(params, *[jax.random.key(0)] * (name == "private"))}


def _loss(params, x=1.0):
    used = jax.tree.leaves({**params, "idle": None})
    return sum(jnp.sum(jnp.sin(leaf.astype(jnp.float32) * x)) for leaf in used)


def three_steps(name, opt, run):
    if name == "private":
        params, state = run["params"], run["state"]
        step = jax.jit(lambda p, s, batch: opt.step(p, opt.forward(_loss, p, batch, s)[1](None), s))
        for batch in opt.batches(jnp.arange(8.0), state, physical_batch_size=8, steps=3):
            params, state = step(params, state, batch)
        return {"params": params, "state": state}

    def step(_, run):
        params, state = run["params"], run["state"]
        grads = fo.freeze(fo.grad(_loss)(params), "layers.1", when=state.count == 1)
        if name == "scaled":
            found = opt[1].step(opt[0], params, grads, state, run["scaler"])
            return dict(zip(("params", "state", "scaler"), found, strict=True))
        params, state = opt.step(params, grads, state)
        if name in ("plateau", "epochs"):
            state = opt.step_scheduler(state, *[1.0] * (name == "plateau"))
        return {"params": params, "state": state}

    return jax.jit(lambda run: jax.lax.fori_loop(0, 3, step, run))(run)


def save(folder):
    from flax import serialization

    folder.mkdir(parents=True)
    opts = optimizers()
    runs = {name: three_steps(name, opt, start(name, opt)) for name, opt in opts.items()}
    grads = {"a": fo.Maybe(jnp.ones(2), jnp.array(False)), "b": None}
    others = {"grads": grads, "group": fo.Group("*.bias", fo.sgd(), lr=0.5)}
    (folder / "optimizers.pickle").write_bytes(pickle.dumps({**opts, **others}))
    (folder / "states.pickle").write_bytes(pickle.dumps(jax.device_get(runs)))
    (folder / "states.msgpack").write_bytes(serialization.to_bytes(runs))


if __name__ == "__main__":
    from tests.compatibility import saved_runs  # so that pickle names `decay` by this module

    saved_runs.save(Path(sys.argv[1]))
