"""Physical batches, and the Poisson sampler that makes them."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from functional_optim.base.dtypes import is_numeric
from functional_optim.base.messages import describe
from functional_optim.base.paths import flatten
from functional_optim.base.types import Flag, PyTree, Scalar
from functional_optim.gradients.leaves import check_flag
from functional_optim.privacy.padding import padded


class Origin(NamedTuple):
    """What the guarantee needs to know of how the sampler drew a physical batch.

    Attributes:
        rate: The sample rate, in float32.
        sampler: A digest of the seed, the data's length and the physical batch size.
        examples: The number of rows that are not padding.
        last: Whether it completes its logical batch.
    """

    rate: Scalar
    sampler: Scalar
    examples: Scalar
    last: Flag


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Position:
    """A `Batch.position` from the sampler. It acts as the array `place`, and also holds an `Origin`."""

    place: np.ndarray | jax.Array
    origin: Origin

    def tree_flatten(self) -> tuple[tuple[np.ndarray | jax.Array, Origin], tuple[()]]:
        """Nothing is static."""
        return (self.place, self.origin), ()

    @classmethod
    def tree_unflatten(cls, _: object, children: tuple[np.ndarray | jax.Array, Origin]) -> "Position":
        """Undoes `tree_flatten`."""
        return cls(*children)

    def __getitem__(self, index: int | slice) -> np.ndarray | jax.Array:
        return self.place[index]

    def __iter__(self) -> Iterator[np.ndarray | jax.Array]:
        return iter(self.place)

    def __len__(self) -> int:
        return len(self.place)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.place, dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("place", "origin"):
            raise AttributeError(name)
        return getattr(self.place, name)


class Batch(NamedTuple):
    """A physical batch: all or part of the logical batch of one private step.

    `PrivateOptimizer.batches` yields these. Build your own to pad or split batches that you sample yourself.

    Attributes:
        data: A tree of arrays, with the examples along the first axis.
        mask: A boolean for each row, false for padding. `None` means that there is no padding.
        last: Whether this completes the logical batch. Until then, `step` only clips and adds.
        position: The step that the sampler drew this for, and its place among that step's physical batches.
            With it, `step` refuses a batch that is repeated, out of order, drawn at another rate, or whose
            `mask` or `last` was changed.

    Examples:
        >>> from functional_optim import privacy
        >>> batch = privacy.Batch(jnp.ones((4, 8)), mask=jnp.arange(4) < 3)  # the last row is padding
    """

    data: PyTree
    mask: np.ndarray | jax.Array | None = None
    last: Flag = True
    position: Position | np.ndarray | jax.Array | None = None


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
    return batch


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
            # Leaves whose rows are too short for the padding pattern are padded with real rows. These are
            # distinct as far as possible, so that no example counts many times over if the caller loses the
            # mask.
            others = generator.choice(length, min(length, pieces * size), replace=False)
            spare = np.concatenate([others[~np.isin(others, chosen)], chosen])
            all_rows = np.concatenate([chosen, np.resize(spare, pieces * size - len(chosen))])
            for piece, rows in enumerate(all_rows.reshape(pieces, size)):
                mask, last = np.arange(size) < len(chosen) - piece * size, np.array(piece == pieces - 1)
                origin = Origin(np.float32(rate), sampler, np.int32(mask.sum()), last.copy())
                yield Batch(
                    jax.tree.map(functools.partial(padded, rows=rows, mask=mask), data),
                    mask=mask,
                    last=last,
                    position=Position(np.array([step, piece], np.int32), origin),
                )

    return generate()
