"""Compiles whole training steps for H100s on a machine without one, and prints the memory on each device.

    pip install ".[cuda-compile,examples]" && python -m benchmarks.step_memory --plot step_memory.png

The figures are the compiler's. `benchmarks.h100` says what the machine needs.
"""

import argparse
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure

import functional_optim as fo
from benchmarks.h100 import h100_devices
from benchmarks.muon_h100 import peak_bytes, received_bytes
from benchmarks.scanned import (
    Decoder,
    Loss,
    Tower,
    accumulating,
    microbatched,
    minimizing,
    optax_adamw,
    ordinary,
    our_adamw,
)
from benchmarks.steps import Step

GIB = 2**30
H100_GIB = 79.1
SMALL_STATE = {"master_weights": "compact", "moment_dtype": jnp.int8}

Way = tuple[Callable[[Any, Loss], Step], optax.GradientTransformation]


class Memory(NamedTuple):
    """Bytes on each device, and the program that holds them."""

    parameters: int
    state: int
    temporaries: int
    peak: int
    program: jax.stages.Compiled


def _compiled(way: Way, loss: Loss, params: Any, batch: jax.ShapeDtypeStruct) -> Memory:
    make_step, opt = way
    mesh = batch.sharding.mesh
    if isinstance(opt, fo.Optimizer):
        state = fo.distributed.init_sharded(opt, params, ())
    else:
        placed = jax.tree.map(lambda leaf: leaf.sharding, params)
        everywhere, state = jax.NamedSharding(mesh, jax.P()), jax.eval_shape(opt.init, params)
        shardings = optax.tree.map_params(
            opt, lambda _, own: own, state, placed, transform_non_params=lambda _: everywhere
        )
        state = jax.tree.map(lambda leaf, own: leaf.update(sharding=own), state, shardings)
    results = jax.tree.map(lambda leaf: leaf.sharding, (params, state))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        step = jax.jit(make_step(opt, loss), donate_argnums=(0, 2), out_shardings=results)
        compiled = step.lower(params, batch, state).compile()
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    return Memory(_bytes(params), _bytes(state), temporaries, peak_bytes(compiled), compiled)


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def tower(way: Way, *lead: int, turned: bool = False, devices: int = 1) -> Memory:
    """24 layers of width 2048, whole on each device, for batches of 64."""
    model, mesh = Tower(turned=turned), jax.sharding.Mesh(h100_devices(devices), "data")
    params = {
        name: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
        for name, shape in model.shapes().items()
    }
    by_example = jax.NamedSharding(mesh, jax.P(*[None] * len(lead), "data"))
    batch = jax.ShapeDtypeStruct((*lead, 64, model.width), jnp.float32, sharding=by_example)
    return _compiled(way, model.loss, params, batch)


def decoder(way: Way, *lead: int, devices: int = 1, dtype: Any = jnp.float32) -> Memory:
    """7.5 billion parameters, for one sequence of 1,024 tokens on each device."""
    model, mesh = Decoder(), jax.sharding.Mesh(h100_devices(devices), "data")
    by_example = jax.NamedSharding(mesh, jax.P(*[None] * len(lead), "data"))
    tokens = jax.ShapeDtypeStruct((*lead, devices, 1025), jnp.int32, sharding=by_example)
    return _compiled(way, model.loss, model.outlines(mesh, dtype), tokens)


def _one_batch(clips: bool) -> list[Way]:
    return [(ordinary, optax_adamw(clips)), (ordinary, our_adamw(clips)), (minimizing, our_adamw(clips))]


def _micro_batches() -> list[Way]:
    return [
        (accumulating, optax_adamw(True)),
        (accumulating, our_adamw(True)),
        (microbatched, our_adamw(True)),
    ]


def _temporaries(memory: Memory) -> str:
    return f"{memory.temporaries / memory.parameters:.2f} P"


def _received(memory: Memory) -> str:
    return f"{received_bytes(memory.program) / memory.parameters:.2f} P"


def _peak(memory: Memory) -> str:
    return f"{memory.peak / GIB:.1f} GiB"


def _on_one_h100(make_step: Callable[[Any, Loss], Step], **storage: Any) -> Memory:
    return decoder((make_step, our_adamw(True, **storage)), dtype=jnp.bfloat16)


# Each row has a cell for optax, for `fo.grad` with `opt.step`, and for `fo.microbatched` or `opt.minimize`.
ROWS: dict[str, tuple[str, Callable[[], list[str]]]] = {
    "micro": (
        "tower, four micro-batches, clipped: temporaries",
        lambda: [_temporaries(tower(way, 4)) for way in _micro_batches()],
    ),
    "turned": (
        "the same, stacked on axis 1 and cast before the scan",
        lambda: [_temporaries(tower(way, 4, turned=True)) for way in _micro_batches()],
    ),
    "replicated": (
        "tower on each of 8 H100s, four micro-batches, clipped: sums over devices",
        lambda: [_received(tower(way, 4, devices=8)) for way in _micro_batches()],
    ),
    "minimize": (
        "tower, one batch: temporaries",
        lambda: [_temporaries(tower(way)) for way in _one_batch(False)],
    ),
    "clipped": ("the same, clipped", lambda: [_temporaries(tower(way)) for way in _one_batch(True)]),
    "eight": (
        "decoder on 8 H100s, four micro-batches, clipped: peak",
        lambda: [_peak(decoder(way, 4, devices=8)) for way in _micro_batches()],
    ),
    "one": (
        "decoder on one H100, compact masters, 8-bit moments, clipped: peak",
        lambda: ["", *(_peak(_on_one_h100(way, **SMALL_STATE)) for way in (ordinary, minimizing))],
    ),
}


def plot(path: str) -> None:
    """Draws what each change to the step saves, for the decoder on one H100."""
    bars = {
        "optax, float32": decoder((ordinary, optax_adamw(True))),
        "opt.minimize, float32": decoder((minimizing, our_adamw(True))),
        "+ bfloat16 with compact masters,\nand bfloat16 moments": _on_one_h100(
            minimizing, master_weights="compact", moment_dtype=jnp.bfloat16
        ),
        "+ 8-bit moments": _on_one_h100(minimizing, **SMALL_STATE),
    }
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    ax, left = figure.subplots(), [0.0] * len(bars)
    parts = {
        "parameters": "parameters",
        "state": "optimizer state",
        "temporaries": "gradients and activations",
    }
    for field, label in parts.items():
        widths = [getattr(memory, field) / GIB for memory in bars.values()]
        drawn = ax.barh(list(bars), widths, left=left, label=label, height=0.6)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    ax.bar_label(drawn, list(map(_peak, bars.values())), padding=4)
    ax.axvline(H100_GIB, color="black", linestyle="--", linewidth=1)
    ax.annotate(" one H100", (H100_GIB, len(bars) - 1), va="center")
    ax.set(xlabel="GiB, as compiled for an H100", xlim=(0, 1.15 * max(left)), ylim=(len(bars) - 0.5, -0.5))
    ax.spines[["top", "right"]].set_visible(False)
    figure.suptitle("A clipped AdamW step on 7.5 billion parameters")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compiles whole training steps for H100s.")
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--plot", metavar="PNG", help="also draw the decoder on one H100")
    args = parser.parse_args()
    if unknown := {*args.rows} - ROWS.keys():
        parser.error(f"there is no row {unknown.pop()!r}; choose among {', '.join(ROWS)}")
    print("| step | optax | `fo.grad` and `opt.step` | `fo.microbatched` or `opt.minimize` |")
    print(f"|{' --- |' * 4}")
    for title, cells in map(ROWS.__getitem__, args.rows):
        print(f"| {title} | {' | '.join(cells())} |", flush=True)
    if args.plot:
        plot(args.plot)


if __name__ == "__main__":
    main()
