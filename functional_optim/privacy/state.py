"""The state of private training, with its keys and its record of the budget spent."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import working_dtype
from functional_optim.base.messages import describe
from functional_optim.base.sharding import fresh_sharded_like, replicated_beside
from functional_optim.base.types import PyTree, Scalar, Tree
from functional_optim.engine.resolution import Resolved
from functional_optim.engine.state import State
from functional_optim.jax_compat.entropy import secret_words
from functional_optim.privacy.accounting import Setting
from functional_optim.privacy.merging import merge_nearest_rows

FORMAT_VERSION = 1
LEDGER_ROWS = 64
_GENERATOR = "threefry2x32"
_STREAM = 0x44505347  # sets our keys apart from those that the caller splits off the same key


class Notes(NamedTuple):
    """What the ledger records beside its rows.

    Attributes:
        settings: A digest of the bounds, the rate and the sampler behind the sum in `PrivateState.pending`,
            or 0 if it was not recorded. It is a whole number, in float32.
        examples: How many examples that sum holds, in float32.
        unsampled: Whether any step so far took a batch that was not declared to be a Poisson sample.
    """

    settings: jax.Array
    examples: jax.Array
    unsampled: jax.Array


class Ledger(NamedTuple):
    """How many steps were taken at each setting. A row with no steps is free.

    The two floats of the last row hold the `Notes`. They have no fields of their own because Orbax and Flax
    restore a state field by field. A saved ledger may have steps in its last row, and then has no notes.
    """

    noise_multiplier: jax.Array
    sample_rate: jax.Array
    steps: jax.Array

    def has_unsampled_steps(self) -> jax.Array:
        """`Notes.unsampled`, which is stored as the sign of `Notes.examples`."""
        return self.sample_rate[-1] < 0

    def notes(self) -> Notes:
        """Reads what `with_notes` wrote."""
        is_free = self.steps[-1] == 0
        settings = jnp.where(is_free, self.noise_multiplier[-1], 0)
        signed = jnp.where(is_free, self.sample_rate[-1], 0)
        unsampled = self.has_unsampled_steps()
        return Notes(settings, jnp.where(unsampled, -1 - signed, signed), unsampled)

    def with_notes(self, notes: Notes) -> "Ledger":
        """Writes `notes` into the last row, which must be free."""
        last = np.arange(LEDGER_ROWS) == LEDGER_ROWS - 1
        signed = jnp.where(notes.unsampled, -1 - notes.examples, notes.examples)
        return Ledger(
            jnp.where(last, notes.settings, self.noise_multiplier),
            jnp.where(last, signed, self.sample_rate),
            self.steps,
        )

    def with_room(self) -> "Ledger":
        """Frees a row for a new setting, and one for the notes, by merging rows whose settings are close."""

        def is_full(ledger: Ledger) -> jax.Array:
            return ledger.steps[-2] > 0

        def merged(ledger: Ledger) -> Ledger:
            return Ledger(*merge_nearest_rows(*ledger))

        rows = Ledger(*(jnp.where(self.steps > 0, column, 0) for column in self))
        return jax.lax.while_loop(is_full, merged, rows).with_notes(self.notes())

    def with_steps(self, noise_multiplier: Scalar, sample_rate: Scalar, steps: Scalar) -> "Ledger":
        """Adds steps to the row of their setting, or else to the first free one. There must be room."""
        noise, rate = jnp.asarray(noise_multiplier, jnp.float32), jnp.asarray(sample_rate, jnp.float32)
        fits = (self.steps == 0) | ((self.noise_multiplier == noise) & (self.sample_rate == rate))
        hit = jnp.arange(LEDGER_ROWS) == jnp.argmax(fits)
        return Ledger(
            jnp.where(hit, noise, self.noise_multiplier),
            jnp.where(hit, rate, self.sample_rate),
            jnp.where(hit, self.steps + jnp.asarray(steps, self.steps.dtype), self.steps),
        )

    def charged(self, noise_multiplier: Scalar, sample_rate: Scalar, steps: Scalar = 1) -> "Ledger":
        """Makes room, and adds steps at one setting."""
        return self.with_room().with_steps(noise_multiplier, sample_rate, steps)


class PrivateState(NamedTuple):
    """The state of private training. It holds the keys, so keep it as secret as the data.

    Attributes:
        inner: The wrapped optimizer's state.
        steps: The logical steps so far, each of them noised and accounted once.
        refused: The calls of `step` that a run-time guard turned down. Anything but 0 is a bug in the loop,
            for which `dp.batches` and `dp.epsilon` raise.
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
        >>> state = dp.init({"w": jnp.ones(3)})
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


class Prior(NamedTuple):
    """What a run had spent when it was read from a checkpoint.

    Attributes:
        rows: A noise multiplier, a sample rate, and the steps taken with them.
        unsampled: As in `Notes`.
    """

    rows: tuple[Setting, ...] = ()
    unsampled: bool = False


NOTHING_SPENT = Prior()


def _first_ledger(prior: Prior) -> Ledger:
    ledger = Ledger(*(jnp.zeros(LEDGER_ROWS, dtype) for dtype in (jnp.float32, jnp.float32, jnp.int32)))
    if prior.rows:  # one loop, since a schedule of the noise gives a row for each step
        noise, rate, steps = zip(*prior.rows, strict=True)
        columns = np.array(noise, np.float32), np.array(rate, np.float32), np.array(steps, np.int32)
        ledger, _ = jax.lax.scan(lambda ledger, row: (ledger.charged(*row), None), ledger, columns)
    if prior.unsampled:
        ledger = ledger.with_notes(ledger.notes()._replace(unsampled=jnp.array(True)))
    return ledger


def init_state(inner: State, resolved: Resolved, key: jax.Array | None, prior: Prior) -> PrivateState:
    """Returns the state before the first step. Without a `key`, its own keys are fresh secrets."""
    flat = resolved.params
    if key is None:
        words = secret_words((2, 2))
    else:
        words = jax.random.bits(jax.random.fold_in(_typed(key), _STREAM), (2, 2), jnp.uint32)
    noise_key, sampling_key = words
    small = {
        "steps": jnp.full((), sum(steps for _, _, steps in prior.rows), jnp.int32),
        "refused": jnp.zeros((), jnp.int32),
        "ledger": _first_ledger(prior),
        "noise_key": noise_key,
        "sampling_key": sampling_key,
        "pieces": jnp.zeros((), jnp.int32),
        "version": jnp.full((), FORMAT_VERSION, jnp.int32),
    }
    trained = [
        None if owner is None else leaf for owner, leaf in zip(resolved.owners, flat.leaves, strict=True)
    ]
    zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, working_dtype(jnp.result_type(leaf))), trained)
    pending = flat.rebuild(fresh_sharded_like(zeros, trained))
    return PrivateState(inner=inner, pending=pending, **replicated_beside(small, flat.leaves))


def check_state(state: object) -> None:
    """Raises unless `state` is a `PrivateState`."""
    if not isinstance(state, PrivateState):
        raise TypeError(f"The state is {describe(state)}; expected the PrivateState that dp.init returned.")


def check_none_refused(state: PrivateState, caller: str) -> None:
    """Raises for the steps that were refused while a compiled program ran, which could not raise itself."""
    refused = on_host(state.refused, state, caller)
    if refused:
        raise ValueError(
            f"step refused {refused} of its calls, which were neither applied nor accounted: gradients were "
            "used twice, or batches were replayed, altered, of the wrong size, or drawn at another rate. Run "
            "the loop without jit to see which. To go on once it is mended, use "
            "state._replace(refused=0 * state.refused)."
        )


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
