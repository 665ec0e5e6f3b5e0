"""onnxruntime's QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear, on finite inputs."""

from functools import cache

import numpy as np
import pytest
from bits import assert_same_bits
from value_checks import Case, check
from value_samples import given_params, narrowed, near_ties

import jaxquant as jq
from jaxquant import Scheme

pytestmark = pytest.mark.conformance

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
helper, numpy_helper = onnx.helper, onnx.numpy_helper


def run_graph(nodes, x, constants, outputs, opset=21):
    graph = helper.make_graph(
        nodes,
        "oracle",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(outputs, {"x": x})


@cache
def round_trip(scheme, shape):
    params = given_params(scheme, shape)
    x = near_ties(scheme, shape, params)
    x = np.where(np.abs(x) < 1e6, x, 0)
    scale = params.scale if scheme.block_size else params.scale.squeeze()
    zero_point = np.zeros(scale.shape) if params.zero_point is None else params.zero_point
    zero_point = zero_point.reshape(scale.shape)
    layout = {"axis": scheme.axis or 0, "block_size": scheme.block_size or 0}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **layout),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **layout),
    ]
    (y,) = run_graph(nodes, x, {"s": scale, "z": narrowed(zero_point, scheme.format)}, ["y"])

    def function(x):
        return jq.dequantize(jq.quantize(x, scheme, scale, zero_point))

    return Case(str(scheme), function, (x,), y)


@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        (Scheme("uint8"), (5003,)),
        (Scheme("int8", axis=1), (2, 49, 7, 9)),
        (Scheme("uint16", axis=-1), (67, 64)),
        (Scheme("int16", axis=0), (9, 301)),
        (Scheme("int4", axis=1, block_size=32), (20, 100)),
        (Scheme("uint4", axis=0, block_size=16), (40, 50)),
        (Scheme("float8_e4m3fn", axis=1, block_size=32), (60, 100)),
        (Scheme("float8_e5m2", axis=0), (40, 101)),
    ],
    ids=str,
)
def test_quantize_and_dequantize_linear(scheme, shape, backend):
    check(round_trip(scheme, shape))


def test_from_opset_23_a_float16_quotient_is_rounded_unless_precision_is_float():
    x, scale = np.float16(np.random.default_rng(0).standard_normal(5000)), np.array(0.03, "float16")

    def theirs(opset, **precision):
        node = helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **precision)
        return run_graph([node], x, {"s": scale, "z": np.array(0, np.int8)}, ["q"], opset)[0]

    codes = jq.quantize(x, "int8", scale).data
    assert_same_bits(codes, theirs(21))
    assert_same_bits(codes, theirs(23, precision=onnx.TensorProto.FLOAT))
    assert 0.005 < np.mean(codes != theirs(23)) < 0.02
    quotient = jq.quantize(x, "float16", scale).codes
    assert_same_bits(jq.cast(quotient, "int8", rounding="nearest_even"), theirs(23))


def test_dynamic_quantize_linear(backend):
    rng, names = np.random.default_rng(0), ["q", "s", "z"]
    node = helper.make_node("DynamicQuantizeLinear", ["x"], names)
    for offset in np.linspace(-5, 5, 21):
        x = narrowed((rng.standard_normal(1001) + offset) * 10 ** rng.uniform(-5, 5))
        codes, scale, zero_point = run_graph([node], x, {}, names)
        q = jq.quantize(x, "uint8")
        assert_same_bits(q.data, codes, inputs=x)
        assert_same_bits(q.scale, scale[None])
        assert_same_bits(q.zero_point, zero_point[None])
