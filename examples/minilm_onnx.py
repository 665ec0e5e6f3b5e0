"""Dequantizes every weight of a quantized ONNX model, and compares the bits with onnxruntime's.

The first run downloads 23 MB. Needs `pip install ".[examples]"`.
"""

import argparse
import os
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

import jaxquant as jq

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
# What XLA uses, so that onnxruntime gets as many.
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class Weight(NamedTuple):
    """The inputs of ONNX's DequantizeLinear. A vector of scales runs along the last axis."""

    quantized: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray


def load_weights() -> dict[str, Weight]:
    model = onnx.load(hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx", revision=REVISION))
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    names = [name.removesuffix("_quantized") for name in tensors if name.endswith("_quantized")]
    return {name: Weight(*(tensors[f"{name}_{part}"] for part in Weight._fields)) for name in names}


def with_jaxquant(weights: dict[str, Weight]) -> Callable[[], list[jax.Array]]:
    arrays = [
        jq.QArray.from_codes(
            codes, jq.Scheme(codes.dtype, axis=-1 if scale.ndim else None), scale, zero_point
        )
        for codes, scale, zero_point in weights.values()
    ]
    dequantize_all = jax.jit(lambda arrays: [jq.dequantize(q) for q in arrays])
    return lambda: jax.block_until_ready(dequantize_all(arrays))


def with_onnxruntime(weights: dict[str, Weight]) -> Callable[[], list[np.ndarray]]:
    # As inputs and not initializers, which it could dequantize once and for all.
    inputs, nodes = {}, []
    for name, weight in weights.items():
        parts = {f"{name}_{part}": array for part, array in weight._asdict().items()}
        nodes.append(helper.make_node("DequantizeLinear", parts, [name], axis=-1))
        inputs |= parts
    describe = helper.make_tensor_value_info
    graph = helper.make_graph(
        nodes,
        "dequantize",
        [describe(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in inputs.items()],
        [describe(name, onnx.TensorProto.FLOAT, None) for name in weights],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, inputs)


def median_milliseconds(run: Callable[[], Any]) -> float:
    # onnxruntime's threads spin for a while after a call, and would slow whatever is timed next.
    time.sleep(0.3)
    return 1e3 * statistics.median(timeit.repeat(run, number=1, repeat=21))


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    backends = jq.available_backends()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=backends, default=backends[-1])
    backend = parser.parse_args().backend

    weights = load_weights()
    count = sum(weight.quantized.size for weight in weights.values())
    print(f"{REPOSITORY}: {len(weights)} quantized weights with {count:,} values")
    # Strict, so that a call that no kernel serves is an error instead of running in JAX.
    with jq.use_backend(backend, strict=True):
        ours, theirs = with_jaxquant(weights), with_onnxruntime(weights)
        differing = sum(
            np.count_nonzero(np.asarray(a).view(np.uint32) != b.view(np.uint32))
            for a, b in zip(ours(), theirs(), strict=True)
        )
        print(f"Values that differ from onnxruntime's in any bit: {differing}\n")
        for name, run in ((f"jaxquant ({backend})", ours), ("onnxruntime", theirs)):
            print(f"{name:<20}{median_milliseconds(run):>8.2f} ms")
    if differing:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
