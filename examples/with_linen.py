"""Flax Linen: a `TrainState` around `fo.adamw`, with partitioned kernels and one head for each task."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import functional_optim as fo
from functional_optim.flax import TrainState


class Model(nn.Module):
    def setup(self) -> None:
        self.trunk = nn.Dense(
            16, kernel_init=nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        )
        self.heads = [nn.Dense(1) for _ in range(3)]

    def __call__(self, x: jax.Array, task: jax.Array) -> jax.Array:
        h = nn.relu(self.trunk(x))
        if self.is_initializing():  # nn.switch needs every branch's parameters to exist
            for head in self.heads:
                head(h)
        return nn.switch(task, [lambda model, h, i=i: model.heads[i](h) for i in range(3)], self, h)[:, 0]


@jax.jit(donate_argnums=0)
def train_step(state: TrainState, x: jax.Array, task: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: dict) -> jax.Array:
        return jnp.mean((state.apply_fn({"params": params}, x, task) - x[:, task]) ** 2)

    loss, grads = fo.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def main() -> None:
    model, x = Model(), jax.random.normal(jax.random.key(1), (64, 4))
    opt = fo.adamw(lr=0.02, weight_decay=0.1, groups=[fo.Group("*.bias", weight_decay=0.0)])
    params = model.init(jax.random.key(0), x, jnp.int32(0))["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=opt)
    losses = []
    for i in range(100):
        state, loss = train_step(state, x, jnp.int32(i % 4 == 3))
        losses.append(loss)
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
    for path, count in state.step_counts().items():
        print(f"{path}: {count} steps")


if __name__ == "__main__":
    main()
