"""Between a `QArray` and the operators `DequantizeLinear` and `MatMulNBits`.

`MatMulNBits` stores an (in, out) = (K, N) matrix transposed, with blocks along K:

    B             uint8 [N, blocks, bytes]   unsigned codes, a stream that is padded to whole blocks
    scales        [N, blocks], or flat
    zero_points   a stream for each row, or floats like the scales. Without them: half the range.
    g_idx         [K]                        each input's block, if blocks are not runs
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jaxquant._io.deferred import computed
from jaxquant._io.onnx.tensors import Constant
from jaxquant._io.streams import pack, unpack
from jaxquant._io.text import shown
from jaxquant._io.weights import (
    group_extents,
    groups_of,
    integer_codes,
    qarray,
    regrouped,
    sorted_by_group,
)
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._types.formats import IntFormat, data_dtype, data_shape, integer_dtype
from jaxquant._types.names import CODE_FORMATS, DTYPES, FLOAT32, VALUE_DTYPES
from jaxquant._types.params import has_offset
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme

_WIDTHS = 2, 4, 8
_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 256
# By ONNX's numbers for them.
_OUTPUT_DTYPES = {1: FLOAT32, 10: DTYPES["float16"], 16: DTYPES["bfloat16"]}


def read_matmul_nbits(
    attributes: dict[str, int],
    b: Constant,
    scales: Constant,
    zero_points: Constant | None = None,
    g_idx: Constant | None = None,
) -> QArray:
    inputs, outputs, block = (attributes.get(name, 0) for name in ("K", "N", "block_size"))
    bits = attributes.get("bits", 4)
    if bits not in _WIDTHS or min(inputs, outputs, block) < 1 or block * bits % 8:
        raise ValueError(f"It needs 2, 4 or 8 bits, K, N and a block_size, but has {attributes}.")
    if attributes.get("weight_prepacked"):
        raise ValueError("It has `weight_prepacked`, so its codes lie in a layout of CUDA kernels.")
    shape, groups = (outputs, inputs), (outputs, -(-inputs // block))
    _check("B", b, [np.dtype("u1")], math.prod(groups) * block * bits // 8)
    _check("scales", scales, VALUE_DTYPES, math.prod(groups))
    scale = computed(groups, scales.dtype, scales.values)
    if zero_points is None:
        scheme, zero_point = Scheme(f"int{bits}", block_size=block), None
    elif zero_points.dtype in VALUE_DTYPES:
        _check("zero_points", zero_points, VALUE_DTYPES, scales.size)
        scheme = Scheme(f"uint{bits}", block_size=block, offset=True)
        # The runtime computes q * scale - z * scale, in float32.
        scale = computed(groups, FLOAT32, lambda: _floats(scales))
        zero_point = computed(groups, FLOAT32, lambda: -_floats(zero_points) * _floats(scales))
    else:
        _check("zero_points", zero_points, [np.dtype("u1")], outputs * -(-groups[1] * bits // 8))
        scheme = Scheme(f"uint{bits}", block_size=block)
        zero_point = computed(
            groups,
            np.uint8,
            lambda: unpack(zero_points.read_bytes().reshape(outputs, -1), bits, groups[1]),
        )
    sources = None
    if g_idx:
        _check("g_idx", g_idx, [np.dtype("i4")], inputs)
        sources = sorted_by_group(g_idx.name, g_idx.values().ravel(), block)
    stream = computed((outputs, b.size // outputs), np.uint8, b.read_bytes)
    data = integer_codes(stream, inputs, scheme, sources)
    return qarray(scheme, shape, scales.dtype, data, scale, zero_point, None, sources).T


def _check(role: str, constant: Constant, dtypes: Any, size: int) -> None:
    if constant.dtype not in dtypes or constant.size != size:
        raise ValueError(
            f"Its {role} must be {size:,} values of {' or '.join(map(str, dtypes))}, but is "
            f"{constant.dtype}{list(constant.shape)}."
        )


def _floats(constant: Constant) -> np.ndarray:
    return constant.values().astype(np.float32).ravel()


def to_matmul_nbits(q: QArray) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Gives the inputs and attributes with which onnxruntime's `MatMulNBits` computes `x @ q`.

    No value changes. The scales are float32, or float16 if both `q.dtype` and its scales are.

    Args:
      q: An (in, out) matrix of integer codes of up to 8 bits, without offsets or a setting for
        activations. Along its inputs it has one scale, or blocks that are a multiple of 16 long.

    Returns:
      Two dicts. The inputs follow `x` in their order: "B", "scales" and, if any are needed,
      "zero_points".

    Example:
      >>> q = jq.quantize(jnp.ones((64, 3)), jq.Scheme("int4", axis=0, block_size=32))
      >>> inputs, attributes = jq.to_matmul_nbits(q)
      >>> {name: array.shape for name, array in inputs.items()}
      {'B': (3, 2, 16), 'scales': (3, 2)}
      >>> attributes
      {'K': 64, 'N': 3, 'bits': 4, 'block_size': 32}
    """
    format, block = _check_holds(q)
    (inputs, outputs), params = q.shape, q.params
    bits = min(width for width in _WIDTHS if width >= format.bits)
    middle = 1 << bits - 1
    shift = middle if format.signed else 0

    def for_each_block(leaf: Any) -> np.ndarray:
        return regrouped(q, dequantize(leaf) if isinstance(leaf, QArray) else leaf, (block, 1)).T

    scales = for_each_block(params.scale)
    dtype = q.dtype if q.dtype == scales.dtype == np.float16 else FLOAT32
    codes = np.pad(np.asarray(q.codes).T.astype(np.uint8) + shift, [(0, 0), (0, -inputs % block)])
    arrays = {"B": pack(codes, bits).reshape(*scales.shape, -1), "scales": scales.astype(dtype)}
    own = np.zeros((1, 1)) if params.zero_point is None else params.zero_point
    zero_points = for_each_block(own).astype(np.int64) + shift
    if zero_points.min() < 0 or zero_points.max() >= 2 * middle:
        raise ValueError(f"MatMulNBits cannot hold {q}: its zero points lie outside its codes.")
    if (zero_points != middle).any():
        arrays["zero_points"] = pack(zero_points.astype(np.uint8), bits)
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return arrays, {"K": inputs, "N": outputs, "bits": bits, "block_size": block}


def _check_holds(q: Any) -> tuple[IntFormat, int]:
    """The format of the codes, and the length of the operator's blocks."""
    if not isinstance(q, QArray):
        raise TypeError(f"`q` must be a QArray, but is a {type(q).__name__}.")
    format = q._layout.format
    if q.ndim != 2 or not q.size:
        reason = "it takes a matrix that is not empty"
    elif not isinstance(format, IntFormat) or format.bits > 8:
        reason = "it takes integer codes of up to 8 bits"
    elif q._input.transform or has_offset(q.params) or q.tensor_scale is not None:
        reason = "it takes no permutation, rotation, offset or tensor scale"
    elif q._input.activations is not None:
        reason = "it has no setting for activations. Quantize the weight without `activations`"
    else:
        extent = group_extents(q)[0]
        block = 128 if extent == q.shape[0] else math.gcd(extent, _LONGEST_BLOCK)
        if block >= _SHORTEST_BLOCK:
            return format, block
        reason = "its blocks must run along axis 0, the inputs, and be a multiple of 16 long"
    raise ValueError(f"MatMulNBits cannot hold {q}: {reason}.")


def read_dequantize_linear(
    attributes: dict[str, int], x: Constant, scale: Constant, zero_point: Constant | None = None
) -> QArray:
    if x.dtype.name not in CODE_FORMATS:
        raise ValueError(f"Its codes are {x.dtype}.")
    if zero_point and (zero_point.dtype, zero_point.size) != (x.dtype, scale.size):
        raise ValueError("Its zero points must have the type of its codes, and be one a scale.")
    axis, block_size = attributes.get("axis", 1), attributes.get("block_size") or None
    if (output := attributes.get("output_dtype", 0)) not in (0, *_OUTPUT_DTYPES):
        raise ValueError(f"Its `output_dtype` is {output}: not float32, float16 or bfloat16.")
    has_zero_point = zero_point is not None and Scheme(x.dtype)._takes_zero_point
    scheme = Scheme(
        x.dtype,
        axis=None if scale.size == 1 else axis,
        block_size=None if scale.size == 1 else block_size,
        symmetric=False if has_zero_point else None,
        scale_dtype=scale.dtype,
    )
    groups, format = groups_of(scheme, x.shape), scheme._code_format
    expected = groups if block_size else (int(np.prod(groups)),)
    if scale.size != 1 and scale.shape != expected:
        raise ValueError(f"Its scales have the shape {scale.shape}, but must have {expected}.")
    own_dtype = scale.dtype if scale.dtype in VALUE_DTYPES else FLOAT32

    def data() -> np.ndarray:
        if zero_point and not has_zero_point and zero_point.values().astype(np.float32).any():
            raise ValueError(
                f"{shown(zero_point.name)} is not 0, as zero points of {x.dtype} must be."
            )
        if x.shape and x.shape[-1] * x.bits % 8:
            return pack(x.values().view(np.uint8).reshape(-1, x.shape[-1]), x.bits)
        return x.read_bytes().view(data_dtype(format))

    codes = computed(data_shape(format, x.shape), data_dtype(format), data)
    scales = computed(groups, scale.dtype, scale.values)
    zero_points = None
    if zero_point and has_zero_point:
        integers = integer_dtype(format)
        zero_points = computed(groups, integers, lambda: zero_point.values().astype(integers))
    dtype = _OUTPUT_DTYPES.get(output, own_dtype)
    return qarray(scheme, x.shape, dtype, codes, scales, zero_points)
