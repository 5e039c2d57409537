"""torch's classes, for annotations. They are strings, so that importing this does not import torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch

Tensor: TypeAlias = "torch.Tensor"
Module: TypeAlias = "torch.nn.Module"
LiveOptimizer: TypeAlias = "torch.optim.Optimizer"
LiveScheduler: TypeAlias = "torch.optim.lr_scheduler.LRScheduler"

StateDict: TypeAlias = Mapping[str, Any]
"""What `state_dict()` returns, for a module, an optimizer or a scheduler."""

Model: TypeAlias = "Module | StateDict"
OptimizerSource: TypeAlias = "LiveOptimizer | StateDict"
OptimizerSources: TypeAlias = "OptimizerSource | Sequence[OptimizerSource]"
SchedulerSource: TypeAlias = "LiveScheduler | dict[str, Any]"
