"""Flax NNX: the usual training step, on a model with one head for each task."""

import jax
import jax.numpy as jnp
from flax import nnx

import functional_optim as fo
from functional_optim.flax import Optimizer


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.trunk = nnx.Linear(4, 16, rngs=rngs)
        self.heads = nnx.List([nnx.Linear(16, 1, rngs=rngs) for _ in range(3)])

    def __call__(self, x: jax.Array, task: jax.Array) -> jax.Array:
        heads = [lambda h, head=head: head(h) for head in self.heads]
        return jax.lax.switch(task, heads, nnx.relu(self.trunk(x)))[:, 0]


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: Model, optimizer: Optimizer, x: jax.Array, task: jax.Array) -> jax.Array:
    def loss_fn(model: Model) -> jax.Array:
        return jnp.mean((model(x, task) - x[:, task]) ** 2)

    loss, grads = fo.value_and_grad(loss_fn)(model)  # nnx.value_and_grad would give the idle heads zeros
    optimizer.update(model, grads)
    return loss


def main() -> None:
    model = Model(nnx.Rngs(0))
    opt = fo.adamw(lr=0.02, weight_decay=0.1, groups=[fo.Group("*.bias", weight_decay=0.0)])
    optimizer = Optimizer(model, opt, wrt=nnx.Param)
    x = jax.random.normal(jax.random.key(1), (64, 4))
    losses = [train_step(model, optimizer, x, jnp.int32(i % 4 == 3)) for i in range(100)]
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
    for path, count in optimizer.step_counts(model).items():
        print(f"{path}: {count} steps")


if __name__ == "__main__":
    main()
