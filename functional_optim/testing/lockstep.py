"""Judging each step on its own, from torch's parameters and with torch's gradients.

Two right runs drift apart, and with ReLU they do so in jumps. A single step does not, so it shows a fault
that is far smaller than the drift.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from functional_optim.base.paths import PyTree, flatten
from functional_optim.engine.optimizer import Optimizer, config_of
from functional_optim.engine.resolution import resolve
from functional_optim.interop.optimizer_options import plain, torch_options
from functional_optim.interop.param_groups import TorchGroup
from functional_optim.testing.causes import Cause, Evidence, diagnose
from functional_optim.testing.rounding import Rounding, distance
from functional_optim.testing.runs import JaxPort, TorchRun, plain_batch, port_snapshot, with_values
from functional_optim.testing.snapshot import Difference, Snapshot, jax_snapshot, pairs, widened


class Finding(NamedTuple):
    """A difference beyond rounding, with its step and cause."""

    step: int
    kind: Any
    path: str | None
    cause: Cause
    message: str


@dataclasses.dataclass
class Lockstep:
    """Steps the reference, and beside it a twin in the other precision and the port.

    Attributes:
        harmless: For each leaf, its first difference that has had no effect so far. Zeros in place of `None`
            do nothing to plain SGD, and another library may keep other state for the same updates.
    """

    reference: TorchRun
    twin: TorchRun
    torch_loss: Callable[[Any, Any], Any]
    before_step: Callable[[Any], Any] | None
    port: JaxPort
    params: PyTree
    state: Any
    rounding: Rounding
    harmless: dict[str, Finding] = dataclasses.field(default_factory=dict)

    def start(self) -> Finding | None:
        """Compares the starting values."""
        expected, found = self.reference.snapshot(), jax_snapshot(self.params)
        for path, leaf in expected.items():
            pair = Difference("start", path, "param", found[path].param, leaf.param)
            if not self.rounding.excuses(pair):
                return self._finding(0, pair, Evidence(expected, expected, found))
        return None

    def step(self, number: int, batch: PyTree) -> Finding | None:
        """Takes one step in all three, and returns the first difference that has an effect."""
        before, options, state = self.reference.snapshot(), self.reference.options(), self.state
        self.twin.take(self.reference, "data")
        twin_loss, loss = (run.backward(self.torch_loss, batch) for run in (self.twin, self.reference))
        backward = [run.snapshot() for run in (self.twin, self.reference)]
        self.twin.take(self.reference, "grad")
        for run in (self.twin, self.reference):
            run.step(self.before_step)
        twin, expected = (  # with the gradients as they were before clipping
            {path: dataclasses.replace(leaf, grad=raw[path].grad) for path, leaf in run.snapshot().items()}
            for run, raw in zip((self.twin, self.reference), backward, strict=True)
        )
        self.rounding.observe((twin_loss, loss), (twin, expected), before)

        params = with_values(self.params, {path: leaf.param for path, leaf in before.items()})
        found_loss, grads = self.port.backward(params, batch)
        fed = with_values(grads, {path: leaf.grad for path, leaf in expected.items()})
        stepped, self.state = self.port.step(params, fed, state)
        found = port_snapshot(stepped, grads, self.state)

        evidence = Evidence(
            before,
            expected,
            found,
            options=options,
            other_options=functools.partial(self._other_options, state, options),
            loss_with=lambda values: self.port.backward(with_values(params, values), batch)[0],
        )
        quantities = [Difference("loss", "", "loss", found_loss, loss), *pairs(found, expected)]
        doubtful = [q for q in quantities if q.kind in ("loss", "gradient") and not self.rounding.excuses(q)]
        if doubtful and self._agrees_in_float64(doubtful, before, batch, twin_loss, twin):
            quantities = [pair for pair in quantities if pair.kind not in ("loss", "gradient")]
        return self._judge(number, quantities, evidence)

    def _agrees_in_float64(
        self, doubtful: list[Difference], before: Snapshot, batch: PyTree, twin_loss: float, twin: Snapshot
    ) -> bool:
        """A second opinion. Among millions of ReLUs, float32 puts a few on the other side of 0 than torch."""
        if self.twin.real != np.float64:
            return False
        with jax.enable_x64(True):
            params = with_values(self.params, {path: widened(leaf.param) for path, leaf in before.items()})
            try:
                loss, grads = self.port.backward(params, plain_batch(batch, self.twin.real))
            except TypeError:  # the port is tied to float32, as by the carry of a scan
                return False
            found = jax_snapshot(params, grads)
        return all(
            self.rounding.excuses(
                dataclasses.replace(pair, found=loss, expected=twin_loss)
                if pair.kind == "loss"
                else dataclasses.replace(pair, found=found[pair.path].grad, expected=twin[pair.path].grad)
            )
            for pair in doubtful
        )

    def _judge(self, number: int, quantities: list[Difference], evidence: Evidence) -> Finding | None:
        is_foreign = not isinstance(self.port.opt, Optimizer)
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
        if traced := [(self.harmless[pair.path], pair) for pair in effects if pair.path in self.harmless]:
            origin, effect = min(traced, key=lambda both: (both[0].step, both[0].kind != "presence"))
            return origin._replace(message=f"{origin.message}\nEffect, at step {number}: {effect}")
        return self._finding(number, effects[0], evidence) if effects else None

    def _finding(self, step: int, pair: Difference, evidence: Evidence) -> Finding:
        allowed = self.rounding.allowed(pair)
        cause, explanation = diagnose(pair, dataclasses.replace(evidence, allowed=allowed))
        lines = [str(pair)]
        if pair.kind not in ("start", "presence") and pair.name != "step" and pair.found is not None:
            lines[0] += f" torch's own rounding there is {self.rounding.noise(pair):.2g}."
        lines.append(f"Cause: {explanation}")
        return Finding(step, pair.kind, None if pair.kind == "loss" else pair.path, cause, "\n".join(lines))

    def _other_options(self, state: Any, options: dict[str, dict[str, Any]], path: str) -> str:
        if not isinstance(self.port.opt, Optimizer):
            return ""
        config, flat = config_of(self.port.opt), flatten(self.params)
        index = resolve(config, self.params).owners[flat.paths.index(path)]
        group = TorchGroup(self.reference.optimizer, options[path], [])
        try:
            ours = torch_options(
                config.members[index].rule, self.port.opt.hyperparams(state, index), group, path
            )
        except ValueError as error:
            return str(error)
        theirs = {name: plain(value) for name, value in options[path].items()}
        return " ".join(
            f"{name} is {_shown(value)}; torch has {_shown(theirs[name])}."
            for name, value in ours.items()
            if name in theirs and _differ(value, theirs[name], 16 * self.rounding.eps)
            if name != "decoupled_weight_decay" or theirs["weight_decay"]
        )


def _differ(ours: Any, theirs: Any, rtol: float) -> bool:
    if isinstance(ours, tuple):
        return any(_differ(a, b, rtol) for a, b in zip(ours, theirs, strict=True))
    return (
        distance(ours, theirs) > rtol * np.abs(ours)
        if isinstance(ours, float) and theirs is not None
        else ours != theirs
    )


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_shown, value))})"
    return f"{value:.10g}" if isinstance(value, float) else repr(value)
