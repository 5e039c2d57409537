"""The gradient leaf that holds one gradient for each example."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import widened
from functional_optim.base.types import Grads
from functional_optim.gradients.clipping import squared_magnitude
from functional_optim.gradients.leaves import Maybe


class Backward(Protocol):
    """The function that `PrivateOptimizer.forward` returns. It adds a batch's gradients to `grads`."""

    def __call__(self, grads: Grads = None) -> Grads: ...


class Examples(NamedTuple):
    """One parameter's gradients from one `backward`. Each array but the stamp has a row for each example.

    Attributes:
        left: The gradients themselves, if `right` is `None`.
        right: For a dense layer's weights, each gradient is the outer product of `left` and `right`. Its
            norm and the clipped sum follow from the two, so the product is never formed.
        real: False for padding, whose rows may hold anything.
        stamp: Which step the gradients are for.
    """

    left: jax.Array
    right: jax.Array | None
    real: jax.Array
    stamp: jax.Array

    def dense(self, shape: tuple[int, ...]) -> jax.Array:
        """The gradients in full, with zeros for padding."""
        rows = self.left if self.right is None else self.left[:, :, None] * self.right[:, None, :]
        return only_rows(self.real, rows.reshape(len(rows), *shape))

    def squared_norms(self) -> jax.Array:
        """Each example's squared 2-norm, in float32 or wider."""
        if self.right is None:
            return _squares(self.left)
        # One factor's squares may underflow to 0 while the other is huge. Adding `tiny` keeps this a bound.
        left, right = _squares(self.left), _squares(self.right)
        tiny = float(jnp.finfo(left.dtype).tiny)
        return (left + self.left.shape[1] * tiny) * (right + self.right.shape[1] * tiny)

    def weighted_sum(self, weights: jax.Array, keep: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """The sum over the examples in `keep`. The others may hold anything."""
        left = widened(self.left)
        left = only_rows(keep, left * _column(weights.astype(left.dtype), left))
        if self.right is None:
            return jnp.sum(left, axis=0)
        explicit = jax.typeof(left).sharding.mesh.explicit_axes
        total = jax.lax.dot_general(
            left,
            only_rows(keep, widened(self.right)),
            (((0,), (0,)), ((), ())),
            precision="highest",  # at a lower precision, rounding could exceed the clipping bound
            out_sharding=jax.NamedSharding(jax.typeof(left).sharding.mesh, jax.P()) if explicit else None,
        )
        return total.reshape(shape)


def _column(vector: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.expand_dims(vector, range(1, rows.ndim))


def only_rows(keep: jax.Array, rows: jax.Array) -> jax.Array:
    """`rows` with zeros in place of those that are not in `keep`."""
    return jnp.where(_column(keep, rows), rows, 0)


def _squares(rows: jax.Array) -> jax.Array:
    return jnp.sum(squared_magnitude(widened(rows)), axis=range(1, rows.ndim))


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class PerExample(Maybe):
    """What `backward` puts in a parameter's place.

    It is a `Maybe` that is always present, so `fo.freeze`, `fo.mask` and `fo.zero_grad` see one leaf. Any
    other call that changes it returns a plain `Maybe`, which a private step refuses.
    """

    parts: tuple[Examples, ...]
    shape: tuple[int, ...]

    def __init__(self, parts: Sequence[Examples], shape: tuple[int, ...]) -> None:
        vars(self).update(parts=tuple(parts), shape=shape, present=True)

    @property  # type: ignore[misc]
    def value(self) -> jax.Array:
        """The unclipped gradients, with the examples along the first axis. Padding has zeros."""
        return jnp.concatenate([part.dense(self.shape) for part in self.parts])

    def tree_flatten(self) -> tuple[tuple[Examples, ...], tuple[int, ...]]:
        """The parameter's shape is static."""
        return self.parts, self.shape

    @classmethod
    def tree_unflatten(cls, shape: tuple[int, ...], parts: Sequence[Examples]) -> "PerExample":  # type: ignore[override]
        """Undoes `tree_flatten`."""
        return cls(parts, shape)

    def __repr__(self) -> str:
        return f"PerExample(shape={self.shape}, batches={len(self.parts)})"

    __eq__ = object.__eq__
    __hash__ = object.__hash__
