"""A ResNet as an ONNX model, quantized by onnxruntime's own tool."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from examples.resnet18 import ConvNorm, ResNet18

INPUT = "images"


def float_model(model: ResNet18, side: int) -> onnx.ModelProto:
    """It takes what ours takes. Each batch norm is folded away, as an exporter would do."""
    nodes, constants = [], []

    def constant(array: Any) -> str:
        constants.append(numpy_helper.from_array(np.asarray(array), f"w{len(constants)}"))
        return constants[-1].name

    def node(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"y{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def conv_norm(layer: ConvNorm, x: str) -> str:
        conv, norm = layer.conv, layer.norm
        kernel, scale, bias, mean, variance = (
            np.asarray(w[...]) for w in (conv.kernel, norm.scale, norm.bias, norm.mean, norm.var)
        )
        gain = scale / np.sqrt(variance + np.float32(norm.epsilon))
        folded = constant((kernel * gain).transpose(3, 2, 0, 1)), constant(bias - mean * gain)
        return node("Conv", x, *folded, strides=[conv.strides] * 2, pads=[conv.padding] * 4)

    x = node("Relu", conv_norm(model.stem, node("Transpose", INPUT, perm=[0, 3, 1, 2])))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in model.blocks:
        change = conv_norm(block.second, node("Relu", conv_norm(block.first, x)))
        if hasattr(block, "third"):
            change = conv_norm(block.third, node("Relu", change))
        x = node("Relu", node("Add", change, conv_norm(block.shortcut, x) if block.shortcut else x))
    x = node("Flatten", node("GlobalAveragePool", x))
    logits = node("Gemm", x, constant(model.head.kernel[...]), constant(model.head.bias[...]))

    def floats(name: str, *shape: int) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])]

    ends = floats(INPUT, side, side, 3), floats(logits, model.head.out_features)
    graph = helper.make_graph(nodes, "resnet", *ends, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def int8_model(model: ResNet18, batches: Sequence[np.ndarray], seven_bits: bool) -> bytes:
    """Static ranges from `batches`, and a scale for each channel of the weights.

    Without VNNI, its fastest kernels add pairs of products in 16 bits, which only 7-bit signed
    weights cannot overflow. Unsigned weights take other kernels, which are safe with all 8.
    """
    feeds, types = ({INPUT: batch} for batch in batches), quantization.QuantType
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        quantization.quant_pre_process(
            float_model(model, side=batches[0].shape[1]), source, skip_symbolic_shape=True
        )
        quantization.quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            reduce_range=seven_bits,
            activation_type=types.QUInt8,
            weight_type=types.QInt8 if seven_bits else types.QUInt8,
        )
        return target.read_bytes()
