"""Times `fo.grad` against `jax.grad` on a routed model of 12 layers: `python -m benchmarks.branches`."""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import functional_optim as fo
from benchmarks.steps import training_step
from benchmarks.timing import Contender, report, stepping

LAYERS, EXPERTS = 12, 4
OPT = fo.adamw(lr=1e-4)

Loss = Callable[[Any, jax.Array], jax.Array]


def _layers(width: int) -> list[dict[str, Any]]:
    keys = iter(jax.random.split(jax.random.key(0), LAYERS * (2 * EXPERTS + 1)))

    def matrix(rows: int, columns: int) -> jax.Array:
        return jax.random.normal(next(keys), (rows, columns)) / rows**0.5

    return [
        {
            "router": matrix(width, EXPERTS),
            "experts": [(matrix(width, 2 * width), matrix(2 * width, width)) for _ in range(EXPERTS)],
        }
        for _ in range(LAYERS)
    ]


def _layer(h: jax.Array, layer: dict[str, Any]) -> jax.Array:
    gates = jax.nn.softmax(h.mean(0) @ layer["router"])
    experts = [lambda h, up=up, down=down: jax.nn.gelu(h @ up) @ down for up, down in layer["experts"]]
    return h + gates.max() * lax.switch(gates.argmax(), experts, h)


def unrolled(layers: Any, x: jax.Array) -> jax.Array:
    return jnp.mean(functools.reduce(_layer, layers, x) ** 2)


def scanned(stacked: Any, x: jax.Array) -> jax.Array:
    return jnp.mean(lax.scan(jax.checkpoint(lambda h, layer: (_layer(h, layer), None)), x, stacked)[0] ** 2)


def _gradients(transform: Callable[[Loss], Any], loss: Loss, params: Any, x: jax.Array) -> Contender:
    compiled = jax.jit(transform(loss)).lower(params, x).compile()
    return Contender(lambda: compiled(params, x))


def _training(gradients: Callable[..., Any], params: Any, x: jax.Array) -> Contender:
    return stepping(OPT, training_step(OPT, gradients), jax.tree.map(jnp.copy, params), (x,))


def _accumulated(params: Any, xs: jax.Array) -> Any:
    def add(grads: Any, x: jax.Array) -> Any:
        return fo.accumulate(grads, fo.grad(unrolled)(params, x), weight=1 / len(xs)), None

    return lax.scan(add, fo.absent_like(params), xs)[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.branches", description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="timed turns for each contender")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch", type=int, default=128)
    args = parser.parse_args()
    layers = _layers(args.width)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    xs = jax.random.normal(jax.random.key(1), (4, args.batch, args.width))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(layers)) / 1e6
    print(f"{jax.devices()[0].device_kind}; jax {jax.__version__}; {size:.1f} MB of parameters")

    transforms: dict[str, Callable[[Loss], Any]] = {"fo.grad": fo.grad, "jax.grad": jax.grad}
    tables = {
        f"Gradients, {title}": {
            name: functools.partial(_gradients, each, loss, params, xs[0])
            for name, each in transforms.items()
        }
        for title, loss, params in (("unrolled", unrolled, layers), ("scan and remat", scanned, stacked))
    }
    tables["Gradients and AdamW, unrolled"] = steps = {
        name: functools.partial(_training, each(unrolled), layers, xs[0]) for name, each in transforms.items()
    }
    tables["Accumulation"] = {
        "4 micro-batches": functools.partial(_training, _accumulated, layers, xs),
        "1 batch": steps["fo.grad"],
    }
    ran = [report(title, builders, args.rounds) for title, builders in tables.items()]
    sys.exit(not all(ran))


if __name__ == "__main__":
    main()
