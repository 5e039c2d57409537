"""Keeping track of what a comparison did not check, and of what made it more lenient."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from functional_optim.base.dtypes import is_inexact
from functional_optim.base.messages import listing
from functional_optim.testing.snapshot import widened

Subject: TypeAlias = Literal[
    "scheduler",
    "buffers",
    "unread",
    "idle",
    "aux",
    "dropout",
    "half-precision",
    "options",
    "unyielded",
    "resolution",
    "epsilon",
]
UNREAD = "the use of {}, which torch reads and the port never does"
NAN = "the training of {}, in which torch has NaN"


class _Gap(NamedTuple):
    subject: Subject
    text: str
    names: Sequence[str]


class Coverage:
    """What a comparison could not vouch for.

    Args:
        waive: Subjects, or globs of tensors and modules, that the user knows to be unchecked.

    Attributes:
        notes: Sentences about accepted differences and widened tolerances, each under its subject.
    """

    def __init__(self, waive: str | Iterable[str]) -> None:
        is_list = isinstance(waive, Iterable) and not isinstance(waive, str)
        self._waive: list[Any] = list(waive) if is_list else [waive]
        if not all(isinstance(name, str) for name in self._waive):
            raise TypeError(f"waive is {waive!r}; expected names, such as ['buffers', 'teacher.*'].")
        self._gaps: list[_Gap] = []
        self.notes: dict[str, str] = {}

    def lacks(self, subject: Subject, text: str, names: Collection[str] | None = None) -> None:
        """Records a gap. `names` go in place of `{}` in `text`. An empty list of them is no gap."""
        gap = _Gap(subject, text, list(names or ()))
        if (names is None or names) and gap not in self._gaps:
            self._gaps.append(gap)

    def lacks_options(self, obstacles: Mapping[str, str]) -> None:
        """Records the optimizers whose trial steps failed, each with the error."""
        for name, error in obstacles.items():
            self.lacks(
                "options", f"the options of torch's {name}, since a trial step in float64 raised {error}"
            )

    def lacks_epsilon(self, constant: float, module: str) -> None:
        """Records an epsilon that is too small to show, in a named module or else in other code."""
        where = " in {}" if module else ""
        text = f"an epsilon of {constant:.3g}{where}, which the port was not seen to add. Compare in float64"
        self.lacks("epsilon", text, [module] if module else None)

    def lacks_precision(self, half_dtypes: Collection[str]) -> None:
        """Records the half-precision dtypes in which torch has run a forward pass."""
        for dtype in sorted(half_dtypes):
            text = (
                f"slips of a few percent, such as another GELU, which hide in the rounding of {dtype} in "
                "torch's forward pass. Compare without autocast and such casts too"
            )
            self.lacks("half-precision", text)

    def note_precision(self, real: np.dtype, dtypes: Collection[str], where: str) -> None:
        """Says so if torch computed in one of `dtypes` that is narrower than the run's precision."""
        widths = {"float64": 8, "float32": 4}
        if narrow := sorted(name for name in dtypes if widths.get(name, 2) < real.itemsize):
            self.notes[where] = (
                f"{where} computes partly in {' and '.join(narrow)}. What depends on those parts is compared "
                "only as sharply as they round."
            )

    def _is_waived(self, name: str) -> bool:
        return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in self._waive)

    def sentences(self) -> tuple[list[str], dict[str, Subject]]:
        """The notes, with what was waived among them; and what is unchecked, each with its subject."""
        notes, unchecked = list(self.notes.values()), {}
        for subject, text, names in self._gaps:
            left = [name for name in names if not self._is_waived(name)]
            if subject in self._waive or (names and not left):
                notes.append(f"Waived: {_filled(text, names)}.")
            else:
                unchecked[_filled(text, left)] = subject
        return notes, unchecked


def _filled(text: str, names: Sequence[str]) -> str:
    return text.replace("{}", listing(names, most=3), 1) if names else text


def holds_values(arrays: Iterable[Any], values: np.ndarray) -> bool:
    """Whether one of `arrays` has all of `values`, in any layout, perhaps stacked or fused with others."""
    wanted = widened(values).ravel()
    for array in arrays:
        if getattr(array, "size", 0) >= wanted.size and is_inexact(array):
            held = widened(np.asarray(array).astype(values.dtype))
            # The first test is quick, and spares most arrays the sorting in the second.
            if (held == wanted[:1]).any() and np.isin(wanted, held).all():
                return True
    return False
