"""Arrays as users bring them."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.dtypes import check_has_arrays
from jaxquant._arguments.shardings import is_reduced, without_reduced
from jaxquant._types.names import DTYPE_FORMATS, DTYPES, is_float
from jaxquant._types.qarray import QArray
from jaxquant._types.suspect import warn

AnyArray = jax.Array | np.ndarray


def as_array(name: str, value: Any) -> AnyArray:
    """A JAX array as it is, and anything else as a NumPy array that JAX will not change."""
    array = as_given(name, value)
    if isinstance(array, jax.Array):
        return array
    check_has_arrays(name, array.dtype)
    if array.dtype == bool:
        return np.asarray(array.view(np.uint8) != 0)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        narrowed = array.astype(dtype)
    if dtype.kind in "iu" and (wrapped := array[narrowed != array]).size:
        raise ValueError(
            f"`{name}` holds {wrapped[0]}, which JAX would wrap to fit {dtype}. Pass an array of "
            f"another dtype, or enable `jax_enable_x64`."
        )
    return narrowed


def as_source(name: str, value: Any) -> AnyArray | QArray:
    return as_plain_qarray(value) if isinstance(value, QArray) else as_array(name, value)


def as_plain_qarray(q: QArray) -> QArray:
    return jax.tree.map(without_reduced, q) if any(map(is_reduced, jax.tree.leaves(q))) else q


def as_floats(name: str, value: Any) -> AnyArray:
    array = as_array(name, value)
    if not is_float(array.dtype):
        raise TypeError(f"`{name}` must hold floats, but holds {array.dtype}.")
    return array


def as_given(name: str, value: Any) -> AnyArray:
    """An array of a supported dtype. Host values stay on the host, at their full width."""
    if isinstance(value, QArray):
        raise TypeError(f"`{name}` must be an array, but is a QArray. Dequantize it first.")
    if np.ma.is_masked(value):
        warn(
            f"`{name}` is a masked array, whose mask is ignored. Choose what the masked values "
            f"become with `.filled(...)`; calibration leaves out NaN."
        )
    if not isinstance(value, jax.Array):
        try:
            value = np.asarray(from_torch(value))
        except jax.errors.TracerArrayConversionError:
            value = jnp.asarray(value)
        except ValueError as error:
            raise ValueError(f"`{name}` is not an array of one shape: {error}") from None
        if not value.dtype.isnative:
            value = value.astype(value.dtype.newbyteorder())
    if value.dtype not in DTYPE_FORMATS:
        shown = repr(value.tolist()) if value.dtype == object and value.size < 5 else value.dtype
        raise TypeError(
            f"`{name}` must hold bools, real floats or integers of up to 64 bits, "
            f"but holds {shown}."
        )
    return without_reduced(value)


def from_torch(value: Any) -> Any:
    """A torch tensor's values as a NumPy array. Anything else passes through."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if value.is_meta or value.layout != torch.strided:  # It has no dense values.
        return value
    dtype = DTYPES.get(str(value.dtype).removeprefix("torch."))
    if dtype is None or dtype.isbuiltin == 1:
        return value.numpy(force=True)
    # torch does not know that NumPy can hold bfloat16 and fp8.
    bits = value.detach().view(getattr(torch, f"int{8 * dtype.itemsize}"))
    return bits.numpy(force=True).view(dtype)


def in_range(
    name: str, integers: AnyArray, low: int, high: int, dtype: np.dtype, context: str = ""
) -> AnyArray:
    """Host integers in `dtype`, once they are known to lie in a range. JAX arrays are not read."""
    if isinstance(integers, jax.Array):
        return integers
    if DTYPE_FORMATS[integers.dtype].bits < 8:
        integers = integers.astype(np.int8)
    if integers.size and not low <= integers.min() <= integers.max() <= high:
        outside = integers[(integers < low) | (integers > high)][0]
        raise ValueError(f"`{name}` must lie in [{low}, {high}]{context}, but holds {outside}.")
    return integers.astype(dtype)


def saturated_int32(x: jax.Array) -> jax.Array:
    if x.dtype in (np.uint32, np.int64, np.uint64):
        limits = np.iinfo(np.int32)
        x = jnp.clip(x, max(limits.min, np.iinfo(x.dtype).min), limits.max)
    return x.astype(jnp.int32)
