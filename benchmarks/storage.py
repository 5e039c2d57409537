"""Training with each kind of storage, beside bitsandbytes' 8-bit AdamW: `python -m benchmarks.storage`.

PyTorch computes every model's gradients, so that only the optimizer differs between the runs.
"""

import argparse
import pydoc_data.topics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import bitsandbytes
import jax
import jax.numpy as jnp
import numpy as np
import torch
from matplotlib import pyplot as plt
from sklearn.datasets import load_digits
from tqdm import tqdm

import functional_optim as fo

SEEDS = (0, 1, 2)
DTYPES = {"float32": None, "bfloat16": jnp.bfloat16, "int8": jnp.int8}
KINDS = (*DTYPES, "bitsandbytes")


class Task(NamedTuple):
    """`start(seed)` returns a model, and an endless supply of its losses on fresh batches."""

    start: Callable[[int], tuple[torch.nn.Module, Iterator[torch.Tensor]]]
    lr: float
    steps: int


def _digits(seed: int) -> tuple[torch.nn.Module, Iterator[torch.Tensor]]:
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    torch.manual_seed(seed)
    layers = torch.nn.Linear(64, 256), torch.nn.Linear(256, 256), torch.nn.Linear(256, 10)
    model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])
    batches = iter(lambda: torch.randint(len(images), (64,)), None)
    return model, (
        torch.nn.functional.cross_entropy(model(images[i].float() / 16), labels[i]) for i in batches
    )


def _distilgpt2(seed: int) -> tuple[torch.nn.Module, Iterator[torch.Tensor]]:
    import transformers

    name, text = "distilbert/distilgpt2", "\n".join(pydoc_data.topics.topics.values())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    torch.manual_seed(seed)
    batches = iter(lambda: tokens[torch.randint(len(tokens) - 64, (2, 1)) + torch.arange(64)], None)
    return model, (model(batch, labels=batch).loss for batch in batches)


TASKS = {"digits": Task(_digits, 1e-3, 500), "distilgpt2": Task(_distilgpt2, 5e-5, 50)}


class _Ours:
    """`fo.adamw` on torch's parameters, with the two methods of torch's optimizers that a loop calls."""

    def __init__(self, tensors: list[torch.Tensor], lr: float, dtype: Any) -> None:
        opt, self.tensors = fo.adamw(lr, moment_dtype=dtype), tensors
        self.params = [jnp.array(tensor.detach().numpy()) for tensor in tensors]
        self.state, self._step = opt.init(self.params), jax.jit(opt.step, donate_argnums=(0, 2))

    def step(self) -> None:
        grads = [jnp.from_dlpack(tensor.grad) for tensor in self.tensors]
        self.params, self.state = self._step(self.params, grads, self.state)
        for tensor, param in zip(self.tensors, self.params, strict=True):
            np.copyto(tensor.detach().numpy(), param)


def _optimizer(kind: str, tensors: list[torch.Tensor], lr: float) -> Any:
    return _Ours(tensors, lr, DTYPES[kind]) if kind in DTYPES else bitsandbytes.optim.AdamW8bit(tensors, lr)


def _bytes_a_parameter(opt: Any, tensors: list[torch.Tensor]) -> float:
    state = opt.state if isinstance(opt, _Ours) else list(opt.state.values())
    arrays = {id(array): array for array in jax.tree.leaves(state) if hasattr(array, "nbytes")}
    return sum(array.nbytes for array in arrays.values()) / sum(tensor.numel() for tensor in tensors)


def _train(task: Task, kind: str, seed: int) -> tuple[list[float], float]:
    model, losses = task.start(seed)
    tensors, curve = list(model.parameters()), []
    opt = _optimizer(kind, tensors, task.lr)
    for _ in tqdm(range(task.steps), f"{kind}, seed {seed}", leave=False, disable=None):
        model.zero_grad()
        (loss := next(losses)).backward()
        opt.step()
        curve.append(loss.item())
    return curve, _bytes_a_parameter(opt, tensors)


def _given_gradients(kind: str, sizes: np.ndarray) -> np.ndarray:
    """Each of 300 steps at a rate of 1, for noisy gradients of these sizes."""
    rng, tensor, moves = np.random.default_rng(0), torch.zeros(64, 256, requires_grad=True), []
    opt = _optimizer(kind, [tensor], 1e-3)
    for _ in range(300):
        before = tensor.detach().clone()
        tensor.grad = torch.tensor(sizes * (1 + rng.standard_normal(tensor.shape)), dtype=torch.float32)
        opt.step()
        moves.append((before - tensor.detach()).numpy() / 1e-3)
    return np.array(moves)


def _errors() -> None:
    print("\n| moments | error of the path | with neighbours 1e8 apart: largest step | slowest pace |")
    print(f"|{' --- |' * 4}")
    even, uneven = np.ones(256), np.logspace(-4, 4, 32)[np.arange(256) * 7 % 32]
    runs = {kind: [_given_gradients(kind, sizes) for sizes in (even, uneven)] for kind in KINDS}
    exact, exact_uneven = runs["float32"]
    for kind, (found, found_uneven) in runs.items():
        error = np.linalg.norm((found - exact).sum(0)) / np.linalg.norm(exact.sum(0))
        pace = (found_uneven.mean((0, 1)) / exact_uneven.mean((0, 1))).min()
        print(f"| {kind} | {error:.2%} | {np.abs(found_uneven).max():.3g} | {pace:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.storage", description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"any of {', '.join(TASKS)}")
    parser.add_argument("--plot", default="storage.png")
    args = parser.parse_args()
    _errors()
    figure, rows = plt.subplots(len(args.tasks), 2, figsize=(9, 3.2 * len(args.tasks)), squeeze=False)
    for name, (by_step, by_bytes) in zip(args.tasks, rows, strict=True):
        print(f"\n| {name} | bytes a parameter | mean loss | against float32 | the seeds' range |")
        print(f"|{' --- |' * 5}")
        exact = None
        for kind in KINDS:
            curves, sizes = map(
                np.array, zip(*(_train(TASKS[name], kind, seed) for seed in SEEDS), strict=True)
            )
            means = curves.mean(1)
            exact = exact or means.mean()
            cells = f"{sizes[0]:.2f} | {means.mean():.4f} | {means.mean() / exact - 1:+.2%}"
            print(f"| {kind} | {cells} | {means.min():.4f} to {means.max():.4f} |", flush=True)
            by_step.plot(curves.mean(0), label=kind, linewidth=1)
            by_bytes.errorbar(
                sizes[0], means.mean(), np.abs([[means.min()], [means.max()]] - means.mean()), fmt="o"
            )
        by_step.set(
            title=name, xlabel="step", ylabel="training loss", yscale="log" if name == "digits" else "linear"
        )
        by_bytes.set(
            title="mean and range of three seeds", xlabel="bytes of state a parameter", ylabel="mean loss"
        )
        by_step.legend()
    figure.tight_layout()
    figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()
