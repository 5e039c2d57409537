"""Noticing where the search for a module cannot see: it gets no value from inside a `shard_map`."""

from collections.abc import Iterable, Sequence
from typing import Any

from functional_optim.base.types import Shape
from functional_optim.jax_compat.control_flow import control_of
from functional_optim.jax_compat.jaxprs import equations, inner_jaxprs
from functional_optim.jax_compat.stepping import Stepper


class WaryStepper(Stepper):
    """A `Stepper` that also keeps the shapes of what enters a `shard_map`."""

    _hidden: frozenset[Shape] = frozenset()

    def run(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        """See `Stepper`."""
        self._look_into(jaxpr)
        return super().run(jaxpr, inputs)

    def inside(self, eqn: Any, operands: Sequence[Any]) -> list[Any] | None:
        """See `Stepper`."""
        for jaxpr in inner_jaxprs(eqn):
            self._look_into(jaxpr)
        return super().inside(eqn, operands)

    def _look_into(self, jaxpr: Any) -> None:
        for eqn in equations(jaxpr):
            control, _ = control_of(eqn) or (None, ())
            if control is not None and control.manual_axes:
                self._hidden |= {atom.aval.shape for atom in eqn.invars}

    def hides_a_layer(self, weights: Iterable[Shape]) -> bool:
        """Whether a matrix of one of these shapes has entered one, perhaps transposed or stacked.

        One that gets no weights, such as a sum of gradients or attention's core, has no layer inside it.
        """
        matrices = [sorted(shape) for shape in weights if len(shape) > 1]
        return any(sorted(hidden[-len(matrix) :]) == matrix for matrix in matrices for hidden in self._hidden)
