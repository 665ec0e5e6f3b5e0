"""The product of two rounded operands, in their codes wherever a dot can take those."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.moves.codes import assemble
from jaxquant._ops.products.matmul import dot_general
from jaxquant._ops.products.operands import has_integer_steps, is_native_fp8
from jaxquant._training.operands import Matrices
from jaxquant._types.formats import FloatFormat
from jaxquant._types.levels import IntegerLevels, integer_levels
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme


def matmul(a: Matrices, b: Matrices, precision: Any, in_bfloat16: bool) -> jax.Array:
    """(batch, M, K) and (batch, N, K) give (batch, M, N) in float32."""
    (a, a_axis), (b, b_axis) = map(_as_stored, (a, b))
    numbers = ([a_axis], [b_axis]), ([0], [0])
    if _is_plain_fp8(a, a_axis) and _is_plain_fp8(b, b_axis):
        # By default a GPU keeps the sums of fp8 in fewer bits, too few for gradients.
        return dot_general(a, b, numbers, "highest", jnp.float32)
    if not all(has_integer_steps(side, bits=8) or _fp4_levels(side) for side in (a, b)):
        dtype = jnp.bfloat16 if in_bfloat16 else jnp.float32
        a, b = (source_values(side).astype(dtype) for side in (a, b))
        return dot_general(a, b, numbers, precision, jnp.float32)
    if isinstance(a, QArray) and (levels := _fp4_levels(a)):
        a = _in_int8(a, levels.unit)
    return dot_general(a, b, numbers, "BF16_BF16_F32" if in_bfloat16 else precision, jnp.float32)


def _is_plain_fp8(side: Matrices, contracting: int) -> bool:
    """Whether it is fp8 codes, which one dot can take since no scale changes along K."""
    if not isinstance(side, QArray):
        return False
    return is_native_fp8(side._layout.format) and side.scale.shape[contracting] == 1


def _as_stored(side: Matrices) -> tuple[Matrices, int]:
    """With its contracting axis. XLA would copy a batch of floats to transpose it."""
    return (side.mT, 1) if isinstance(side, QArray) and side._permutation[2] == 1 else (side, 2)


def _fp4_levels(q: Matrices) -> IntegerLevels | None:
    """The values of fp4 are whole multiples of a half."""
    if not isinstance(q, QArray) or not q.scheme._has_plain_parameters:
        return None
    format = q._layout.format
    return integer_levels(format, may_round=False) if isinstance(format, FloatFormat) else None


def _in_int8(q: QArray, unit: float) -> QArray:
    """The same values, in the codes that the kernels take as their input."""
    per_unit = jnp.full((1, 1, 1), 1 / unit, jnp.float32)
    codes = source_values(dataclasses.replace(q, scale=per_unit, tensor_scale=None))
    factor = 1 / per_unit if q.tensor_scale is None else q.tensor_scale * unit
    own = q.scheme
    scheme = Scheme("int8", axis=own.axis, block_size=own.block_size, scale_dtype=own.scale_dtype)
    return assemble(codes.astype(jnp.int8), scheme, QParams(q.scale, None, factor), q.dtype)
