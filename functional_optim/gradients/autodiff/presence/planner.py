"""Building a plan from equations, whether they are intercepted one by one or stand in a jaxpr."""

import dataclasses
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax

from functional_optim.gradients.autodiff.presence import plans
from functional_optim.gradients.autodiff.presence.custom_rules import BackwardRule
from functional_optim.gradients.autodiff.presence.operations import plain_step
from functional_optim.gradients.autodiff.presence.plans import (
    FOLLOWED,
    IDLE,
    NO_GRADIENT,
    PLAIN,
    Kind,
    Made,
    Plan,
    Step,
    Value,
)
from functional_optim.jax_compat import lookups, primitives, rules
from functional_optim.jax_compat.control_flow import Control, control_of
from functional_optim.jax_compat.gates import branch_tested
from functional_optim.jax_compat.jaxprs import carries_gradient, is_literal, opened
from functional_optim.jax_compat.nesting import Work
from functional_optim.jax_compat.primitives import is_ref, role_of

Inputs: TypeAlias = tuple[Kind | None, ...]
"""For each input of a body, `None` unless it depends on the parameters."""


class Planner:
    """The steps so far. Values are known by keys that the caller chooses.

    An equation is added in two moves, since the tape runs it in between: `begin`, and then `end`.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._values: dict[Hashable, Value] = {}
        self._numbered: dict[int, Value] = {}
        self._switches: dict[Hashable, int] = {}

    def known(self, key: Hashable) -> Value:
        """What is known of the value at `key`."""
        return self._values.get(key, Value())

    def follow(self, key: Hashable, kind: Kind = PLAIN, source: int = NO_GRADIENT) -> int:
        """Returns the number of a value that depends on the parameters, and gives it one if it has none."""
        if not self.known(key).number:
            number = len(self._numbered) + 1
            self._values[key] = self._numbered[number] = Value(number, kind, source or number)
        return self._values[key].number

    def numbered(self, number: int) -> Value:
        """What is known of the value that has `number`."""
        return self._numbered[number]

    def alias(self, key: Hashable, other: Hashable) -> None:
        """Lets `other` stand for the value at `key`."""
        if key in self._values:
            self._values[other] = self._values[key]

    def begin(self, eqn: Any, keys: Sequence[Hashable], operands: Sequence[Any] = ()) -> Work[Step | None]:
        """The step, still without results, of an equation that has a body or a custom rule."""
        for key, atom in zip(keys, eqn.invars, strict=True):
            if is_ref(atom.aval):  # a parameter may be written to it later
                self.follow(key)
        values = list(map(self.known, keys))
        moving = [i for i, value in enumerate(values) if value.number]
        if not moving or lookups.lookup_kind(eqn) == "empty" or primitives.is_copysign(eqn):
            return None
        if control_flow := control_of(eqn):
            return (yield _control_step(eqn, *control_flow, values))
        role = role_of(eqn)
        numbers = tuple(value.number for value in values)
        if role in ("jvp", "wrapper") and not any(is_ref(atom.aval) for atom in eqn.invars):
            return (yield _stand_in_step(eqn, values, moving, operands))
        if role == "vjp":
            return plans.Rule(operands=numbers, rule=BackwardRule(eqn, moving), is_collective=True)
        return None

    def end(
        self, eqn: Any, keys: Sequence[Hashable], begun: Step | None, results: dict[Hashable, Any]
    ) -> Step:
        """Adds and returns an equation's step. `results` has the types of its results under their keys."""
        values, types = list(map(self.known, keys)), list(results.values())
        refs = [value.number for value, atom in zip(values, eqn.invars, strict=True) if is_ref(atom.aval)]
        if isinstance(begun, plans.StandIn) and len(begun.bodies[0].kinds) != len(types):
            begun = Step(operands=tuple(value.number for value in values))  # its jaxpr was not its body
        if begun is None:
            step, facts = self._predicate(eqn, keys, types) or plain_step(eqn, values, types)
        else:
            step, facts = begun, _result_facts(begun, types)
        numbers = []
        for (key, aval), fact in zip(results.items(), facts, strict=True):
            if (fact.number and carries_gradient(aval)) or is_ref(aval):
                numbers.append(self.follow(key, fact.kind, fact.source))
            else:
                numbers.append(NO_GRADIENT)
                if fact.predicate or fact.source:
                    self._values[key] = fact._replace(number=NO_GRADIENT)
        if any(step.operands) and any(numbers + refs):
            step = dataclasses.replace(step, results=(*numbers, *refs))
        elif not isinstance(step, plans.Predicate) and not step.notes:
            step = IDLE
        self.steps.append(step)
        return step

    def _predicate(self, eqn: Any, keys: Sequence[Hashable], types: Sequence[Any]) -> Made | None:
        """Takes any `index == constant` for a predicate. `plan` drops those that turn out to gate nothing."""
        if (branch := branch_tested(eqn)) is None:
            return None
        switch = self._switches.setdefault(keys[0], len(self._switches))
        test = plans.Predicate(switch=switch, branch=branch, notes=1)
        return test, [Value(predicate=test, examples=tuple(range(types[0].ndim)))]

    def plan(self, inputs: Sequence[int], outputs: Sequence[Value], refs: Sequence[int] = ()) -> Plan:
        """The plan of the steps so far."""
        gates = {(step.switch, step.branch) for step in self.steps if isinstance(step, plans.Gate)}
        tests = {(step.switch, step.branch) for step in self.steps if isinstance(step, plans.Predicate)}
        counts = {switch: branch + 1 for switch, branch in sorted(tests)}

        def completed(step: Step) -> Step:
            if isinstance(step, plans.Predicate) and (step.switch, step.branch) not in gates:
                return IDLE
            if not isinstance(step, plans.Gate):
                return step
            if (step.switch, step.branch) not in tests:  # a user's select, on what a shard_map closes over
                return Step(operands=step.operands, results=step.results)
            return dataclasses.replace(step, count=counts[step.switch])

        numbers = [*(value.number for value in outputs), *refs]
        return plans.plan(inputs, numbers, list(map(completed, self.steps)), [v.kind for v in outputs])


def _result_facts(step: Step, types: Sequence[Any]) -> list[Value]:
    if not isinstance(step, plans.Nested):
        return [FOLLOWED] * len(types)
    carried = {result: operand for operand, result in step.carried} if isinstance(step, plans.Loop) else {}
    is_rule = isinstance(step, plans.StandIn) and bool(step.moving)  # it links even operands that it drops
    keeps_kinds = isinstance(step, plans.Call | plans.StandIn)

    def fact(i: int) -> Value:
        is_given = i in carried and step.operands[carried[i]] != NO_GRADIENT  # a loop may not run at all
        if not is_given and not is_rule and not any(body.outputs[i] for body in step.bodies):
            return Value()
        return FOLLOWED._replace(kind=step.bodies[0].kinds[i] if keeps_kinds else PLAIN)

    return list(map(fact, range(len(types))))


def _inputs(values: Sequence[Value]) -> Inputs:
    return tuple(value.kind if value.number else None for value in values)


def _control_step(eqn: Any, control: Control, jaxprs: Sequence[Any], values: Sequence[Value]) -> Work[Step]:
    values, types = values[control.first :], [atom.aval for atom in eqn.invars[control.first :]]
    operands = tuple(value.number for value in values)
    if control.kind in ("scan", "while"):
        return (yield _loop_step(control, jaxprs[0], values, types))
    bodies = []
    for jaxpr in jaxprs:
        bodies.append((yield plan_of(jaxpr, _inputs(values))))
    notes = sum(body.notes for body in bodies)
    if control.kind == "branch":
        return plans.Branch(operands=operands, bodies=tuple(bodies), notes=notes + 1)
    if control.manual_axes:
        return shard_map_step(control, bodies[0], values, types)
    return plans.Call(operands=operands, bodies=tuple(bodies), notes=notes)


def shard_map_step(control: Control, body: Plan, values: Sequence[Value], types: Sequence[Any]) -> Step:
    """The step of a `shard_map`. `values` has its operands, of `types`, then what its body closes over."""

    def block(position: int, value: Value) -> Any:
        if position >= len(types):  # every device has all of what the body closes over
            return value.kind.blocks((), ())
        if value.kind is PLAIN:  # which need not be an array
            return None
        return value.kind.blocks(types[position].shape, control.splits("in_specs", position))

    return plans.ShardMap(
        operands=tuple(value.number for value in values),
        bodies=(body,),
        notes=body.notes,
        devices=control.devices,
        blocks=tuple(itertools.starmap(block, enumerate(values))),
    )


def _loop_step(control: Control, jaxpr: Any, values: Sequence[Value], types: Sequence[Any]) -> Work[Step]:
    start, end = control.consts, control.consts + control.carry
    tables = tuple(i for i in range(end, len(values)) if values[i].kind.in_iteration() is not None)
    inputs = list(_inputs(values))
    for i in range(start, len(values)):
        if inputs[i]:
            inputs[i] = values[i].kind.in_iteration() if i in tables else PLAIN
    while True:  # a carry may come to depend on the parameters in a later iteration
        body = yield plan_of(jaxpr, tuple(inputs))
        late = [i for i in range(start, end) if body.outputs[i - start] and not inputs[i]]
        if not late:
            break
        for i in late:
            inputs[i] = PLAIN
    # A ref that every iteration is handed behaves as a carry.
    refs = enumerate((i for i, aval in enumerate(types) if is_ref(aval)), len(body.kinds))
    carried = [*zip(range(start, end), itertools.count()), *((i, result) for result, i in refs if i < start)]
    length = control.length if control.kind == "scan" else None
    return plans.Loop(
        operands=tuple(value.number for value in values),
        bodies=(body,),
        notes=0 if length is None or length == 0 else body.notes,
        carried=tuple(carried),
        first_sliced=end,
        tables=tables,
        length=length,
        reverse=control.reverse,
    )


def _stand_in_step(
    eqn: Any, values: Sequence[Value], moving: list[int], operands: Sequence[Any]
) -> Work[Step]:
    """Reads a `custom_jvp` through its rule, and any other wrapper through its body."""
    numbers = tuple(value.number for value in values)
    if transposition := rules.linear_transposition(eqn):
        served = yield _served_by(*transposition)
        return plans.Rule(operands=numbers, rule=frozenset(moving) - served, is_collective=True)
    if role_of(eqn) == "jvp":
        jaxpr, tangents = _tangent_jaxpr(eqn, moving, operands), tuple(moving)
        given = [*[Value()] * len(values), *(values[i] for i in moving)]
    else:
        jaxpr, tangents, given = rules.wrapped_body(eqn), (), list(values)
    body = None if jaxpr is None else (yield plan_of(jaxpr, _inputs(given)))
    # A body with notes has to run beside the equation, and its effects must not happen twice.
    if body is None or (body.notes and primitives.has_side_effects(jaxpr)):
        return plans.Rule(operands=numbers, rule=BackwardRule(eqn, moving), is_collective=True)
    return plans.StandIn(
        operands=tuple(value.number for value in given),
        bodies=(body,),
        notes=body.notes,
        moving=tangents,
        jaxpr=jaxpr if body.notes else None,
    )


def _served_by(transposition: Any, first_cotangent: int, first_linear: int) -> Work[set[int]]:
    """The operands of a `linear_call` whose cotangents depend on those of its results."""
    positions = range(len(opened(transposition).invars))
    plan = yield plan_of(transposition, tuple(PLAIN if i >= first_cotangent else None for i in positions))
    return {i for i, number in enumerate(plan.outputs, first_linear) if number}


def _tangent_jaxpr(eqn: Any, moving: list[int], operands: Sequence[Any]) -> Any:
    """A `custom_jvp`'s rule, or `None` if it fails. JAX raises the error itself, if it needs the rule."""
    try:
        try:
            return rules.tangent_jaxpr(eqn, moving)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
            return rules.tangent_jaxpr(eqn, moving, operands)
    except Exception:
        return None


_plans: weakref.WeakKeyDictionary[Any, dict[Inputs, Plan]] = weakref.WeakKeyDictionary()


def plan_of(jaxpr: Any, inputs: Inputs) -> Work[Plan]:
    """The plan of a jaxpr, with a step for each equation."""
    jaxpr = opened(jaxpr)
    cache = _plans.setdefault(jaxpr, {})
    if inputs in cache:
        return cache[inputs]
    planner = Planner()

    def keys(atoms: Sequence[Any]) -> list[Hashable]:
        return [object() if is_literal(atom) else atom for atom in atoms]

    for var, kind in zip(jaxpr.invars, inputs, strict=True):
        if kind:
            planner.follow(var, kind)
    for eqn in jaxpr.eqns:
        begun = yield planner.begin(eqn, keys(eqn.invars))
        planner.end(eqn, keys(eqn.invars), begun, {var: var.aval for var in eqn.outvars})
    numbers = [planner.known(var).number for var in jaxpr.invars]
    refs = [number for number, var in zip(numbers, jaxpr.invars, strict=True) if is_ref(var.aval)]
    cache[inputs] = planner.plan(numbers, list(map(planner.known, keys(jaxpr.outvars))), refs)
    return cache[inputs]
