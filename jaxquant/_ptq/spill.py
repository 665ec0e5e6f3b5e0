"""Arrays that wait in memory up to a limit, and beyond it in temporary files."""

import ctypes
import itertools
import pickle
import platform
import tempfile
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax

from jaxquant._ptq.shards import sharding_of, without_mesh
from jaxquant._types.groups import Shape

_MOST_IN_MEMORY = 1 << 29


class _Spilled(NamedTuple):
    path: Path
    shape: Shape
    sharding: jax.NamedSharding | None  # With one, the file holds this process's shards.

    @without_mesh()
    def read(self) -> Any:
        with self.path.open("rb") as file:
            stored = pickle.load(file)
        if self.sharding is None:
            return stored
        shards = jax.device_put(
            stored, [*self.sharding.addressable_devices_indices_map(self.shape)]
        )
        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, shards)


class Spill:
    """A context manager that hands out dicts of arrays, which share its limit.

    What its user holds beside them, the bytes `taken`, counts towards that limit.
    """

    def __init__(self, taken: int = 0) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="jaxquant-")
        self._names = itertools.count()
        self._room = max(_MOST_IN_MEMORY - taken, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def put(self, array: Any) -> Any:
        """The array, or where it lies."""
        jax.block_until_ready(array)  # Or the weights of many stages would wait in the queue.
        if (size := _size(array)) <= self._room:
            self._room -= size
            return array
        path = Path(self._folder.name, str(next(self._names)))
        # Unlike NumPy's files, a pickle keeps bfloat16 and random keys. Only we can reach it.
        sharding = sharding_of(array)
        stored = [shard.data for shard in array.addressable_shards] if sharding else array
        with path.open("wb") as file:
            pickle.dump(stored, file, pickle.HIGHEST_PROTOCOL)
        return _Spilled(path, array.shape, sharding)

    def drop(self, kept: Any) -> None:
        if isinstance(kept, _Spilled):
            kept.path.unlink()
        else:
            self._room += _size(kept)


class SpilledDict(MutableMapping[Any, Any]):
    """Each key is set once."""

    def __init__(self, spill: Spill, items: Any = ()) -> None:
        self._spill = spill
        self._kept: dict[Any, Any] = {}
        self.update(items)

    def __getitem__(self, key: Any) -> Any:
        kept = self._kept[key]
        return kept.read() if isinstance(kept, _Spilled) else kept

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
