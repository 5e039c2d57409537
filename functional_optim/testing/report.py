"""The result of a comparison."""

from __future__ import annotations

import dataclasses
import os
import textwrap
from typing import TYPE_CHECKING, cast

import numpy as np

from functional_optim.testing.causes import Cause
from functional_optim.testing.snapshot import Kind

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True)
class Report:
    """Whether a port follows its torch run, and if not, where it first leaves it. `print` it to read it.

    Attributes:
        distances: The largest distance between the two runs' parameters, at the start and after each step.
        rounding: The same between torch in float32 and in float64. For a float64 run it is scaled by the
            ratio of their epsilons.
        step: The step of the first difference, counted from 1; 0 for the starting values.
        kind: What differed first: `"start"`, `"loss"`, `"buffer"`, `"presence"`, `"gradient"`, `"state"` or
            `"update"`.
        path: The leaf, unless it was the loss. A slice of a stack has its index, as in `"layers.w[2]"`.
        cause: The likely cause.
        message: All of this in words, with `notes` and `unchecked`.
        notes: Known differences that were accepted, and what has widened the tolerance.
        unchecked: What the comparison did not cover.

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

    @property
    def ok(self) -> bool:
        """Whether every step agreed up to rounding."""
        return self.kind is None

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
