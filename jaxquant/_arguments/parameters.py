"""Scales and zero points, as users give them."""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.arrays import AnyArray, as_array, as_given, in_range
from jaxquant._types.formats import IntFormat, integer_dtype
from jaxquant._types.groups import Shape, align_extents, group_shape
from jaxquant._types.names import FLOAT32, is_float
from jaxquant._types.params import QParams, leaves_of
from jaxquant._types.qarray import QArray, fits
from jaxquant._types.scheme import E8M0, Scheme, as_tuple, extents_of, named_axes


def given_params(
    scheme: Scheme, scale: Any, zero_point: Any, *, of_codes: bool = False
) -> QParams | None:
    """The parameters as arrays, or None to calibrate. Host values are checked, JAX arrays not.

    Those `of_codes` only multiply, so they may hold scales that nothing can be divided by.
    """
    # Checking plain numbers takes as long as the rest of an eager call. As keys, -0 and 0 are one.
    is_plain = type(scale) in (float, int) and type(zero_point) in (int, type(None)) and scale != 0
    return (_checked_once if is_plain else _checked)(scheme, scale, zero_point, of_codes)


def _checked(scheme: Scheme, scale: Any, zero_point: Any, of_codes: bool) -> QParams | None:
    tensor_scale = None
    if isinstance(scale, QParams):
        if zero_point is not None:
            raise ValueError("`zero_point` must be None when `scale` is a QParams, which has one.")
        scale, zero_point, tensor_scale = leaves_of(scale)
    if scale is None:
        if zero_point is not None or tensor_scale is not None:
            raise ValueError("`scale` is None, so no other parameter may be given. Pass a scale.")
        return None
    if isinstance(scale, QArray):
        scale = _check_quantized("scale", scale, scheme)
    else:
        scale = check_scale(
            "scale", scale, scheme.scale_dtype, of_codes or bool(scheme.scale_scheme)
        )
    if zero_point is not None:
        zero_point = (_check_offset if scheme.offset else _check_zero_point)(zero_point, scheme)
    return QParams(
        scale,
        zero_point,
        None
        if tensor_scale is None
        else check_scale("tensor_scale", tensor_scale, FLOAT32, of_codes),
    )


_checked_once = lru_cache(maxsize=256, typed=True)(_checked)


def check_scale(name: str, value: Any, dtype: np.dtype, of_codes: bool) -> AnyArray:
    scale = as_given(name, value)
    if scale.dtype == bool:
        raise TypeError(f"`{name}` must be a number, but holds bools.")
    if scale.dtype == np.uint8 and dtype.itemsize == 1:
        raise TypeError(
            f"`{name}` holds uint8, which could be numbers or the bytes of {dtype} scales. Pass "
            f"floats, or `{name}.view(jnp.{dtype})`."
        )
    if isinstance(scale, jax.Array):
        return scale
    with np.errstate(over="ignore"):
        values = scale.astype(FLOAT32)
    legal = np.isfinite(values)
    if dtype == E8M0:
        # OCP MX marks a block of NaN by its scale.
        legal = (legal & (values >= 0)) | np.isnan(values)
    if not of_codes:
        legal &= np.abs(values) > 0
    if not legal.all():
        wanted = "positive" if dtype == E8M0 else "not NaN" if of_codes else "not zero"
        raise ValueError(
            f"`{name}` must be finite and {wanted} in float32, but holds {scale[~legal][0]}."
        )
    return scale if scale.dtype == dtype else values


def _check_quantized(name: str, q: QArray, scheme: Scheme) -> QArray:
    is_plain = type(q) is QArray and not isinstance(q.scale, QArray) and q.tensor_scale is None
    if scheme.scale_dtype != FLOAT32 or not is_plain:
        raise TypeError(
            f"`{name}` may be a QArray only if it has one level of scales itself, and the scheme "
            f"has float32 scales. It is {q}, and the scheme {scheme}."
        )
    return q.astype(FLOAT32)


def _check_offset(value: Any, scheme: Scheme) -> AnyArray | QArray:
    if isinstance(value, QArray):
        return _check_quantized("zero_point", value, scheme)
    return check_scale("zero_point", value, scheme.scale_dtype, of_codes=True)


def _check_zero_point(value: Any, scheme: Scheme) -> AnyArray | None:
    zero_point = as_given("zero_point", value)
    format = scheme._code_format
    on_host = not isinstance(zero_point, jax.Array)
    if not (isinstance(format, IntFormat) and scheme._takes_zero_point):
        if on_host and (others := zero_point[zero_point != 0]).size:
            raise ValueError(
                f"`zero_point` must be 0 or None for the format {scheme.format!r}, but holds "
                f"{others[0]}. Only integers of up to 16 bits have a zero point."
            )
        return None
    if zero_point.dtype == bool:
        raise TypeError("`zero_point` must be a number, but holds bools.")
    if is_float(zero_point.dtype):
        return as_array("zero_point", zero_point)
    limits = format.low, format.high
    return in_range("zero_point", zero_point, *limits, integer_dtype(format), f" for {scheme}")


def shaped_params(params: QParams, scheme: Scheme, shape: Shape) -> QParams:
    """Gives each parameter the rank of the array."""

    def shaped(name: str, leaf: Any) -> Any:
        full = _full_rank(name, leaf.shape, scheme, shape)
        return leaf.reshape(full) if isinstance(leaf, QArray) else jnp.reshape(leaf, full)

    return QParams(*(p if p is None else shaped(name, p) for name, p in vars(params).items()))


def _full_rank(name: str, given: Shape, scheme: Scheme, shape: Shape) -> Shape:
    ndim = len(shape)
    named = named_axes(scheme, ndim)
    extents = align_extents(extents_of(scheme, ndim), ndim)
    groups = group_shape(shape, extents)
    if all(length == 1 for length in given):
        return (1,) * ndim
    if fits(given, group_shape(shape, tuple(extent or 1 for extent in extents))):
        return given

    squeezed = tuple(count for count, extent in zip(groups, extents, strict=True) if extent)
    if given == squeezed:
        if list(named) != sorted(named):
            raise ValueError(
                f"`{name}` has shape {given}, which is ambiguous because `axis`={scheme.axis} is "
                f"out of order. Reshape it to {groups}."
            )
        return groups
    choices = [groups, squeezed]
    if len(as_tuple(scheme.axis)) == 1:
        (axis,) = named
        if given == (groups[axis],):
            return tuple(groups[i] if i == axis else 1 for i in range(-ndim, 0))
        choices.append((groups[axis],))
    hint = "" if named else " Set the scheme's `axis` to say which axis a vector runs along."
    raise ValueError(
        f"`{name}` has shape {given}, but an array of shape {shape} under {scheme} takes a scalar "
        f"or the shape {' or '.join(map(str, dict.fromkeys(choices)))}.{hint}"
    )
