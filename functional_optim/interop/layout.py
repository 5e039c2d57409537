"""How a torch model's tensors map to a JAX tree."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from functional_optim.base.dtypes import is_numeric
from functional_optim.base.messages import describe, listing
from functional_optim.base.paths import PyTree, flatten
from functional_optim.interop.name_matching import match
from functional_optim.interop.tensor_mapping import Link, placed, weight_writes
from functional_optim.interop.tensors import to_numpy
from functional_optim.interop.weights import Weight, read_weights


class Layout:
    """Maps a torch model's names and axes to a tree of Flax Linen, Flax NNX, Equinox, or your own.

    A leaf is paired with the tensor of the same name, where Flax's `kernel`, `embedding` and `scale` are
    torch's `weight`. A layer with no namesake is paired by shape, but only if no other layer has that shape.
    A `kernel` gets Flax's order of axes. Whatever stays ambiguous is an error.

    Args:
        like: The tree to fill. Its structure, shapes and shardings count; its values and dtypes do not, so
            the result of `jax.eval_shape` will do.
        names: torch's name for a leaf or a subtree, under the JAX path. A `*` stands for the same
            characters, within one key, on both sides.
        axes: The argument of `transpose` that turns torch's tensor into the leaf, under a glob on the JAX
            path. Axes are then split or merged to give the leaf's shape.

    Example:
        >>> like = {"head": {"w": jax.ShapeDtypeStruct((8, 8), "float32")}}
        >>> layout = Layout(like, names={"head.w": "fc.weight"}, axes={"*.w": (1, 0)})
    """

    def __init__(
        self,
        like: PyTree,
        *,
        names: Mapping[str, str] | None = None,
        axes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        flat = flatten(like)
        for path, leaf in flat.by_path().items():
            if not is_numeric(leaf):
                raise TypeError(
                    f"The leaf {path!r} is {describe(leaf)}; expected an array. Pass only the parameters, "
                    "such as eqx.filter(model, eqx.is_inexact_array) or nnx.state(model, nnx.Param)."
                )
        self._like = flat._replace(leaves=list(map(_outline, flat.leaves)))  # keeps no array alive
        self._is_flat_dict = isinstance(like, dict) and all(path in like for path in flat.paths)
        self._names = dict(names or {})
        self._axes = {glob: tuple(order) for glob, order in (axes or {}).items()}
        for ours, theirs in self._names.items():
            if not (isinstance(ours, str) and isinstance(theirs, str)) or theirs.count("*") > ours.count("*"):
                raise ValueError(
                    f"names has {ours!r}: {theirs!r}; expected a JAX path, "
                    "and torch's name with no more stars."
                )
        for glob, order in self._axes.items():
            if sorted(order) != list(range(len(order))):
                raise ValueError(f"axes has {glob!r}: {order}; expected a permutation, such as (1, 0).")

    def read(self, model: Any) -> PyTree:
        """Returns the tree, filled with copies of the parameters or buffers of a module or a state dict."""
        return filled(self, links_of(self, read_weights(model)))

    def write(self, tree: PyTree, model: Any) -> None:
        """Copies a tree into a module or a state dict. After an error, nothing has been written."""
        links = links_of(self, read_weights(model))
        for write in weight_writes(links, leaves_of(links, tree), model):
            write()

    def __repr__(self) -> str:
        return f"Layout({listing(self._like.paths, most=3)}, names={self._names}, axes={self._axes})"


def _outline(leaf: Any) -> jax.ShapeDtypeStruct:
    sharding = getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None
    concrete = sharding is not None and not isinstance(
        getattr(sharding, "mesh", None), jax.sharding.AbstractMesh
    )
    return jax.ShapeDtypeStruct(np.shape(leaf), np.float32, sharding=sharding if concrete else None)


def layout_or_flat(layout: Layout | None, weights: Sequence[Weight]) -> Layout:
    """`layout`, or by default a flat dict under the names of `named_parameters()`."""
    if layout is None:
        return Layout({w.name: jax.ShapeDtypeStruct(w.shape, np.float32) for w in weights if w.is_parameter})
    if not isinstance(layout, Layout):
        raise TypeError(f"layout is {describe(layout)}; expected interop.Layout(params).")
    return layout


def links_of(layout: Layout, weights: Sequence[Weight]) -> list[Link]:
    """The link of each of the layout's leaves, in flattening order."""
    shapes = {path: leaf.shape for path, leaf in layout._like.by_path().items()}
    return match(shapes, weights, layout._names, layout._axes, layout._is_flat_dict)


def filled(layout: Layout, links: Sequence[Link]) -> PyTree:
    """The layout's tree, with a copy of each linked tensor."""
    return layout._like.rebuild(
        placed(link.to_jax(to_numpy(link.weight.tensor)), like, f"The tensor {link.weight.name!r}")
        for link, like in zip(links, layout._like.leaves, strict=True)
    )


def leaves_of(links: Sequence[Link], tree: PyTree) -> list[Any]:
    """The leaf of `tree` for each link."""
    leaves, paths = flatten(tree).by_path(), [link.path for link in links]
    if leaves.keys() != set(paths):
        raise ValueError(
            f"The tree is not the layout's. Only in the tree: {listing(sorted(leaves.keys() - paths))}. "
            f"Only in the layout: {listing(sorted(paths - leaves.keys()))}."
        )
    return [leaves[path] for path in paths]
