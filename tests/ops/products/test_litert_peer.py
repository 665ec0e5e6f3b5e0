"""An int8 dense layer against LiteRT's reference kernels. Skipped where LiteRT is missing."""

import numpy as np
import pytest
from bits import assert_same_bits

import jaxquant as jq

flatbuffers = pytest.importorskip("flatbuffers")
litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")


def filled(table, **fields):
    vars(table).update(fields)
    return table


def run_layer(operator, options, *tensors):
    """Each tensor is (array, scales, zero point): the input, weights, bias and output."""
    buffers, described = [schema.BufferT()], []
    for index, (array, scale, zero_point) in enumerate(tensors):
        is_constant = index in (1, 2)
        if is_constant:
            buffers.append(filled(schema.BufferT(), data=array.ravel().view(np.uint8)))
        scale = np.atleast_1d(scale).tolist()
        parameters = {"scale": scale, "zeroPoint": [zero_point] * len(scale)}
        tensor = filled(
            schema.TensorT(),
            shape=list(array.shape),
            type=getattr(schema.TensorType, array.dtype.name.upper()),
            buffer=index * is_constant,
            quantization=filled(schema.QuantizationParametersT(), **parameters),
        )
        described.append(tensor)
    node = filled(
        schema.OperatorT(),
        inputs=[0, 1, 2],
        outputs=[3],
        builtinOptionsType=getattr(schema.BuiltinOptions, type(options).__name__[:-1]),
        builtinOptions=options,
    )
    graph = filled(schema.SubGraphT(), tensors=described, inputs=[0], outputs=[3], operators=[node])
    code = filled(schema.OperatorCodeT(), builtinCode=operator, deprecatedBuiltinCode=operator)
    model = filled(
        schema.ModelT(), version=3, operatorCodes=[code], subgraphs=[graph], buffers=buffers
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")

    interpreter = litert.Interpreter(
        model_content=bytes(builder.Output()),
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, tensors[0][0])
    interpreter.invoke()
    return interpreter.get_tensor(3)


@pytest.mark.parametrize("scales", [1, 48], ids=["per tensor", "per channel"])
@pytest.mark.parametrize("layer", ["FULLY_CONNECTED", "CONV_2D"])
def test_dense_layer(layer, scales, backend):
    rng = np.random.default_rng(0)
    x, w = rng.integers(-128, 128, (300, 20), np.int8), rng.integers(-3, 4, (48, 20), np.int8)
    bias = rng.integers(-500, 500, 48, np.int32)
    x_scale, y_scale = np.float32([0.05, 0.011])
    w_scale = np.float32(rng.uniform(0.005, 0.03, scales))

    if layer == "CONV_2D":
        options = filled(schema.Conv2DOptionsT(), strideW=1, strideH=1)
        pixels, rounding, other = (slice(None), None, None), "double", "single_away"
    else:
        options = schema.FullyConnectedOptionsT()
        pixels, rounding, other = (), "single_away", "double"
    expected = run_layer(
        getattr(schema.BuiltinOperator, layer),
        options,
        (x[pixels], x_scale, 7),
        (w[pixels], w_scale, 0),
        (bias, x_scale * w_scale, 0),
        (np.zeros((300, 48), np.int8)[pixels], y_scale, -5),
    ).reshape(300, 48)

    inputs = jq.QArray.from_codes(x, "int8", x_scale, 7)
    weights = jq.QArray.from_codes(w, jq.Scheme("int8", axis=0), w_scale)
    sums = jq.matmul(inputs, weights.T, preferred_element_type=np.int32)
    multiplier = jq.fixed_point_multiplier(np.float64(x_scale) * w_scale / y_scale)

    def codes(rounding):
        return jq.requantize(sums, "int8", *multiplier, -5, bias=bias, rounding=rounding)

    assert_same_bits(codes(rounding), expected)
    assert not np.array_equal(codes(other), expected)


def test_fully_connected_rounds_a_float64_product_and_so_differs_at_ties():
    x = np.arange(-128, 128, dtype=np.int8)[:, None]
    theirs = run_layer(
        schema.BuiltinOperator.FULLY_CONNECTED,
        schema.FullyConnectedOptionsT(),
        (x, 1.0, 0),
        (np.ones((1, 1), np.int8), 1.0, 0),
        (np.zeros(1, np.int32), 1.0, 0),
        (np.zeros_like(x), 6.0, 0),
    )
    product = x * np.float64(1 / 6)
    assert_same_bits(theirs, np.int8(np.trunc(product + np.copysign(0.5, product))))

    # In 31 bits, 1/6 is a little too small.
    multiplier = jq.fixed_point_multiplier(1 / 6)
    ours = jq.requantize(np.int32(x), "int8", *multiplier, rounding="single_away")
    assert_same_bits(ours, theirs - np.sign(x) * (x % 6 == 3))
