"""Each device's own term of a sum over examples, where the compiler decides how arrays are split.

Over automatic axes, no type says which dimension holds the examples. But any sum may be cut into equal parts,
so picking the wrong dimension moves more between devices, and changes no value.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.jax_compat.jaxprs import bind, equations
from functional_optim.jax_compat.late_shardings import Spec, run_or_replace


@dataclasses.dataclass(frozen=True)
class SplitBatch:
    """Some automatic `axes` of a `mesh`, which split a batch of so many `examples`.

    `flattened` has the sizes of the dimensions in which the loss has merged the examples with their tokens.
    """

    mesh: jax.sharding.AbstractMesh
    axes: tuple[str, ...]
    examples: int
    flattened: frozenset[int]

    @property
    def devices(self) -> int:
        """The number of terms in a sum."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def place_among(self, sizes: Sequence[Any]) -> int | None:
        """Which of some dimensions holds the examples, alone or flattened with their tokens."""
        if self.examples in sizes:
            return list(sizes).index(self.examples)
        return next((place for place, size in enumerate(sizes) if size in self.flattened), None)

    def as_terms(self, array: jax.Array) -> jax.Array:
        """Terms that add up to `array`, along a new last axis. The first device holds all of it."""
        is_first = jnp.expand_dims(jnp.arange(self.devices) == 0, range(array.ndim))
        return self._one_for_each_device(jnp.where(is_first, array[..., None], 0))

    def terms_of(self, eqn: Any, operands: Sequence[Any], dimensions: Mapping[int, int]) -> jax.Array | None:
        """The terms of an equation that sums some operands, under their positions, along these dimensions."""
        if eqn.primitive.name == "conv_general_dilated":
            return self._terms_on_each_device(eqn, operands, dimensions)
        blocks, in_axes = list(operands), list[int | None]([None] * len(operands))
        for position, dimension in dimensions.items():
            shape = operands[position].shape
            cut = (
                *shape[:dimension],
                self.devices,
                shape[dimension] // self.devices,
                *shape[dimension + 1 :],
            )
            blocks[position], in_axes[position] = jnp.reshape(operands[position], cut), dimension
        if eqn.primitive.name == "scatter-add":  # what is added to must count once
            blocks[0], in_axes[0] = self.as_terms(jnp.asarray(operands[0])), -1
        terms = jax.vmap(lambda *block: bind(eqn, block)[0], tuple(in_axes), -1)(*blocks)
        return self._one_for_each_device(terms)

    def _terms_on_each_device(
        self, eqn: Any, operands: Sequence[Any], dimensions: Mapping[int, int]
    ) -> jax.Array | None:
        """XLA's partitioner gets a mapped convolution wrong, so each device runs its own."""
        if self.devices != self.mesh.size:  # another axis may split the channels
            return None
        params = {**eqn.params, "out_sharding": None}
        in_specs = tuple(jax.P(*[None] * dimensions[i], self.axes) for i in range(len(operands)))
        out_specs = jax.P(*[None] * eqn.outvars[0].aval.ndim, self.axes)

        def run(*blocks: jax.Array) -> jax.Array:
            return eqn.primitive.bind(*blocks, **params)[..., None]

        specs: dict[str, Any] = {"mesh": self.mesh, "in_specs": in_specs, "out_specs": out_specs}
        return jax.shard_map(run, check_vma=False, **specs)(*operands)

    def _one_for_each_device(self, terms: jax.Array) -> jax.Array:
        spec = jax.P(*[jax.P.UNCONSTRAINED] * (terms.ndim - 1), self.axes)
        return jax.lax.with_sharding_constraint(terms, jax.NamedSharding(self.mesh, spec))


def with_splits(
    loop: Callable[..., Any], args: tuple[Any, ...], params: Mapping[str, Any], batches: Any, forward: Any
) -> Any:
    """Returns `loop(splits, *args)`, where `splits` has a `SplitBatch` for each replicated parameter.

    The splits must change no value, since they are empty wherever the program does not show them.

    Args:
        loop: Closes over no traced value.
        args: Trees of arrays.
        params: The parameters, by path.
        batches: A tree of arrays, with the micro-batches along axis 0 and their examples along axis 1.
        forward: The jaxpr of one micro-batch's forward pass.
    """
    params = {path: leaf for path, leaf in params.items() if isinstance(leaf, jax.Array)}
    batches = [leaf for leaf in jax.tree.leaves(batches) if isinstance(leaf, jax.Array) and leaf.ndim > 1]
    meshes = {jax.typeof(leaf).sharding.mesh for leaf in (*params.values(), *batches)}
    meshes = {mesh for mesh in (*meshes, jax.sharding.get_abstract_mesh()) if not mesh.empty}
    if len(meshes) != 1 or not (mesh := meshes.pop()).are_all_axes_auto or mesh.size == 1:
        return loop({}, *args)
    sizes, merges = [leaf.shape[1] for leaf in batches], _merges(forward)

    def replacement(specs: tuple[dict[str, Spec | None], list[Spec | None]]) -> Callable[..., Any] | None:
        param_specs, batch_specs = specs
        for examples, spec in zip(sizes, batch_specs, strict=True):
            if spec is not None and spec[1] and isinstance(examples, int):
                flattened = frozenset(after for before, after in merges if before == examples)
                splits = _splits(SplitBatch(mesh, spec[1], examples, flattened), param_specs)
                return functools.partial(loop, splits) if splits else None
        return None

    return run_or_replace(functools.partial(loop, {}), args, (params, batches), replacement)


def _merges(jaxpr: Any) -> set[tuple[int, int]]:
    """The first dimension before and after each reshape that merges it with later ones."""
    merges = set()
    for eqn in equations(jaxpr):
        if eqn.primitive.name == "reshape" and eqn.invars[0].aval.ndim > 1 and eqn.outvars[0].aval.ndim:
            before, after = eqn.invars[0].aval.shape[0], eqn.outvars[0].aval.shape[0]
            if (
                isinstance(before, int)
                and isinstance(after, int)
                and 0 < before < after
                and after % before == 0
            ):
                merges.add((before, after))
    return merges


def _splits(batch: SplitBatch, specs: Mapping[str, Spec | None]) -> dict[str, SplitBatch]:
    """For each parameter, the batch's outermost axes, up to the first that splits the parameter too."""
    splits = {}
    for path, spec in specs.items():
        if spec is None:
            continue
        unused = set(batch.mesh.axis_names).difference(*spec)
        split = dataclasses.replace(batch, axes=tuple(itertools.takewhile(unused.__contains__, batch.axes)))
        if split.devices > 1 and batch.examples % split.devices == 0:
            splits[path] = split
    return splits
