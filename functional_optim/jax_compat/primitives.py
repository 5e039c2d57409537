"""What JAX's primitives do with a gradient, as far as their names tell."""

import weakref
from typing import Any, Literal

import jax
import jax.numpy as jnp

from functional_optim.jax_compat.jaxprs import carries_gradient, inner_jaxprs, opened

Role = Literal["stop", "pairs", "rule", "mask", "all", "unknown"]

_PAIRWISE = {"device_put", "optimization_barrier", "shard_alike", "sort", "psum", "psum_invariant", "pvary"}
_PAIRWISE |= {"functional_optim_shard_alike"}
_RULES = {"custom_vjp_call", "CustomVJPTraced", "OptRemat", "VmapOf"}
# These hold a jaxpr that we need not read: it only combines elements, or a custom derivative replaces it.
_WHOLE: tuple[str, ...] = ("scatter", "reduce", "select_and_scatter", "custom_jvp_call", "CustomJVPTraced")
_WHOLE += ("custom_linear_solve", "CustomRoot")


def name_of(eqn: Any) -> str:
    """The name of an equation's primitive, or of its class if it is written with `hijax`."""
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name


def role_of(eqn: Any) -> Role:
    """How an equation that is no call, branch or loop hands a gradient back.

    It may `"stop"` it, or pass it from result i to operand i (`"pairs"`), or from `"all"` results to all
    operands. A `"rule"` is a user's backward function, and a `"mask"` is `zeros_unless_taken`. An
    `"unknown"` primitive wraps a computation that we cannot read.
    """
    name = name_of(eqn)
    if name == "stop_gradient":
        return "stop"
    if name in _PAIRWISE:
        return "pairs"
    if is_mask(eqn):
        return "mask"
    if name.startswith(_WHOLE) or name in _RULES:
        return "rule" if name in _RULES else "all"
    if inner_jaxprs(eqn):
        return "unknown"
    is_users = "_prim" in eqn.params and not type(eqn.params["_prim"]).__module__.startswith("jax.")
    return "rule" if is_users else "all"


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


def bound_axes(eqn: Any) -> frozenset[Any]:
    """The axes of the `shard_map`s within which an equation was traced."""
    arrays = [atom.aval for atom in eqn.invars if isinstance(atom.aval, jax.core.ShapedArray)]
    return frozenset(axis for aval in arrays for axis in aval.sharding.mesh.manual_axes)


def collective_axes(eqn: Any) -> set[Any]:
    """The named axes along which an equation moves floats between devices."""
    axes: set[Any] = set()
    if eqn.primitive.name == "pvary":  # it only changes a type; its transpose is a collective
        return axes
    for names in (eqn.params.get("axes"), eqn.params.get("axis_name")):
        names = () if names is None else names if isinstance(names, tuple | list) else (names,)
        axes.update(name for name in names if not jnp.issubdtype(type(name), jnp.integer))
    if axes and not any(carries_gradient(atom.aval) for atom in eqn.invars):
        axes.clear()
    for jaxpr in inner_jaxprs(eqn):
        axes |= collective_axes_within(jaxpr) - eqn.params.get("newly_manual_axes", frozenset())
    return axes


_axes: weakref.WeakKeyDictionary[Any, frozenset[Any]] = weakref.WeakKeyDictionary()


def collective_axes_within(jaxpr: Any) -> frozenset[Any]:
    """The `collective_axes` of all equations of a jaxpr."""
    jaxpr = opened(jaxpr)
    if jaxpr not in _axes:
        _axes[jaxpr] = frozenset().union(*map(collective_axes, jaxpr.eqns))
    return _axes[jaxpr]
