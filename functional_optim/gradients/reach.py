"""Following a plan backwards from the loss, to the inputs that its gradient reaches."""

import collections
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from functional_optim.gradients.flow import NO_GRADIENT, Plan, Step

# Whether a value is reached is an OR of conditions, held as an integer with one bit for each. So a program
# gets boolean operations only at its branches, and none along the equations between them.
NEVER, ALWAYS, SOMETIMES = 0, 1, 2


def static_reach(plan: Plan) -> list[int]:
    """Returns `NEVER`, `ALWAYS` or `SOMETIMES` for each input, given that the first output is the loss."""
    return _Walk().plan(plan, _from_loss(plan), SOMETIMES)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def runtime_reach(plan: Plan, inputs: tuple[int, ...], decisions: Any) -> list[jax.Array]:
    """Returns a scalar boolean for each of the chosen inputs, given the decisions that were recorded."""
    if plan.axes:  # a gradient can come from a branch that only another device took
        axes = tuple(sorted(plan.axes, key=str))
        decisions = jax.tree.map(lambda taken: jax.lax.psum(taken.astype(jnp.int32), axes) > 0, decisions)
    walk = _Walk()
    reached = walk.plan(plan, _from_loss(plan), decisions)
    return [walk.array(reached[i]) for i in inputs]


def forks(plan: Plan) -> list[bool]:
    """Whether each input may be reached although the branch that gives it its gradient is not taken.

    That needs a second use, of slope zero for instance, on the way from the input to that branch.
    """
    return [bool(use and use.forks) for use in _uses(plan, [_Use()] * len(plan.outputs))]


class _Use(NamedTuple):
    """What becomes of a value: whether it goes on to a branch, and whether it is used twice before that."""

    branches: bool = False
    forks: bool = False


def _uses(plan: Plan, outputs: Sequence[_Use | None]) -> list[Any]:
    uses: dict[int, _Use] = {}

    def hand_on(values: Sequence[int], found: Sequence[_Use | None]) -> None:
        for value, use in zip(values, found, strict=True):
            if use is not None and value != NO_GRADIENT:
                branches = use.branches or (value in uses and uses[value].branches)
                uses[value] = _Use(branches, branches) if value in uses else use

    hand_on(plan.outputs, outputs)
    for step in reversed(plan.steps):
        results = [uses.get(value) for value in step.results]
        if not any(results):
            continue
        if step.kind == "call":
            hand_on(step.operands, _uses(step.bodies[0], results))
        elif step.kind == "branch":
            ends = [result and _Use() for result in results]
            inside = zip(*(_uses(body, ends) for body in step.bodies), strict=True)
            used = [[use for use in each if use] for each in inside]
            hand_on(step.operands, [_Use(True, any(u.forks for u in us)) if us else None for us in used])
        else:  # a gradient stays shared only through steps like a cast
            single = len(step.operands) == len(results) == 1
            hand_on(step.operands, results if single else [_Use()] * len(step.operands))
    return [uses.get(value) for value in plan.inputs]


def _from_loss(plan: Plan) -> list[int]:
    return [ALWAYS] + [NEVER] * (len(plan.outputs) - 1)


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
                return [_any(results)] * len(step.operands)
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
