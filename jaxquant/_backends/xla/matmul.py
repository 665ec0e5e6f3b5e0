"""Products with quantized weights, in the narrowest dot that keeps to the error bound."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.calibrate import calibrate
from jaxquant._backends.xla.packing import unpack
from jaxquant._backends.xla.weights import Decoder, as_matrices, scaled, steps
from jaxquant._plans.calibrate import CalibratePlan
from jaxquant._plans.convert import QuantizePlan, Rounding
from jaxquant._plans.products import BinaryMatmulPlan, IntegerMatmulPlan, MatmulPlan, ProductPlan
from jaxquant._types.formats import CodeFormat, FloatFormat, IntFormat
from jaxquant._types.names import DTYPES, FLOAT32, NATIVE_FP8, is_float
from jaxquant._types.params import QParams
from jaxquant._types.scheme import E8M0, Scheme

_BFLOAT16 = DTYPES["bfloat16"]
# This many products of 8-bit steps cannot wrap an int32.
LONGEST_INTEGER_SUM = 1 << 15


def matmul(
    plan: MatmulPlan, x: jax.Array, x_params: QParams, data: jax.Array, params: QParams
) -> tuple[jax.Array]:
    w = Decoder(plan.weights, data, params)
    levels, scale = w.levels(), w.scale()
    if x_params.scale is not None:
        if levels.dtype in NATIVE_FP8 and w.offset is None and w.is_constant_along_k(scale):
            sums = _product(x, as_matrices(plan.weights, levels), FLOAT32, plan.precision)
            return (_times_both(sums, x_params.scale, w.per_output(scale)).astype(plan.dtype),)
        x = x.astype(FLOAT32) * x_params.scale

    def in_bfloat16(values: jax.Array) -> jax.Array:
        return _product(
            x, as_matrices(plan.weights, values.astype(_BFLOAT16)), FLOAT32, plan.precision
        )

    if x.dtype == _BFLOAT16 and plan.dtype.itemsize <= 4:
        is_exact = w.offset is None and _fits_bfloat16(
            plan.weights.stored.format, params.zero_point
        )
        by_powers_of_two = params.scale.dtype == E8M0 and params.tensor_scale is None
        if _is_lowest(plan.precision) or (is_exact and by_powers_of_two):
            return (in_bfloat16(w.values()).astype(plan.dtype),)
        if is_exact and w.is_constant_along_k(scale):
            # A scale's exponent stays with the weights, or the sums could overflow.
            exponent, rest = _split_exponent(scale)
            sums = in_bfloat16(w.values(exponent))
            return ((sums * _for_rows(w.per_output(rest), x)).astype(plan.dtype),)
    return (dense_matmul(plan, x, w.values()),)


def integer_matmul(
    plan: IntegerMatmulPlan, x: jax.Array, x_params: QParams, data: jax.Array, params: QParams
) -> tuple[jax.Array]:
    x, x_params = _quantized(plan, x, x_params)
    w = Decoder(plan.weights, data, params, plan.levels)
    if plan.dtype == np.int32:
        return (_integer_sums(plan, x, x_params.zero_point, w, params.zero_point),)
    scale, k = w.scale(), x.shape[-1]
    is_one_block = w.is_constant_along_k(scale) and w.is_constant_along_k(params.zero_point)
    are_steps = plan.levels is None and w.offset is None
    if is_one_block and are_steps and k <= min(plan.block, LONGEST_INTEGER_SUM):
        sums = _integer_sums(plan, x, x_params.zero_point, w, params.zero_point).astype(FLOAT32)
        return (_times_both(sums, x_params.scale, w.per_output(scale)).astype(plan.dtype),)
    # A sum for each block would take K / block times the result's memory. Scaling the steps
    # instead keeps to the error bound, and is one float product on any accelerator.
    return (dense_matmul(plan, input_values(plan, x, x_params), w.values()),)


def binary_matmul(
    plan: BinaryMatmulPlan, x: jax.Array, x_params: QParams, data: jax.Array, params: QParams
) -> tuple[jax.Array]:
    w = Decoder(plan.weights, data, params)
    scale = w.scale()
    if x_params.scale.shape[-1] == 1 and w.is_constant_along_k(scale):
        a, b = _signs(unpack(x, plan.weights.stored)), as_matrices(plan.weights, _signs(w.codes))
        sums = _product(a, b, np.dtype(np.int32)).astype(FLOAT32)
        y = _times_both(sums, x_params.scale, w.per_output(scale * plan.unit))
        return (y.astype(plan.dtype),)
    return (dense_matmul(plan, input_values(plan, x, x_params), w.values()),)


def dense_matmul(plan: ProductPlan, x: jax.Array, w: jax.Array) -> jax.Array:
    """For float weights with the stored axes."""
    sums = np.dtype(np.float64 if np.float64 in (x.dtype, plan.dtype) else np.float32)
    w = as_matrices(plan.weights, w.astype(sums))
    return _product(x.astype(sums), w, sums, plan.precision).astype(plan.dtype)


def input_values(plan: ProductPlan, x: jax.Array, x_params: QParams) -> jax.Array:
    """The floats by which the weights are multiplied."""
    if isinstance(plan, IntegerMatmulPlan):
        x, x_params = _quantized(plan, x, x_params)
        blocks = Blocks(x.shape, (plan.block,))
        return scaled(blocks, steps(blocks, x, x_params.zero_point), x_params.scale)
    if isinstance(plan, BinaryMatmulPlan):
        signs = _signs(unpack(x, plan.weights.stored))
        return scaled(Blocks(signs.shape, (plan.block,)), signs, x_params.scale)
    return x if x_params.scale is None else x.astype(FLOAT32) * x_params.scale


def _signs(bits: jax.Array) -> jax.Array:
    return 2 * bits.astype(jnp.int8) - 1


def _quantized(plan: IntegerMatmulPlan, x: jax.Array, x_params: QParams) -> tuple[Any, QParams]:
    if not is_float(x.dtype):
        return x, x_params
    int8, extents = Scheme("int8"), (plan.block,)
    quantize = QuantizePlan(int8._code_format, extents, plan.formula, Rounding(), "codes")
    marking = replace(CalibratePlan.for_scheme(int8, extents, quantize), marks_nonfinite=True)
    scale, _, codes = calibrate(marking, x, None, None)
    return codes, QParams(scale)


def _integer_sums(
    plan: IntegerMatmulPlan, x: jax.Array, x_zero_point: Any, w: Decoder, w_zero_point: Any
) -> jax.Array:
    """The sums of `(x - zx)(w - zw)`, modulo 2^32, around a dot of the bare codes."""
    a, b = x, as_matrices(plan.weights, w.codes)
    za = x_zero_point
    zb = (
        None if w_zero_point is None else _for_rows(w.per_output(w_zero_point.astype(jnp.int32)), x)
    )
    if a.dtype.itemsize == b.dtype.itemsize == 1:
        (a, za), (b, zb) = _as_int8(a, za), _as_int8(b, zb)
    else:
        a, b = a.astype(jnp.int32), b.astype(jnp.int32)
    sums = _product(a, b, np.dtype(np.int32))
    if zb is not None:
        sums -= zb * (a.sum(-1, jnp.int32, keepdims=True) - (0 if za is None else za * a.shape[-1]))
    if za is not None:
        sums -= za * _for_rows(b.sum(-2, jnp.int32, keepdims=True), x)
    return sums


def _as_int8(codes: jax.Array, zero_point: Any) -> tuple[jax.Array, Any]:
    if codes.dtype == np.int8:
        return codes, zero_point
    return (codes ^ 128).astype(jnp.int8), (0 if zero_point is None else zero_point) - 128


def _product(x: jax.Array, w: jax.Array, dtype: np.dtype, precision: Any = None) -> jax.Array:
    """(*batch, *rows, K) times (*batch, K, N). Merging the row axes could gather a sharded one."""
    shared = tuple(axis for axis in range(w.ndim - 2) if w.shape[axis] == 1)
    batch = tuple(axis for axis in range(w.ndim - 2) if axis not in shared)
    numbers = ((x.ndim - 1,), (len(batch),)), (batch, tuple(range(len(batch))))
    y = lax.dot_general(x, w.squeeze(shared), numbers, precision, dtype)
    return jnp.moveaxis(y, range(len(batch)), batch)


def _for_rows(per_output: jax.Array, x: jax.Array) -> jax.Array:
    """From (*batch, 1, N) to the rank of the product."""
    *batch, _, n = per_output.shape
    return per_output.reshape(*batch, *(1,) * (x.ndim - 1 - len(batch)), n)


def _times_both(sums: jax.Array, per_row: jax.Array, per_output: jax.Array) -> jax.Array:
    """The smaller scale comes first, so that nothing overflows unless the result does."""
    a, b = per_row, _for_rows(per_output, sums)
    a_first = jnp.abs(a) <= jnp.abs(b)
    return sums * jnp.where(a_first, a, b) * jnp.where(a_first, b, a)


def _split_exponent(scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A power of two, and a factor from 1 to 2."""
    bits = lax.bitcast_convert_type(scale, jnp.int32)
    exponent = lax.bitcast_convert_type(bits & 0x7F800000, FLOAT32)
    rest = lax.bitcast_convert_type(bits & ~0x7F800000 | 0x3F800000, FLOAT32)
    return exponent, jnp.where(jnp.isnan(scale), scale, rest)


def _fits_bfloat16(format: CodeFormat, zero_point: jax.Array | None) -> bool:
    if isinstance(format, IntFormat):
        return format.bits <= 8 and (zero_point is None or zero_point.dtype.itemsize == 1)
    return isinstance(format, FloatFormat) and format.mantissa_bits <= 7


def _is_lowest(precision: Any) -> bool:
    """Whether the caller settles for bfloat16's precision in the weights."""
    both = precision if isinstance(precision, tuple) else (precision,)
    return all(each in ("default", "bfloat16", "fastest", lax.Precision.DEFAULT) for each in both)
