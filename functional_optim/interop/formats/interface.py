"""What `interop` asks of a tool's checkpoints."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from functional_optim.engine.optimizer import config_of
from functional_optim.engine.schedule import Scheduler
from functional_optim.interop.opacus_runs import AnyOptimizer, AnyState, inner_run
from functional_optim.interop.refusals import Ignore
from functional_optim.interop.saved.transformers_names import loaded
from functional_optim.interop.torch_types import Module, Tensor
from functional_optim.interop.weights import Loaded
from functional_optim.quasi_newton.optimizer import LBFGS

FORMATS: list[type[Format]] = []


class Run(NamedTuple):
    """A run that is being written.

    Attributes:
        steps: Its `state.count`.
        arguments: The keyword arguments of the call, as the user gave them.
        parts: The arguments of `to_torch`, which hold the checkpoint's state dicts.
    """

    opt: AnyOptimizer
    state: AnyState
    steps: int
    arguments: Mapping[str, Any]
    parts: dict[str, Any]

    @property
    def scheduler(self) -> Scheduler | None:
        """The optimizer's scheduler."""
        opt = inner_run(self.opt, self.state)[0]
        return opt.scheduler if isinstance(opt, LBFGS) else config_of(opt).scheduler


class Format(abc.ABC):
    """The entries that one tool puts into a checkpoint. A checkpoint may have those of several.

    Each entry must be carried, or be known not to affect training, or make a method raise. Defining a
    subclass with `detect` registers it.

    Attributes:
        reading_arguments: The arguments of `from_checkpoint` that are for `settings`, not for `from_torch`.
    """

    reading_arguments: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        if "detect" in vars(cls):
            FORMATS.append(cls)

    def __init__(self, content: dict[str, Any]) -> None:
        self.content = content

    @staticmethod
    @abc.abstractmethod
    def detect(source: Any) -> bool:
        """Whether a checkpoint's content, or for a `Storage` its path, is this tool's."""

    def check(self, arguments: Mapping[str, Any], ignore: Ignore, *, writing: bool) -> None:
        """Raises for an entry that reading would drop, or that writing would leave behind the run."""
        return

    def settings(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of `from_torch` that the checkpoint supplies. They replace those in `parts`."""
        return {}

    def record(self, run: Run) -> None:
        """Updates the entries that belong to the run, before the weights and the optimizer are written."""
        return

    def finish(self, run: Run) -> None:
        """Updates the entries that follow from the weights and the optimizer, once those are written."""
        return


class Storage(Format):
    """A format that also defines files. It reads them when it is made.

    Attributes:
        is_fallback: Whether it is tried only after those for which this is false.
    """

    is_fallback: ClassVar[bool] = False

    def __init__(self, path: Path | None, *, mapped: bool) -> None:
        self.location = path
        super().__init__(self.read(mapped))

    @property
    def path(self) -> Path:
        """The file or the folder. Only a dict has none."""
        assert self.location is not None
        return self.location

    @abc.abstractmethod
    def read(self, mapped: bool) -> dict[str, Any]:
        """Returns the content. `load_file` describes `mapped`."""

    @abc.abstractmethod
    def write(self, target: Path) -> None:
        """Writes the content as it is now to a new file, or into an empty folder."""

    def move_counters(self, run: Run) -> None:
        """Sets the counters that are in files of their own to those that the tool would have reached."""
        return

    def loaded(self, module: Module, state_dict: dict[str, Tensor]) -> Loaded:
        """The saved weights, as those of the user's module."""
        return loaded(module, state_dict, is_pretrained_format=False)[0]

    def identify(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that say which parameter is which, for reading and for writing."""
        return {}

    def rewrites(self, name: str) -> bool:
        """Whether a folder's file of this name holds the run's state, and so must never be copied."""
        return False

    def owns(self, name: str) -> bool:
        """Whether a folder's file of this name is the tool's. Any other is the user's."""
        return self.rewrites(name)

    def spare_files(self, folder: Path) -> set[str]:
        """The files of a checkpoint that have one of the tool's names, but that it passes over for another.

        The user has put them there, as when exporting an adapter beside the whole model.
        """
        return set()

    def strangers_in(self, target: Path) -> set[str]:
        """What a save would delete from another checkpoint of this tool, or leave to be loaded with its own.

        Only the files that the save has a new version of are known to be the old run's.
        """
        return self.spare_files(target) - self.spare_files(self.path)
