"""Local steps with periodic averaging, as in PyTorch's `PostLocalSGDOptimizer`.

Each replica trains alone, with optimizer state of its own, and the parameters are averaged after each round.
So the replicas communicate once in `LOCAL_STEPS` steps, and not at every step.

    python examples/local_steps.py
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import functional_optim as fo

LOCAL_STEPS = 8

PyTree = Any


def local_training(
    opt: fo.Optimizer, loss_fn: Callable[[PyTree, PyTree], jax.Array], mesh: jax.sharding.Mesh
) -> tuple[jax.stages.Wrapped, jax.stages.Wrapped]:
    """Returns `init(params)` and `train_round(params, states, batches)`, over the mesh axis `"data"`.

    The states have a leading axis of replicas. The batches have that axis, and then one of local steps.
    """
    shared, own = jax.P(), jax.P("data")

    def stacked(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[None], tree)

    def step(carry: tuple[PyTree, fo.State], batch: PyTree) -> tuple[tuple[PyTree, fo.State], jax.Array]:
        params, state = carry
        loss, grads = fo.value_and_grad(loss_fn)(params, batch)
        return opt.step(params, grads, state), loss

    @jax.shard_map(mesh=mesh, in_specs=shared, out_specs=own)
    def init(params: PyTree) -> fo.State:
        return stacked(opt.init(params))

    @jax.shard_map(mesh=mesh, in_specs=(shared, own, own), out_specs=(shared, own, shared))
    def train_round(params: PyTree, states: fo.State, batches: PyTree) -> tuple[PyTree, fo.State, jax.Array]:
        state, batches = jax.tree.map(lambda x: x[0], (states, batches))
        params = jax.lax.pcast(params, "data", to="varying")
        (params, state), losses = jax.lax.scan(step, (params, state), batches)
        params, loss = jax.lax.pmean((params, jnp.mean(losses)), "data")
        return params, stacked(state), loss

    return jax.jit(init), jax.jit(train_round, donate_argnums=(0, 1))


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    truth = jnp.linspace(-1, 1, 16)

    def loss_fn(weights: jax.Array, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jnp.mean((batch[0] @ weights - batch[1]) ** 2)

    init, train_round = local_training(fo.adamw(lr=0.03), loss_fn, mesh)
    weights = jax.device_put(jnp.zeros(16), jax.NamedSharding(mesh, jax.P()))
    states = init(weights)
    for index in range(10):
        x = jax.random.normal(jax.random.key(index), (mesh.size, LOCAL_STEPS, 32, 16))
        batches = jax.device_put((x, x @ truth), jax.NamedSharding(mesh, jax.P("data")))
        weights, states, loss = train_round(weights, states, batches)
        print(f"round {index + 1:2}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
