"""Judging each step on its own, from torch's parameters and with torch's gradients.

Two correct runs drift apart over many steps, and with ReLU they do so in jumps. Within one step they differ
only by rounding, so comparing single steps reveals faults that are far smaller than the drift.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping

import jax
import numpy as np

from functional_optim.base.dtypes import is_inexact
from functional_optim.base.messages import listing
from functional_optim.base.types import PyTree
from functional_optim.interop.state.param_groups import TorchGroup
from functional_optim.testing.buffers import BIASED_VARIANCE, Buffers
from functional_optim.testing.causes import Diagnosis, Evidence, diagnose
from functional_optim.testing.coverage import Coverage
from functional_optim.testing.gaps import Gaps
from functional_optim.testing.jax_port import JaxPort, with_values
from functional_optim.testing.jitter import Jitter
from functional_optim.testing.modules.culprit import find_culprit
from functional_optim.testing.modules.epsilons import check_epsilons
from functional_optim.testing.options import NamedOptions, is_own_class, may_orthogonalise
from functional_optim.testing.precision import plain_batch
from functional_optim.testing.report import Finding, finding_of_epsilons
from functional_optim.testing.rounding import (
    ALONG_GRADIENT,
    Rounding,
    along_gradient,
    distance,
    is_float64,
    most_twins,
)
from functional_optim.testing.snapshot import Difference, Snapshot, pairs, widened
from functional_optim.testing.torch_operations import Reads
from functional_optim.testing.trial_steps import PortOptimizer, Trained
from functional_optim.testing.trials import OptionCheck
from functional_optim.testing.twins import Pass, TorchRuns, pass_pairs


@dataclasses.dataclass
class Lockstep:
    """Steps the torch runs, and beside them the port.

    Attributes:
        buffers: The buffers that the port has, if any.
        has_state: Whether `state` is the user's.
        is_widened: Whether torch's parameters were in half precision.
        harmless: For each leaf, its first difference that has had no effect so far. Zeros in place of `None`
            do nothing to plain SGD, and another library may keep other state for the same updates.
    """

    runs: TorchRuns
    buffers: Buffers | None
    port: JaxPort
    params: PyTree
    state: PyTree
    has_state: bool
    is_widened: bool
    rounding: Rounding
    coverage: Coverage
    gaps: Gaps
    harmless: dict[str, Finding] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.option_check = OptionCheck(self.rounding.rtol)
        self._dtypes: set[str] = set()  # in which the twins have rounded their passes
        self._trained: set[str] = set()  # the leaves that have had a gradient

    def start(self) -> Finding | None:
        """Compares the starting values."""
        expected, ours = self.runs.reference.snapshot(), self.port.snapshot(self.params)
        for path, leaf in expected.items():
            pair = Difference("start", path, "param", ours[path].param, leaf.param)
            if not self.rounding.excuses(pair):
                return self._finding(0, pair, Evidence(expected, expected, ours))
        return None

    def finish(self, is_complete: bool) -> None:
        """Tells `coverage` what was accepted, and what was not checked."""
        paths = [path for path, finding in self.harmless.items() if finding.kind == "presence"]
        if paths and is_complete:
            self.coverage.notes["presence"] = (
                f"The gradients of {listing(paths)} differed in presence, with no effect in these steps."
            )
        self.gaps.record(self.coverage, is_complete)
        self.coverage.lacks_options(self.option_check.obstacles)

    def step(self, number: int, batch: PyTree) -> Finding | None:
        """Takes one step in all the runs, and returns the first difference that has an effect."""
        reference, mapping, buffers, state = self.runs.reference, self.port.mapping, self.buffers, self.state
        before, groups = reference.snapshot(), reference.groups()
        old_buffers = buffers.begin_step() if buffers else {}
        params = with_values(self.params, mapping, {path: leaf.param for path, leaf in before.items()})
        inputs = (batch, buffers.tree(old_buffers)) if buffers else batch

        our_loss, grads = self.port.backward(params, inputs)
        next_buffers = self.port.next_buffers(params, inputs) if buffers else None
        ours = Pass(our_loss, self.port.snapshot(params, grads))
        theirs = self._pass_torch(batch, params, inputs)
        passes = self._measured(number, ours, theirs, batch, params, inputs)

        expected, twin = self._step_torch(number, before, theirs.snapshot)
        fed = with_values(grads, mapping, {path: leaf.grad for path, leaf in expected.items()})
        stepped, self.state = self.port.step(params, fed, state)
        port_run = self.port.snapshot(stepped, grads, self.state)

        named, port = self._named_options(state), PortOptimizer(stepped, self.port.opt, self.state)
        trained = self._just_trained(before, expected, groups, named)
        evidence = Evidence(
            before,
            expected,
            port_run,
            options={path: group.options for path, group in groups.items()},
            other_options=lambda path: named.explain(reference.links[path], groups[path]) if named else "",
            port_rate=lambda path: self.option_check.rate(port, trained[path]) if path in trained else None,
            loss_with=functools.partial(self._loss_with, params, inputs),
            advice_on_zeros=functools.partial(self.port.advice_on_zeros, params, inputs),
            has_state=self.has_state,
        )
        quantities = self._quantities(passes, port_run, expected, groups)
        finding = self._judge(number, [*quantities, *self._matrix_steps(evidence, twin, groups)], evidence)
        record = functools.partial(self.runs.record, batch)
        run_port = functools.partial(self.port.run_through, params, inputs)
        if finding is not None and finding.kind in ("loss", "gradient"):
            differing = theirs.loss if finding.kind == "loss" else None
            finding = finding.with_culprit(find_culprit(record, run_port, differing))
        # Other statistics can explain this step's gradients, but not its loss or an earlier difference.
        may_be_buffers = finding is None or (finding.kind != "loss" and finding.step == number)
        if (
            buffers
            and may_be_buffers
            and (of_buffers := self._judge_buffers(number, buffers, next_buffers, old_buffers))
        ):
            finding = of_buffers
        if finding is None:
            finding = self._judge_options(number, port, trained.values())
        if finding is None and self._reaches_new_layers(expected) and not is_float64(self._dtypes):
            verdict = check_epsilons(record, run_port)
            if self.is_widened:  # the port's values may then be too coarse to match, which is a gap already
                verdict = verdict._replace(unseen=())
            finding = finding_of_epsilons(verdict, number, self.coverage)
        self._trained.update(path for path, leaf in expected.items() if leaf.grad is not None)
        self.runs.end_step(batch, theirs, expected, self.rounding)
        return finding

    def _loss_with(self, params: PyTree, inputs: PyTree, values: Mapping[str, np.ndarray]) -> np.ndarray:
        loss, _ = self.port.backward(with_values(params, self.port.mapping, values), inputs)
        return loss

    def _reaches_new_layers(self, expected: Snapshot) -> bool:
        return any(leaf.grad is not None and path not in self._trained for path, leaf in expected.items())

    def _quantities(
        self, passes: list[Difference], ours: Snapshot, expected: Snapshot, groups: dict[str, TorchGroup]
    ) -> list[Difference]:
        """What there is to judge, causes before effects. A recipe's own class is judged by its updates."""
        by_own_class = {path for path, group in groups.items() if is_own_class(group.source)}
        kinds: dict[str, list[Difference]] = {
            kind: [] for kind in ("loss", "presence", "gradient", "state", "update")
        }
        for pair in pairs(ours, expected):
            if pair.kind != "gradient" and not (pair.kind == "state" and pair.path in by_own_class):
                kinds[pair.kind].append(pair)
        for pair in passes:
            kinds[pair.kind].append(pair)
        return [pair for same_kind in kinds.values() for pair in same_kind]

    def _matrix_steps(
        self, evidence: Evidence, twin: Snapshot, groups: dict[str, TorchGroup]
    ) -> Iterator[Difference]:
        """A sharper view of the steps that may be Muon's, whose rounding is measured on the way."""
        for path, group in groups.items():
            leaf = evidence.expected[path]
            if may_orthogonalise(group) and leaf.grad is not None and leaf.grad.ndim == 2:
                start = evidence.before[path].param
                twin_update = Difference("update", path, "param", twin[path].param, leaf.param)
                our_update = Difference("update", path, "param", evidence.ours[path].param, leaf.param)
                self.rounding.observe(along_gradient(twin_update, start, leaf.grad))
                yield along_gradient(our_update, start, leaf.grad)

    def _pass_torch(self, batch: PyTree, params: PyTree, inputs: PyTree) -> Pass:
        """Begins the step, and returns the reference's pass."""
        runs, reads = self.runs, Reads()
        runs.begin_step()
        self.rounding.forget("loss", "grad", "buffer", ALONG_GRADIENT)
        theirs = runs.backward(runs.reference, batch, reads)
        self.coverage.lacks_precision(reads.half_dtypes)
        self.gaps.observe(theirs.snapshot, reads.storages, params, inputs)
        return theirs

    def _measured(
        self, number: int, ours: Pass, theirs: Pass, batch: PyTree, params: PyTree, inputs: PyTree
    ) -> list[Difference]:
        """Measures rounding until it explains the port's loss and gradients. Returns those that it cannot."""
        runs, doubtful, twins = self.runs, pass_pairs(ours, theirs), 0
        while True:
            jitter = Jitter(100 * number + twins)
            twin = runs.copy() if twins else runs.twin
            for pair in pass_pairs(runs.backward(twin, batch, jitter), theirs):
                self.rounding.observe(pair)
            if self.buffers:
                for pair in self.buffers.differences(self.buffers.values(twin)):
                    self.rounding.observe(pair)
            self._dtypes |= jitter.dtypes
            self.coverage.note_precision(runs.reference.real, jitter.dtypes, "torch_loss")
            doubtful = [pair for pair in doubtful if not self.rounding.excuses(pair)]
            twins += 1
            if not doubtful or twins == most_twins(jitter.dtypes):
                break
        if doubtful and self.is_widened and (wide := self.port.backward_without_half(params, inputs)):
            # torch's casts went with its parameters' dtype. The port's stay, so their rounding is measured.
            wide_loss, wide_grads = wide
            for pair in pass_pairs(Pass(wide_loss, self.port.snapshot(params, wide_grads)), ours):
                self.rounding.observe(pair)
            self.coverage.notes["half"] = (
                "jax_loss computes in half precision, which has widened the tolerance for losses and "
                "gradients. A fault of a few percent would pass."
            )
            doubtful = [pair for pair in doubtful if not self.rounding.excuses(pair)]
        if doubtful and self._agrees_in_float64(doubtful, theirs, batch, inputs):
            return []
        return doubtful

    def _step_torch(self, number: int, before: Snapshot, backward: Snapshot) -> tuple[Snapshot, Snapshot]:
        """Returns the stepped reference, with its gradients from before clipping, and the stepped twin."""
        runs, jitter = self.runs, Jitter(number)
        runs.twin.take_gradients(runs.reference)
        expected, twin = runs.step(runs.reference), runs.step(runs.twin, jitter)
        for pair in pairs(twin, expected):
            self.rounding.observe(pair)
            self.rounding.observe_size(pair, before[pair.path].param if pair.kind == "update" else 0)
        self.coverage.note_precision(self.runs.reference.real, jitter.dtypes, "torch's optimizer")
        for path, leaf in expected.items():
            expected[path] = dataclasses.replace(leaf, grad=backward[path].grad)
        return expected, twin

    def _judge_buffers(
        self, number: int, buffers: Buffers, next_buffers: PyTree, before: dict[str, np.ndarray]
    ) -> Finding | None:
        for pair in buffers.differences(buffers.sliced(next_buffers)):
            self.rounding.observe_size(pair, before[pair.path])
            if self.rounding.excuses(pair):
                continue
            allowed = self.rounding.allowed(pair)
            if not buffers.is_biased_variance(pair, before[pair.path], allowed):
                return self._explained(number, pair, buffers.diagnose(pair, before[pair.path], allowed))
            self.coverage.notes["variance"] = BIASED_VARIANCE
        return None

    def _agrees_in_float64(
        self, doubtful: list[Difference], theirs: Pass, batch: PyTree, inputs: PyTree
    ) -> bool:
        """Repeats a failed float32 check in float64, for a port whose formulas round worse than torch's."""
        wide = np.dtype(np.float64)
        if self.runs.reference.real == wide:
            return False
        values = {
            path: widened(x.param) if is_inexact(x.param) else x.param for path, x in theirs.snapshot.items()
        }
        try:
            with jax.enable_x64(True):
                params = with_values(self.params, self.port.mapping, values)
                loss, grads = self.port.backward(params, plain_batch(inputs, wide))
                ours = Pass(loss, self.port.snapshot(params, grads))
            again = {
                pair.key: pair for pair in pass_pairs(ours, self.runs.backward(self.runs.copy(wide), batch))
            }
        except (TypeError, RuntimeError):  # a scan's carry may be tied to float32, and so is grouped_mm
            return False
        return all(
            pair.key in again and distance(*again[pair.key].arrays) <= self.rounding.allowed(pair)
            for pair in doubtful
        )

    def _named_options(self, state: PyTree) -> NamedOptions | None:
        if self.port.slices is None:
            return None
        eps = float(np.finfo(self.runs.reference.real).eps)
        return NamedOptions(self.port.slices, state, eps, self.rounding.rtol)

    def _just_trained(
        self, before: Snapshot, expected: Snapshot, groups: dict[str, TorchGroup], named: NamedOptions | None
    ) -> dict[str, Trained]:
        """The leaves that torch has just stepped, in the form that trial steps take."""
        reference, trained = self.runs.reference, {}
        for path, group in groups.items():
            link, leaf = reference.links[path], expected[path]
            if leaf.grad is None:
                continue
            trained[path] = Trained(
                path,
                link.weights[0].tensor,
                read=functools.partial(reference.mapping.tensor, link.weights[0]),
                allowed=self.rounding.allowed(Difference("update", path, "param", leaf.param, leaf.param)),
                moved=distance(leaf.param, before[path].param),
                group=group,
                options=named.differing(link, group) if named else None,
            )
        return trained

    def _judge_options(
        self, number: int, port: PortOptimizer, trained: Collection[Trained]
    ) -> Finding | None:
        """Looks for options that differ, although the step's results agree."""
        for optimizer in self.runs.reference.optimizers:
            its_own = [each for each in trained if each.group.source is optimizer]
            if (other := self.option_check.difference(optimizer, port, its_own)) is not None:
                message = f"The update of {other.path!r} is within rounding, but its options are not torch's."
                return Finding(
                    number, "update", other.path, "hyperparameters", f"{message}\nCause: {other.text}"
                )
        return None

    def _judge(self, number: int, quantities: list[Difference], evidence: Evidence) -> Finding | None:
        """The first difference that counts. One in presence or in an optax state waits for an effect."""
        is_foreign = self.port.slices is None
        effects = []
        for pair in quantities:
            is_foreign_state = is_foreign and pair.kind == "state"
            if self.rounding.excuses(pair) or (is_foreign_state and pair.found is None):
                continue
            if pair.kind in ("loss", "gradient"):
                return self._finding(number, pair, evidence)
            if pair.kind != "presence" and not is_foreign_state:
                effects.append(pair)
            elif pair.path not in self.harmless:
                self.harmless[pair.path] = self._finding(number, pair, evidence)
        if traced := [pair for pair in effects if pair.path in self.harmless]:
            effect = min(traced, key=self._age_of_origin)
            origin = self.harmless[effect.path]
            return origin._replace(message=f"{origin.message}\nEffect, at step {number}: {effect}")
        return self._finding(number, effects[0], evidence) if effects else None

    def _age_of_origin(self, effect: Difference) -> tuple[int, bool]:
        """Sorts the earliest origin first. Within a step, a gradient's presence precedes the state."""
        origin = self.harmless[effect.path]
        return origin.step, origin.kind != "presence"

    def _finding(self, step: int, pair: Difference, evidence: Evidence) -> Finding:
        evidence = dataclasses.replace(
            evidence, allowed=self.rounding.allowed(pair) if pair.is_comparable else 0.0
        )
        return self._explained(step, pair, diagnose(pair, evidence))

    def _explained(self, step: int, pair: Difference, diagnosis: Diagnosis) -> Finding:
        cause, explanation = diagnosis
        lines = [self.rounding.in_words(pair), f"Cause: {explanation}"]
        return Finding(step, pair.kind, None if pair.kind == "loss" else pair.path, cause, "\n".join(lines))
