"""Moving a stack's cast and transposed copy out of the loop over micro-batches.

Left to itself, XLA keeps a transposed copy in the parameter's own dtype for the whole loop, and casts that
again in each iteration. Made once, the cast copy is the only one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from functional_optim.gradients.autodiff.savings.streams import with_scans_uncovered
from functional_optim.jax_compat.jaxprs import Traced, bind, evaluate, is_literal, opened
from functional_optim.jax_compat.mesh_axes import behind_barrier
from functional_optim.jax_compat.views import view_of


def with_copies_hoisted(traced: Traced, fixed: Mapping[int, Any]) -> Callable[[Sequence[Any]], Any]:
    """Makes those copies now, and returns a function like `traced` that uses them.

    `fixed` has the inputs that are the same in every iteration, under their positions.
    """
    types = [var.aval for var in opened(traced.jaxpr).invars]
    jaxpr = jax.make_jaxpr(lambda *inputs: with_scans_uncovered(traced.jaxpr, inputs))(*types)
    body = opened(jaxpr)
    values = dict(zip(body.constvars, jaxpr.consts, strict=True)) | {
        body.invars[i]: x for i, x in fixed.items()
    }
    transposed: set[Any] = set()
    copies: dict[Any, Any] = {}
    for eqn in body.eqns:
        operands = [atom for atom in eqn.invars if not is_literal(atom)]
        if eqn.primitive.name == "scan":
            copies |= {atom: values[atom] for atom in operands if atom in transposed}
        elif view_of(eqn) and operands and operands[0] in values:
            values[eqn.outvars[0]] = bind(eqn, [values[operands[0]]])[0]  # dead code, unless a scan reads it
            if eqn.primitive.name == "transpose" or operands[0] in transposed:
                transposed.add(eqn.outvars[0])
    copies = dict(zip(copies, behind_barrier(list(copies.values())), strict=True))

    def run(eqn: Any, operands: list[Any]) -> Sequence[Any]:
        return [copies[eqn.outvars[0]]] if eqn.outvars and eqn.outvars[0] in copies else bind(eqn, operands)

    return lambda inputs: jax.tree.unflatten(traced.treedef, evaluate(jaxpr, jax.tree.leaves(inputs), run))
