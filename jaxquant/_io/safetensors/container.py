"""The tensors of a safetensors file, as places in it.

The package checks the header. It cannot give NumPy 8-bit floats, so the bytes are read here.
"""

import dataclasses
import math
import os
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from jaxquant._io.deferred import Deferred
from jaxquant._io.native.stream import TENSOR_DTYPES
from jaxquant._io.place import Place, version_of
from jaxquant._io.text import parse_json, shown
from jaxquant._types.groups import Shape
from jaxquant._types.names import DTYPES

DTYPE_CODES = {
    **{code: DTYPES[name] for name, code in TENSOR_DTYPES.items()},
    "C64": np.dtype("complex64"),
    "F8_E4M3": DTYPES["float8_e4m3fn"],
    "F8_E4M3FNUZ": DTYPES["float8_e4m3fnuz"],
    "F8_E5M2": DTYPES["float8_e5m2"],
    "F8_E5M2FNUZ": DTYPES["float8_e5m2fnuz"],
    "F8_E8M0": DTYPES["float8_e8m0fnu"],
}


@dataclasses.dataclass(frozen=True)
class Stored(Deferred):
    """A tensor as it lies in its file."""

    place: Place

    def viewed(self, dtype: DTypeLike, shape: Shape | None = None) -> "Stored":
        """The same bytes, by default with only the last axis changed."""
        dtype = np.dtype(dtype)
        if shape is None:
            shape = (*self.shape[:-1], self.shape[-1] * self.dtype.itemsize // dtype.itemsize)
        assert math.prod(shape) * dtype.itemsize == math.prod(self.shape) * self.dtype.itemsize
        return _stored(self.place, shape, dtype)


def open_tensors(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The file's tensors, none of which is read yet, and its metadata."""
    from safetensors import SafetensorError, safe_open

    with path.open("rb") as file:
        version = version_of(os.fstat(file.fileno()))
        try:
            # It refuses a tensor whose shape disagrees with its bytes, or which overruns the file.
            with safe_open(path, framework="numpy"):
                length = int.from_bytes(file.read(8), "little")
        except SafetensorError as error:
            is_pointer = file.read(24) == b"version https://git-lfs."
            cause = "is a Git LFS pointer" if is_pointer else "is truncated"
            # The FNUZ types, for instance, came with safetensors 0.8.
            if "unknown variant" in str(error):
                cause = "has a type that needs a newer safetensors"
            raise ValueError(f"{str(path)!r} {cause}, or is no safetensors file: {error}") from None
        header = parse_json(file.read(length), f"The header of {str(path)!r}")
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, record in header.items():
        if record["dtype"] not in DTYPE_CODES:
            raise ValueError(
                f"The tensor {shown(name)} of {str(path)!r} has the type {record['dtype']}, but "
                f"only {', '.join(DTYPE_CODES)} can be read."
            )
        place = Place(path, version, 8 + length + record["data_offsets"][0])
        tensors[name] = _stored(place, tuple(record["shape"]), DTYPE_CODES[record["dtype"]])
    return tensors, metadata


def _stored(place: Place, shape: Shape, dtype: np.dtype) -> Stored:
    return Stored(shape, dtype, lambda window: place.read(shape, dtype, window), place)
