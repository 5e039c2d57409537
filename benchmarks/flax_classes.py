"""An AdamW update of GPT-2 small's shapes through each of the Flax classes, against the bare step.

python -m benchmarks.flax_classes [--rounds 9] [--flax]
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.training import train_state

import functional_optim as fo
from benchmarks.models import gpt2_small
from benchmarks.timing import Contender, seconds_of
from functional_optim.flax import Optimizer, TrainState

OPT = fo.adamw()
STEPS = 20  # in a row, so that Python prepares one call while the device runs the last
# All contenders step the same parameters and moments, so that where those lie in memory favours none.
BUFFERS: list[jax.Array] = []


def arrays(value: float) -> dict[str, jax.Array]:
    return {f"leaf_{i}": jnp.full(shape, value) for i, shape in enumerate(gpt2_small())}


def looped(step: Any, carry: Any, grads: Any) -> Contender:
    """Calls `step` in a Python loop, as a user does, so that the time to flatten each class counts."""
    leaves, treedef = jax.tree.flatten(carry)
    large = [i for i, leaf in enumerate(leaves) if jnp.size(leaf) > len(grads)]
    BUFFERS[:] = BUFFERS or [leaves[i] for i in large]
    assert [leaves[i].shape for i in large] == [buffer.shape for buffer in BUFFERS]

    carry = None  # between turns, when another contender may have the buffers

    def run() -> Any:
        nonlocal carry
        if carry is None:
            for i, buffer in zip(large, BUFFERS, strict=True):
                leaves[i] = buffer
            carry = treedef.unflatten(leaves)
        carry = step(carry, grads)
        return carry

    def wait(result: Any) -> None:
        nonlocal carry
        leaves[:] = jax.block_until_ready(jax.tree.leaves(result))
        BUFFERS[:], carry = [leaves[i] for i in large], None

    return Contender(run, wait)


def bare(grads: Any) -> Contender:
    params = arrays(1.0)
    step = jax.jit(lambda carry, grads: OPT.step(carry[0], grads, carry[1]), donate_argnums=0)
    return looped(step, (params, OPT.init(params)), grads)


def with_linen(cls: Any, grads: Any) -> Contender:
    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads), donate_argnums=0)
    return looped(step, cls.create(apply_fn=None, params=arrays(1.0), tx=OPT), grads)


def with_nnx(cls: Any, grads: Any, jit: Any = jax.jit) -> Contender:
    def update(carry: Any, grads: Any) -> Any:
        model, optimizer = carry
        optimizer.update(model, nnx.State({name: nnx.Param(grad) for name, grad in grads.items()}))
        return carry if jit is jax.jit else None

    model = nnx.Dict({name: nnx.Param(value) for name, value in arrays(1.0).items()})
    step = jit(update, donate_argnums=0)
    return looped(
        lambda carry, grads: step(carry, grads) or carry, (model, cls(model, OPT, wrt=nnx.Param)), grads
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--flax", action="store_true", help="time Flax's own classes instead of ours")
    args, grads = parser.parse_args(), arrays(0.01)
    state, optimizer = (train_state.TrainState, nnx.Optimizer) if args.flax else (TrainState, Optimizer)
    contenders = {
        "opt.step": bare(grads),
        "TrainState": with_linen(state, grads),
        "Optimizer, nnx.jit": with_nnx(optimizer, grads, nnx.jit),
        "Optimizer, jax.jit": with_nnx(optimizer, grads),
    }
    seconds = seconds_of(contenders, args.rounds, calls=STEPS)
    print("| | ms a step | this / opt.step |\n| --- | --- | --- |")
    for name, each in seconds.items():
        print(f"| {name} | {each * 1e3:.1f} | {each / seconds['opt.step']:.2f} |")


if __name__ == "__main__":
    main()
