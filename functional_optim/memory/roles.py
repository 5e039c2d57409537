"""Telling a step's parameters, gradients and optimizer state apart, among its arguments and results."""

import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.paths import flatten
from functional_optim.base.types import PyTree
from functional_optim.engine.state import State, layout_key
from functional_optim.gradients.leaves import Maybe, is_gradient, value_of

_Kind = enum.IntEnum("_Kind", ["AVERAGE", "GRADIENT", "WEIGHTS", "UNKNOWN"])
_GRADIENT = re.compile(r"grad", re.IGNORECASE)
_WEIGHTS = re.compile(r"param|model|weight|teacher|target|(?<![a-z])ema", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """One array that enters or leaves the step.

    Attributes:
        name: Its place among the arguments, as JAX writes it.
        shape: Its whole shape.
        dtype: Its dtype.
        bytes: What it takes on one device.
        var: Its variable in the jaxpr.
        donated: Whether the caller donates it.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    bytes: int
    var: object
    donated: bool = False


class Part(NamedTuple):
    """A named subtree of buffers."""

    name: str
    tree: PyTree

    @property
    def buffers(self) -> list[Buffer]:
        """The leaves."""
        return jax.tree.leaves(self.tree)


class Roles(NamedTuple):
    """What the parts of a step are for.

    `averages` are the `fo.Average`s that it updates. `trains` says whether it returns an optimizer's state.
    """

    parameters: list[Part]
    states: list[Part]
    gradients_in: list[Part]
    gradients_out: list[Part]
    averages: list[Part]
    trains: bool


def _find(trees: Sequence[PyTree], wanted: Callable[[Part], bool], taken: Sequence[Part] = ()) -> list[Part]:
    """The outermost subtrees that are `wanted` and share no buffer with `taken`, in order."""
    used = {buffer for part in taken for buffer in part.buffers}

    def visit(tree: PyTree) -> Iterator[Part]:
        leaves = jax.tree.leaves_with_path(tree)
        if all(buffer in used for _, buffer in leaves):
            return
        keys, first = leaves[0]
        part = Part(first.name.removesuffix(jax.tree_util.keystr(keys)), tree)
        if used.isdisjoint(part.buffers) and wanted(part):
            yield part
        elif not isinstance(tree, Buffer):
            for child in jax.tree.leaves(tree, is_leaf=lambda node: node is not tree):
                yield from visit(child)

    return [part for tree in trees for part in visit(tree)]


def _is_state(part: Part) -> bool:
    home = type(part.tree).__module__.partition(".")[0]
    return home in ("functional_optim", "optax") and type(part.tree).__name__.endswith("State")


def _is_average(part: Part) -> bool:
    return (type(part.tree).__module__, type(part.tree).__name__) == ("functional_optim.averaging", "Average")


def _shapes(tree: PyTree) -> dict[str, tuple[int, ...]] | None:
    """The shape at each path, or `None` for a tree that could be neither parameters nor gradients."""
    try:
        leaves = flatten(tree, is_gradient).by_path()
    except ValueError:
        return None
    values = {path: value_of(leaf) for path, leaf in leaves.items() if leaf is not None}
    if not all(isinstance(value, Buffer) for value in values.values()):
        return None
    if values and not any(jnp.issubdtype(value.dtype, jnp.inexact) for value in values.values()):
        return None  # frozen leaves may be integers, but not all leaves
    return {path: value.shape for path, value in values.items()}


def _has_flags(tree: PyTree) -> bool:
    return any(isinstance(leaf, Maybe) for leaf in jax.tree.leaves(tree, is_leaf=is_gradient))


def _trained_by(state: State, part: Part) -> bool:
    return _shapes(part.tree) is not None and layout_key(flatten(part.tree).paths) in state.layout


def _parameters(arguments: Sequence[PyTree], states: Sequence[Part], results: PyTree) -> list[Part]:
    """For each `fo.State`, the tree that it was made for. If there is none, a guess from the names."""
    returned = {buffer.shape for buffer in jax.tree.leaves(results)}

    def doubt(part: Part) -> tuple[bool, bool]:
        named = re.search(r"(?<!\w)(params?|model)\b", part.name)
        return not named, any(buffer.shape not in returned for buffer in part.buffers)

    def likeliest(wanted: Callable[[Part], bool]) -> list[Part]:
        candidates = _find(arguments, wanted, [*states, *parameters])
        candidates = [part for part in candidates if not _GRADIENT.search(part.name)]
        return sorted(candidates, key=doubt)[:1]

    parameters: list[Part] = []
    for state in _find([state.tree for state in states], lambda part: isinstance(part.tree, State)):
        parameters += likeliest(functools.partial(_trained_by, state.tree))
    if not parameters:  # the optimizer is not ours
        parameters = likeliest(lambda part: bool(re.search(r"(params?|model)\W*$", part.name)))
    if not parameters:
        parameters = likeliest(lambda part: bool(_shapes(part.tree)))
    return parameters


def _sources(jaxpr: Any, results: Sequence[Buffer]) -> set[int]:
    """The ids of the variables that `results` may depend on."""
    needed = {id(buffer.var) for buffer in results}
    for equation in reversed(jaxpr.eqns):
        if any(id(var) in needed for var in equation.outvars):
            needed.update(map(id, equation.invars))
    return needed


def roles_of(jaxpr: Any, arguments: Sequence[PyTree], results: PyTree) -> Roles:
    """Sorts the trees of `Buffer`s that a step takes and returns.

    A further tree with the parameters' shapes may be gradients, or a copy of the weights such as a moving
    average. The first of these rules that applies decides:

    1. It is gradients if it holds a `Maybe`, or has "grad" in its name.
    2. It is a copy if the step reads it but does not use it for the update, or if its name says so.
    3. It is gradients if the step returns it.
    """
    states, new_states = _find(arguments, _is_state), _find([results], _is_state)
    parameters = _parameters(arguments, states, results)
    layouts = [_shapes(part.tree) or {} for part in parameters]

    def mirrors(part: Part) -> bool:
        shapes = _shapes(part.tree)
        return shapes is not None and any(shapes.items() <= layout.items() for layout in layouts)

    twins = _find(arguments, mirrors, [*states, *parameters])
    returned = _find([results], mirrors, new_states)
    plain = [part for part in returned if not _has_flags(part.tree)]
    updated = plain[: len(parameters)] if new_states else []
    taken = set(map(id, updated))
    spare = [part for part in returned if id(part) not in taken]
    effective = _sources(jaxpr, [buffer for part in (*new_states, *updated) for buffer in part.buffers])
    read = _sources(jaxpr, jax.tree.leaves(results))

    # A result has no name that would tell gradients from weights. So each `spare` result is taken to be the
    # new value of one of the `twins` among the arguments, starting with those whose kind is clearest.
    def kind(part: Part) -> _Kind:
        variables = {id(buffer.var) for buffer in part.buffers}
        if _has_flags(part.tree) or _GRADIENT.search(part.name):
            return _Kind.GRADIENT
        if variables & read and not variables & effective:
            return _Kind.AVERAGE
        return _Kind.WEIGHTS if _WEIGHTS.search(part.name) else _Kind.UNKNOWN

    twins.sort(key=kind)
    kinds = list(map(kind, twins))
    gradients = []
    for index, part in enumerate(twins):
        is_returned = index < len(spare)
        if kinds[index] == _Kind.GRADIENT or (kinds[index] == _Kind.UNKNOWN and is_returned):
            gradients.append(part)
    copies = sum(each in (_Kind.AVERAGE, _Kind.WEIGHTS) for each in kinds[: len(spare)])
    gradients_out = sorted(spare, key=lambda part: _has_flags(part.tree))[copies:]
    averages = _find(arguments, _is_average)[: len(_find([results], _is_average))]
    return Roles(parameters, states, gradients, gradients_out, averages, bool(new_states))
