"""The derivative of a switch. In its backward pass, operands of different branches share one result."""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from functional_optim.gradients.autodiff.presence.notes import Body
from functional_optim.gradients.autodiff.savings.describing import described
from functional_optim.gradients.autodiff.savings.routes import Route, routes
from functional_optim.jax_compat import jaxprs, linear_maps
from functional_optim.jax_compat.interception import differentiation, has_tangent
from functional_optim.jax_compat.jaxprs import Traced
from functional_optim.jax_compat.mesh_axes import as_varying, varying_axes
from functional_optim.jax_compat.primitives import zeros_unless_taken
from functional_optim.jax_compat.transposes import placed_outputs


class SharedResults:
    """The results of a switch. Each branch may use a result for something else, as long as its type fits."""

    def __init__(self, branches: int) -> None:
        self.types: list[Any] = []
        self.contents: list[dict[int, Any]] = [{} for _ in range(branches)]
        self.positions: dict[Any, int] = {}
        self.filled: dict[Any, int] = collections.defaultdict(int)

    def place(self, aval: Any, contents: dict[int, Any], kind: Hashable = None) -> int:
        """Gives `contents` a result that its branches do not use yet. Only those of one `kind` share it."""
        rank = max(self.filled[aval, kind, branch] for branch in contents)
        place = self.positions.setdefault((aval, kind, rank), len(self.types))
        if place == len(self.types):
            self.types.append(aval)
        for branch, content in contents.items():
            self.filled[aval, kind, branch] = rank + 1
            self.contents[branch][place] = content
        return place

    def fill(self, branch: int, value_of: Callable[[Any], Any]) -> list[Any]:
        """What a branch returns: `value_of` each of its contents, and zeros for the other results."""
        contents, zeros = self.contents[branch], functools.cache(jaxprs.zeros_of)
        return [
            zeros(aval) if contents.get(place) is None else value_of(contents[place])
            for place, aval in enumerate(self.types)
        ]


class Linearized(Traced):
    """A traced branch that returns its results, its notes and its linearization.

    Attributes:
        active: The switch's operands that it reads and that have tangents.
        routes: How each of the switch's operands reaches its results.
        moving: Its results that have tangents.
        map: The jaxpr from the tangents of `active`, and the residuals, to the tangents of `moving`.
        residuals: The jaxpr that computes the linearization's arrays from the values at `sources`.
    """

    def __init__(self, branch: Body, operands: Sequence[Any], tangents: dict[int, Any]) -> None:
        self.active = [i for i in branch.reads if i in tangents]
        self.routes = routes(branch.plan)
        self.moving: list[int] = []
        self.map: Any = None

        def linearize(*values: Any) -> Any:
            given = dict(zip(branch.reads, values, strict=True))

            def run(*active: Any) -> Any:
                results, notes = branch.run(
                    list((given | dict(zip(self.active, active, strict=True))).values())
                )
                self.moving = [i for i, x in enumerate(results) if has_tangent(x, differentiation())]
                return {i: results[i] for i in self.moving}, (results, notes)

            _, linear, outputs = jax.linearize(run, *(given[i] for i in self.active), has_aux=True)
            types = [jax.typeof(tangents[i]) for i in self.active]
            self.map = jax.make_jaxpr(lambda moved, linear: linear(*moved))(types, linear)
            return *outputs, linear

        super().__init__(linearize, [operands[i] for i in branch.reads])
        first = len(jax.tree.leaves(self.types[:2]))
        self.residuals, self.sources = jaxprs.split_off_views(self.jaxpr, first)

    def linear(self, saved: Sequence[Any]) -> Callable[..., dict[int, Any]]:
        """The function from the tangents of `active` to those of `moving`, given the values at `sources`."""
        return jax.tree.unflatten(jax.tree.structure(self.types[2]), jaxprs.evaluate(self.residuals, saved))


def one_of(index: Any, branch: Callable[[int], Any], count: int) -> Any:
    """Returns `branch(index)`, for an index below `count` that is known at run time."""
    return jax.lax.switch(index, [functools.partial(branch, position) for position in range(count)])


class Derivative:
    """The `LinearMap` of a switch.

    The last of the known arrays is the switch's index. For each branch, `saved` holds the positions of the
    known arrays that it reads.
    """

    def __init__(
        self,
        parts: list[Linearized],
        saved: list[list[int]],
        inputs: dict[int, Any],
        outputs: dict[int, Any],
    ) -> None:
        self.parts, self.saved, self.inputs, self.outputs = parts, saved, inputs, outputs

    def needs(self, results: Collection[int]) -> set[int]:
        needed: set[int] = set()
        for part in self.parts:
            is_needed = jaxprs.needed_inputs(part.map, [i in results for i in part.moving])
            needed.update(itertools.compress(part.active, is_needed))
        return needed

    def forward(self, known: Sequence[Any], tangents: Mapping[int, Any]) -> dict[int, Any]:
        def filled(given: Mapping[int, Any], types: dict[int, Any]) -> dict[int, Any]:
            return {i: given[i] if i in given else jaxprs.zeros_of(aval) for i, aval in types.items()}

        def branch(position: int) -> dict[int, Any]:
            part = self.parts[position]
            its_tangents = filled(tangents, {i: self.inputs[i] for i in part.active})
            return filled(
                part.linear([known[i] for i in self.saved[position]])(*its_tangents.values()), self.outputs
            )

        return one_of(known[-1], branch, len(self.parts))

    def transposed(self, known: Sequence[Any], cotangents: Mapping[int, Any]) -> dict[int, Any]:
        index = known[-1]
        inputs = []
        for saved in self.saved:
            inputs.append(([known[i] for i in saved], cotangents))
        pulls = [
            _Pull(part, self.inputs, its_inputs) for part, its_inputs in zip(self.parts, inputs, strict=True)
        ]
        users: dict[int, dict[int, int | None]] = collections.defaultdict(dict)
        for position, pull in enumerate(pulls):
            for operand, value in pull.values.items():
                users[operand][position] = value
        # A branch that uses an operand with slope zero makes it present, and JAX gives it no cotangent. So
        # that branch must keep the operand's result free, with zeros in it.
        for position, part in enumerate(self.parts):
            for operand in part.active:
                if operand in users and part.routes[operand]:
                    users[operand].setdefault(position, None)

        shared, assigned, homes = SharedResults(len(pulls)), {}, {}
        for operand, by_branch in users.items():
            first = pulls[next(iter(by_branch))]
            aval, key = first.types[0][first.values[operand]], tuple(by_branch.items())
            # A mask that varies between devices would change the type of a gradient that does not.
            apart = not varying_axes(jax.typeof(index)) <= varying_axes(aval)
            if key not in assigned:
                # A gradient that could become rows must not share with a dense one.
                is_sparse = all(pulls[position].placed[operand] for position in by_branch)
                assigned[key] = shared.place(aval, by_branch, (is_sparse, operand if apart else None))
            homes[operand] = assigned[key]
        nested = {i: shared.types[homes[i]] for pull in pulls for i in pull.types[1]}

        def branch(position: int) -> Any:
            values, inner = pulls[position](inputs[position])
            constant = functools.cache(lambda flag, axes: as_varying(jnp.asarray(flag), axes))
            flags = {
                i: as_varying(inner[i], varying_axes(aval))
                if i in inner
                else constant(position in users[i], varying_axes(aval))
                for i, aval in nested.items()
            }
            return shared.fill(position, values.__getitem__), flags

        values, flags = one_of(index, branch, len(pulls))
        occupants = collections.Counter(homes.values())
        is_taken = functools.cache(lambda position: index == position)

        def cotangent(operand: int) -> Any:
            value = values[homes[operand]]
            if operand in flags:
                return zeros_unless_taken(flags[operand], value)
            if occupants[homes[operand]] == 1:
                return value
            return zeros_unless_taken(functools.reduce(jnp.logical_or, map(is_taken, users[operand])), value)

        return {operand: cotangent(operand) for operand in homes}


class _Pull(Traced):
    """A branch's backward pass. It returns arrays, and a flag for each operand that an inner switch masks.

    Attributes:
        values: For each operand that gets a cotangent, which of the arrays that is.
        placed: For each operand, whether the branch only indexes it.
    """

    def __init__(self, part: Linearized, types: dict[int, Any], inputs: Any) -> None:
        self.values: dict[int, int] = {}
        self.placed: dict[int, bool] = {}

        def transposed(saved: Sequence[Any], cotangents: dict[int, Any]) -> Any:
            given = {i: cotangents[i] for i in part.moving if cotangents.get(i) is not None}
            nothing = jnp.float32(0)

            def linear(*tangents: Any) -> Any:
                moved = part.linear(saved)(*tangents)
                zero = [moved[i] for i in part.moving if i in cotangents and i not in given]
                sunk = linear_maps.apply(
                    _Sink(len(zero)), [], dict(enumerate(zero)), {0: jax.typeof(nothing)}
                )
                return {i: moved[i] for i in given}, sunk[0]

            return jax.linear_transpose(linear, *(types[i] for i in part.active))((given, nothing))

        def pull(*inputs: Any) -> Any:
            jaxpr = jax.make_jaxpr(transposed)(*inputs)
            gradients = described(jaxpr, jax.tree.leaves(inputs))
            self.placed = dict(zip(part.active, placed_outputs(jaxpr), strict=True))
            arrays: dict[int, tuple[int, Any]] = {}
            flags = {}
            for operand, gradient in zip(part.active, gradients, strict=True):
                if gradient.terms != ():
                    array = gradient.dense
                    if gradient.shared and part.routes[operand] is Route.ONE_SWITCH:
                        array, flags[operand] = gradient.shared
                    self.values[operand] = arrays.setdefault(id(array), (len(arrays), array))[0]
            return [array for _, array in arrays.values()], flags

        super().__init__(pull, inputs)


class _Sink(NamedTuple):
    """A `LinearMap` that uses tangents but gives them no cotangent.

    JAX would otherwise drop the custom rules that computed those tangents, and those rules must still run.
    """

    size: int

    def needs(self, results: Collection[int]) -> range:
        return range(self.size)

    def forward(self, known: Sequence[Any], tangents: Mapping[int, Any]) -> dict[int, Any]:
        return {0: jnp.float32(0)}

    def transposed(self, known: Sequence[Any], cotangents: Mapping[int, Any]) -> dict[int, Any]:
        return {}
