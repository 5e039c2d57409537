"""Plans. A plan is the graph along which gradients flow in a computation, without its arithmetic.

Each value that depends on the parameters has a number, and each equation is a `Step` over those numbers. A
step may need *notes*: small arrays from the forward pass, such as the index of a branch. A plan's notes are
those of its steps, in order.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from functional_optim.gradients.autodiff.presence.custom_rules import BackwardRule
from functional_optim.gradients.autodiff.presence.flags import Flag
from functional_optim.jax_compat.axes import Axes

NO_GRADIENT = 0
"""The number of every value that does not depend on the parameters, or that has no gradient."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """An equation that hands a gradient from any of its results to all of its operands.

    Attributes:
        operands: The numbers of the operands.
        results: The numbers of the results. A ref among the operands may be written, so it is here too.
        axes: For each operand, the axes that stay apart. If there are none, flags are merged into one.
        is_view: Whether the result only rearranges or casts the one operand.
        is_collective: Whether a gradient may pass between devices here.
        notes: How many notes the step needs.
        is_lookup: Whether steps of its class choose rows, which the backward pass scatters.
        differs_by_device: Whether they may give each device other flags, even without notes.
    """

    operands: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    axes: tuple[Axes, ...] = ()
    is_view: bool = False
    is_collective: bool = False
    notes: int = 0

    is_lookup: ClassVar[bool] = False
    differs_by_device: ClassVar[bool] = False


IDLE = Step()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pairs(Step):
    """Result i is made of operand i alone, as in `optimization_barrier`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule(Step):
    """A custom backward rule, or the positions of the operands that it gives `None`, once those are known."""

    rule: BackwardRule | frozenset[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predicate(Step):
    """Which examples of a mapped `switch` take one `branch`. That array is its note.

    `vmap` leaves no branch behind. It runs them all, and gives each its operands as
    `select(index == branch, x, stop_gradient(x))`. The comparison is this step, and each select is a `Gate`.
    """

    switch: int
    branch: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gate(Step):
    """An operand of one of a mapped `switch`'s `count` branches. `examples` aligns it with the predicate."""

    switch: int
    branch: int
    examples: Axes
    count: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Part(Step):
    """An equation that reaches only some slices or rows of a table. `autodiff/parts/` has these steps."""

    def note(self, eqn: Any, operands: Sequence[Any]) -> Any:
        """Its note, if it needs one."""
        raise NotImplementedError

    def outline(self, results: Sequence[Flag]) -> list[Flag]:
        """The flags of its operands in the walk without notes. Some result is reached."""
        raise NotImplementedError

    def follow(self, results: Sequence[Flag], notes: Sequence[Any], names: Mapping[Any, Any]) -> list[Flag]:
        """The same in the walk with notes, where `names` has the stand-in for each axis of the mesh."""
        return self.outline(results)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Nested(Step):
    """An equation that runs `bodies`, whose inputs and outputs are its operands and results."""

    bodies: tuple["Plan", ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(Nested):
    """A `jit`, a `checkpoint` or the like."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StandIn(Nested):
    """An equation that we cannot run in another form, and read through a jaxpr that says what it does.

    For a `custom_jvp` that jaxpr is the rule, which takes a tangent for each operand at `moving` after all
    the operands. It is kept only if it has to be run for its notes.
    """

    moving: tuple[int, ...] = ()
    jaxpr: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Branch(Nested):
    """A `cond` or `switch`. The notes are its index, and then those of each body, zeros unless it ran."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop(Nested):
    """A `scan`, which stacks the notes of its iterations, or a `while_loop`, which has none.

    Attributes:
        carried: The operand and the result of each value that goes from one iteration to the next.
        first_sliced: The position of the first operand of which each iteration gets a slice.
        tables: The positions of the sliced operands that are tables.
        length: The number of iterations, which may be symbolic, or `None` for a `while_loop`.
        reverse: Whether a scan starts at the end.
    """

    carried: tuple[tuple[int, int], ...]
    first_sliced: int
    tables: tuple[int, ...]
    length: Any
    reverse: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardMap(Nested):
    """A `shard_map`, which stacks the notes of its devices.

    Attributes:
        devices: The name and size of each of its axes.
        blocks: For each operand that is a table, the function that joins the flags of its blocks.
    """

    devices: tuple[tuple[Any, int], ...]
    blocks: tuple[Callable[[Flag, Mapping[Any, int]], Flag] | None, ...]


class Kind:
    """How a value is reached. This kind is reached as a whole, and `autodiff/parts/` has those of tables."""

    def refined(self, plain: "Made", eqn: Any, values: Sequence["Value"], types: Sequence[Any]) -> "Made":
        """The step of an equation that has such an operand, in place of `plain`."""
        return plain

    def in_iteration(self) -> "Kind | None":
        """The kind of a scan's slice of it, or `None` unless each slice gets a flag of its own."""
        return None

    def in_mapped_branch(self) -> "Kind":
        """Its kind behind a `Gate`."""
        return PLAIN

    def blocks(self, shape: tuple[int, ...], splits: tuple[tuple[Any, ...], ...]) -> Any:
        """Its entry in `ShardMap.blocks`, given the axes that split each of its dimensions."""
        return None

    def empty_lookup(self, number: int, aval: Any) -> Step:
        """The step of indexing that selects nothing. It reaches the array, but none of its rows."""
        return Step(operands=(number,))


PLAIN = Kind()


class Value(NamedTuple):
    """What is known of a value.

    Attributes:
        number: Its number, if it depends on the parameters.
        kind: How it is reached.
        source: The number of the value that it is a view of, even through `stop_gradient`.
        predicate: The predicate that it is a view of.
        examples: For each of its axes, the predicate's axis that it came from.
    """

    number: int = NO_GRADIENT
    kind: Kind = PLAIN
    source: int = NO_GRADIENT
    predicate: Predicate | None = None
    examples: Axes = ()


FOLLOWED = Value(number=-1)
"""A result that depends on the parameters, and that the planner has yet to number."""

Made: TypeAlias = tuple[Step, list[Value]]
"""A step that has no results yet, and what is known of each."""


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A computation. Make one with `plan`.

    Attributes:
        inputs: The numbers of its inputs.
        outputs: The numbers of its outputs, followed by those of the inputs that are refs.
        steps: One for each equation.
        kinds: How each output is reached.
        notes: How many notes it needs.
        depth: How deep its bodies are nested.
        step_types: The classes of its steps, at any depth.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    steps: tuple[Step, ...]
    kinds: tuple[Kind, ...]
    notes: int
    depth: int
    step_types: frozenset[type[Step]]


_plans: weakref.WeakValueDictionary[Any, Plan] = weakref.WeakValueDictionary()


def plan(inputs: Sequence[int], outputs: Sequence[int], steps: Sequence[Step], kinds: Sequence[Kind]) -> Plan:
    """The one `Plan` with these parts.

    Equal plans are the same object, so comparing two never descends into their bodies, and `jit` recognises
    the plan of a loss that is differentiated again.
    """
    parts = tuple(inputs), tuple(outputs), tuple(steps), tuple(kinds)
    bodies = [body for step in steps for body in bodies_of(step)]
    depth = max((body.depth + 1 for body in bodies), default=0)
    step_types = frozenset(map(type, steps)).union(*(body.step_types for body in bodies))
    return _plans.setdefault(parts, Plan(*parts, sum(step.notes for step in steps), depth, step_types))


def bodies_of(step: Step) -> tuple[Plan, ...]:
    """The plans that a step runs."""
    return step.bodies if isinstance(step, Nested) else ()


def shares_of(notes: Sequence[Any], parts: Sequence[Step] | Sequence[Plan]) -> Iterator[Sequence[Any]]:
    """Splits a list of notes among the steps or plans that made them."""
    start = 0
    for part in parts:
        yield notes[start : start + part.notes]
        start += part.notes
