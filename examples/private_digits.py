"""Trains a classifier on scikit-learn's digits with DP-SGD, and plots its accuracy against epsilon.

Three runs get three budgets, each with the noise that just spends it. The plot goes to private_digits.png.

    python examples/private_digits.py
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import functional_optim as fo
from functional_optim import privacy

TARGETS = (1.0, 3.0, 8.0)
DELTA = 1e-5
SAMPLE_RATE = 0.125
PHYSICAL_BATCH_SIZE = 64

Params = dict[str, jax.Array]
Data = tuple[np.ndarray, np.ndarray]


def init_params(key: jax.Array) -> Params:
    """A network with one hidden layer."""
    hidden = jax.random.normal(key, (64, 32)) / 8
    return {"hidden": hidden, "bias": jnp.zeros(32), "out": jnp.zeros((32, 10))}


def logits(params: Params, pixels: jax.Array | np.ndarray) -> jax.Array:
    """Each image is centred by its own mean: a statistic of the whole data would cost privacy."""
    x = (pixels - pixels.mean(-1, keepdims=True)) / 8
    return jnp.tanh(x @ params["hidden"] + params["bias"]) @ params["out"]


def example_loss(params: Params, example: tuple[jax.Array, jax.Array]) -> jax.Array:
    """The cross-entropy of one image."""
    pixels, label = example
    return -jax.nn.log_softmax(logits(params, pixels))[label]


def train(
    target: float, epochs: int, data: Data, test: Data, key: jax.Array | None
) -> list[tuple[float, float]]:
    """Returns epsilon and the test accuracy after each epoch."""
    noise = privacy.get_noise_multiplier(
        target_epsilon=target, target_delta=DELTA, sample_rate=SAMPLE_RATE, steps=round(epochs / SAMPLE_RATE)
    )
    dp = privacy.make_private(
        fo.sgd(lr=2.0 / noise),
        noise_multiplier=noise,
        max_grad_norm=1.0,
        sample_rate=SAMPLE_RATE,
        expected_batch_size=SAMPLE_RATE * len(data[1]),
    )

    @jax.jit(donate_argnums=(0, 1))
    def train_step(
        params: Params, state: privacy.PrivateState, batch: privacy.Batch
    ) -> tuple[Params, privacy.PrivateState]:
        _, backward = dp.forward(example_loss, params, batch, state)
        return dp.step(params, backward(None), state)

    params = init_params(jax.random.key(0))
    state = dp.init(params, key)
    curve = []
    print(f"target epsilon {target:g}: noise multiplier {noise:.2f}")
    for epoch in range(1, epochs + 1):
        for batch in dp.batches(data, state, physical_batch_size=PHYSICAL_BATCH_SIZE):
            params, state = train_step(params, state, batch)
        epsilon = dp.epsilon(state, DELTA)
        accuracy = float(np.mean(logits(params, test[0]).argmax(-1) == test[1]))
        curve.append((epsilon, accuracy))
        if epoch % 5 == 0 or epoch == epochs:
            print(f"  epoch {epoch:3}  epsilon {epsilon:.2f}  accuracy {accuracy:.1%}")
    return curve


def main() -> None:
    """Trains once for each target, and draws the curves."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, help="repeats a run; noise from a known seed protects nothing")
    args = parser.parse_args()
    keys = [None] * len(TARGETS)  # each run then draws a secret key of its own
    if args.seed is not None:
        keys = list(jax.random.split(jax.random.key(args.seed), len(TARGETS)))
    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), test_size=0.2, random_state=0)

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for target, key in zip(TARGETS, keys, strict=True):
        epsilons, accuracies = np.transpose(train(target, args.epochs, (x, y), (x_test, y_test), key))
        axes.plot(epsilons, 100 * accuracies, marker=".", label=f"noise for ε = {target:g}")
    axes.set(xlabel=f"ε spent, at δ = {DELTA:g}", ylabel="test accuracy, %", xlim=(0, None), ylim=(0, 100))
    axes.set_title("DP-SGD on digits, a point for each epoch")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig("private_digits.png", dpi=100)


if __name__ == "__main__":
    main()
