"""Reading a jaxpr into a plan: which values hand a gradient on to which."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from functional_optim.jax_compat.control_flow import control_of
from functional_optim.jax_compat.jaxprs import bind, opened

NO_GRADIENT = 0
"""The number of every value that carries no gradient: literals, integers, booleans, keys and tokens."""

# Result i of these depends, for its gradient, on operand i alone.
_PAIRWISE = {"device_put", "optimization_barrier", "shard_alike", "sort", "psum", "psum_invariant", "pvary"}


class Step(NamedTuple):
    """One equation, over numbered values.

    Attributes:
        kind: Under `"all"`, every operand reaches every result. Under `"pairs"`, each reaches its own.
        operands: The operands; for a branch and a while loop, without those that only decide.
        results: The results.
        bodies: The plans of a call's or a loop's body, or of the branches.
        decides: Whether a branch in here has to be watched at run time.
        consts: How many of a loop's operands come before the carry.
        carry: How many values a loop carries.
        length: A scan's number of iterations.
        reverse: Whether a scan starts at the end.
    """

    kind: Literal["all", "pairs", "call", "branch", "scan", "while"]
    operands: tuple[int, ...]
    results: tuple[int, ...]
    bodies: tuple["Plan", ...] = ()
    decides: bool = False
    consts: int = 0
    carry: int = 0
    length: int = 0
    reverse: bool = False


class Plan(NamedTuple):
    """A jaxpr with one `Step` for each equation. It holds no array, and is hashable by value.

    Attributes:
        inputs: The numbers of the inputs.
        outputs: The numbers of the outputs.
        steps: The equations.
        decides: Whether any step does.
        axes: The named axes, bound around the jaxpr, along which it moves values between devices.
        custom: Whether it has a custom derivative.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    steps: tuple[Step, ...]
    decides: bool
    axes: frozenset[Any]
    custom: bool


_plans: weakref.WeakKeyDictionary[Any, Plan] = weakref.WeakKeyDictionary()


def plan_of(jaxpr: Any) -> Plan:
    """Returns the plan of a jaxpr."""
    jaxpr = opened(jaxpr)
    if jaxpr not in _plans:
        _plans[jaxpr] = _Reader().read(jaxpr)
    return _plans[jaxpr]


def _carries_gradient(atom: Any) -> bool:
    if isinstance(atom, core.Literal) or isinstance(atom.aval, core.AbstractToken):
        return False
    dtype = getattr(atom.aval, "dtype", None)
    return dtype is None or core.primal_dtype_to_tangent_dtype(dtype) != jax.dtypes.float0


def _is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef) and _carries_gradient(atom)


def _collective_axes(eqn: Any) -> Iterator[Any]:
    if not any(map(_carries_gradient, eqn.invars)):
        return
    for names in (eqn.params.get("axes", ()), eqn.params.get("axis_name", ())):
        if names is not None:
            names = names if isinstance(names, tuple | list) else (names,)
            yield from (name for name in names if not jnp.issubdtype(type(name), jnp.integer))


class _Reader:
    """Numbers the values of one jaxpr, and describes its equations."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}
        self.counter = itertools.count(NO_GRADIENT + 1)
        self.axes: set[Any] = set()
        self.custom = False

    def read(self, jaxpr: Any) -> Plan:
        inputs = self.number(jaxpr.invars)
        for eqn in jaxpr.eqns:
            self.axes.update(_collective_axes(eqn))
            self.custom |= eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
            for inner in map(plan_of, core.jaxprs_in_params(eqn.params)):
                self.axes |= inner.axes - eqn.params.get("newly_manual_axes", frozenset())
                self.custom |= inner.custom
        steps = tuple(map(self.step, jaxpr.eqns))
        decides = any(step.decides for step in steps)
        return Plan(inputs, self.number(jaxpr.outvars), steps, decides, frozenset(self.axes), self.custom)

    def number(self, atoms: Sequence[Any]) -> tuple[int, ...]:
        return tuple(
            self.numbers.setdefault(atom, next(self.counter)) if _carries_gradient(atom) else NO_GRADIENT
            for atom in atoms
        )

    def step(self, eqn: Any) -> Step:
        name = eqn.primitive.name
        operands, results = self.number(eqn.invars), self.number(eqn.outvars)
        if refs := self.number([atom for atom in eqn.invars if _is_ref(atom)]):
            return Step("all", operands, results + refs)  # a ref may be written, and so is a result too
        if name == "stop_gradient" or not any(operands) or not any(results):
            return Step("all", (), ())
        if name in _PAIRWISE and len(operands) == len(results):
            return Step("pairs", operands, results)
        if name == "custom_vjp_call":
            return Step("all", tuple(itertools.compress(operands, self.served(eqn))), results)
        found = control_of(eqn)
        if found is None or not isinstance(found[0].length, int):  # a length is symbolic under jax.export
            return Step("all", operands, results)
        control, bodies = found[0], tuple(map(plan_of, found[1]))
        runs = control.kind == "call" or control.length > 0
        decides = control.kind == "branch" or (runs and bodies[0].decides)
        loop = control.consts, control.carry, control.length, control.reverse
        return Step(control.kind, operands[control.first :], results, bodies, decides, *loop)

    def served(self, eqn: Any) -> list[bool]:
        """Which operands of a `custom_vjp` get anything but `None` from its backward rule."""
        probed = [i for i, atom in enumerate(eqn.invars) if _carries_gradient(atom)]
        probed = [i for i in probed if i >= eqn.params["num_consts"]]
        served = [i not in probed for i in range(len(eqn.invars))]

        def note(_: None, cotangents: Sequence[Any]) -> Any:
            for i, cotangent in zip(probed, cotangents, strict=True):
                served[i] = not isinstance(cotangent, SymbolicZero)
            return (None,)

        spy = jax.custom_vjp(lambda values: values)
        spy.defvjp(lambda values: ([value.value for value in values], None), note, symbolic_zeros=True)

        def both_passes(*operands: Any) -> None:
            def call(values: Sequence[Any]) -> list[Any]:
                spied = dict(zip(probed, spy(values), strict=True))
                results = bind(eqn, [spied.get(i, operand) for i, operand in enumerate(operands)])
                return list(itertools.compress(results, map(_carries_gradient, eqn.outvars)))

            results, pull = jax.vjp(call, [operands[i] for i in probed])
            pull(results)

        try:
            jaxpr = jax.make_jaxpr(both_passes)(*(atom.aval for atom in eqn.invars)).jaxpr
        except Exception:  # the rule needs a context that has been left, such as a shard_map's axes
            return [True] * len(served)
        self.axes.update(_axes_within(jaxpr))  # a backward rule may hold a collective of its own
        return served


def _axes_within(jaxpr: Any) -> set[Any]:
    axes: set[Any] = set()
    for eqn in jaxpr.eqns:
        axes.update(_collective_axes(eqn))
        for inner in core.jaxprs_in_params(eqn.params):
            axes |= _axes_within(opened(inner)) - eqn.params.get("newly_manual_axes", frozenset())
    return axes
