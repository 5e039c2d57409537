"""Adding each layer's gradient to its sum inside the backward scan, as PyTorch adds to `.grad`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functional_optim.base.sharding import has_automatic_axes
from functional_optim.gradients.addition import add
from functional_optim.gradients.autodiff.savings.consumers import Consumer, Part
from functional_optim.gradients.autodiff.traced_pass import TracedPass
from functional_optim.gradients.leaves import Gradient, Maybe, check_gradient, is_sparse, map_values, value_of
from functional_optim.gradients.slices import either
from functional_optim.jax_compat.mesh_axes import behind_barrier

_LARGE = 1 << 20


def added_in_place(
    traced: TracedPass, sums: Mapping[str, Any], weight: ArrayLike | None
) -> tuple[dict[str, Gradient], dict[str, Gradient]]:
    """Runs a backward pass. Returns the `sums` that it could add to, and the gradients that remain to add."""
    held, remarks = {}, {}
    for path, stream in traced.streams.items():
        if isinstance(stream, str):
            remarks[path] = stream
        elif sums.get(path) is None or is_sparse(sums[path]):
            remarks[path] = "backward got no array to add it to"
        elif np.shape(value_of(sums[path])) == traced.type_of(path).shape:  # or `accumulate` will raise
            check_gradient(sums[path], None, path)
            held[path] = jnp.asarray(value_of(sums[path]))

    def take(held: dict[str, jax.Array], parts: dict[str, Part]) -> dict[str, jax.Array]:
        after = {}
        for path, (new, window) in parts.items():
            if held[path].size >= _LARGE and has_automatic_axes(new):
                # XLA would move a sum over devices to after the scan, and keep a second stack for its terms.
                new = map_values(behind_barrier, new)
            old: Gradient = window.of(held[path])
            if isinstance(sums[path], Maybe):
                old = Maybe(value_of(old), window.of_flag(jnp.asarray(sums[path].present)))
            after[path] = window.written(held[path], value_of(add(old, new, weight, path)))
        return after

    remaining, totals = traced.run(Consumer(held, take), remarks)
    for path, total in totals.items():
        if isinstance(sums[path], Maybe):
            totals[path] = Maybe(total, either(sums[path].present, traced.flags[path]))
    return totals, remaining
