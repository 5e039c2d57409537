"""The one place that chooses a back end, and the two calls through which the engine reaches it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functional_optim.backends.accelerator import Accelerator
from functional_optim.backends.cpu import Cpu
from functional_optim.backends.interface import Backend, Leaf, Norm, Update, Updated, Vectors
from functional_optim.backends.native_kernel import NativeKernel
from functional_optim.backends.native_library import kernel_status
from functional_optim.backends.portable import Portable
from functional_optim.jax_compat.lowering import Target, dispatch

pretend = jax.make_user_context(None)
"""Under `with pretend(Target("cuda"))`, steps get that target's program, and run it on the real device."""


def choose(target: Target, *, kernel: bool) -> Backend:
    """Returns the fastest back end for a program. `kernel` says whether the C++ kernel may do the work."""
    if target.platform == "cpu":
        # A partitioner would gather all shards onto every device to call the kernel.
        if kernel and target.in_process and not target.sharded and kernel_status().available:
            return NativeKernel(devices=1)
        return Cpu(target.sharded, embedded=not target.in_process, devices=target.devices)
    if target.platform is None or target.sharded:  # leaves that are sharded differently must not be merged
        return Portable(target.sharded, devices=target.devices)
    return Accelerator(devices=1)


def target_of(arrays: Iterable[Any]) -> Target:
    """The target of a jitted step on these arrays' devices, or on the default one."""
    placed = [x for x in arrays if isinstance(x, jax.Array | jax.ShapeDtypeStruct)]
    shardings = [x.sharding for x in placed if not isinstance(x, jax.core.Tracer) and x.sharding is not None]
    meshes = [jax.sharding.get_abstract_mesh(), *(getattr(s, "mesh", None) for s in shardings)]
    if any(mesh and (mesh.size > 1 or mesh.explicit_axes or mesh.manual_axes) for mesh in meshes):
        return pretend.value or Target(sharded=True)
    default = jax.default_device.value
    devices = {device for sharding in shardings for device in sharding.device_set}
    platform = next((device.platform for device in devices), getattr(default, "platform", default))
    platform = platform or jax.default_backend()
    return pretend.value or Target(platform, len(devices) > 1, in_process=platform == "cpu")


def run_updates(work: Sequence[tuple[Update, Vectors, list[Leaf]]]) -> list[list[Updated]]:
    """Does each update on the back end that the program's devices call for."""
    tasks, pretended = [task for task, _, _ in work], pretend.value

    def run(target: Target, origins: Callable[[], Any], *inputs: tuple[Vectors, list[Leaf]]) -> Any:
        def one(i: int, task: Update) -> list[Updated]:
            backend = choose(pretended or target, kernel=task.kernel is not None)
            return backend.update(task, *inputs[i], lambda: origins()[i][1])

        return [one(i, task) for i, task in enumerate(tasks)]

    def outlines(task: Update, leaves: Sequence[Leaf]) -> list[Updated]:
        if task.as_updates:
            return [(leaf.param.astype(leaf.form.update_dtype), leaf.slots) for leaf in leaves]
        return [(leaf.param, leaf.slots) for leaf in leaves]

    like = [outlines(task, leaves) for task, _, leaves in work]
    return dispatch(run, tuple((vectors, leaves) for _, vectors, leaves in work), like=like) if work else []


def run_norm(
    task: Norm, grads: list[jax.Array], present: jax.Array, factor: jax.Array | None, *, kernel: bool
) -> tuple[jax.Array, jax.Array]:
    """`Backend.norm`, on the back end that the program's devices call for."""
    pretended = pretend.value

    def run(target: Target, _: Any, *inputs: Any) -> Any:
        return choose(pretended or target, kernel=kernel).norm(task, *inputs)

    return dispatch(run, (grads, present, factor), like=(jnp.zeros((), task.dtype), jnp.ones((), bool)))
