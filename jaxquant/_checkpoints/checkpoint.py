"""`Checkpoint`, and the record that a reader gives for each tensor."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._files.arrays import on_device
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme


class Entry(NamedTuple):
    """One tensor of a checkpoint. All but `read` is known from the file's header."""

    shape: Shape
    dtype: np.dtype  # For a QArray, the float type that it stands for.
    scheme: Scheme | None  # None for a plain array.
    nbytes: int  # Once it is loaded.
    # An array, or a QArray whose leaves are on the host. They may be views of a mapped file.
    read: Callable[[], QArray | np.ndarray]


class Checkpoint(Mapping[str, Any]):
    """A read-only mapping from names to `QArray`s and arrays. `load_checkpoint` makes one."""

    def __init__(self, entries: Mapping[str, Entry], metadata: dict[str, Any]) -> None:
        self._entries = dict(entries)
        self.metadata = metadata

    def __getitem__(self, name: str) -> Any:
        return jax.tree.map(lambda leaf: on_device(np.array(leaf)), self._entries[name].read())

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
