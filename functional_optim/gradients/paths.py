"""Names for the leaves of a tree, and the matching of gradients and patterns against them."""

import collections
import difflib
import fnmatch
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from functional_optim.gradients.leaves import Gradient, PyTree, check_gradient, check_inexact, is_gradient

Pattern: TypeAlias = str | Sequence[str] | Callable[[str, Any], bool]

# Flax wraps an array in a box that carries its metadata. A box adds nothing to a path.
_BOXES = (("flax.nnx", "Variable"), ("flax.core.meta", "AxisMetadata"))


class Flat(NamedTuple):
    """A flattened tree, with the dotted path of each leaf."""

    paths: list[str]
    leaves: list[Any]
    treedef: Any

    def by_path(self) -> dict[str, Any]:
        """The leaves under their paths, in flattening order."""
        return dict(zip(self.paths, self.leaves, strict=True))

    def rebuild(self, leaves: Iterable[Any]) -> PyTree:
        """The same tree around other leaves."""
        return self.treedef.unflatten(leaves)


def dotted(keys: Sequence[Any]) -> str:
    """Joins JAX's path keys with dots."""
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=".")


def _box_types() -> tuple[type, ...]:
    return tuple(getattr(sys.modules[module], name) for module, name in _BOXES if module in sys.modules)


def unbox_reshaped(tree: PyTree, params: PyTree) -> PyTree:
    """Takes Flax's box off each array whose shape is not its parameter's, as the box's sharding is wrong."""
    boxes = _box_types()

    def fit(param: Any, node: Any) -> Any:
        own, model = jax.tree.leaves(node), jax.tree.leaves(param)
        return own[0] if len(own) == 1 and own[0].shape != getattr(model[0], "shape", ()) else node

    return jax.tree.map(fit, params, tree, is_leaf=lambda node: isinstance(node, boxes)) if boxes else tree


def _box_keys(tree: PyTree) -> set[tuple[Any, ...]]:
    boxes = _box_types()
    if not boxes:
        return set()
    nodes, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: isinstance(node, boxes))
    return {keys for keys, node in nodes if isinstance(node, boxes)}


def flatten(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> Flat:
    """Flattens `tree` and names its leaves. Two leaves with one path are an error."""
    nodes, treedef = jax.tree.flatten_with_path(tree, is_leaf=is_leaf)
    boxes = _box_keys(tree)
    paths = [dotted(keys[:-1] if boxes and keys[:-1] in boxes else keys) for keys, _ in nodes]
    if len(set(paths)) < len(paths):
        path, times = collections.Counter(paths).most_common(1)[0]
        raise ValueError(f"{times} leaves have the path {path!r}; expected one. Rename a key that has a dot.")
    return Flat(paths, [leaf for _, leaf in nodes], treedef)


def flatten_params(params: PyTree) -> Flat:
    """Flattens parameters, all of which must be floating-point or complex arrays."""
    flat = flatten(params)
    for path, leaf in zip(flat.paths, flat.leaves, strict=True):
        check_inexact(leaf, f"The parameter {path!r}", " Put None in its place if it is not trained.")
    return flat


def lineage(path: str) -> Iterator[str]:
    """Yields `path`, then each of its ancestors, down to the root's empty path."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def listing(names: Iterable[str], most: int = 8) -> str:
    """The first few names, for an error message."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(map(repr, names[:most])) or "none") + rest


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt name, if one is near."""
    near = difflib.get_close_matches(name, list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def align(grads: PyTree, params: Flat) -> list[Gradient]:
    """Returns the checked gradient of each parameter, with `None` for those that have none."""
    given = flatten(grads, is_gradient).by_path()
    known = params.by_path()
    if given.keys() != known.keys():
        _check_keys(given, params)
        _check_sequences(grads, given, params)
    for path, grad in given.items():
        if grad is not None:
            check_gradient(grad, known[path], path)
    return [given.get(path) for path in params.paths]


def _check_keys(given: dict[str, Gradient], params: Flat) -> None:
    # A None may stand for any subtree, or mirror a place where the parameters hold no leaf.
    def is_end(node: Any) -> bool:
        return not jax.tree.leaves(node)

    places = flatten(params.rebuild(params.leaves), is_end)
    inner = {ancestor for path in places.paths for ancestor in lineage(path)}
    empty = {path for path, node in places.by_path().items() if is_end(node)}
    leaves = set(params.paths)
    for path, grad in given.items():
        if path in leaves or (grad is None and (path in inner or not empty.isdisjoint(lineage(path)))):
            continue
        raise ValueError(
            f"There is a gradient at {path!r}, but no such parameter.{suggestion(path, params.paths)} "
            f"The parameters are {listing(params.paths)}."
        )


def _check_sequences(grads: PyTree, given: dict[str, Gradient], params: Flat) -> None:
    # A missing key is an absent gradient, but a short list would shift gradients onto other parameters.
    reached = {ancestor for path in given for ancestor in lineage(path)}
    for keys, _ in jax.tree.flatten_with_path(params.rebuild(params.leaves))[0]:
        for depth, key in enumerate(keys):
            parent, child = dotted(keys[:depth]), dotted(keys[: depth + 1])
            if parent in given or parent not in reached:
                break
            if isinstance(key, jax.tree_util.SequenceKey) and child not in reached:
                if not _holds(grads, child):
                    raise ValueError(
                        f"The sequence of gradients has no entry {child!r}; expected one for each "
                        "parameter. Put None in the place of an absent gradient."
                    )
                break


def _holds(tree: PyTree, path: str) -> bool:
    nodes = flatten(tree, lambda node: not isinstance(node, list | tuple) and not jax.tree.leaves(node))
    return any(path in lineage(other) for other in nodes.paths)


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
