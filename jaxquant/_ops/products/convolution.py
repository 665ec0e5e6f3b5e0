"""`conv_general_dilated`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from jaxquant._arguments.arrays import as_source
from jaxquant._ops.products.activations import check_activations
from jaxquant._ops.products.contract import result_dtype
from jaxquant._ops.products.convolve import Convolution, convolve
from jaxquant._ops.products.matmul import check_precision, check_result_dtype
from jaxquant._types.names import FLOAT32
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import SchemeLike


def conv_general_dilated(
    lhs: Any,
    rhs: Any,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    *,
    activations: SchemeLike | None = None,
) -> jax.Array:
    """Convolves arrays or `QArray`s, as `jax.lax.conv_general_dilated` does.

    It has the numerics of `matmul`. A kernel gathers a few patches at a time, so it builds neither
    the float filters nor all the patches. Two plain arrays go to JAX's own function unchanged.

    Args:
      lhs: The images.
      rhs: The filters.
      window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers: As in JAX.
      feature_group_count, batch_group_count: As in JAX.
      precision, preferred_element_type, out_sharding: As in JAX.
      activations: Quantizes float images. `"int8"` gives each pixel a scale for each group of 32 or
        more channels, and other names run along each pixel's channels. A `Scheme` gives the result
        for `quantize(lhs, scheme)`, and is fastest with one scale for each image or for all.

    Returns:
      The convolved images, by default in the float operand's dtype.

    Example:
      >>> filters = jq.QArray.from_codes([[[1, 2]]], "int8", scale=0.5)  # (out, in, width)
      >>> jq.conv_general_dilated(jnp.array([[[1.0, 2.0, 4.0]]]), filters, [1], "VALID").tolist()
      [[[2.5, 5.0]]]
    """
    setting = check_activations(activations)
    in_jax = partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
    )
    if not isinstance(lhs, QArray) and not isinstance(rhs, QArray):
        in_jax = partial(in_jax, precision=precision, preferred_element_type=preferred_element_type)
        return in_jax(lhs, rhs, out_sharding=out_sharding)
    x: Any = as_source("lhs", lhs)
    q: Any = as_source("rhs", rhs)
    # JAX checks the geometry, and spells out what names and defaults stand for.
    traced = jax.make_jaxpr(in_jax)(*(jax.ShapeDtypeStruct(a.shape, FLOAT32) for a in (x, q)))
    geometry = {name: traced.eqns[-1].params[name] for name in in_jax.keywords}
    dtype = check_result_dtype(preferred_element_type) or result_dtype(x, q)
    how = Convolution(
        **geometry, dtype=dtype, precision=check_precision(precision), out_sharding=out_sharding
    )
    return convolve(x, q, how, setting)[0]
