"""Loading one file without running code from it, and saving one."""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

_CHUNK = 1 << 20


def load_file(path: Path, *, mapped: bool) -> Any:
    """Returns the content of a file of `torch.save` or of safetensors.

    Args:
        path: The file.
        mapped: Whether its tensors may be views of the file, which must then stay as it is while they live.
    """
    import torch

    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist; expected a checkpoint.")
    with naming_faults(path):
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            tensors = load_file(path)
            return tensors if mapped else {key: tensor.clone() for key, tensor in tensors.items()}
        if is_zip := zipfile.is_zipfile(path):
            verify_checksums(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped and is_zip)


def save_file(content: object, path: Path) -> None:
    """`torch.save`. Given a path in place of an open file, torch would not say why a write has failed."""
    import torch

    with path.open("wb") as file:
        torch.save(content, file)


def read_json(path: Path) -> Any:
    """The content of a JSON file."""
    with naming_faults(path):
        return json.loads(path.read_text(encoding="utf-8"))


def write_json(content: object, path: Path) -> None:
    """Writes a JSON file as transformers does."""
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def verify_checksums(file: Path | IO[bytes]) -> None:
    """torch writes a checksum for each tensor, unless told not to, but never reads it."""
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if not info.CRC:
                continue
            with archive.open(info) as member:
                while member.read(_CHUNK):
                    pass


@contextlib.contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    """Turns whatever a damaged or a refused file raises into a ValueError with its name and the cause."""
    try:
        yield
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:  # the readers fail with a dozen types
        if refused := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error)):
            raise ValueError(
                f"{path} holds more than tensors and plain data: {refused[1] or refused[2]}. Loading such an "
                "object can run code. If you trust the file, allow the class with "
                "torch.serialization.safe_globals, or load the file yourself and pass the dict."
            ) from error
        raise ValueError(f"{path} {_damage(path, error)}.") from error


def _damage(path: Path, error: Exception) -> str:
    if not path.is_file():
        return "is missing" if not path.exists() else f"is damaged: {error}"
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return "is empty"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, whose content has not been pulled"
    if start.startswith(b"PK") and not zipfile.is_zipfile(path):
        return f"is cut short: it ends after {path.stat().st_size} bytes, with no table of contents"
    if not start.startswith((b"PK", b"\x80")) and path.suffix not in (".safetensors", ".json"):
        return f"is no file of torch.save: it starts with {start[:16]!r}"
    return f"is damaged or cut short ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
