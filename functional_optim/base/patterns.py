"""Patterns, which select leaves by their paths."""

import fnmatch
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import is_numeric
from functional_optim.base.messages import check_inexact, listing
from functional_optim.base.paths import Flat, flatten
from functional_optim.base.types import Pattern

_EXPECTED = "expected a glob, a list of globs, or a function of (path, leaf)"


def check_pattern(pattern: object) -> Pattern:
    """Returns `pattern` in a hashable form, or raises if it is no pattern."""
    if isinstance(pattern, str):
        return pattern
    if isinstance(pattern, list | tuple) and all(isinstance(glob, str) for glob in pattern):
        return tuple(pattern)
    if _is_mask(pattern):
        chosen = [path for path, flag in flatten(pattern).by_path().items() if flag is True]
        raise TypeError(
            f"The pattern is a tree of booleans; {_EXPECTED}. List the paths that it selects"
            + (f": [{listing(chosen)}]." if chosen else ".")
        )
    if not callable(pattern):
        raise TypeError(f"The pattern is {pattern!r}; {_EXPECTED}.")
    if not _takes_two_arguments(pattern):
        raise TypeError(
            f"The pattern {pattern!r} cannot be called with two arguments; {_EXPECTED}. Unlike optax's "
            "masks, it is called for each leaf, as in lambda path, leaf: leaf.ndim > 1."
        )
    return pattern


def _is_mask(tree: object) -> bool:
    """Whether `tree` is a container of booleans. An Equinox module of booleans is also callable."""
    if isinstance(tree, functools.partial) or jax.tree_util.all_leaves([tree]):
        return False
    leaves = jax.tree.leaves(tree)
    return bool(leaves) and all(is_numeric(leaf) and jnp.result_type(leaf) == jnp.bool_ for leaf in leaves)


def _takes_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind("path", "leaf")
    except ValueError:  # some built-in functions have no signature
        return True
    except TypeError:
        return False
    return True


def matches(pattern: Pattern, path: str, leaf: Any) -> bool:
    """Whether a glob, one of several globs, or a predicate selects the leaf at `path`."""
    if callable(pattern):
        return bool(pattern(path, leaf))
    globs = (pattern,) if isinstance(pattern, str) else pattern
    return path in globs or any(fnmatch.fnmatchcase(path, glob) for glob in globs)


def literal_prefix(glob: str) -> str:
    """What comes before a glob's first wildcard."""
    return re.split(r"[*?\[]", glob, maxsplit=1)[0]


def select(pattern: Pattern, tree: Flat) -> list[int]:
    """The indices of the leaves that `pattern` matches, in ascending order.

    A glob is tried only on the paths that contain its literal parts. `tree` caches its sorted paths for that
    search, so pass the same `tree` for all patterns.
    """
    if callable(pattern):
        return [i for i, path in enumerate(tree.paths) if pattern(path, tree.leaves[i])]
    hits: set[int] = set()
    for glob in (pattern,) if isinstance(pattern, str) else pattern:
        prefix = literal_prefix(glob)
        near = tree.starting_with(prefix)
        if prefix == glob:
            hits.update(i for i in near[:1] if tree.paths[i] == glob)
            continue
        for part in re.split(r"[*?]", glob.partition("[")[0])[1:]:
            near = [i for i in near if part in tree.paths[i]] if part else near
        hits.update(i for i in near if matches(glob, tree.paths[i], None))
    return sorted(hits)


def first_matches(patterns: Sequence[Pattern], params: Flat, argument: str) -> dict[int, int]:
    """Maps the index of each matching leaf to that of its first pattern. Each pattern must match."""
    owners: dict[int, int] = {}
    for owner, pattern in enumerate(patterns):
        if not (hits := select(pattern, params)):
            raise ValueError(
                f"The pattern {pattern!r} of {argument}= matches no parameter. "
                f"The paths are {listing(params.paths)}."
            )
        for index in hits:
            owners.setdefault(index, owner)
    return owners


def unfrozen(frozen: Pattern | None, params: Flat) -> dict[str, Any]:
    """The leaves that `frozen` does not select, by path. They must be floating-point or complex."""
    skipped = {} if frozen is None else first_matches([frozen], params, "frozen")
    leaves = {path: params.leaves[index] for index, path in enumerate(params.paths) if index not in skipped}
    for path, leaf in leaves.items():
        check_inexact(leaf, f"The parameter {path!r}", " Name it in frozen=, or put None in its place.")
    if not leaves:
        raise ValueError("The parameters hold no array that is not frozen; expected at least one.")
    return leaves
