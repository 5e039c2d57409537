"""Trains a top-2 mixture of 16 stacked experts on scikit-learn's digits, beside its PyTorch twin.

Here the experts are two arrays, and `lax.ragged_dot` routes the images. In PyTorch they are a `ModuleList`.
With `stacked=` and `sparse=`, an expert that gets no image is skipped, so the two runs agree. Without them,
it steps on zeros, and the runs diverge.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import functional_optim as fo

EXPERTS, TOP, WIDTH, BATCH = 16, 2, 32, 16
SHAPES = {"router": (64, EXPERTS), "experts.up": (EXPERTS, 64, WIDTH), "experts.down": (EXPERTS, WIDTH, 10)}
OPTIONS = {"lr": 3e-3, "weight_decay": 0.1}

Params = dict[str, jax.Array]


def logits(params: Params, images: jax.Array) -> jax.Array:
    gates, chosen = jax.lax.top_k(jax.nn.softmax(images @ params["router"]), TOP)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=EXPERTS)
    hidden = jnp.tanh(jax.lax.ragged_dot(images[order // TOP], params["experts.up"], sizes))
    scores = jax.lax.ragged_dot(hidden, params["experts.down"], sizes)
    return jnp.einsum("bk,bkc->bc", gates, scores[jnp.argsort(order)].reshape(-1, TOP, 10))


def loss_fn(params: Params, images: jax.Array, digits: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, images), digits).mean()


@jax.jit(static_argnums=0, donate_argnums=(2, 3))
def train_step(
    sparse: str | None, opt: fo.Optimizer, params: Params, state: fo.State, *batch: jax.Array
) -> tuple[Params, fo.State]:
    return opt.step(params, fo.grad(loss_fn, sparse=sparse)(params, *batch), state)


class Twin(torch.nn.Module):
    def __init__(self, start: dict[str, np.ndarray]) -> None:
        super().__init__()
        self.router = torch.nn.Parameter(torch.tensor(start["router"]))
        self.experts = torch.nn.ModuleList(
            torch.nn.ParameterDict({"up": torch.tensor(up), "down": torch.tensor(down)})
            for up, down in zip(start["experts.up"], start["experts.down"], strict=True)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        gates, chosen = (images @ self.router).softmax(1).topk(TOP)
        scores = images.new_zeros(len(images), 10)
        for index in chosen.unique().tolist():
            (rows, ranks), expert = torch.where(chosen == index), self.experts[index]
            output = (images[rows] @ expert["up"]).tanh() @ expert["down"]
            scores = scores.index_add(0, rows, gates[rows, ranks, None] * output)
        return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", default="stacked_experts.png", help="where to save the plot")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    jax.config.update("jax_enable_x64", True)  # so that rounding does not change the router's choices
    images, digits = load_digits(return_X_y=True)
    images, test_images, digits, test_digits = train_test_split(
        (images - images.mean(0)) / 8, digits, random_state=0
    )
    start = {name: rng.normal(size=shape) / shape[-2] ** 0.5 for name, shape in SHAPES.items()}

    twin = Twin(start)
    twin_opt = torch.optim.AdamW(twin.parameters(), **OPTIONS)
    runs = {
        "a flag for each expert": ("experts.*", fo.adamw(**OPTIONS, stacked={"experts.*": 0})),
        "one flag for the stack": (None, fo.adamw(**OPTIONS)),
    }
    carries = {name: (jax.tree.map(jnp.array, start), opt.init(start)) for name, (_, opt) in runs.items()}
    distances: dict[str, list[float]] = {name: [] for name in runs}
    for rows in (bar := tqdm(rng.integers(len(images), size=(args.steps, BATCH)), unit="step")):
        loss = torch.nn.functional.cross_entropy(twin(torch.tensor(images[rows])), torch.tensor(digits[rows]))
        loss.backward()
        twin_opt.step()
        twin_opt.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        expected = np.stack([expert["up"].detach() for expert in twin.experts])
        for name, run in runs.items():
            carries[name] = train_step(*run, *carries[name], images[rows], digits[rows])
            distances[name].append(np.abs(np.array(carries[name][0]["experts.up"]) - expected).max())

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, (params, state) in carries.items():
        accuracy = np.mean(jax.jit(logits)(params, test_images).argmax(1) == test_digits)
        print(f"{name}: held-out accuracy {accuracy:.1%}, {distances[name][-1]:.1e} from PyTorch")
        left.semilogy(distances[name], label=name)
        counts = runs[name][1].step_counts(params, state)["experts.up"]
        right.plot(np.broadcast_to(counts, EXPERTS), "o", label=name)
    theirs = [int(twin_opt.state[expert["up"]].get("step", 0)) for expert in twin.experts]
    right.bar(range(EXPERTS), theirs, color="lightgray", label="PyTorch")
    left.set(xlabel="step", ylabel="largest difference in a weight", title="Distance from PyTorch's experts")
    right.set(
        xlabel="expert", ylabel="steps taken", title="Each expert's step count", xticks=range(0, EXPERTS, 3)
    )
    figure.legend(*right.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(args.plot, dpi=110)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
