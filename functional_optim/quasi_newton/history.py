"""The latest steps and changes of the gradient, and the search direction that follows from them.

The direction is that of Nocedal's two loops, https://doi.org/10.1090/S0025-5718-1980-0572855-7.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_LEAST_CURVATURE = 1e-10


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """The inner product, at full precision on any device."""
    return jnp.dot(a, b, precision="highest")


class History(NamedTuple):
    """torch's lists of these names, as ring buffers: pair number k is in row `k % history_size`.

    Attributes:
        old_dirs: The changes of the gradient.
        old_stps: The steps that brought them about.
        ro: One over the inner product of each pair.
        H_diag: The first estimate of the inverse Hessian, as a multiple of the identity.
        pairs: How many pairs have been stored so far, overwritten ones included.
    """

    old_dirs: jax.Array
    old_stps: jax.Array
    ro: jax.Array
    H_diag: jax.Array
    pairs: jax.Array

    @classmethod
    def empty(cls, rows: int, size: int, dtype: np.dtype) -> "History":
        """A history with room for `rows` pairs of vectors of `size`."""
        changes, steps = (jnp.zeros((rows, size), dtype) for _ in range(2))
        return cls(changes, steps, jnp.zeros(rows, dtype), jnp.ones((), dtype), jnp.zeros((), jnp.int32))

    def with_pair(self, change: jax.Array, step: jax.Array) -> "History":
        """Stores a pair in place of the oldest, unless the loss did not curve upwards along the step."""
        curvature, row = dot(change, step), self.pairs % len(self.ro)
        kept = curvature > _LEAST_CURVATURE

        def written(rows: jax.Array, new: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_index_in_dim(rows, jnp.where(kept, new, rows[row]), row, 0)

        return History(
            written(self.old_dirs, change),
            written(self.old_stps, step),
            written(self.ro, 1 / jnp.where(kept, curvature, 1)),
            jnp.where(kept, curvature / jnp.where(kept, dot(change, change), 1), self.H_diag),
            jnp.where(kept, self.pairs + 1, self.pairs),
        )

    def direction(self, grad: jax.Array) -> jax.Array:
        """The estimate of the inverse Hessian times `-grad`, by the two-loop recursion."""
        rows = len(self.ro)
        held = jnp.minimum(self.pairs, rows)

        def newest_first(age: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            vector, shares = carry
            row = (self.pairs - 1 - age) % rows
            share = dot(self.old_stps[row], vector) * self.ro[row]
            return vector - share * self.old_dirs[row], shares.at[row].set(share)

        def oldest_first(place: jax.Array, vector: jax.Array) -> jax.Array:
            row = (self.pairs - held + place) % rows
            correction = shares[row] - dot(self.old_dirs[row], vector) * self.ro[row]
            return vector + correction * self.old_stps[row]

        # `0 * held` has the bound's type, which a Python 0 lacks under x64 and inside `shard_map`.
        vector, shares = jax.lax.fori_loop(0 * held, held, newest_first, (-grad, jnp.zeros_like(self.ro)))
        return jax.lax.fori_loop(0 * held, held, oldest_first, vector * self.H_diag)
