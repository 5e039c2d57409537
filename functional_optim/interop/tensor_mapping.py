"""The tie between one JAX leaf and one torch tensor, and copies across it."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from functional_optim.base.messages import describe
from functional_optim.interop.tensors import to_tensor
from functional_optim.interop.torch_optimizers import FACTORS, SCALARS, transposed_name
from functional_optim.interop.weights import Loaded, Weight

Write: TypeAlias = Callable[[], Any]
"""A change to a torch object, which is prepared and checked but not yet made."""


@dataclasses.dataclass(frozen=True)
class Link:
    """The leaf at `path` is `weight`, transposed by `axes` and then reshaped to `shape`."""

    path: str
    weight: Weight
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def _turned(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[axis] for axis in self.axes)

    @property
    def fits(self) -> bool:
        """Whether the reshape only splits or only merges axes, and so cannot stand in for a transpose."""
        ours, theirs = ({1, *itertools.accumulate(s, operator.mul)} for s in (self.shape, self._turned))
        return np.prod(self.shape) == np.prod(self._turned) and (ours <= theirs or theirs <= ours)

    @property
    def is_plain(self) -> bool:
        """Whether the leaf is laid out as the tensor is."""
        return self.shape == self.weight.shape and self.axes == tuple(sorted(self.axes))

    @property
    def is_transposed(self) -> bool:
        """Whether the leaf is the tensor with its last two axes swapped."""
        n = len(self.axes)
        return self.shape == self._turned and self.axes == (*range(n - 2), n - 1, n - 2)

    def to_jax(self, array: np.ndarray) -> np.ndarray:
        """Lays out an array of the tensor's shape as the leaf."""
        return array.transpose(self.axes).reshape(self.shape)

    def to_torch(self, array: np.ndarray) -> np.ndarray:
        """Undoes `to_jax`."""
        return array.reshape(self._turned).transpose(np.argsort(self.axes))

    def slots(self, slots: Mapping[str, np.ndarray], move: Callable[[Any], Any]) -> dict[str, np.ndarray]:
        """Takes a leaf's state across with `move`, which is `to_jax` or `to_torch`."""
        moved = {}
        for name, slot in slots.items():
            if name not in FACTORS:
                is_scalar = name in SCALARS or slot.shape not in (self.shape, self.weight.shape)
                moved[name] = slot if is_scalar else move(slot)
            elif self.is_transposed:
                moved[transposed_name(name)] = slot.swapaxes(-1, -2)
            else:
                moved[name] = slot
        return moved


def placed(array: np.ndarray, like: Any, what: str) -> jax.Array:
    """Hands JAX an array that nothing else holds, sharded as `like` is if that was placed on purpose."""
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype and array.dtype.kind in "fc":
        raise ValueError(
            f"{what} is {array.dtype}, which JAX would round to single precision. Call "
            "jax.config.update('jax_enable_x64', True), or convert the torch model with .float()."
        )
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    return jax.device_put(np.array(array, order="C", copy=None), sharding)


def weight_writes(links: Sequence[Link], arrays: Sequence[Any], model: Any) -> list[Write]:
    """Prepares to copy `arrays` into a module's tensors, or to put them in a state dict under every name."""
    model = model.state_dict if isinstance(model, Loaded) else model
    if isinstance(model, Mapping) and not isinstance(model, MutableMapping):
        raise TypeError(f"The model is {describe(model)}; expected a state dict that can be changed.")
    writes: list[Write] = []
    for link, array in zip(links, arrays, strict=True):
        old = link.weight.tensor
        if np.shape(array) != link.shape or np.iscomplexobj(array) != old.is_complex():
            raise ValueError(
                f"The parameter {link.path!r} is {describe(array)}; expected the shape {list(link.shape)} "
                f"and a dtype like {old.dtype}, to fit {link.weight.name!r}."
            )
        new = to_tensor(link.to_torch(np.asarray(array))).to(old.dtype)
        if isinstance(model, MutableMapping):  # its tensors may be a live model's, so they are replaced
            entries = dict.fromkeys(link.weight.keys, new.to(old.device))
            writes.append(functools.partial(model.update, entries))
        else:
            writes.append(functools.partial(old.detach().copy_, new))
    return writes
