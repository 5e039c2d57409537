"""Running a backward pass, and finding on the way which of its results are mostly zeros.

Every equation runs as it is. Beside its result goes a second description, the result's terms, whose sum it
is. When the caller uses the terms, the dense result is dead code.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from functional_optim.jax_compat import transposes
from functional_optim.jax_compat.control_flow import Control, control_of, rerun
from functional_optim.jax_compat.jaxprs import bind, context_of, evaluate
from functional_optim.jax_compat.mesh_axes import is_uniform
from functional_optim.jax_compat.primitives import zeros_unless_taken


class Shared(NamedTuple):
    """`value` if a branch was `taken`, and zeros otherwise. Other gradients may have the same `value`."""

    value: Any
    taken: Any


Terms: TypeAlias = tuple[Shared, ...] | None
"""What an array is the sum of. Zeros have no terms, and `None` says that nothing is known."""


class Described(NamedTuple):
    """An array and its terms."""

    dense: Any
    terms: Terms

    @property
    def shared(self) -> Shared | None:
        """The array's only term, if it has one and that is shared."""
        return self.terms[0] if self.terms and len(self.terms) == 1 else None


def described(jaxpr: Any, *inputs: Any) -> list[Described]:
    """Returns the outputs of a jaxpr, with their terms."""
    return _Interpreter().run(jaxpr, inputs)


def _wrapped(value: Any) -> Described:
    return value if isinstance(value, Described) else Described(value, None)


class _Interpreter:
    def __init__(self) -> None:
        self.views: dict[Any, tuple[Any, Any]] = {}

    def run(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Described]:
        return list(map(_wrapped, evaluate(jaxpr, inputs, self.equation)))

    def equation(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        operands = list(map(_wrapped, operands))
        dense = [operand.dense for operand in operands]
        if meaning := transposes.meaning_of(eqn):
            return [Described(bind(eqn, dense)[0], getattr(self, meaning)(eqn, *operands))]
        found = control_of(eqn)
        if found and found[0].kind == "call" and transposes.holds_mask(eqn):
            with context_of(eqn):
                return self.call(found[0], found[1][0], dense)
        return bind(eqn, dense)

    def zeros(self, eqn: Any, zero: Described) -> Terms:
        return ()

    def sum(self, eqn: Any, first: Described, second: Described) -> Terms:
        return None if first.terms is None or second.terms is None else first.terms + second.terms

    def mask(self, eqn: Any, taken: Described, value: Described) -> Terms:
        return (Shared(value.dense, taken.dense),)

    def view(self, eqn: Any, operand: Described) -> Terms:
        if not (shared := operand.shared):
            return () if operand.terms == () else None
        key = (id(shared.value), eqn.primitive, tuple(eqn.params.items()))
        if key not in self.views:  # gradients that shared a value share its view
            self.views[key] = shared.value, bind(eqn, [shared.value])[0]
        return (Shared(self.views[key][1], shared.taken),)

    def all_reduce(self, eqn: Any, operand: Described) -> Terms:
        if operand.shared and not is_uniform(operand.shared.taken, transposes.reduced_axes(eqn)):
            return None
        return self.view(eqn, operand)

    def call(self, control: Control, body: Any, operands: Sequence[Any]) -> list[Described]:
        """Returns shared values from the body in place of their masked copies, and masks them outside."""
        first: dict[int, int] = {}  # for a shared result, the first one with the same value
        zeros: set[int] = set()

        def run(*inputs: Any) -> tuple[list[Any], Any]:
            results, taken, seen = [], {}, {}  # type: ignore[var-annotated]
            for i, result in enumerate(self.run(body, inputs)):
                if (shared := result.shared) and is_uniform(shared.taken, control.manual_axes):
                    first[i], taken[i] = seen.setdefault(id(shared.value), i), shared.taken
                elif result.terms == ():
                    zeros.add(i)
                results.append(result.shared.value if i in taken else result.dense)
            return results, taken

        results, taken = rerun(control, run, operands)
        found = [Described(result, () if i in zeros else None) for i, result in enumerate(results)]
        for i, flag in taken.items():
            shared = Shared(results[i if control.manual_axes else first[i]], flag.any())
            found[i] = Described(zeros_unless_taken(shared.taken, shared.value), (shared,))
        return found
