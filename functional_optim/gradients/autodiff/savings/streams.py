"""Finding the gradients that a backward scan computes layer by layer, and only stacks."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from functional_optim.base.windows import Window
from functional_optim.jax_compat.control_flow import Control, control_of, rerun
from functional_optim.jax_compat.jaxprs import bind, context_of, evaluate, holds, is_literal, opened
from functional_optim.jax_compat.mesh_axes import is_unreduced
from functional_optim.jax_compat.views import View, axis_after, view_of


class Stream(NamedTuple):
    """A gradient of which each of a scan's `iterations` computes a part: `size` indices along `axis`.

    Attributes:
        stacked: The scan's result.
        views: What turns that into the gradient.
    """

    stacked: Any
    views: Sequence[View]
    axis: int
    size: int
    iterations: int

    def window(self, index: jax.Array) -> Window:
        """The part of one iteration."""
        return Window(self.axis, index * self.size, self.size)


def with_scans_uncovered(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """Runs a jaxpr, with the bodies of the calls that hold a scan in the places of those calls."""

    def run(eqn: Any, operands: list[Any]) -> Sequence[Any]:
        control, bodies = control_of(eqn) or (None, ())
        if control is None or not control.is_plain_call or not holds(bodies[0], _is_scan):
            return bind(eqn, operands)
        with context_of(eqn):
            return rerun(control, lambda *args: (with_scans_uncovered(bodies[0], args), None), operands)[0]

    return evaluate(jaxpr, inputs, run)


def _is_scan(eqn: Any) -> bool:
    return eqn.primitive.name == "scan"


def streams_of(jaxpr: Any) -> list[Stream | str]:
    """For each output of a backward pass, its stream, or the reason why it has none."""
    body = opened(jaxpr)
    makers = {var: eqn for eqn in body.eqns for var in eqn.outvars}
    atoms = [*body.outvars, *(atom for eqn in body.eqns for atom in eqn.invars)]
    uses = collections.Counter(atom for atom in atoms if not is_literal(atom))

    def source(atom: Any) -> tuple[Any, Any, list[View]]:
        """The variable that `atom` is a view of, its equation, and the views. Each must be used only once."""
        views: list[View] = []
        while not is_literal(atom) and atom in makers and uses[atom] == 1:
            if (view := view_of(makers[atom])) is None:
                return atom, makers[atom], views
            atom, views = makers[atom].invars[0], [view, *views]
        return atom, None, views

    def is_stacked(atom: Any, eqn: Any) -> bool:
        return eqn is not None and _is_scan(eqn) and eqn.outvars.index(atom) >= _control(eqn).carry

    after_stacks: set[Any] = set()
    for eqn in body.eqns:
        follows = any(not is_literal(atom) and atom in after_stacks for atom in eqn.invars)
        after_stacks.update(
            var for var in eqn.outvars if is_stacked(var, eqn) or (follows and not _is_scan(eqn))
        )

    def stream(output: Any) -> Stream | str:
        stacked, eqn, views = source(output)
        if is_stacked(stacked, eqn):
            return _stream(stacked, views, _control(eqn).length)
        if eqn is not None and _is_scan(eqn):
            return "every iteration of a scan uses all of it"
        if eqn is not None and eqn.primitive.name == "add_any":
            return "the loss uses it in more than one place"
        if eqn is not None and any(holds(inner, _is_scan) for inner in (control_of(eqn) or (None, ()))[1]):
            return f"its scan is inside a {eqn.primitive.name}"
        if not is_literal(stacked) and stacked in after_stacks and eqn is not None:
            return "the loss computes on it before its scan, with more than casts and moved axes"
        return "no scan computes it"

    return list(map(stream, body.outvars))


def _control(eqn: Any) -> Control:
    return control_of(eqn)[0]  # type: ignore[index]


def _stream(stacked: Any, views: Sequence[View], count: Any) -> Stream | str:
    if not isinstance(count, int) or not stacked.aval.size:
        return "its scan has a symbolic length, or none"
    if not isinstance(stacked.aval, jax.core.ShapedArray) or is_unreduced(stacked.aval):
        return "its type cannot be sliced"
    axis = axis_after(views, 0, count)
    if axis is None:
        return "its layers do not lie along one of its axes, or that axis is sharded"
    shape = (views[-1].after if views else stacked.aval).shape
    return Stream(stacked, views, axis, shape[axis] // count, count)
