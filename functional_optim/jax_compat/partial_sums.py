"""Sums over devices that have not been taken yet, and the equations that would take one."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.jax_compat import transposes
from functional_optim.jax_compat.axes import kept_axes
from functional_optim.jax_compat.jaxprs import bind
from functional_optim.jax_compat.mesh_axes import as_varying, is_unreduced, manual_axes, varying_axes
from functional_optim.jax_compat.primitives import VIEWS, cast_rounds, is_mask
from functional_optim.jax_compat.split_batch import SplitBatch


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Partial:
    """An array that is the sum of the `terms` of the devices along some mesh `axes`.

    Inside a `shard_map`, each device holds its own term. Otherwise `terms` has one more axis, the last, which
    is split over the devices. JAX's own unreduced types would do, but few operations take them. Automatic
    axes stand in `axes` together, as one `SplitBatch`.
    """

    terms: jax.Array
    axes: tuple[Any, ...] = dataclasses.field(metadata={"static": True})


def total(terms: jax.Array, axes: tuple[Any, ...]) -> jax.Array:
    """The sum that `Partial(terms, axes)` stands for."""
    return jax.lax.psum(terms, axes) if _are_manual(axes) else terms.sum(-1)


def _are_manual(axes: Sequence[Any]) -> bool:
    return set(axes) <= set(manual_axes())


def _split_batch(axes: Iterable[Any]) -> SplitBatch | None:
    return next((axis for axis in axes if isinstance(axis, SplitBatch)), None)


def whole(value: Any) -> jax.Array:
    """An array as it is, or the sum of a `Partial`."""
    return total(value.terms, value.axes) if isinstance(value, Partial) else value


def as_partial(value: Any, axes: tuple[Any, ...]) -> Partial:
    """An array or a `Partial` as a sum over `axes`. The first device then holds all of an array."""
    if isinstance(value, Partial) and value.axes == axes:
        return value
    value = jnp.asarray(whole(value))
    if _are_manual(axes):
        return Partial(as_varying(jnp.where(jax.lax.axis_index(axes) == 0, value, 0), axes), axes)
    if split := _split_batch(axes):
        return Partial(split.as_terms(value), axes)
    sharding = jax.typeof(value).sharding
    mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
    devices = jnp.arange(math.prod(mesh.shape[axis] for axis in axes))
    is_first = jax.reshard(devices == 0, jax.NamedSharding(mesh, jax.P(axes)))
    return Partial(jnp.where(jnp.expand_dims(is_first, range(value.ndim)), value[..., None], 0), axes)


def replicated_axes(aval: Any) -> frozenset[Any]:
    """The explicit and manual mesh axes along which every device holds the same array of a type."""
    if not isinstance(aval, jax.core.ShapedArray) or is_unreduced(aval):
        return frozenset()
    explicit = set(aval.sharding.mesh.explicit_axes) - set(
        jax.tree.leaves(tuple(aval.sharding.spec.partitions))
    )
    return frozenset(explicit | (set(manual_axes()) - varying_axes(aval)))


def allowed_for_operand(eqn: Any, aval: Any, allowed: frozenset[Any]) -> frozenset[Any]:
    """Of the axes over which a result may be a `Partial`, those over which a linear operand may be too."""
    split = _split_batch(allowed)
    if split is None:
        return allowed & replicated_axes(aval)
    # Before the sum over the examples, the devices hold different parts of an array, and not terms of it.
    return frozenset() if _dimensions_of_examples(eqn, split) else allowed


def linear_operands(eqn: Any) -> Sequence[int]:
    """The operands in which an equation is linear, so that it can take each device's terms alone."""
    name = eqn.primitive.name
    if name == "add_any":
        return 0, 1
    if is_mask(eqn):
        return (1,)
    if name == "convert_element_type" and cast_rounds(eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype):
        return ()  # the rounded terms would not add up to the rounded sum
    is_view = name in VIEWS - {"device_put", "pvary", "sharding_constraint"}
    if len(eqn.invars) == 1 and (is_view or name in ("reduce_sum", "neg", "rev")):
        return (0,)
    return (0, 1) if name == "pad" else ()


def on_terms(eqn: Any, operands: Sequence[Any], axes: tuple[Any, ...]) -> Partial:
    """Runs an equation on each device's terms of its `linear_operands`."""
    given = {i: as_partial(operands[i], axes).terms for i in linear_operands(eqn)}

    def run(terms: dict[int, jax.Array]) -> jax.Array:
        arrays = [terms[i] if i in terms else whole(operand) for i, operand in enumerate(operands)]
        if is_mask(eqn):
            return jnp.where(arrays[0], arrays[1], 0)
        if _are_manual(axes):
            arrays = [as_varying(array, varying_axes(jax.typeof(terms[0]))) for array in arrays]
        return bind(eqn, arrays)[0]

    return Partial(run(given) if _are_manual(axes) else jax.vmap(run, -1, -1)(given), axes)


def without_reduction(eqn: Any, operands: Sequence[Any], allowed: frozenset[Any]) -> Partial | None:
    """The result of an equation that sums over devices along some `allowed` axes, before that sum."""
    if transposes.meaning_of(eqn) == "all_reduce":
        axes = transposes.reduced_axes(eqn)
        return Partial(operands[0], axes) if set(axes) <= allowed and _are_manual(axes) else None
    if split := _split_batch(allowed):
        dimensions = _dimensions_of_examples(eqn, split)
        terms = split.terms_of(eqn, operands, dimensions) if dimensions else None
        return None if terms is None else Partial(terms, (split,))
    summed = _summed_dimensions(eqn)
    specs = [tuple(jax.typeof(operand).sharding.spec.partitions) for operand in operands] if summed else []
    # The mesh axes that split the summed dimensions, which must be the same for all operands that have them.
    splits = set()
    for i, positions in summed.items():
        splits.add(tuple(specs[i][position] for position in positions))
    if len(splits) != 1 or any(is_unreduced(jax.typeof(operand)) for operand in operands):
        return None
    over = jax.tree.leaves(splits.pop())
    later = tuple(axis for axis in over if axis in allowed)
    block = _result_block(eqn, specs, summed)
    if not later or block is None:
        return None
    return Partial(
        _on_blocks(eqn, operands, specs, block, later, tuple(a for a in over if a not in later)), later
    )


def _summed_dimensions(eqn: Any) -> dict[int, Sequence[int]]:
    """The dimensions that an equation sums over, under the position of each operand that has them."""
    params = eqn.params
    match eqn.primitive.name:
        case "reduce_sum":
            return {0: params["axes"]}
        case "dot_general":
            return dict(enumerate(params["dimension_numbers"][0]))
        case "conv_general_dilated" if params["feature_group_count"] == 1:
            numbers = params["dimension_numbers"]
            return {0: numbers.lhs_spec[1:2], 1: numbers.rhs_spec[1:2]}
        case "scatter-add" if not params["dimension_numbers"].operand_batching_dims:
            windows = params["dimension_numbers"].update_window_dims
            entries = [axis for axis in range(eqn.invars[2].aval.ndim) if axis not in windows]
            return {1: range(len(entries)), 2: entries}
    return {}


def _dimensions_of_examples(eqn: Any, split: SplitBatch) -> dict[int, int]:
    """Of the `_summed_dimensions` of each operand, the one that seems to hold the examples, if any does."""
    summed = _summed_dimensions(eqn)
    if not summed:
        return {}
    first = min(summed)
    place = split.place_among([eqn.invars[first].aval.shape[dimension] for dimension in summed[first]])
    return {} if place is None else {i: dimensions[place] for i, dimensions in summed.items()}


def _result_block(eqn: Any, specs: Sequence[Any], summed: dict[int, Sequence[int]]) -> list[Any] | None:
    """How the result is split if each device works on its own blocks, or `None` if they do not fit."""
    result = eqn.outvars[0].aval
    splits: dict[int, Any] = {}
    for i, (spec, axes) in enumerate(zip(specs, kept_axes(eqn, result), strict=True)):
        for dimension, (split, to) in enumerate(zip(spec, axes, strict=True)):
            if to is not None and splits.setdefault(to, split) != split:
                return None
            if to is None and split is not None and dimension not in summed.get(i, ()):
                return None
    return [splits.get(dimension) for dimension in range(result.ndim)]


def _on_blocks(
    eqn: Any,
    operands: Sequence[Any],
    specs: Sequence[Any],
    block: Sequence[Any],
    later: tuple[Any, ...],
    now: tuple[Any, ...],
) -> jax.Array:
    """Runs an equation on each device, and takes the sum over the axes `now`, but not over `later`."""
    sharding = eqn.outvars[0].aval.sharding
    params = {name: None if name == "out_sharding" else value for name, value in eqn.params.items()}

    def run(*blocks: jax.Array) -> jax.Array:
        if eqn.primitive.name == "scatter-add":  # what is added to must count once
            blocks = as_partial(blocks[0], (*later, *now)).terms, *blocks[1:]
        return eqn.primitive.bind(*blocks, **params)[..., None, None]

    terms = jax.shard_map(
        run,
        mesh=sharding.mesh,
        in_specs=tuple(jax.P(*spec) for spec in specs),
        out_specs=jax.P(*block, later, now or None),
        axis_names=set(sharding.mesh.explicit_axes),
        check_vma=False,
    )(*operands)
    return jax.reshard(terms.sum(-1), jax.NamedSharding(sharding.mesh, jax.P(*sharding.spec, later)))
