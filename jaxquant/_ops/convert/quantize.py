"""`quantize`."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxquant._arguments.arrays import as_source
from jaxquant._arguments.parameters import given_params
from jaxquant._arguments.rounding import check_scheme_rounding
from jaxquant._arguments.shardings import split_like
from jaxquant._backends.plans.convert import QuantizePlan
from jaxquant._ops.calibrate.minmax import minmax
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.convert.encode import encode_by, random_operand
from jaxquant._ops.convert.floats import to_values
from jaxquant._ops.convert.parameters import params_to_store
from jaxquant._types.layout import layout_for
from jaxquant._types.names import FLOAT32, FLOAT_NAMES
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray, from_stored
from jaxquant._types.scheme import Scheme, SchemeLike, as_scheme


def quantize(
    x: ArrayLike | QArray,
    scheme: SchemeLike,
    scale: ArrayLike | QParams | None = None,
    zero_point: ArrayLike | None = None,
    *,
    rounding: str | None = None,
    key: jax.Array | None = None,
) -> QArray:
    """Computes the codes of `x`: by default `clamp(round(x / scale) + zero_point)`, exactly.

    ±inf and huge values saturate. NaN gives the zero point, or NaN in a float format that has one.
    The codes have derivative zero; `fake_quantize` is the one to train through.

    Args:
      x: An array or a `QArray`. It is converted to float32 first.
      scheme: A `Scheme`, or anything that `Scheme` takes as its format.
      scale: A scalar, a vector along the scheme's axis, an array of the groups' shape, or a
        `QParams`. Without it, each group is calibrated on its finite minimum and maximum.
      zero_point: Shaped like `scale`. A float is rounded and clamped, unless the scheme makes it
        an offset. The default is 0.
      rounding: Any mode of `cast`. The default is that of the scheme's convention.
      key: The random key, which only stochastic rounding reads.

    Returns:
      A `QArray` of the shape of `x`. It stands for the dtype of `x`, or else for float32.

    Example:
      >>> jq.quantize([float("inf"), 3e9, float("nan")], "int8", 1.0, 10).codes.tolist()
      [127, 127, 10]
      >>> jq.quantize([-1.0, 0.5], "int8").codes.tolist()
      [-127, 64]
    """
    scheme = as_scheme(scheme)
    mode, key = check_scheme_rounding(scheme, rounding, key)
    return quantize_checked(
        as_source("x", x), given_params(scheme, scale, zero_point), key, scheme, mode
    )


@partial(jax.jit, static_argnums=(3, 4, 5))
def quantize_checked(
    source: jax.Array | QArray,
    params: QParams | None,
    key: Any,
    scheme: Scheme,
    mode: str,
    marks_nonfinite: bool = False,
) -> QArray:
    """`quantize` for checked arguments. `marks_nonfinite` is as in `CalibratePlan`."""
    x = to_values(source_values(source))
    dtype = source.dtype if source.dtype.name in FLOAT_NAMES else FLOAT32
    layout = layout_for(scheme, x.shape, dtype)
    rounding, random = random_operand(mode, key, x)
    if params is not None:
        params = params_to_store(params, scheme, x.shape)
        params = jax.tree.map(lambda leaf: split_like(leaf, x), params)
    if layout.byte_per_code:  # The backends pack along an axis, which a scalar lacks.
        x, params = jax.tree.map(lambda leaf: leaf[None], (x, params))
        random = random if random is None or rounding.from_keys else random[None]

    plan = QuantizePlan.for_scheme(scheme, x.ndim, "codes", rounding)
    if params is None:
        params, data = minmax(x, scheme, plan, random, marks_nonfinite)
    else:
        data = encode_by(scheme, plan, x, params, random)
    q = from_stored(data, params, layout)
    return jax.tree.map(lambda leaf: leaf[0], q) if layout.byte_per_code else q
