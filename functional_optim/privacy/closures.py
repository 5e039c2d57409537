"""The check that an example's loss sees no other example through a variable of an enclosing scope.

Clipping bounds what an example adds through its own gradient. If the loss also reads the batch's mean, one
example moves the gradients of all the others, and the noise does not cover that.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from functional_optim.base.messages import describe
from functional_optim.base.paths import flatten
from functional_optim.base.types import PyTree
from functional_optim.jax_compat.provenance import (
    UnknownProvenanceError,
    ancestors,
    argument_of,
    is_source,
    scope_of,
    types_computed_around,
)
from functional_optim.privacy.batches import Batch

_CURE = (
    "One example would otherwise move every example's gradient. If that array holds no private data, put it "
    "in the parameters and name it in frozen=."
)


def check_sees_one_example(constants: Sequence[Any], batch: Batch, released: PyTree) -> None:
    """Raises if one of the `constants` that the loss closes over is the batch, or was traced from it.

    The arrays of `released`, the parameters and the state, may be used whatever they were computed from.
    """
    for path, leaf in flatten(batch.data).by_path().items():
        if any(_is_same_array(leaf, constant) for constant in constants):
            where = f" at {path!r}" if path else ""
            raise ValueError(
                f"example_loss uses the whole batch{where}; expected it to use only its second argument. "
                "One example would otherwise move every example's gradient."
            )
    traced = [constant for constant in constants if isinstance(constant, jax.core.Tracer | jax.Ref)]
    if not traced:
        return
    try:
        _check_histories(traced, batch, jax.tree.leaves(released))
    except UnknownProvenanceError as error:
        raise ValueError(
            f"example_loss closes over traced arrays, and under jax {jax.__version__} the history of a "
            f"{error} cannot be read; expected none that could come from the batch. {_CURE}"
        ) from None


def _check_histories(constants: Sequence[Any], batch: Batch, released: Sequence[Any]) -> None:
    parts = {path: leaf for path, leaf in flatten(batch).by_path().items() if hasattr(leaf, "shape")}
    parts.pop("position.step", None)  # it equals `state.steps`, which is public
    data = jax.tree.leaves(batch.data)
    rows = data if batch.mask is None else [*data, batch.mask]
    sources = [value for value in ancestors(parts.values(), released).values() if is_source(value)]
    datasets = [source for source in sources if _could_hold(source, rows=len(data[0]))]
    scopes = {scope_of(source) for source in sources}
    columns = {(argument_of(source), len(source)) for source in datasets if scope_of(source) is not None}
    for value in ancestors(constants, released).values():
        if isinstance(value, jax.Ref):  # its history does not show what has been written to it
            raise _refusal("a ref, to which the batch may have been written")
        for path, part in parts.items():
            if _is_same_array(part, value):
                raise _refusal(f"the batch's {path!r}")
        if not is_source(value):
            continue
        if any(_is_same_array(dataset, value) for dataset in datasets):
            raise _refusal(f"a {describe(value)} that the batch comes from too")
        if np.ndim(value) and (argument_of(value), len(value)) in columns:
            raise _refusal(f"a {describe(value)} that came in one argument with the batch, and has its rows")
        # The body of a scan or of an inner jit gets the batch as an argument, with no history. Of the arrays
        # outside it, any that is shaped like the batch, or like a stack of batches, may be that.
        is_outside = scope_of(value) is not None and scope_of(value) not in scopes
        if is_outside and any(_ends_like(value, leaf) for leaf in data):
            raise _refusal(f"a {describe(value)} that may be the batch")
        if scope_of(value) is not None and _may_be_a_statistic(value, rows):
            raise _refusal(f"a {describe(value)} that an enclosing function may have computed from the batch")


def _may_be_a_statistic(argument: Any, data: Sequence[Any]) -> bool:
    """Whether the caller of an inner `jit` or loop has computed something like `argument` from the batch."""

    def is_like_the_data(array: Any) -> bool:
        return hasattr(array, "shape") and any(_holds_rows_like(array, leaf) for leaf in data)

    for shape, dtype in types_computed_around(argument, is_like_the_data):
        # A scan hands its body a slice.
        if dtype == argument.dtype and argument.shape in (shape, shape[1:]):
            return True
    return False


def _refusal(origin: str) -> ValueError:
    return ValueError(
        f"example_loss closes over an array that is traced from {origin}; expected it to see the data only "
        f"through its second argument. {_CURE}"
    )


def _is_same_array(array: Any, other: Any) -> bool:
    if isinstance(array, np.ndarray) and not isinstance(other, jax.Array):  # JAX keeps a view of it
        return np.shape(other) == array.shape and np.may_share_memory(array, other)
    return array is other


def _could_hold(array: Any, rows: int) -> bool:
    """Whether a batch could have been cut out of `array`. A count or a random key may well be shared."""
    is_key = jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
    return not is_key and np.ndim(array) > 0 and np.size(array) >= rows


def _ends_like(array: Any, leaf: Any) -> bool:
    return array.dtype == leaf.dtype and array.shape[-leaf.ndim :] == leaf.shape


def _holds_rows_like(array: Any, leaf: Any) -> bool:
    """Whether `array` may be `leaf`, or a stack or a data set that it was cut from."""
    if leaf.ndim == 1:  # the rows of labels have no shape to go by
        return _ends_like(array, leaf)
    has_its_rows = array.ndim >= leaf.ndim and array.shape[array.ndim - leaf.ndim + 1 :] == leaf.shape[1:]
    return array.dtype == leaf.dtype and has_its_rows and array.size >= leaf.size
