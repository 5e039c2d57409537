"""optax: `fo.adamw` as the last link of a chain, with an optax schedule, and one head for each task."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import functional_optim as fo

Params = dict[str, Any]  # "trunk" is an array, and "heads" a list of arrays

OPT = fo.adamw(lr=optax.cosine_decay_schedule(0.05, 100), weight_decay=0.1)
CHAIN = optax.chain(optax.clip_by_global_norm(1.0), OPT)


def loss_fn(params: Params, x: jax.Array, task: jax.Array) -> jax.Array:
    heads = [lambda h, head=head: h @ head for head in params["heads"]]
    return jnp.mean((jax.lax.switch(task, heads, jax.nn.relu(x @ params["trunk"])) - x[:, task]) ** 2)


@jax.jit
def train_step(
    params: Params, state: optax.OptState, x: jax.Array, task: jax.Array
) -> tuple[Params, optax.OptState, jax.Array]:
    loss, grads = fo.value_and_grad(loss_fn)(params, x, task)
    # optax's transformations need plain arrays. They ignore present=, which tells ours which are absent.
    dense, present = fo.densify(grads, params)
    updates, state = CHAIN.update(dense, state, params, present=present)
    return optax.apply_updates(params, updates), state, loss


def main() -> None:
    params = {"trunk": jax.random.normal(jax.random.key(0), (4, 16)) / 2, "heads": [jnp.full(16, 0.1)] * 3}
    x, state = jax.random.normal(jax.random.key(1), (64, 4)), CHAIN.init(params)
    losses = []
    for i in range(100):
        params, state, loss = train_step(params, state, x, jnp.int32(i % 4 == 3))
        losses.append(loss)
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
    for path, count in OPT.step_counts(params, state[-1]).items():
        print(f"{path}: {count} steps")


if __name__ == "__main__":
    main()
