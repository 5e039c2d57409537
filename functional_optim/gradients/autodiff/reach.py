"""Following a plan backwards from the loss, to the inputs that its gradient reaches."""

import collections
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.gradients.autodiff.custom_rules import BackwardRule
from functional_optim.gradients.autodiff.plans import NO_GRADIENT, Plan, Step

# Whether a value is reached is an OR of conditions, held as an integer with one bit for each. So a program
# gets boolean operations only at its branches, and none along the equations between them.
NEVER, ALWAYS, SOMETIMES = 0, 1, 2


class Reach:
    """The inputs of a plan that the gradient of its one output, the loss, reaches.

    Create it after the backward pass. Before that, each custom rule is assumed to give all its gradients.

    Attributes:
        inputs: The positions of the inputs that it may reach.
    """

    def __init__(self, plan: Plan) -> None:
        walk = _Walk()
        walk.plan(plan, [ALWAYS], SOMETIMES)
        unserved = {rule: rule.unserved() for rule in walk.rules}
        self._copies = 2 if any(unserved.values()) else 1
        self._plan = _without_rules(plan, unserved, self._copies)
        self._static = _Walk().plan(self._plan, [ALWAYS] * self._copies, SOMETIMES)[:: self._copies]
        self.inputs = [i for i, flag in enumerate(self._static) if flag != NEVER]

    def flags(self, decisions: Any, axes: frozenset[Any]) -> dict[int, jax.Array]:
        """A scalar boolean for each input that is reached `SOMETIMES`. Devices agree on it along `axes`."""
        inputs = [i for i, flag in enumerate(self._static) if flag == SOMETIMES]
        if not inputs:
            return {}
        found = _runtime_reach(self._plan, tuple(i * self._copies for i in inputs), axes, decisions)
        return dict(zip(inputs, found, strict=True))


def _without_rules(plan: Plan, unserved: dict[BackwardRule, frozenset[int]], copies: int) -> Plan:
    """Returns a plan with ordinary steps in place of the custom rules, so that it is hashable by value.

    JAX and PyTorch run a backward rule whenever the loss is connected to its results, and pass it zeros if a
    later rule returned `None`. So with `copies=2`, each value gets two numbers: the first tracks whether a
    gradient reaches it, and the second whether it is connected to the loss at all.
    """

    def spread(values: Sequence[int]) -> tuple[int, ...]:
        return tuple(value and value * copies + twin for value in values for twin in range(copies))

    def rewritten(step: Step) -> Step:
        bodies = tuple(_without_rules(body, unserved, copies) for body in step.bodies)
        operands, results = spread(step.operands), spread(step.results)
        if step.rule and copies == 2:
            cut = {2 * i for i in unserved.get(step.rule, ())}
            return Step("all", tuple(v for i, v in enumerate(operands) if i not in cut), results[1::2])
        kind = "alternate" if step.kind == "all" and copies == 2 else step.kind
        loop = step.consts * copies, step.carry * copies, step.length, step.reverse
        return Step(kind, operands, results, bodies, step.decides, *loop)

    return Plan(spread(plan.inputs), spread(plan.outputs), tuple(map(rewritten, plan.steps)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _runtime_reach(plan: Plan, inputs: tuple[int, ...], axes: frozenset[Any], decisions: Any) -> list[Any]:
    if axes:  # a gradient can come from a branch that only another device took
        names = tuple(sorted(axes, key=str))
        decisions = jax.tree.map(lambda taken: jax.lax.psum(taken.astype(jnp.int32), names) > 0, decisions)
    walk = _Walk()
    reached = walk.plan(plan, [ALWAYS] * len(plan.outputs), decisions)
    return [walk.array(reached[i]) for i in inputs]


def _any(flags: Iterable[int]) -> int:
    union = functools.reduce(operator.or_, flags, NEVER)
    return ALWAYS if union & ALWAYS else union


def _either(these: Sequence[int], those: Sequence[int]) -> list[int]:
    return [_any(pair) for pair in zip(these, those, strict=True)]


class _Walk:
    """One backward walk, with the arrays that the bits of its flags stand for.

    In place of recorded decisions, the methods also take `SOMETIMES`, which says that any one branch may
    run, and `ALWAYS`, which says that all do.
    """

    def __init__(self) -> None:
        self.conditions: dict[int, jax.Array] = {}
        self.known: dict[Any, Any] = {}
        self.rules: dict[BackwardRule, None] = {}

    def flag(self, condition: jax.Array) -> int:
        bit = SOMETIMES << (len(self.conditions) + 1)
        self.conditions[bit] = condition
        return bit

    def array(self, flag: int) -> jax.Array:
        if flag not in self.known:
            terms = [condition for bit, condition in self.conditions.items() if flag & bit]
            self.known[flag] = functools.reduce(operator.or_, terms) if terms else jnp.array(flag == ALWAYS)
        return self.known[flag]

    def plan(self, plan: Plan, outputs: Sequence[int], decisions: Any) -> list[int]:
        reached: dict[int, int] = collections.defaultdict(int)

        def hand_on(values: Sequence[int], flags: Sequence[int]) -> None:
            for value, flag in zip(values, flags, strict=True):
                if value != NO_GRADIENT:
                    reached[value] = _any((reached[value], flag))

        hand_on(plan.outputs, outputs)
        for index, step in reversed(list(enumerate(plan.steps))):
            results = [reached[value] for value in step.results]
            if any(results):
                own = decisions if isinstance(decisions, int) else decisions.get(index)
                hand_on(step.operands, self.step(step, results, own if step.decides else ALWAYS))
        return [reached[value] for value in plan.inputs]

    def step(self, step: Step, results: list[int], decisions: Any) -> list[int]:
        match step.kind:
            case "all":
                if step.rule:
                    self.rules[step.rule] = None
                return [_any(results)] * len(step.operands)
            case "alternate":
                return [_any(results[::2]), _any(results[1::2])] * (len(step.operands) // 2)
            case "pairs":
                return results
            case "call":
                return self.plan(step.bodies[0], results, decisions)
            case "branch":
                return self.branch(step, results, decisions)
        if isinstance(decisions, int):
            return self.loop(step, results, decisions)
        return self.recorded_scan(step, results, decisions)

    def branch(self, step: Step, results: list[int], decisions: Any) -> list[int]:
        recorded = not isinstance(decisions, int)
        taken, inner = decisions if recorded else (decisions, [decisions] * len(step.bodies))

        @functools.cache
        def if_taken(index: int, flag: int) -> int:
            if flag == NEVER or not recorded:
                return flag if flag == NEVER or taken == ALWAYS else SOMETIMES
            return self.flag(taken[index] if flag == ALWAYS else taken[index] & self.array(flag))

        through = [self.plan(body, results, own) for body, own in zip(step.bodies, inner, strict=True)]
        operands = []
        for flags in zip(*through, strict=True):
            common = functools.reduce(operator.and_, flags)
            operands.append(_any([common, *(if_taken(i, flag & ~common) for i, flag in enumerate(flags))]))
        return operands

    def loop(self, step: Step, results: list[int], decisions: int) -> list[int]:
        """Goes back through the iterations, until the first one or until the carry's flags repeat."""
        start, end = step.consts, step.consts + step.carry
        carries, stacked = [results[: step.carry]], results[step.carry :]
        total = [NEVER] * len(step.operands)
        while step.kind == "while" or len(carries) <= step.length:
            operands = self.plan(step.bodies[0], carries[-1] + stacked, decisions)
            total = _either(total, operands)
            if operands[start:end] in carries:
                break
            carries.append(operands[start:end])
        if step.kind == "while":
            total[start:end] = functools.reduce(_either, carries)
        elif len(carries) > step.length:
            total[start:end] = carries[-1]
        else:
            cycle = carries.index(operands[start:end])
            total[start:end] = carries[cycle + (step.length - cycle) % (len(carries) - cycle)]
        return total

    def recorded_scan(self, step: Step, results: list[int], decisions: Any) -> list[int]:
        start, end = step.consts, step.consts + step.carry
        outline = [flag if flag in (NEVER, ALWAYS) else SOMETIMES for flag in results]
        static = self.loop(step, outline, SOMETIMES)
        if SOMETIMES not in static:
            return static
        stacked = [flag if flag in (NEVER, ALWAYS) else self.array(flag) for flag in results[step.carry :]]

        def iteration(carry: Sequence[Any], decisions: Any) -> list[jax.Array]:
            walk = _Walk()
            outputs = [flag if isinstance(flag, int) else walk.flag(flag) for flag in (*carry, *stacked)]
            return [walk.array(flag) for flag in walk.plan(step.bodies[0], outputs, decisions)]

        def back(carry: list[jax.Array], decisions: Any) -> Any:
            operands = iteration(carry, decisions)
            return [flag | typed for flag in operands[start:end]], operands

        carry = outline[: step.carry]
        if SOMETIMES not in carry and self.plan(step.bodies[0], outline, SOMETIMES)[start:end] == carry:
            # The carry's flags never change, so the iterations are independent and need no loop.
            reached = [flags.any() for flags in jax.vmap(functools.partial(iteration, carry))(decisions)]
        else:
            typed = jnp.zeros_like(jax.tree.leaves(decisions)[0], shape=())  # varies over a shard_map's axes
            last = [self.array(flag) | typed for flag in results[: step.carry]]
            first, each = jax.lax.scan(back, last, decisions, reverse=not step.reverse)
            reached = [flags.any() for flags in each]
            reached[start:end] = first
        return [
            self.flag(found) if flag == SOMETIMES else flag
            for flag, found in zip(static, reached, strict=True)
        ]
