"""Running torch with other rounding errors than its own.

A correct port rounds about as much as torch does, but at other points. To see how far that can move a
quantity, a twin of the torch run has the last bits of each kernel's result scrambled. The twin keeps every
dtype. So a cast to float32, a product in bfloat16 or a kernel that lacks float64 needs no special case, and
it widens the tolerance only of what depends on it.

The new bits are a hash of the bits above them. Equal values therefore stay equal, and scrambling twice
changes nothing more. Without that, `x == x.max()` would find no element, and PPO's first ratio would not be
1.
"""

from __future__ import annotations

import functools
import random
from typing import Any

from functional_optim.interop.tensors import is_tensor
from functional_optim.interop.torch_types import Tensor
from functional_optim.testing.torch_operations import is_random, name_of, tensors_in, written_by

# By the size of a float in bytes: how many of its last bits are scrambled, and how many must be zero for it
# to count as exact. A count, a mask or an index that is kept in a float must stay as it is.
_SCRAMBLED_BITS = {2: 1, 4: 2, 8: 2}
_EXACT_BITS = {2: 3, 4: 8, 8: 16}
# These take the logarithm of a sum near 1, so a result near 0 has the error of a number near 1.
_ABSOLUTE_ERROR = {"_log_softmax", "binary_cross_entropy_with_logits"}
# These hand back memory that is not theirs, without saying so.
_SAME_MEMORY = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "set_", "resize_"}


class Jitter:
    """A handler of torch's operations. Each seed gives other rounding errors.

    Attributes:
        dtypes: The names of the floating-point dtypes in which torch has rounded.
    """

    def __init__(self, seed: int) -> None:
        generator = random.Random(seed)
        self._multipliers = {size: generator.getrandbits(8 * size - 1) | 1 for size in _SCRAMBLED_BITS}
        self.dtypes: set[str] = set()

    def __call__(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(operation)
        if operation.is_view or is_random(operation) or "empty" in name or name in _SAME_MEMORY:
            return operation(*args, **kwargs)
        written = written_by(operation, args, kwargs)
        if name in ("eq", "ne"):
            return self._equality(operation, args, kwargs)
        if not written and not _is_pointwise(operation):
            # A sum's error is in proportion to its terms. Later arguments stay as they are, since BatchNorm
            # updates its statistics in them without declaring it.
            args = (*map(self._copied, args[:3]), *args[3:])
        result = operation(*args, **kwargs)
        given = set(map(id, args))
        new = [tensor for tensor in tensors_in(result) if id(tensor) not in given]
        for tensor in written if written else new:
            if not tensor.is_floating_point() and not tensor.is_complex():
                continue
            if name in _ABSOLUTE_ERROR:
                near_one = tensor.abs().nan_to_num(posinf=0) + 1.1
                tensor.add_(self._copied(near_one) - near_one)
            # An update in place rounds once, and a wider error would hide a small step of a large weight.
            self._scramble(tensor, most=1 if written else 2)
        return result

    def _equality(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Only one side may have been scrambled so far, as when a mask is compared with its filler."""
        first, second = args
        if first.is_floating_point() and isinstance(second, float):
            operation, second = operation.overloadpacket, first.new_tensor(second)
        return operation(self._copied(first), self._copied(second), **kwargs)

    def _copied(self, value: Any) -> Any:
        if not is_tensor(value) or not tensors_in(value) or not value.is_floating_point():
            return value
        copy = value.clone()
        self._scramble(copy, most=2)
        return copy

    def _scramble(self, tensor: Tensor, most: int) -> None:
        import torch

        if tensor.is_complex() and not tensor.is_conj():
            tensor = torch.view_as_real(tensor)
        size = tensor.itemsize
        if size not in _SCRAMBLED_BITS or tensor.is_complex() or tensor.is_neg() or 0 in tensor.stride():
            return
        count = min(most, _SCRAMBLED_BITS[size])
        bits = tensor.detach().view(getattr(torch, f"int{8 * size}"))
        if bits.is_cpu:  # where NumPy's small operations are ten times as fast
            bits = bits.numpy()[None]
        # Multiply-shift hashing: the top `count` bits of the product with a random odd number.
        hashed = ((bits >> count) * self._multipliers[size]) >> (8 * size - count)
        is_rounded = (bits & (2 ** _EXACT_BITS[size] - 1)) != 0
        if (dtype := str(tensor.dtype).removeprefix("torch.")) not in self.dtypes and is_rounded.any():
            self.dtypes.add(dtype)
        # Puts the hash in place of the last `count` bits, wherever the value is not exact.
        bits ^= ((bits ^ hashed) & (2**count - 1)) * is_rounded


@functools.cache
def _is_pointwise(operation: Any) -> bool:
    import torch

    return torch.Tag.pointwise in operation.tags
