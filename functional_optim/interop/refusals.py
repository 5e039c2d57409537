"""Refusing what cannot be carried over, unless the caller names it in `ignore=`."""

from collections.abc import Collection, Iterable
from typing import TypeAlias

from functional_optim.base.messages import listing

Ignore: TypeAlias = str | Collection[str]
"""The names of files, entries and hooks that a run may go on without, as the errors spell them."""


def is_ignored(name: str, ignore: Ignore) -> bool:
    """Whether the caller has said that the run may go on without `name`."""
    return name == ignore if isinstance(ignore, str) else name in ignore


def check_ignored(names: Iterable[object], ignore: Ignore, problem: str) -> None:
    """Raises unless `ignore` has each of `names`. The others take the place of `{}` in `problem`."""
    if left := sorted({str(name) for name in names if not is_ignored(str(name), ignore)}):
        raise ValueError(
            f"{problem.replace('{}', listing(left), 1)} To go on regardless, pass ignore={left}."
        )
