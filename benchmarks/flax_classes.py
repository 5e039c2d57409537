"""An AdamW update of GPT-2 small's shapes through each of the Flax classes, against the bare step.

python -m benchmarks.flax_classes [--rounds 7] [--only nnx]
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.training import train_state

import functional_optim as fo
from benchmarks.models import gpt2_small
from benchmarks.timing import Contender, report
from functional_optim.flax import Optimizer, TrainState

OPT = fo.adamw()


def arrays(value: float) -> dict[str, jax.Array]:
    return {f"leaf_{i}": jnp.full(shape, value) for i, shape in enumerate(gpt2_small())}


def carried(step: Any, carry: Any, grads: Any) -> Contender:
    """Calls the `jit` itself, as a user does, so that the time to flatten each class counts."""
    step = jax.jit(step, donate_argnums=0)

    def run() -> None:
        nonlocal carry
        carry = jax.block_until_ready(step(carry, grads))

    return Contender(run)


def bare(grads: Any) -> Contender:
    params = arrays(1.0)
    return carried(
        lambda carry, grads: OPT.step(carry[0], grads, carry[1]), (params, OPT.init(params)), grads
    )


def linen(cls: Any, grads: Any) -> Contender:
    state = cls.create(apply_fn=None, params=arrays(1.0), tx=OPT)
    return carried(lambda state, grads: state.apply_gradients(grads=grads), state, grads)


def with_nnx(cls: Any, grads: Any) -> Contender:
    model = nnx.Dict({name: nnx.Param(value) for name, value in arrays(1.0).items()})
    optimizer = cls(model, OPT, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: Any, optimizer: Any, grads: Any) -> None:
        optimizer.update(model, nnx.State({name: nnx.Param(grad) for name, grad in grads.items()}))

    def run() -> None:
        step(model, optimizer, grads)
        optimizer.step[...].block_until_ready()

    return Contender(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=["linen", "nnx"])
    args, grads = parser.parse_args(), arrays(0.01)
    cases = {
        "linen": (linen, TrainState, train_state.TrainState),
        "nnx": (with_nnx, Optimizer, nnx.Optimizer),
    }
    for name, (make, ours, theirs) in cases.items():
        if args.only in (None, name):
            contenders = {
                f"functional_optim.flax.{ours.__name__}": make(ours, grads),
                "opt.step": bare(grads),
                f"Flax's {theirs.__name__}": make(theirs, grads),
            }
            report(name, contenders, args.rounds)


if __name__ == "__main__":
    main()
