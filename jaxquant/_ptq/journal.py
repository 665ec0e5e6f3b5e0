"""`resume=`: a folder that keeps finished work, for a later call with the same inputs."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._ptq.shards import gathered
from jaxquant._types.scheme import Scheme

_OURS = re.compile(r"jaxquant-[0-9a-f]{32}-[\w-]+\.progress")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Journal:
    """Its files are named after a digest of the call's inputs. Without a folder it keeps nothing.

    A file has a checksum, a line of JSON, and the bytes of some arrays. Nothing in it is run.
    """

    def __init__(self, folder: Path | None = None, inputs: Iterable[Any] = ()) -> None:
        self._folder = folder
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            self._prefix = f"jaxquant-{_digest(inputs)[:32]}-"

    def put(self, name: str, arrays: Any = None, **notes: Any) -> None:
        if self._folder is None:
            return
        leaves, structure = jax.tree.flatten(arrays)
        parts = [json.dumps(notes).encode() + b"\n", *map(_bytes, leaves)]
        # Under another name first, so that an interruption leaves no part of a file under this one.
        handle, draft = tempfile.mkstemp(".progress", f"{self._prefix}draft", self._folder)
        with open(handle, "wb") as file:
            file.writelines([_checksum(structure, parts), *parts])
        os.replace(draft, self._path(name))

    def get(self, name: str, like: Any = lambda: None) -> tuple[Any, dict[str, Any]] | None:
        """The arrays, like the shapes that `like` returns, and the notes. None if it has none."""
        if self._folder is None or not self._path(name).is_file():
            return None
        with self._path(name).open("rb") as file:
            shapes, structure = jax.tree.flatten(like())
            checksum, notes = file.readline(), file.readline()
            parts = [file.read(x.size * x.dtype.itemsize) for x in shapes]
        if checksum != _checksum(structure, [notes, *parts]):
            return None
        pairs = zip(parts, shapes, strict=True)
        arrays = [jnp.asarray(np.frombuffer(part, x.dtype).reshape(x.shape)) for part, x in pairs]
        return jax.tree.unflatten(structure, arrays), json.loads(notes)

    def remove(self) -> None:
        """Removes our files, of any call, and the folder if it holds nothing else."""
        if self._folder is None:
            return
        for path in self._folder.iterdir():
            if _OURS.fullmatch(path.name) and path.is_file():
                path.unlink()
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _path(self, name: str) -> Path:
        return Path(str(self._folder), f"{self._prefix}{name}.progress")


def check_resume(resume: Any) -> Path | None:
    if resume is None:
        return None
    if not isinstance(resume, str | os.PathLike):
        raise TypeError(f"`resume` must be None or the path of a folder, but is {resume!r}.")
    folder = Path(resume).expanduser()
    if not os.fspath(resume).strip() or (folder.exists() and not folder.is_dir()):
        raise ValueError(f"`resume` must name a folder, but is {os.fspath(resume)!r}.")
    return folder


def _digest(inputs: Iterable[Any]) -> str:
    """They are taken one at a time, as the weights may not fit in memory together."""
    digest = hashlib.sha256()
    for each in inputs:
        leaves, structure = jax.tree.flatten(each, lambda x: isinstance(x, Scheme))
        for leaf in (str(structure), *leaves):
            if isinstance(leaf, Scheme) and callable(leaf.scale_rule):
                raise TypeError(f"`resume` cannot tell if the `scale_rule` of {leaf} has changed.")
            if isinstance(leaf, jax.Array | np.ndarray):
                digest.update(f"{leaf.dtype}{leaf.shape}".encode())
                digest.update(_bytes(leaf))
            else:
                # A long codebook does not print whole.
                table = getattr(leaf._code_format, "values", ()) if isinstance(leaf, Scheme) else ()
                digest.update(_ADDRESS.sub("", f"{leaf!r}{list(table)};").encode())
    return digest.hexdigest()


def _bytes(x: Any) -> Any:
    x = jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    return np.ascontiguousarray(gathered(x)).reshape(-1).view(np.uint8)


def _checksum(structure: Any, parts: Iterable[Any]) -> bytes:
    digest = hashlib.sha256(str(structure).encode())
    for part in parts:
        digest.update(part)
    return f"{digest.hexdigest()}\n".encode()
