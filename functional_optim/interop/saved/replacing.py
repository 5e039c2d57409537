"""Replacing a file, or some files of a folder, so that a kill at any point leaves all old or all new."""

import contextlib
import ctypes
import errno
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

SCRATCH = ".unfinished-"
_DISPLACED = "displaced"
_CURRENT_FOLDER, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE


def located(path: Path) -> Path:
    """`path`, or where its folder lies if a save was killed between the two renames of `_swap`."""
    real = path.resolve()
    if real.exists() or not real.parent.is_dir():
        return path
    for scratch in real.parent.iterdir():
        if scratch.name.startswith(SCRATCH) and (scratch / _DISPLACED / real.name).is_dir():
            return scratch / _DISPLACED / real.name
    return path


def replace_file(target: Path, write: Callable[[Path], None]) -> None:
    """Calls `write` with a path beside `target`, and then renames that."""
    with _scratch_beside(target) as (target, scratch):
        new = scratch / target.name
        write(new)
        if target.exists():
            shutil.copymode(target, new)
        _flush(new)
        new.replace(target)


def update_folder(target: Path, write: Callable[[Path], None], obsolete: Collection[str]) -> None:
    """Calls `write` with an empty folder, puts those files into `target`, and removes `obsolete` from it.

    No call changes several files at once. So the changes are first made in a stand-in, a tree of hard links
    to the target's files, which then swaps names with it. Out of sight, the real folder gets the same
    changes, and they swap back. All else in it is then what it was, also for a process that has it open.
    """
    with _scratch_beside(target) as (target, scratch):
        new, stand_in = scratch / "new", scratch / "stand-in"
        new.mkdir()
        write(new)
        for path in (*new.rglob("*"), new):
            _flush(path)
        if (displaced := located(target)) != target:
            displaced.rename(target)
        if not target.exists():
            new.rename(target)
            return
        shutil.copytree(target, stand_in, symlinks=True, copy_function=_link)
        for _ in range(2):
            _apply(new, obsolete, stand_in)
            _swap(stand_in, target)
        _move_additions(stand_in, target)


@contextlib.contextmanager
def _scratch_beside(given: Path) -> Iterator[tuple[Path, Path]]:
    """Yields the real path and a temporary folder beside it. Any error gets the path and the cause."""
    target, scratch = given.resolve(), None
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=SCRATCH, dir=target.parent))
        yield target, scratch
        _flush(target.parent)
    except Exception as error:
        cause = _system_error(error) or error
        message = f"{given} could not be written, and any checkpoint that it holds is whole: {cause}"
        number = getattr(cause, "errno", None)
        raise (OSError(number, message) if number else OSError(message)) from error
    finally:
        if scratch is not None:
            holds_only_copy = not target.exists() and (scratch / _DISPLACED / target.name).exists()
            if not holds_only_copy:
                _remove(scratch)


def _remove(scratch: Path) -> None:
    """The stand-in has the modes of the user's folders, and a read-only one cannot be emptied."""
    with contextlib.suppress(OSError):
        for folder, _, _ in os.walk(scratch):
            os.chmod(folder, stat.S_IRWXU)
    shutil.rmtree(scratch, ignore_errors=True)


def _system_error(error: BaseException | None) -> OSError | None:
    """torch's writer hides the system's error behind one of its own, which it raises when it closes."""
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def _apply(new: Path, obsolete: Collection[str], folder: Path) -> None:
    for name in obsolete:
        if (new / name).exists():  # it is replaced below, and hands on its permissions
            continue
        if (folder / name).is_dir() and not (folder / name).is_symlink():
            shutil.rmtree(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
    for source in sorted(new.rglob("*")):  # a folder comes before what it holds
        path = folder / source.relative_to(new)
        if source.is_symlink():
            path.unlink(missing_ok=True)
            path.symlink_to(source.readlink())
            continue
        if source.is_dir():
            if path.is_symlink():
                raise OSError(f"{path.name!r} is a link to another folder, which would be changed too")
            path.mkdir(source.stat().st_mode, exist_ok=True)
            continue
        if path.exists():
            shutil.copymode(path, source)
        path.unlink(missing_ok=True)  # writing into it would also change its other links
        _link(source, path)
        _flush(path)
    _flush(folder)


def _move_additions(stand_in: Path, target: Path) -> None:
    """Keeps what another thread or process, such as a logger, has made while the stand-in had the name."""
    for source in stand_in.iterdir():
        path = target / source.name
        if not os.path.lexists(path):
            source.rename(path)
        elif all(each.is_dir() and not each.is_symlink() for each in (source, path)):
            _move_additions(source, path)


def _link(source: str | Path, path: str | Path) -> None:
    try:
        os.link(source, path)
    except OSError:  # FAT and the mounts of object stores have no hard links
        shutil.copy2(source, path)


def _swap(other: Path, target: Path) -> None:
    """Gives two folders each other's names."""
    if _exchange(other, target):
        return
    displaced = other.parent / _DISPLACED / target.name
    displaced.parent.mkdir(exist_ok=True)
    try:
        target.rename(displaced)
        other.rename(target)
    except BaseException:
        if not target.exists():
            displaced.rename(target)
        raise
    displaced.rename(other)


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two names in one step, if the system can. Python has no call for it, and NFS cannot do it."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None, use_errno=True), "renameat2"):
        return False
    if libc.renameat2(_CURRENT_FOLDER, bytes(one), _CURRENT_FOLDER, bytes(other), _EXCHANGE) == 0:
        return True
    if (number := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(number, os.strerror(number))


def _flush(path: Path) -> None:
    if path.is_symlink() or (os.name != "posix" and path.is_dir()):
        return
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
