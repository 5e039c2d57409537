"""A choice between equivalent functions that waits until the program's devices are known.

While a function is traced, nobody knows whether it will be batched, differentiated, sharded, or compiled for
another platform. So the choice is a primitive: `vmap` and `grad` replace it with the portable function, and
lowering picks among them. Only the chosen function is ever traced.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir import ir


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Choice:
    portable: Callable[..., Any]
    cpu: Callable[..., Any]
    accelerator: Callable[..., Any]
    outputs: Sequence[Any]

    def __repr__(self) -> str:
        return "..."


def dispatch(
    args: tuple[Any, ...],
    *,
    like: Any,
    portable: Callable[..., Any],
    cpu: Callable[..., Any] | None = None,
    accelerator: Callable[..., Any] | None = None,
) -> Any:
    """Calls one of several functions that compute the same thing and close over no traced value.

    Args:
        args: The functions' arguments: trees of arrays.
        like: A tree with the structure, shapes and dtypes of the result.
        portable: Works everywhere and under every transformation.
        cpu: Used instead in a program for one CPU device. It also gets the keyword `order`: a tree like
            `args`, with each array's position in the program, or -1 for one that comes from outside.
        accelerator: Used instead in a program for one device of another kind.
    """
    leaves, in_tree = jax.tree.flatten(args)
    meshes = {jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in leaves)}
    if any(mesh.size > 1 or mesh.explicit_axes or mesh.manual_axes for mesh in meshes):
        return portable(*args)
    outputs, out_tree = jax.tree.flatten(like)
    x64 = jax.config.read("jax_enable_x64")

    def flat(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*leaves: Any, **trees: Sequence[Any]) -> list[Any]:
            keywords = {name: jax.tree.unflatten(in_tree, values) for name, values in trees.items()}
            with jax.enable_x64(x64):  # lowering may happen outside the caller's context
                return jax.tree.leaves(function(*jax.tree.unflatten(in_tree, leaves), **keywords))

        return call

    avals = [jax.typeof(output).update(weak_type=False) for output in outputs]
    cpu = cpu or (lambda *args, order: portable(*args))
    choice = _Choice(flat(portable), flat(cpu), flat(accelerator or portable), avals)
    return jax.tree.unflatten(out_tree, _dispatch_p.bind(*leaves, choice=choice))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, choice: _Choice) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Any) -> Any:
        replaced = dict(zip(moving, values, strict=True))
        return choice.portable(*(replaced.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(args: Sequence[Any], axes: Sequence[int | None], *, choice: _Choice) -> Any:
    outputs = jax.vmap(choice.portable, in_axes=tuple(axes))(*args)
    return outputs, [0] * len(outputs)


def _lower(on_cpu: bool, ctx: Any, *args: Any, choice: _Choice) -> Any:
    # A partitioner would gather all shards onto every device to make a custom call.
    alone = getattr(ctx.module_context.axis_context, "num_devices", None) == 1
    if not alone:
        function = choice.portable
    elif on_cpu:
        function = functools.partial(choice.cpu, order=_positions(args))
    else:
        function = choice.accelerator
    return mlir.lower_fun(function)(ctx, *args)


def _positions(values: Sequence[Any]) -> list[int]:
    operations = ir.InsertionPoint.current.block.operations
    position = {result: index for index, operation in enumerate(operations) for result in operation.results}
    return [position.get(value, -1) for value in values]


_dispatch_p = Primitive("functional_optim_dispatch")
_dispatch_p.multiple_results = True
_dispatch_p.def_impl(lambda *args, choice: choice.portable(*args))
_dispatch_p.def_abstract_eval(lambda *_, choice: choice.outputs)
ad.primitive_jvps[_dispatch_p] = _jvp
batching.primitive_batchers[_dispatch_p] = _batch
# A cached lowering is a function of its own, where every position is -1: still right, but with more memory.
_in_place: dict[str, Any] = (
    {"cacheable": False} if "cacheable" in inspect.signature(mlir.register_lowering).parameters else {}
)
mlir.register_lowering(_dispatch_p, functools.partial(_lower, False), **_in_place)
mlir.register_lowering(_dispatch_p, functools.partial(_lower, True), platform="cpu", **_in_place)
