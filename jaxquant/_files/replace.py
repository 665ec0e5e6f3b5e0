"""Replaces a file all at once, or not at all."""

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxquant._types.suspect import warn

_OPEN_FILES = Path("/proc/self/fd")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` if the block ends well."""
    _check_replaceable(path)
    # Write through a symbolic link, as `open` would.
    target = path.resolve()
    # Beside the target, since a rename is atomic only within one file system.
    draft = target.with_name(f"{target.name[:50]}.{secrets.token_hex(4)}.partial")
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


def _check_replaceable(path: Path) -> None:
    """A rename asks only the folder for leave, and so would destroy any of these."""
    subject = f"`path` is {str(path)!r}"
    if not path.exists():
        if not path.resolve().parent.is_dir():
            raise FileNotFoundError(f"{subject}, whose folder does not exist.")
    elif path.is_dir():
        raise IsADirectoryError(f"{subject}, which is a folder.")
    elif not path.is_file():
        raise OSError(f"{subject}, which is a pipe, a socket or a device, and not a file.")
    # `os.access` alone lets root write anything.
    elif not os.access(path, os.W_OK) or "w" not in stat.filemode(path.stat().st_mode):
        raise PermissionError(f"{subject}, which is read-only.")


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that vanishes if the process is killed. Most file systems of Linux have them."""
    if hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir():
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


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
