"""Telling whether a leaf, which was a known constant, has been through arithmetic on its way into a tree."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from functional_optim.jax_compat.jaxprs import carries_gradient, holds, is_literal

_ARITHMETIC = {"add", "sub", "mul", "div", "rem", "neg", "pow", "integer_pow", "square", "sqrt", "rsqrt"}
_ARITHMETIC |= {"abs", "sign", "min", "max", "clamp", "round", "floor", "ceil", "exp", "log", "log1p", "tanh"}
_ARITHMETIC |= {"reduce_sum", "cumsum", "dot_general", "psum", "psum_invariant", "reduce_scatter"}
_RETYPING = {"convert_element_type", "pvary"}


def is_result_of_arithmetic(leaf: Any, untouched: Sequence[ArrayLike]) -> bool:
    """Whether `leaf` was computed by arithmetic, from constants whose values are among `untouched`.

    Call this while a tree is being unflattened. If it cannot tell, the answer is no.
    """
    # The results of a compiled function are unflattened too. Reading them would make the host wait for it.
    is_mapped = _is_inside_tree_map()
    may_read = is_mapped or not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer)
    while isinstance(leaf, jax.core.Tracer):
        if not hasattr(leaf, "parent"):  # under grad, vmap or an eager shard_map
            leaf = getattr(leaf, "primal", getattr(leaf, "val", None))
            continue
        equation: Any = leaf.parent
        if not hasattr(equation, "in_tracers"):
            return False
        name = equation.primitive.name
        if name == "jit" and is_mapped and len(equation.outvars) == 1:  # a function such as `jnp.clip`
            is_thresholded = any(_compares(operand, leaf.dtype) for operand in equation.in_tracers)
            return is_thresholded or holds(equation.params["jaxpr"], _is_float_arithmetic)
        if name not in _RETYPING:
            return name in _ARITHMETIC
        leaf = equation.in_tracers[0]
    if leaf is None or not may_read or not getattr(leaf, "is_fully_addressable", True):
        return False
    values = np.asarray(jax.device_get(leaf)).astype(np.float32)
    return not np.isin(values, np.array(untouched, np.float32)).all()


def is_mapped_to_zeros(leaf: Any) -> bool:
    """Whether `jax.tree.map` has just put zeros in a leaf's place, as with `jnp.zeros_like`."""
    if not _is_inside_tree_map():
        return False
    equation: Any = getattr(leaf, "parent", None)
    if hasattr(equation, "in_tracers") and equation.primitive.name == "broadcast_in_dim":
        leaf = equation.in_tracers[0]
    if isinstance(leaf, jax.core.Tracer):
        atom: Any = getattr(leaf, "val", None)
        return is_literal(atom) and not np.any(np.asarray(atom.val))
    return getattr(leaf, "is_fully_addressable", True) and not np.asarray(jax.device_get(leaf)).any()


def _compares(condition: Any, dtype: Any) -> bool:
    """Whether it is the condition of `jnp.where(abs(x) > limit, 0, x)`, for an `x` of that dtype."""
    equation: Any = getattr(condition, "parent", None)
    is_order = hasattr(equation, "in_tracers") and equation.primitive.name in ("lt", "le", "gt", "ge")
    return is_order and equation.in_tracers[0].dtype == dtype


def _is_float_arithmetic(equation: Any) -> bool:
    """Indexing does arithmetic too, but on integers."""
    return equation.primitive.name in _ARITHMETIC and carries_gradient(equation.outvars[0].aval)


def _is_inside_tree_map() -> bool:
    """Whether the nearest caller outside this package is `jax.tree.map`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("functional_optim."):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name in ("tree_map", "tree_map_with_path")
