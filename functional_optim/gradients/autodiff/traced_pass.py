"""A backward pass as a jaxpr, and the order in which the savings rewrite it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from functional_optim.base.types import Grads, PyTree
from functional_optim.gradients.autodiff.presence.findings import Findings, Presence, find
from functional_optim.gradients.autodiff.presence.plans import Plan
from functional_optim.gradients.autodiff.savings import reductions
from functional_optim.gradients.autodiff.savings.choice import Savings
from functional_optim.gradients.autodiff.savings.consumers import Consumer, Part, consumed
from functional_optim.gradients.autodiff.savings.describing import described
from functional_optim.gradients.autodiff.savings.routes import Route, routes
from functional_optim.gradients.autodiff.savings.rows import rows_at
from functional_optim.gradients.autodiff.savings.streams import Stream, streams_of, with_scans_uncovered
from functional_optim.gradients.autodiff.savings.terms import Described, no_rows
from functional_optim.gradients.leaves import Gradient, Maybe, in_torch_convention, zeroed_while_absent
from functional_optim.jax_compat.gates import gated
from functional_optim.jax_compat.jaxprs import Traced, evaluate, plain_zeros, without_dead_code
from functional_optim.jax_compat.mesh_axes import is_uniform
from functional_optim.jax_compat.partial_sums import Partial, replicated_axes
from functional_optim.jax_compat.primitives import collective_axes_within, has_side_effects
from functional_optim.jax_compat.remarks import with_remarks
from functional_optim.jax_compat.split_batch import SplitBatch


class Recording(NamedTuple):
    """What is static about a backward pass.

    Attributes:
        treedef: The parameters' structure.
        positions: The leaves that are differentiated, which are the inputs of the plan.
        paths: Their paths.
        sparse: The inputs that may get `Rows`, or a flag for each slice.
        plan: The plan of the loss.
        axes: The named axes along which the loss moves values between devices.
        savings: The savings that may be used.
    """

    treedef: Any
    positions: tuple[int, ...]
    paths: tuple[str, ...]
    sparse: frozenset[int]
    plan: Plan
    axes: frozenset[Any]
    savings: Savings

    def tree(self, gradients: Mapping[str, Gradient]) -> Grads:
        """A tree like the parameters with these gradients at their paths, and `None` elsewhere."""
        leaves: list[Gradient] = [None] * self.treedef.num_leaves
        for position, path in zip(self.positions, self.paths, strict=True):
            leaves[position] = gradients.get(path)
        return self.treedef.unflatten(leaves)


class TracedPass:
    """A backward pass that is traced, and whose flags are known, but that has not run.

    Attributes:
        flags: The flag of each gradient that may be present, under its path.
        pending: The mesh axes over which the caller must still sum some gradients. See `put_off_reductions`.
    """

    def __init__(
        self, pull: Callable[[jax.Array], Any], seed: jax.Array, notes: Sequence[Any], recording: Recording
    ) -> None:
        self._seed, self._recording = seed, recording
        self._savings = recording.savings.within(recording.plan)
        self._jaxpr = jax.make_jaxpr(pull)(seed)
        # A backward rule may hold a collective of its own.
        self._axes = recording.axes | collective_axes_within(self._jaxpr)
        self._findings = find(recording.plan, notes, self._axes, recording.sparse, self._jaxpr.out_avals)
        self._present = {recording.paths[i]: i for i in self._findings.inputs}
        self.flags: dict[str, Any] = {
            path: self._findings.inputs[i].flag for path, i in self._present.items()
        }
        self.pending: dict[str, tuple[Any, ...]] = {}

    @property
    def can_run_twice(self) -> bool:
        """Whether a second run would go unnoticed."""
        return not has_side_effects(self._jaxpr)

    def type_of(self, path: str) -> Any:
        """The type of a gradient as an array."""
        return self._jaxpr.out_avals[self._present[path]]

    def is_rows(self, path: str) -> bool:
        """Whether a gradient will be `Rows`."""
        return self._findings.inputs[self._present[path]].rows is not None

    def tree(self, gradients: Mapping[str, Gradient]) -> Grads:
        """`Recording.tree`."""
        return self._recording.tree(gradients)

    def placeholders(self, paths: Iterable[str]) -> Grads:
        """A tree with some dense gradients' own flags, and zeros for their values."""
        return self.tree(
            {path: flagged(plain_zeros(self.type_of(path)), Presence(self.flags[path])) for path in paths}
        )

    def put_off_reductions(self, splits: Mapping[str, SplitBatch]) -> None:
        """Makes replicated gradients the terms of a `Partial` where it can. Call it before all else.

        `splits` names the gradients that are replicated over automatic axes, which their types do not show.
        """
        allowed = [reductions.NONE] * len(self._jaxpr.out_avals)
        for path, i in self._present.items():
            if self.is_rows(path):
                continue
            allowed[i] = frozenset([splits[path]]) if path in splits else replicated_axes(self.type_of(path))
        if not any(allowed) or not self._savings.consumers:
            return
        traced = Traced(lambda seed: reductions.put_off(self._jaxpr, [seed], allowed), [self._seed])
        self._jaxpr = traced.jaxpr
        for path, i in self._present.items():
            if isinstance(traced.types[i], Partial):
                self.pending[path] = traced.types[i].axes

    @functools.cached_property
    def _uncovered(self) -> Any:
        return jax.make_jaxpr(lambda seed: with_scans_uncovered(self._jaxpr, [seed]))(self._seed)

    @functools.cached_property
    def streams(self) -> dict[str, Stream | str]:
        """For each dense gradient, its stream, or the reason why a consumer cannot have it."""
        dense = {path: i for path, i in self._present.items() if not self.is_rows(path)}
        if not self._savings.consumers:
            return dict.fromkeys(dense, "the loss is nested too deeply, or this release of JAX is not known")
        by_input = streams_of(self._uncovered)
        return {path: by_input[i] for path, i in dense.items()}

    def run(
        self, consumer: Consumer | None = None, remarks: Mapping[str, str] | None = None
    ) -> tuple[dict[str, Gradient], dict[str, PyTree]]:
        """Returns the gradients that `consumer` does not take, and what it holds at the end.

        `remarks` tell `memory_report` why the former are held whole.
        """
        seed = (
            self._seed
            if remarks is None or not self._savings.consumers
            else with_remarks(self._seed, remarks)
        )
        jaxpr, inputs, findings = self._jaxpr, [seed], self._findings
        structure: Any = jax.tree.structure({})
        if consumer is not None and consumer.held:
            streams = {path: stream for path, stream in self.streams.items() if isinstance(stream, Stream)}
            given = consumer._replace(take=functools.partial(self._take, consumer))
            # The other savings go on to read the new jaxpr, in which a held array is just one more output.
            traced = Traced(lambda: consumed(self._uncovered, [seed], streams, given), ())
            jaxpr, inputs, structure = traced.jaxpr, [], jax.tree.structure(traced.types[1])
            taken = {self._present[path] for path in consumer.held}
            findings = findings._replace(
                inputs={i: presence for i, presence in findings.inputs.items() if i not in taken}
            )
        by_input, held = _with_savings(
            jaxpr, inputs, findings, self._recording.plan, self._axes, self._savings
        )
        gradients = {self._recording.paths[i]: in_torch_convention(grad) for i, grad in by_input.items()}
        return gradients, structure.unflatten(held)

    def _take(self, consumer: Consumer, held: dict[str, PyTree], parts: dict[str, Part]) -> dict[str, PyTree]:
        """Gives each part its flags."""
        gradients = {}
        for path, (value, window) in parts.items():
            flag = self.flags[path]
            presence = Presence(flag if isinstance(flag, bool) else window.of_flag(flag))
            gradients[path] = Part(in_torch_convention(flagged(value, presence)), window)
        return consumer.take(held, gradients)


def flagged(value: Any, presence: Presence) -> Gradient:
    """A gradient's value in the kind that its presence calls for."""
    if presence.flag is True:
        return value
    if presence.rows is None:  # an outer loss must not reach anything through a gradient that is absent
        value = gated(presence.flag.any(), value)
    return Maybe(value, presence.flag)


def _with_savings(
    jaxpr: Any, inputs: Sequence[Any], findings: Findings, plan: Plan, axes: frozenset[Any], savings: Savings
) -> tuple[dict[int, Gradient], list[jax.Array]]:
    """Runs the jaxpr of a backward pass.

    Returns:
        The gradient of each input in `findings`, and any outputs that follow those for the inputs.
    """
    tables = [i for i, presence in findings.inputs.items() if presence.rows is not None]
    shapes = [jaxpr.out_avals[i].shape for i in tables] if savings.rows else []

    def values() -> tuple[dict[int, Any], list[jax.Array]]:
        if savings.rows or savings.shared_buffers:
            gradients = described(jaxpr, inputs, shapes)
        else:
            gradients = list(map(Described, evaluate(jaxpr, inputs)))
        by_input: dict[int, Any] = {}
        for i, presence in findings.inputs.items():
            dense, shared = gradients[i].dense, gradients[i].shared
            if presence.rows is None:
                by_input[i] = dense, shared
            else:
                added = no_rows(jax.typeof(dense), 0) if gradients[i].terms == () else gradients[i].rows()
                by_input[i] = rows_at(presence.rows, dense, added, findings.reaches_every_lookup), None
        return by_input, [output.dense for output in gradients[len(plan.inputs) :]]

    # Outside jit, the dense gradient of a table would otherwise be computed although nothing reads it.
    by_input, others = without_dead_code(values) if shapes else values()
    route = routes(plan) if any(shared for _, shared in by_input.values()) else []
    gradients: dict[int, Gradient] = {}
    for i, (value, shared) in by_input.items():
        presence = findings.inputs[i]
        is_only_use = shared and route[i] is Route.ONE_SWITCH and presence.flag is not True
        if is_only_use and is_uniform(shared.taken, axes):  # other devices' branches count towards the flag
            gradients[i] = zeroed_while_absent(shared.value, presence.flag)
        else:
            gradients[i] = flagged(value, presence)
    return gradients, others
