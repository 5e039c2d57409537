"""Stand-ins for the functions of `jax.random`, which ask the host for their numbers when they run.

An ordered callback keeps the draws in the order of the program, through `jit`, `scan`, `cond` and `grad`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from functional_optim.jax_compat.stepping import callbacks_allowed_in_remat
from functional_optim.testing.loops.replay import Replay

# A compiled step may outlive one comparison and serve the next, so its callbacks look the replay up here.
_replays: list[Replay] = []


@functools.cache
def _is_replaying() -> Any:
    """Part of the key of JAX's caches, so that what was traced with the stand-ins is not used later."""
    return jax.make_user_context(False)


def _as_bytes(array: jax.Array) -> jax.Array:
    """A callback may run on a thread that has float64 off, where JAX would narrow a wide array."""
    return jnp.atleast_1d(array).view(jnp.uint8)


def _serve(kind: str, outlines: list[jax.ShapeDtypeStruct], *buffers: jax.Array) -> np.ndarray:
    arrays = [
        np.array(x).view(like.dtype).reshape(like.shape) for x, like in zip(buffers, outlines, strict=True)
    ]
    key, jax_draw, law = arrays
    _, draw_bytes, _ = buffers
    served = np.ascontiguousarray(_replays[-1].serve(kind, key, jax_draw, law))
    return served.view(np.uint8).reshape(draw_bytes.shape)


def _replayed(kind: str, key: jax.Array, jax_draw: jax.Array, law: jax.Array | None = None) -> jax.Array:
    """torch's numbers in place of `jax_draw`. Under `vmap`, the whole batch is asked for at once."""

    @jax.custom_batching.custom_vmap
    def ask(key: jax.Array, jax_draw: jax.Array, law: jax.Array) -> jax.Array:
        serve = functools.partial(
            _serve, kind, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (key, jax_draw, law)]
        )
        draw_bytes = _as_bytes(jax_draw)
        outline = jax.ShapeDtypeStruct(draw_bytes.shape, jnp.uint8)
        served = io_callback(serve, outline, _as_bytes(key), draw_bytes, _as_bytes(law), ordered=True)
        return served.view(jax_draw.dtype).reshape(jax_draw.shape)

    @ask.def_vmap
    def ask_for_all(size: int, is_mapped: list[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
        pairs = zip(arrays, is_mapped, strict=True)
        return ask(*(x if mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, mapped in pairs)), True

    law = jnp.zeros(0, jnp.uint8) if law is None else law
    law = jnp.broadcast_to(jax.lax.stop_gradient(law), (*jax_draw.shape, law.shape[-1]))
    arrays = jax.random.key_data(key), jax.lax.stop_gradient(jax_draw), law
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return ask(*arrays)
    # Outside a trace, a callback would be compiled each time.
    return jnp.asarray(_replays[-1].serve(kind, *map(np.asarray, arrays)))


def _normal(jax_draw: jax.Array, key: jax.Array, **_: Any) -> jax.Array:
    return _replayed("normal", key, jax_draw)


def _exponential(jax_draw: jax.Array, key: jax.Array, **_: Any) -> jax.Array:
    return _replayed("exponential", key, jax_draw)


def _gumbel(jax_draw: jax.Array, key: jax.Array, **_: Any) -> jax.Array:
    return -jnp.log(_replayed("exponential", key, jnp.exp(-jax_draw)))


def _uniform(jax_draw: jax.Array, key: jax.Array, minval: Any, maxval: Any, **_: Any) -> jax.Array:
    low, width = jnp.asarray(minval, jax_draw.dtype), jnp.asarray(maxval - minval, jax_draw.dtype)
    return low + width * _replayed("uniform", key, (jax_draw - low) / jnp.where(width == 0, 1, width))


def _bernoulli(jax_draw: jax.Array, key: jax.Array, p: Any, **_: Any) -> jax.Array:
    return _replayed("bernoulli", key, jax_draw, jnp.asarray(p)[..., None])


def _randint(jax_draw: jax.Array, key: jax.Array, minval: Any, maxval: Any, **_: Any) -> jax.Array:
    return _replayed(
        "randint", key, jax_draw, jnp.stack(jnp.broadcast_arrays(minval, maxval), -1).astype(float)
    )


def _categorical(
    jax_draw: jax.Array, key: jax.Array, logits: jax.Array, axis: int, replace: bool, **_: Any
) -> jax.Array:
    if not replace:
        return jax_draw
    return _replayed("categorical", key, jax_draw, jax.nn.softmax(jnp.moveaxis(logits, axis, -1)))


def _order(key: jax.Array, count: int) -> jax.Array:
    return _replayed("permutation", key, jnp.argsort(jax.random.bits(key, (count,))))


def _permutation(
    jax_draw: jax.Array, key: jax.Array, x: Any, axis: int, independent: bool, **_: Any
) -> jax.Array:
    if independent:
        return jax_draw
    order = _order(key, jax_draw.shape[axis])
    return jnp.take(x, order, axis) if np.ndim(x) else order.astype(jax_draw.dtype)


def _choice(
    jax_draw: jax.Array, key: jax.Array, a: Any, shape: Any, replace: bool, p: Any, axis: int, **_: Any
) -> jax.Array:
    count = np.shape(a)[axis] if np.ndim(a) else int(a)
    if replace and p is None:
        picked = jax.random.randint(key, shape, 0, count)
    elif replace:
        picked = jax.random.categorical(key, jnp.log(p), shape=shape)
    elif p is None:
        picked = _order(key, count)[: math.prod(shape)].reshape(shape)
    else:
        return jax_draw
    return jnp.take(a, picked, axis) if np.ndim(a) else picked.astype(jax_draw.dtype)


_STAND_INS: list[Callable[..., jax.Array]] = [
    *(_normal, _uniform, _exponential, _gumbel),
    *(_bernoulli, _randint, _categorical, _permutation, _choice),
]

# JAX builds these from its private samplers, which are not replaced.
_NOT_REPLAYED = (
    *("beta", "binomial", "cauchy", "dirichlet", "gamma", "laplace", "logistic", "lognormal"),
    *("multivariate_normal", "poisson", "rademacher", "truncated_normal"),
)


def _kept(name: str, jax_draw: jax.Array, **_: Any) -> jax.Array:
    complaint = f"The port calls jax.random.{name}, which cannot be given torch's numbers."
    _replays[-1].complaints[complaint] = None
    return jax_draw


def _wrapped(usual: Callable[..., jax.Array], stand_in: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    @functools.wraps(usual)
    def draw(*args: Any, **kwargs: Any) -> jax.Array:
        jax_draw = usual(*args, **kwargs)  # which checks the arguments, and settles the shape and the dtype
        if not _is_replaying().value:  # someone has kept this function
            return jax_draw
        if not _replays[-1].is_on and not isinstance(jax_draw, jax.core.Tracer):
            return jax_draw
        arguments = inspect.signature(usual).bind(*args, **kwargs)
        arguments.apply_defaults()
        return stand_in(jax_draw, **arguments.arguments)

    return draw


def _as_method(draw: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda rngs, *args, **kwargs: draw(rngs(), *args, **kwargs)


@contextlib.contextmanager
def replaying(replay: Replay) -> Iterator[None]:
    """Makes `jax.random` take its numbers from `replay`."""
    rngs = sys.modules.get("flax.nnx.rnglib")
    stand_ins = {stand_in.__name__.removeprefix("_"): stand_in for stand_in in _STAND_INS}
    stand_ins |= {name: functools.partial(_kept, name) for name in _NOT_REPLAYED}
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            draw = _wrapped(getattr(jax.random, name), stand_in)
            stack.enter_context(mock.patch.object(jax.random, name, draw))
            # NNX's methods, such as `rngs.normal`, took JAX's functions when they were defined.
            for owner in (rngs.Rngs, rngs.RngStream) if rngs else ():
                if name in vars(owner):
                    stack.enter_context(mock.patch.object(owner, name, _as_method(draw)))
        stack.enter_context(_is_replaying()(True))
        stack.enter_context(callbacks_allowed_in_remat())
        _replays.append(replay)
        stack.callback(_replays.pop)
        stack.callback(jax.effects_barrier)
        yield
