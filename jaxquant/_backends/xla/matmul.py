"""Chooses the form of each product: the narrowest dot that its precision allows, or none."""

import jax
import numpy as np
from jax import lax

from jaxquant._backends.plans.products import (
    BinaryMatmulPlan,
    IntegerMatmulPlan,
    MatmulPlan,
    ProductPlan,
)
from jaxquant._backends.xla.code_dots import (
    fp8_sums,
    integer_sums,
    scaled_by_both,
    times_codes,
)
from jaxquant._backends.xla.dot import dot
from jaxquant._backends.xla.few_rows import strand_count, times_few_rows
from jaxquant._backends.xla.float_dots import is_exact_in_bfloat16, times_values
from jaxquant._backends.xla.inputs import input_codes, input_values, signs
from jaxquant._backends.xla.levels import NATIVE_FLOATS
from jaxquant._backends.xla.panels import by_outputs
from jaxquant._backends.xla.precision import BFLOAT16, is_lowest, operand_dtype, sum_dtype
from jaxquant._backends.xla.weights import Decoder, as_matrices
from jaxquant._types.formats import IntFormat
from jaxquant._types.names import FLOAT32, NATIVE_FP8, VALUE_DTYPES
from jaxquant._types.params import QParams

# This many products of 8-bit steps cannot wrap an int32.
LONGEST_INTEGER_SUM = 1 << 15
# Up to this many rows, decoding the weights for each costs less than storing their floats.
_FEW_ROWS = {"cpu": 2, "gpu": 4}


def matmul(plan: MatmulPlan, x: jax.Array, x_params: QParams, w: Decoder) -> jax.Array:
    are_fp8 = x_params.scale is not None and NATIVE_FLOATS.get(w.format) in NATIVE_FP8
    if not (are_fp8 and _can_multiply_codes(x, w)):
        return _in_floats(plan, x, x_params, w)
    return by_outputs(lambda w: scaled_by_both(fp8_sums(plan, x, w), x_params.scale, w), w)


def integer_matmul(
    plan: IntegerMatmulPlan, x: jax.Array, x_params: QParams, w: Decoder
) -> jax.Array:
    is_one_sum = plan.levels is None and x.shape[-1] <= min(plan.block, LONGEST_INTEGER_SUM)
    if plan.dtype != np.int32 and not (is_one_sum and _can_multiply_codes(x, w)):
        # A sum for each block would take K / block times the result's memory. Scaling the steps
        # instead keeps to the error bound, and is one float product on any accelerator.
        return _in_floats(plan, x, x_params, w)
    codes, x_params = input_codes(plan, x, x_params, w.target)

    def times(w: Decoder) -> jax.Array:
        sums = integer_sums(codes, x_params.zero_point, w)
        return sums if plan.dtype == np.int32 else scaled_by_both(sums, x_params.scale, w)

    return by_outputs(times, w)


def binary_matmul(plan: BinaryMatmulPlan, x: jax.Array, x_params: QParams, w: Decoder) -> jax.Array:
    if x_params.scale.shape[-1] != 1 or not _can_multiply_codes(x, w):
        return _in_floats(plan, x, x_params, w)
    codes, _ = input_codes(plan, x, x_params)

    def times(w: Decoder) -> jax.Array:
        sums = dot(codes, as_matrices(w.weights, signs(w.codes())), np.dtype(np.int32))
        return scaled_by_both(sums, x_params.scale, w, plan.unit)

    return by_outputs(times, w)


def dense_matmul(plan: ProductPlan, x: jax.Array, w: jax.Array) -> jax.Array:
    """For float weights with the stored axes."""
    dtype = operand_dtype(plan.precision, x.dtype, plan.dtype)
    w = as_matrices(plan.weights, w.astype(dtype))
    return dot(x.astype(dtype), w, sum_dtype(dtype), plan.precision).astype(plan.dtype)


def _in_floats(plan: ProductPlan, given: jax.Array, x_params: QParams, w: Decoder) -> jax.Array:
    are_values = x_params.scale is None
    dtype = operand_dtype(plan.precision, given.dtype if are_values else plan.dtype, plan.dtype)
    x = input_values(plan, *input_codes(plan, given, x_params, w.target))
    # An accelerator's dot can convert codes as it reads them, and leave their scales for later.
    reads_codes = (
        w.target.platform != "cpu"
        and dtype != np.float64
        and is_lowest(plan.precision)
        and w.has_native_codes
        and not w.has_blocks_along_k
    )
    if dtype != np.float64 and _has_few_rows(x, w, reads_codes and not w.copies_native_codes):
        return times_few_rows(x if x is given else w.target.computed_once(x), w)

    if dtype == FLOAT32 and x.dtype in VALUE_DTYPES:
        is_exact = reads_codes or (x.dtype == BFLOAT16 and is_exact_in_bfloat16(w))
        dtype = x.dtype if is_exact else dtype
    x = x.astype(dtype) if x is given else lax.optimization_barrier(x.astype(dtype))
    return times_codes(plan, x, w) if reads_codes else times_values(plan, x, w)


def _can_multiply_codes(x: jax.Array, w: Decoder) -> bool:
    """With codes on both sides, whether one sum gives a result, and there are rows for a dot."""
    is_one_sum = w.offset is None and not w.has_blocks_along_k
    return is_one_sum and not _has_few_rows(x, w, dot_reads_codes=w.target.platform != "cpu")


def _has_few_rows(x: jax.Array, w: Decoder, dot_reads_codes: bool) -> bool:
    """Whether to multiply without a dot."""
    is_sharded = any(any(jax.typeof(array).sharding.spec) for array in (x, w.data))
    if w.target.platform is None or is_sharded or not (x.size and w.is_large and strand_count(w)):
        return False
    rows = _FEW_ROWS[w.target.platform]
    if not (w.weights.sums_rows or isinstance(w.format, IntFormat)):
        rows = 2  # For more, a GPU would store each strand's floats.
    return w.has_at_most(1 if dot_reads_codes else rows, x)
