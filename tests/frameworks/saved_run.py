"""A short run whose state has every kind of field: slots, a `None` among them, scalars, master weights.

`python -m tests.frameworks.saved_run SOURCE TARGET` restores SOURCE, or starts afresh if that is `-`, takes
four steps and saves TARGET. The fixture `state_format_1` came from a fresh start. Never write it again: it
stands for the checkpoints that users already have.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

import functional_optim as fo

OPT = fo.nadam(
    lr=lambda count: 0.1 / (1 + count),
    groups=[fo.Group("plain", fo.sgd(lr=0.1))],
    master_weights=True,
    skip_nonfinite=True,
)


def start():
    ones = jnp.ones(2, jnp.float32)
    params = {
        "heads": [ones, 2 * ones],
        "half": ones.astype(jnp.bfloat16),
        "late": 3 * ones,
        "plain": 4 * ones,
    }
    return {"params": params, "state": OPT.init(params)}


@jax.jit
def four_steps(run):
    """The second step of all is skipped, the heads take turns, and `late` is frozen for five."""

    def step(_, run):
        count = run["state"].count

        def loss(p):
            head = jax.lax.cond(count % 3 == 0, lambda: p["heads"][0], lambda: p["heads"][1])
            return jnp.sum(head * p["half"] * p["late"] + p["plain"]) * jnp.where(count == 1, jnp.inf, 1)

        grads = fo.freeze(fo.grad(loss)(run["params"]), "late", when=count < 5)
        return dict(zip(("params", "state"), OPT.step(run["params"], grads, run["state"]), strict=True))

    return jax.lax.fori_loop(0, 4, step, run)


def save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(path).absolute(), tree)


def restore(path, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(Path(path).absolute(), like)


if __name__ == "__main__":
    source, target = sys.argv[1:]
    save(target, four_steps(start() if source == "-" else restore(source, start())))
