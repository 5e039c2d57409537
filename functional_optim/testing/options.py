"""Comparing our optimizers' options with torch's by name.

At a fine-tuning rate, weight decay moves a float32 weight by less than its last bit in each step, so no
comparison of the weights can show it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from functional_optim.base.types import PyTree
from functional_optim.engine.optimizer import Optimizer, config_of
from functional_optim.engine.options import Options
from functional_optim.engine.resolution import resolve
from functional_optim.interop.layouts.tensor_mapping import Link
from functional_optim.interop.state.optimizer_options import plain, torch_options
from functional_optim.interop.state.param_groups import TorchGroup
from functional_optim.interop.state.slice_entries import SliceEntries, current_options
from functional_optim.interop.torch_optimizers import UNKNOWN, by_class


def is_own_class(optimizer: object) -> bool:
    """Whether a torch optimizer is a recipe's own, whose state and options may mean anything."""
    return by_class(optimizer) is UNKNOWN


def may_orthogonalise(group: TorchGroup) -> bool:
    """Whether a group's optimizer is Muon, or could be."""
    return is_own_class(group.source) or "ns_steps" in group.options


class NamedOptions:
    """The options that one of our optimizers will use for its next step.

    Args:
        eps: The epsilon of the run's precision.
        rtol: A further relative difference that the user accepts.
    """

    def __init__(self, slices: SliceEntries, state: PyTree, eps: float, rtol: float) -> None:
        self._slices, self._eps, self._rtol = slices, eps, rtol
        self._options = current_options(slices.resolved, state)

    def _of(self, link: Link, group: TorchGroup) -> Options:
        owner = self._slices.owner(link)
        if owner is None:
            return {}
        options = self._slices.options(link, self._options[owner])
        if is_own_class(group.source):
            return {name: plain(value) for name, value in options.items()}
        return torch_options(self._slices.resolved.config.members[owner].rule, options, group, link.label)

    def obstacle(self, link: Link, group: TorchGroup) -> str:
        """Why the options of a leaf cannot be paired with torch's, if they cannot."""
        try:
            self._of(link, group)
        except ValueError as error:
            return str(error)
        return ""

    def differing(self, link: Link, group: TorchGroup) -> dict[str, Any] | None:
        """The port's options for a leaf that differ from torch's, or `None` if there is an obstacle."""
        if self.obstacle(link, group):
            return None
        other_options, initial_lr = {}, plain(group.options.get("initial_lr", 0))
        for name, ours in self._of(link, group).items():
            if name not in group.options:
                continue
            if name == "decoupled_weight_decay" and not group.options["weight_decay"]:
                continue  # with no decay, its kind does not matter
            if self._differ(name, ours, plain(group.options[name]), initial_lr):
                other_options[name] = ours
        return other_options

    def _differ(self, name: str, ours: Any, theirs: Any, initial_lr: float) -> bool:
        if isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
            return any(self._differ(name, *both, initial_lr) for both in zip(ours, theirs, strict=True))
        if not isinstance(ours, float) or not isinstance(theirs, float | int):
            return ours != theirs and {ours, theirs} != {None, "original"}  # Muon's two names for its default
        # A schedule is computed in the run's precision, and near its end from much larger numbers.
        size = 64 * abs(theirs) + initial_lr if name == "lr" else abs(theirs)
        return abs(ours - theirs) > 16 * self._eps * size + self._rtol * abs(theirs)

    def explain(self, link: Link, group: TorchGroup) -> str:
        """Says what in the port's options can make the leaf's update differ, if anything can."""
        if obstacle := self.obstacle(link, group):
            return obstacle
        if differing := self.differing(link, group):
            return in_words(differing, group)
        if (member := self._slices.member(link)) is None:
            return ""
        dtype = self._slices.resolved.config.storage_of(member).moment_dtype
        if dtype is not None:
            return f"The options agree, but moment_dtype={dtype} rounds the moments. Compare without it."
        return ""


def slices_of(opt: object, params: PyTree) -> SliceEntries | None:
    """One of our optimizers, resolved against its parameters; `None` for any other."""
    return SliceEntries(resolve(config_of(opt), params)) if isinstance(opt, Optimizer) else None


def in_words(differing: Mapping[str, Any], group: TorchGroup) -> str:
    """A sentence for each option that differs."""
    sentences = []
    for name, ours in differing.items():
        sentences.append(f"{name} is {_shown(ours)}; torch has {_shown(plain(group.options[name]))}.")
    return " ".join(sentences)


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_shown, value))})"
    return f"{value:.10g}" if isinstance(value, float) else repr(value)
