"""Finding the averages and buffers that a checkpoint would keep from before the steps that were written."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from functional_optim.interop.refusals import Ignore, check_ignored
from functional_optim.interop.saved.nodes import is_model_state, nodes_in, tensors_in
from functional_optim.interop.saved.saved_averages import AVERAGE_KEY
from functional_optim.interop.tensors import is_tensor
from functional_optim.interop.torch_types import StateDict, Tensor
from functional_optim.interop.weights import (
    BATCH_STATISTICS,
    Loaded,
    by_any_name,
    identity,
    outline,
    without_wrappers,
)

_TENSOR_FILES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".distcp")


class EarlierTensors:
    """A checkpoint's tensors before a run is written into it.

    Args:
        content: The checkpoint.
        model: Its dict of trained weights.
        has_stepped: Whether the checkpoint's own run has taken a step.
    """

    def __init__(self, content: Mapping[str, Any], model: StateDict | Loaded, has_stepped: bool) -> None:
        self._content, self._has_stepped = content, has_stepped
        self._model = model.state_dict if isinstance(model, Loaded) else model
        self._module = model.module if isinstance(model, Loaded) else None
        self._model_before = dict(self._model)
        # Writing replaces a tensor and never changes one, so a tensor that is still there is as it was.
        self._tensors = {id(tensor): tensor for tensor in tensors_in(content)}

    def check_no_buffer_is_stale(self, trained: Collection[str], ignore: Ignore) -> None:
        """Raises if weights have changed, and a buffer that training may change has not been written.

        `trained` has the keys of the optimizer's tensors.
        """
        accounted_for = set(trained).union(*self._averaging_submodules().values())
        kept = [key for key in self._model if key not in accounted_for and self._is_kept(key)]
        suspects = self._may_change(kept)
        if suspects and any(map(self._has_changed, self._model)):
            problem = (
                f"The checkpoint's buffers {{}}, as in {suspects[0]!r}, would miss the steps taken in JAX. "
                "Pass buffers= a tree of their new values, or buffers=None to keep them all as they are."
            )
            check_ignored([key.rpartition(".")[2] for key in suspects], ignore, problem)

    def _is_kept(self, key: str) -> bool:
        tensor = self._model[key]
        if not is_tensor(tensor):
            return False
        if tensor is self._model_before[key]:
            return True
        # Without a module, a buffer has been read as a frozen leaf, and may have come back as it went. The
        # frozen weight or bias of a layer is expected to.
        is_of_layer = key.rpartition(".")[2] in ("weight", "bias")
        return self._module is None and not is_of_layer and not self._has_changed(key)

    def _may_change(self, keys: list[str]) -> list[str]:
        """Those of `keys` that may be buffers which training changes. Only the module can rule one out."""
        if self._module is None or not keys:
            return keys
        by_name = by_any_name(outline(self._module))
        in_module = {
            key: by_name[name].tensor for key in self._model if (name := without_wrappers(key)) in by_name
        }
        parameters = set(map(id, self._module.parameters()))

        def is_as_in_module(key: str) -> bool:
            old, new = self._model_before[key], in_module[key]
            return not new.is_meta and new.shape == old.shape and new.to(old).equal(old)

        # The module may be the very one that was saved, and then says nothing about what has changed.
        is_fresh = not all(is_as_in_module(key) for key, x in in_module.items() if id(x) in parameters)
        suspects = []
        for key in keys:
            if key not in in_module or id(in_module[key]) in parameters:
                continue
            is_statistic = key.rpartition(".")[2] in BATCH_STATISTICS
            has_stayed = self._has_stepped and is_fresh and is_as_in_module(key)
            if is_statistic or not has_stayed:
                suspects.append(key)
        return suspects

    def follow_buffers(
        self, average: MutableMapping[str, Tensor], trained: Collection[str], ignore: Ignore
    ) -> None:
        """Copies the model's new buffers into an average, where torch copies them rather than averaging.

        `trained` has the keys of the optimizer's tensors. Any other that has changed is a buffer.
        """
        keys_in_average = {without_wrappers(key): key for key in average}
        averaged = []
        for key in filter(self._has_changed, self._model.keys() - set(trained)):
            twin = keys_in_average.get(without_wrappers(key))
            if twin is None or id(average[twin]) not in self._tensors:
                continue
            is_copied = average[twin].equal(self._model_before[key].to(average[twin]))
            if is_copied or not _inexact([average[twin]]):
                average[twin] = self._model[key].to(average[twin], copy=True)
            else:
                averaged.append(key.rpartition(".")[2])
        problem = (
            "The saved average has values of its own for the buffers {}, which would miss the steps "
            "taken in JAX. Keep them in the tree that you average."
        )
        check_ignored(averaged, ignore, problem)

    def check_no_average_is_stale(self, folders: Iterable[Path], ignore: Ignore) -> None:
        """Raises if trained weights have changed, and what may be their average has not.

        A copy of the best weights so far is meant to stay behind, but nothing in it says so.

        `folders` are those whose other files the saved checkpoint will have.
        """
        self._check_none_is_unwritable(folders, ignore)
        untouched = [*self._beside_the_model(), *self._inside_the_model()]
        if not untouched:
            return
        moved, stale = {x.shape for x in self._changed()}, []
        in_model = {x.shape for x in _inexact(self._model.values()) if x.ndim}
        for key, tensors, is_declared in untouched:
            shapes = {tensor.shape for tensor in tensors}
            # Under any other name, it must have the shapes of all that has moved, or of a part of the model.
            if moved & shapes and (is_declared or moved <= shapes or shapes <= in_model):
                stale.append(key)
        problem = (
            "The checkpoint may hold averaged weights under {}, which would miss the steps taken in JAX. "
            "Pass average= an fo.Average to update them, or average=None to keep all such weights as they "
            "are. In the dict that to_checkpoint then returns, average_to_torch updates each of several."
        )
        check_ignored(stale, ignore, problem)

    def _check_none_is_unwritable(self, folders: Iterable[Path], ignore: Ignore) -> None:
        """`average=` reaches neither a file of the user's, nor the one tensor of `parameters_to_vector`."""
        files = [name for folder in folders for name in _averages_among_files(folder)]
        vectors = dict(self._vectors_named_as_averages())
        if not (files or vectors) or not (changed := self._changed()):
            return
        least = sum({identity(x): x.numel() for x in _inexact(changed)}.values())
        most = sum(x.numel() for x in _inexact(self._model.values()))
        flattened = [key for key, vector in vectors.items() if least <= vector.numel() <= most]
        problem = (
            "The checkpoint may hold averaged weights under {}, which would miss the steps taken in JAX, and "
            "which a save cannot write. Pass average=None to keep all such weights as they are."
        )
        check_ignored([*files, *flattened], ignore, problem)

    def _changed(self) -> list[Tensor]:
        return [x for key, x in self._model.items() if self._has_changed(key)]

    def _has_changed(self, key: str) -> bool:
        new, old = self._model[key], self._model_before[key]
        return new is not old and not new.equal(old)

    def _beside_the_model(self) -> Iterator[tuple[str, list[Tensor], bool]]:
        for key, node in nodes_in(self._content):
            tensors = _inexact(node.values() if isinstance(node, Mapping) else node)
            is_untouched = bool(tensors) and all(id(tensor) in self._tensors for tensor in tensors)
            if is_untouched and node is not self._model:
                is_counted = isinstance(node, Mapping) and "n_averaged" in node
                yield key, tensors, is_counted or bool(AVERAGE_KEY.search(key))

    def _vectors_named_as_averages(self) -> Iterator[tuple[str, Tensor]]:
        for key, node in nodes_in(self._content):
            if isinstance(node, Mapping) and not is_model_state(node):
                for name, x in node.items():
                    path = f"{key}.{name}" if key else str(name)
                    if is_tensor(x) and x.ndim == 1 and id(x) in self._tensors and AVERAGE_KEY.search(path):
                        yield path, x

    def _inside_the_model(self) -> Iterator[tuple[str, list[Tensor], bool]]:
        for name, keys in self._averaging_submodules().items():
            if not any(map(self._has_changed, keys)):
                yield name, _inexact(self._model[key] for key in keys), True

    def _averaging_submodules(self) -> dict[str, list[str]]:
        """A model may hold its own average as a submodule, as Lightning's modules often do."""
        submodules = collections.defaultdict(list)
        for key in self._model:
            *layers, _ = str(key).split(".")
            for depth, layer in enumerate(layers, start=1):
                if AVERAGE_KEY.search(layer) or ".".join([*layers[:depth], "n_averaged"]) in self._model:
                    submodules[".".join(layers[:depth])].append(key)
                    break
        return submodules


def _averages_among_files(folder: Path) -> Iterator[str]:
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        may_hold_tensors = path.suffix in _TENSOR_FILES or (path.is_symlink() and path.is_dir())
        if may_hold_tensors and AVERAGE_KEY.search(name):
            yield name


def _inexact(values: Iterable[object]) -> list[Tensor]:
    return [x for x in values if is_tensor(x) and (x.is_floating_point() or x.is_complex())]
