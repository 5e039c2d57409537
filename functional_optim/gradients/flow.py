"""Reading a jaxpr into a plan: which values hand a gradient on to which."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core, source_info_util

NO_GRADIENT = 0
"""The number of every value that carries no gradient: literals, integers, booleans, keys and tokens."""

_CALLS = {"jit", "remat2", "shard_map", "call", "closed_call", "eval_jaxpr"}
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


def opened(jaxpr: Any) -> Any:
    """A jaxpr without its constants' values. JAX 0.10 has two types where later versions have one."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def bodies_of(eqn: Any) -> Sequence[Any]:
    """The jaxprs that a call, a scan or a branch runs."""
    params = eqn.params
    return params.get("branches") or [params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]]


@contextlib.contextmanager
def context_of(eqn: Any) -> Iterator[None]:
    """Restores the settings, named scopes and source line under which an equation was traced."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
        yield


def bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Runs one equation."""
    with context_of(eqn):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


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
        name, params = eqn.primitive.name, eqn.params
        operands, results = self.number(eqn.invars), self.number(eqn.outvars)
        if refs := self.number([atom for atom in eqn.invars if _is_ref(atom)]):
            return Step("all", operands, results + refs)  # a ref may be written, and so is a result too
        if name == "stop_gradient" or not any(operands) or not any(results):
            return Step("all", (), ())
        if name in _PAIRWISE and len(operands) == len(results):
            return Step("pairs", operands, results)
        if name == "custom_vjp_call":
            return Step("all", tuple(itertools.compress(operands, self.served(eqn))), results)
        if name == "while":
            body, first = plan_of(params["body_jaxpr"]), params["cond_nconsts"]
            return Step(
                "while", operands[first:], results, (body,), False, params["body_nconsts"], len(results)
            )
        if name not in _CALLS and name not in ("cond", "scan"):
            return Step("all", operands, results)
        bodies = tuple(map(plan_of, bodies_of(eqn)))
        if name == "cond":
            return Step("branch", operands[1:], results, bodies, True)
        if name in _CALLS:
            return Step("call", operands, results, bodies, bodies[0].decides)
        if "num_carry" in params:
            consts, carry = params["num_consts"], params["num_carry"]
        else:
            consts, carry, _ = map(len, params["ft_in"].unpack())
        length = params["length"]
        if not isinstance(length, int):  # a symbolic length, under jax.export
            return Step("all", operands, results)
        decides = bodies[0].decides and length > 0
        return Step("scan", operands, results, bodies, decides, consts, carry, length, params["reverse"])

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
