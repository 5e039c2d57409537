"""Running a backward pass, and finding on the way which of its results are mostly zeros.

Every equation runs unchanged. Its result is also described as a sum of *terms* (see `terms.py`), such as the
rows that a scatter adds to zeros. If the caller uses only the terms, the dense result becomes dead code.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.gradients.autodiff.savings import terms
from functional_optim.gradients.autodiff.savings.terms import Carried, Described, Shared, Terms
from functional_optim.gradients.rows import UNUSED, Rows, replaced
from functional_optim.jax_compat import transposes
from functional_optim.jax_compat.control_flow import Control, control_of, rerun, rerun_branch
from functional_optim.jax_compat.jaxprs import (
    Traced,
    bind,
    context_of,
    evaluate,
    holds,
    opened,
    without_unread_inputs,
)
from functional_optim.jax_compat.mesh_axes import (
    as_varying,
    changes_axis_types,
    is_uniform,
    sharded_as_rows,
    stacked_over_devices,
    varying_axes,
)
from functional_optim.jax_compat.primitives import zeros_unless_taken


def described(
    jaxpr: Any, inputs: Sequence[Any] = (), sparse: Iterable[Sequence[int]] = ()
) -> list[Described]:
    """Returns the outputs of a jaxpr with their terms. `sparse` has the shapes that may get rows."""
    row_sizes = {math.prod(shape[1:]) for shape in sparse}
    return _Interpreter(row_sizes).run(jaxpr, inputs)


def _wrapped(value: Any, atom: Any) -> Described:
    if isinstance(value, Described):
        return value
    return Described(value, () if transposes.is_zero(atom) else None)


def _one(term: Rows | None) -> Terms:
    return None if term is None else (term,)


def _rows_on_mesh(operand: Described, after: Any) -> Rows | None:
    """The rows of a view's operand, on the mesh of the type `after`."""
    before = jax.typeof(operand.dense)
    if not changes_axis_types(before, after):
        return operand.rows()
    with jax.sharding.use_abstract_mesh(before.sharding.mesh):
        rows = operand.rows()
    if rows is None:
        return None
    whole = jax.NamedSharding(after.sharding.mesh, jax.P())
    indices, values = jax.reshard((rows.indices, rows.values), whole)
    return Rows(indices, values, rows.length)


class _Interpreter:
    """Runs a jaxpr. It has a method for each `transposes.Meaning`, and for a call, a scan and a branch."""

    def __init__(self, row_sizes: set[int]) -> None:
        self.row_sizes = row_sizes
        self.views: dict[Any, tuple[Any, Any]] = {}

    def run(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Described]:
        outputs = evaluate(jaxpr, inputs, self.equation)
        return list(map(_wrapped, outputs, opened(jaxpr).outvars))

    def starts_term(self, eqn: Any) -> bool:
        meaning = transposes.meaning_of(eqn)
        if meaning != "place":
            return meaning == "mask"
        aval = eqn.outvars[0].aval
        return (
            aval.ndim > 0
            and jnp.issubdtype(aval.dtype, jnp.inexact)
            and math.prod(aval.shape[1:]) in self.row_sizes
        )

    def equation(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        operands = list(map(_wrapped, operands, eqn.invars))
        dense = [operand.dense for operand in operands]
        if meaning := transposes.meaning_of(eqn):
            (result,) = bind(eqn, dense)
            if meaning == "place" and not self.starts_term(eqn):
                return [result]
            with context_of(eqn):
                return [Described(result, getattr(self, meaning)(eqn, *operands))]
        control, bodies = control_of(eqn) or (None, ())
        kinds = ("call", "scan", "branch") if self.row_sizes else ("call",)
        if control and control.kind in kinds and any(holds(body, self.starts_term) for body in bodies):
            with context_of(eqn):
                return getattr(self, control.kind)(control, bodies, operands)
        return bind(eqn, dense)

    def sum(self, eqn: Any, first: Described, second: Described) -> Terms:
        return None if first.terms is None or second.terms is None else first.terms + second.terms

    def mask(self, eqn: Any, taken: Described, value: Described) -> Terms:
        if value.terms == ():
            return ()
        sparse = value.rows()
        return (Shared(value.dense, taken.dense) if sparse is None else terms.only_if(taken.dense, sparse),)

    def view(self, eqn: Any, operand: Described) -> Terms:
        if shared := operand.shared:
            key = (id(shared.value), eqn.primitive, tuple(eqn.params.items()))
            if key not in self.views:  # gradients that shared a value share its view
                self.views[key] = shared.value, bind(eqn, [shared.value])[0]
            return (Shared(self.views[key][1], shared.taken),)
        sparse = _rows_on_mesh(operand, eqn.outvars[0].aval)
        if sparse is None or (order := transposes.permutation_of(eqn)) is None:
            return () if operand.terms == () else None
        return _one(terms.viewed(sparse, order, eqn.outvars[0].aval))

    def all_reduce(self, eqn: Any, operand: Described) -> Terms:
        axes = transposes.reduced_axes(eqn)
        if (sparse := operand.rows()) is not None:
            indices, values = (stacked_over_devices(part, axes) for part in (sparse.indices, sparse.values))
            return (terms.unstacked(replaced(sparse, indices=indices, values=values)),)
        return (
            None if operand.shared and not is_uniform(operand.shared.taken, axes) else self.view(eqn, operand)
        )

    def place(self, eqn: Any, *operands: Described) -> Terms:
        *positions, how = transposes.placement_of(eqn)
        background, update = (operands[i] for i in positions)
        if background.terms is None or (background.terms and how != "add"):
            return None
        placed = transposes.placed_rows(eqn, [operand.dense for operand in operands])
        if placed is None:
            return None
        table = eqn.outvars[0].aval
        rows = Rows(*sharded_as_rows(*placed, table), table.shape[0])
        if how != "add" and update.dense.shape == rows.values.shape and (inner := update.rows()):
            return (terms.moved(inner, rows),)
        return (*background.terms, rows)

    def call(self, control: Control, bodies: Sequence[Any], operands: Sequence[Described]) -> list[Described]:
        """Makes the body return shared values unmasked, and masks them outside, where that can be dropped."""
        first: dict[int, int] = {}  # for a shared result, the first one with the same value
        zeros: set[int] = set()

        def run(*inputs: Any) -> tuple[list[Any], Any]:
            inside = self.run(bodies[0], inputs)
            results = [result.dense for result in inside]
            taken, sparse, seen = {}, {}, dict[int, int]()
            for i, result in enumerate(inside):
                if (shared := result.shared) and is_uniform(shared.taken, control.manual_axes):
                    results[i], taken[i] = shared
                    first[i] = i if control.manual_axes else seen.setdefault(id(shared.value), i)
                elif result.terms == ():
                    zeros.add(i)
                elif term := _of_whole_array(control, i, result.rows()):
                    sparse[i] = term
            return results, (taken, sparse)

        results, (taken, sparse) = rerun(control, run, [operand.dense for operand in operands])
        outside = [Described(result, () if i in zeros else None) for i, result in enumerate(results)]
        for i, flag in taken.items():
            shared = Shared(results[first[i]], flag.any())
            outside[i] = Described(zeros_unless_taken(shared.taken, shared.value), (shared,))
        for i, term in sparse.items():
            outside[i] = Described(results[i], (terms.unstacked(term) if control.manual_axes else term,))
        return outside

    def scan(self, control: Control, bodies: Sequence[Any], operands: Sequence[Described]) -> list[Described]:
        """Describes each carry that only has rows added to it."""
        initial = [operand.terms for operand in operands[control.consts :][: control.carry]]

        def run(*inputs: Any) -> tuple[list[Any], Any]:
            marked = list(inputs)
            for i in range(control.carry):
                marked[control.consts + i] = Described(inputs[control.consts + i], (Carried(i),))
            inside, added = self.run(bodies[0], marked), {}
            for i, result in enumerate(inside[: control.carry]):
                new_terms = [term for term in result.terms or () if not isinstance(term, Carried)]
                carried = [term.position for term in result.terms or () if isinstance(term, Carried)]
                rows = Described(result.dense, tuple(new_terms)).rows()
                if carried == [i] and initial[i] is not None and (rows or not new_terms):
                    added[i] = rows
            return [result.dense for result in inside], added

        results, added = rerun(control, run, [operand.dense for operand in operands])
        outside = [Described(result) for result in results]
        for i, rows in added.items():
            new = (terms.unstacked(rows),) if rows else ()
            outside[i] = Described(results[i], (*(initial[i] or ()), *new))
        return outside

    def branch(
        self, control: Control, bodies: Sequence[Any], operands: Sequence[Described]
    ) -> list[Described]:
        """Describes each result that is zeros or sparse in every branch."""
        index, *dense = (operand.dense for operand in operands)

        def run(body: Any, *inputs: Any) -> tuple[list[Any], dict[int, Rows | None]]:
            inside = self.run(body, inputs)
            sparse = {i: result.rows() for i, result in enumerate(inside)}
            known = {i: term for i, term in sparse.items() if term or inside[i].terms == ()}
            return [result.dense for result in inside], known

        inputs, traced, rows_by_branch = [], [], []
        for body in bodies:
            excerpt, reads = without_unread_inputs(body)
            inputs.append([dense[i] for i in reads])
            traced.append(Traced(functools.partial(run, excerpt), inputs[-1]))
            _, row_types = traced[-1].types
            rows_by_branch.append(row_types)
        known = set.intersection(*map(set, rows_by_branch))
        types = {}
        for i in known:
            types[i] = [row_types[i] for row_types in rows_by_branch if row_types[i]]

        def branch(position: int) -> Any:
            results, its_rows = traced[position](inputs[position])
            return results, {i: _common(its_rows[i], types[i], results[i]) for i in known if types[i]}

        branches = [functools.partial(branch, position) for position in range(len(bodies))]
        results, sparse = rerun_branch(control, branches, index)
        return [
            Described(result, _one(sparse.get(i)) or (() if i in known else None))
            for i, result in enumerate(results)
        ]


def _common(term: Rows | None, types: Sequence[Any], dense: Any) -> Rows:
    """Converts a branch's term, or `None` for zeros, to a type that fits all branches' term `types`."""
    count = functools.reduce(jax.core.max_dim, (each.indices.shape[0] for each in types))
    missing = count - term.indices.shape[0] if isinstance(term, Rows) else count
    padding = terms.no_rows(jax.typeof(dense), missing)
    rows = Described(dense, (term, padding)).rows() if term else padding
    assert rows is not None
    indices = _typed_for_all(rows.indices, *(each.indices for each in types))
    values = _typed_for_all(rows.values, *(each.values for each in types))
    return Rows(indices, values, padding.length)


def _typed_for_all(value: Any, *types: Any) -> Any:
    return as_varying(value, frozenset().union(*map(varying_axes, types)))


def _of_whole_array(control: Control, position: int, term: Rows | None) -> Rows | None:
    """Turns row indices within a `shard_map`'s block into global ones, and drops the replicas' copies."""
    if not control.manual_axes or not isinstance(term, Rows):
        return term
    along, *others = control.splits("out_specs", position)
    copies = tuple(axis for axis, _ in control.devices if axis not in along)
    if any(others):
        return None
    block = term.length or 0
    indices = term.indices + jax.lax.axis_index(along) * block if along else term.indices
    is_kept = (term.indices != UNUSED) & (jax.lax.axis_index(copies) == 0 if copies else True)
    return replaced(
        term, indices=jnp.where(is_kept, indices, UNUSED), length=block * jax.lax.axis_size(along)
    )
