"""What the JAX loop yields, under the keys and in the layout of what the torch loop has yielded."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.messages import describe, listing
from functional_optim.base.paths import flatten, unboxed
from functional_optim.base.types import PyTree
from functional_optim.gradients.leaves import Maybe, flag_of, value_or_zeros
from functional_optim.interop.layouts.layout import Layout, mapping_of
from functional_optim.interop.layouts.tensor_mapping import Form, Link, Piece, TensorMap
from functional_optim.interop.tensors import is_tensor
from functional_optim.interop.torch_types import Module, Tensor
from functional_optim.interop.weights import Weight, is_module, read_weights
from functional_optim.testing.loops.running import Yielded
from functional_optim.testing.loops.torch_values import (
    TorchValues,
    Values,
    children_of,
    is_optimizers,
    is_parameter,
    is_scheduler,
    value_key,
    weight_key,
)
from functional_optim.testing.precision import is_array
from functional_optim.testing.report import Finding
from functional_optim.testing.snapshot import Key

Layouts: TypeAlias = Mapping[str, Layout | Callable[[PyTree], Layout]]


class Mismatch(Exception):
    """The loops have yielded other names, or other shapes under the name `path`."""

    def __init__(self, path: str | None, message: str, is_of_names: bool) -> None:
        super().__init__(message)
        self._path, self._is_of_names = path, is_of_names

    def finding(self, step: int) -> Finding:
        """What the report says of it."""
        if not self._is_of_names:
            return Finding(step, "update", self._path, "shape", str(self))
        cause = "The loops yield at other points, or take their steps in another order."
        return Finding(step, "value", self._path, "order", f"{self}\nCause: {cause}")


class Holder(NamedTuple):
    """Where the port keeps one of torch's parameters.

    Attributes:
        name: The name under which `value` was yielded.
        leaves: The arrays of `value`, under the paths of `mapping`.
    """

    name: str
    value: object
    leaves: Mapping[str, Any]
    mapping: TensorMap
    weight: Weight


class _Known(NamedTuple):
    """A model's mappings, and the shapes on both sides for which they hold."""

    shapes: Hashable
    mappings: list[TensorMap]


class Linker:
    """Pairs JAX trees with torch's modules, and remembers the pairings while the shapes stay."""

    def __init__(self, layouts: Layouts) -> None:
        self._layouts = layouts
        self._known: dict[str, _Known] = {}

    def unused(self) -> list[str]:
        """The names in `layouts` under which no module has been yielded."""
        return [name for name in self._layouts if name not in self._known]

    def pairings(self, name: str, module: Module, value: object) -> list[tuple[TensorMap, dict[str, Any]]]:
        """A mapping and the leaves for each of the port's collections, such as its `batch_stats`."""
        weights, trees = read_weights(module), _collections(value)
        leaves = [flatten(tree).by_path() for tree in trees]
        if not leaves:
            raise TypeError(
                f"jax_loop yielded {describe(value)} as {name!r}; expected the arrays of torch's module."
            )
        ours = tuple((path, np.shape(leaf)) for part in leaves for path, leaf in part.items())
        shapes = ours, tuple((weight.name, weight.shape) for weight in weights)
        if name not in self._known or self._known[name].shapes != shapes:
            try:
                self._known[name] = _Known(shapes, self._mappings(name, trees, weights))
            except ValueError as error:
                raise self._unpaired(name, error) from error
        return list(zip(self._known[name].mappings, leaves, strict=True))

    def _unpaired(self, name: str, error: ValueError) -> Exception:
        """A model that never fitted is a misuse. One that no longer does shows that the loops differ."""
        if name not in self._known:
            return ValueError(
                f"The port's {name!r} cannot be paired with torch's. {error} Give its Layout as "
                f"layouts={{{name!r}: ...}}."
            )
        message = f"{name!r} no longer fits torch's module. {error}"
        if isinstance(self._layouts.get(name), Layout):
            message += " If its shapes change, give layouts= a function."
        return Mismatch(name, message, is_of_names=False)

    def _mappings(self, name: str, trees: list[PyTree], weights: list[Weight]) -> list[TensorMap]:
        layout = self._layouts.get(name)
        if layout is None:
            layout = Layout(trees[0])
        elif not isinstance(layout, Layout):
            layout = layout(trees[0])
        first = mapping_of(layout, weights)
        shapes = {path: np.shape(leaf) for path, leaf in flatten(trees[0]).by_path().items()}
        for path, shape in first.shapes.items():
            if shapes.get(path) != shape:
                raise ValueError(
                    f"The leaf {path!r} has the shape {shapes.get(path)}; its layout has {shape}."
                )
        mappings = [first]
        for tree in trees[1:]:
            try:
                mappings.append(mapping_of(Layout(tree), weights))
            except ValueError:  # the port's own tables. Any of torch's that go uncompared are reported.
                mappings.append(TensorMap({}, {}))
        return mappings


def is_nnx_module(value: object) -> bool:
    """Whether it is a module of Flax NNX. This does not import Flax."""
    return "flax.nnx" in sys.modules and isinstance(value, sys.modules["flax.nnx"].Module)


def _collections(value: Any) -> list[PyTree]:
    """The trees of floats in a model of any library. The parameters come first."""
    if is_nnx_module(value):
        nnx = sys.modules["flax.nnx"]
        trees = list(nnx.state(value, nnx.Param, nnx.BatchStat, ...))
    elif hasattr(value, "params") and hasattr(value, "opt_state"):  # a TrainState
        trees = [value.params, getattr(value, "batch_stats", None)]
    elif isinstance(value, Mapping) and "params" in value and len(value) > 1:  # Linen's variables
        trees = [value["params"], *(tree for name, tree in value.items() if name != "params")]
    else:
        trees = [value]

    def kept(leaf: Any) -> Any:
        is_float = is_array(leaf) and not is_tensor(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
        return leaf if is_float else None

    floats = [jax.tree.map(kept, tree) for tree in trees]
    return [tree for tree in floats if jax.tree.leaves(tree)]


class PortValues:
    """One yield of the JAX loop, read by what torch has under the same names.

    Attributes:
        arrays: A copy of each quantity, in torch's layout.
        holders: Where it has each of torch's parameters, under the parameter's `id`.
        optimizers: What it has in the place of torch's optimizers, under their name.
    """

    def __init__(self, yielded: Yielded, theirs: TorchValues, linker: Linker) -> None:
        self._theirs, self._linker = theirs, linker
        self.arrays: Values = {}
        self.holders: dict[int, Holder] = {}
        self.optimizers: dict[str, object] = {}
        self._add_children(None, dict(theirs.yielded), yielded)

    def _add_children(self, name: str | None, theirs: dict[Any, Any], value: object) -> None:
        schedulers = {key for key, child in theirs.items() if is_scheduler(child)}
        theirs = {key: child for key, child in theirs.items() if key not in schedulers}
        ours = {key: child for key, child in _children(value, theirs).items() if key not in schedulers}
        if ours.keys() != theirs.keys():
            where = "" if name is None else f" in {name!r}"
            message = (
                f"The port yields {listing(map(str, ours))}{where}; expected {listing(map(str, theirs))}."
            )
            raise Mismatch(name, message, is_of_names=True)
        for key, child in theirs.items():
            self._add(f"{key}" if name is None else f"{name}.{key}", child, ours[key])

    def _add(self, name: str, theirs: Any, value: Any) -> None:
        if (children := children_of(theirs)) is not None:
            self._add_children(name, children, value)
        elif is_optimizers(theirs):
            self.optimizers[name] = value
        elif is_module(theirs):
            for mapping, leaves in self._linker.pairings(name, theirs, value):
                for weight in mapping.holders:
                    key = weight_key(name, weight.name, weight.is_parameter)
                    self.arrays[key] = np.array(mapping.tensor(weight, leaves))
                    self.holders.setdefault(
                        id(self._theirs.tensors[key]), Holder(name, value, leaves, mapping, weight)
                    )
        elif is_parameter(theirs):
            self._add_parameter(name, theirs, unboxed(value))
        else:
            self.arrays[value_key(name)] = _like(_array(name, value), self._theirs.arrays[value_key(name)])

    def _add_parameter(self, name: str, tensor: Tensor, value: Any) -> None:
        key: Key = "update", name, "param"
        array = self.arrays[key] = _like(_array(name, value), self._theirs.arrays[key])
        shape = tuple(tensor.shape)
        if array is not None and array.shape == shape:
            weight = Weight(tensor, True, layers={name: None})
            link = Link(
                "", (Piece(weight),), 0, Form(shape, shape, tuple(range(len(shape))), np.shape(value))
            )
            mapping = TensorMap({"": np.shape(value)}, {"": [link]})
            self.holders.setdefault(id(tensor), Holder(name, value, {"": value}, mapping, weight))


def _children(value: Any, theirs: dict[Any, Any]) -> dict[Any, Any]:
    """The items of what the port has in the place of a dict or a list."""
    if isinstance(value, Mapping):
        return dict(value)
    if all(isinstance(key, int) for key in theirs):
        is_stack = isinstance(value, jax.Array | np.ndarray) and value.ndim  # as a scan returns
        return dict(enumerate(value)) if is_stack or isinstance(value, list | tuple) else {}
    if dataclasses.is_dataclass(value):
        return vars(value)
    return value._asdict() if hasattr(value, "_asdict") else {}


def _array(name: str, value: Any) -> np.ndarray | None:
    if isinstance(value, Maybe):
        return np.array(value_or_zeros(value)) if np.any(flag_of(value)) else None
    value = unboxed(value)
    if value is None or is_array(value) or isinstance(value, int | float | complex):
        return None if value is None else np.array(value)
    raise TypeError(
        f"jax_loop yielded {describe(value)} as {name!r}; expected an array or a number, like torch's."
    )


def _like(array: np.ndarray | None, expected: np.ndarray | None) -> np.ndarray | None:
    """`array` in the shape of `expected`, if they differ only in axes of size 1."""
    if array is None or expected is None or array.squeeze().shape != expected.squeeze().shape:
        return array
    return array.reshape(expected.shape)
