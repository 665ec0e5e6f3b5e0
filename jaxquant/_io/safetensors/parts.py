"""The tensors of a safetensors file, from which each reader takes the parts of its weights."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxquant._io import streams
from jaxquant._io.deferred import Deferred, Place, Stored, version_of
from jaxquant._io.native.stream import TENSOR_DTYPES
from jaxquant._io.text import parse_json, shown
from jaxquant._io.weights import groups_of, sorted_by_group
from jaxquant._types.groups import Shape
from jaxquant._types.names import DTYPES
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme

DTYPE_CODES = {
    **{code: DTYPES[name] for name, code in TENSOR_DTYPES.items()},
    "C64": np.dtype("complex64"),
    "F8_E4M3": DTYPES["float8_e4m3fn"],
    "F8_E4M3FNUZ": DTYPES["float8_e4m3fnuz"],
    "F8_E5M2": DTYPES["float8_e5m2"],
    "F8_E5M2FNUZ": DTYPES["float8_e5m2fnuz"],
    "F8_E8M0": DTYPES["float8_e8m0fnu"],
}
FLOATS = ("float32", "float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
# The names and values of a model's quantized weights.
Weights = Iterator[tuple[str, QArray]]


def open_tensors(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The file's tensors, none of which is read yet, and its metadata.

    The package checks the header. It cannot give NumPy 8-bit floats, so the bytes are read here.
    """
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
        tensors[name] = place.tensor(tuple(record["shape"]), DTYPE_CODES[record["dtype"]])
    return tensors, metadata


class Parts(dict[str, Stored]):
    """The tensors that no weight has taken yet."""

    def stems(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self if name.endswith(suffix)]

    def weights_of(self, *dtypes: str) -> list[str]:
        return [
            name for name in self if name.endswith(".weight") and self[name].dtype.name in dtypes
        ]

    def take(
        self, name: str, dtypes: tuple[str, ...], shape: Shape | None = None, why: str = ""
    ) -> Stored:
        """Removes a tensor. It must have `shape`, for the reason `why`, or else be matrices."""
        if name not in self:
            raise ValueError(f"The checkpoint lacks the tensor {name!r}.")
        tensor = self.pop(name)
        if tensor.dtype.name not in dtypes:
            raise ValueError(
                f"The tensor {name!r} holds {tensor.dtype}, but its method of quantization "
                f"stores {' or '.join(dtypes)} there."
            )
        if shape is None:
            if tensor.ndim < 2 or 0 in tensor.shape:
                raise ValueError(f"The tensor {name!r} has shape {tensor.shape}, so is no matrix.")
            return tensor
        # Tools disagree on whether axes of length 1 are kept.
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(
                f"The tensor {name!r} has shape {tensor.shape}, but {why} needs {shape}."
            )
        return tensor.viewed(tensor.dtype, shape)

    def take_groups(
        self, name: str, dtypes: tuple[str, ...], scheme: Scheme, shape: Shape
    ) -> Stored:
        """Removes a tensor that has a value for each group of a weight."""
        return self.take(name, dtypes, groups_of(scheme, shape), described(scheme, shape))


def described(scheme: Scheme, shape: Shape) -> str:
    return f"a weight of shape {shape} under the config's {scheme}"


def sources_of(parts: Parts, name: str, length: int, size: int) -> np.ndarray | None:
    """The order of the columns by the tensor `name`, which may give each its group."""
    if name not in parts:
        return None
    why = f"a weight with {length} inputs"
    groups = parts.take(name, ("int32", "int64"), (length,), why).part()
    # compressed-tensors leaves -1 where no order was chosen.
    return None if (groups == -1).all() else sorted_by_group(name, groups, size)


def zero_points(words: Deferred, outputs: int, bits: int) -> Deferred:
    """As (outputs, groups), from a stream along the outputs for each group."""
    return words.converted(
        lambda rows: streams.unpack(rows, bits, outputs),
        words.shape[-1],
        outputs,
        dtype=np.uint8,
    ).transposed()
