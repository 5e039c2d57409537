"""Random words from the operating system, drawn when a program runs and never when it is traced.

This takes a primitive of its own. A plain call of `secrets` under `jit` would become a constant of the
compiled program, and a callback with no batched operand would give all runs of a `vmap` the same words.
"""

import functools
import math
import secrets
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental import io_callback


def _drawn(shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(secrets.token_bytes(4 * math.prod(shape)), np.uint32).reshape(shape)


def _eagerly(*, shape: tuple[int, ...]) -> jax.Array:
    words = _drawn(shape)
    if jax.process_count() > 1:
        from jax.experimental import multihost_utils

        words = multihost_utils.broadcast_one_to_all(words)
    return jax.device_put(words)


def _lowered(context: Any, *, shape: tuple[int, ...]) -> Any:
    from jax.interpreters import mlir

    # In a program that spans all devices, one of them runs the callback and the others get its result.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    if jax.process_count() > 1 and devices != jax.device_count():
        raise ValueError(
            f"A fresh key is drawn in a compiled program on {devices} of {jax.device_count()} devices; "
            "expected all of them, so that all processes get one key. Call dp.init(params) outside jit."
        )

    def draw() -> jax.Array:
        return io_callback(functools.partial(_drawn, shape), jax.ShapeDtypeStruct(shape, np.uint32))

    return mlir.lower_fun(draw, multiple_results=False)(context)


def _batched(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, shape: tuple[int, ...]) -> Any:
    return secret_words((axis.size, *shape)), 0


def _refuse_partial_evaluation(*args: Any, shape: tuple[int, ...]) -> NoReturn:
    """JAX would move a draw out of a loop, since it has no operand, or repeat it in a recomputation."""
    raise ValueError(
        "A fresh key is drawn in a loop or a checkpoint that is being differentiated, where several runs "
        "could get the same one; expected dp.init(params) outside it. Under vmap, each run gets its own."
    )


@functools.cache
def _primitive() -> Any:
    from jax.extend import core
    from jax.interpreters import batching, mlir, partial_eval

    primitive = core.Primitive("functional_optim_secret_words")
    primitive.def_impl(_eagerly)
    primitive.def_abstract_eval(lambda *, shape: jax.core.ShapedArray(shape, np.dtype(np.uint32)))
    mlir.register_lowering(primitive, _lowered, cacheable=False)
    batching.fancy_primitive_batchers[primitive] = _batched
    partial_eval.custom_partial_eval_rules[primitive] = _refuse_partial_evaluation
    return primitive


def secret_words(shape: tuple[int, ...]) -> jax.Array:
    """An array of uint32 that is new at each call, and the same on all processes, which must all call it."""
    from jax.extend import core

    words = _primitive().bind(shape=shape)
    with core.take_current_trace() as trace:
        is_compiling = hasattr(trace, "frame")
    if is_compiling and not isinstance(words, jax.core.Tracer):
        raise ValueError(
            "A fresh key is drawn under ensure_compile_time_eval, and would be the same at every call of the "
            "compiled program; expected dp.init(params) outside that context."
        )
    return words
