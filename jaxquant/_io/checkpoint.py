"""`Checkpoint`, and the record that a reader gives for each tensor."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._io.deferred import Deferred
from jaxquant._io.placement import place
from jaxquant._report.tables import Table, printable
from jaxquant._types.groups import Shape
from jaxquant._types.presets import PRESETS
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, spelled


class Entry(NamedTuple):
    """One tensor of a checkpoint. All but its values is known from the file's header."""

    shape: Shape
    dtype: np.dtype  # For a QArray, the float type that it stands for.
    scheme: Scheme | None  # None for a plain array.
    nbytes: int  # Once it is loaded.
    open: Callable[[], Any]  # Gives the array or QArray, whose leaves may still be `Deferred`.
    unreadable_type: str = ""  # The file's name for a type that no QArray holds.

    def read(self) -> Any:
        return jax.tree.map(lambda x: x.part() if isinstance(x, Deferred) else x, self.open())


Entries = dict[str, Entry]


def entry_for(tensor: Any) -> Entry:
    scheme = tensor.scheme if isinstance(tensor, QArray) else None
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(tensor))
    return Entry(tensor.shape, tensor.dtype, scheme, nbytes, lambda: tensor)


def refusing(message: str) -> Callable[[], Any]:
    """The `open` of a tensor that can be listed but not read."""

    def refuse() -> None:
        raise ValueError(message)

    return refuse


class Checkpoint(Mapping[str, Any]):
    """Maps the names of a model's tensors to `QArray`s and arrays, as `load_checkpoint` opened it.

    It is read-only and holds no values: each lookup reads the tensor from its file.
    `dict(checkpoint)` reads them all, and is a pytree.

    Args:
      entries: How to read each tensor, as a reader gives it. Call `load_checkpoint` to get one.
      metadata: What the files say of the model: its config.json, or a GGUF or ONNX file's keys.
        It is kept as the attribute `metadata`.
      shardings: Where each tensor goes, by name.

    Example:
      >>> import tempfile
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     jq.save_checkpoint(f"{folder}/m.gguf", {"w": jnp.ones(2)}, format="gguf")
      ...     checkpoint = jq.load_checkpoint(folder)
      ...     checkpoint, checkpoint["w"].tolist()
      (Checkpoint(1 tensors, 0 quantized, 8 bytes), [1.0, 1.0])
    """

    def __init__(
        self,
        entries: Entries,
        metadata: dict[str, Any],
        shardings: Mapping[str, jax.sharding.Sharding | None] | None = None,
    ) -> None:
        self._entries = entries
        self._shardings = shardings or {}
        self.metadata = metadata

    @property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Gives each tensor's shape and dtype without reading it, as `jax.eval_shape` takes them.

        Returns:
          A dict by name. For a `QArray` it has the floats that its codes stand for.

        Example:
          >>> import tempfile
          >>> with tempfile.TemporaryDirectory() as folder:
          ...     jq.save_checkpoint(f"{folder}/m.gguf", {"w": jnp.ones(2)}, format="gguf")
          ...     jq.load_checkpoint(folder).shapes
          {'w': ShapeDtypeStruct(shape=(2,), dtype=float32)}
        """
        return {name: jax.ShapeDtypeStruct(e.shape, e.dtype) for name, e in self._entries.items()}

    def summary(self, *, tensors: bool = False) -> str:
        """Tabulates the count and size of the tensors in each scheme. No weight is read.

        Args:
          tensors: Whether to list each tensor first, with its shape.

        Returns:
          The table, as text. Sizes are those of the loaded tensors, with their scales.

        Example:
          >>> import tempfile
          >>> weights = {"w": jq.quantize(jnp.ones((4, 32)), "q8_0")}
          >>> with tempfile.TemporaryDirectory() as folder:
          ...     jq.save_checkpoint(f"{folder}/m.gguf", weights, format="gguf")
          ...     print(jq.load_checkpoint(folder).summary())
          scheme  tensors  values  bits  bytes
          q8_0          1     128  8.50    136
          (all)         1     128  8.50    136
        """
        entries, groups = self._entries, defaultdict(list)
        for entry in sorted(entries.values(), key=lambda entry: -entry.nbytes):
            groups[_scheme_name(entry)].append(entry)
        rows = [
            [name, str(len(group)), *_sizes(group)]
            for name, group in [*groups.items(), ("(all)", entries.values())]
        ]
        totals = Table(["scheme", "tensors", "values", "bits", "bytes"], rows, 1, "").text()
        if not tensors:
            return totals
        rows = [
            [printable(name), str(list(entry.shape)), _scheme_name(entry), *_sizes([entry])[1:]]
            for name, entry in entries.items()
        ]
        return Table(["tensor", "shape", "scheme", "bits", "bytes"], rows, 3, f"\n{totals}").text()

    def __getitem__(self, name: str) -> Any:
        return place(name, self._entries[name].open(), self._shardings.get(name))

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


def _scheme_name(entry: Entry) -> str:
    if entry.unreadable_type:
        return f"{entry.unreadable_type} (unreadable)"
    if entry.scheme is None:
        return entry.dtype.name
    call = spelled(entry.scheme, len(entry.shape))
    return next((name for name in PRESETS if call == f"Scheme({name!r})"), call)


def _sizes(entries: Collection[Entry]) -> list[str]:
    """The count of values, the bits of each, and the bytes of all."""
    count = sum(math.prod(entry.shape) for entry in entries)
    nbytes = sum(entry.nbytes for entry in entries)
    return [f"{count:,}", f"{8 * nbytes / count:.2f}" if count else "-", f"{nbytes:,}"]
