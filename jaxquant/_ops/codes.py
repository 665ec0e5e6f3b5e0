"""Between codes and `QArray`s: `from_codes`, `from_packed` and `.codes`."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._ops.inputs import FLOAT_NAMES, AnyArray, as_dtype, as_given, in_range
from jaxquant._ops.parameters import given_params, params_to_store
from jaxquant._pure.packing import pack, unpack
from jaxquant._types.checks import check_integer
from jaxquant._types.formats import (
    Codebook,
    CodeFormat,
    IntFormat,
    data_dtype,
    data_shape,
    integer_dtype,
    is_packed,
    storage_bits,
)
from jaxquant._types.groups import Shape
from jaxquant._types.layout import layout_for
from jaxquant._types.names import DTYPE_FORMATS, DTYPES, FORMAT_NAMES, is_float
from jaxquant._types.params import QParams, leaves_of
from jaxquant._types.plans import Stored
from jaxquant._types.qarray import QArray, checked_shape, stored_params
from jaxquant._types.scheme import Scheme, as_scheme


def stored_operands(q: QArray) -> tuple[Stored, jax.Array, QParams]:
    """What a backend needs to read `q`. Codes that keep a byte each gain an axis of length 1."""
    layout, shape = q._layout, checked_shape(q)
    data, params, extents = q.data, stored_params(q), layout.extents(len(shape))
    if layout.byte_per_code:
        data, params = jax.tree.map(lambda leaf: leaf[..., None], (data, params))
        shape, extents = (*shape, 1), (*extents, 1)
    capacity = data.shape[-1] * 8 // storage_bits(layout.format) if is_packed(layout.format) else 0
    return Stored(layout.format, extents, capacity and capacity - shape[-1]), data, params


@jax.jit
def unpacked_codes(q: QArray) -> jax.Array:
    stored, data, _ = stored_operands(q)
    codes = unpack(data, stored)
    codes = (codes.squeeze(-1) if q._layout.byte_per_code else codes).transpose(q._permutation)
    dtype = DTYPES.get(FORMAT_NAMES.get(stored.format, ""))
    if dtype is None or stored.format.bits < 8:
        return codes
    return lax.bitcast_convert_type(codes, dtype)


def assemble(codes: jax.Array, scheme: Scheme, params: QParams, dtype: np.dtype) -> QArray:
    """A `QArray` from unpacked codes, and parameters that are already as they are stored."""
    format = scheme._code_format
    if is_float(codes.dtype):
        codes = lax.bitcast_convert_type(codes, jnp.dtype(f"uint{format.bits}"))
    data = pack(jnp.atleast_1d(codes), format).reshape(data_shape(format, codes.shape))
    return QArray(data, *leaves_of(params), layout_for(scheme, codes.shape, dtype))


def broadcast_to(q: QArray, shape: Shape) -> QArray:
    new_axes = (None,) * (len(shape) - q.ndim)
    params = jax.tree.map(lambda leaf: leaf[new_axes], q.params)
    return assemble(jnp.broadcast_to(q.codes, shape), q.scheme, params, q.dtype)


def from_codes(codes: Any, scheme: Any, scale: Any, zero_point: Any, dtype: Any) -> QArray:
    scheme = as_scheme(scheme)
    codes = _check_codes(as_given("codes", codes), scheme)
    params = _required_params(scheme, scale, zero_point)
    return _from_codes(codes, params, scheme, as_dtype("dtype", dtype, FLOAT_NAMES))


@partial(jax.jit, static_argnums=(2, 3))
def _from_codes(codes: jax.Array, params: QParams, scheme: Scheme, dtype: np.dtype) -> QArray:
    return assemble(codes, scheme, params_to_store(params, scheme, codes.shape), dtype)


def from_packed(
    data: Any, shape: Any, scheme: Any, scale: Any, zero_point: Any, dtype: Any
) -> QArray:
    scheme = as_scheme(scheme)
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    shape = tuple(check_integer("shape", length, minimum=0) for length in lengths)
    layout = layout_for(scheme, shape, as_dtype("dtype", dtype, FLOAT_NAMES))
    data = _check_data(data, shape, scheme)
    params = params_to_store(_required_params(scheme, scale, zero_point), scheme, shape)
    if not isinstance(data, jax.Array):
        with jax.ensure_compile_time_eval():
            # JAX may share a host buffer, which its owner is free to overwrite.
            data = jnp.array(data)
            check_stored_codes(QArray(data, jnp.ones((1,) * len(shape)), None, None, layout))
    return QArray(data, *leaves_of(params), layout)


def check_stored_codes(q: QArray) -> None:
    """Refuses patterns that the storage can hold, but that are no codes of the format."""
    low, high = _code_range(q._layout.format)
    if high - low + 1 < 1 << storage_bits(q._layout.format):
        _check_codes(np.asarray(q.codes), q.scheme)


def _required_params(scheme: Scheme, scale: Any, zero_point: Any) -> QParams:
    params = given_params(scheme, scale, zero_point, allow_zero=True)
    if params is None:
        raise TypeError("`scale` is None, but codes have no values without one.")
    return params


def _check_codes(codes: AnyArray, scheme: Scheme) -> AnyArray:
    format = scheme._code_format
    on_host = isinstance(codes, np.ndarray)
    if is_float(codes.dtype) and DTYPE_FORMATS[codes.dtype] == format:
        if on_host:
            return codes.view(integer_dtype(format)) & ((1 << format.bits) - 1)
        # JAX cannot show the bits of a 6-bit array, and reading it back would stop a trace.
        if format.bits != 6:
            return codes
    if not isinstance(DTYPE_FORMATS[codes.dtype], IntFormat) and not (on_host and codes.size == 0):
        raise TypeError(
            f"`codes` must hold integers, or be a NumPy array of the format {scheme.format!r} "
            f"itself, but holds {codes.dtype}. `quantize` makes codes from values."
        )
    return in_range("codes", codes, *_code_range(format), integer_dtype(format), f" for {scheme}")


def _code_range(format: CodeFormat) -> tuple[int, int]:
    if isinstance(format, IntFormat):
        return format.low, format.high
    return 0, (len(format.values) if isinstance(format, Codebook) else 1 << format.bits) - 1


def _check_data(data: Any, shape: Shape, scheme: Scheme) -> AnyArray:
    dtype, expected = data_dtype(scheme._code_format), data_shape(scheme._code_format, shape)
    if isinstance(data, bytes | bytearray | memoryview):
        data = np.frombuffer(data, np.uint8)
    has_dtype, data = hasattr(data, "dtype"), as_given("data", data)
    if not has_dtype and (data.dtype.kind == "i" or not data.size):
        data = in_range("data", data, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype)
    if data.dtype not in (dtype, np.uint8):
        raise TypeError(
            f"`data` must be bytes or hold {dtype} for {scheme}, but holds {data.dtype}. "
            f"`from_codes` takes unpacked codes."
        )
    size = math.prod(expected) * dtype.itemsize
    if data.nbytes != size or (data.ndim > 1 and data.shape[:-1] != expected[:-1]):
        raise ValueError(
            f"`data` has shape {data.shape}, but {shape} codes of {scheme} are stored in the shape "
            f"{expected}, or as {size} bytes in a row."
        )
    # Flattening a sharded array would gather it.
    return (data if data.dtype == dtype else data.ravel().view(dtype)).reshape(expected)
