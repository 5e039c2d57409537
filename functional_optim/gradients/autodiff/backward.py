"""The backward pass, which gives each gradient its kind: an array, `None`, a `Maybe` or `Rows`."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax.typing import ArrayLike

from functional_optim.base.paths import flatten
from functional_optim.base.types import Grads
from functional_optim.gradients.autodiff.in_place import added_in_place
from functional_optim.gradients.autodiff.presence import plans
from functional_optim.gradients.autodiff.presence.findings import find
from functional_optim.gradients.autodiff.traced_pass import Recording, TracedPass, flagged
from functional_optim.gradients.leaves import Gradient, in_torch_convention, is_gradient
from functional_optim.gradients.lifecycle import accumulate, check_weight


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

    def __call__(self, grads: Grads = None, *, weight: ArrayLike | None = None) -> Grads:
        """Returns `grads` with the loss's gradients added, as `fo.accumulate` adds them."""
        check_weight(weight)
        if grads is not None and self.can_save_memory:
            flat = flatten(grads, is_gradient)
            sums, new = added_in_place(self.traced(), flat.by_path(), weight)
            grads = flat.rebuild((flat.by_path() | sums).values())
        else:
            new = self._gradients()
        return accumulate(grads, self.recording.tree(new), weight=weight)

    @property
    def can_save_memory(self) -> bool:
        """Whether the pass has a scan, and is part of a traced program, where arrays can change in place."""
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((self.pull, self.seed)))
        return is_traced and plans.Loop in self.recording.plan.step_types

    def traced(self) -> TracedPass:
        """The pass in the form that the savings rewrite."""
        return TracedPass(self.pull, self.seed, self.notes, self.recording)

    def _gradients(self) -> dict[str, Gradient]:
        _, _, paths, sparse, plan, axes, _ = self.recording
        if sparse or any(isinstance(note, jax.core.Tracer) for note in self.notes):
            return self.traced().run()[0]
        # This is not traced, so that a backward rule sees concrete values where it does under `jax.grad`.
        dense = self.pull(self.seed)
        findings = find(plan, self.notes, axes, sparse, list(map(jax.typeof, dense)))
        return {
            paths[i]: in_torch_convention(flagged(dense[i], presence))
            for i, presence in findings.inputs.items()
        }
