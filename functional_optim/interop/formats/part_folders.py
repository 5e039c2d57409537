"""A folder with a file for each state dict, as Trainer and Accelerate both write it."""

from __future__ import annotations

import collections
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from functional_optim.base.messages import listing
from functional_optim.interop.formats.distributed import load_folder
from functional_optim.interop.formats.interface import Run, Storage
from functional_optim.interop.refusals import Ignore, check_ignored
from functional_optim.interop.saved.tensor_files import (
    load_file,
    naming_faults,
    read_json,
    save_file,
    write_json,
)
from functional_optim.interop.saved.transformers_names import adapters_of, loaded
from functional_optim.interop.state.param_groups import groups_of, names_in
from functional_optim.interop.tensors import is_tensor
from functional_optim.interop.torch_types import Module, Tensor
from functional_optim.interop.weights import Loaded, identity, is_module

# In the order in which Trainer looks for them.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "pytorch_model_fsdp.bin")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_INDICES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_ANY_WEIGHTS = re.compile(
    r"(model|adapter_model)(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(pytorch_model|adapter_model)(-\d+-of-\d+)?\.bin(\.index\.json)?|pytorch_model_fsdp.*|optimizer_\d+"
)
_FSDP_FOLDERS = {"model": "pytorch_model_fsdp_0", "optimizer": "optimizer_0"}
# In a safetensors file's metadata: its tensors are as the module has them, with no conversion.
_UNCONVERTED = {"tensor_names": "module"}


def has_optimizer(folder: Path) -> bool:
    """Whether a folder holds an optimizer's state under a name that these tools give it."""
    return any((folder / name).exists() for name in ("optimizer.pt", "optimizer.bin", "optimizer_0"))


def _weight_files(folder: Path) -> tuple[str | None, list[str]]:
    """The index, if there is one, and the files from which the tool would load the weights."""
    for name in _WEIGHTS:
        if (folder / name).exists():
            return None, [name]
    # For a PEFT model, Trainer takes the adapter before any shards. Those are then the user's merged export.
    has_adapter = any((folder / name).exists() for name in _ADAPTERS)
    for name in _INDICES:
        if (folder / name).exists() and not has_adapter:
            index = read_json(folder / name)
            with naming_faults(folder / name):
                return name, sorted({*index["weight_map"].values()})
    for name in _ADAPTERS:
        if files := [*folder.glob(name), *sorted(folder.glob(f"*/{name}"))]:
            return None, [file.relative_to(folder).as_posix() for file in files]
    return None, []


class PartFolder(Storage):
    """The first model is under `"model"`, and each file that `part_of` knows is under the key that it gives.

    Attributes:
        endings: Those of the files that `part_of` knows. Of two files for one key, the tool loads the one
            whose ending comes first.
        files: The file of each of those keys.
        has_module_names: Whether the weights are known not to be in `save_pretrained`'s format.
    """

    endings: ClassVar[tuple[str, ...]]

    def part_of(self, name: str) -> str | None:
        """The key in the content for the file of this name, if it holds one of the run's state dicts."""
        raise NotImplementedError

    def rewrites(self, name: str) -> bool:
        return self._is_tools_name(name) and name not in self._spare

    def _is_tools_name(self, name: str) -> bool:
        return self.part_of(name) is not None or bool(_ANY_WEIGHTS.fullmatch(name))

    def owns(self, name: str) -> bool:
        if name == "config.json":  # users give this name to their own settings too
            path = self.path / name
            return path.is_file() and b'"transformers_version"' in path.read_bytes()
        return self.rewrites(name) or (name == "adapter_config.json" and self._is_adapter)

    def read(self, mapped: bool) -> dict[str, Any]:
        content: dict[str, Any] = {}
        self._index, weight_files = _weight_files(self.path)
        self._spare = self.spare_files(self.path)
        self._weights: dict[str, str] = {}  # the file of each weight
        self._idle: set[str] = set()  # the keys of the adapters that the module lacks
        self._adapters: list[str] = []  # the names of those that it has
        self._as_read: dict[str, dict[str, Any]] = {}  # the tensors of each file that a save may copy
        for name in weight_files:
            prefix, saved = self._prefix(name), load_file(self.path / name, mapped=mapped)
            # The shards of a whole model must agree in their metadata, so all of those are written anew.
            if name.endswith(_ADAPTERS):
                self._as_read[name] = saved
            tensors = {prefix + key: x for key, x in saved.items()}
            content.setdefault("model", {}).update(tensors)
            self._weights |= dict.fromkeys(tensors, name)
        self.has_module_names = not (self.path / "config.json").exists()
        if self._is_safetensors:
            from safetensors import safe_open

            content["model"] = dict(sorted(content["model"].items()))
            with safe_open(self.path / next(iter(self._weights.values())), "pt") as file:
                self.has_module_names |= _UNCONVERTED.items() <= (file.metadata() or {}).items()
        self.files = self._part_files(self.path)
        for part in sorted(self.files, key=lambda part: (len(part), part)):
            content[part] = saved = load_file(self.path / self.files[part], mapped=mapped)
            if isinstance(saved, Mapping) and all(map(is_tensor, saved.values())):
                self._as_read[self.files[part]] = dict(saved)
        for part, name in _FSDP_FOLDERS.items():
            if part not in content and (self.path / name).is_dir():
                content[part] = load_folder(self.path / name)[part]
        return content

    def pass_over(self, part: str) -> None:
        """Takes a file that was read as one of the run's for the user's."""
        self._spare.add(self.files.pop(part))
        del self.content[part]

    def _part_files(self, folder: Path) -> dict[str, str]:
        """The file of each key that `part_of` gives."""
        parts = {path.name: part for path in folder.iterdir() if (part := self.part_of(path.name))}
        files: dict[str, str] = {}
        for name in sorted(parts, key=lambda name: self.endings.index(Path(name).suffix)):
            files.setdefault(parts[name], name)
        return files

    def spare_files(self, folder: Path) -> set[str]:
        index, weights = _weight_files(folder)
        used = {index, *weights, *self._part_files(folder).values()}
        return {path.name for path in folder.iterdir() if self._is_tools_name(path.name)} - used

    def strangers_in(self, target: Path) -> set[str]:
        index, weights = _weight_files(target)
        names = {path.name for path in target.iterdir() if self.owns(path.name)}
        if self._is_adapter:
            # Beside any subfolder, Trainer would load the top level as the adapter "default".
            is_flat = not any(map(self._prefix, self._weights.values()))
            needs_none = is_flat and "default" not in self._adapters
            subfolders = {name: self._prefix(name).removesuffix("/") for name in weights}
            names |= {name for name, folder in subfolders.items() if needs_none or folder in self._adapters}
        elif not any(name.endswith(_ADAPTERS) for name in weights):  # a model may be cut into other shards
            names -= {index, *weights}
        unmatched = {name for name in names if not (self.path / name).exists()}
        # An export among those makes the run's own weights look spare, and is the one to name.
        return unmatched or super().strangers_in(target)

    def _prefix(self, file: str) -> str:
        """What starts the keys of a file's tensors. A named adapter has a subfolder, whose name they get."""
        folder, slash, name = file.rpartition("/")
        return folder + slash if name in _ADAPTERS else ""

    @property
    def _is_safetensors(self) -> bool:
        return any(name.endswith(".safetensors") for name in self._weights.values())

    @property
    def _is_adapter(self) -> bool:
        return any(name.endswith(_ADAPTERS) for name in self._weights.values())

    def check(self, arguments: Mapping[str, Any], ignore: Ignore, *, writing: bool) -> None:
        model = arguments.get("model")
        if is_module(model):
            nested = [name for name in adapters_of(model) if "/" in name and (self.path / name).is_dir()]
            problem = (
                "The adapter {} has a slash in its name, so PEFT has saved it in a nested folder, where "
                "Trainer does not look for it. Give the adapter and its folder a name without one."
            )
            check_ignored(nested, ignore, problem)
        if "model" not in self.content and (writing or not isinstance(model, Mapping)):
            advice = "Pass a state_dict() as model=."
            if writing:
                advice = "If a hook of yours saves them, call to_torch, and let the tool save the folder."
            raise ValueError(
                "The folder has no weights; expected one of "
                f"{listing((*_WEIGHTS[:2], *_INDICES, *_ADAPTERS))}. {advice}"
            )

    def loaded(self, module: Module, state_dict: dict[str, Tensor]) -> Loaded:
        folders = set(map(self._prefix, self._weights.values()))
        model, is_converted = loaded(
            module, state_dict, is_pretrained_format=not self.has_module_names, folders=folders
        )
        self.has_module_names |= is_converted
        self._adapters = adapters_of(module)
        # Trainer loads any other subfolder as an adapter that is not active. Such a folder is the user's.
        idle = folders - {"", *(f"{adapter}/" for adapter in self._adapters)}
        self._idle = {key for key, name in self._weights.items() if self._prefix(name) in idle}
        return model._replace(idle=self._idle, advice=self._advice_on_exports())

    def _advice_on_exports(self) -> str:
        """Among several sets of weights, the tool's choice may be why they do not fit the module."""
        files = sorted(set(self._weights.values()))
        has_others = any(map(_ANY_WEIGHTS.fullmatch, self._spare)) or len(set(map(self._prefix, files))) > 1
        if not has_others:
            return ""
        return (
            f" The weights are from {listing(files)}, as the tool takes them. Move any export of yours out."
        )

    def identify(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        model = parts["model"]
        lacks_base = (
            model.adapter_keys is None if isinstance(model, Loaded) else model is self.content.get("model")
        )
        if lacks_base and self._is_adapter:
            has_shards = not self._spare.isdisjoint(_INDICES)
            otherwise = (
                " If the run is that of the shards beside it, move the adapter out." if has_shards else ""
            )
            raise ValueError(
                "The folder holds only a PEFT adapter. Pass the model that get_peft_model returns as "
                f"model=; its base must have the pretrained weights.{otherwise}"
            )
        if self.lacks_names(parts) and isinstance(model, Mapping) and self._is_safetensors:
            raise ValueError(
                "The optimizer's state has no param_names, and a safetensors file does not keep the order "
                "of the parameters. Pass the torch model as model=; its values are not used."
            )
        return {}

    def lacks_names(self, parts: Mapping[str, Any]) -> bool:
        """Whether nothing says yet which parameter each of the optimizer's ids is."""
        groups = groups_of(parts["optimizer"])
        is_named = all(group.is_live or names_in(group.options) is not None for group in groups)
        return not is_named and parts.get("param_names") is None

    def move_counters(self, run: Run) -> None:
        if fsdp := sorted(path.name for path in self.path.glob("pytorch_model_fsdp*")):
            raise ValueError(
                f"The folder holds FSDP's {listing(fsdp)}, which can be read but not written. Use "
                "to_checkpoint, or pass a folder that was written without FSDP."
            )
        problem = (
            "The folder also has {}, which the run is not resumed from, and which would stay as it is beside "
            f"the new weights. Those replace {listing(sorted(set(self._weights.values())))}."
        )
        check_ignored(self._spare, run.arguments.get("ignore", ()), problem)

    def write(self, target: Path) -> None:
        model = {key: x for key, x in self.content.get("model", {}).items() if key not in self._idle}
        shards: dict[str, dict[str, Tensor]] = {name: {} for name in self._weights.values()}
        sizes = collections.Counter[str]()
        # A tensor that was renamed has no file yet. Those come last, and each goes to the smallest file.
        for key in sorted(model, key=lambda key: key not in self._weights):
            name = self._weights.get(key) or min(shards, key=sizes.__getitem__)
            shards[name][key.removeprefix(self._prefix(name))] = model[key]
            sizes[name] += model[key].nbytes
        shards = {name: tensors for name, tensors in shards.items() if tensors}
        for name, tensors in shards.items():
            (target / name).parent.mkdir(exist_ok=True)
            if not self._copy_if_unchanged(tensors, name, target):
                self._save(tensors, target / name)
        if self._index is not None:
            weight_map = {key: name for name, tensors in shards.items() for key in tensors}
            write_json({**read_json(self.path / self._index), "weight_map": weight_map}, target / self._index)
        for part, name in self.files.items():
            if not self._copy_if_unchanged(self.content[part], name, target):
                self._save(self.content[part], target / name)

    def _copy_if_unchanged(self, tensors: Any, name: str, target: Path) -> bool:
        """Such a file may be the user's, with its own metadata. Tensors are replaced, never changed."""
        old = self._as_read.get(name)
        if old is None or old.keys() != tensors.keys() or any(tensors[key] is not old[key] for key in old):
            return False
        shutil.copyfile(self.path / name, target / name)
        return True

    def _save(self, content: Any, path: Path) -> None:
        if path.suffix != ".safetensors":
            return save_file(content, path)
        import safetensors.torch

        tensors, seen = {}, set()
        for key, tensor in content.items():  # safetensors refuses shared memory
            tensors[key] = tensor.clone() if identity(tensor) in seen else tensor
            seen.add(identity(tensor))
        safetensors.torch.save_file(
            tensors, path, {"format": "pt", **(_UNCONVERTED if self.has_module_names else {})}
        )
