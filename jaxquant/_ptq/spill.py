"""Arrays that wait in memory up to a limit, and beyond it in temporary files."""

import ctypes
import itertools
import pickle
import platform
import tempfile
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any, Self

import jax

_MOST_IN_MEMORY = 1 << 29


class Spill:
    """A context manager that hands out dicts of arrays, which share its limit."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="jaxquant-")
        self._names = itertools.count()
        self._room = _MOST_IN_MEMORY

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def put(self, array: Any) -> Any:
        """The array, or the path that it now lies at."""
        if (size := _size(array)) <= self._room:
            self._room -= size
            return array
        path = Path(self._folder.name, str(next(self._names)))
        # Unlike NumPy's files, a pickle keeps bfloat16 and random keys. Only we can reach it.
        with path.open("wb") as file:
            pickle.dump(array, file, pickle.HIGHEST_PROTOCOL)
        return path

    def drop(self, kept: Any) -> None:
        if isinstance(kept, Path):
            kept.unlink()
        else:
            self._room += _size(kept)


class SpilledDict(MutableMapping[Any, Any]):
    """Each key is set once."""

    def __init__(self, spill: Spill, items: Any = ()) -> None:
        self._spill = spill
        self._kept: dict[Any, Any] = {}
        self.update(items)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(kept := self._kept[key], Path):
            return kept
        with kept.open("rb") as file:
            return pickle.load(file)

    def __setitem__(self, key: Any, array: Any) -> None:
        self._kept[key] = self._spill.put(array)

    def __delitem__(self, key: Any) -> None:
        self._spill.drop(self._kept.pop(key))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)


def return_freed_memory() -> None:
    """glibc keeps the freed blocks that lie between live ones, and these add up to gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _size(array: Any) -> int:
    aval = jax.typeof(array)
    return aval.size * aval.dtype.itemsize
