"""Judging two loops one yield at a time.

A JAX loop keeps its state where nothing else can reach it, but torch's can be overwritten. So after each
yield that agrees, torch takes the port's values. Every step then starts from one point, and no drift builds
up.
"""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from functional_optim.base.messages import listing
from functional_optim.interop.tensors import is_tensor
from functional_optim.interop.torch_types import Module
from functional_optim.jax_compat.stepping import Stepper
from functional_optim.testing.buffers import BIASED_VARIANCE, BatchNormCalls, momentum_of
from functional_optim.testing.coverage import UNREAD, Coverage, holds_values
from functional_optim.testing.jitter import Jitter
from functional_optim.testing.loops.causes import explain
from functional_optim.testing.loops.draws import Draw
from functional_optim.testing.loops.gaps import LoopGaps
from functional_optim.testing.loops.gradients import Slots, implied_gradient
from functional_optim.testing.loops.measuring import Measurement, expected_of, law_key, pairs_of, values_of
from functional_optim.testing.loops.optimizers import Pairing, pairings_of
from functional_optim.testing.loops.options import LoopOptions
from functional_optim.testing.loops.port import Port
from functional_optim.testing.loops.port_values import Linker, Mismatch, PortValues
from functional_optim.testing.loops.rescaling import rescaled_step
from functional_optim.testing.loops.running import Yielded, is_tracking
from functional_optim.testing.loops.scene import Scene
from functional_optim.testing.loops.torch_values import TorchValues, Values, is_parameter
from functional_optim.testing.loops.twins import Taped, TorchLoops
from functional_optim.testing.modules.culprit import find_culprit
from functional_optim.testing.modules.epsilons import check_epsilons
from functional_optim.testing.modules.recording import Change, Recording
from functional_optim.testing.options import is_own_class, may_orthogonalise
from functional_optim.testing.report import Distances, Finding, finding_of_epsilons
from functional_optim.testing.rounding import distance, is_float64
from functional_optim.testing.snapshot import Difference, Key
from functional_optim.testing.torch_operations import Reads


class LoopLockstep:
    """Steps the torch loop and the port in turn.

    Attributes:
        curves: For each yield, how far the port's parameters and the twins' are from the reference's.
    """

    def __init__(
        self, loops: TorchLoops, port: Port, linker: Linker, rtol: float, coverage: Coverage
    ) -> None:
        self._loops, self._port, self._linker = loops, port, linker
        self._rtol, self._coverage = rtol, coverage
        self._reference, self._replica = loops.follower(), loops.follower()
        self._gaps, self._options, self._reads = LoopGaps(), LoopOptions(rtol), Reads()
        self._before: Values = {}
        self._earlier_slots: dict[str, Slots] = {}
        self._inspected: set[Module] = set()  # whose epsilons have been compared
        self._has_tried_bias = False
        self.curves: list[Distances] = []

    def run(self) -> Finding | None:
        """Returns the first difference. If there is none, `coverage` learns what was not checked."""
        for number in itertools.count():
            self._reads = Reads()
            has_yielded = self._reference.step(watcher=self._reads)
            if number == 0:
                _check_not_shared(self._reference.values, TorchValues(self._port.start))
            yielded = self._port.step(self._reference.loop.draws)
            if not has_yielded and yielded is None:
                break
            if yielded is None:
                return Finding(number, "value", None, "order", "The port has ended, and torch yields again.")
            if not has_yielded:
                return Finding(number, "value", None, "order", "torch has ended, and the port yields again.")
            try:
                if finding := self._judge(number, yielded):
                    return finding
            except Mismatch as error:
                return error.finding(number)
        if number < 2:
            raise ValueError(
                "The loops yielded only once; expected their start, and then each step's values."
            )
        self._record_gaps()
        return None

    def _judge(self, number: int, yielded: Yielded) -> Finding | None:
        self._options.observe(self._reference.loop.optimizer_steps)
        measured, pairings, slots = self._read(yielded)
        self._check_replica(measured)
        if number:
            measured.ask_twins(self._loops, self._reference.loop.draws)
        if measured.differing and self._switches_to_biased_variance(measured):
            return self._judge(number, yielded)
        self.curves.append(measured.distances())
        is_wide = any(pair.arrays.expected.dtype == np.float64 for pair in measured.weights())
        self._coverage.note_precision(
            np.dtype("float64" if is_wide else "float32"), measured.dtypes, "torch_loop"
        )
        self._coverage.lacks_precision(self._reads.half_dtypes)

        if faults := self._port.replay.faults:
            message = f"The port's random draws are not torch's.\nCause: {' '.join(faults)}"
            return Finding(number, "value", None, "draws", message)
        other = self._options.by_name(pairings)
        if other is None and not measured.differing:
            other = self._options.by_trial(pairings, measured.allowed_and_moved)
        if other is not None:
            message = f"The options of {other.path!r} are not torch's.\nCause: {other.text}"
            return Finding(number, "update", other.path, "hyperparameters", message)
        if measured.differing:
            return explain(self._scene(number, measured, pairings, slots))
        if finding := self._judge_epsilons(number, measured):
            return finding
        self._end_step(measured, pairings, slots)
        return None

    def _judge_epsilons(self, number: int, measured: Measurement) -> Finding | None:
        """That takes another run of both loops, so it is done only in a step that may have new ones."""
        called = self._reference.loop.called.keys() & self._reference.modules.keys()
        if is_float64(measured.dtypes) or (number > 1 and called <= self._inspected):
            return None
        self._inspected |= called
        return finding_of_epsilons(check_epsilons(self._record, self._run_port), number, self._coverage)

    def _record(self, jitter: Jitter | None, change: Change | None = None) -> Recording:
        """Repeats the current step in torch."""
        return self._loops.record(self._reference.loop.draws, jitter, change)

    def _run_port(self, stepper: Stepper) -> None:
        """Repeats the current step in the port."""
        draws = [*self._draws(len(self._loops.tape)), self._reference.loop.draws]
        self._port.run_through(draws, stepper)

    def _port_numbers(self) -> list[float]:
        """The lone floats that the port computes in the current step."""
        numbers: list[float] = []

        def keep(array: np.ndarray) -> None:
            if array.size == 1:
                numbers.append(array.item().real)

        self._run_port(Stepper(keep))
        return numbers

    def _read(self, yielded: Yielded) -> tuple[Measurement, list[Pairing], dict[str, Slots]]:
        """The port's values beside the reference's, their optimizers, and the states that have no names."""
        theirs, draws = self._reference.values, self._reference.loop.draws
        ours = PortValues(yielded, theirs, self._linker)
        port_values = ours.arrays | {
            law_key(index, draws[index]): x for index, x in self._port.replay.laws.items()
        }
        expected = expected_of(self._reference, port_values)
        fits = all(pair.is_comparable for pair in pairs_of(port_values, expected) if pair.kind == "update")
        pairings = pairings_of(theirs, ours) if fits else []
        slots: dict[str, Slots] = {}
        for pairing in pairings:
            port_values |= pairing.state()
            slots |= pairing.unnamed_slots()
            if is_own_class(pairing.optimizer):
                port_values |= self._implied_gradients(pairing, port_values, expected, slots)
        groups, _ = self._options.steps_of(theirs.paths)
        matrices = [path for path, group in groups.items() if may_orthogonalise(group)]
        return Measurement(self._before, port_values, expected, matrices, self._rtol), pairings, slots

    def _implied_gradients(
        self, pairing: Pairing, port_values: Values, expected: Values, slots: dict[str, Slots]
    ) -> Values:
        """The port's gradients as its state shows them, where torch's optimizer is a recipe's own class."""
        # An optax chain may do anything to a gradient on its way to the momentum.
        is_traceable = pairing.slices is not None and self._options.has_stepped_once(pairing.optimizer)
        implied: Values = {}
        for member in pairing.members:
            key: Key = "gradient", member.path, "grad"
            if (gradient := expected.get(key)) is None:
                continue
            if (scale := slots[member.path].scale()) is not None:
                implied[key] = scale * gradient
            elif is_traceable:
                implied[key] = implied_gradient(member.path, gradient, self._before, port_values)
        return {key: gradient for key, gradient in implied.items() if gradient is not None}

    def _check_replica(self, measured: Measurement) -> None:
        if not self._replica.step():
            raise ValueError(
                "torch_loop ends sooner when it is run again; expected it to make its own iterators."
            )
        for pair in pairs_of(values_of(self._replica), values_of(self._reference)):
            measured.rounding.check_repeats(pair, "torch_loop")

    def _switches_to_biased_variance(self, measured: Measurement) -> bool:
        """Tries torch with Flax's running variance, and goes on with that if it is nearer to the port.

        The buffer could not simply be excused, since an average or an evaluation inherits the difference.
        """
        if self._has_tried_bias or not any(map(is_tracking, self._reference.loop.called)):
            return False
        self._has_tried_bias = self._loops.is_biased = True
        reference, reads, gaps = self._loops.follower(), Reads(), LoopGaps()
        reference.catch_up(lambda run: gaps.observe(run, (), (), ()))
        reference.step(watcher=reads)
        again = {pair.key: pair for pair in pairs_of(measured.ours, values_of(reference))}

        def is_much_nearer(pair: Difference) -> bool:
            if not pair.is_comparable or pair.key not in again:
                return False
            return distance(*again[pair.key].arrays) < distance(*pair.arrays) / 16

        if not any(map(is_much_nearer, measured.differing)):
            self._loops.is_biased = False
            return False
        self._reference, self._replica, self._reads = reference, self._loops.follower(), reads
        self._loops.forget_twins()
        self._gaps, self._options = gaps, LoopOptions(self._rtol)
        self._coverage.notes["variance"] = BIASED_VARIANCE
        return True

    def _end_step(self, measured: Measurement, pairings: list[Pairing], slots: dict[str, Slots]) -> None:
        run, tensors = self._reference, self._reference.values.tensors
        state = {key: value for key, value in measured.ours.items() if key in tensors}
        paired = [member.tensor for pairing in pairings for member in pairing.members]
        # A buffer may be yielded by itself, as a counter must be, since a layout pairs only floats.
        plain = [x for x in run.values.items.values() if is_tensor(x) and not is_parameter(x)]
        compared = [*(tensors[key] for key in state), *plain]
        self._gaps.observe(run, self._reads.storages, compared, paired)
        self._gaps.observe_steps(run.values.yielded, measured.visible_steps())
        self._gaps.observe_gradients(measured.shown_gradients(slots), slots)
        self._earlier_slots |= slots
        self._options.end_step(pairings)
        self._loops.tape.append(Taped(run.loop.draws, state))
        for (kind, path, name), value in measured.ours.items():
            if kind in ("update", "buffer", "state"):
                self._before[kind, path, name] = value

    def _draws(self, steps: int) -> list[list[Draw]]:
        return [self._loops.tape[step].draws for step in range(steps)]

    def _scene(
        self, number: int, measured: Measurement, pairings: list[Pairing], slots: dict[str, Slots]
    ) -> Scene:
        run, replay = self._reference, self._port.replay
        groups, skipped = self._options.steps_of(run.values.paths)
        batch_norms = {}
        for layer in filter(is_tracking, run.loop.called):
            for name in ("running_mean", "running_var"):
                batch_norms[f"{run.modules.get(layer)}.{name}"] = BatchNormCalls(
                    momentum_of(layer), run.loop.called[layer]
                )
        same_gradients = set()
        for path, now in slots.items():
            if now.agree() or now.decay_otherwise(self._earlier_slots.get(path, Slots({}, []))):
                same_gradients.add(path)
        stepped_once = {
            path for path, group in groups.items() if self._options.has_stepped_once(group.source)
        }
        waiting = {
            member.path for pairing in pairings for member in pairing.members if member.tensor.requires_grad
        }
        narrow_states = filter(None, (pairing.narrow_state() for pairing in pairings))
        return Scene(
            step=number,
            differing=measured.differing,
            rounding=measured.rounding,
            before=self._before,
            expected=measured.expected,
            ours=measured.ours,
            groups=groups,
            stepped_once=stepped_once,
            waiting=waiting - groups.keys() - skipped,
            skipped=skipped,
            named=self._options.named(pairings),
            same_gradients=same_gradients,
            stateless={path for path, now in slots.items() if not now.ours and not now.theirs},
            is_half_precision=bool(self._reads.half_dtypes),
            narrow_state=next(narrow_states, None),
            batch_norms=batch_norms,
            complaints=list(replay.complaints),
            unused_draws=replay.unused(),
            find_culprit=functools.partial(find_culprit, self._record, self._run_port),
            options_in_doubt=functools.partial(self._options.in_doubt, pairings),
            other_options=lambda: self._options.by_trial(pairings, lambda path: (math.inf, 1.0), again=True),
            port_rate=functools.partial(self._options.port_rate, pairings),
            rescaled=functools.partial(rescaled_step, self._loops, run.loop.draws),
            port_numbers=self._port_numbers,
        )

    def _record_gaps(self) -> None:
        if unused := self._linker.unused():
            raise ValueError(f"layouts has {listing(unused)}, under which torch_loop yields no module.")
        self._gaps.record(self._coverage)
        self._coverage.lacks_options(self._options.obstacles)
        if frozen := self._gaps.frozen():
            read = self._port.reads(self._draws(self._gaps.frozen_step + 1))
            unread = [name for name, value in frozen.items() if not holds_values(read, value)]
            self._coverage.lacks("unread", UNREAD, unread)


def _check_not_shared(first: TorchValues, second: TorchValues) -> None:
    for (_, path, _), tensor in first.tensors.items():
        if id(tensor) in second.paths and tensor.requires_grad:
            raise ValueError(
                f"Two runs of torch_loop share the parameter {path!r}; expected each to make its own. "
                "Build the model and its optimizer inside torch_loop, or copy them there with copy.deepcopy."
            )
