"""A scatter that drops indices outside the array on purpose, and that `checkify` therefore must not see.

`checkify.index_checks` reports such an index whatever the scatter's mode. It does not look into a
`custom_vmap`, which is lowered in place and so adds nothing to the program.

See https://github.com/jax-ml/jax/issues/22806.
"""

from collections.abc import Sequence
from typing import Any, Literal

import jax


def scatter(array: jax.Array, indices: jax.Array, values: Any, how: Literal["set", "add"]) -> jax.Array:
    """`array.at[indices].set(values)`, or `.add`, which ignores negative and too large indices."""

    def plain(array: jax.Array, indices: jax.Array, values: Any) -> jax.Array:
        sharding = jax.typeof(array).sharding  # over explicit mesh axes, JAX must be told that it stays
        keep = {"out_sharding": sharding} if any(sharding.spec) else {}
        return getattr(array.at[indices], how)(values, mode="drop", wrap_negative_indices=False, **keep)

    hidden = jax.custom_batching.custom_vmap(plain)

    @hidden.def_vmap
    def _(size: int, mapped: Sequence[bool], *args: Any) -> tuple[jax.Array, bool]:
        return jax.vmap(plain, [0 if flag else None for flag in mapped])(*args), True

    differentiable = jax.custom_jvp(lambda *args: hidden(*args))  # a custom_vmap cannot be transposed
    differentiable.defjvp(lambda args, tangents: jax.jvp(plain, args, tangents))
    return differentiable(array, indices, values)
