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

_TAG = "functional_optim.grad"


def position_and_filter(argnum: Any) -> tuple[Any, Any]:
    """Takes an `nnx.DiffState` apart. Anything else comes back with `None` for the filter."""
    nnx = sys.modules.get("flax.nnx")
    return (argnum.argnum, argnum.filter) if nnx and isinstance(argnum, nnx.DiffState) else (argnum, None)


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
def lifted(arguments: Mapping[Any, Any], filters: Mapping[int, Any]) -> Iterator[Arguments]:
    """Prepares `arguments`, of which those at the keys of `filters` are trained, for one transformation."""
    nnx = sys.modules.get("flax.nnx")
    for position, chosen in filters.items():
        if chosen is not None and not _holds_module(nnx, arguments[position]):
            raise TypeError(
                f"Argument {position} is {describe(arguments[position])}; "
                "expected an NNX module, as argnums has a DiffState for it."
            )
    if nnx is None or not any(_holds_module(nnx, argument) for argument in arguments.values()):
        yield Arguments(arguments, filters)
    else:
        with nnx.update_context(_TAG):
            yield _WithModules(nnx, arguments, filters)


def _is_module(nnx: Any, node: Any) -> bool:
    return nnx.graph.is_graph_node(node) and not isinstance(node, nnx.Variable)


def _holds_module(nnx: Any, tree: PyTree) -> bool:
    is_module = functools.partial(_is_module, nnx)
    return any(map(is_module, _flattened(tree, is_module)[0]))


def _flattened(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Any]:
    try:
        return jax.tree.flatten(tree, is_leaf=is_leaf)
    except ValueError:  # an argument may be anything, such as a dict whose keys cannot be sorted
        return [tree], jax.tree.structure(0)


class _WithModules(Arguments):
    """Splits each module into its trained state and the rest, and writes back what the loss changed."""

    def __init__(self, nnx: Any, arguments: Mapping[Any, Any], filters: Mapping[int, Any]) -> None:
        self.nnx, self.order, self.trained = nnx, list(arguments), {}
        self.parts: dict[Any, tuple[Any, list[Any], dict[int, Any]]] = {}
        self.inner: list[Any] = []
        self.before: Any = None
        with nnx.split_context(_TAG) as context:
            # A variable that several arguments share goes with the first, so the trained ones come first.
            for key, chosen in filters.items():
                treedef, leaves, _ = self._split(
                    context, key, arguments[key], nnx.Param if chosen is None else chosen, ...
                )
                self.trained[key] = treedef.unflatten(leaves)
            for key, argument in arguments.items():
                if key not in filters:
                    self._split(context, key, argument)

    def _split(self, context: Any, key: Any, argument: Any, *filters: Any) -> Any:
        def is_node(node: Any) -> bool:  # a variable that is trained on its own is a plain pytree
            return _is_module(self.nnx, node) or (not filters and isinstance(node, self.nnx.Variable))

        leaves, treedef = _flattened(argument, is_node)
        nodes = {i: context.split(leaf, *filters) for i, leaf in enumerate(leaves) if is_node(leaf)}
        if nodes or filters:
            self.parts[key] = treedef, [nodes[i][1] if i in nodes else x for i, x in enumerate(leaves)], nodes
        else:  # the function gets the very object, which it may change
            self.parts[key] = jax.tree.structure(0), [argument], {}
        return self.parts[key]

    def entered(self, trained: Mapping[int, PyTree]) -> Mapping[Any, Any]:
        arguments = {}
        with self.nnx.merge_context(_TAG, True) as context:
            for key, (treedef, leaves, nodes) in self.parts.items():
                leaves = treedef.flatten_up_to(trained[key]) if key in trained else list(leaves)
                for i, (graph, _, *rest) in nodes.items():
                    # JAX has rebuilt the trained variables, and the others need the same to be mutable here.
                    leaves[i] = context.merge(graph, *jax.tree.map(lambda x: x, (leaves[i], *rest)))
                    self.inner.append(leaves[i])
                arguments[key] = treedef.unflatten(leaves)
        self.before = jax.tree.flatten(self.nnx.split(self.inner))
        return {key: arguments[key] for key in self.order}

    def leaving(self, aux: Any) -> PyTree:
        inner, (old, before), self.inner, self.before = self.inner, self.before, [], None
        new, after = jax.tree.flatten(self.nnx.split(inner))
        # A module that is only read may belong to an outer trace, where Flax would refuse to write it.
        unchanged = before == after and all(map(operator.is_, old, new)) and not _holds_module(self.nnx, aux)
        return {"aux": aux} if unchanged else {"changed": self.nnx.to_tree((inner, aux), ctxtag=_TAG)}

    def left(self, carried: PyTree) -> Any:
        if "aux" in carried:
            return carried["aux"]
        return self.nnx.from_tree(carried["changed"], ctxtag=_TAG, is_inner=False)[1]
