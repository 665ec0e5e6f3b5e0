"""Products with quantized weights, in the narrowest dot that their precision allows."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.plans.calibrate import CalibratePlan
from jaxquant._backends.plans.convert import QuantizePlan, Rounding
from jaxquant._backends.plans.products import (
    BinaryMatmulPlan,
    IntegerMatmulPlan,
    MatmulPlan,
    ProductPlan,
)
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.calibrate import calibrate
from jaxquant._backends.xla.few_rows import strand_count, times_few_rows
from jaxquant._backends.xla.levels import NATIVE_FLOATS
from jaxquant._backends.xla.packing import in_runs, joined, lane_count, unpack
from jaxquant._backends.xla.panels import by_outputs
from jaxquant._backends.xla.precision import (
    BFLOAT16,
    as_summed,
    is_lowest,
    operand_dtype,
    sum_dtype,
)
from jaxquant._backends.xla.target import Target
from jaxquant._backends.xla.weights import Decoder, as_matrices, scaled, steps
from jaxquant._types.formats import FloatFormat, IntFormat
from jaxquant._types.names import FLOAT32, NATIVE_FP8, VALUE_DTYPES, is_float
from jaxquant._types.params import QParams
from jaxquant._types.scheme import E8M0, Scheme

# This many products of 8-bit steps cannot wrap an int32.
LONGEST_INTEGER_SUM = 1 << 15
# Up to this many rows, decoding the weights for each costs less than storing their floats.
_FEW_ROWS = {"cpu": 2, "gpu": 4}
# A GPU transposes fp8 codes that run down K. That pays only for more rows than these.
_ROWS_WORTH_A_TRANSPOSE = 256

# Multiplies an input by the weights, or by some of their outputs.
Times = Callable[[Decoder], jax.Array]


def matmul(
    target: Target,
    plan: MatmulPlan,
    x: jax.Array,
    x_params: QParams,
    data: jax.Array,
    params: QParams,
) -> tuple[jax.Array]:
    w = Decoder.of(plan.weights, data, params, None, target)
    are_fp8 = (
        x_params.scale is not None and NATIVE_FLOATS.get(w.weights.stored.format) in NATIVE_FP8
    )
    if not are_fp8 or w.offset is not None or w.has_blocks_along_k or _is_better_in_floats(x, w):
        return (_in_floats(plan, x, x_params, w),)

    def times(w: Decoder) -> jax.Array:
        a, b = x, as_matrices(w.weights, w.native_codes())
        is_short = _has_at_most(_ROWS_WORTH_A_TRANSPOSE, x, w)
        if target.platform == "gpu" and w.weights.sums_rows and is_short:
            a, b = a.astype(BFLOAT16), b.astype(BFLOAT16)
        sums = _product(a, b, _unscaled_dtype(plan, target), plan.precision).astype(FLOAT32)
        return _times_both(sums, x_params.scale, w.per_output(w.scale()))

    return (_decoding_late(times, x, w).astype(plan.dtype),)


def integer_matmul(
    target: Target,
    plan: IntegerMatmulPlan,
    x: jax.Array,
    x_params: QParams,
    data: jax.Array,
    params: QParams,
) -> tuple[jax.Array]:
    w = Decoder.of(plan.weights, data, params, plan.levels, target)
    are_steps = plan.levels is None and w.offset is None
    is_one_sum = x.shape[-1] <= min(plan.block, LONGEST_INTEGER_SUM) and not w.has_blocks_along_k
    if plan.dtype != np.int32 and (not (are_steps and is_one_sum) or _is_better_in_floats(x, w)):
        # A sum for each block would take K / block times the result's memory. Scaling the steps
        # instead keeps to the error bound, and is one float product on any accelerator.
        return (_in_floats(plan, x, x_params, w),)
    codes, x_params = _quantized(plan, x, x_params)

    def times(w: Decoder) -> jax.Array:
        sums = _integer_sums(codes, x_params.zero_point, w)
        if plan.dtype == np.int32:
            return sums
        return _times_both(sums.astype(FLOAT32), x_params.scale, w.per_output(w.scale()))

    return (_decoding_late(times, x, w).astype(plan.dtype),)


def binary_matmul(
    target: Target,
    plan: BinaryMatmulPlan,
    x: jax.Array,
    x_params: QParams,
    data: jax.Array,
    params: QParams,
) -> tuple[jax.Array]:
    w = Decoder.of(plan.weights, data, params, None, target)
    if x_params.scale.shape[-1] != 1 or w.has_blocks_along_k or _is_better_in_floats(x, w):
        return (_in_floats(plan, x, x_params, w),)

    def times(w: Decoder) -> jax.Array:
        a, b = _signs(unpack(x, plan.weights.stored)), as_matrices(w.weights, _signs(w.codes()))
        sums = _product(a, b, np.dtype(np.int32)).astype(FLOAT32)
        return _times_both(sums, x_params.scale, w.per_output(w.scale() * plan.unit))

    return (_decoding_late(times, x, w).astype(plan.dtype),)


def dense_matmul(plan: ProductPlan, x: jax.Array, w: jax.Array) -> jax.Array:
    """For float weights with the stored axes."""
    dtype = operand_dtype(plan.precision, x.dtype, plan.dtype)
    w = as_matrices(plan.weights, w.astype(dtype))
    return _product(x.astype(dtype), w, sum_dtype(dtype), plan.precision).astype(plan.dtype)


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


def input_rounding(plan: IntegerMatmulPlan, output: Any) -> CalibratePlan:
    """How a product quantizes inputs that are floats, to their "codes" or their "values"."""
    int8, extents = Scheme("int8"), (plan.block,)
    quantize = QuantizePlan(int8._code_format, extents, plan.formula, Rounding(), output)
    return replace(CalibratePlan.for_scheme(int8, extents, quantize), marks_nonfinite=True)


def _in_floats(plan: ProductPlan, x: jax.Array, x_params: QParams, w: Decoder) -> jax.Array:
    target, are_values = w.target, x_params.scale is None
    dtype = operand_dtype(plan.precision, x.dtype if are_values else plan.dtype, plan.dtype)
    given, x = x, input_values(plan, x, x_params)
    is_direct = _reads_codes_in_the_dot(plan, w, dtype)
    is_in_place = is_direct and not w.copies_native_codes
    count = _strands_for(x, w, is_in_place) if dtype != np.float64 else None
    if count:
        if x is not given and target.platform != "cpu":
            x = target.computed_once(x)
        # On a GPU that takes another launch.
        takes_any_size = target.platform == "cpu" or not is_lowest(plan.precision)
        return times_few_rows(x, w, count, takes_any_size).astype(plan.dtype)

    if dtype == FLOAT32 and (x.dtype == BFLOAT16 or (is_direct and x.dtype in VALUE_DTYPES)):
        dtype = x.dtype if is_direct or _is_exact_in_bfloat16(w) else dtype
    narrow = x.astype(dtype)
    if x is not given:
        narrow = lax.optimization_barrier(narrow)
    times = partial(_times_codes, plan, narrow) if is_direct else _times_values(plan, narrow, w)
    return _decoding_late(times, given, w).astype(plan.dtype)


def _times_values(plan: ProductPlan, x: jax.Array, w: Decoder) -> Times:
    times = _times_floats(plan, x, w)

    def exactly(w: Decoder) -> jax.Array:
        # A scale's exponent stays with the weights, or the sums could overflow.
        exponent, rest = _split_exponent(w.scale())
        sums = times(replace(w, params=QParams(exponent, w.zero_point)))
        return sums * _for_rows(w.per_output(rest), x)

    is_split = x.dtype == BFLOAT16 and _is_exact_in_bfloat16(w) and not _has_exact_scales(w)
    return exactly if is_split else times


def _times_floats(plan: ProductPlan, x: jax.Array, w: Decoder) -> Times:
    def dot(x: jax.Array, values: jax.Array) -> jax.Array:
        matrices = as_matrices(w.weights, values.astype(x.dtype))
        return _product(x, matrices, sum_dtype(x.dtype), plan.precision)

    if not (w.target == ("cpu", True) and w.is_large and w.has_lanes and w.summed and w.free):
        return lambda w: dot(x, w.values())
    # On a CPU, putting the lanes in order would take several times as long as decoding them.
    lanes, rows, length = lane_count(w.weights.stored.format), x.shape[:-1], w.shape[-1]

    def interleaved(w: Decoder) -> jax.Array:
        outer = math.prod(w.shape[axis] for axis in w.free[:-1])
        y = jnp.stack([dot(x, w.lane(i)) for i in range(lanes)], -1)
        y = y.reshape(*rows, outer, y.shape[-2] // outer, lanes)
        return lax.collapse(joined(y, w.shape[-1]), len(rows))

    if w.weights.sums_rows:
        return interleaved
    runs = in_runs(x.reshape(*rows, x.shape[-1] // length, length), x.ndim, lanes)
    xs = [lax.collapse(runs[..., i], len(rows)) for i in range(lanes)]
    return lambda w: reduce(jnp.add, (dot(x, w.lane(i)) for i, x in enumerate(xs)))


def _times_codes(plan: ProductPlan, x: jax.Array, w: Decoder) -> jax.Array:
    """A GPU's dot converts codes as it reads them, but only if nothing else is done to them."""

    def per_output(parameter: jax.Array) -> jax.Array:
        return _for_rows(w.per_output(parameter.astype(FLOAT32)), x)

    codes = as_matrices(w.weights, w.native_codes().astype(x.dtype))
    if w.params.zero_point is None and not w.native_zero:
        sums = _product(x, codes, _unscaled_dtype(plan, w.target), plan.precision)
        return sums.astype(FLOAT32) * per_output(w.scale())
    # The two sums cancel, so the dot must find nothing to round in the inputs that `total` has.
    has_tf32 = w.target.platform == "gpu" and x.dtype != BFLOAT16
    rounded = lax.reduce_precision(x.astype(FLOAT32), 8, mantissa_bits=10 if has_tf32 else 7)
    x = x if x.dtype == BFLOAT16 else rounded.astype(x.dtype)
    total = rounded.sum(-1, keepdims=True)
    zero = (0 if w.zero_point is None else per_output(w.zero_point)) - w.native_zero
    y = (_product(x, codes, FLOAT32, plan.precision) - total * zero) * per_output(w.scale())
    return y if w.offset is None else y + total * per_output(w.offset)


def _reads_codes_in_the_dot(plan: ProductPlan, w: Decoder, dtype: np.dtype) -> bool:
    if w.target.platform == "cpu" or dtype == np.float64 or not is_lowest(plan.precision):
        return False
    return not w.has_blocks_along_k and w.has_native_codes


def _unscaled_dtype(plan: ProductPlan, target: Target) -> np.dtype:
    """A GPU stores a dot's result before it scales it. That need not be wider than the product."""
    may_round = plan.dtype == BFLOAT16 and is_lowest(plan.precision)
    return BFLOAT16 if may_round and target == ("gpu", True) else FLOAT32


def _decoding_late(times: Times, x: jax.Array, w: Decoder) -> jax.Array:
    """`times(w)`. Left to itself, XLA on a CPU decodes all of a model's weights first."""
    y = by_outputs(times, w, math.prod(w.shape))
    return times(replace(w, data=w.target.after(x, w.data))) if y is None else y


def _strands_for(x: jax.Array, w: Decoder, is_direct: bool) -> int | None:
    """In how many strands to multiply, if at all. `is_direct` if a dot could read the codes."""
    is_sharded = any(any(jax.typeof(array).sharding.spec) for array in (x, w.data))
    if w.target.platform is None or is_sharded or not (x.size and w.is_large):
        return None
    rows = _FEW_ROWS[w.target.platform]
    if not (w.weights.sums_rows or isinstance(w.weights.stored.format, IntFormat)):
        rows = 2  # For more, a GPU would store each strand's floats.
    return strand_count(w) if _has_at_most(1 if is_direct else rows, x, w) else None


def _is_better_in_floats(x: jax.Array, w: Decoder) -> bool:
    """For codes on both sides, whose dot needs many rows."""
    return bool(_strands_for(x, w, is_direct=w.target.platform != "cpu"))


def _rows(x: jax.Array, w: Decoder) -> int:
    """How many meet each matrix."""
    return math.prod(x.shape[:-1]) // max(math.prod(w.shape[axis] for axis in w.batch), 1)


def _has_at_most(rows: int, x: jax.Array, w: Decoder) -> bool:
    is_known = not any(map(jax.export.is_symbolic_dim, (*x.shape, *w.shape)))
    return is_known and _rows(x, w) <= rows


def _signs(bits: jax.Array) -> jax.Array:
    return 2 * bits.astype(jnp.int8) - 1


def _quantized(plan: IntegerMatmulPlan, x: jax.Array, x_params: QParams) -> tuple[Any, QParams]:
    if not is_float(x.dtype):
        return x, x_params
    scale, _, codes = calibrate(input_rounding(plan, "codes"), x, None, None)
    return codes, QParams(scale)


def _integer_sums(x: jax.Array, za: Any, w: Decoder) -> jax.Array:
    """The sums of `(x - za)(w - zb)`, modulo 2^32, around a dot of the bare codes."""
    zb: Any = w.zero_point
    if zb is not None:
        zb = _for_rows(w.per_output(zb.astype(jnp.int32)), x)
    if w.target.platform == "gpu" and w.has_native_codes:
        codes = w.native_codes().astype(jnp.int8)
        zb = (0 if zb is None else zb) - w.native_zero if w.native_zero else zb
    else:
        codes = w.codes()
    a, b = x, as_matrices(w.weights, codes)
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


def _product(x: jax.Array, w: jax.Array, dtype: np.dtype, precision: Any = "default") -> jax.Array:
    """(*batch, *rows, K) times (*batch, K, N). Merging the row axes could gather a sharded one."""
    shared = tuple(axis for axis in range(w.ndim - 2) if w.shape[axis] == 1)
    batch = tuple(axis for axis in range(w.ndim - 2) if axis not in shared)
    numbers = ((x.ndim - 1,), (len(batch),)), (batch, tuple(range(len(batch))))
    # An algorithm would choose the operands' types again.
    precision = "default" if x.dtype != FLOAT32 and is_lowest(precision) else precision
    y = as_summed(lax.dot_general(x, w.squeeze(shared), numbers, precision, dtype), x.dtype)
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


def _is_exact_in_bfloat16(w: Decoder) -> bool:
    """Whether the weights are, apart from a factor for each output."""
    format, zero_point = w.weights.stored.format, w.zero_point
    if isinstance(format, IntFormat):
        fits = format.bits <= 8 and (zero_point is None or zero_point.dtype.itemsize == 1)
    else:
        fits = isinstance(format, FloatFormat) and format.mantissa_bits <= 7
    return fits and w.offset is None and (_has_exact_scales(w) or not w.has_blocks_along_k)


def _has_exact_scales(w: Decoder) -> bool:
    return bool(w.params.scale.dtype == E8M0 and w.params.tensor_scale is None)
