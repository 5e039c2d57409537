"""The equations that JAX writes in a backward pass, by what they do to a gradient."""

from typing import Any, Literal

import jax

from functional_optim.jax_compat.jaxprs import inner_jaxprs, is_literal
from functional_optim.jax_compat.primitives import is_mask

Meaning = Literal["zeros", "sum", "view", "all_reduce", "mask"]

_VIEWS = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose", "pvary"}
_VIEWS |= {"reshard", "sharding_constraint"}


def meaning_of(eqn: Any) -> Meaning | None:
    """What an equation does.

    A `"view"` keeps its one operand's elements, and an `"all_reduce"` sums its one operand over devices.
    """
    name = eqn.primitive.name
    if name in _VIEWS and len(eqn.invars) == 1:
        atom = eqn.invars[0]
        return "zeros" if is_literal(atom) and not jax.typeof(atom.val).shape and atom.val == 0 else "view"
    if name == "add_any":
        return "sum"
    if name == "psum_invariant" and len(eqn.invars) == 1:
        return "all_reduce"
    return "mask" if is_mask(eqn) else None


def reduced_axes(eqn: Any) -> tuple[Any, ...]:
    """The axes of an `"all_reduce"`."""
    return tuple(eqn.params["axes"])


def holds_mask(eqn: Any) -> bool:
    """Whether there is a `"mask"` anywhere inside an equation."""
    inner = (each for jaxpr in inner_jaxprs(eqn) for each in jaxpr.eqns)
    return any(is_mask(each) or holds_mask(each) for each in inner)
