"""A switch whose derivative does no work for the branches that are not taken.

JAX's backward `cond` has a result for each operand, and the branch taken fills all but its own with zeros.
Here operands of one type that no branch uses together share a result, which is masked outside the `cond`.
There the mask fuses into a sum, or is dropped where the gradient's flag says the same. Nor does the forward
`cond` return its operands as residuals, which would copy the weights.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from functional_optim.gradients.autodiff.describing import described
from functional_optim.jax_compat import jaxprs
from functional_optim.jax_compat.control_flow import Run
from functional_optim.jax_compat.interception import differentiation, has_tangent
from functional_optim.jax_compat.jaxprs import Traced
from functional_optim.jax_compat.linear_maps import linear_map
from functional_optim.jax_compat.mesh_axes import as_varying, varying_axes
from functional_optim.jax_compat.primitives import zeros_unless_taken
from functional_optim.jax_compat.transposes import placed_outputs


class Branch(NamedTuple):
    """A branch, which takes the switch's operands at `reads`."""

    run: Run
    reads: Sequence[int]


class Slots:
    """The results of a switch, each of which the branches may fill with different things of one type."""

    def __init__(self, branches: int) -> None:
        self.types: list[Any] = []
        self.contents: list[dict[int, Any]] = [{} for _ in range(branches)]
        self.positions: dict[Any, int] = {}
        self.filled: dict[Any, int] = collections.defaultdict(int)

    def place(self, aval: Any, contents: dict[int, Any], kind: Hashable = None) -> int:
        """Returns a slot that is free in the branches of `contents`. Only things of one `kind` share."""
        rank = max(self.filled[aval, kind, branch] for branch in contents)
        slot = self.positions.setdefault((aval, kind, rank), len(self.types))
        if slot == len(self.types):
            self.types.append(aval)
        for branch, content in contents.items():
            self.filled[aval, kind, branch] = rank + 1
            self.contents[branch][slot] = content
        return slot

    def fill(self, branch: int, value_of: Callable[[Any], Any]) -> list[Any]:
        """What a branch returns: `value_of` its contents, and zeros in the other slots."""
        own, zeros = self.contents[branch], functools.cache(jaxprs.zeros_of)
        return [value_of(own[slot]) if slot in own else zeros(aval) for slot, aval in enumerate(self.types)]


def switch(index: Any, branches: Sequence[Branch], operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the results of the branch at `index`, and each branch's notes: zeros unless it ran."""

    @jax.custom_jvp
    def run(index: Any, operands: Sequence[Any]) -> Any:
        return plain_switch(functools.partial(jax.lax.switch, index), branches, operands)

    run.defjvp(functools.partial(_jvp, branches), symbolic_zeros=True)
    return run(index, list(operands))


def plain_switch(choose: Callable[..., Any], branches: Sequence[Branch], operands: Sequence[Any]) -> Any:
    """`switch` with JAX's own derivative. `choose` runs one of a list of functions."""
    inputs = [[operands[i] for i in branch.reads] for branch in branches]
    traced = [Traced(branch.run, own) for branch, own in zip(branches, inputs, strict=True)]

    def branch(position: int) -> Any:
        results, notes = traced[position](inputs[position])
        return results, _beside_idle_notes(traced, position, notes)

    return choose([functools.partial(branch, position) for position in range(len(branches))])


def _beside_idle_notes(traced: Sequence[Traced], position: int, notes: Any) -> list[Any]:
    zeros = functools.cache(jaxprs.zeros_of)
    return [notes if i == position else jax.tree.map(zeros, each.types[1]) for i, each in enumerate(traced)]


class _Linearized(Traced):
    """A branch that returns its results, its notes and its linearization.

    Attributes:
        active: The switch's operands that it reads and that have tangents.
        moving: Its results that have tangents.
        residuals: Gives the arrays of the linearization, from the operands and results at `sources`.
    """

    def __init__(self, branch: Branch, operands: Sequence[Any], tangents: dict[int, Any]) -> None:
        self.active = [i for i in branch.reads if i in tangents]
        self.moving: list[int] = []

        def linearize(*values: Any) -> Any:
            given = dict(zip(branch.reads, values, strict=True))

            def run(*active: Any) -> Any:
                results, notes = branch.run(*(given | dict(zip(self.active, active, strict=True))).values())
                self.moving = [i for i, x in enumerate(results) if has_tangent(x, differentiation())]
                return {i: results[i] for i in self.moving}, (results, notes)

            _, linear, outputs = jax.linearize(run, *(given[i] for i in self.active), has_aux=True)
            return *outputs, linear

        super().__init__(linearize, [operands[i] for i in branch.reads])
        first = len(jax.tree.leaves(self.types[:2]))
        self.residuals, self.sources = jaxprs.split_off_views(self.jaxpr, first)

    def linear(self, saved: Sequence[Any]) -> Callable[..., dict[int, Any]]:
        """The function from the tangents of `active` to those of `moving`, given the values at `sources`."""
        return jax.tree.unflatten(jax.tree.structure(self.types[2]), jaxprs.evaluate(self.residuals, saved))


def _jvp(branches: Sequence[Branch], primals: Any, tangents: Any) -> Any:
    index, operands = primals
    live = {i: each for i, each in enumerate(tangents[1]) if not isinstance(each, SymbolicZero)}
    parts = [_Linearized(branch, operands, live) for branch in branches]
    # What the derivative needs is found among the operands, the results and the slots, in this order.
    slots, count = Slots(len(parts)), len(parts[0].types[0])
    known: dict[int, int] = {}

    def locate(position: int, is_operand: bool, i: int) -> int:
        if is_operand or i < count:
            found = branches[position].reads[i] if is_operand else len(operands) + i
        else:
            found = len(operands) + count + slots.place(parts[position].jaxpr.out_avals[i], {position: i})
        return known.setdefault(found, len(known))

    saved = [[locate(position, *source) for source in part.sources] for position, part in enumerate(parts)]

    def branch(position: int) -> Any:
        outputs = parts[position]([operands[i] for i in branches[position].reads])
        residuals = slots.fill(position, jax.tree.leaves(outputs).__getitem__)
        return outputs[0], _beside_idle_notes(parts, position, outputs[1]), residuals

    results, notes, residuals = _one_of(index, branch, len(parts))
    everything = [*operands, *results, *residuals]
    types = {i: jaxprs.tangent_type(results[i]) for i in sorted({i for part in parts for i in part.moving})}
    rule = _Derivative(parts, saved, {i: jax.typeof(each) for i, each in live.items()}, types)
    arrays = [*(everything[i] for i in known), index]
    moved = linear_map(rule.forward, rule.transposed, arrays, list(live.values()), types.values())
    result_tangents, note_tangents = jax.tree.map(
        lambda value: SymbolicZero(jaxprs.tangent_type(value)), (results, notes)
    )
    for i, tangent in zip(types, moved, strict=True):
        result_tangents[i] = tangent
    return (results, notes), (result_tangents, note_tangents)


def _one_of(index: Any, branch: Callable[[int], Any], count: int) -> Any:
    return jax.lax.switch(index, [functools.partial(branch, position) for position in range(count)])


class _Derivative:
    """The linear map of a switch. Its known arrays end with the index, and `saved` has each branch's own."""

    def __init__(
        self,
        parts: list[_Linearized],
        saved: list[list[int]],
        inputs: dict[int, Any],
        outputs: dict[int, Any],
    ) -> None:
        self.parts, self.saved, self.inputs, self.outputs = parts, saved, inputs, outputs

    def forward(self, known: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.inputs, tangents, strict=True))

        def branch(position: int) -> list[Any]:
            part = self.parts[position]
            moved = part.linear([known[i] for i in self.saved[position]])(*(given[i] for i in part.active))
            return [moved[i] if i in moved else jaxprs.zeros_of(aval) for i, aval in self.outputs.items()]

        return _one_of(known[-1], branch, len(self.parts))

    def transposed(self, known: Sequence[Any], cotangents: dict[int, Any]) -> list[Any]:
        index, positions = known[-1], list(self.outputs)
        cotangents = {positions[i]: cotangent for i, cotangent in cotangents.items()}
        inputs = [([known[i] for i in saved], cotangents) for saved in self.saved]
        pulls = [_Pull(part, self.inputs, own) for part, own in zip(self.parts, inputs, strict=True)]
        users: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for position, pull in enumerate(pulls):
            for operand, value in pull.values.items():
                users[operand][position] = value

        slots, assigned, homes = Slots(len(pulls)), {}, {}
        for operand, own in users.items():
            aval, key = pulls[min(own)].types[0][own[min(own)]], tuple(own.items())
            # A mask that varies between devices would change the type of a gradient that does not.
            apart = not varying_axes(jax.typeof(index)) <= varying_axes(aval)
            if key not in assigned:
                # A gradient that could become rows must not share with a dense one.
                is_sparse = all(pulls[position].placed[operand] for position in own)
                assigned[key] = slots.place(aval, own, (is_sparse, operand if apart else None))
            homes[operand] = assigned[key]
        nested = {i: slots.types[homes[i]] for pull in pulls for i in pull.types[1]}

        def branch(position: int) -> Any:
            values, inner = pulls[position](inputs[position])
            constant = functools.cache(lambda flag, axes: as_varying(jnp.asarray(flag), axes))
            flags = {
                i: as_varying(inner[i], varying_axes(aval))
                if i in inner
                else constant(position in users[i], varying_axes(aval))
                for i, aval in nested.items()
            }
            return slots.fill(position, values.__getitem__), flags

        values, flags = _one_of(index, branch, len(pulls))
        occupants = collections.Counter(homes.values())
        is_taken = functools.cache(lambda position: index == position)

        def cotangent(operand: int) -> Any:
            value = values[homes[operand]]
            if operand in flags:
                return zeros_unless_taken(flags[operand], value)
            if occupants[homes[operand]] == 1:
                return value
            return zeros_unless_taken(functools.reduce(jnp.logical_or, map(is_taken, users[operand])), value)

        return [cotangent(operand) if operand in homes else None for operand in self.inputs]


class _Pull(Traced):
    """A branch's backward pass. It returns arrays, and a flag for each operand that an inner switch masks.

    Attributes:
        values: For each operand that gets a cotangent, which of the arrays that is.
        placed: For each operand, whether the branch only indexes it.
    """

    def __init__(self, part: _Linearized, types: dict[int, Any], inputs: Any) -> None:
        self.values: dict[int, int] = {}
        self.placed: dict[int, bool] = {}

        def transposed(saved: Sequence[Any], cotangents: dict[int, Any]) -> Any:
            given = {i: cotangents[i] for i in part.moving if cotangents.get(i) is not None}

            def linear(*tangents: Any) -> Any:
                moved = part.linear(saved)(*tangents)
                zero = [moved[i] for i in part.moving if i in cotangents and i not in given]
                return {i: moved[i] for i in given}, _sink(zero)

            return jax.linear_transpose(linear, *(types[i] for i in part.active))((given, jnp.float32(0)))

        def pull(*inputs: Any) -> Any:
            jaxpr = jax.make_jaxpr(transposed)(*inputs)
            found = described(jaxpr, jax.tree.leaves(inputs))
            self.placed = dict(zip(part.active, placed_outputs(jaxpr), strict=True))
            arrays: dict[int, tuple[int, Any]] = {}
            flags = {}
            for operand, gradient in zip(part.active, found, strict=True):
                if gradient.terms != ():
                    array = gradient.dense
                    if gradient.shared:
                        array, flags[operand] = gradient.shared
                    self.values[operand] = arrays.setdefault(id(array), (len(arrays), array))[0]
            return [array for _, array in arrays.values()], flags

        super().__init__(pull, inputs)


def _sink(tangents: Sequence[Any]) -> Any:
    """Reads tangents and gives them no cotangent, so that the custom rules before them still run."""
    nothing = [None] * len(tangents)
    aval = jax.typeof(jnp.float32(0))
    return linear_map(lambda *_: [jnp.float32(0)], lambda *_: nothing, [], tangents, [aval])[0]
