"""Pieces of error messages."""

import difflib
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from functional_optim.base.dtypes import is_numeric

NOT_TREE_MAP = (
    " pmean, psum, jax.tree.map and optax's transformations also do arithmetic on a Maybe's flag and the "
    "indices of Rows. Use fo.distributed.all_reduce to average over replicas, fo.accumulate to add or "
    "scale, fo.grad_norm for a norm, and fo.densify to get plain arrays."
)


def describe(leaf: Any) -> str:
    """A leaf's dtype and shape, or its type, for an error message."""
    if hasattr(leaf, "shape") and is_numeric(leaf):
        return f"{leaf.dtype.name}{list(leaf.shape)}"
    return f"a value of type {type(leaf).__name__}"


def check_inexact(leaf: Any, what: str, advice: str = "") -> None:
    """Raises TypeError unless `leaf` is a floating-point or complex array."""
    if not (is_numeric(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)):
        raise TypeError(f"{what} is {describe(leaf)}; expected a floating-point or complex array.{advice}")


def listing(names: Iterable[str], most: int = 8) -> str:
    """The first few names, for an error message."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(map(repr, names[:most])) or "none") + rest


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt name, if one is near."""
    near = difflib.get_close_matches(name, list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""
