"""A product of few rows, as a launch of ffi/cuda/matmul.h."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.backend import NoKernelError
from jaxquant._backends.cuda.formats import value_type
from jaxquant._backends.cuda.launch import Launch, template
from jaxquant._backends.cuda.weights import STEP, Matrices
from jaxquant._backends.plans.products import ProductOperands, ProductPlan
from jaxquant._backends.xla.precision import allows_bfloat16

# Of how many bfloat16s an input is the exact sum. Each takes a column.
_TERMS = {"bfloat16": 1, "float16": 2, "float32": 3}
# Beyond these, XLA's product should be faster. It must dequantize blocks first, but not rows.
_MOST_COLUMNS, _MOST_COLUMNS_WITHOUT_BLOCKS = 64, 32
_MOST_BLOCKS = 65535  # Along an axis of the grid.
_WARPS_AT_ONCE = 132 * 16  # On an H100, with one tile each.
_SHARED_BYTES = 96 << 10  # Every GPU from compute capability 8.0 on lets a block have this much.


class Tiling(NamedTuple):
    """As in ffi/cuda/matmul.h."""

    tiles: int
    octets: int
    stages: int
    warps: int

    def warp_bytes(self, bits: int) -> int:
        stride = STEP * bits // 8 + (32 if bits == 8 else 16)
        return 16 * self.tiles * max(self.stages * stride, 32 * self.octets)


def matmul(plan: ProductPlan, operands: ProductOperands) -> Launch:
    """For inputs that are floats."""
    x, _, data, params, indices = operands
    (result,) = plan.results(operands)
    assert result is not None
    weights, result_type = Matrices(plan.weights, data, params), value_type(result)
    value_type(x)
    stack = x.shape[: len(weights.stack)] if weights.count > 1 else ()
    batches, terms = math.prod(stack), _TERMS[x.dtype.name]
    rows = math.prod(x.shape[len(stack) : -1])
    if rows * terms > (_MOST_COLUMNS if weights.has_blocks else _MOST_COLUMNS_WITHOUT_BLOCKS):
        raise NoKernelError(f"it has too many rows of {x.dtype}")

    # Inputs that gather the same matrix can share a block.
    tiling = tiling_for(weights, rows * terms * max(batches // weights.count, 1), batches)
    name, fields = weights.described(plan.levels, not allows_bfloat16(plan.precision, x.dtype))
    table, *parameters = fields
    inputs, warp_bytes = _as_terms(x, terms), tiling.warp_bytes(weights.bits)
    sizes = batches, rows, terms, inputs.shape[-1], weights.count, weights.n, weights.row_bytes
    matrices = _matrix_of_each(stack, weights.stack, indices)
    window = 8 * tiling.octets // terms
    job = [inputs, data, table, matrices, *parameters, *sizes, window, warp_bytes, result]

    blocks = -(-rows // window), batches, -(-weights.n // (16 * tiling.tiles))
    if max(blocks) > _MOST_BLOCKS:
        raise NoKernelError("it has too many batches or outputs for one launch")
    kernel = template("matmul", name, result_type, tiling.tiles, tiling.octets, tiling.stages)
    return Launch(kernel, blocks, 32 * tiling.warps, job, tiling.warps * warp_bytes)


def tiling_for(weights: Matrices, columns: int, batches: int) -> Tiling:
    # Two tiles share the loads of many inputs. But parameters need registers too.
    octets = 2 if columns > 8 and weights.parameters_per_step <= 16 else 1
    tiles = octets if weights.parameters_per_step <= 8 else 1
    # Few outputs need more warps along K.
    warps = 8 if 8 * batches * -(-weights.n // 16) <= _WARPS_AT_ONCE else 4
    tiling = Tiling(tiles, octets, stages=2, warps=warps)
    most_warps = _SHARED_BYTES // tiling.warp_bytes(weights.bits)
    return tiling._replace(warps=min(tiling.warps, most_warps, -(-weights.k // STEP)))


def _as_terms(x: jax.Array, count: int) -> jax.Array:
    """(..., terms, K), with K padded to a multiple of 8."""
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 8)])
    if count == 1:
        return x
    rest, terms = x.astype(jnp.float32), []
    for _ in range(count):
        # Cutting bits off cannot overflow, as rounding could. XLA may skip a cast and its inverse.
        bits = lax.bitcast_convert_type(jnp.where(jnp.isnan(rest), np.nan, rest), jnp.uint32)
        terms.append((bits >> 16).astype(jnp.uint16))
        head = lax.bitcast_convert_type(bits >> 16 << 16, jnp.float32)
        rest = jnp.where(jnp.isfinite(rest), rest - head, 0)
    return jnp.stack(terms, axis=-2)


def _matrix_of_each(batches: tuple[int, ...], stack: tuple[int, ...], indices: Any) -> Any:
    """None if each batch of inputs has the matrix of its own number."""
    if not batches or (indices is None and batches == stack):
        return None
    numbers = np.arange(math.prod(stack), dtype=np.int32).reshape(stack)
    if indices is None:
        return np.broadcast_to(numbers, batches)
    if numbers.size == stack[-1]:
        return indices  # The kernel clips them.
    return numbers[..., :1] + jnp.clip(indices, 0, stack[-1] - 1)
