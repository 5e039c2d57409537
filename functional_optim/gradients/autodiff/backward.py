"""The backward pass, which gives each gradient its kind: an array, `None`, a `Maybe` or `Rows`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from functional_optim.base.types import Grads
from functional_optim.gradients.autodiff.presence.findings import Findings, Presence, find
from functional_optim.gradients.autodiff.presence.plans import Plan
from functional_optim.gradients.autodiff.savings.choice import Savings
from functional_optim.gradients.autodiff.savings.describing import described
from functional_optim.gradients.autodiff.savings.routes import Route, routes
from functional_optim.gradients.autodiff.savings.rows import rows_at
from functional_optim.gradients.autodiff.savings.terms import Described, no_rows
from functional_optim.gradients.leaves import Gradient, Maybe, in_torch_convention, zeroed_while_absent
from functional_optim.gradients.lifecycle import accumulate
from functional_optim.jax_compat.gates import gated
from functional_optim.jax_compat.jaxprs import evaluate, without_dead_code
from functional_optim.jax_compat.mesh_axes import is_uniform
from functional_optim.jax_compat.primitives import collective_axes_within


class Recording(NamedTuple):
    """What is static about a backward pass.

    Attributes:
        treedef: The parameters' structure.
        positions: The leaves that are differentiated, which are the inputs of the plan.
        sparse: The inputs that may get `Rows`, or a flag for each slice.
        plan: The plan of the loss.
        axes: The named axes along which the loss moves values between devices.
        savings: The savings that may be used.
    """

    treedef: Any
    positions: tuple[int, ...]
    sparse: frozenset[int]
    plan: Plan
    axes: frozenset[Any]
    savings: Savings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Backward:
    """The backward pass that `forward` returns. It is a pytree, so it can leave one `jit` and enter another.

    Attributes:
        pull: Takes the loss's cotangent, and returns a gradient for each input of the plan.
        seed: That cotangent.
        notes: The branches that the loss took, and the rows that it read.
        recording: Everything that is static.
    """

    pull: Callable[[jax.Array], Sequence[jax.Array]]
    seed: jax.Array
    notes: list[jax.Array]
    recording: Recording = dataclasses.field(metadata={"static": True})

    def __call__(self, grads: Grads = None) -> Grads:
        """Returns `grads` with the loss's gradients added, as `fo.accumulate` adds them."""
        treedef, positions, sparse, plan, axes, savings = self.recording
        if sparse or any(isinstance(note, jax.core.Tracer) for note in self.notes):
            jaxpr = jax.make_jaxpr(lambda: self.pull(self.seed))()
            axes |= collective_axes_within(jaxpr)  # a backward rule may hold a collective of its own
            findings = find(plan, self.notes, axes, sparse, jaxpr.out_avals)
            found = _with_savings(jaxpr, findings, plan, axes, savings.within(plan))
        else:  # not traced, so that a backward rule sees concrete values where it does under `jax.grad`
            dense = self.pull(self.seed)
            findings = find(plan, self.notes, axes, sparse, list(map(jax.typeof, dense)))
            found = {i: _flagged(dense[i], presence) for i, presence in findings.inputs.items()}
        leaves: list[Gradient] = [None] * treedef.num_leaves
        for i, gradient in found.items():
            leaves[positions[i]] = in_torch_convention(gradient)
        new = treedef.unflatten(leaves)
        return new if grads is None else accumulate(grads, new)


def _flagged(value: Any, presence: Presence) -> Gradient:
    if presence.flag is True:
        return value
    if presence.rows is None:  # an outer loss must not reach anything through a gradient that is absent
        value = gated(presence.flag.any(), value)
    return Maybe(value, presence.flag)


def _with_savings(
    jaxpr: Any, findings: Findings, plan: Plan, axes: frozenset[Any], savings: Savings
) -> dict[int, Gradient]:
    """Runs the jaxpr of a backward pass, and returns the gradient of each input that may be present."""
    tables = [i for i, presence in findings.inputs.items() if presence.rows is not None]
    shapes = [jaxpr.out_avals[i].shape for i in tables] if savings.rows else []

    def values() -> dict[int, Any]:
        gradients = (
            described(jaxpr, (), shapes) if any(savings) else list(map(Described, evaluate(jaxpr, ())))
        )
        found: dict[int, Any] = {}
        for i, presence in findings.inputs.items():
            dense, shared = gradients[i].dense, gradients[i].shared
            if presence.rows is None:
                found[i] = dense, shared
            else:
                added = no_rows(jax.typeof(dense), 0) if gradients[i].terms == () else gradients[i].rows()
                found[i] = rows_at(presence.rows, dense, added, findings.reaches_every_lookup), None
        return found

    # Outside jit, the dense gradient of a table would otherwise be computed although nothing reads it.
    found = without_dead_code(values) if shapes else values()
    route = routes(plan) if any(shared for _, shared in found.values()) else []
    gradients: dict[int, Gradient] = {}
    for i, (value, shared) in found.items():
        presence = findings.inputs[i]
        is_only_use = shared and route[i] is Route.ONE_SWITCH and presence.flag is not True
        if is_only_use and is_uniform(shared.taken, axes):  # other devices' branches count towards the flag
            gradients[i] = zeroed_while_absent(shared.value, presence.flag)
        else:
            gradients[i] = _flagged(value, presence)
    return gradients
