"""Walking a plan backwards from the loss, to the inputs that its gradient reaches.

The walk is made twice. `Outline` has no notes and no arrays, and finds each gradient's kind. `Walk` follows
the notes, and adds a few boolean operations to the program for the gradients that the first leaves open.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from functional_optim.gradients.autodiff.presence import flags, plans
from functional_optim.gradients.autodiff.presence.flags import PARTLY, SOMETIMES, Flag, Unknown
from functional_optim.gradients.autodiff.presence.plans import NO_GRADIENT, Plan, Step
from functional_optim.jax_compat.nesting import Work


class Reach(NamedTuple):
    """Whether a value is `served` with a gradient, and whether it is `linked` to the loss at all.

    They differ below a rule that returns `None`. JAX and PyTorch still run an earlier rule there, on zeros,
    and whatever that one returns is a gradient. The scales of Flax's FP8 layers are trained that way.
    """

    served: Flag = False
    linked: Flag = False


def each(function: Callable[..., Flag], *reaches: Reach) -> Reach:
    """Applies a function of flags to both parts of some reaches."""
    return Reach(*map(function, *reaches)) if reaches else Reach()


def _if_reached(function: Callable[[Flag], Flag], reach: Reach) -> Reach:
    """`each`, but a flag that is `False` stays so."""
    return each(lambda flag: False if flag is False else function(flag), reach)


def any_of(reaches: Sequence[Reach]) -> Reach:
    """The reach of a value that has all these uses."""
    return functools.reduce(functools.partial(each, flags.either), reaches, Reach())


def is_reached(reach: Reach) -> bool:
    """Whether a reach may be true."""
    return reach.served is not False or reach.linked is not False


def as_whole(reaches: Sequence[Reach]) -> Reach:
    """Whether any part of any of some values is reached."""
    return any_of([each(flags.whole, reach) for reach in reaches])


def with_carry(step: plans.Loop, outputs: Sequence[Reach], carry: Sequence[Reach]) -> list[Reach]:
    """`outputs` of a loop's body, with `carry` in the places of the values that it carries."""
    given = {result: reach for (_, result), reach in zip(step.carried, carry, strict=True)}
    return [given.get(i, reach) for i, reach in enumerate(outputs)]


class Outline:
    """The walk without notes. Its flags are booleans or `Unknown`.

    Attributes:
        asks_rules: Whether to find out what custom rules return. Until the backward pass has run, they must
            be assumed to serve every operand.
        has_cuts: Whether the walk has met a rule that leaves an operand out.
        skips_rows: Whether it has met a lookup that the loss does not always reach.
    """

    def __init__(self, asks_rules: bool = True) -> None:
        self.asks_rules, self.has_cuts, self.skips_rows = asks_rules, False, False
        self._known: dict[Any, list[Reach]] = {}

    def body(self, plan: Plan, outputs: Sequence[Reach], notes: Sequence[Any] = ()) -> Work[list[Reach]]:
        """The reach of each input of a plan, given that of each output."""
        outputs = tuple(each(flags.outline, reach) for reach in outputs)
        if (plan, outputs) not in self._known:  # nested loops would otherwise take exponential time
            inputs = yield from self.steps(plan, outputs, notes)
            self._known[plan, outputs] = [each(flags.outline, reach) for reach in inputs]
        return self._known[plan, outputs]

    def steps(self, plan: Plan, outputs: Sequence[Reach], notes: Sequence[Any]) -> Work[list[Reach]]:
        """Goes back through the steps of a plan."""
        reached: dict[int, Reach] = {}

        def hand_on(values: Sequence[int], reaches: Sequence[Reach]) -> None:
            for value, reach in zip(values, reaches, strict=True):
                if value != NO_GRADIENT:
                    reached[value] = each(flags.either, reached.get(value, Reach()), reach)

        hand_on(plan.outputs, outputs)
        noted = list(zip(plan.steps, plans.shares_of(notes, plan.steps), strict=True))
        tests = {
            (step.switch, step.branch): its_notes
            for step, its_notes in noted
            if isinstance(step, plans.Predicate)
        }
        for step, its_notes in reversed(noted):
            results = [reached.get(value, Reach()) for value in step.results]
            if not any(map(is_reached, results)):
                self.skips_rows |= _looks_up(step)
            elif isinstance(step, plans.Nested):
                hand_on(step.operands, (yield self.nested(step, results, its_notes)))
            else:
                its_notes = tests[step.switch, step.branch] if isinstance(step, plans.Gate) else its_notes
                hand_on(step.operands, self.plain(step, results, its_notes))
        return [reached.get(value, Reach()) for value in plan.inputs]

    def plain(self, step: Step, results: list[Reach], notes: Sequence[Any]) -> list[Reach]:
        """The reach of each operand of a step that has no body."""
        if step.is_collective:
            results = [each(self.across_devices, reach) for reach in results]
        match step:
            case plans.Pairs():
                pairs = zip(step.axes, results, strict=False)
                return [each(functools.partial(flags.moved, axes=axes), reach) for axes, reach in pairs]
            case plans.Rule():
                return self.rule(step, as_whole(results))
            case plans.Gate():
                return [_if_reached(lambda flag: self.gate(step, flag, *notes), *results)]
            case plans.Part():
                served, linked = (
                    self.through(step, of_results, notes) for of_results in zip(*results, strict=True)
                )
                return list(map(Reach, served, linked))
        if not step.axes:
            return [as_whole(results)] * len(step.operands)
        operands = []
        for operand, axes in zip(step.operands, step.axes, strict=True):
            if operand == NO_GRADIENT:
                operands.append(Reach())
            else:
                moved = functools.partial(flags.moved, axes=axes)
                operands.append(any_of([each(moved, reach) for reach in results]))
        return operands

    def through(self, step: plans.Part, results: Sequence[Flag], notes: Sequence[Any]) -> list[Flag]:
        """The flag of each operand of a step that reaches only parts of a table."""
        if all(flag is False for flag in results):
            return [False] * len(step.operands)
        self.skips_rows |= step.is_lookup and not flags.is_certain(results[0])
        return self.part(step, results, notes)

    def rule(self, step: plans.Rule, reach: Reach) -> list[Reach]:
        """A rule runs whenever its results are linked to the loss, and serves the operands that it likes."""
        if isinstance(step.rule, frozenset):
            unserved = step.rule
        else:
            unserved = step.rule.unserved() if self.asks_rules else frozenset()
        self.has_cuts |= bool(unserved)
        runs = reach.served if reach.linked is False else reach.linked
        return [Reach(False if i in unserved else runs, reach.linked) for i in range(len(step.operands))]

    def nested(self, step: plans.Nested, results: list[Reach], notes: Sequence[Any]) -> Work[list[Reach]]:
        """The reach of each operand of a step that has bodies."""
        match step:
            case plans.Branch():
                return (yield from self.branch(step, results, notes))
            case plans.Loop():
                return (yield from self.loop(step, results, notes))
            case plans.ShardMap():
                return (yield from self.shard_map(step, [as_whole([reach]) for reach in results], notes))
        operands = yield self.body(step.bodies[0], results, notes)
        if isinstance(step, plans.StandIn) and step.moving:
            # A tangent that the rule drops is like an operand for which a backward rule returns `None`.
            dropped = [i for i, reach in enumerate(operands) if step.operands[i] and not is_reached(reach)]
            self.has_cuts |= bool(dropped)
            cut = Reach(False, as_whole(results).linked) if dropped else Reach()
            return [cut if i in dropped else reach for i, reach in enumerate(operands)]
        return operands

    def branch(self, step: plans.Branch, results: list[Reach], notes: Sequence[Any]) -> Work[list[Reach]]:
        """Each operand is reached as it is by the branch that was taken."""
        self.skips_rows |= _looks_up(step)
        through = []
        for body, its_notes in zip(step.bodies, plans.shares_of(notes[1:], step.bodies), strict=True):
            through.append((yield self.body(body, results, its_notes)))
        is_taken = self.taken(step, *notes[:1])
        return [
            each(lambda *by_branch: flags.one_of(by_branch, is_taken), *uses)
            for uses in zip(*through, strict=True)
        ]

    def iterations(self, step: plans.Loop, results: list[Reach]) -> Work[tuple[list[Any], list[Any]]]:
        """Goes back through a loop until its start, or until the reach of its carry repeats.

        Returns:
            The reach of the carry after each of those iterations, from the last, and before the earliest.
            Also the reach of the body's inputs in each.
        """
        carries = [[each(flags.outline, results[result]) for _, result in step.carried]]
        passes: list[list[Reach]] = []
        while not (isinstance(step.length, int) and len(passes) == step.length):
            passes.append((yield self.body(step.bodies[0], with_carry(step, results, carries[-1]))))
            carries.append([passes[-1][operand] for operand, _ in step.carried])
            if carries[-1] in carries[:-1]:
                break
        return carries, passes

    def loop(self, step: plans.Loop, results: list[Reach], notes: Sequence[Any]) -> Work[list[Reach]]:
        """An operand is reached if any iteration reaches it, but the carry only as the first one does."""
        carries, passes = yield from self.iterations(step, results)
        self.skips_rows |= not passes and _looks_up(step)
        sometimes = functools.partial(each, lambda *choices: flags.one_of(choices, None))
        if step.length is None:  # no gradient can pass through a while loop, so this need not be exact
            first = [any_of(reaches) for reaches in zip(*carries, strict=True)]
        elif not isinstance(step.length, int):  # a symbolic length is at least 1
            first = [sometimes(*reaches) for reaches in zip(*carries[1:], strict=True)]
            for later in range(1, len(passes)):  # these iterations may not exist
                passes[later] = [sometimes(reach, Reach()) for reach in passes[later]]
        elif len(passes) == step.length:
            first = carries[-1]
        else:
            cycle = carries.index(carries[-1])
            first = carries[cycle + (step.length - cycle) % (len(passes) - cycle)]
        operands = []
        for i in range(len(step.operands)):
            operands.append(any_of([inputs[i] for inputs in passes]))
        for i in step.tables:
            if any(inputs[i] != operands[i] for inputs in passes):
                operands[i] = each(lambda flag: PARTLY if flag is True else flag, operands[i])
        for (operand, _), reach in zip(step.carried, first, strict=True):
            operands[operand] = reach
        return operands

    def shard_map(
        self, step: plans.ShardMap, results: list[Reach], notes: Sequence[Any]
    ) -> Work[list[Reach]]:
        """An operand is reached if any device reaches it."""
        return (yield self.body(step.bodies[0], results))

    # What follows are the flags that only the notes can tell. `Walk` replaces them.

    def taken(self, step: plans.Branch, *notes: Any) -> Callable[[int], Any] | None:
        """The function that says whether a branch was taken."""
        return None

    def across_devices(self, flag: Flag) -> Flag:
        """The flag of a value whose gradient may come from another device."""
        return flags.whole(flag)

    def gate(self, step: plans.Gate, flag: Flag, *notes: Any) -> Flag:
        """The flag of an operand of a mapped branch."""
        return (
            Unknown(gates=frozenset([(step.switch, step.branch, step.count)])) if flag is True else SOMETIMES
        )

    def part(self, step: plans.Part, results: Sequence[Flag], notes: Sequence[Any]) -> list[Flag]:
        """The flags of a `Part`'s operands."""
        return step.outline(results)


def _looks_up(step: Step) -> bool:
    """Whether a step holds a lookup whose rows the backward pass would show as a scatter."""
    inner = [step_type for body in plans.bodies_of(step) for step_type in body.step_types]
    return any(step_type.is_lookup for step_type in (type(step), *inner))
