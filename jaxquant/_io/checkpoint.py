"""`Checkpoint`, and the record that a reader gives for each tensor."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._io.deferred import Deferred
from jaxquant._io.placement import place
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme


class Entry(NamedTuple):
    """One tensor of a checkpoint. All but its values is known from the file's header."""

    shape: Shape
    dtype: np.dtype  # For a QArray, the float type that it stands for.
    scheme: Scheme | None  # None for a plain array.
    nbytes: int  # Once it is loaded.
    # An array, or a QArray whose leaves are on the host. They may be views of a mapped file.
    read: Callable[[], QArray | np.ndarray]
    # The same with leaves that can be read in part, if the reader has such.
    deferred: QArray | Deferred | None = None


def entry_for(tensor: QArray | Deferred) -> Entry:
    """The entry of a tensor whose leaves are all `Deferred`."""
    return Entry(
        tensor.shape,
        tensor.dtype,
        tensor.scheme if isinstance(tensor, QArray) else None,
        sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tensor)),
        lambda: jax.tree.map(Deferred.part, tensor),
        tensor,
    )


class Checkpoint(Mapping[str, Any]):
    """A read-only mapping from names to `QArray`s and arrays, which `load_checkpoint` returns.

    It holds no values: each lookup reads the tensor from its file. `dict(checkpoint)` reads them
    all, and is a pytree.

    Attributes:
      metadata: What the files say of the model: its config.json, or a GGUF or ONNX file's keys.
    """

    def __init__(
        self,
        entries: Mapping[str, Entry],
        metadata: dict[str, Any],
        shardings: Mapping[str, jax.sharding.Sharding | None] | None = None,
    ) -> None:
        self._entries = dict(entries)
        self._shardings = shardings or {}
        self.metadata = metadata

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        tensor = entry.read() if entry.deferred is None else entry.deferred
        return place(name, tensor, self._shardings.get(name))

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    # Those of a Mapping would read everything, only to fail at comparing arrays.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        entries = self._entries.values()
        quantized = sum(entry.scheme is not None for entry in entries)
        nbytes = sum(entry.nbytes for entry in entries)
        return f"Checkpoint({len(self)} tensors, {quantized} quantized, {nbytes:,} bytes)"
