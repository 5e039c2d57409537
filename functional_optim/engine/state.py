"""The optimizer's state, and the check that it was made for given parameters."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.backends.interface import REMAINDER, SCALE
from functional_optim.base.messages import describe, listing
from functional_optim.base.paths import Flat, flatten
from functional_optim.base.stacks import Stack
from functional_optim.base.types import PyTree


class State(NamedTuple):
    """An optimizer's state. Its structure, dtypes and shardings never change from `init` on.

    Attributes:
        count: The calls of `step` so far, skipped ones included. Schedules follow it.
        steps: The steps that each leaf has taken, as one int32 vector in flattening order. A stacked leaf
            has an entry for each slice. An entry is negated while SGD's momentum has been 0 in all its steps.
        slots: A parameter-shaped tree under each of torch's names, such as `"exp_avg"`, and under those of
            masters and of 8-bit scales. It holds `None` for a leaf that has no such state.
        scalars: State that is one number for each leaf, such as NAdam's `"mu_product"`, packed like `steps`.
        skipped: The steps that were skipped for a non-finite gradient.
        scheduler: The scheduler's own state, such as the best metric so far. Most schedulers need none.
        layout: The format's version. Its key is a digest of the parameters' paths, so restoring the state
            for another tree fails even if `steps` has the right length. Each stacked leaf adds a key that
            records its axes.

    Examples:
        >>> state = fo.adamw().init({"w": jnp.ones(2)})
        >>> int(state.count), sorted(state.slots)
        (0, ['exp_avg', 'exp_avg_sq'])
    """

    count: jax.Array  # type: ignore[assignment]
    steps: jax.Array
    slots: dict[str, PyTree]
    scalars: dict[str, jax.Array]
    skipped: jax.Array
    scheduler: dict[str, PyTree]
    layout: dict[str, jax.Array]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def layout_key(paths: Sequence[str]) -> str:
    """The key in `State.layout` of a state for these paths."""
    return "paths_" + _digest("\n".join(paths))


def make_layout(paths: Sequence[str], stacks: Sequence[Stack], slots: Iterable[str]) -> dict[str, jax.Array]:
    """Returns `State.layout`, for a state whose slots have these names.

    Format 2 adds stacks, 8-bit slots and compact masters. A state that has none of them is still format 1.
    """
    keys = [
        "_".join(["stack", _digest(path), *map("{}x{}".format, *stack)])
        for path, stack in zip(paths, stacks, strict=True)
        if stack.axes
    ]
    version = 2 if keys or any(name == REMAINDER or name.endswith(SCALE) for name in slots) else 1
    return {key: jnp.full((), version, jnp.int32) for key in (layout_key(paths), *keys)}


def _stacks_in(state: State, paths: Sequence[str]) -> list[Stack]:
    found = {}
    for kind, digest, *axes in (key.split("_") for key in state.layout):
        if kind == "stack":
            found[digest] = Stack(*zip(*(map(int, axis.split("x")) for axis in axes), strict=True))
    return [found.get(_digest(path), Stack()) if found else Stack() for path in paths]


def check_layout(state: State, params: Flat) -> list[Stack]:
    """Raises unless `state` was made for parameters with these paths. Returns how it has each one stacked."""
    if not isinstance(state, State):
        raise TypeError(f"The state is {describe(state)}; expected the fo.State that init returned.")
    if layout_key(params.paths) not in state.layout:
        theirs = list(dict.fromkeys(path for tree in state.slots.values() for path in flatten(tree).paths))
        new, gone = sorted({*params.paths} - {*theirs}), sorted({*theirs} - {*params.paths})
        if theirs and (new or gone):
            detail = f"Only in the parameters: {listing(new)}. Only in the state: {listing(gone)}."
        else:
            detail = f"It has {np.size(state.steps)} leaves; expected, in order, {listing(params.paths)}."
        raise ValueError(f"The state was made for another parameter tree. {detail}")
    stacks = _stacks_in(state, params.paths)
    expected = (sum(stack.size for stack in stacks),)
    for name, vector in {
        "steps": state.steps,
        **{f"scalars[{k!r}]": v for k, v in state.scalars.items()},
    }.items():
        if np.shape(vector) != expected:
            raise ValueError(f"state.{name} has shape {np.shape(vector)}; expected {expected}.")
    return stacks
