"""Trains one trunk and three heads on scikit-learn's digits, a task at a time, inside `lax.scan`.

Halfway through, the task "large" stops appearing. With its gradient absent, its head stays where it is, as
in PyTorch. With zeros in its place, which is what `jax.grad` gives, momentum and weight decay keep
moving it.
"""

import argparse
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import functional_optim as fo

TASKS = {"digit": 10, "odd": 2, "large": 2}  # each task's number of classes
STEPS, CHUNK, BATCH, WIDTH = 3000, 100, 64, 128
IDLE_FROM = STEPS // 2

Params = dict[str, dict[str, jax.Array]]
Carry = tuple[Params, fo.State]
Batch = tuple[jax.Array, jax.Array, jax.Array]  # the task's index, the images and their digits

opt = fo.adamw(lr=3e-3, weight_decay=0.1, max_grad_norm=1.0, groups=[fo.Group("*.bias", weight_decay=0.0)])


def init_params(key: jax.Array) -> Params:
    def dense(key: jax.Array, inputs: int, outputs: int) -> dict[str, jax.Array]:
        return {"kernel": jax.random.normal(key, (inputs, outputs)) / inputs**0.5, "bias": jnp.zeros(outputs)}

    first, *others = jax.random.split(key, 1 + len(TASKS))
    heads = {task: dense(key, WIDTH, TASKS[task]) for task, key in zip(TASKS, others, strict=True)}
    return {"trunk": dense(first, 64, WIDTH), **heads}


def logits(params: Params, task: str, images: jax.Array) -> jax.Array:
    features = jax.nn.relu(images @ params["trunk"]["kernel"] + params["trunk"]["bias"])
    return features @ params[task]["kernel"] + params[task]["bias"]


def labels(task: str, digits: jax.Array) -> jax.Array:
    return {"digit": digits, "odd": digits % 2, "large": digits // 5}[task]


def loss_fn(params: Params, task_index: jax.Array, images: jax.Array, digits: jax.Array) -> jax.Array:
    def task_loss(task: str) -> jax.Array:
        scores = jax.nn.log_softmax(logits(params, task, images))
        return -jnp.take_along_axis(scores, labels(task, digits)[:, None], axis=1).mean()

    return jax.lax.switch(task_index, [functools.partial(task_loss, task) for task in TASKS])


@jax.jit(static_argnums=0, donate_argnums=1)
def train_chunk(
    value_and_grad: Callable, carry: Carry, batches: Batch
) -> tuple[Carry, tuple[jax.Array, jax.Array]]:
    def train_step(carry: Carry, batch: Batch) -> tuple[Carry, tuple[jax.Array, jax.Array]]:
        params, state = carry
        loss, grads = value_and_grad(loss_fn)(params, *batch)
        params, state = opt.step(params, grads, state)
        return (params, state), (loss, params["large"]["kernel"])

    return jax.lax.scan(train_step, carry, batches)


def train(
    name: str, value_and_grad: Callable, images: np.ndarray, digits: np.ndarray
) -> tuple[Params, fo.State, np.ndarray]:
    """Returns the parameters, the state, and the idle head's kernel after each step."""
    rng = np.random.default_rng(0)
    params = init_params(jax.random.key(0))
    carry, kernels = (params, opt.init(params)), []
    for start in (bar := trange(0, STEPS, CHUNK, desc=name, unit="chunk")):
        tasks = rng.integers(len(TASKS) - (start >= IDLE_FROM), size=CHUNK)
        rows = rng.integers(len(images), size=(CHUNK, BATCH))
        carry, (losses, kernel) = train_chunk(value_and_grad, carry, (tasks, images[rows], digits[rows]))
        kernels.append(kernel)
        bar.set_postfix(loss=f"{losses.mean():.3f}")
    return *carry, np.concatenate(kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="quickstart.png", help="where to save the plot")
    path = parser.parse_args().plot
    images, digits = load_digits(return_X_y=True)
    images, test_images, digits, test_digits = train_test_split(
        (images / 16).astype(np.float32), digits, test_size=0.25, random_state=0
    )
    print(f"Device: {jax.devices()[0].device_kind}. AdamW's path: {opt.active_path()}.")

    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, value_and_grad in (
        ("None (fo.grad)", fo.value_and_grad),
        ("zeros (jax.grad)", jax.value_and_grad),
    ):
        params, state, kernels = train(name, value_and_grad, images, digits)
        counts = opt.step_counts(params, state)
        for task in TASKS:
            accuracy = np.mean(logits(params, task, test_images).argmax(1) == labels(task, test_digits))
            print(f"  {task:<6} held-out accuracy {accuracy:.1%} after {counts[f'{task}.kernel']} steps")
        last = kernels[IDLE_FROM - 1]
        drift = 100 * np.linalg.norm(kernels[IDLE_FROM - 1 :] - last, axis=(1, 2)) / np.linalg.norm(last)
        print(f"  the idle head moved by {drift[-1]:.1f}%")
        axes.plot(np.arange(IDLE_FROM, STEPS + 1), drift, label=name, linewidth=2)
    axes.set(
        xlabel="step", ylabel="distance moved, % of its norm", title="A head whose task has stopped appearing"
    )
    axes.legend(title="its gradient is")
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
