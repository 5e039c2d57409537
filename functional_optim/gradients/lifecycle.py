"""Clearing, accumulating and masking gradients."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import working_dtype
from functional_optim.base.messages import describe, listing
from functional_optim.base.paths import PyTree, dotted, flatten, flatten_params, lineage
from functional_optim.base.patterns import Pattern, check_pattern, matches
from functional_optim.gradients.alignment import align
from functional_optim.gradients.leaves import (
    Gradient,
    Maybe,
    check_flag,
    check_gradient,
    flag_of,
    is_gradient,
    map_values,
    value_of,
    value_or_zeros,
)


def zero_grad(grads: PyTree, set_to_none: bool = True) -> PyTree:
    """Clears gradients, as `torch.optim.Optimizer.zero_grad` does.

    Args:
        grads: A gradient tree.
        set_to_none: If true, every leaf becomes `None`, and the next step skips it. If false, values
            become zeros, which the next step treats as a real gradient; an absent leaf stays absent.

    Example:
        >>> zero_grad({"w": jnp.ones(2), "b": None})
        {'b': None, 'w': None}
    """
    if set_to_none:
        return jax.tree.map(lambda _: None, grads, is_leaf=is_gradient)
    return map_values(jnp.zeros_like, grads)


def absent_like(params: PyTree) -> PyTree:
    """Returns an absent `Maybe` for each parameter, in float32 or wider.

    This is the start, and the reset, of a loop carry that `accumulate` adds to.
    """
    flat = flatten_params(params)
    return flat.rebuild(
        Maybe(jnp.zeros_like(leaf, working_dtype(jnp.result_type(leaf))), jnp.zeros((), bool))
        for leaf in flat.leaves
    )


def accumulate(grads: PyTree, new: PyTree, *, weight: jax.typing.ArrayLike | None = None) -> PyTree:
    """Adds `new` to `grads`, as `backward()` adds to `.grad`.

    An absent gradient adds nothing, and the sum is present where either side is. A leaf of `grads` that is
    not `None` keeps its kind and dtype, so `grads` can be a loop carry.

    Args:
        grads: The gradients so far, or `None`.
        new: The gradients to add.
        weight: A scalar that multiplies `new`, such as a micro-batch's share of the tokens.
    """
    if weight is not None and jnp.ndim(weight) != 0:
        raise ValueError(f"weight has shape {jnp.shape(weight)}; expected a scalar.")
    return _merge(grads, new, weight, ())


def _weighted(value: Any, weight: Any) -> jax.Array:
    dtype = working_dtype(jnp.result_type(value))
    return value if weight is None else jnp.asarray(value, dtype) * jnp.asarray(weight, dtype)


def _is_leaf(node: Any) -> bool:
    return isinstance(node, Maybe) or jax.tree_util.all_leaves([node])


def _merge(old: Any, new: Any, weight: Any, keys: tuple[Any, ...]) -> Any:
    if new is None:
        return old
    if old is None:
        if weight is None:
            return new
        return map_values(lambda value: _weighted(value, weight).astype(jnp.result_type(value)), new)
    if _is_leaf(old) and _is_leaf(new):
        check_gradient(new, value_of(old), dotted(keys), owner="the gradient that it is added to")
        return _add(old, new, weight)
    if isinstance(old, Mapping) and isinstance(new, Mapping) and old.keys() != new.keys():
        merged = {
            key: _merge(old.get(key), new.get(key), weight, (*keys, jax.tree_util.DictKey(key)))
            for key in {**old, **new}
        }
        return type(old)(merged)  # type: ignore[call-arg]
    olds, treedef = jax.tree.flatten_with_path(old, is_leaf=lambda node: node is not old)
    news, _ = jax.tree.flatten_with_path(new, is_leaf=lambda node: node is not new)
    if _is_leaf(old) or _is_leaf(new) or {key for key, _ in olds} != {key for key, _ in news}:
        raise ValueError(
            f"At {dotted(keys)!r}, the new gradients hold {_outline(new)}; expected {_outline(old)}."
        )
    children = dict(news)
    return jax.tree.unflatten(
        treedef, [_merge(child, children[key], weight, keys + key) for key, child in olds]
    )


def _outline(node: Any) -> str:
    return describe(value_of(node)) if _is_leaf(node) else listing(flatten(node, is_gradient).paths)


def _add(old: Any, new: Any, weight: Any) -> Gradient:
    so_far = value_or_zeros(old)
    total = (so_far + _weighted(value_or_zeros(new), weight)).astype(so_far.dtype)
    if isinstance(new, Maybe) and weight is not None:  # a weight such as 0/0 must not reach an absent leaf
        total = jnp.where(new.present, total, so_far)
    return Maybe(total, jnp.logical_or(old.present, flag_of(new))) if isinstance(old, Maybe) else total


def _keep_if(grad: Gradient, present: Any) -> Gradient:
    if grad is None or present is False:
        return None
    if present is True:
        return grad
    if isinstance(grad, Maybe):
        return Maybe(grad.value, jnp.logical_and(grad.present, present))
    return Maybe(grad, jnp.asarray(present))


def mask(grads: PyTree, present: PyTree) -> PyTree:
    """Makes gradients absent where `present` is false. An absent gradient stays absent.

    Args:
        grads: A gradient tree.
        present: A boolean, or a prefix tree of them. Python's `False` gives `None`; an array gives a `Maybe`.

    Example:
        >>> mask({"a": 1.0, "b": 2.0}, {"a": True, "b": False})
        {'a': 1.0, 'b': None}
    """
    flags = flatten(present).by_path()
    for path, flag in flags.items():
        check_flag(flag, f"The flag at {path!r}" if path else "The flag")

    def apply(path: str, grad: Gradient) -> Gradient:
        owner = next((ancestor for ancestor in lineage(path) if ancestor in flags), None)
        if owner is not None:
            return _keep_if(grad, flags[owner])
        if grad is None:
            return None
        raise ValueError(f"No flag covers the gradient at {path!r}; the flags are at {listing(flags)}.")

    flat = flatten(grads, is_gradient)
    return flat.rebuild(map(apply, flat.paths, flat.leaves))


def freeze(grads: PyTree, pattern: Pattern, when: Any = True) -> PyTree:
    """Makes the gradients that `pattern` selects absent while `when` is true.

    Args:
        grads: A gradient tree.
        pattern: A glob on the dotted path, a list of globs, or a function of `(path, leaf)`.
        when: Python's `True` gives `None`. An array, such as `state.count < 100`, gives a `Maybe`, so
            that unfreezing needs no new compilation.
    """
    pattern = check_pattern(pattern)
    check_flag(when, "when")
    present = not when if isinstance(when, bool) else jnp.logical_not(when)
    flat = flatten(grads, is_gradient)
    chosen = [
        _could_hold(pattern, path) if grad is None else matches(pattern, path, value_of(grad))
        for path, grad in flat.by_path().items()
    ]
    if flat.paths and not any(chosen):
        raise ValueError(f"The pattern {pattern!r} matches no gradient. The paths are {listing(flat.paths)}.")
    return flat.rebuild(
        _keep_if(grad, present) if hit else grad for grad, hit in zip(flat.leaves, chosen, strict=True)
    )


def _could_hold(pattern: Pattern, path: str) -> bool:
    """Whether the leaf or subtree that a `None` at `path` stands for might match."""
    if callable(pattern) or not path or matches(pattern, path, None):
        return True
    for glob in (pattern,) if isinstance(pattern, str) else pattern:
        start = re.split(r"[*?\[]", glob)[0]
        if start.startswith(f"{path}.") or (start != glob and path.startswith(start)):
            return True
    return False


def densify(grads: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
    """Returns plain arrays and flags, for code that knows neither `None` nor `Maybe`.

    Both trees have the structure of `params`, and absent gradients are zeros. `mask(dense, present)`
    gives the same gradients back.
    """
    flat = flatten_params(params)
    aligned = align(grads, flat)
    dense = (
        jnp.zeros_like(param) if grad is None else value_or_zeros(grad)
        for grad, param in zip(aligned, flat.leaves, strict=True)
    )
    return flat.rebuild(dense), flat.rebuild(jnp.asarray(flag_of(grad)) for grad in aligned)
