"""The folders of `torch.distributed.checkpoint`, which FSDP runs save."""

import collections
import io
import json
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

from functional_optim.interop.formats.interface import Storage
from functional_optim.interop.saved.tensor_files import naming_faults, verify_checksums

_INDEX = ".metadata"
_SHARD = re.compile(r"__\d+_\d+\.distcp")
_ALLOWED = {
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "BytesStorageMetadata", "ChunkStorageMetadata"),
        *("TensorStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class DistributedFolder(Storage):
    """An index, and the shards that it lists."""

    @staticmethod
    def detect(source: Path) -> bool:
        return (source / _INDEX).is_file()

    def read(self, mapped: bool) -> dict[str, Any]:
        metadata = _read_index(self.path)
        self._listed = _listed_shards(metadata)
        self._spare = _filled_shards(self.path) - self._listed
        return _load(self.path, metadata)

    def rewrites(self, name: str) -> bool:
        has_tools_name = name == _INDEX or name in self._listed or bool(_SHARD.fullmatch(name))
        return has_tools_name and name not in self._spare

    def spare_files(self, folder: Path) -> set[str]:
        return _filled_shards(folder) - _listed_shards(_read_index(folder))

    def write(self, target: Path) -> None:
        """Saves from one process. Any number of processes can load the result."""
        import torch.distributed.checkpoint as dcp

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            try:
                dcp.save(self.content, checkpoint_id=target, no_dist=True)
            except dcp.CheckpointException as failure:  # it is no Exception, and holds the real one
                error, _ = next(iter(failure.failures.values()))
                raise error from error.__context__


class _MetadataUnpickler(pickle.Unpickler):
    """torch reads the index with plain pickle, which would run any code in it."""

    def find_class(self, module: str, name: str) -> Any:
        import torch

        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")
        return super().find_class(module, name)


def _read_index(folder: Path) -> Any:
    with naming_faults(folder / _INDEX), (folder / _INDEX).open("rb") as file:
        return _MetadataUnpickler(file).load()


def _listed_shards(metadata: Any) -> set[str]:
    return {info.relative_path for info in metadata.storage_data.values()}


def _filled_shards(folder: Path) -> set[str]:
    """A process that has nothing to save leaves an empty shard, which the index does not list."""
    return {path.name for path in folder.iterdir() if _SHARD.fullmatch(path.name) and path.stat().st_size}


def load_folder(folder: Path) -> dict[str, Any]:
    """Returns the nested dict that was saved, with every tensor whole."""
    return _load(folder, _read_index(folder))


def _load(folder: Path, metadata: Any) -> dict[str, Any]:
    import torch
    import torch.distributed.checkpoint as dcp

    class Values(dcp.DefaultLoadPlanner):
        """Fills a flat dict, and loads what is not a tensor with `weights_only`."""

        def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
            self.state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)

    for info in metadata.storage_data.values():
        _check_stored(folder / info.relative_path, info.offset, info.length)
    flat = {
        key: torch.empty(item.size, dtype=item.properties.dtype) if hasattr(item, "size") else None
        for key, item in metadata.state_dict_metadata.items()
    }
    reader = dcp.FileSystemReader(folder)
    planner = Values(flatten_state_dict=False, flatten_sharded_tensors=False)
    with naming_faults(folder):
        planner.set_up_planner(flat, metadata)
        reader.set_up_storage_reader(metadata, True)
        reader.read_data(planner.create_local_plan(), planner).wait()
    nested: dict[Any, Any] = {}
    for key, value in planner.state_dict.items():
        *outer, last = (metadata.planner_data or {}).get(key, (key,))
        node = nested
        for name in outer:
            node = node.setdefault(name, {})
        node[last] = value
    return _with_lists(nested)


def _check_stored(shard: Path, offset: int, length: int) -> None:
    """Each value in a shard is a file of `torch.save`, with checksums, unless it has been compressed."""
    if not shard.is_file() or shard.stat().st_size < offset + length:
        raise ValueError(f"{shard} is {'cut short' if shard.is_file() else 'missing'}.")
    with naming_faults(shard), shard.open("rb") as file:
        file.seek(offset)
        if (stored := file.read(length)).startswith(b"PK"):
            verify_checksums(io.BytesIO(stored))


def _with_lists(node: Any) -> Any:
    """Restores the containers that torch changed when it flattened them.

    It saves a list under integer keys and a dict's keys as strings, and it leaves out an empty dict.
    """
    if not isinstance(node, dict):
        return node
    children = {key: _with_lists(child) for key, child in node.items()}
    if children and all(isinstance(key, int) for key in children):
        return [children.get(i, {}) for i in range(max(children) + 1)]
    if "param_groups" in children:
        ids = {str(key): key for group in children["param_groups"] for key in group.get("params", ())}
        children["state"] = {ids.get(key, key): entry for key, entry in children.get("state", {}).items()}
    if isinstance(children.get("milestones"), dict) and "last_epoch" in children:  # MultiStepLR's
        children["milestones"] = collections.Counter(
            {json.loads(k): n for k, n in children["milestones"].items()}
        )
    return children
