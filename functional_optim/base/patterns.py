"""Patterns, which select leaves by their paths."""

import fnmatch
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Pattern: TypeAlias = str | Sequence[str] | Callable[[str, Any], bool]


def check_pattern(pattern: Any) -> Pattern:
    """Returns `pattern` in a hashable form, or raises if it is no pattern."""
    if isinstance(pattern, str) or callable(pattern):
        return pattern
    if isinstance(pattern, list | tuple) and all(isinstance(glob, str) for glob in pattern):
        return tuple(pattern)
    raise TypeError(
        f"The pattern is {pattern!r}; expected a glob, a list of globs, or a function of (path, leaf)."
    )


def matches(pattern: Pattern, path: str, leaf: Any) -> bool:
    """Whether a glob, one of several globs, or a predicate selects the leaf at `path`."""
    if callable(pattern):
        return bool(pattern(path, leaf))
    globs = (pattern,) if isinstance(pattern, str) else pattern
    return path in globs or any(fnmatch.fnmatchcase(path, glob) for glob in globs)
