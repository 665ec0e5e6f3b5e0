"""Replaces a file or a folder all at once, or not at all."""

import contextlib
import ctypes
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from jaxquant._types.suspect import warn

_OPEN_FILES = Path("/proc/self/fd")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` if the block ends well."""
    _check_replaceable(path)
    # Write through a symbolic link, as `open` would.
    target = path.resolve()
    # Beside the target, since a rename is atomic only within one file system.
    draft = target.with_name(_draft_name(target))
    nameless = _open_nameless(target.parent)
    try:
        with nameless or draft.open("xb") as file:
            handle = _OPEN_FILES / str(file.fileno()) if nameless else draft
            if target.exists():
                _copy_owner(target, handle)
                shutil.copystat(target, handle)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:
                # Without a `dir_fd`, Python before 3.13 links to the link and not to its file.
                os.link(handle, draft, src_dir_fd=file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_in_folder(path: Path, old: Collection[str]) -> Iterator[Path]:
    """A folder to fill. If the block ends well, its entries take the place of `old` in `path`.

    If nothing else is in `path`, the two folders change places in one step. Otherwise, or if the
    system cannot do that, the entries move one by one, and move back after an error.
    """
    _check_folder(path)
    target = path.resolve()
    is_whole = not target.exists() or (set(os.listdir(target)) <= set(old) and _can_move(target))
    draft = (target.parent if is_whole else target) / _draft_name(target)
    new, aside = draft / "new", draft / "old"
    try:
        draft.mkdir(0o700)
        new.mkdir()
        yield new
        _sync(new)
        for name in {*old} & {*os.listdir(new)}:
            if (new / name).is_file() and (target / name).is_file():
                _copy_access(target / name, new / name)
        if not target.exists():
            os.rename(new, target)
        # Entries may have come in the meantime.
        elif not (is_whole and set(os.listdir(target)) <= set(old) and _exchanged(new, target)):
            _move_entries(target, old, new, aside)
    finally:
        # Old entries that could not move back are the only copy.
        if not aside.exists():
            shutil.rmtree(draft, ignore_errors=True)


def _draft_name(target: Path) -> str:
    return f"{target.name[:50]}.{secrets.token_hex(4)}.partial"


def _can_move(folder: Path) -> bool:
    """A shell in the working folder would be left in a deleted one."""
    is_in_use = os.path.ismount(folder) or Path.cwd().is_relative_to(folder)
    return not is_in_use and os.access(folder.parent, os.W_OK)


def _sync(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _exchanged(new: Path, target: Path) -> bool:
    """Most file systems of Linux can swap two names atomically."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    _copy_access(target, new)
    return rename(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0


def _move_entries(target: Path, old: Collection[str], new: Path, aside: Path) -> None:
    """All old entries leave before a new one comes, so that the two never mix."""
    names = sorted(os.listdir(new))
    if taken := [name for name in names if name not in old and os.path.lexists(target / name)]:
        raise FileExistsError(f"{str(target / taken[0])!r} is in the way, and would be lost.")
    moves = [(target / name, aside / name) for name in sorted(old)]
    moves += [(new / name, target / name) for name in names]
    aside.mkdir()
    try:
        for source, destination in moves:
            os.rename(source, destination)
    except BaseException:
        for source, destination in reversed(moves):
            if os.path.lexists(destination) and not os.path.lexists(source):
                os.rename(destination, source)
        aside.rmdir()
        raise
    aside.rename(aside.with_name("replaced"))


def _check_folder(path: Path) -> None:
    subject = f"`path` is {str(path)!r}"
    if not path.exists():
        _check_replaceable(path)
    elif not path.is_dir():
        raise NotADirectoryError(f"{subject}, which is a file, but this format needs a folder.")
    elif is_read_only(path):
        raise PermissionError(f"{subject}, which is read-only.")


def is_read_only(path: Path) -> bool:
    # `os.access` alone lets root write anything.
    return not os.access(path, os.W_OK) or "w" not in stat.filemode(path.stat().st_mode)


def _check_replaceable(path: Path) -> None:
    """A rename needs only the folder's permission, and so would destroy any of these."""
    subject = f"`path` is {str(path)!r}"
    if not path.exists():
        if not path.resolve().parent.is_dir():
            raise FileNotFoundError(f"{subject}, whose folder does not exist.")
    elif path.is_dir():
        raise IsADirectoryError(f"{subject}, which is a folder.")
    elif not path.is_file():
        raise OSError(f"{subject}, which is a pipe, a socket or a device, and not a file.")
    elif is_read_only(path):
        raise PermissionError(f"{subject}, which is read-only.")


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that vanishes if the process is killed. Most file systems of Linux have them."""
    if hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir():
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _copy_access(source: Path, destination: Path) -> None:
    _copy_owner(source, destination)
    shutil.copymode(source, destination)


def _copy_owner(source: Path, destination: Path) -> None:
    old, new = source.stat(), destination.stat()
    try:
        # The group first, since any of its members may set that.
        if new.st_gid != old.st_gid:
            os.chown(destination, -1, old.st_gid)
        if new.st_uid != old.st_uid:
            os.chown(destination, old.st_uid, -1)
    except OSError as error:
        warn(f"{str(source)!r} cannot keep its owner and group: {error.strerror}.")
