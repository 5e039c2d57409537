"""Orbax: saves a run halfway, restores it, and ends with the same bits as the run that was not stopped."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

import functional_optim as fo

OPT = fo.adamw(lr=0.02, weight_decay=0.1)


def start() -> dict[str, Any]:
    params = {"trunk": jax.random.normal(jax.random.key(0), (4, 16)) / 2, "heads": [jnp.full(16, 0.1)] * 3}
    return {"params": params, "state": OPT.init(params)}


def loss_fn(params: dict[str, Any], x: jax.Array, task: jax.Array) -> jax.Array:
    heads = [lambda h, head=head: h @ head for head in params["heads"]]
    return jnp.mean((jax.lax.switch(task, heads, jax.nn.relu(x @ params["trunk"])) - x[:, task]) ** 2)


@jax.jit
def fifty_steps(run: dict[str, Any]) -> dict[str, Any]:
    def step(_: int, run: dict[str, Any]) -> dict[str, Any]:
        count = run["state"].count
        x = jax.random.normal(jax.random.key(count), (64, 4))
        grads = fo.grad(loss_fn)(run["params"], x, jnp.int32(count % 4 == 3))
        params, state = OPT.step(run["params"], grads, run["state"])
        return {"params": params, "state": state}

    return jax.lax.fori_loop(0, 50, step, run)


def main() -> None:
    halfway = fifty_steps(start())
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder, "step_50"), halfway)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(Path(folder, "step_50"), start())  # a fresh run gives the structure
    end = fifty_steps(restored)
    print("same as the unbroken run:", jax.tree.all(jax.tree.map(jnp.array_equal, end, fifty_steps(halfway))))
    for path, count in OPT.step_counts(end["params"], end["state"]).items():
        print(f"{path}: {count} steps")


if __name__ == "__main__":
    main()
