"""The backward pass, which decides whether each gradient is an array, `None`, a `Maybe` or `Rows`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from functional_optim.base.types import Grads, PyTree
from functional_optim.gradients.autodiff.describing import described
from functional_optim.gradients.autodiff.forks import forks
from functional_optim.gradients.autodiff.plans import Plan
from functional_optim.gradients.autodiff.reach import Reach
from functional_optim.gradients.autodiff.tape import is_taping
from functional_optim.gradients.autodiff.terms import Described, Sparse, no_rows
from functional_optim.gradients.leaves import Gradient, Maybe, in_torch_convention, zeroed_while_absent
from functional_optim.gradients.lifecycle import accumulate
from functional_optim.gradients.rows import Rows, kept
from functional_optim.gradients.slices import varying_rank
from functional_optim.jax_compat.jaxprs import without_dead_code
from functional_optim.jax_compat.mesh_axes import is_uniform
from functional_optim.jax_compat.primitives import collective_axes_within, zeros_unless_taken


class Outline(NamedTuple):
    """What is static about a backward pass.

    Attributes:
        treedef: The parameters' structure.
        positions: The leaves that are differentiated, which are the inputs of the plan.
        sparse: The inputs that may get `Rows`, or a flag for each slice.
        plan: The plan of the loss.
        axes: The named axes along which the loss moves values between devices.
    """

    treedef: Any
    positions: tuple[int, ...]
    sparse: frozenset[int]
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
        outline: Everything that is static.
    """

    pull: Callable[[jax.Array], Sequence[jax.Array]]
    seed: jax.Array
    decisions: PyTree
    outline: Outline = dataclasses.field(metadata={"static": True})

    def __call__(self, grads: Grads = None) -> Grads:
        """Returns `grads` with the loss's gradients added, as `fo.accumulate` adds them."""
        treedef, positions, sparse, plan, axes = self.outline
        if sparse or any(isinstance(taken, jax.core.Tracer) for taken in jax.tree.leaves(self.decisions)):
            jaxpr = jax.make_jaxpr(lambda: self.pull(self.seed))()
            axes |= collective_axes_within(jaxpr)  # a backward rule may hold a collective of its own
            reach = Reach(plan)
            found = _structured(jaxpr, reach.inputs, sparse)
        else:
            dense = self.pull(self.seed)
            reach = Reach(plan)
            found = {i: Described(dense[i]) for i in reach.inputs}
        flags = reach.flags(self.decisions, axes)
        forked = forks(plan) if flags else []
        leaves: list[Gradient] = [None] * treedef.num_leaves
        for i, gradient in found.items():
            if i in sparse and (term := gradient.sparse()):
                leaves[positions[i]] = _sparse(gradient.dense, term, flags.get(i))
            else:
                leaves[positions[i]] = (
                    _flagged(gradient, flags[i], forked[i], axes) if i in flags else gradient.dense
                )
        new = treedef.unflatten(map(in_torch_convention, leaves))
        return new if grads is None else accumulate(grads, new)


def _structured(jaxpr: Any, inputs: Sequence[int], sparse: frozenset[int]) -> dict[int, Described]:
    """The gradients at `inputs`. For those that become `Rows`, no dense array is made, even outside `jit`."""

    def needed(i: int, gradient: Described) -> Described:
        term = gradient.sparse() if i in sparse else None
        if i in sparse and gradient.terms == ():  # every use has slope zero
            term = no_rows(jax.typeof(gradient.dense), 1)
        if isinstance(term, Rows):
            return Described(None, (kept(Rows(term.indices, term.values, term.length)),))
        return Described(gradient.dense, (term,) if term else gradient.shared and (gradient.shared,))

    def gradients() -> dict[int, Described]:
        found = described(jaxpr, sparse=[jaxpr.out_avals[i].shape for i in sparse])
        return {i: needed(i, found[i]) for i in inputs}

    return without_dead_code(gradients) if sparse else gradients()


def _sparse(dense: Any, term: Sparse, flag: jax.Array | None) -> Rows | Maybe:
    if isinstance(term, Rows):
        return term if flag is None else Maybe(term, flag)
    flags = term.flags.reshape(term.flags.shape[: max(varying_rank(term.flags), 1)])
    return Maybe(dense, flags if flag is None else flags & flag)


def _flagged(gradient: Described, flag: jax.Array, forked: bool, axes: frozenset[Any]) -> Maybe:
    if is_taping():  # an outer loss must not reach anything through a gradient that is absent
        return Maybe(zeros_unless_taken(flag, gradient.dense), flag)
    if (shared := gradient.shared) and not forked and is_uniform(shared.taken, axes):
        return zeroed_while_absent(shared.value, flag)
    return Maybe(gradient.dense, flag)
