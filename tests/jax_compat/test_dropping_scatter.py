"""What hiding a scatter from checkify assumes of JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from functional_optim.jax_compat.dropping_scatter import scatter

INDICES = np.array([-1, 1, 3])


def test_checkify_does_not_see_the_dropped_indices():
    checked = checkify.checkify(lambda x: scatter(x, INDICES, x + 1, "add"), checkify.index_checks)
    error, found = checked(jnp.ones(3))
    assert (error.get(), found.tolist()) == (None, [1, 3, 1])


def test_it_is_batched_and_differentiated_as_a_scatter():
    slope = jax.grad(lambda x, indices: scatter(x, indices, 3 * x, "set").sum())
    assert jax.vmap(slope, (None, 0))(jnp.ones(3), np.stack([INDICES, INDICES - 1])).tolist() == [
        [1, 3, 1],
        [0, 4, 3],
    ]
