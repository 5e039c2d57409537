"""Moving values between torch's tensors, NumPy's arrays and JAX's."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import sys
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from functional_optim.base.types import Shape
from functional_optim.interop.torch_types import Tensor

_ALIGNMENT = 64  # JAX on a CPU adopts such a buffer without a copy
# The C allocator does not return a buffer below 32 MB to the system when one of XLA's threads frees it. A new
# buffer for each slot would then double the memory, so buffers of these sizes are overwritten in place. That
# takes a compilation for each shape, which the smallest buffers are not worth.
_REUSED_BYTES = range(1 << 16, 1 << 25)
_MADV_PAGEOUT = 21  # Linux takes the pages out of memory, and reads them again if they are used
_IS_MAPPED = "_functional_optim_mapped"


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Whether `value` is a torch tensor. This does not import torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def view_of(tensor: Tensor) -> np.ndarray:
    """A tensor on any device as an array of its dtype, even bfloat16. It may share the tensor's memory."""
    import torch

    tensor = tensor.detach()
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).cpu().resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):
        return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy().view(jnp.dtype(name))
    return tensor.numpy()


def to_numpy(value: Tensor | ArrayLike) -> np.ndarray:
    """Copies a tensor, an array or a number."""
    return view_of(value).copy() if is_tensor(value) else np.array(value)


def to_tensor(array: ArrayLike) -> Tensor:
    """Copies an array into a contiguous CPU tensor of the same dtype."""
    import torch

    array = np.array(array, order="C")
    if array.dtype.name.startswith(("bfloat", "float8")):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def aligned_empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """An array for `placed` to hand to JAX."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def chosen_sharding(leaf: object) -> jax.sharding.Sharding | None:
    """A leaf's sharding, unless it has none or is on the default device only because nobody placed it."""
    return getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None


def placed(array: np.ndarray, like: jax.Array | jax.ShapeDtypeStruct, what: str) -> jax.Array:
    """`array` in JAX, with the `chosen_sharding` of `like`. JAX may keep its buffer, so do not reuse it."""
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype and array.dtype.kind in "fc":
        raise ValueError(
            f"{what} is {array.dtype}, which JAX would round to single precision. Call "
            "jax.config.update('jax_enable_x64', True), or convert the torch model with .float()."
        )
    return jax.device_put(np.array(array, order="C", copy=None), chosen_sharding(like))


def in_place_of(old: jax.Array, new: ArrayLike) -> jax.Array:
    """`new` with the dtype and the sharding of `old`. As in `placed`, JAX may keep its buffer."""
    return placed(np.asarray(new).astype(old.dtype, copy=False), old, "The state")


def discard(old: jax.Array) -> None:
    """Frees an array that is about to be `overwritten`, unless its buffer is better reused."""
    if old.nbytes not in _REUSED_BYTES or [device.platform for device in old.devices()] != ["cpu"]:
        old.delete()


def overwritten(old: jax.Array, new: np.ndarray) -> jax.Array:
    """`in_place_of`, in the buffer of `old` if `discard` has left that."""
    result = in_place_of(old, new)
    return result if old.is_deleted() else _copy_into(old, result).block_until_ready()


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def _copy_into(old: jax.Array, new: jax.Array) -> jax.Array:
    return jnp.copy(new)


def mark_mapped(tensor: Tensor) -> None:
    """Notes that a tensor is a view of a memory-mapped file, which `release` then acts on."""
    setattr(tensor, _IS_MAPPED, True)


def release(tensor: Tensor) -> None:
    """Takes the pages of a mapped tensor out of memory, now that they have been copied. It stays valid."""
    if sys.platform == "linux" and hasattr(tensor, _IS_MAPPED) and not tensor.is_sparse:
        lead = tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() - lead), ctypes.c_size_t(tensor.nbytes + lead)
        ctypes.CDLL(None).madvise(start, length, _MADV_PAGEOUT)
