"""The back end for XLA on a CPU."""

from collections.abc import Callable

import jax

from functional_optim.backends.interface import Leaf, Place, Updated
from functional_optim.backends.portable import Portable


class Cpu(Portable):
    """Skips an absent leaf with a branch, which a CPU takes in place. A select would copy the state."""

    def guarded(
        self, place: Place, go: jax.Array, take: Callable[[Leaf], Updated], leaf: Leaf, old: Updated
    ) -> Updated:
        if place.stack.axes:
            return super().guarded(place, go, take, leaf, old)
        return jax.lax.cond(go, lambda: take(leaf), lambda: old)
