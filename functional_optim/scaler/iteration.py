"""A scaler's state between the calls of one iteration: which gradients are unscaled, and which overflowed."""

from collections.abc import Container
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.messages import listing
from functional_optim.base.paths import Flat
from functional_optim.base.types import Shape
from functional_optim.gradients.leaves import Gradient, is_sparse, value_of

Leaf: TypeAlias = tuple[str, Shape | None]
"""A gradient's path and shape, by which a step recognises it. `Rows` have no shape."""


class Unscaled(NamedTuple):
    """A call of `unscale`: the gradients that it got, as the keys of a dict, and whether all were finite."""

    leaves: dict[Leaf, None]
    finite: jax.Array

    def fits(self, params: Flat) -> bool:
        """Whether those could be the gradients of `params`."""
        known = params.by_path()
        return all(path in known and shape in (None, np.shape(known[path])) for path, shape in self.leaves)

    def check_none_frozen(self, frozen: Container[str]) -> None:
        """Raises for a gradient that PyTorch would not have, and that could overflow or count in a norm."""
        paths = [path for path, _ in self.leaves if path in frozen]
        if paths:
            raise ValueError(
                f"unscale got gradients at {listing(paths)}, which the optimizer has frozen; expected None "
                "there, since their overflow must not skip the step. Give fo.grad the same frozen=."
            )


class Midway(NamedTuple):
    """A `ScalerState` between the calls of one iteration. Signatures call it a `ScalerState` too.

    Its structure is known while tracing, and records which calls have been made.

    Attributes:
        clean: Whether the optimizers that have stepped saw only finite gradients. `None` before the first.
        unscaled: The calls of `unscale` whose gradients no step has taken yet.
        taken: The other calls of `unscale`.
    """

    scale: jax.Array
    growth_tracker: jax.Array
    clean: jax.Array | None = None
    unscaled: tuple[Unscaled, ...] = ()
    taken: tuple[Unscaled, ...] = ()

    def with_unscaled(self, new: Unscaled) -> "Midway":
        """Records a call of `unscale`. Raises if a step could mistake its gradients for an earlier call's."""
        for earlier in self.unscaled:
            if new.leaves.keys() <= earlier.leaves.keys() or earlier.leaves.keys() <= new.leaves.keys():
                raise RuntimeError(
                    "unscale was already called on this scaler_state; expected step next. If two optimizers "
                    "have parameters of the same names and shapes, step each right after its unscale."
                )
        return self._replace(unscaled=(*self.unscaled, new))

    def take(self, params: Flat, is_last: bool) -> tuple[Unscaled | None, "Midway"]:
        """Finds the call of `unscale` that got the gradients of `params`, and marks it as taken."""
        fitting = [record for record in self.unscaled if record.fits(params)]
        is_only_step = is_last and self.clean is None
        if is_only_step and len(self.unscaled) == 1:  # the caller may have rearranged the tree since
            fitting = list(self.unscaled)
        if not fitting and any(record.leaves and record.fits(params) for record in self.taken):
            raise ValueError(
                "unscale was called for one of two optimizers whose parameters have the same names and "
                f"shapes, {listing(params.paths)}; expected it for both or for neither, each before its step."
            )
        best_fit = max(fitting, key=lambda record: len(record.leaves), default=None)
        others = tuple(record for record in self.unscaled if record is not best_fit)
        if is_last and others:
            raise ValueError(
                f"unscale got gradients at {listing(path for path, _ in others[0].leaves)} that no step has "
                "taken; expected a call of unscale for each optimizer, with just its gradients, and "
                "update=False in all steps but the last."
            )
        return best_fit, self._replace(
            unscaled=others, taken=self.taken if best_fit is None else (*self.taken, best_fit)
        )

    def after_step(self, finite: jax.Array) -> "Midway":
        """Records whether a step's gradients were finite."""
        return self._replace(clean=finite if self.clean is None else jnp.logical_and(self.clean, finite))


def leaf_of(path: str, grad: Gradient) -> Leaf:
    """How a gradient that is not `None` is recorded."""
    return path, None if is_sparse(grad) else np.shape(value_of(grad))
