"""Copies between torch's tensors and NumPy's arrays. A copy never shares memory with its source."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def is_tensor(value: Any) -> bool:
    """Whether `value` is a torch tensor. This does not import torch."""
    return any(kind.__module__ == "torch" and kind.__name__ == "Tensor" for kind in type(value).__mro__)


def to_numpy(value: Any) -> np.ndarray:
    """Copies a tensor on any device, an array or a number, and keeps its dtype, even bfloat16."""
    if not is_tensor(value):
        return np.array(value)
    import torch

    tensor = value.detach()
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).cpu().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().copy().view(jnp.bfloat16)
    return tensor.numpy().copy()


def to_tensor(array: Any) -> Any:
    """Copies an array into a contiguous CPU tensor of the same dtype."""
    import torch

    array = np.array(array, order="C")
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
