"""Keeping state on the devices, and in the shardings, of its parameters."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding
from jaxlib.mlir.dialects import sdy

from functional_optim.base.paths import PyTree

# Takes n arrays and then n models, returns the arrays, and tells the partitioner to shard each pair alike.
# JAX has had no function for this since 0.11.
_alike_p = Primitive("functional_optim_shard_alike")
_alike_p.multiple_results = True
_group_ids = itertools.count(1 << 32)  # clear of the ids that JAX 0.10 counts up from 0


def _arrays(*args: Any) -> list[Any]:
    return list(args[: len(args) // 2])


def _lower(ctx: Any, *args: Any) -> list[Any]:
    arrays = _arrays(*args)
    several = getattr(ctx.module_context.axis_context, "num_devices", 1) > 1
    if several and getattr(jax.config, "jax_use_shardy_partitioner", True):
        for array, model, aval in zip(arrays, args[len(arrays) :], ctx.avals_in[len(arrays) :], strict=True):
            if array.type.shape == model.type.shape and (
                aval.sharding.mesh.empty or aval.sharding.mesh.auto_axes
            ):
                group = next(_group_ids)
                sdy.sharding_group(array, group)
                sdy.sharding_group(model, group)
    return arrays


def _batch(args: Sequence[Any], axes: Sequence[int | None]) -> Any:
    return _arrays(*args), _arrays(*axes)


_alike_p.def_impl(_arrays)
_alike_p.def_abstract_eval(_arrays)
ad.primitive_jvps[_alike_p] = lambda primals, tangents: (_alike_p.bind(*primals), _arrays(*tangents))
batching.primitive_batchers[_alike_p] = _batch
mlir.register_lowering(_alike_p, _lower, cacheable=False)


def resharded_like(array: jax.Array, model: jax.Array) -> jax.Array:
    """Gives `array` the sharding that `model` has over explicit mesh axes, if there are any."""
    sharding = jax.typeof(model).sharding
    if sharding.mesh.explicit_axes and jax.typeof(array).sharding != sharding:
        return jax.sharding.reshard(array, sharding)
    return array


def partitioned_by_compiler(function: Callable[..., PyTree], args: tuple[Any, ...], like: PyTree) -> PyTree:
    """Calls `function` with any explicit mesh axes made automatic, and shards its result as `like` is.

    A product or a mean across shards needs annotations under explicit axes, which a rule should not know of.
    """
    shardings = jax.tree.map(lambda array: jax.typeof(array).sharding, like)
    axes = jax.tree.leaves(shardings)[0].mesh.explicit_axes
    return (jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings) if axes else function)(*args)


def keep_shardings(arrays: PyTree, models: PyTree) -> PyTree:
    """Shards each traced array like its counterpart in `models`, if their shapes agree.

    Left to itself, the compiler replicates fresh zeros, and spreads a sharded state's layout to
    replicated parameters. On one device this adds nothing to the program.
    """
    leaves, treedef = jax.tree.flatten(arrays)
    others = jax.tree.leaves(models)
    pairs = []
    for i, model in enumerate(others):
        if not isinstance(model, jax.core.Tracer):
            continue
        if model.shape == leaves[i].shape:
            leaves[i] = resharded_like(leaves[i], model)
        # Even where no sharding is passed on, this keeps jit from dropping a model whose values are not
        # read, and with it the devices to run on.
        if (mesh := jax.typeof(model).sharding.mesh).empty or not mesh.are_all_axes_manual:
            pairs.append(i)
    if pairs:
        tied = _alike_p.bind(*(leaves[i] for i in pairs), *(others[i] for i in pairs))
        for i, array in zip(pairs, tied, strict=True):
            leaves[i] = array
    return jax.tree.unflatten(treedef, leaves)


def replicated_beside(tree: PyTree, params: Sequence[Any]) -> PyTree:
    """Replicates small arrays over the devices of the parameters, where a step would leave them."""
    leaves, treedef = jax.tree.flatten(tree)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in (*params, *leaves)):
        if params and leaves:  # one tie is enough for jit to run on the parameters' devices
            leaves[0] = keep_shardings(leaves[0], params[0])
        return jax.tree.unflatten(treedef, leaves)
    for param in params:
        if isinstance(param, jax.Array) and param.committed:
            sharding = param.sharding
            if isinstance(sharding, NamedSharding):
                return jax.device_put(tree, NamedSharding(sharding.mesh, jax.P()))
            if len(sharding.device_set) == 1:
                return jax.device_put(tree, sharding)
    return tree
