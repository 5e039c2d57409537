"""Which savings apply."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax

from functional_optim.gradients.autodiff.presence import notes, plans
from functional_optim.gradients.autodiff.savings.shared_buffers import sharing_switch
from functional_optim.jax_compat import requirements

# A saving traces within JAX's own trace of each level of nesting, and so needs more of Python's stack than
# `jax.grad` does. Below this depth there is plenty.
_MAX_DEPTH = 12


class Savings(NamedTuple):
    """The savings that a loss may use. Tests switch them off one by one.

    Attributes:
        rows: A table that is only looked up gets no dense gradient on the way to its `Rows`.
        shared_buffers: Leaves that different branches of a switch use share one gradient buffer.
    """

    rows: bool = True
    shared_buffers: bool = True

    def available(self, rehearse: Callable[["Savings"], None]) -> "Savings":
        """Those for which this JAX has every name, and with which `rehearse` raises nothing."""
        return Savings(
            self.rows and _works(Savings(True, False), requirements.ROWS, rehearse),
            self.shared_buffers and _works(Savings(False, True), requirements.SHARED_BUFFERS, rehearse),
        )

    def within(self, plan: plans.Plan) -> "Savings":
        """Those that can read the backward pass of a plan."""
        return self if plan.depth <= _MAX_DEPTH else Savings(False, False)

    def switch_for(self, step: plans.Step) -> notes.Switch:
        """How to run the branches within a step."""
        is_shallow = all(body.depth < _MAX_DEPTH for body in plans.bodies_of(step))
        return sharing_switch if self.shared_buffers and is_shallow else notes.plain_switch


def _works(saving: Savings, names: tuple[str, ...], rehearse: Callable[[Savings], None]) -> bool:
    try:
        if missing := requirements.missing(names):
            raise AttributeError(f"there is no {missing[0]}")
        rehearse(saving)
    except Exception as error:
        cost = "a table's gradient is dense before it is Rows" if saving.rows else "idle branches write zeros"
        warnings.warn(
            f"functional_optim does not know jax {jax.__version__} ({error}): {cost}. That costs time and "
            "memory, and changes no result.",
            stacklevel=2,
        )
        return False
    return True
