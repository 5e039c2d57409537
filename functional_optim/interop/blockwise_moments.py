"""The state of bitsandbytes' AdamW: 32-bit, 8-bit or paged. Its step is that of torch's AdamW."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from functional_optim.interop.tensors import release, view_of
from functional_optim.interop.torch_types import Tensor

_WRAPPED = "__bnb_optimizer_quant_state__"  # a state dict keeps an entry's tensors under this key
_MOMENTS = {"exp_avg": "1", "exp_avg_sq": "2"}  # the suffix of each moment's keys
_BLOCK_SIZES = (256, 2048)  # the second is that of releases before 0.44
# The arguments that a state dict lacks, at the values that leave AdamW's step as it is.
_NEUTRAL = {"max_unorm": 0.0, "skip_zeros": False, "percentile_clipping": 100, "block_wise": True}
_STORAGE_ONLY = {"optim_bits", "min_8bit_size"}


@dataclasses.dataclass(frozen=True, eq=False)
class Blockwise:
    """An 8-bit moment, which is decoded only when it is copied.

    Attributes:
        codes: For each element, an index into `levels`.
        levels: 256 numbers in [-1, 1].
        scales: A factor for each block of consecutive elements.
    """

    codes: Tensor
    levels: Tensor
    scales: Tensor
    block_size: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The parameter's shape."""
        return tuple(self.codes.shape)

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        values = view_of(self.levels)[view_of(self.codes).reshape(-1)]
        scales, whole = view_of(self.scales), values.size // self.block_size
        blocks = values[: whole * self.block_size].reshape(whole, self.block_size)
        blocks *= scales[:whole, None]
        values[whole * self.block_size :] *= scales[-1]
        release(self.codes)
        return values.reshape(self.shape)


def unwrapped_entry(entry: Mapping[str, Any]) -> dict[str, Any]:
    """An entry as the live optimizer holds it."""
    return {name: value for name, value in entry.items() if name != _WRAPPED} | entry.get(_WRAPPED, {})


def is_adamw(optimizer: Any) -> bool:
    """Whether a live optimizer of bitsandbytes takes AdamW's step for every parameter."""
    arguments = vars(optimizer.args)
    overrides = [*optimizer.mng.pid2config.items()]
    overrides += [
        (id(getattr(m, name)), config) for m, name, config in optimizer.mng.module_weight_config_triple
    ]
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    return (
        optimizer.optimizer_name == "adam"
        and all(arguments.get(name, neutral) == neutral for name, neutral in _NEUTRAL.items())
        and all(config.keys() <= _STORAGE_ONLY for key, config in overrides if key in held)
    )


def as_torch_entry(entry: Mapping[str, Any], key: object) -> dict[str, Any]:
    """An entry under the names of torch's AdamW. What is not understood keeps its name, and is refused."""
    renamed = unwrapped_entry(entry)
    if "unorm_vec" in renamed:
        raise ValueError(
            f"The optimizer's state of id {key!r} holds 'unorm_vec', so bitsandbytes limits the norm of its "
            "updates, as in LAMB; expected its AdamW."
        )
    for name, suffix in _MOMENTS.items():
        if (moment := renamed.pop(f"state{suffix}", None)) is None:
            continue
        if moment.is_floating_point():
            renamed[name] = moment
            continue
        levels, scales = renamed.pop(f"qmap{suffix}", None), renamed.pop(f"absmax{suffix}", None)
        shapes = {(math.ceil(moment.numel() / size),): size for size in reversed(_BLOCK_SIZES)}
        if levels is None or scales is None or levels.shape != (256,) or tuple(scales.shape) not in shapes:
            held_shapes = [None if each is None else tuple(each.shape) for each in (levels, scales)]
            raise ValueError(
                f"In the optimizer's 8-bit state of id {key!r}, 'qmap{suffix}' and 'absmax{suffix}' have the "
                f"shapes {held_shapes}; expected 256 levels, and a scale for each block of 256 elements."
            )
        renamed[name] = Blockwise(moment, levels, scales, shapes[tuple(scales.shape)])
    return renamed


def as_own_entry(entry: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `as_torch_entry`. A moment gets 8 bits if it has them in the entry `old`, which it replaces.

    bitsandbytes goes by each moment's dtype, so it also continues float32 moments in an 8-bit optimizer.
    """
    before, old_moments = unwrapped_entry(old), as_torch_entry(old, None)
    tensors: dict[str, Tensor] = {}
    for name, suffix in _MOMENTS.items():
        moment = entry[name].float()
        levels = before.get(f"qmap{suffix}")
        if levels is not None and np.array_equal(old_moments[name], moment.numpy(force=True)):
            # The least level is above -1, so encoding a moment that has not stepped would still change it.
            moment = before[f"state{suffix}"]
            tensors |= {f"qmap{suffix}": levels, f"absmax{suffix}": before[f"absmax{suffix}"]}
        elif levels is not None:
            from bitsandbytes.functional import quantize_blockwise

            moment, scales = quantize_blockwise(moment, code=levels, blocksize=_BLOCK_SIZES[0])
            tensors |= {f"qmap{suffix}": levels, f"absmax{suffix}": scales.absmax}
        tensors[f"state{suffix}"] = moment
    return {"step": entry["step"], **({_WRAPPED: tensors} if _WRAPPED in old else tensors)}
