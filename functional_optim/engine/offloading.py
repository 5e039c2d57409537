"""Steps on arrays that are kept in the host's memory."""

from collections.abc import Callable

import jax

from functional_optim.base.paths import PyTree


def fetched(tree: PyTree) -> tuple[PyTree, Callable[[PyTree, PyTree], PyTree]]:
    """Brings traced arrays into the device's memory, since JAX does not compute across memory spaces.

    Under `compute_on("device_host")`, and on a CPU, nothing is moved.

    Returns:
        The tree, and a function of `(results, inputs)` that puts each result where its input was. `inputs`
        is a part of the tree that was passed in.
    """
    device = jax.memory.Space.Device
    leaves, treedef = jax.tree.flatten(tree)
    if all(jax.typeof(leaf).memory_space == device for leaf in leaves):
        return tree, lambda results, _: results
    moved = {id(leaf): jax.device_put(leaf, device) for leaf in leaves}

    def put_back(result: jax.Array, given: jax.Array) -> jax.Array:
        return given if result is moved[id(given)] else jax.device_put(result, jax.typeof(given).memory_space)

    on_device = jax.tree.unflatten(treedef, [moved[id(leaf)] for leaf in leaves])
    return on_device, lambda *trees: jax.tree.map(put_back, *trees)
