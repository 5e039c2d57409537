"""Data-parallel training over several processes, with sharded optimizer state and Orbax checkpoints.

Each device sends its batch through one of five heads, so a head may be used on some devices or on none.
Start two processes, stop either at any time, and start both again: they resume from the last checkpoint.

    python examples/data_parallel.py --processes 2 --process-id 0 &
    python examples/data_parallel.py --processes 2 --process-id 1
"""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import functional_optim as fo

REPLICAS, HEADS, WIDTH, ROWS = 4, 5, 16, 32

Params = dict[str, Any]  # "trunk" is an array, and "heads" a list of arrays
Batch = dict[str, jax.Array]


def optimizer(steps: int) -> fo.Optimizer:
    return fo.adamw(weight_decay=0.1, max_grad_norm=1.0, scheduler=fo.schedulers.OneCycleLR(0.05, steps))


def first_params() -> Params:
    rng = np.random.default_rng(0)
    return {"trunk": rng.normal(size=(WIDTH, WIDTH)) / 8, "heads": list(rng.normal(size=(HEADS, WIDTH)) / 8)}


def batch_at(step: int) -> dict[str, np.ndarray]:
    """Every replica's examples and task. It depends only on the step, so a resumed run sees the same data."""
    rng = np.random.default_rng([1, step])
    x, task = rng.normal(size=(REPLICAS, ROWS, WIDTH)), rng.integers(HEADS, size=REPLICAS)
    return {"x": x, "y": np.tanh(x[np.arange(REPLICAS), :, task]), "task": task}


def loss_fn(params: Params, batch: Batch) -> jax.Array:
    hidden = jnp.tanh(batch["x"] @ params["trunk"])
    heads = [functools.partial(jnp.dot, b=head) for head in params["heads"]]
    return jnp.mean((jax.lax.switch(batch["task"], heads, hidden) - batch["y"]) ** 2)


def train(directory: Path, steps: int, save_every: int) -> Iterator[tuple[int, float, Params, fo.State]]:
    """Trains from the last checkpoint in `directory`, and yields the step, loss, parameters and state."""
    mesh = jax.make_mesh((REPLICAS,), ("data",))
    replicated, split = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))
    opt = optimizer(steps)

    def put(tree: Any, sharding: jax.NamedSharding) -> Any:
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree)

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def gradients(params: Params, batch: Batch) -> tuple[jax.Array, Any]:
        params = jax.lax.pcast(params, "data", to="varying")
        loss, grads = fo.value_and_grad(loss_fn)(params, jax.tree.map(lambda x: x[0], batch))
        return jax.lax.pmean(loss, "data"), fo.distributed.all_reduce(grads, "data")

    @jax.jit(donate_argnums=(0, 1))
    def train_step(params: Params, state: fo.State, batch: Batch) -> tuple[Params, fo.State, jax.Array]:
        loss, grads = gradients(params, batch)
        return *opt.step(params, grads, state), loss

    params = put(first_params(), replicated)
    state = fo.distributed.init_sharded(opt, params, "data")
    options = ocp.CheckpointManagerOptions(
        save_interval_steps=save_every, max_to_keep=2, cleanup_tmp_directories=True
    )
    with ocp.CheckpointManager(directory.resolve(), options=options) as manager:
        if (done := manager.latest_step()) is not None:
            saved = manager.restore(done, args=ocp.args.StandardRestore({"params": params, "state": state}))
            params, state = saved["params"], saved["state"]
        for step in range(int(state.count) + 1, steps + 1):
            params, state, loss = train_step(params, state, put(batch_at(step), split))
            if step % save_every == 0:
                manager.save(step, args=ocp.args.StandardSave({"params": params, "state": state}))
                manager.wait_until_finished()
            yield step, float(loss), params, state


def connect(processes: int, process_id: int, port: int) -> None:
    """Joins processes on this machine, which share four CPU devices.

    On a cluster, call `jax.distributed.initialize()` with no arguments instead.
    """
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", REPLICAS // processes)
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            processes,
            process_id,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Data-parallel training that resumes from checkpoints.")
    parser.add_argument("--processes", type=int, default=1, choices=[1, 2, 4])
    parser.add_argument("--process-id", type=int, default=0)
    parser.add_argument("--port", type=int, default=29500)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--directory", type=Path, default=Path("checkpoints"))
    args = parser.parse_args()
    connect(args.processes, args.process_id, args.port)
    for step, loss, _, state in train(args.directory, args.steps, save_every=50):
        if jax.process_index() == 0 and (step == 1 or step % 50 == 0):
            print(f"step {step:3}  loss {loss:.4f}  steps of the heads and trunk {state.steps}", flush=True)
    if jax.process_index() == 0:
        print(f"Finished. Delete {args.directory}/ to train again.")


if __name__ == "__main__":
    main()
