"""Whole steps of models that use a small part of their parameters at a time, against PyTorch and optax."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import functional_optim as fo
from benchmarks.contenders import (
    DECAY,
    LR,
    arrays,
    optax_adamw,
    tensors,
    torch_device,
    wait_for_torch,
)
from benchmarks.models import routed_by_index, routed_by_switch
from benchmarks.steps import training_step
from benchmarks.timing import Builders, Contender, stepping

_BATCHES = 16
_TABLE_BATCHES = 256  # so many that a batch's rows have left the cache when it comes again


def _training(opt: Any, gradient: Callable[..., Any], params: Any, batches: list[Any]) -> Contender:
    return stepping(opt, training_step(opt, gradient), params, *batches)


def _torch_training(opt: torch.optim.Optimizer, loss: Callable[..., Any], batches: list[Any]) -> Contender:
    supply: Iterator[Any] = itertools.cycle(batches)

    def run() -> None:
        loss(*next(supply)).backward()
        opt.step()
        opt.zero_grad()

    for _ in batches:  # allocates the state
        run()
    return Contender(run, wait_for_torch)


def experts(count: int, batch: int, *, stacked: bool, layers: int = 4, width: int = 512) -> Builders:
    """Each layer uses one of `count` experts, another at each step. They are one array if `stacked`."""
    routes = np.random.default_rng(0).integers(count, size=(_BATCHES, layers))
    (x,) = arrays([(batch, width)])
    batches = [(x, jnp.array(route)) for route in routes]

    def params() -> Any:
        if stacked:
            return arrays([(count, width, width)] * layers)
        return [arrays([(width, width)] * count) for _ in range(layers)]

    loss = routed_by_index if stacked else routed_by_switch
    opt = fo.adamw(LR, weight_decay=DECAY, stacked={"*": 0} if stacked else None)
    gradient = fo.grad(loss, sparse="*") if stacked else fo.grad(loss)

    def in_torch() -> Contender:
        weights = [tensors([(width, width)] * count) for _ in range(layers)]
        inputs = torch.tensor(np.asarray(x), device=torch_device())

        def torch_loss(*route: int) -> torch.Tensor:
            h = inputs
            for layer, index in zip(weights, route, strict=True):
                h = torch.tanh(h @ layer[index])
            return (h * h).mean()

        theirs = torch.optim.AdamW(itertools.chain(*weights), LR, weight_decay=DECAY, fused=True)
        return _torch_training(theirs, torch_loss, routes.tolist())

    return {
        "fo.adamw": lambda: _training(opt, gradient, params(), batches),
        "torch fused": in_torch,
        "optax": lambda: _training(optax_adamw(), jax.grad(loss), params(), batches),
    }


def table(rows: int = 1_000_000, width: int = 64, lookups: int = 4096) -> Builders:
    """Looks up random rows of a table, others at each step."""

    def ids(rows: int) -> np.ndarray:
        return np.random.default_rng(0).integers(rows, size=(_TABLE_BATCHES, lookups))

    def loss(table: jax.Array, ids: jax.Array) -> jax.Array:
        return jnp.mean(jnp.tanh(table[ids]) ** 2)

    def in_jax(opt: Any, gradient: Callable[..., Any], rows: int) -> Contender:
        return _training(
            opt, gradient, arrays([(rows, width)])[0], [(jnp.array(each),) for each in ids(rows)]
        )

    def in_torch() -> Contender:
        (weight,) = tensors([(rows, width)])

        def torch_loss(ids: torch.Tensor) -> torch.Tensor:
            return (torch.nn.functional.embedding(ids, weight, sparse=True).tanh() ** 2).mean()

        batches = [(torch.tensor(each, device=torch_device()),) for each in ids(rows)]
        return _torch_training(torch.optim.SparseAdam([weight], LR), torch_loss, batches)

    sparse_gradient = fo.grad(loss, sparse="*")
    return {
        "fo.sparse_adam": lambda: in_jax(fo.sparse_adam(LR), sparse_gradient, rows),
        "torch SparseAdam": in_torch,
        "fo.sparse_adam, a tenth of the rows": lambda: in_jax(
            fo.sparse_adam(LR), sparse_gradient, rows // 10
        ),
        "optax": lambda: in_jax(optax.adam(LR), jax.grad(loss), rows),
    }
