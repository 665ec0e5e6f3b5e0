"""Between codes and `QArray`s: `from_codes`, `from_packed` and `.codes`."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxquant._arguments.arrays import as_given, as_plain_qarray
from jaxquant._arguments.codes import check_codes, check_data, code_range, required_params
from jaxquant._arguments.dtypes import as_dtype
from jaxquant._ops.convert.decode import with_plain_scales
from jaxquant._ops.convert.parameters import params_to_store
from jaxquant._ops.moves.leaves import packed, unpacked
from jaxquant._ops.moves.transpose import as_stored, transpose
from jaxquant._types.checks import check_integer
from jaxquant._types.declined import DeclinedError
from jaxquant._types.formats import storage_bits, word_length
from jaxquant._types.groups import Shape
from jaxquant._types.layout import layout_for
from jaxquant._types.names import DTYPES, FLOAT_NAMES, FORMAT_NAMES, is_float
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray, from_stored
from jaxquant._types.scheme import Scheme, SchemeLike, as_scheme


@jax.jit
def unpacked_codes(q: QArray) -> jax.Array:
    if has_transposed_words(q):
        raise DeclinedError(
            f"The words of {q} do not run along its last axis, so its codes would stand for other "
            f"values. Transpose it back first."
        )
    codes, format = unpacked(as_plain_qarray(q)).transpose(q._permutation), q._layout.format
    dtype = DTYPES.get(FORMAT_NAMES.get(format, ""))
    if dtype is None or format.bits < 8:
        return codes
    return lax.bitcast_convert_type(codes, dtype)


def has_transposed_words(q: QArray) -> bool:
    return word_length(q._layout.format) > 1 and q._permutation[-1] != q.ndim - 1


def assemble(codes: jax.Array, scheme: Scheme, params: QParams, dtype: np.dtype) -> QArray:
    """A `QArray` from unpacked codes, and parameters that are already as they are stored."""
    format = scheme._code_format
    if is_float(codes.dtype):
        codes = lax.bitcast_convert_type(codes, jnp.dtype(f"uint{format.bits}"))
    layout = layout_for(scheme, codes.shape, dtype)
    return from_stored(packed(codes, layout), params, layout)


def broadcast_to(q: QArray, shape: Shape) -> QArray:
    new_axes = (None,) * (len(shape) - q.ndim)
    if has_transposed_words(q):
        order = [*range(len(new_axes)), *(len(new_axes) + axis for axis in q._permutation)]
        stored = tuple(shape[axis] for axis in np.argsort(order))
        return transpose(broadcast_to(as_stored(q), stored), order)
    q = with_plain_scales(q)
    params = jax.tree.map(lambda leaf: leaf[new_axes], q.params)
    return assemble(jnp.broadcast_to(q.codes, shape), q.scheme, params, q.dtype)


def from_codes(
    codes: ArrayLike,
    scheme: SchemeLike,
    scale: ArrayLike | QParams,
    zero_point: ArrayLike | None = None,
    *,
    dtype: DTypeLike = jnp.float32,
) -> QArray:
    """Builds a `QArray` from unpacked codes, as `.codes` gives them.

    Args:
      codes: In the format's own dtype, or as integers: values for an integer format, bit patterns
        for a float format or a trellis, indices for a codebook. Host codes out of range are
        refused.
      scheme, scale, zero_point: As for `quantize`, but the scale is required.
      dtype: The float type that the array stands for.

    Returns:
      A `QArray` of the shape of `codes`.

    Example:
      >>> jq.dequantize(jq.QArray.from_codes([-8, 7], "int4", 0.5)).tolist()
      [-4.0, 3.5]
    """
    scheme = as_scheme(scheme)
    checked = check_codes(as_given("codes", codes), scheme)
    params = required_params(scheme, scale, zero_point)
    return _from_codes(checked, params, scheme, as_dtype("dtype", dtype, FLOAT_NAMES))


@partial(jax.jit, static_argnums=(2, 3))
def _from_codes(codes: jax.Array, params: QParams, scheme: Scheme, dtype: np.dtype) -> QArray:
    return assemble(codes, scheme, params_to_store(params, scheme, codes.shape), dtype)


def from_packed(
    data: ArrayLike | bytes,
    shape: Shape,
    scheme: SchemeLike,
    scale: ArrayLike | QParams,
    zero_point: ArrayLike | None = None,
    *,
    dtype: DTypeLike = jnp.float32,
) -> QArray:
    """Builds a `QArray` from stored codes, as `.data` holds them.

    Args:
      data: The stored codes, or their bytes.
      shape: The shape of the values.
      scheme, scale, zero_point: As for `quantize`, but the scale is required.
      dtype: The float type that the array stands for.

    Returns:
      A `QArray` of `shape`.

    Example:
      >>> jq.QArray.from_packed(b"\\x78", (2,), "int4", 1.0).codes.tolist()
      [-8, 7]
    """
    scheme = as_scheme(scheme)
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    shape = tuple(check_integer("shape", length, minimum=0) for length in lengths)
    layout = layout_for(scheme, shape, as_dtype("dtype", dtype, FLOAT_NAMES))
    stored = check_data(data, shape, scheme)
    params = params_to_store(required_params(scheme, scale, zero_point), scheme, shape)
    if not isinstance(stored, jax.Array):
        with jax.ensure_compile_time_eval():
            # JAX may share a host buffer, which its owner is free to overwrite.
            stored = jnp.array(stored)
            check_stored_codes(from_stored(stored, QParams(jnp.ones((1,) * len(shape))), layout))
    return from_stored(stored, params, layout)


def check_stored_codes(q: QArray) -> None:
    """Refuses patterns that the storage can hold, but that are no codes of the format."""
    low, high = code_range(q._layout.format)
    if high - low + 1 < 1 << storage_bits(q._layout.format):
        check_codes(np.asarray(q.codes), q.scheme)
