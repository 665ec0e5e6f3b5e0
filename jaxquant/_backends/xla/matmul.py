"""Products with quantized weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.dequantize import dequantize
from jaxquant._backends.xla.packing import unpack
from jaxquant._plans.convert import DequantizePlan
from jaxquant._plans.products import IntegerMatmulPlan, MatmulPlan, Weights
from jaxquant._types.params import QParams


def matmul(
    plan: MatmulPlan,
    x: jax.Array,
    data: jax.Array,
    params: QParams,
) -> tuple[jax.Array]:
    (w,) = dequantize(DequantizePlan(plan.weights.stored), data, params, None)
    return (dense_matmul(plan, x, w.reshape(plan.weights.matrix_shape(data))),)


def dense_matmul(plan: MatmulPlan, x: jax.Array, w: jax.Array) -> jax.Array:
    sums = np.float64 if np.float64 in (x.dtype, plan.dtype) else np.float32
    w = _inputs_by_outputs(plan.weights, w)
    return _product(x.astype(sums), w.astype(sums), plan.precision).astype(plan.dtype)


def integer_matmul(
    plan: IntegerMatmulPlan,
    x: jax.Array,
    x_scale: jax.Array | None,
    x_zero_point: jax.Array | None,
    data: jax.Array,
    scale: jax.Array | None,
    zero_point: jax.Array | None,
) -> tuple[jax.Array]:
    w = _inputs_by_outputs(plan.weights, unpack(data, plan.weights.stored))
    if zero_point is not None:
        zero_point = _inputs_by_outputs(plan.weights, zero_point)
    x_blocks, w_blocks = Blocks(x.shape, (plan.block,)), Blocks(w.shape, (plan.block, 1))
    x, w = steps(x_blocks, x, x_zero_point), steps(w_blocks, w, zero_point)
    if x_scale is None or scale is None:
        return (_product(x, w),)

    scale = _inputs_by_outputs(plan.weights, scale)
    if x.shape[-1] <= plan.block:
        # One scale after the other: XLA would flush their product, where that is subnormal.
        scale = scale.reshape(*scale.shape[:-2], *(1,) * (x.ndim - scale.ndim + 1), w.shape[-1])
        return (_product(x, w).astype(jnp.float32) * x_scale * scale,)
    # A sum for each block would take K / block times the result's memory. Scaling the steps
    # instead keeps to the error bound, and is one float product on any accelerator.
    return (_product(_scaled(x_blocks, x, x_scale), _scaled(w_blocks, w, scale)),)


def _product(x: jax.Array, w: jax.Array, precision: Any = "highest") -> jax.Array:
    """(*batch, *rows, K) times (*batch, K, N). Merging the row axes could gather a sharded one."""
    w = w.reshape(*w.shape[:-2], *(1,) * (x.ndim - w.ndim + 1), *w.shape[-2:])
    return jnp.matmul(x[..., None, :], w, precision=precision).squeeze(-2)


def _inputs_by_outputs(weights: Weights, matrix: jax.Array) -> jax.Array:
    return matrix if weights.sums_rows else matrix.mT


def steps(blocks: Blocks, codes: jax.Array, zero_point: jax.Array | None) -> jax.Array:
    codes = codes.astype(jnp.int32)
    if zero_point is None:
        return codes
    return blocks.join(blocks.split(codes) - blocks.split(zero_point.astype(jnp.int32)))


def _scaled(blocks: Blocks, steps: jax.Array, scale: jax.Array) -> jax.Array:
    return blocks.join(blocks.split(steps.astype(jnp.float32)) * blocks.split(scale))
