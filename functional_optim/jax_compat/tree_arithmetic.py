"""Telling whether a leaf, which was a known constant, has been through arithmetic on its way into a tree."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

# The names of primitives, and of the jitted functions of `jax.numpy` around them.
_ARITHMETIC = {"add", "sub", "subtract", "mul", "multiply", "div", "true_divide", "neg", "negative"}
_ARITHMETIC |= {"reduce_sum", "_reduce_sum", "psum", "psum_invariant", "reduce_scatter"}
_RETYPING = {"convert_element_type", "pvary"}


def is_result_of_arithmetic(leaf: Any, untouched: Sequence[ArrayLike]) -> bool:
    """Whether `leaf` was computed by arithmetic, from constants whose values are among `untouched`.

    Call this while a tree is being unflattened. If it cannot tell, the answer is no.
    """
    # The results of a compiled function are unflattened too. Reading them would make the host wait for it.
    may_read = not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer) or _is_inside_tree_map()
    while isinstance(leaf, jax.core.Tracer):
        if not hasattr(leaf, "parent"):  # under grad, vmap or an eager shard_map
            leaf = getattr(leaf, "primal", getattr(leaf, "val", None))
            continue
        equation: Any = leaf.parent
        if not hasattr(equation, "in_tracers"):
            return False
        name = equation.params["name"] if equation.primitive.name == "jit" else equation.primitive.name
        if name not in _RETYPING:
            return name in _ARITHMETIC
        leaf = equation.in_tracers[0]
    if leaf is None or not may_read or not getattr(leaf, "is_fully_addressable", True):
        return False
    values = np.asarray(jax.device_get(leaf)).astype(np.float32)
    return not np.isin(values, np.array(untouched, np.float32)).all()


def _is_inside_tree_map() -> bool:
    """Whether the nearest caller outside this package is `jax.tree.map`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("functional_optim."):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name in ("tree_map", "tree_map_with_path")
