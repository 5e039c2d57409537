"""Finding the operands for which a custom backward rule returns `None`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from functional_optim.jax_compat.rules import mesh_of, trace_both_passes, with_replaced


class BackwardRule:
    """One use of a backward rule by `eqn`, whose operands at `watched` depend on the parameters.

    Attributes:
        answer: The operands that get `None`, once that is known.
    """

    def __init__(self, eqn: Any, watched: Sequence[int]) -> None:
        self._eqn, self._mesh, self._watched = eqn, mesh_of(eqn), watched
        self.answer: frozenset[int] | None = None

    def watch(self, operands: Sequence[Any]) -> list[Any]:
        """Passes the operands through an identity whose backward pass notes which of them get `None`.

        That observes JAX's own call of the rule. A rule that logs, or that reads concrete values outside
        `jit`, could not be called a second time.
        """

        def note(_: None, cotangents: Sequence[Any]) -> Any:
            passed = [None if isinstance(each, SymbolicZero) else each for each in cotangents]
            self.answer = frozenset(i for i, ct in zip(self._watched, passed, strict=True) if ct is None)
            return (passed,)

        spy = jax.custom_vjp(lambda values: values)
        spy.defvjp(lambda values: ([value.value for value in values], None), note, symbolic_zeros=True)
        return with_replaced(operands, self._watched, spy([operands[i] for i in self._watched]))

    def unserved(self) -> frozenset[int]:
        """The operands that get `None`. Ask after the backward pass, and only if the loss reaches the rule.

        The rule is traced here if it was not observed: if it is in a jaxpr, whose backward pass JAX may have
        cached, or if JAX left it out because its result went through a function such as `round`.
        """
        if self.answer is None:
            # Had JAX needed a rule that fails, it would have raised by now. Such a rule serves everything.
            with contextlib.suppress(Exception):
                trace_both_passes(self._eqn, self._mesh, self._watched, self.watch)
            self.answer = self.answer or frozenset()
        return self.answer
