"""A `QArray` as the tensors of compressed-tensors, in the layouts that its reader describes."""

from typing import Any, NamedTuple

import numpy as np

from jaxquant._io import streams
from jaxquant._io.weights import group_extents
from jaxquant._types.formats import IntFormat, storage_bits
from jaxquant._types.groups import Shape, group_shape
from jaxquant._types.names import CODE_FORMATS, DTYPES, VALUE_DTYPES
from jaxquant._types.qarray import QArray, checked_shape
from jaxquant._types.scheme import E8M0, Scheme, extents_of, named_axes

_FP4, _FP8 = CODE_FORMATS["float4_e2m1fn"], CODE_FORMATS["float8_e4m3fn"]
_E4M3 = DTYPES["float8_e4m3fn"]
# By the codes, the type of the scales, and the size of a group.
_BYTE_SCALES = {
    (_FP4, _E4M3, 16): "nvfp4-pack-quantized",
    (_FP4, E8M0, 32): "mxfp4-pack-quantized",
    (_FP8, E8M0, 32): "mxfp8-quantized",
}


class Compressed(NamedTuple):
    tensors: dict[str, np.ndarray]  # By what each adds to the weight's name.
    format: str
    arguments: dict[str, Any]  # `weights` in the config's group.


def compress(name: str, q: QArray) -> Compressed:
    checked_shape(q)
    if obstacle := _obstacle(name, q):
        raise ValueError(
            f"compressed-tensors cannot hold {name!r}, a {q}: {obstacle}. It holds (out, in) "
            f"matrices of integers of 2 to 8 bits or of float8_e4m3fn, with one float scale for "
            f"the tensor, a row, a group or a tile, and 'mxfp4', 'mxfp8' and "
            f"Scheme('nvfp4', divide_by_tensor_scale=True)."
        )
    format, extents, params = q._layout.format, group_extents(q), q.params
    groups = group_shape(q.shape, extents)
    scale = np.broadcast_to(np.asarray(params.scale), groups)
    arguments = {
        "num_bits": format.bits,
        "symmetric": True,
        **_strategy(q.scheme, q.shape, extents),
    }
    if arguments["strategy"] == "tensor":
        scale = scale.reshape(1)
    if isinstance(format, IntFormat):
        tensors = {"_scale": scale, **_integers(q, format, arguments["strategy"], groups)}
        arguments |= {"type": "int", "symmetric": "_zero_point" not in tensors}
        return Compressed(tensors, "pack-quantized", arguments)

    arguments["type"] = "float"
    tensors = {"_packed": _stream(q)} if format == _FP4 else {"": _stream(q).view(_E4M3)}
    tensors["_scale"] = scale.view(np.uint8) if scale.dtype == E8M0 else scale
    if scale.dtype.itemsize == 1:
        arguments["scale_dtype"] = f"torch.{tensors['_scale'].dtype}"
    if scale.dtype == _E4M3:
        arguments["strategy"] = "tensor_group"
        divisor = 1 if q.tensor_scale is None else q.tensor_scale
        tensors["_global_scale"] = np.asarray(divisor, np.float32).reshape(1)
    layout = _BYTE_SCALES.get((format, scale.dtype, extents[1]), "float-quantized")
    return Compressed(tensors, layout, arguments)


def layout_of(scheme: Scheme, shape: Shape) -> str:
    """Matrices share a group of the config if this is the same for them. It needs no values."""
    extents = zip(extents_of(scheme, 2), shape, strict=True)
    rows, columns = (min(extent or length, length) for extent, length in extents)
    has_byte_scales = np.dtype(scheme.scale_dtype).itemsize == 1
    strategy = _strategy(scheme, shape, (rows, columns))
    return str((scheme._bare_format, scheme.symmetric, has_byte_scales, strategy))


def _obstacle(name: str, q: QArray) -> str | None:
    format, scheme = q._layout.format, q.scheme
    is_integer = isinstance(format, IntFormat) and format.bits <= 8
    if q.ndim != 2 or not q.size:
        return "it is no matrix"
    if not name.endswith(".weight"):
        return "its name must be that of a module, and '.weight'"
    if q._input.transform:
        return f"its columns are {q._input.transform}"
    if not is_integer and format not in (_FP4, _FP8):
        return "the format has no such codes"
    if scheme.offset or isinstance(q.scale, QArray):
        return "the format has no float offsets and no quantized scales"
    rows, columns = group_extents(q)
    if rows == 1 and q.shape[1] % columns:
        return f"groups of {columns} do not divide its {q.shape[1]} inputs"
    has_byte_scales = rows == 1 and (format, q.scale.dtype, columns) in _BYTE_SCALES
    if not has_byte_scales and (format == _FP4 or q.scale.dtype not in VALUE_DTYPES):
        return "the format has no such scales for these codes"
    if q.tensor_scale is not None and not (
        scheme.divide_by_tensor_scale and q.tensor_scale.size == 1
    ):
        return "the format divides by one tensor scale, and a reciprocal would change the values"
    if isinstance(format, IntFormat) and q.zero_point is not None:
        zeros, middle = np.asarray(q.zero_point), format.signed << (format.bits - 1)
        if int(zeros.min()) < -middle or int(zeros.max()) + middle >> format.bits:
            return "a zero point lies outside the codes' range"
    return None


def _strategy(scheme: Scheme, shape: Shape, extents: Shape) -> dict[str, Any]:
    rows, columns = extents
    if not named_axes(scheme, 2):
        return {"strategy": "tensor"}
    # Runtimes have kernels for the sizes that were asked for, even where one block covers an axis.
    if isinstance(scheme.block_size, tuple) and all(
        min(block, length) == extent
        for block, length, extent in zip(scheme.block_size, shape, extents, strict=True)
    ):
        return {"strategy": "block", "block_structure": list(scheme.block_size)}
    if rows == 1 and (columns < shape[1] or scheme.block_size == columns):
        return {"strategy": "group", "group_size": columns}
    if columns == shape[1] and rows in (1, shape[0]):
        return {"strategy": "channel" if rows == 1 else "tensor"}
    return {"strategy": "block", "block_structure": list(extents)}


def _integers(
    q: QArray, format: IntFormat, strategy: str, groups: tuple[int, ...]
) -> dict[str, np.ndarray]:
    bits, middle = format.bits, 1 << (format.bits - 1)
    stream = _stream(q) ^ streams.top_bits(q.shape[1], bits) if format.signed else _stream(q)
    tensors = {"_packed": _as_words(stream), "_shape": np.array(q.shape, np.int64)}
    zeros = np.asarray(0 if q.zero_point is None else q.params.zero_point, np.int32)
    zeros = np.broadcast_to(zeros + format.signed * middle, groups)
    # Decided by the scheme and not the values, so that layers which a runtime fuses agree.
    if format.signed and q.zero_point is None:
        return tensors
    if strategy in ("group", "channel"):
        return tensors | {"_zero_point": _as_words(streams.pack(zeros.T.astype(np.uint8), bits)).T}
    signed = (zeros - middle).astype(np.int8)
    return tensors | {"_zero_point": signed.reshape(1) if strategy == "tensor" else signed}


def _stream(q: QArray) -> np.ndarray:
    """The codes of each row, with no bits between them."""
    format = q._layout.format
    if not q._layout.order and storage_bits(format) == format.bits:
        return np.asarray(q.data).view(np.uint8)
    return streams.pack(np.asarray(q.codes).view(np.uint8), format.bits)


def _as_words(stream: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(streams.padded(stream, 4)).view(np.int32)
