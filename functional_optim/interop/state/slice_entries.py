"""Where a link's step count and options are, in an optimizer that is resolved against the JAX tree."""

from typing import Any

import jax
import numpy as np

from functional_optim.base.stacks import Stack
from functional_optim.engine.groups import Member
from functional_optim.engine.options import Options
from functional_optim.engine.resolution import Resolved
from functional_optim.engine.state import State
from functional_optim.interop.layouts.tensor_mapping import Link, TensorMap


class SliceEntries:
    """Looks up links in a resolved optimizer, whose `stacked=` need not be the layout's."""

    def __init__(self, resolved: Resolved) -> None:
        self.resolved = resolved
        self._leaves = {path: i for i, path in enumerate(resolved.params.paths)}
        self._grids = []
        for stack, leaf in zip(resolved.stacks, resolved.params.leaves, strict=True):
            shape = [size if axis in stack.axes else 1 for axis, size in enumerate(np.shape(leaf))]
            self._grids.append(np.arange(stack.size).reshape(shape))

    def owner(self, link: Link) -> int | None:
        """The index of the member that governs the link's leaf, or `None` if that is frozen."""
        return self.resolved.owners[self._leaves[link.path]]

    def member(self, link: Link) -> Member | None:
        """The member at `owner`."""
        owner = self.owner(link)
        return None if owner is None else self.resolved.config.members[owner]

    def stack(self, link: Link) -> Stack:
        """How the optimizer stacks the link's leaf."""
        return self.resolved.stacks[self._leaves[link.path]]

    def entries(self, link: Link) -> np.ndarray:
        """The link's entries in `state.steps`: several if the optimizer stacks one tensor of torch's."""
        leaf = self._leaves[link.path]
        return self.resolved.starts[leaf] + link.within(self._grids[leaf]).ravel()

    def options(self, link: Link, options: Options) -> dict[str, Any]:
        """A member's options as they apply to this link, with no arrays that vary along the stack."""
        leaf = self._leaves[link.path]
        shape = self.stack(link).shape

        def own(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(own(name, item) for item in value)
            if not np.ndim(value):
                return value
            padded = np.reshape(np.asarray(value), np.shape(value) + (1,) * (len(shape) - np.ndim(value)))
            values = np.broadcast_to(padded, shape).flat[link.within(self._grids[leaf]).ravel()]
            if len(set(values)) > 1:
                raise ValueError(
                    f"{name} varies within {link.label!r}, which is torch's one tensor "
                    f"{link.weights[0].name!r}; expected one value."
                )
            return values[0]

        return {name: own(name, value) for name, value in options.items()}

    def check_same_step(self, mapping: TensorMap) -> None:
        """Raises if a rule that works on whole matrices would see other ones than torch's."""
        for path, links in mapping.links.items():
            member, stack = self.member(links[0]), self.stack(links[0])
            if member is None or member.rule.elementwise:
                continue
            start = (
                f"{type(member.rule).__name__} works on a parameter's last two axes, and the leaf {path!r}"
            )
            if stack.axes != links[0].stack:
                raise ValueError(
                    f"{start} is {stack} in the optimizer; expected the layout's axes, {links[0].stack}."
                )
            rearranged = [link.weights[0] for link in links if not link.keeps_matrix]
            if rearranged:
                raise ValueError(
                    f"{start} of shape {mapping.shapes[path]} is not torch's {rearranged[0].name!r} of "
                    f"shape {rearranged[0].shape}, as it is or transposed. Keep this leaf in torch's "
                    "layout, and rearrange it inside the model."
                )


def current_options(resolved: Resolved, state: State) -> dict[int, Options]:
    """`resolved.options(state)`, on the host."""
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, resolved.options(state))
