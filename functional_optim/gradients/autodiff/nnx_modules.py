"""Differentiating a function of NNX modules, which it may change. Flax is never imported from here."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from functional_optim.base.messages import describe
from functional_optim.base.types import PyTree
from functional_optim.jax_compat.passing_through import is_passed_through

_TAG = "functional_optim.grad"


def position_and_filter(argnum: Any) -> tuple[Any, Any]:
    """Takes an `nnx.DiffState` apart. Anything else comes back with `None` for the filter."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(argnum, nnx.DiffState):
        return argnum.argnum, argnum.filter
    return argnum, None


class Arguments:
    """A call's arguments, which may be passed into a transformation as pytrees and come out again."""

    def __init__(self, arguments: Mapping[Any, Any], filters: Mapping[int, Any]) -> None:
        self.arguments = arguments
        self.trained: dict[int, PyTree] = {position: arguments[position] for position in filters}

    def entered(self, trained: Mapping[int, PyTree]) -> Mapping[Any, Any]:
        """The arguments for the function, with other values in place of those that are trained."""
        return {**self.arguments, **trained}

    def leaving(self, aux: Any) -> PyTree:
        """What the transformed function must return beside the loss: `aux`, and any changed modules."""
        return aux

    def left(self, carried: PyTree) -> Any:
        """Takes the result of `leaving` after the transformation, and returns `aux`."""
        return carried


@contextlib.contextmanager
def lifted(
    arguments: Mapping[Any, Any], filters: Mapping[int, Any], as_modules: bool = False
) -> Iterator[Arguments]:
    """Prepares `arguments`, of which those at the keys of `filters` are trained, for one transformation.

    What is trained of a module is its `nnx.State`, or with `as_modules` the whole module as a pytree.
    """
    nnx = sys.modules.get("flax.nnx")
    for position, chosen in filters.items():
        if chosen is not None and not _holds_node(nnx, arguments[position]):
            raise TypeError(
                f"Argument {position} is {describe(arguments[position])}; "
                "expected an NNX module, as argnums has a DiffState for it."
            )
    if nnx is None or not any(_holds_node(nnx, argument) for argument in arguments.values()):
        yield Arguments(arguments, filters)
    else:
        with nnx.update_context(_TAG):
            yield _WithModules(nnx, arguments, filters, as_modules)


def is_node(nnx: Any, node: Any) -> bool:
    """Whether something is a module or a variable: an object that may be shared, and changed in place."""
    return isinstance(node, nnx.Variable) or nnx.graph.is_graph_node(node)


def _holds_node(nnx: Any, tree: PyTree) -> bool:
    is_leaf = functools.partial(is_node, nnx)
    return any(map(is_leaf, flattened(tree, is_leaf)[0]))


def _refs_in(nnx: Any, nodes: list[Any]) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(nnx.state(nodes, graph=True)) if isinstance(leaf, jax.Ref)]


def flattened(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Any]:
    """The leaves and the structure of an argument."""
    try:
        return jax.tree.flatten(tree, is_leaf=is_leaf)
    except ValueError:  # an argument may be anything, such as a dict whose keys cannot be sorted
        return [tree], jax.tree.structure(0)


class _WithModules(Arguments):
    """Splits each module into its trained state and the rest, and writes back what the loss changed."""

    def __init__(
        self, nnx: Any, arguments: Mapping[Any, Any], filters: Mapping[int, Any], as_modules: bool
    ) -> None:
        self.nnx, self.order, self.trained, self.as_modules = nnx, list(arguments), {}, as_modules
        self.parts: dict[Any, tuple[Any, list[Any], dict[int, Any]]] = {}
        self.outer: list[Any] = []
        self.inner: list[Any] = []
        self.before: Any = None
        with nnx.split_context(_TAG) as context:
            # A variable that several arguments share goes with the first, so the trained ones come first.
            for key, chosen in filters.items():
                if as_modules and (ties := nnx.find_duplicates(arguments[key])):
                    raise ValueError(
                        f"Argument {key} shares variables, at {ties[0]}, which a pytree would train apart; "
                        "expected neither graph=False nor graph_updates=False."
                    )
                differentiated = nnx.Param if chosen is None else chosen
                wanted = [...] if as_modules else [differentiated, ...]
                treedef, leaves, _ = self._split(context, key, arguments[key], *wanted)
                trained = arguments[key] if as_modules else treedef.unflatten(leaves)
                # JAX would accumulate the gradient of a ref into another ref, and not return it.
                self.trained[key] = jax.tree.map(_read, trained)
            for key, argument in arguments.items():
                if key not in filters:
                    self._split(context, key, argument)
        self.outer_refs = _refs_in(nnx, self.outer)

    def _split(self, context: Any, key: Any, argument: Any, *filters: Any) -> Any:
        leaves, treedef = flattened(argument, functools.partial(is_node, self.nnx))
        nodes = {}
        for i, leaf in enumerate(leaves):
            if is_node(self.nnx, leaf):
                # As in `nnx.grad`, a variable outside any module is differentiated whatever its type.
                nodes[i] = context.split(leaf, *(() if isinstance(leaf, self.nnx.Variable) else filters))
                self.outer.append(leaf)
        if nodes or filters:
            self.parts[key] = treedef, [nodes[i][1] if i in nodes else x for i, x in enumerate(leaves)], nodes
        else:  # the function gets the very object, which it may change
            self.parts[key] = jax.tree.structure(0), [argument], {}
        return self.parts[key]

    def entered(self, trained: Mapping[int, PyTree]) -> Mapping[Any, Any]:
        arguments = {}
        with self.nnx.merge_context(_TAG, True) as context:
            for key, (treedef, before, nodes) in self.parts.items():
                leaves = treedef.flatten_up_to(trained[key]) if key in trained else list(before)
                for i, (graph, _, *rest) in nodes.items():
                    if self.as_modules and key in trained:
                        leaves[i] = self.nnx.split(leaves[i], graph=True)[1]
                    # JAX has rebuilt the trained variables, and the others need the same to be mutable here.
                    state = jax.tree.map(_held_like, before[i], leaves[i])
                    leaves[i] = context.merge(graph, state, *jax.tree.map(lambda x: x, rest))
                    self.inner.append(leaves[i])
                arguments[key] = treedef.unflatten(leaves)
        self.before = jax.tree.flatten(self.nnx.split(self.inner, graph=True)), _refs_in(self.nnx, self.inner)
        return {key: arguments[key] for key in self.order}

    def leaving(self, aux: Any) -> PyTree:
        inner, ((old, before), refs) = self.inner, self.before
        self.inner, self.before = [], None  # they hold tracers, which must not outlive the transformation
        new, after = jax.tree.flatten(self.nnx.split(inner, graph=True))
        if before == after and not all(map(operator.is_, old, new)):
            # A loop or a `jit` hands back new objects for the variables that it only read.
            new = [
                earlier if is_passed_through(earlier, value) else value
                for earlier, value in zip(old, new, strict=True)
            ]
            self.nnx.update(inner, jax.tree.unflatten(after, new)[1])
        # Flax gives the loss copies of a variable's refs, and does not copy back what was written to them.
        copies = {i: ref[...] for i, ref in enumerate(refs) if ref is not self.outer_refs[i]}
        # A module that is only read may belong to an outer trace, where Flax would refuse to write it.
        unchanged = before == after and all(map(operator.is_, old, new)) and not _holds_node(self.nnx, aux)
        # A `hijax` variable is a leaf itself, so a write to it does not show.
        if unchanged and not any(isinstance(leaf, self.nnx.Variable) for leaf in new):
            return {"aux": aux, "refs": copies}
        return {"changed": self.nnx.to_tree((inner, aux), ctxtag=_TAG), "refs": copies}

    def left(self, carried: PyTree) -> Any:
        aux = carried.get("aux")
        if "changed" in carried:
            aux = self.nnx.from_tree(carried["changed"], ctxtag=_TAG, is_inner=False)[1]
        for i, value in carried["refs"].items():
            self.outer_refs[i][...] = value
        return aux


def _read(leaf: Any) -> Any:
    return leaf[...] if isinstance(leaf, jax.Ref) else leaf


def _held_like(original: Any, leaf: Any) -> Any:
    """Undoes `_read`."""
    return jax.new_ref(leaf) if isinstance(original, jax.Ref) and not isinstance(leaf, jax.Ref) else leaf
