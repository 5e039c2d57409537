"""Putting an updated checkpoint at a path: which files there are replaced, and which are the user's."""

import contextlib
import functools
import os
import shutil
import stat
import zipfile
from pathlib import Path

from functional_optim.base.messages import listing
from functional_optim.interop.formats.interface import Storage
from functional_optim.interop.formats.opacus import check_keeps_budget
from functional_optim.interop.saved.opening import checkpoints_in, open_checkpoint, storage_of
from functional_optim.interop.saved.replacing import SCRATCH, located, replace_file, update_folder


def _is_folder(like: Storage) -> bool:
    return like.location is not None and like.path.is_dir()


def check_target(path: Path, like: Storage) -> None:
    """Raises if `path` is of the wrong kind for a checkpoint such as `like`."""
    if path.is_symlink() and path.exists() and path.resolve().name != path.name:
        raise FileExistsError(
            f"{path} is a link to {path.resolve()}, which would be overwritten under its own name; expected "
            "another path. To replace that checkpoint, pass path.resolve()."
        )
    path = located(path)
    if path.exists() and path.is_dir() != _is_folder(like):
        other_kind, expected = ("file", "folder") if _is_folder(like) else ("folder", "file")
        raise FileExistsError(f"{path} is a {other_kind}; expected the path of a {expected}, as like is one.")
    if not _is_folder(like) and path.suffix == ".safetensors":
        raise ValueError(
            f"{path} has the name of a safetensors file, which cannot hold an optimizer's state dict; "
            "expected another ending, such as '.pt'."
        )


def check_target_folder(path: Path, like: Storage) -> None:
    """Raises if saving would lose anything but an older checkpoint, or could not be read back.

    Which files are the run's depends on the module and on `ignore=`, so `like` must have got those.
    """
    path = located(path)
    if not path.is_dir():
        return
    if (kind := storage_of(path)) is type(like):
        others = list(like.strangers_in(path))
    else:
        # An exported model, or another tool's checkpoint, may have files of the same names.
        others = [each.name for each in path.iterdir() if kind is not None or like.owns(each.name)]
        if kind is not None:  # the files that like lacks are those that make it another tool's
            others = [name for name in others if not (like.path / name).exists()] or others
        others += [each.name for each in checkpoints_in(path)]
    if others:
        raise FileExistsError(
            f"{path} holds other things than a checkpoint such as like, which could be lost or mistaken for "
            f"it: {listing(sorted(set(others)))}. Name a new folder, such as 'checkpoint-100' inside it."
        )


def save(path: Path, like: Storage) -> None:
    """Writes the content of `like` to `path`, in its format."""
    old = located(path)
    is_in_place = like.location is not None and like.path.resolve() == old.resolve()
    if not is_in_place and _may_hold_accountant(old):
        check_keeps_budget(open_checkpoint(old, mapped=True).content, like.content, str(path))
    if not _is_folder(like):
        return replace_file(path, like.write)
    owned = [each.name for each in old.iterdir() if like.owns(each.name)] if old.exists() else []
    if is_in_place:
        return update_folder(path, like.write, [name for name in owned if like.rewrites(name)])
    return update_folder(path, functools.partial(_write_and_copy, like, path), owned)


def _write_and_copy(like: Storage, target: Path, new: Path) -> None:
    """Fills `new` with the run's state, and with the rest of `like`, for a save to `target`.

    What the user already has in the target stays, even if `like` has something of that name.
    """
    like.write(new)
    own_folders = {path.parent.relative_to(new) for path in new.rglob("*") if path.is_file()}
    root, old = like.path.resolve(), located(target).resolve()
    pending = [path for path in root.iterdir() if not like.rewrites(path.name)]
    while pending:
        source = pending.pop()
        name = source.relative_to(root)
        if source == old or source.name.startswith(SCRATCH) or (new / name).is_file():
            continue
        is_tools = like.owns(name.name) and name.parent in own_folders
        is_taken = os.path.lexists(old / name) and not is_tools
        # The owner may write to each copy, so that the tool can save over a copy of a read-only checkpoint.
        if name in own_folders or (_is_real_folder(source) and (not is_taken or _takes_files(old / name))):
            (new / name).mkdir(stat.S_IMODE(source.stat().st_mode) | stat.S_IRWXU, exist_ok=True)
            pending += source.iterdir()
        elif is_taken:
            continue
        elif source.is_symlink() and (text := _link_text(source, root, target.resolve())):
            (new / name).symlink_to(text, target_is_directory=source.is_dir())
        elif source.is_file():
            shutil.copyfile(source, new / name)
            (new / name).chmod(stat.S_IMODE(source.stat().st_mode) | stat.S_IWUSR)


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _takes_files(path: Path) -> bool:
    return _is_real_folder(path) and bool(path.stat().st_mode & stat.S_IWUSR)


def _link_text(link: Path, root: Path, target: Path) -> str | None:
    """Where a link in the folder `root` is to lead in `target`, or `None` if its content is to be copied.

    A link within the checkpoint leads within the new one, and so never to old weights. A file elsewhere is
    copied, since that is how Hugging Face's cache keeps a folder. A folder elsewhere may be a whole data set.
    """
    text = link.readlink()
    end = link.parent / text
    end = Path(os.path.normpath(end.parent.resolve() / end.name))
    if end.is_relative_to(root):
        return os.path.relpath(end, link.parent)
    if link.is_file():
        return None
    return str(text) if text.is_absolute() else os.path.relpath(end, target / link.parent.relative_to(root))


def _may_hold_accountant(path: Path) -> bool:
    """Looks at a checkpoint's keys alone, so that replacing a plain one does not cost a reading of it."""
    keys = b""
    for file in [*path.glob(".metadata"), *path.glob("custom_checkpoint_*.pkl")] if path.is_dir() else [path]:
        if file.name == ".metadata":
            keys += file.read_bytes()
        elif zipfile.is_zipfile(file):
            with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
                keys += b"".join(
                    archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")
                )
    return b"mechanism" in keys and b"history" in keys
