"""The backward pass, which gives each gradient its kind."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from functional_optim.base.paths import PyTree
from functional_optim.gradients.autodiff.forks import forks
from functional_optim.gradients.autodiff.plans import Plan
from functional_optim.gradients.autodiff.reach import NEVER, Reach
from functional_optim.gradients.autodiff.tape import is_taping
from functional_optim.gradients.autodiff.terms import Described, described
from functional_optim.gradients.leaves import Maybe, zeroed_while_absent
from functional_optim.gradients.lifecycle import accumulate
from functional_optim.jax_compat.mesh_axes import is_uniform
from functional_optim.jax_compat.primitives import collective_axes_within, zeros_unless_taken


class Outline(NamedTuple):
    """What is static about a backward pass.

    Attributes:
        treedef: The parameters' structure.
        positions: The leaves that are differentiated, which are the inputs of the plan.
        plan: The plan of the loss.
        axes: The named axes along which the loss moves values between devices.
    """

    treedef: Any
    positions: tuple[int, ...]
    plan: Plan
    axes: frozenset[Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Backward:
    """The backward pass that `forward` returns. It is a pytree, so it can leave one `jit` and enter another.

    Attributes:
        pull: Takes the loss's cotangent, and returns a gradient for each input of the plan.
        seed: That cotangent.
        decisions: The branches that the loss took.
        outline: The rest.
    """

    pull: Callable[[jax.Array], Any]
    seed: jax.Array
    decisions: Any
    outline: Outline = dataclasses.field(metadata={"static": True})

    def __call__(self, grads: PyTree = None) -> PyTree:
        """Returns `grads` with the loss's gradients added, as `fo.accumulate` adds them."""
        treedef, positions, plan, axes = self.outline
        if any(isinstance(taken, jax.core.Tracer) for taken in jax.tree.leaves(self.decisions)):
            jaxpr = jax.make_jaxpr(lambda: self.pull(self.seed))()
            axes |= collective_axes_within(jaxpr)  # a backward rule may hold a collective of its own
            found = described(jaxpr)
        else:
            found = [Described(value, None) for value in self.pull(self.seed)]
        reach = Reach(plan)
        flags = reach.flags(self.decisions, axes)
        forked = forks(plan) if flags else []
        leaves: list[Any] = [None] * treedef.num_leaves
        for i, (position, gradient) in enumerate(zip(positions, found, strict=True)):
            if i in flags:
                leaves[position] = _flagged(gradient, flags[i], forked[i], axes)
            elif reach.static[i] != NEVER:
                leaves[position] = gradient.dense
        new = treedef.unflatten(leaves)
        return new if grads is None else accumulate(grads, new)


def _flagged(gradient: Described, flag: jax.Array, forked: bool, axes: frozenset[Any]) -> Maybe:
    if is_taping():  # an outer loss must not reach anything through a gradient that is absent
        return Maybe(zeros_unless_taken(flag, gradient.dense), flag)
    if (shared := gradient.shared) and not forked and is_uniform(shared.taken, axes):
        return zeroed_while_absent(shared.value, flag)
    return Maybe(gradient.dense, flag)
