"""Bad input is refused at trace time, by an error that names the argument, value and choices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import QArray, QParams, Scheme, compat

X = np.ones((4, 6), np.float32)
CODES = np.ones((4, 6), np.uint8)
SUM = ((1,), (0,)), ((), ())


def q(scheme="int8"):
    return jq.quantize(X, scheme)


def with_leaves(change):
    return jq.dequantize(jax.tree.map(change, q("uint8")))


# Each message must hold the parts between bars, in order.
VALUE_ERRORS = {
    "`dtype`|'uint8'|'int77'": lambda: jq.cast(X, "int77"),
    "`dtype`|'complex64'": lambda: jq.cast(X, np.complex64),
    "`dtype`|int3|`quantize`|`fake_quantize`": lambda: jq.cast(X, "int3"),
    "`dtype`|mxfp4|`quantize`": lambda: jq.cast(X, "mxfp4"),
    "`dtype`|FloatFormat|`quantize`": lambda: jq.cast(X, jq.FloatFormat(3, 3)),
    "`dtype`|float8_e8m0fnu|scale": lambda: jq.cast(X, jnp.float8_e8m0fnu),
    "`dtype`|int64|jax_enable_x64": lambda: jq.cast(X, "int64"),
    "`rounding`|'nearest_even'|'up'": lambda: jq.cast(X, "int8", rounding="up"),
    "`overflow`|'wrap'|'nonfinite'": lambda: jq.cast(X, "int8", overflow="nonfinite"),
    "`overflow`|'saturate'|'wrap'": lambda: jq.cast(X, "float16", overflow="wrap"),
    "`overflow`|float4_e2m1fn": lambda: jq.cast(X, "float4_e2m1fn", overflow="nonfinite"),
    "stochastic|`key`": lambda: jq.quantize(X, "int8", rounding="stochastic"),
    "`x`|4294967296|wrap": lambda: jq.cast([2**32], "float32"),
    "`x`|one shape": lambda: jq.cast([[1], [2, 3]], "int8"),
    "`format`|'int1'|int2 to int16|nf4": lambda: jq.quantize(X, "int1"),
    "`format`|'float32'": lambda: jq.quantize(X, jnp.float32),
    "`axis` is 2|-2 to 1": lambda: q(Scheme("int8", axis=2)),
    "`axis` is -3": lambda: jq.quantize_gradient(X, Scheme("int8", axis=-3)),
    "`axis` is 1|1 batch": lambda: jq.calibrate(X, Scheme("int8", axis=1, batch_dims=1)),
    "`axis`|twice": lambda: q(Scheme("int8", axis=(0, -2))),
    "`axis`|0 axes": lambda: jq.fake_quantize(1.0, "mxfp4"),
    "`batch_dims` is 3|2 axes": lambda: q(Scheme("int8", batch_dims=3)),
    "`block_size`|at least 1|0": lambda: Scheme("int8", block_size=0),
    "`block_size`|each axis": lambda: Scheme("int8", axis=(0, 1), block_size=4),
    "`scale_dtype`|'float16'|'int8'": lambda: Scheme("int8", scale_dtype="int8"),
    "`scale_rule|e8m0": lambda: Scheme("int8", scale_rule="ceil"),
    "`convention`|'onnx'|'acl'": lambda: Scheme("int8", convention="acl"),
    "fbgemm|integer": lambda: Scheme("mxfp8", convention="fbgemm"),
    "`symmetric=False`|zero point": lambda: Scheme("nf4", symmetric=False),
    "`narrow_range`|integer": lambda: Scheme("float8_e5m2", narrow_range=True),
    "nvfp4|`scale_dtype`": lambda: Scheme("nvfp4", scale_dtype="float32"),
    "16 bits|17": lambda: jq.FloatFormat(8, 8),
    "`bias`=200": lambda: jq.FloatFormat(4, 3, bias=200),
    "`values`|increasing": lambda: jq.Codebook([1, 0]),
    "`values`|2 to 256": lambda: jq.Codebook([1]),
    "`scale`|not zero|0.0": lambda: jq.quantize(X, "int8", 0.0),
    "`scale`|finite|nan": lambda: jq.fake_quantize(X, "int8", np.nan),
    "`scale`|float32|1e+39": lambda: jq.quantize(X, "int8", 1e39),
    "`scale`|positive|-1": lambda: jq.quantize(X, "mxfp8", -1.0),
    "`scale`|inf": lambda: QArray.from_codes(CODES, "uint8", np.inf),
    "`scale`|(6,)|`axis`": lambda: jq.quantize(X, "int8", X[0]),
    "`scale`|(6,)|(4, 1) or (4,)": lambda: jq.quantize(X, Scheme("int8", axis=0), X[0]),
    "`scale`|(4, 6)|(4, 2)": lambda: jq.quantize(X, Scheme("int8", block_size=3), X),
    "`scale`|ambiguous": lambda: jq.quantize(
        np.ones((2, 3, 2)), Scheme("int8", axis=(2, 0)), np.ones((2, 2))
    ),
    "`scale` is None": lambda: jq.quantize(X, "uint8", zero_point=3),
    "`tensor_scale`|0.0": lambda: jq.quantize(X, "nvfp4", QParams(1.0, tensor_scale=0.0)),
    "`zero_point`|[0, 255]|256": lambda: jq.quantize(X, "uint8", 1.0, 256),
    "`zero_point`|[-7, 7]|-8": lambda: jq.quantize(X, Scheme("int4", narrow_range=True), 1, -8),
    "`zero_point`|float8_e5m2|1": lambda: jq.quantize(X, "float8_e5m2", 1.0, 1),
    "`zero_point`|int32|1": lambda: jq.quantize(X, "int32", 1.0, 1),
    "`zero_point`|(3,)": lambda: jq.quantize(X, "int8", 1.0, [1, 2, 3]),
    "`zero_point`|QParams": lambda: jq.quantize(X, "int8", QParams(1.0), 1),
    "`rounding`|codebook|'floor'": lambda: jq.quantize(X, "nf4", rounding="floor"),
    "`dtype`|'bfloat16'|'int8'": lambda: jq.dequantize(q(), "int8"),
    "`bias`|(4,)|(4, 6)": lambda: jq.dequantize(q(), bias=X[:, 0]),
    "`method`|'mse'|'kl'": lambda: jq.calibrate(X, "int8", "kl"),
    "`percentile`|[50, 100]|0.99": lambda: jq.calibrate(X, "int8", percentile=0.99),
    "`decay`|[0, 1)|1": lambda: jq.RunningRange.start("int8", (2,), decay=1),
    "`x`|(4, 6)|started": lambda: jq.RunningRange.start(Scheme("int8", axis=0), (3, 6)).update(X),
    "`estimator`|a function|'ste'": lambda: jq.fake_quantize(X, "int8", estimator="ste"),
    "`estimator`|(4, 6)|(5,)": lambda: jq.fake_quantize(X, "int8", estimator=lambda *_: np.ones(5)),
    "`codes`|[-8, 7]|8": lambda: QArray.from_codes([7, 8], "int4", 1.0),
    "`codes`|[0, 2]|3": lambda: QArray.from_codes([3], jq.Codebook([0, 1, 2]), 1.0),
    "`codes`|[0, 15]|-1": lambda: QArray.from_codes([-1], "float4_e2m1fn", 1.0),
    "`data`|(3,)|2 bytes": lambda: QArray.from_packed(b"abc", (4,), "int4", 1.0),
    "`data`|(4, 6)|(6, 4)": lambda: QArray.from_packed(CODES, (6, 8), "int4", 1.0),
    "`data`|[0, 255]|256": lambda: QArray.from_packed([256], (2,), "int4", 1.0),
    "`shape`|-1": lambda: QArray.from_packed(b"a", (-1,), "int4", 1.0),
    "(4, 6)|contracting|6 and 4": lambda: X @ q(),
    "()|one axis": lambda: jq.matmul(1.0, q()),
    "batch axes": lambda: np.ones((2, 1, 4)) @ jq.quantize(np.ones((3, 4, 6)), "int8"),
    "contracting|(6,) and (4,)": lambda: jq.dot_general(X, q(), SUM),
    "`dimension_numbers`|0 to 1": lambda: jq.dot_general(X, q(), (((2,), (0,)), ((), ()))),
    "recision|best": lambda: jq.dot_general(X.T, q(), SUM, "best"),
    "`preferred_element_type`|'int8'": lambda: jq.matmul(X.T, q(), preferred_element_type="int8"),
    "int32|contracting axis": lambda: jq.matmul(
        q().T, q(Scheme("int8", axis=0)), preferred_element_type="int32"
    ),
    "`shift`|[-31, 30]|31": lambda: jq.requantize(CODES, "int8", 1 << 30, 31),
    "`multiplier`|-1": lambda: jq.requantize(CODES, "int8", -1, 0),
    "`multiplier`|(4,)|(4, 6)": lambda: jq.requantize(CODES, "int8", [1] * 4, 0),
    "`zero_point`|[-128, 127]|128": lambda: jq.requantize(CODES, "int8", 1, 0, 128),
    "`rounding`|'double'|'floor'": lambda: jq.requantize(CODES, "int8", 1, 0, rounding="floor"),
    "`real`|-0.5": lambda: jq.fixed_point_multiplier(-0.5),
    "`real`|nan": lambda: jq.fixed_point_multiplier([1.0, np.nan]),
    "`x`|3 axes|(4, 6)": lambda: compat.quantize_minmax(X),
    "`min_max`|(2,)|(3,)": lambda: compat.dequantize_minmax(CODES[None], [1.0, 2.0, 3.0]),
    "`scale`|one number|(6,)": lambda: compat.bolt_dequantize(CODES, X[0]),
    "`bias`|vector|(4, 6)": lambda: compat.bolt_dequantize(CODES, 1.0, X),
}

TYPE_ERRORS = {
    "`x`|complex": lambda: jq.cast([1j], "int8"),
    "`x`|None": lambda: jq.quantize(None, "int8"),
    "`x`|<U4": lambda: jq.cast("int8", X),
    "`x`|key": lambda: jq.cast(jax.random.key(0), "int8"),
    "`x`|floats|uint8": lambda: jq.fake_quantize(CODES, "int8"),
    "`x`|QArray": lambda: jq.fake_quantize(q(), "int8"),
    "`dtype`|'int8'|None": lambda: jq.cast(X, None),
    "`dtype`|array": lambda: jq.cast(X, X),
    "`key`|0": lambda: jq.cast(X, "int8", rounding="stochastic", key=0),
    "`key`|[2]": lambda: jq.cast(
        X, "int8", rounding="stochastic", key=jax.random.split(jax.random.key(0))
    ),
    "`rounding`|'floor'|1": lambda: jq.cast(X, "int8", rounding=1),
    "`format`|8": lambda: jq.quantize(X, 8),
    "`axis`|integer|0.5": lambda: Scheme("int8", axis=0.5),
    "`symmetric`|True or False|'yes'": lambda: Scheme("int8", symmetric="yes"),
    "`scale`|bools": lambda: jq.quantize(X, "int8", True),
    "`zero_point`|bools": lambda: jq.quantize(X, "int8", 1.0, True),
    "`scale`|uint8|view": lambda: jq.quantize(X, "mxfp8", np.uint8(127)),
    "`scale` is None": lambda: QArray.from_codes(CODES, "uint8", None),
    "`q`|ndarray|from_codes": lambda: jq.dequantize(CODES),
    "`fused`|1": lambda: jq.dequantize(q(), fused=1),
    "`fused`|[]": lambda: compat.bolt_dequantize(CODES, 1.0, fused=[]),
    "`percentile`|'99'": lambda: jq.calibrate(X, "int8", percentile="99"),
    "`codes`|integers|float32": lambda: QArray.from_codes(X, "int8", 1.0),
    "`codes`|'int3'|float64": lambda: QArray.from_codes([1.0], "int3", 1.0),
    "`codes`|'nf4'|float64": lambda: QArray.from_codes([1.0], "nf4", 1.0),
    "`codes`|float8_e5m2": lambda: QArray.from_codes(X.astype(jnp.float8_e5m2), "mxfp8", 1.0),
    "`data`|uint8|int32": lambda: QArray.from_packed(np.int32([1]), (8,), "int4", 1.0),
    "`data`|uint8|bfloat16": lambda: with_leaves(lambda leaf: leaf.astype(jnp.bfloat16)),
    "`scale`|float32|uint8": lambda: with_leaves(lambda leaf: leaf.astype(jnp.uint8)),
    "`dimension_numbers`|1": lambda: jq.dot_general(X, q(), 1),
    "int32|two QArrays": lambda: jq.matmul(X.T, q(), preferred_element_type="int32"),
    "`acc`|integers|float32": lambda: jq.requantize(X, "int8", 1, 0),
    "`real`|traced": lambda: jax.jit(jq.fixed_point_multiplier)(0.5),
    "`codes`|int8, uint8 or int32|int16": lambda: compat.bolt_dequantize(np.int16([1]), 1.0),
}


def assert_refused(call, error, parts):
    with pytest.raises(error, match="(?s)" + ".*".join(map(re.escape, parts.split("|")))):
        jax.eval_shape(call)


@pytest.mark.parametrize("parts", VALUE_ERRORS)
def test_a_bad_value(parts):
    assert_refused(VALUE_ERRORS[parts], ValueError, parts)


@pytest.mark.parametrize("parts", TYPE_ERRORS)
def test_a_bad_type(parts):
    assert_refused(TYPE_ERRORS[parts], TypeError, parts)


def test_jax_parameters_follow_the_formula_unchecked():
    assert jq.quantize([1.0, -1.0], "int8", jnp.float32(0)).codes.tolist() == [127, -128]
    assert jq.quantize([-100.0, 0.0], "uint8", 1.0, jnp.int32(300)).codes.tolist() == [200, 255]


def test_codes_from_a_checkpoint_may_have_a_zero_scale():
    assert jq.dequantize(QArray.from_codes([3], "int8", 0.0)).tolist() == [0.0]
