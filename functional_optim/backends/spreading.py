"""Giving each device of a mesh whole matrices, for arithmetic that would otherwise gather them many times.

A stack that FSDP or tensor parallelism has cut through each matrix is resharded onto its layers or experts.
Each device works on its own matrices without a collective, and the results are resharded back. Over automatic
axes the stack's sharding is not known while tracing, so all of this is said as constraints for the compiler.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding

from functional_optim.base.sharding import keep_shardings, partitioned_by_compiler
from functional_optim.base.types import Shape
from functional_optim.jax_compat.lowering import one_way

Transform: TypeAlias = Callable[[list[jax.Array], jax.Array], jax.Array]
"""A function of some scalars and one matrix, which returns a matrix of the same shape and dtype."""

Homes: TypeAlias = Mapping[Hashable, int | None]
"""For some mesh axes, the axis of a stack that each one splits."""

# A device that holds a replica of the parameters receives all results, and the padding with them. So a stack
# is padded to at most this many times its size.
_MOST_PADDING = 8
_FREE = jax.P.UNCONSTRAINED


class Matrices(NamedTuple):
    """One leaf's matrices.

    Attributes:
        array: It has the leaf's shape.
        axes: Those that count the matrices.
        scalars: Each is one number for all matrices, or has the shape of `axes`.
    """

    array: jax.Array
    axes: tuple[int, ...]
    scalars: list[jax.Array]


class _Spread(NamedTuple):
    """Where a stack's matrices go.

    Attributes:
        names: For each axis of the stack, the mesh axes that split it.
        padded: The stack's shape, rounded up so that those divide it.
        local: The number of matrices on each device.
        order: The mesh axes in the order of their moves. Those that split the stack already come first.
    """

    names: list[list[Hashable]]
    padded: Shape
    local: int
    order: list[Hashable]


def transformed(transform: Transform, group: Sequence[Matrices]) -> list[jax.Array] | None:
    """Applies `transform` to each matrix, on one device. Each result is sharded as its `array` is.

    The group is one stack, or several leaves that each hold one matrix of the same shape. The result is
    `None` if no mesh is known, or if it has no axis that these few matrices could be spread over.
    """
    first, axes, _ = group[0]
    shape = tuple(first.shape[axis] for axis in axes) or (1,)
    present = _present_homes(group[0])
    order = _order_of_moves(first, present)
    spread = _best_spread((len(group) * shape[0], *shape[1:]), _mesh_of(first), present, order)
    if _mesh_of(first).empty or (spread.local > 1 and not any(spread.names)):
        return None  # every device would work on every matrix; the compiler at least shares the arithmetic

    def run(arrays: list[jax.Array], scalars: list[list[jax.Array]]) -> list[jax.Array]:
        stacks = [_stack_first(array, matrices.axes) for array, matrices in zip(arrays, group, strict=True)]
        joined = []
        for of_each_leaf in zip(*scalars, strict=True):
            joined.append(jnp.concatenate([jnp.broadcast_to(scalar, shape) for scalar in of_each_leaf]))
        results = _on_own_devices(transform, joined, stacks, spread)
        restored = [
            _as_in_leaf(result, matrices.axes) for result, matrices in zip(results, group, strict=True)
        ]
        return keep_shardings(restored, arrays)

    arrays = [matrices.array for matrices in group]
    return partitioned_by_compiler(run, (arrays, [matrices.scalars for matrices in group]), like=arrays)


def _stack_first(array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jnp.moveaxis(array, axes, range(len(axes))) if axes else array[None]


def _as_in_leaf(stack: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jnp.moveaxis(stack, range(len(axes)), axes) if axes else stack[0]


def _mesh_of(array: jax.Array) -> AbstractMesh:
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(array).sharding.mesh if mesh.empty else mesh


def _present_homes(matrices: Matrices) -> Homes:
    """The mesh axes that split the stack already. They decide how far the matrices travel, and no value."""
    mesh, spec = _mesh_of(matrices.array), jax.typeof(matrices.array).sharding.spec
    homes = {name: i for i, axis in enumerate(matrices.axes) for name in jax.tree.leaves(spec[axis])}
    automatic = [name for name in mesh.auto_axes if mesh.shape[name] > 1]
    if automatic and len(matrices.axes) > 1:  # no type says so, but experts usually lie along the last one
        homes[automatic[-1]] = len(matrices.axes) - 1
    return homes


def _order_of_moves(array: jax.Array, present: Homes) -> list[Hashable]:
    """The mesh axes that can be used, starting with those that split the stack already.

    Of two that split one dimension, the inner one must move first, or XLA gathers the whole stack. Over
    automatic axes no type says which that is, but a spec usually lists them in the mesh's order.
    """
    mesh = _mesh_of(array)
    usable = [name for name in mesh.axis_names if name not in mesh.manual_axes and mesh.shape[name] > 1]
    in_type = jax.tree.leaves(tuple(jax.typeof(array).sharding.spec))
    outer_first = [name for name in dict.fromkeys([*in_type, *usable]) if name in usable]
    staying = [name for name in outer_first if name in present]
    return staying + [name for name in reversed(outer_first) if name not in present]


def _best_spread(shape: Shape, mesh: AbstractMesh, present: Homes, order: Sequence[Hashable]) -> _Spread:
    """The spread with the fewest matrices on a device, then with the least padding, then the nearest."""

    def spread(homes: Homes) -> _Spread:
        names, shards = [], []
        for axis in range(len(shape)):
            splitting = [name for name in order if homes[name] == axis]
            names.append(splitting)
            shards.append(math.prod(mesh.shape[name] for name in splitting))
        local = [math.ceil(length / count) for length, count in zip(shape, shards, strict=True)]
        padded = tuple(a * b for a, b in zip(local, shards, strict=True))
        return _Spread(names, padded, math.prod(local), [name for name in order if homes[name] is not None])

    def cost(homes: Homes) -> tuple[int, ...]:
        moved = sum(homes[name] != present[name] for name in order if name in present)
        return spread(homes).local, math.prod(spread(homes).padded), moved

    every = itertools.product([*range(len(shape)), None], repeat=len(order))
    choices = (dict(zip(order, homes, strict=True)) for homes in every)
    allowed = (
        homes for homes in choices if math.prod(spread(homes).padded) <= _MOST_PADDING * math.prod(shape)
    )
    return spread(min(allowed, key=cost))


def _on_own_devices(
    transform: Transform, scalars: list[jax.Array], stacks: list[jax.Array], spread: _Spread
) -> list[jax.Array]:
    matrices = jnp.concatenate(stacks)
    mesh, shape = _mesh_of(matrices), matrices.shape[:-2]

    def constrained(array: jax.Array, spec: Sequence[Any]) -> jax.Array:
        return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, jax.P(*spec)))

    # What a spec leaves free must follow the leaves, which lie before the way out and after the way home.
    # Without the barriers the compiler would take it from the whole matrices, and skip the route.
    def outward(array: jax.Array, spec: Sequence[Any]) -> jax.Array:
        return constrained(one_way(array, "FORWARD"), spec)

    def homeward(array: jax.Array, spec: Sequence[Any]) -> jax.Array:
        return one_way(constrained(array, spec), "BACKWARD")

    # XLA joins or pads along a split axis by a sum over all devices, so such an axis stays unsplit for now.
    lengths = zip(spread.padded, stacks[0].shape, strict=False)
    at_home = [*(_FREE if new == old else None for new, old in lengths), _FREE, _FREE]
    padding = [(0, padded - length) for padded, length in zip(spread.padded, shape, strict=True)]
    matrices = constrained(jnp.pad(matrices, [*padding, (0, 0), (0, 0)]), at_home)

    sizes, names = _unfolded(spread, mesh)
    route, matrix_shape = _route(names, spread.order), matrices.shape[-2:]
    scalars = [jnp.pad(scalar, padding, constant_values=1).reshape(sizes) for scalar in scalars]
    matrices = functools.reduce(outward, route, matrices.reshape(*sizes, *matrix_shape))
    for _ in sizes:
        transform = jax.vmap(transform)
    results = functools.reduce(homeward, reversed(route), transform(scalars, matrices))
    results = constrained(results.reshape(*spread.padded, *matrix_shape), at_home)
    return jnp.split(results[tuple(map(slice, shape))], len(stacks))


def _unfolded(spread: _Spread, mesh: AbstractMesh) -> tuple[list[int], list[Hashable]]:
    """The stack's shape with an axis of its own for each mesh axis, and the mesh axis or `None` of each."""
    sizes: list[int] = []
    names: list[Hashable] = []
    for length, splitting in zip(spread.padded, spread.names, strict=True):
        shards = [mesh.shape[name] for name in splitting]
        sizes += [*shards, length // math.prod(shards)]
        names += [*splitting, None]
    return sizes, names


def _route(names: Sequence[Hashable], order: Sequence[Hashable]) -> list[list[Any]]:
    """The specs that lead to whole matrices, one mesh axis at a time.

    XLA makes each such move with an all-to-all. Asked for several at once, it gathers the whole stack.
    """
    route: list[list[Any]] = []
    spec: list[Any] = [_FREE] * (len(names) + 2)
    for name in order:
        spec[names.index(name)] = name
        route.append(list(spec))
    return [*route, [*names, None, None]]
