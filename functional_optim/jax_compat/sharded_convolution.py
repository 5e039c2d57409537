"""A convolution of two arrays that both belong to one example, when the examples are split over devices.

A kernel's gradient is such a convolution. `vmap` makes a group of each example, and XLA's partitioner gets
those groups wrong: under jax 0.10, only the first device's examples have their gradients. Matrix products
give the same values, and keep each example on its device.

The partitioner's part is https://github.com/openxla/xla/blob/main/xla/service/spmd/convolution_handler.h.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.jax_compat.lowering import Target, dispatch

Convolve = Callable[[jax.Array, jax.Array], jax.Array]


def equivalent(eqn: Any, on_one_device: Convolve | None) -> Convolve:
    """A function for `eqn` that `vmap` can take on any devices. It is `on_one_device` where there is one."""
    options, result = eqn.params, eqn.outvars[0].aval
    by_products = functools.partial(_by_products, options, result)
    if any(atom.aval.sharding.mesh.size > 1 for atom in eqn.invars):
        return by_products
    unsharded = on_one_device or functools.partial(eqn.primitive.bind, **options)
    one_example = jax.custom_batching.custom_vmap(lambda image, kernel: unsharded(image, kernel))

    @one_example.def_vmap
    def _(size: int, mapped: Sequence[bool], *args: jax.Array) -> tuple[jax.Array, bool]:
        """The `in_shardings` of a `jit` can still split the examples, which shows only at lowering."""
        in_axes = [0 if is_mapped else None for is_mapped in mapped]

        def for_target(target: Target, _: object, *args: jax.Array) -> jax.Array:
            is_one_device = target.devices == 1 and not target.sharded
            return jax.vmap(unsharded if is_one_device else by_products, in_axes)(*args)

        like = jax.ShapeDtypeStruct((size, *result.shape), result.dtype)
        return dispatch(for_target, args, like=like), True

    return one_example


def _by_products(options: dict[str, Any], result: Any, image: jax.Array, kernel: jax.Array) -> jax.Array:
    """One product for each place in the result. In a kernel's gradient, those are the kernel's few taps."""
    of_image, (outputs, inputs, *of_taps), of_result = options["dimension_numbers"]
    image, kernel = jnp.transpose(image, of_image), jnp.transpose(kernel, (outputs, inputs, *of_taps))
    batch, width, *places = (result.shape[axis] for axis in of_result)
    groups = options["batch_group_count"] * options["feature_group_count"]  # one of the two is 1

    gaps = np.subtract(options["lhs_dilation"], 1).tolist()
    padding = [(*ends, gap) for ends, gap in zip(options["padding"], gaps, strict=True)]
    image = jax.lax.pad(image, jnp.zeros((), image.dtype), [(0, 0, 0), (0, 0, 0), *padding])
    spans = [
        (taps - 1) * step + 1 for taps, step in zip(kernel.shape[2:], options["rhs_dilation"], strict=True)
    ]
    corners = np.array(list(np.ndindex(*places)), np.int32) * np.array(options["window_strides"], np.int32)
    weights = kernel.reshape(groups, width // groups, math.prod(kernel.shape[1:]))

    def at(corner: jax.Array) -> jax.Array:
        window = jax.lax.dynamic_slice(image, (np.int32(0), np.int32(0), *corner), (*image.shape[:2], *spans))
        window = jax.lax.slice(window, (0,) * window.ndim, window.shape, (1, 1, *options["rhs_dilation"]))
        by_group = window.reshape(options["batch_group_count"], batch, options["feature_group_count"], -1)
        rows = by_group.swapaxes(0, 1).reshape(batch, groups, -1)
        return jnp.einsum(
            "bgk,gok->bgo", rows, weights, precision=options["precision"], preferred_element_type=result.dtype
        )

    by_place = jax.lax.map(at, corners).reshape(*places, batch, width)
    return jnp.moveaxis(by_place, (-2, -1), (0, 1)).transpose(np.argsort(of_result).tolist())
