"""Running a jaxpr so that each of its values can be seen.

Its loops and branches are followed in Python. Each stretch between them is compiled as one function that
returns all its values, which is several times faster than compiling every primitive by itself.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.jax_compat.control_flow import Control, control_of, inlined_body, rerun
from functional_optim.jax_compat.interception import Operation, intercepted
from functional_optim.jax_compat.jaxprs import (
    Excerpt,
    bind,
    constants_within,
    equations,
    evaluate,
    has_floats,
    holds,
    inner_jaxprs,
    is_float_array,
    is_literal,
    is_number_added,
    needed_inputs,
    opened,
)
from functional_optim.jax_compat.sharded_values import floats_in, run_and_see, sums_in


def _is_half(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def has_half_precision(jaxpr: Any) -> bool:
    """Whether any equation has a result that is narrower than float32."""
    results = (var for eqn in equations(jaxpr) for var in eqn.outvars)
    return any(_is_half(getattr(var.aval, "dtype", None)) for var in results)


def _is_straight(eqn: Any) -> bool:
    """Whether an equation hides no float in a loop, a branch or a `shard_map`, and has no effect."""
    if eqn.effects:
        return False
    if (body := inlined_body(eqn)) is not None:
        return all(map(_is_straight, opened(body).eqns))
    control, bodies = control_of(eqn) or (None, ())
    if control is None or control.by_platform or not any(map(has_floats, bodies)):
        return True
    return control.kind == "call" and not control.manual_axes


class _Computed(NamedTuple):
    """The values of a stretch's outputs, every float on the way, and the operands where a number is added."""

    results: list[Any]
    floats: list[Any]
    sums: list[list[Any]]


class _Stretch:
    """Straight equations, compiled as one function `run` of the values of `inputs`.

    Its `outputs` are the variables that the rest of the jaxpr reads. The fewer arrays a function returns, the
    sooner XLA has compiled it.
    """

    def __init__(self, eqns: list[Any], body: Any, widen: bool, keeps_floats: bool, keeps_sums: bool) -> None:
        inside = set(map(id, eqns))
        read_outside = set(map(id, body.outvars))
        for eqn in body.eqns:
            if id(eqn) not in inside:
                read_outside.update(map(id, eqn.invars))
        made_here = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
        self.outputs = [var for var in made_here if id(var) in read_outside]
        atoms = [atom for eqn in eqns for atom in eqn.invars if not is_literal(atom)]
        self.inputs = list(dict.fromkeys(atom for atom in atoms if atom not in made_here))

        def run(*inputs: Any) -> _Computed:
            floats: list[Any] = []
            sums: list[list[Any]] = []

            def equation(eqn: Any, operands: list[Any]) -> Sequence[Any]:
                if (body := inlined_body(eqn)) is not None:
                    return evaluate(body, operands, equation)
                results = _widened(eqn, operands) if widen else bind(eqn, operands)
                if keeps_floats:
                    floats.extend(filter(is_float_array, results))
                if keeps_sums and is_number_added(eqn, operands):
                    sums.append(operands)
                return results

            results = evaluate(Excerpt((), (), self.inputs, eqns, self.outputs), inputs, equation)
            return _Computed(results, floats, sums)

        self.run = jax.jit(run)


def _is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


class Stepper:
    """Evaluates jaxprs on concrete values.

    Args:
        see: Is called with each floating-point input and result. After a scan it also gets the stack of what
            each equation gave in all the iterations.
        widen: Whether to compute in float32 where the jaxpr has a narrower dtype.
        see_sum: Is called with the two operands wherever one number is added to floats.

    Attributes:
        is_partly_blind: Whether a `shard_map` had products inside a `while_loop`, whose values stay there.
    """

    def __init__(
        self,
        see: Callable[[np.ndarray], object] | None = None,
        widen: bool = False,
        see_sum: Callable[[np.ndarray, np.ndarray], object] | None = None,
    ) -> None:
        self._see, self._widen, self._see_sum = see, widen, see_sum
        self._parts: dict[Any, list[Any]] = {}
        self._shard_maps: dict[int, Callable[..., Any]] = {}
        self.is_partly_blind = False
        self._scans: list[dict[Any, list[np.ndarray]]] = []

    def run(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        """Returns the jaxpr's outputs."""
        for value in (*getattr(jaxpr, "consts", ()), *inputs):
            self.show(value)
        return self._evaluate(jaxpr, inputs)

    def _parts_of(self, body: Any) -> list[Any]:
        """A jaxpr's stretches, and the equations between them."""
        if body not in self._parts:
            self._parts[body] = []
            for is_straight, group in itertools.groupby(body.eqns, _is_straight):
                eqns = list(group)
                if is_straight:
                    stretch = _Stretch(
                        eqns, body, self._widen, self._see is not None, self._see_sum is not None
                    )
                    self._parts[body].append(stretch)
                else:
                    self._parts[body] += eqns
        return self._parts[body]

    def _evaluate(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        body = opened(jaxpr)
        values = dict(
            zip((*body.constvars, *body.invars), (*getattr(jaxpr, "consts", ()), *inputs), strict=True)
        )

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if is_literal(atom) else values[atom] for atom in atoms]

        for part in self._parts_of(body):
            if isinstance(part, _Stretch):
                computed = part.run(*read(part.inputs))
                outputs, results, shown = part.outputs, computed.results, computed.floats
                for operands in computed.sums:
                    self.show_sum(operands)
            else:
                outputs, operands = part.outvars, read(part.invars)
                results = self.inside(part, operands)
                results = shown = bind(part, operands) if results is None else results
            values.update(zip(outputs, results, strict=True))
            for place, value in enumerate(shown):
                self.show(value, (id(part), place))
        return read(body.outvars)

    def show(self, value: Any, site: Any = None) -> None:
        """Passes a value to `see`. `site` says where in the jaxpr it arose."""
        if self._see is None or not is_float_array(value):
            return
        array = np.array(value)
        self._see(array)
        if self._scans and site is not None:
            self._scans[-1][site].append(array)

    def show_sum(self, operands: Sequence[Any]) -> None:
        """Passes the operands of an addition to `see_sum`."""
        if self._see_sum is not None:
            first, second = operands
            self._see_sum(np.asarray(first), np.asarray(second))

    def inside(self, eqn: Any, operands: Sequence[Any]) -> list[Any] | None:
        """Steps through an equation's own jaxprs. Returns `None` for one that is better run whole."""
        if (body := inlined_body(eqn)) is not None:
            return self._evaluate(body, operands)
        control, bodies = control_of(eqn) or (None, ())
        if control is not None and control.manual_axes:
            return self._shard_map(eqn, control, operands)
        if control is None or control.kind == "call" or control.by_platform:
            return None
        if control.kind == "branch":
            return self._evaluate(bodies[int(operands[0])], operands[1:])
        if control.kind == "while":
            return self._while(control, eqn.params["cond_jaxpr"], bodies[0], operands)
        return self._scan(control, bodies[0], operands) if control.length else None

    def _shard_map(self, eqn: Any, control: Control, operands: Sequence[Any]) -> list[Any]:
        if self._see is None and self._see_sum is None:
            return _widened(eqn, operands) if self._widen else bind(eqn, operands)
        if id(eqn) not in self._shard_maps:
            self._shard_maps[id(eqn)] = jax.jit(functools.partial(run_and_see, eqn))
            self.is_partly_blind |= holds(eqn.params["jaxpr"], _is_loop_of_products)
        results, seen = self._shard_maps[id(eqn)](operands)
        for place, value in enumerate(floats_in(seen, control)):
            self.show(value, (id(eqn), "inside", place))
        for addends in sums_in(seen):
            self.show_sum(addends)
        return results

    def _while(self, control: Control, condition: Any, body: Any, operands: Sequence[Any]) -> list[Any]:
        start = control.first + control.consts
        consts, carry = operands[control.first : start], list(operands[start:])
        while self._evaluate(condition, [*operands[: control.first], *carry])[0]:
            carry = self._evaluate(body, [*consts, *carry])
        return carry

    def _scan(self, control: Control, body: Any, operands: Sequence[Any]) -> list[Any]:
        start, end = control.consts, control.consts + control.carry
        consts, carry = operands[:start], list(operands[start:end])
        stacks = [stack if _is_key(stack) else np.asarray(stack) for stack in operands[end:]]
        direction = -1 if control.reverse else 1
        outputs = []
        self._scans.append(collections.defaultdict(list))
        for index in range(control.length)[::direction]:
            slices = [stack[index] for stack in stacks]
            for value in slices:
                self.show(value)
            results = self._evaluate(body, [*consts, *carry, *slices])
            carry = results[: control.carry]
            outputs.append(results[control.carry :])
        for site, values in self._scans.pop().items():
            if len({value.shape for value in values}) == 1:
                self.show(np.stack(values), site)
        return [*carry, *map(_stacked, zip(*outputs[::direction], strict=True))]


def _is_loop_of_products(eqn: Any) -> bool:
    if eqn.primitive.name != "while":
        return False
    products = ("dot_general", "conv_general_dilated")
    return holds(eqn.params["body_jaxpr"], lambda inner: inner.primitive.name in products)


def _stacked(values: Sequence[Any]) -> Any:
    return jnp.stack(values) if isinstance(values[0], jax.Array) and _is_key(values[0]) else np.stack(values)


def _widened(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Runs an equation in float32. One with a jaxpr of its own, or that reads bits, keeps its dtypes."""
    is_fixed = bool(inner_jaxprs(eqn)) or eqn.primitive.name == "bitcast_convert_type"
    cast = []
    for atom, operand in zip(eqn.invars, operands, strict=True):
        if _is_half(dtype := getattr(atom.aval, "dtype", None)):
            operand = jnp.asarray(operand, dtype if is_fixed else np.float32)
        cast.append(operand)
    if is_fixed:
        return bind(eqn, cast)
    params = {name: np.dtype(np.float32) if _is_half(value) else value for name, value in eqn.params.items()}
    return bind(eqn.replace(params=params), cast)


def up_to_first_output(jaxpr: Any) -> Excerpt:
    """A jaxpr that stops at its first output. Of a loss and its gradients, that is the forward pass."""
    body = opened(jaxpr)
    first = body.outvars[0]
    end = 0
    for place, eqn in enumerate(body.eqns):
        if any(var is first for var in eqn.outvars):
            end = place + 1
    return Excerpt(body.constvars, jaxpr.consts, body.invars, body.eqns[:end], [first])


def values_read(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """The inputs and constants that a jaxpr computes with. Handing an input back does not read it."""
    body = opened(jaxpr)
    computed = {id(var) for eqn in body.eqns for var in eqn.outvars}
    needed = needed_inputs(jaxpr, [id(atom) in computed for atom in body.outvars])
    read = [value for value, is_needed in zip(inputs, needed, strict=True) if is_needed]
    constants = (constant for eqn in body.eqns for constant in constants_within(eqn))
    return [*read, *getattr(jaxpr, "consts", ()), *constants]


class Watcher:
    """Looks into the JAX calls that ordinary Python code makes, whether they are jitted or not.

    Attributes:
        stepper: If it is set, the calls are run by it.
        read: If it is set, it is called with each array that a call computes with.
    """

    def __init__(self) -> None:
        self.stepper: Stepper | None = None
        self.read: Callable[[Any], object] | None = None

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to run that code."""
        return intercepted(self)

    def operation(self, operation: Operation, operands: Sequence[Any], run: Callable[..., Any]) -> list[Any]:
        """See `Observer`."""
        if any(isinstance(operand, jax.core.Tracer) for operand in operands):
            return run(operands)
        if self.read is not None:
            is_jit = operation.primitive.name == "jit"
            for value in values_read(operation.params["jaxpr"], operands) if is_jit else operands:
                self.read(value)
        if self.stepper is None:
            return run(operands)
        for operand in operands:
            self.stepper.show(operand)
        if is_number_added(operation, operands):
            self.stepper.show_sum(operands)
        results = self.stepper.inside(operation, operands)
        results = run(operands) if results is None else list(map(_as_jax, results))
        for result in results:
            self.stepper.show(result)
        return results

    def alias(self, values: Sequence[Any], copies: Sequence[Any]) -> None:
        """See `Observer`."""

    def shard_map(self, control: Control, body: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
        """See `Observer`."""
        if self.read is not None:
            for operand in operands:
                self.read(operand)

        def run(*arrays: Any) -> list[Any]:
            return rerun(control, lambda *blocks: (body(*blocks), None), arrays)[0]

        if self.stepper is None or any(isinstance(operand, jax.core.Tracer) for operand in operands):
            return run(*operands)
        return list(map(_as_jax, self.stepper.run(jax.make_jaxpr(run)(*operands), operands)))


def _as_jax(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else jax.device_put(value)


@contextlib.contextmanager
def callbacks_allowed_in_remat() -> Iterator[None]:
    """Makes `jax.checkpoint` a plain call where its function has effects, which JAX cannot differentiate."""
    from jax.extend.core import primitives

    remat = primitives.remat_p
    usual = remat.bind

    def inlined(*operands: Any, **params: Any) -> Any:
        jaxpr = params["jaxpr"]
        if not any(type(effect).__name__ == "OrderedIOEffect" for effect in jaxpr.effects):
            return usual(*operands, **params)
        return evaluate(jaxpr, operands)

    with mock.patch.object(remat, "bind", inlined):
        yield
