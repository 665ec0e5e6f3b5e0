"""The tensors of a safetensors file, from which each reader takes the parts of its weights."""

import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxquant._io import streams
from jaxquant._io.deferred import Deferred, Place, computed, version_of
from jaxquant._io.native.stream import TENSOR_DTYPES
from jaxquant._io.text import parse_json, shown
from jaxquant._types.formats import data_dtype, storage_bits
from jaxquant._types.groups import Shape, align_extents, group_shape
from jaxquant._types.layout import layout_for
from jaxquant._types.names import DTYPES
from jaxquant._types.permuted import with_sources
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, extents_of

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


def groups_of(scheme: Scheme, shape: Shape) -> Shape:
    return group_shape(shape, align_extents(extents_of(scheme, len(shape)), len(shape)))


def described(scheme: Scheme, shape: Shape) -> str:
    return f"a weight of shape {shape} under the config's {scheme}"


def in_groups(format: Any, size: int, shape: Shape, **options: Any) -> Scheme:
    """Groups of `size` inputs. One that spans its row is spelled as a scale for each row."""
    if size >= shape[-1]:
        return Scheme(format, axis=tuple(range(-len(shape), -1)), **options)
    return Scheme(format, block_size=size, **options)


def qarray(
    scheme: Scheme,
    shape: Shape,
    dtype: np.dtype,
    data: Any,
    scale: Any,
    zero_point: Any = None,
    tensor_scale: Any = None,
    sources: np.ndarray | None = None,
) -> QArray:
    """A `QArray` of `Deferred` leaves. Its scheme takes the type of `scale`."""
    layout = layout_for(dataclasses.replace(scheme, scale_dtype=scale.dtype), shape, dtype)
    q = QArray(data, scale, zero_point, tensor_scale, layout)
    if sources is None:
        return q
    leaf: Any = computed((*[1] * (len(shape) - 1), len(sources)), np.int32, sources.copy)
    return with_sources(q, leaf)


def sources_of(parts: Parts, name: str, length: int, size: int) -> np.ndarray | None:
    """The columns sorted by the group that `name` gives each, or None if they already are."""
    if name not in parts:
        return None
    why = f"a weight with {length} inputs"
    groups = parts.take(name, ("int32", "int64"), (length,), why).part()
    in_order = np.arange(length) // size
    # compressed-tensors leaves -1 where no order was chosen.
    if (groups == in_order).all() or (groups == -1).all():
        return None
    sources = np.argsort(groups, kind="stable")
    if (groups[sources] != in_order).any():
        raise ValueError(
            f"The tensor {name!r} does not put {size} inputs in each group, as the config's "
            f"`group_size` says."
        )
    return sources.astype(np.int32)


def integer_codes(
    stream: Deferred, length: int, scheme: Scheme, sources: np.ndarray | None = None
) -> Deferred:
    """The `data` for rows of unsigned codes, which a signed scheme counts from their middle."""
    format = scheme._code_format
    bits, is_signed = format.bits, getattr(format, "signed", False)
    width, dtype = streams.bytes_for(length, bits), data_dtype(format)
    stream = stream.cropped((*stream.shape[:-1], width))
    if sources is not None:
        stream = stream.converted(streams.ColumnOrder(sources, bits), width)
    if storage_bits(format) > bits:
        middle = is_signed << (bits - 1)
        return stream.converted(
            lambda rows: streams.unpack(rows, bits, length) - middle,
            width,
            length,
            dtype=dtype,
        )
    if not is_signed:
        return stream
    # Whole rows, where they end within a tile, so that the padding stays zero.
    count, size = streams.tile_of(bits)
    top = streams.top_bits(length, bits)
    return stream.converted(
        lambda rows: np.bitwise_xor(rows, top[:, : rows.shape[1]], out=rows).view(dtype),
        width if length % count else size,
        dtype=dtype,
    )


def zero_points(words: Deferred, outputs: int, bits: int) -> Deferred:
    """As (outputs, groups), from a stream along the outputs for each group."""
    return words.converted(
        lambda rows: streams.unpack(rows, bits, outputs),
        words.shape[-1],
        outputs,
        dtype=np.uint8,
    ).transposed()
