"""Contenders on each runtime. All get the same threads, and allocate results as they usually do."""

import ctypes
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jaxquant as jq
from benchmarks.cases import Contender, Entry

# XLA sizes its pool by the cores that the process may use, so `taskset` sets this for everyone.
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_HELPERS = ThreadPoolExecutor(THREADS)

# An operator, its inputs and its attributes. The input "_" is the previous node's output.
Node = tuple[str, Sequence[str], Mapping[str, Any]]


def _same(result: Any) -> Any:
    return result


def eager(function: Callable[..., Any], *arguments: Any, values: Any = _same) -> Entry:
    def build() -> Contender:
        on_device = jax.tree.map(
            lambda leaf: jax.device_put(leaf) if hasattr(leaf, "dtype") else leaf, arguments
        )
        return Contender(_blocking(function, on_device), values)

    return build


def jitted(function: Callable[..., Any], *arguments: Any, values: Any = _same) -> Entry:
    """Scales belong among the `arguments`, where the compiler cannot fold them."""

    def build() -> Contender:
        compiled, on_device = jax.jit(function), jax.device_put(arguments)

        def temporary_bytes() -> int:
            return compiled.lower(*on_device).compile().memory_analysis().temp_size_in_bytes

        return Contender(_blocking(compiled, on_device), values, temporary_bytes=temporary_bytes)

    return build


def _blocking(function: Callable[..., Any], arguments: Sequence[Any]) -> Callable[[], Any]:
    # `jax.block_until_ready` walks the tree in Python, which would count against a QArray.
    def run() -> Any:
        result = first = function(*arguments)
        while isinstance(first, tuple | list):
            first = first[0]
        # The outputs of one computation become ready together.
        (first.data if type(first) is jq.QArray else first).block_until_ready()
        return result

    return run


def on_torch(bind: Callable[..., Callable[[], Any]], *arrays: np.ndarray) -> Entry:
    """`bind(torch, *tensors)` does any setup, and returns the call to time."""

    def build() -> Contender:
        import torch

        torch.set_num_threads(THREADS)
        warnings.filterwarnings("ignore", ".*quantize_per_tensor.*deprecated")

        def to_tensor(array: np.ndarray) -> Any:
            raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
            return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape).clone()

        def values(tensor: Any) -> np.ndarray:
            return (tensor.int_repr() if tensor.is_quantized else tensor).float().numpy()

        return Contender(bind(torch, *map(to_tensor, arrays)), values, spins=True)

    return build


def onnx_type(dtype: Any) -> int:
    from onnx.helper import np_dtype_to_tensor_dtype

    return np_dtype_to_tensor_dtype(np.dtype(dtype))


def onnx_session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Its threads still spin from one timed call to the next, but the pause after them is short.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "3000")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def on_onnxruntime(
    nodes: Sequence[Node],
    inputs: Mapping[str, np.ndarray],
    dtype: Any,
    weights: Mapping[str, np.ndarray] | None = None,
) -> Entry:
    """A chain of `nodes` with a result of `dtype`. It may repack `weights` before the timing."""

    def build() -> Contender:
        import onnxruntime

        session = onnx_session(_onnx_model(nodes, inputs, dtype, weights or {}))
        if ml_dtypes.bfloat16 not in (dtype, *(array.dtype for array in inputs.values())):
            return Contender(lambda: session.run(None, inputs)[0], spins=True)

        # `run` takes and returns NumPy's own types only.
        wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
        wrapped = {
            name: wrap(array.view(f"u{array.itemsize}"), onnx_type(array.dtype))
            for name, array in inputs.items()
        }

        def values(result: Any) -> np.ndarray:
            raw = ctypes.string_at(result.data_ptr(), result.tensor_size_in_bytes())
            return np.frombuffer(raw, dtype)

        return Contender(lambda: session.run_with_ort_values(None, wrapped)[0], values, spins=True)

    return build


def _onnx_model(
    nodes: Sequence[Node],
    inputs: Mapping[str, np.ndarray],
    dtype: Any,
    weights: Mapping[str, np.ndarray],
) -> bytes:
    from onnx import helper, numpy_helper

    def make_node(index: int, operator: str, names: Sequence[str], attributes: Any) -> Any:
        names = [f"y{index - 1}" if name == "_" else name for name in names]
        attributes = {
            name: onnx_type(value) if name == "to" else value for name, value in attributes.items()
        }
        return helper.make_node(operator, names, [f"y{index}"], **attributes)

    describe = helper.make_tensor_value_info
    graph = helper.make_graph(
        [make_node(index, *node) for index, node in enumerate(nodes)],
        "benchmark",
        [describe(name, onnx_type(array.dtype), array.shape) for name, array in inputs.items()],
        [describe(f"y{len(nodes) - 1}", onnx_type(dtype), None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def _on_threads(function: Callable[..., Any], threads: int, *arrays: np.ndarray) -> Contender:
    """A yardstick that gives each thread an equal part of every array."""
    own, *others = zip(*(np.array_split(array, threads) for array in arrays), strict=True)

    def run() -> None:
        pending = [_HELPERS.submit(function, *part) for part in others]
        function(*own)
        for future in pending:
            future.result()

    return Contender(run, values=None)


def memory_copy(bytes_moved: int) -> list[Entry]:
    """As many bytes read and written, into memory that is already mapped: the practical limit."""

    def build(threads: int) -> Contender:
        target, source = (np.ones(bytes_moved // 2, np.uint8) for _ in range(2))
        return _on_threads(np.copyto, threads, target, source)

    return [lambda: build(1), lambda: build(THREADS)]


def memory_read(count: int) -> list[Entry]:
    """Ways to read `count` bytes and do next to nothing with them."""
    width = 2048
    matrix = np.ones((max(count // 4 // width, 1), width), np.float32)
    return [
        lambda: _on_threads(np.max, THREADS, matrix.view(np.uint8)),
        jitted(jnp.sum, matrix, values=None),
        # These two read several rows at once, which keeps more requests in flight.
        jitted(jnp.matmul, matrix, matrix[0], values=None),
        lambda: Contender(partial(np.matmul, matrix, matrix[0]), values=None, spins=True),
    ]


def tree_bytes(*trees: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trees))
