"""Which path an optimizer's steps take: what `fused=` demands, and what `active_path` reports."""

from typing import Literal

import jax

from functional_optim.backends.choice import choose, target_of
from functional_optim.backends.native_kernel import NativeKernel, fits
from functional_optim.backends.native_library import kernel_status
from functional_optim.base.types import PyTree
from functional_optim.engine.config import Config
from functional_optim.engine.resolution import resolve
from functional_optim.engine.rule import Rule
from functional_optim.jax_compat.lowering import Target


def kernel_for(config: Config, rule: Rule) -> str | None:
    """The C++ kernel that may do this rule's work. A subclass, which may change the arithmetic, has none."""
    return None if config.fused is False else vars(type(rule)).get("kernel")


def _uses_kernel(config: Config, rule: Rule, target: Target) -> bool:
    return isinstance(choose(target, kernel=kernel_for(config, rule) is not None), NativeKernel)


def active_path(config: Config, params: PyTree) -> Literal["cpu-kernel", "xla"]:
    """`Optimizer.active_path`."""
    target, owners = target_of(jax.tree.leaves(params)), set(range(len(config.members)))
    if params is not None:
        resolved = resolve(config, params)
        leaves = zip(resolved.owners, resolved.params.leaves, resolved.stacks, strict=True)
        owners = {owner for owner, leaf, stack in leaves if owner is not None and fits(leaf, stack)}
    return (
        "cpu-kernel" if any(_uses_kernel(config, config.members[i].rule, target) for i in owners) else "xla"
    )


def check_fused(config: Config) -> None:
    """Under `fused=True`, raises unless every rule has a one-pass path on the default device."""
    if not config.fused:
        return
    target = target_of([])
    target = target._replace(
        platform=target.platform or jax.default_backend(), sharded=False, in_process=True
    )
    for rule in (member.rule for member in config.members):
        if not rule.elementwise:
            reason = "its update is not elementwise"
        elif target.platform != "cpu" or _uses_kernel(config, rule, target):
            continue
        elif kernel_for(config, rule) is None:
            reason = "the CPU kernel is for Adam, AdamW, SparseAdam, SGD and Adagrad"
        else:
            reason = kernel_status().detail
        raise RuntimeError(f"fused=True, but {type(rule).__name__} has no one-pass path here: {reason}.")
