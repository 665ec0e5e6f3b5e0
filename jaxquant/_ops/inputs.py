"""Arrays, dtypes and rounding modes as users bring them."""

from collections.abc import Collection
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._pure.random import bits_like
from jaxquant._types.checks import check_choice
from jaxquant._types.names import DTYPE_FORMATS, DTYPES, dtype_name
from jaxquant._types.plans import ROUNDINGS, Rounding
from jaxquant._types.qarray import QArray

AnyArray = jax.Array | np.ndarray

FLOAT32 = DTYPES["float32"]
# What the backends read and write as values. Everything else passes through float32.
VALUE_DTYPES = (FLOAT32, DTYPES["float16"], DTYPES["bfloat16"])
FLOAT_NAMES = ("float32", "float16", "bfloat16", "float64")


def as_array(name: str, value: Any) -> AnyArray:
    """A JAX array as it is, and anything else as a NumPy array that JAX will not change."""
    array = as_given(name, value)
    if isinstance(array, jax.Array):
        return array
    _check_has_arrays(name, array.dtype)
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


def as_given(name: str, value: Any) -> AnyArray:
    """An array of a supported dtype. Host values stay on the host, at their full width."""
    if isinstance(value, QArray):
        raise TypeError(f"`{name}` must be an array, but is a QArray. Dequantize it first.")
    if not isinstance(value, jax.Array):
        try:
            value = np.asarray(value)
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
    return value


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


def as_dtype(name: str, value: Any, choices: Collection[str]) -> np.dtype:
    if value is int or value is float:
        value = jax.dtypes.canonicalize_dtype(value)
    dtype = DTYPES[check_choice(name, dtype_name(value) or value, choices)]
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"`{name}` is {dtype}, which needs `jax_enable_x64`.")
    _check_has_arrays(name, dtype)
    return dtype


def _check_has_arrays(name: str, dtype: np.dtype) -> None:
    if DTYPE_FORMATS[dtype].bits == 6 and not _jax_has_float6():
        raise no_arrays(name, dtype.name)


def no_arrays(name: str, format: Any) -> ValueError:
    return ValueError(
        f"`{name}` is {format}, of which this JAX has no arrays. `quantize` stores such values, "
        f"`fake_quantize` rounds to them, and `QArray.from_codes` takes their codes."
    )


@cache
def _jax_has_float6() -> bool:
    try:
        with jax.ensure_compile_time_eval():
            jax.device_put(np.zeros(1, DTYPES["float6_e2m3fn"]))
    except (jax.errors.JaxRuntimeError, TypeError):
        return False
    return True


def saturated_int32(x: jax.Array) -> jax.Array:
    if x.dtype in (np.uint32, np.int64, np.uint64):
        limits = np.iinfo(np.int32)
        x = jnp.clip(x, max(limits.min, np.iinfo(x.dtype).min), limits.max)
    return x.astype(jnp.int32)


def as_varying_as(x: jax.Array, others: Any) -> jax.Array:
    """Under `shard_map`, `x` typed as differing between shards wherever one of `others` does."""

    def varying(array: jax.Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    missing = frozenset().union(*map(varying, jax.tree.leaves(others))) - varying(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def check_rounding(rounding: str | None, default: str, key: Any) -> tuple[str, Any]:
    """The mode, and the key if the mode uses one."""
    mode = default if rounding is None else check_choice("rounding", rounding, ROUNDINGS)
    if mode != "stochastic":
        return mode, None
    if key is None:
        raise ValueError("`rounding='stochastic'` needs a `key`, such as `jax.random.key(0)`.")
    if isinstance(key, AnyArray):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.ndim == 0 if typed else key.ndim == 1 and key.dtype == np.uint32:
            return mode, key
        key = jax.typeof(key)
    raise TypeError(f"`key` must be one key, such as `jax.random.key(0)`, but is {key}.")


def random_operand(mode: str, key: Any, x: jax.Array) -> tuple[Rounding, jax.Array | None]:
    """What the backends need to reproduce `jax.random.bits(key, x.shape)`."""
    if key is None:
        return Rounding(mode), None
    # The kernels run JAX's default generator themselves, which saves a pass over memory.
    is_default = jax.random.key_impl(key) == "threefry2x32"
    if is_default and jax.threefry_partitionable.value:
        return Rounding(mode, from_keys=True), jax.random.key_data(key)
    return Rounding(mode), bits_like(key, x)
