"""The types that the package's signatures share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar

import jax
import numpy as np

PyTree: TypeAlias = Any
"""Any tree that JAX can flatten. Use `Params` or `Tree` where a result has the type of an argument."""

Params = TypeVar("Params")
"""A tree of parameters that a function returns with the type that it was given."""

Tree = TypeVar("Tree")
"""Any other tree that a function returns with the type that it was given."""

Grads: TypeAlias = Any
"""A tree whose leaves are arrays, `None`, `Maybe` or `Rows`.

It does not have the parameters' type, since `None` may stand for any leaf or subtree.
"""


class _Sequence(Protocol):
    """A list or a tuple. A `State` does not qualify, because its `count` is an array and not a method."""

    def count(self, value: Any, /) -> int: ...


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _Node(Protocol):
    def tree_flatten(self) -> object: ...


class _NodeWithKeys(Protocol):
    def tree_flatten_with_keys(self) -> object: ...


GradsLike: TypeAlias = (
    Mapping[Any, Any] | _Sequence | _Dataclass | _Node | _NodeWithKeys | jax.typing.ArrayLike | None
)
"""`Grads` as the argument beside a `State`, so that a type checker notices if the two are swapped."""

Scalar: TypeAlias = float | jax.Array | np.ndarray | np.floating | np.integer
"""A real number, or an array that holds one. The array may be traced."""

Flag: TypeAlias = bool | jax.Array | np.ndarray | np.bool_
"""A boolean, or an array of booleans. The array may be traced."""

Schedule: TypeAlias = Callable[[jax.Array], jax.typing.ArrayLike] | Callable[[int], jax.typing.ArrayLike]
"""A function of the count: one written for arrays, such as an optax schedule, or one for Python's `int`."""

Hyperparameter: TypeAlias = Scalar | Sequence[float] | Schedule
"""A numeric option. Under `stacked=`, an array or a list may hold a value for each slice."""

Pattern: TypeAlias = str | Sequence[str] | Callable[[str, jax.Array], bool]
"""A glob on a leaf's dotted path, a list of globs, or a function of `(path, leaf)`."""

Axes: TypeAlias = int | Sequence[int]

# The keys are patterns. A Mapping's key type must match exactly, so `Pattern` would refuse a dict[str, int].
Stacked: TypeAlias = Mapping[Any, Axes]
"""For each pattern, the axis or axes along which the leaves that it selects are stacked."""

Shape: TypeAlias = tuple[int, ...]

Slots: TypeAlias = dict[str, jax.Array]
"""One leaf's arrays of state, each under its name, such as `"exp_avg"`."""
