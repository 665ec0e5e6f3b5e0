"""The constants of an ONNX model, which lie in its file or in others beside it."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxquant._io.deferred import Place, version_of
from jaxquant._io.streams import pack, unpack
from jaxquant._types.groups import Shape
from jaxquant._types.names import DTYPE_FORMATS


class Constant(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype
    # Values under 8 bits form one stream, in which a row may start within a byte.
    read_bytes: Callable[[], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        format = DTYPE_FORMATS.get(self.dtype)
        return format.bits if format else 8 * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return -(-self.size * self.bits // 8)

    def values(self) -> np.ndarray:
        data = self.read_bytes()
        if self.bits < 8:
            data = unpack(data[None], self.bits, self.size)
        return data.view(self.dtype).reshape(self.shape)


def constant_of(name: str, tensor: Any, model: Path) -> Constant:
    """For a `TensorProto`, once it is certain that it has the bytes that its shape declares."""
    from onnx import helper, numpy_helper

    try:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
    except KeyError:
        raise ValueError(f"The tensor {name!r} has the unknown type {tensor.data_type}.") from None
    constant = Constant(name, tuple(tensor.dims), dtype, lambda: _bytes(tensor.raw_data))
    if min(constant.shape, default=0) < 0:
        raise ValueError(f"The tensor {name!r} has the shape {constant.shape}.")
    if tensor.data_location == tensor.EXTERNAL:
        fields = {field.key: field.value for field in tensor.external_data}
        place = _external_place(name, fields, model, constant.nbytes)
        return constant._replace(read_bytes=place.tensor((constant.nbytes,), np.uint8).part)
    if tensor.HasField("raw_data"):
        _check_size(name, len(tensor.raw_data), constant.nbytes)
        return constant
    # A list of numbers, each of which is a value or a byte of them.
    count = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
    _check_size(name, min(count * dtype.itemsize, constant.nbytes), constant.nbytes)

    def read_list() -> np.ndarray:
        data = _bytes(numpy_helper.to_array(tensor).tobytes())
        return pack(data[None], constant.bits)[0] if constant.bits < 8 else data

    return constant._replace(read_bytes=read_list)


def _bytes(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)


def _check_size(name: str, size: int, needed: int) -> None:
    if size != needed:
        raise ValueError(f"The tensor {name!r} has {size:,} bytes, but its shape needs {needed:,}.")


def _external_place(name: str, fields: dict[str, str], model: Path, size: int) -> Place:
    location = fields.get("location", "")
    path = (model.parent / location).resolve()
    # In the Hub's cache, the model and its data are both links into another folder.
    is_within = path.is_relative_to(model.parent.resolve()) or path.parent == model.resolve().parent
    if os.path.isabs(location) or ".." in Path(location).parts or not is_within:
        raise ValueError(
            f"The tensor {name!r} lies in {location!r}, but only files within the model's folder "
            f"are read."
        )
    if not path.is_file():
        raise FileNotFoundError(
            f"{str(model)!r} lacks the file {location!r}, which holds {name!r}."
        )
    offset, length = fields.get("offset", "0"), fields.get("length", str(size))
    if not (offset.isdecimal() and length.isdecimal()):
        raise ValueError(f"The tensor {name!r} has the offset {offset!r} and length {length!r}.")
    _check_size(name, int(length), size)
    status = path.stat()
    if (end := int(offset) + size) > status.st_size:
        raise ValueError(
            f"{location!r} is truncated. The tensor {name!r} ends at byte {end:,}, but the file "
            f"has {status.st_size:,}."
        )
    return Place(path, version_of(status), int(offset))
