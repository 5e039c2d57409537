"""Putting the arrays that `extend` makes where the state was: on its devices, and in its kind of memory."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from functional_optim.base.sharding import fitted, keep_shardings, split_over
from functional_optim.base.types import PyTree, Shape, Slots
from functional_optim.engine.offloading import fetched
from functional_optim.engine.storage import sharding_of


def into_memory_of(models: PyTree) -> Callable[[PyTree], PyTree]:
    """A function that moves a tree to the host's memory, if all arrays of `models` are there."""
    host = jax.memory.Space.Host
    spaces = {jax.typeof(model).memory_space for model in jax.tree.leaves(models)}
    return lambda tree: jax.device_put(tree, host) if spaces == {host} else tree


def across_shards(function: Callable[..., PyTree], args: tuple[Any, ...], like: PyTree) -> PyTree:
    """Calls a traced function that moves rows, in the device's memory, and shards its result as `like` is.

    Indexing across explicit mesh axes needs annotations, so those axes are left to the compiler. The mesh may
    be that of any argument: the old state can have one where the new parameter has none yet.
    """
    args = fetched(args)[0]
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    shardings = jax.tree.map(lambda array: NamedSharding(mesh, _sharding(array).spec), like)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*args)


def placed_as_before(edited: Slots, fresh: Slots, before: Slots, old_param: Any, param: Any) -> Slots:
    """Places what is stored for a leaf whose rows were edited.

    State that was sharded like its parameter follows the new parameter, as `fresh` does. State with a
    sharding of its own keeps that. A mesh axis that no longer divides its dimension moves to another.
    """
    is_unplaced = not isinstance(param, jax.core.Tracer) and not getattr(param, "committed", False)
    keeps_sharding = is_unplaced or any(_is_sharded_unlike(array, old_param) for array in before.values())
    placed = {}
    for name, array in edited.items():
        # A leaf that crosses the smallest size for an encoding gains arrays, which go beside the others.
        model = before.get(name, next(iter(before.values())))
        old_sharding = _sharding(model)
        if keeps_sharding and isinstance(old_sharding, NamedSharding) and not old_sharding.mesh.empty:
            array = _with_sharding(
                array, _refitted(name, array.shape, old_sharding, before, old_param, param)
            )
        elif isinstance(array, jax.core.Tracer):
            array = keep_shardings(array, fresh[name])
        else:
            array = _with_sharding(array, fresh[name].sharding)
        placed[name] = into_memory_of(model)(array)
    return placed


def _refitted(
    name: str, shape: Shape, old_sharding: NamedSharding, before: Slots, old_param: Any, param: Any
) -> NamedSharding:
    """The sharding of an array after its edit. Scales follow the arrays of the parameter's shape."""
    whole = next((array for array in before.values() if array.shape == np.shape(old_param)), None)
    if whole is not None and isinstance(old := _sharding(whole), NamedSharding):
        new = split_over(fitted(old, np.shape(param)), np.shape(param), jax.tree.leaves(tuple(old.spec)))
        if sharding := sharding_of(name, shape, np.shape(param), new):
            return sharding
    return split_over(fitted(old_sharding, shape), shape, jax.tree.leaves(tuple(old_sharding.spec)))


def _sharding(array: Any) -> Any:
    """A tracer knows only its explicit mesh axes, and a NumPy array has no sharding."""
    if isinstance(array, jax.core.Tracer):
        return jax.typeof(array).sharding
    return getattr(array, "sharding", None)


def _is_sharded_unlike(array: Any, param: Any) -> bool:
    of_array, of_param = _sharding(array), _sharding(param)
    if not isinstance(of_array, NamedSharding) or array.shape != np.shape(param):
        return False
    if not isinstance(of_param, NamedSharding):
        return not of_array.mesh.empty
    return _mesh_axes(of_array) != _mesh_axes(of_param)


def _mesh_axes(sharding: NamedSharding) -> dict[int, list[str]]:
    """The mesh axes that split each axis of an array."""
    return {axis: jax.tree.leaves(entry) for axis, entry in enumerate(sharding.spec) if entry}


def _with_sharding(array: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
    if isinstance(array, jax.core.Tracer):
        return jax.sharding.reshard(array, sharding) if _sharding(array).mesh.explicit_axes else array
    # An array that is in place is left alone, or it would become committed to its device.
    return array if array.sharding == sharding else jax.device_put(array, sharding)
