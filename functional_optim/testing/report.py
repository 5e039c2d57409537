"""The result of a comparison."""

from __future__ import annotations

import dataclasses
import os
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from functional_optim.base.types import Shape
from functional_optim.testing.causes import Cause
from functional_optim.testing.coverage import Coverage
from functional_optim.testing.modules.culprit import Culprit, blamed
from functional_optim.testing.modules.epsilons import Verdict
from functional_optim.testing.snapshot import Kind

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True)
class Report:
    """Whether a port follows its torch run, and if not, where it first leaves it. `print` it to read it.

    Attributes:
        distances: The largest distance between the two runs' parameters, at the start and after each step.
            In `compare` the runs train on their own for this. In `compare_loops` it is what each step adds.
        rounding: The same between torch and a twin of it that rounds differently.
        step: The step of the first difference, counted from 1; 0 for the starting values. In `compare_loops`
            each yield ends a step.
        kind: What differed first: `"start"`, `"loss"`, `"value"`, `"buffer"`, `"presence"`, `"gradient"`,
            `"state"` or `"update"`.
        path: The leaf, unless it was the loss. A slice of a stack has its index, as in `"layers.w[2]"`.
            In `compare_loops` it is the yielded name, followed by torch's name for the tensor.
        cause: The likely cause.
        module: The innermost torch module whose output the port does not reproduce, under its name in
            `named_modules()`, which is `""` for the model itself. `None` if no module is at fault. In
            `compare_loops` it starts with the yielded name.
        message: All of this in words, with `notes` and `unchecked`.
        notes: Known differences that were accepted, what has widened the tolerance, and what was waived.
        unchecked: What the comparison did not cover. The message has the name that waives each.

    Examples:
        >>> from functional_optim import testing
        >>> def summary(report: testing.Report) -> str:
        ...     return "equal" if report.ok else f"{report.kind} at step {report.step}: {report.cause}"
    """

    distances: tuple[float, ...]
    rounding: tuple[float, ...]
    step: int | None = None
    kind: Kind | None = None
    path: str | None = None
    cause: Cause | None = None
    message: str = ""
    notes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    module: str | None = None

    @property
    def ok(self) -> bool:
        """Whether every step agreed up to rounding, in all that was checked."""
        return self.kind is None

    def check(self) -> None:
        """Raises AssertionError with the report's text, unless it is `ok` and nothing is `unchecked`."""
        __tracebackhide__ = True
        if not self.ok or self.unchecked:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = self.message.splitlines()
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Axes | None = None) -> Axes:
        """Draws both curves with matplotlib, saves them if `path` is given, and returns the axes."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        ax = Figure(figsize=(6, 3.4), layout="constrained").subplots() if ax is None else ax
        curves = {"JAX from torch": self.distances, "torch's own rounding": self.rounding}
        for (label, values), style in zip(curves.items(), ("C0.-", "C7--"), strict=True):
            ax.plot(np.where(np.greater(values, 0), values, np.nan), style, label=label)
        if not self.ok:
            ax.axvline(self.step or 0, color="C3", linewidth=1, label=f"first difference: {self.kind}")
        if any(0 < value < np.inf for values in curves.values() for value in values):
            ax.set_yscale("log")
        ax.set(xlabel="step", ylabel="largest parameter distance")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.legend()
        if path is not None:
            cast(Figure, ax.figure).savefig(path, dpi=110)
        return ax


class Distances(NamedTuple):
    """How far the port's parameters are from torch's after one step, and how far a twin's are."""

    port: float
    twin: float


class Finding(NamedTuple):
    """A difference beyond rounding, with its step and cause. `drawn` is that of the `Culprit`."""

    step: int
    kind: Kind
    path: str | None
    cause: Cause
    message: str
    module: str | None = None
    drawn: tuple[Shape, ...] = ()

    def with_culprit(self, culprit: Culprit) -> Finding:
        """Adds what the search for the module at fault has found."""
        # A transpose or a scale says more than the place at which the values part.
        is_general = self.cause in ("forward", "backward")
        cause = culprit.cause if is_general and culprit.module is not None and culprit.cause else self.cause
        message = f"{self.message}\n{culprit.text}".rstrip()
        return self._replace(cause=cause, message=message, module=culprit.module)


def finding_of_epsilons(verdict: Verdict, step: int, coverage: Coverage) -> Finding | None:
    """The epsilon that differs in a step which has otherwise agreed. `coverage` learns of the unseen ones."""
    if verdict.wrong is not None:
        culprit = blamed(verdict.wrong.call, verdict.text)
        message = f"The values agree up to rounding, but an epsilon is not torch's.\nCause: {culprit.text}"
        return Finding(step, "value", None, "forward", message, culprit.module)
    if verdict.obstacle:
        coverage.lacks(
            "epsilon", f"the epsilons of step {step}, since repeating it raised {verdict.obstacle}"
        )
    for epsilon in verdict.unseen:
        coverage.lacks_epsilon(epsilon.constant, "" if epsilon.call is None else epsilon.call.name)
    return None


_WHAT = {
    "start": "the parameters",
    "value": "a value",
    "buffer": "a buffer",
    "presence": "a gradient's presence",
    "state": "the optimizer's state",
}


def report_of(
    finding: Finding | None, curves: Sequence[Distances], coverage: Coverage, ending: str
) -> Report:
    """Puts a report together. `ending` is a sentence about the `curves`."""
    distances, noise = zip(*curves, strict=True)
    notes, unchecked = coverage.sentences()
    if finding is not None:
        what = _WHAT.get(finding.kind, f"the {finding.kind}")
        when = f"at step {finding.step}" if finding.step else "before any step"
        lines = [f"The runs first differ {when}, in {what}.", finding.message]
    elif unchecked:
        lines = ["The runs agree up to rounding, but not everything could be checked."]
    else:
        lines = ["The runs agree: every step is torch's, up to rounding."]
    if ending:
        lines.append(ending)
    lines += notes
    for what, subject in unchecked.items():
        lines.append(f"Not checked: {what}. To accept that, pass waive={subject!r}.")
    report = Report(
        distances, noise, message="\n".join(lines), notes=tuple(notes), unchecked=tuple(unchecked)
    )
    if finding is None:
        return report
    return dataclasses.replace(
        report,
        step=finding.step,
        kind=finding.kind,
        path=finding.path,
        cause=finding.cause,
        module=finding.module,
    )
