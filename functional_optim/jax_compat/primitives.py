"""What JAX's primitives do with a gradient, as far as their names tell."""

import weakref
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.jax_compat.jaxprs import carries_gradient, inner_jaxprs, opened
from functional_optim.jax_compat.nesting import Work, finish

Role = Literal["stop", "pairs", "view", "jvp", "vjp", "wrapper", "all"]

_PAIRWISE = {"device_put", "optimization_barrier", "shard_alike", "sort", "psum", "psum_invariant", "pvary"}
_PAIRWISE |= {"functional_optim_shard_alike"}
VIEWS = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose", "pvary"}
VIEWS |= {"device_put", "name", "reshard", "sharding_constraint", "stage"}
_BACKWARD_RULES = {"custom_vjp_call", "CustomVJPTraced", "OptRemat", "VmapOf", "custom_linear_solve"}
_BACKWARD_RULES |= {"CustomRoot", "remat_opt"}
# These hold a jaxpr that only combines two elements.
_COMBINING = ("scatter", "reduce", "select_and_scatter")


def name_of(eqn: Any) -> str:
    """The name of an equation's primitive, or of its class if it is written with `hijax`."""
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name


def role_of(eqn: Any) -> Role:
    """How an equation that is no call, branch or loop hands a gradient back.

    It may `"stop"` it, or pass it from result i to operand i (`"pairs"`), or from `"all"` results to all
    operands. A `"view"` keeps the elements of its one operand. A `"jvp"` or a `"vjp"` has a custom rule of
    that mode, and a `"wrapper"` is any other primitive that holds a jaxpr.
    """
    name = name_of(eqn)
    if name == "stop_gradient":
        return "stop"
    if name in VIEWS and len(eqn.invars) == 1:
        return "view"
    if name in _PAIRWISE:
        return "pairs"
    if name in ("custom_jvp_call", "CustomJVPTraced"):
        return "jvp"
    if name in _BACKWARD_RULES:
        return "vjp"
    if "_prim" in eqn.params and not type(eqn.params["_prim"]).__module__.startswith("jax."):
        return "vjp"  # a user's own primitive
    return "wrapper" if inner_jaxprs(eqn) and not name.startswith(_COMBINING) else "all"


def is_sum(eqn: Any) -> bool:
    """Whether an equation adds or subtracts its two operands."""
    return eqn.primitive.name in ("add", "sub")


def is_copysign(eqn: Any) -> bool:
    """Whether an equation is `jnp.copysign`. Its body only compares the sign, which gets zeros in torch."""
    return eqn.primitive.name == "jit" and eqn.params["name"] == "copysign" and len(eqn.invars) == 2


def has_backward_rule(eqn: Any) -> bool:
    """Whether an equation is a `custom_vjp`, or the like."""
    return role_of(eqn) == "vjp"


@jax.jit
def zeros_unless_taken(taken: jax.Array, value: jax.Array) -> jax.Array:
    """`value` or zeros, as an equation that `is_mask` finds again."""
    return jnp.where(taken, value, jnp.zeros_like(value))


def is_mask(eqn: Any) -> bool:
    """Whether an equation is `zeros_unless_taken`. Transformations keep its name, but not its signature."""
    if eqn.primitive.name != "jit" or eqn.params["name"] != "zeros_unless_taken":
        return False
    inputs, outputs = eqn.params["jaxpr"].in_avals, eqn.params["jaxpr"].out_avals
    return len(inputs) == 2 and inputs[0].shape == () and inputs[0].dtype == bool and inputs[1:] == outputs


def is_ref(aval: Any) -> bool:
    """Whether a type is that of a mutable array which can hold a gradient."""
    return isinstance(aval, jax.ref.AbstractRef) and carries_gradient(aval)


def has_side_effects(jaxpr: Any) -> bool:
    """Whether running a jaxpr twice could be noticed."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in jaxpr.effects)


def collective_axes(eqn: Any) -> frozenset[Any]:
    """The named axes along which an equation, or one inside it, moves floats between devices."""
    return finish(_collective_axes(eqn))


def collective_axes_within(jaxpr: Any) -> frozenset[Any]:
    """The `collective_axes` of all equations of a jaxpr."""
    return finish(_axes_within(opened(jaxpr)))


def _collective_axes(eqn: Any) -> Work[frozenset[Any]]:
    axes: set[Any] = set()
    if eqn.primitive.name == "pvary":  # it only changes a type; its transpose is a collective
        return frozenset()
    for names in (eqn.params.get("axes"), eqn.params.get("axis_name")):
        if names is None:
            continue
        names = names if isinstance(names, tuple | list) else (names,)
        axes.update(name for name in names if not isinstance(name, int | np.integer))
    if axes and not any(carries_gradient(atom.aval) for atom in eqn.invars):
        axes.clear()
    for jaxpr in inner_jaxprs(eqn):
        axes |= (yield _axes_within(opened(jaxpr))) - eqn.params.get("newly_manual_axes", frozenset())
    return frozenset(axes)


_axes: weakref.WeakKeyDictionary[Any, frozenset[Any]] = weakref.WeakKeyDictionary()


def _axes_within(jaxpr: Any) -> Work[frozenset[Any]]:
    if jaxpr not in _axes:
        axes: frozenset[Any] = frozenset()
        for eqn in jaxpr.eqns:
            axes |= yield _collective_axes(eqn)
        _axes[jaxpr] = axes
    return _axes[jaxpr]


def cast_rounds(before: np.dtype, after: np.dtype) -> bool:
    """Whether a cast between two floating-point dtypes may change a value."""
    return before != after and after.itemsize <= before.itemsize
