"""Finding the operands for which a `custom_vjp`'s backward rule returns `None`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from functional_optim.jax_compat.jaxprs import bind, carries_gradient, tangent_type, zeros_of
from functional_optim.jax_compat.mesh_axes import manual_axes
from functional_optim.jax_compat.primitives import bound_axes


class BackwardRule:
    """One use of a backward rule. We observe JAX's own call of the rule, and so need not call it again.

    Attributes:
        watched: The positions of the operands that depend on the parameters.
    """

    def __init__(self, watched: Sequence[int]) -> None:
        self.watched = watched
        self._unserved: frozenset[int] = frozenset()

    def watch(self, operands: Sequence[Any]) -> list[Any]:
        """Passes the operands through an identity whose backward pass notes which of them get `None`."""

        def note(_: None, cotangents: Sequence[Any]) -> Any:
            passed = [None if isinstance(each, SymbolicZero) else each for each in cotangents]
            self._unserved = frozenset(i for i, ct in zip(self.watched, passed, strict=True) if ct is None)
            return (passed,)

        spy = jax.custom_vjp(lambda values: values)
        spy.defvjp(lambda values: ([value.value for value in values], None), note, symbolic_zeros=True)
        spied = dict(zip(self.watched, spy([operands[i] for i in self.watched]), strict=True))
        return [spied.get(i, operand) for i, operand in enumerate(operands)]

    def unserved(self) -> frozenset[int]:
        """The operands that got `None`. It is known once the backward pass has run."""
        return self._unserved


class StagedRule(BackwardRule):
    """A rule in a jaxpr, whose backward pass JAX may have cached. So we trace it again to watch it."""

    def __init__(self, watched: Sequence[int], eqn: Any) -> None:
        super().__init__(watched)
        self.eqn, self.traced = eqn, False

    def unserved(self) -> frozenset[int]:
        """The operands that get `None`. Ask only if the loss depends on the rule's results."""
        if not self.traced and bound_axes(self.eqn) <= set(manual_axes()):
            try:
                jax.make_jaxpr(self._both_passes)(*(atom.aval for atom in self.eqn.invars))
            # JAX never needed the rule, as when its input has gone through `round`.
            except NotImplementedError:
                self._unserved = frozenset()
            self.traced = True
        return self._unserved

    def _both_passes(self, *operands: Any) -> None:
        def call(*values: Any) -> list[Any]:
            given = dict(enumerate(operands)) | dict(zip(self.watched, values, strict=True))
            results = bind(self.eqn, self.watch(list(given.values())))
            return [result for result in results if carries_gradient(jax.typeof(result))]

        results, pull = jax.vjp(call, *(operands[i] for i in self.watched))
        pull([zeros_of(tangent_type(result)) for result in results])
