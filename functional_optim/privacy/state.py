"""The state of private training, with its keys and its record of the budget spent."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import working_dtype
from functional_optim.base.messages import describe
from functional_optim.base.sharding import keep_shardings, replicated_beside
from functional_optim.base.types import Flag, PyTree, Scalar, Tree
from functional_optim.engine.resolution import Resolved
from functional_optim.engine.state import State
from functional_optim.privacy.merging import merge_nearest_rows

FORMAT_VERSION = 1
LEDGER_ROWS = 64
_GENERATOR = "threefry2x32"
_STREAM = 0x44505347  # sets our keys apart from those that the caller splits off the same key


class Pending(NamedTuple):
    """What is known of the sum in `PrivateState.pending`. Both are whole numbers, in float32.

    Attributes:
        settings: A digest of the bounds, the rate and the sampler, or 0 if it was not recorded.
        examples: How many examples it holds.
    """

    settings: jax.Array
    examples: jax.Array


class Ledger(NamedTuple):
    """How many steps were taken at each setting. A row with no steps is free.

    While a logical batch is unfinished, the last row is free, and its two floats hold a `Pending`.
    """

    noise_multiplier: jax.Array
    sample_rate: jax.Array
    steps: jax.Array

    def charged(self, noise_multiplier: Scalar, sample_rate: Scalar) -> "Ledger":
        """Adds one step. If no row is free, it joins the last row, which keeps the less private settings."""
        noise, rate = jnp.asarray(noise_multiplier, jnp.float32), jnp.asarray(sample_rate, jnp.float32)
        free = self.steps == 0
        fits = free | ((self.noise_multiplier == noise) & (self.sample_rate == rate))
        rows = jnp.arange(LEDGER_ROWS)
        hit = rows == jnp.min(rows, where=fits, initial=LEDGER_ROWS - 1)
        least_noise = jnp.where(free, noise, jnp.minimum(self.noise_multiplier, noise))
        return Ledger(
            jnp.where(hit, least_noise, self.noise_multiplier),
            jnp.where(hit, jnp.maximum(self.sample_rate, rate), self.sample_rate),
            jnp.where(hit, self.steps + 1, self.steps),
        )

    def with_room(self, when: Flag = True) -> "Ledger":
        """Frees the last row if it is in use, by merging two rows whose settings are close."""
        return Ledger(*jax.lax.cond(when & (self.steps[-1] > 0), merge_nearest_rows, lambda *old: old, *self))

    def pending(self) -> Pending:
        """Reads what `with_pending` wrote."""
        return Pending(*(jnp.where(self.steps[-1] == 0, column[-1], 0) for column in self[:2]))

    def with_pending(self, pending: Pending) -> "Ledger":
        """Writes `pending` into the last row, which must be free."""
        last = np.arange(LEDGER_ROWS) == LEDGER_ROWS - 1
        return Ledger(
            jnp.where(last, pending.settings, self.noise_multiplier),
            jnp.where(last, pending.examples, self.sample_rate),
            self.steps,
        )


class PrivateState(NamedTuple):
    """The state of private training. It holds the keys, so keep it as secret as the data.

    Attributes:
        inner: The wrapped optimizer's state.
        steps: The logical steps so far, each of them noised and accounted once.
        refused: The calls of `step` that a run-time guard turned down. Anything but 0 is a bug in the loop.
        ledger: The budget spent.
        noise_key: The data of the key that each step's number is folded into.
        sampling_key: The seed of the sampler.
        pieces: The physical batches in `pending`. It is 0 between logical steps, since a running count would
            tell how large the batches were.
        pending: The sum of their clipped gradients, with no noise yet. It has `None` for a leaf that
            the optimizer's `frozen=` selects.
        version: The format's version.

    Examples:
        >>> from functional_optim import privacy
        >>> dp = privacy.make_private(
        ...     fo.sgd(), noise_multiplier=1.0, max_grad_norm=1.0, sample_rate=0.5, expected_batch_size=4
        ... )
        >>> state = dp.init({"w": jnp.ones(3)}, jax.random.key(0))
        >>> int(state.steps), int(state.refused)
        (0, 0)
    """

    inner: State
    steps: jax.Array
    refused: jax.Array
    ledger: Ledger
    noise_key: jax.Array
    sampling_key: jax.Array
    pieces: jax.Array
    pending: PyTree
    version: jax.Array


def _typed(key: jax.Array) -> jax.Array:
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        if key.shape != ():
            raise ValueError(f"key has shape {key.shape}; expected a single key.")
        return key
    if dtype != jnp.uint32 or np.ndim(key) != 1:
        raise TypeError(f"key is {describe(key)}; expected a random key, such as jax.random.key(seed).")
    return jax.random.wrap_key_data(key)


def init_state(inner: State, resolved: Resolved, key: jax.Array) -> PrivateState:
    """Returns the state before the first step."""
    flat = resolved.params
    noise_key, sampling_key = jax.random.bits(jax.random.fold_in(_typed(key), _STREAM), (2, 2), jnp.uint32)
    small = {
        "steps": jnp.zeros((), jnp.int32),
        "refused": jnp.zeros((), jnp.int32),
        "ledger": Ledger(*(jnp.zeros(LEDGER_ROWS, dtype) for dtype in (jnp.float32, jnp.float32, jnp.int32))),
        "noise_key": noise_key,
        "sampling_key": sampling_key,
        "pieces": jnp.zeros((), jnp.int32),
        "version": jnp.full((), FORMAT_VERSION, jnp.int32),
    }
    trained = [
        None if owner is None else leaf for owner, leaf in zip(resolved.owners, flat.leaves, strict=True)
    ]
    zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, working_dtype(jnp.result_type(leaf))), trained)
    pending = flat.rebuild(keep_shardings(zeros, trained))
    return PrivateState(inner=inner, pending=pending, **replicated_beside(small, flat.leaves))


def check_state(state: object) -> None:
    """Raises unless `state` is a `PrivateState`."""
    if not isinstance(state, PrivateState):
        raise TypeError(f"The state is {describe(state)}; expected the PrivateState that dp.init returned.")


def counters_of(state: PrivateState) -> PrivateState:
    """`state` without the arrays that are of the parameters' size."""
    nothing: Any = None
    return state._replace(inner=nothing, pending=nothing)


def noise_keys(state: PrivateState, leaves: int) -> jax.Array:
    """A key for each leaf, which no other step of this run gets."""
    key = jax.random.wrap_key_data(state.noise_key, impl=_GENERATOR)
    return jax.random.split(jax.random.fold_in(key, state.steps), leaves)


def on_host(tree: Tree, state: PrivateState, caller: str) -> Tree:
    """Fetches parts of `state` for a method that runs in Python."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise TypeError(f"{caller} got a traced state; expected a concrete one. Call it outside jit.")
    if np.shape(state.steps) != ():
        raise ValueError(f"{caller} got a batch of states, of shape {np.shape(state.steps)}; expected one.")
    return jax.device_get(tree)
