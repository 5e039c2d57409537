"""Our primitives, which need JAX's interpreters and MLIR.

Each is defined at its first use. If JAX has changed so that this fails, it gives a warning and is
replaced by plain JAX code that computes the same values.
"""

import dataclasses
import functools
import inspect
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax

INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
"""The value of `jit`'s `inline=` that leaves no call in the jaxpr."""


class Target(NamedTuple):
    """What a program is compiled for. The default stands for a program that must work anywhere.

    Attributes:
        platform: Such as `"cpu"` or `"cuda"`. `None` if it is not known, or if there are several.
        sharded: Whether the program runs on several devices.
        in_process: Whether it will run in this process' own CPU runtime, and so can call our library. It
            does not if it is exported, or if it is a part of a GPU's program that is handed to the host.
        devices: The number of devices over which the compiler may shard an array, if that is known.
    """

    platform: str | None = None
    sharded: bool = False
    in_process: bool = False
    devices: int | None = None


class Origin(NamedTuple):
    """An array's place in the program so far.

    Attributes:
        position: That of the operation that computes it, or -1 if it comes from outside.
        last_read: That of the last operation that reads it, or -1.
        identity: Equal for two arrays that are the same value.
    """

    position: int
    last_read: int
    identity: Hashable


Lowered: TypeAlias = Callable[..., Any]
"""A function of `(target, origins, *args)`. `origins()` returns a tree like `args`, of `Origin`s."""


def _or_warn(consequence: str) -> Callable[[Callable[[], Any]], Callable[[], Any]]:
    def decorate(define: Callable[[], Any]) -> Callable[[], Any]:
        @functools.cache
        def once() -> Any:
            try:
                return define()
            except (ImportError, AttributeError, TypeError) as error:
                message = f"functional_optim does not know jax {jax.__version__} ({error}): {consequence}."
                warnings.warn(message, stacklevel=2)
                return None

        return once

    return decorate


def _register_in_place(primitive: Any, rule: Callable[..., Any]) -> None:
    from jax.interpreters import mlir

    # A cached lowering is a function of its own, in which nothing shows where an operand came from.
    known = "cacheable" in inspect.signature(mlir.register_lowering).parameters
    options: dict[str, Any] = {"cacheable": False} if known else {}
    mlir.register_lowering(primitive, rule, **options)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Choice:
    function: Lowered
    outputs: Sequence[Any]

    def portable(self, *leaves: Any) -> list[Any]:
        """The plain JAX function that the primitive stands for."""
        return self.function(Target(), None, *leaves)

    def __repr__(self) -> str:
        return "..."


def dispatch(function: Lowered, args: tuple[Any, ...], *, like: Any) -> Any:
    """Traces `function` later, once it is known what the program is compiled for.

    While a step is traced, nobody knows whether it will be batched, differentiated, sharded, exported, or
    compiled for another platform. So the call is a primitive. `vmap` and `grad` trace `function` for the
    default `Target`, and lowering traces it for the real one.

    Args:
        function: Computes the same values for every target, and closes over no traced value.
        args: Trees of arrays.
        like: A tree with the structure, shapes and dtypes of the result.
    """
    leaves, in_tree = jax.tree.flatten(args)
    outputs, out_tree = jax.tree.flatten(like)
    x64 = jax.config.read("jax_enable_x64")

    def flat(target: Target, origins: Callable[[], list[Origin]] | None, *leaves: Any) -> list[Any]:
        @functools.cache
        def as_tree() -> Any:
            if origins is None:  # before lowering, each array counts as a distinct one from outside
                return jax.tree.unflatten(in_tree, [Origin(-1, -1, i) for i in range(len(leaves))])
            return jax.tree.unflatten(in_tree, origins())

        with jax.enable_x64(x64):  # lowering may happen outside the caller's context
            return jax.tree.leaves(function(target, as_tree, *jax.tree.unflatten(in_tree, leaves)))

    meshes = {jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in leaves)}
    if any(mesh.size > 1 or mesh.explicit_axes or mesh.manual_axes for mesh in meshes):
        # The shardings are part of the types, which must be worked out now.
        devices = 1
        for mesh in meshes:
            manual = math.prod(mesh.shape[axis] for axis in mesh.manual_axes)
            devices = max(devices, mesh.size // manual)
        return jax.tree.unflatten(out_tree, flat(Target(sharded=True, devices=devices), None, *leaves))
    types = [jax.typeof(output).update(weak_type=False) for output in outputs]
    return jax.tree.unflatten(out_tree, bind_late(flat, leaves, types))


def bind_late(function: Lowered, leaves: Sequence[Any], types: Sequence[Any], **params: Any) -> list[Any]:
    """`dispatch` for lists of arrays. `origins` is `None` before lowering, and `params` show in the jaxpr."""
    choice, primitive = _Choice(function, types), _dispatch_primitive()
    return primitive.bind(*leaves, choice=choice, **params) if primitive else choice.portable(*leaves)


@_or_warn("steps take the portable path, which is slower")
def _dispatch_primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir
    from jaxlib.mlir import ir

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, choice: _Choice, **_: Any) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

        def of_moving(*values: Any) -> Any:
            replaced = dict(zip(moving, values, strict=True))
            return choice.portable(*(replaced.get(i, primal) for i, primal in enumerate(primals)))

        return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])

    def batch(args: Sequence[Any], axes: Sequence[int | None], *, choice: _Choice, **_: Any) -> Any:
        outputs = jax.vmap(choice.portable, in_axes=tuple(axes))(*args)
        return outputs, [0] * len(outputs)

    def lower(ctx: Any, *values: Any, choice: _Choice, **_: Any) -> Any:
        block = ir.InsertionPoint.current.block

        def origins() -> list[Origin]:
            position = {operation.operation: i for i, operation in enumerate(block.operations)}

            def of(owner: Any) -> int:
                return -1 if isinstance(owner, ir.Block) else position.get(owner.operation, -1)

            def origin(value: Any) -> Origin:
                last_read = max((of(use.owner) for use in value.uses), default=-1)
                return Origin(of(value.owner), last_read, value)

            return list(map(origin, values))

        function = functools.partial(choice.function, _target(ctx), origins)
        return mlir.lower_fun(function)(ctx, *values)

    primitive = Primitive("functional_optim_dispatch")
    primitive.multiple_results = True
    primitive.def_impl(lambda *args, choice, **_: choice.portable(*args))
    primitive.def_abstract_eval(lambda *_, choice, **params: choice.outputs)
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch
    _register_in_place(primitive, lower)
    return primitive


def _target(ctx: Any) -> Target:
    module = ctx.module_context
    on_host = getattr(ctx.jaxpr_eqn_ctx, "compute_type", None) == "device_host"
    platforms = ("cpu",) if on_host else tuple(ctx.platforms or module.platforms)
    devices = getattr(module.axis_context, "num_devices", None)
    return Target(
        platform=platforms[0] if len(platforms) == 1 else None,
        sharded=devices != 1,
        in_process=tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export,
        devices=devices,
    )


def shard_alike(arrays: Sequence[jax.Array], models: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns `arrays`, and has the partitioner shard each like its model, if their shapes agree.

    JAX has had no function for this since 0.11.
    """
    primitive = _shard_alike_primitive()
    return primitive.bind(*arrays, *models) if primitive else list(arrays)


@_or_warn("give jit the state's shardings as out_shardings")
def _shard_alike_primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching
    from jaxlib.mlir.dialects import sdy

    counters: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()

    def arrays(*args: Any) -> list[Any]:
        return list(args[: len(args) // 2])

    def lower(ctx: Any, *args: Any) -> list[Any]:
        module, results = ctx.module_context, arrays(*args)
        if getattr(module.axis_context, "num_devices", 1) == 1:
            return results
        if not getattr(jax.config, "jax_use_shardy_partitioner", True):
            return results
        # Each module counts from the same number, or the persistent cache would never find a program again.
        # That number is large, because JAX 0.10 numbers its own groups from 0.
        groups = counters.setdefault(module.module, itertools.count(1 << 32))
        for array, model, aval in zip(
            results, args[len(results) :], ctx.avals_in[len(results) :], strict=True
        ):
            mesh = aval.sharding.mesh
            if array.type.shape == model.type.shape and (mesh.empty or mesh.auto_axes):
                group = next(groups)
                sdy.sharding_group(array, group)
                sdy.sharding_group(model, group)
        return results

    primitive = Primitive("functional_optim_shard_alike")
    primitive.multiple_results = True
    primitive.def_impl(arrays)
    primitive.def_abstract_eval(arrays)
    ad.primitive_jvps[primitive] = lambda primals, tangents: (primitive.bind(*primals), arrays(*tangents))
    batching.primitive_batchers[primitive] = lambda args, axes: (arrays(*args), arrays(*axes))
    _register_in_place(primitive, lower)
    return primitive


def one_way(array: jax.Array, direction: Literal["FORWARD", "BACKWARD"]) -> jax.Array:
    """Returns `array`, and lets the partitioner infer shardings through this point in one direction only."""
    primitive = _one_way_primitive()
    return primitive.bind(array, direction=direction) if primitive else array


@_or_warn("Muon and minimize move more between devices than they need to")
def _one_way_primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir
    from jaxlib.mlir.dialects import sdy

    barrier, directions = sdy.propagation_barrier, sdy.PropagationDirection

    def same(array: Any, *, direction: str) -> Any:
        return array

    def lower(ctx: Any, array: Any, *, direction: str) -> list[Any]:
        if not getattr(jax.config, "jax_use_shardy_partitioner", True):
            return [array]
        return [barrier(array, directions[direction])]

    primitive = Primitive("functional_optim_one_way")
    primitive.def_impl(same)
    primitive.def_abstract_eval(same)
    ad.primitive_jvps[primitive] = lambda primals, tangents, **way: (
        primitive.bind(*primals, **way),
        *tangents,
    )
    batching.primitive_batchers[primitive] = lambda args, axes, **way: (primitive.bind(*args, **way), *axes)
    mlir.register_lowering(primitive, lower)
    return primitive
