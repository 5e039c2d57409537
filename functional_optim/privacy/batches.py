"""Physical batches, and the Poisson sampler that makes them."""

import functools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import is_numeric
from functional_optim.base.messages import describe
from functional_optim.base.paths import flatten
from functional_optim.base.types import Flag, PyTree, Scalar
from functional_optim.gradients.leaves import check_flag


class Position(NamedTuple):
    """Where a physical batch stands in the run, and how the sampler drew it.

    Attributes:
        step: The logical step that it was drawn for.
        piece: Its place among that step's physical batches.
        rate: The sample rate, in float32.
        sampler: A digest of the seed, the data's length and the physical batch size.
        examples: The number of rows that are not padding. They come first.
        last: Whether it completes its logical batch.
    """

    step: Scalar
    piece: Scalar
    rate: Scalar
    sampler: Scalar
    examples: Scalar
    last: Flag


class Batch(NamedTuple):
    """A physical batch: all or part of the Poisson sample of one private step.

    `PrivateOptimizer.batches` yields these. By building your own, you declare that each example was drawn
    independently at the optimizer's `sample_rate`. `dp.epsilon` relies on that.

    Attributes:
        data: A tree of arrays, with the examples along the first axis.
        mask: A boolean for each row, false for padding. `None` means that there is no padding.
        last: Whether this completes the logical batch. Until then, `step` only clips and adds.
        position: What `PrivateOptimizer.batches` records of the draw, such as its `step` and its `piece` of
            that step. With it, `step` refuses a batch that is repeated, out of order, drawn at another rate,
            or whose `mask` or `last` was changed. Leave it out in a batch of your own.

    Examples:
        >>> from functional_optim import privacy
        >>> batch = privacy.Batch(jnp.ones((4, 8)), mask=jnp.arange(4) < 3)  # the last row is padding
    """

    data: PyTree
    mask: np.ndarray | jax.Array | None = None
    last: Flag = True
    position: Position | None = None


def count_examples(data: PyTree, what: str) -> int:
    """The length that all leaves of `data` must share."""
    lengths = {}
    for path, leaf in flatten(data).by_path().items():
        name = f"{what}'s leaf {path!r}" if path else what
        if not getattr(leaf, "shape", ()):
            raise ValueError(f"{name} is {describe(leaf)}; expected an array with a row for each example.")
        lengths[path] = leaf.shape[0]
    if not lengths:
        raise ValueError(f"{what} is {data!r}; expected at least one array, even if it has no rows.")
    first, length = next(iter(lengths.items()))
    for path, other in lengths.items():
        if other != length:
            raise ValueError(
                f"{what}'s leaves differ in length: {path!r} has {other} rows; "
                f"expected {length}, like {first!r}."
            )
    return length


def checked_batch(batch: Batch | PyTree) -> Batch:
    """Returns `batch` as a `Batch`, or raises if its parts do not fit together."""
    batch = batch if isinstance(batch, Batch) else Batch(batch)
    length = count_examples(batch.data, "The batch")
    if (mask := batch.mask) is not None:
        if not is_numeric(mask) or jnp.result_type(mask) != jnp.bool_:
            raise TypeError(f"The batch's mask is {describe(mask)}; expected a boolean array.")
        if np.shape(mask) != (length,):
            raise ValueError(f"The batch's mask has shape {np.shape(mask)}; expected {(length,)}.")
    check_flag(batch.last, "The batch's last")
    if not isinstance(batch.position, Position | None):
        raise TypeError(
            f"The batch's position is {describe(batch.position)}; expected None, or the one from dp.batches."
        )
    return batch


def _rows_of(leaf: Any, rows: np.ndarray) -> Any:
    with jax.transfer_guard_host_to_device("allow"):  # the sample is drawn on the host
        return leaf[rows]


def poisson_batches(data: PyTree, rate: float, size: int, seed: list[int], steps: range) -> Iterator[Batch]:
    """Returns the physical batches of `steps`. A step's sample depends only on `seed` and its number."""
    length = count_examples(data, "The data")
    if not length:
        raise ValueError("The data has no rows; expected at least one example.")

    sampler = np.int32(zlib.crc32(repr((seed, length, size)).encode()) >> 1)

    def generate() -> Iterator[Batch]:
        for step in steps:
            # Drawing a binomial size and then a uniform subset is the same as sampling each example on its
            # own, but takes time in proportion to the batch rather than the data.
            generator = np.random.default_rng([*seed, step])
            chosen = generator.choice(length, generator.binomial(length, rate), replace=False)
            pieces = max(1, -(-len(chosen) // size))
            # Padding is other rows of the data, which every loss can take. They are distinct as far as
            # possible, so that no example counts many times over if the caller loses the mask.
            others = generator.choice(length, min(length, pieces * size), replace=False)
            spare = np.concatenate([others[~np.isin(others, chosen)], chosen])
            all_rows = np.concatenate([chosen, np.resize(spare, pieces * size - len(chosen))])
            for piece, rows in enumerate(all_rows.reshape(pieces, size)):
                mask, last = np.arange(size) < len(chosen) - piece * size, np.array(piece == pieces - 1)
                position = Position(
                    step=np.int32(step),
                    piece=np.int32(piece),
                    rate=np.float32(rate),
                    sampler=sampler,
                    examples=np.int32(mask.sum()),
                    last=last.copy(),
                )
                yield Batch(jax.tree.map(functools.partial(_rows_of, rows=rows), data), mask, last, position)

    return generate()
