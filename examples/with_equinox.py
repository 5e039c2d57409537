"""Equinox: `fo.adamw` on the filtered part of a model with one head for each task."""

import equinox as eqx
import jax
import jax.numpy as jnp

import functional_optim as fo

OPT = fo.adamw(lr=0.02, weight_decay=0.1, groups=[fo.Group("*.bias", weight_decay=0.0)])


class Model(eqx.Module):
    trunk: eqx.nn.MLP  # holds its activation functions as leaves
    heads: list[eqx.nn.Linear]

    def __init__(self, key: jax.Array) -> None:
        first, *others = jax.random.split(key, 4)
        self.trunk = eqx.nn.MLP(4, 16, width_size=16, depth=1, key=first)
        self.heads = [eqx.nn.Linear(16, "scalar", key=key) for key in others]

    def __call__(self, x: jax.Array, task: jax.Array) -> jax.Array:
        return jax.lax.switch(task, [lambda h, head=head: head(h) for head in self.heads], self.trunk(x))


@eqx.filter_jit
def train_step(
    model: Model, state: fo.State, x: jax.Array, task: jax.Array
) -> tuple[Model, fo.State, jax.Array]:
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def loss_fn(params: Model) -> jax.Array:
        # The task is one for the whole batch. A switch on a mapped task would run, and reach, every head.
        predictions = jax.vmap(eqx.combine(params, rest), in_axes=(0, None))(x, task)
        return jnp.mean((predictions - x[:, task]) ** 2)

    loss, grads = fo.value_and_grad(loss_fn)(params)
    params, state = OPT.step(params, grads, state)
    return eqx.combine(params, rest), state, loss


def main() -> None:
    model, x = Model(jax.random.key(0)), jax.random.normal(jax.random.key(1), (64, 4))
    state = OPT.init(eqx.filter(model, eqx.is_inexact_array))
    losses = []
    for i in range(100):
        model, state, loss = train_step(model, state, x, jnp.int32(i % 4 == 3))
        losses.append(loss)
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
    for path, count in OPT.step_counts(eqx.filter(model, eqx.is_inexact_array), state).items():
        print(f"{path}: {count} steps")


if __name__ == "__main__":
    main()
