"""Recursion that does not use Python's stack.

JAX spends most of the recursion limit on a deeply nested loss. Code that followed the nesting with calls of
its own would fail on losses that `jax.grad` takes.
"""

from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Work: TypeAlias = Generator[Any, Any, T]
"""A generator that writes `result = yield other_work(...)` where a function would call itself."""


def finish(work: Work[T]) -> T:
    """Runs `work`, and all the work that it yields, and returns its result."""
    stack, result = [work], None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as done:
            stack.pop()
            result = done.value
    return result  # type: ignore[return-value]
