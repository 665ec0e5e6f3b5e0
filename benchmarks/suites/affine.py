"""dequantize and quantize, beside jitted jnp, onnxruntime, torch and a memory copy."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.cases import COPY, OURS, Case, Contest, Entry, Scope
from benchmarks.contenders import jitted, memory_copy, on_onnxruntime, on_torch
from benchmarks.data import normal, square

CHANNELS = 64
AXES = {"per tensor": None, "per axis NCHW": 1, "per axis NHWC": 3}
GROUPINGS = [*(("int8", grouping) for grouping in AXES), ("uint8", "per tensor")]
GROUPINGS += [("int16", "per tensor")]
TORCH_TYPES = {"int8": "qint8", "uint8": "quint8"}


class Affine(NamedTuple):
    """A batch of images, its codes, and the parameters between them."""

    x: np.ndarray
    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int | None

    @property
    def scheme(self) -> jq.Scheme:
        return jq.Scheme(self.codes.dtype, axis=self.axis)

    def broadcastable(self) -> list[np.ndarray]:
        shape = [CHANNELS if axis == self.axis else 1 for axis in range(4)]
        return [leaf.reshape(shape if leaf.ndim else ()) for leaf in (self.scale, self.zero_point)]

    def on_onnxruntime(self, operator: str, source: np.ndarray, dtype: Any) -> Entry:
        inputs = {"x": source, "scale": self.scale, "zero_point": self.zero_point}
        return on_onnxruntime([(operator, list(inputs), {"axis": self.axis or 0})], inputs, dtype)


def affine(dtype: str, axis: int | None, size: int) -> Affine:
    image = square(min(size - 6, 12))
    x = normal(1 << size).reshape((-1, *image, CHANNELS) if axis == 3 else (-1, CHANNELS, *image))
    limits = np.iinfo(dtype)
    scale = np.linspace(6, 9, CHANNELS, dtype=np.float32) / (limits.max - limits.min)
    zero_point = ((limits.min + limits.max) // 2 + np.arange(3, CHANNELS + 3) % 7).astype(dtype)
    if axis is None:
        scale, zero_point = scale[0, ...], zero_point[0, ...]
    # The low bits of the floats are as good as random codes, and quick to make.
    return Affine(x, x.view(np.int32).astype(dtype), scale, zero_point, axis)


def plain_dequantize(codes: jax.Array, scale: Any, zero_point: Any) -> jax.Array:
    return (codes.astype(jnp.float32) - zero_point) * scale


def plain_quantize(x: jax.Array, scale: Any, zero_point: jax.Array) -> jax.Array:
    limits = jnp.iinfo(zero_point.dtype)
    codes = jnp.clip(jnp.round(x / scale) + zero_point, limits.min, limits.max)
    return codes.astype(zero_point.dtype)


def our_dequantize(data: Affine, **options: Any) -> Entry:
    q = jq.QArray.from_codes(data.codes, data.scheme, data.scale, data.zero_point)
    return jitted(jq.dequantize, q, **options)


def our_quantize(data: Affine, values: Any = attrgetter("codes")) -> Entry:
    scheme = data.scheme

    def quantize(x: jax.Array, scale: jax.Array, zero_point: jax.Array) -> jq.QArray:
        return jq.quantize(x, scheme, scale, zero_point)

    return jitted(quantize, data.x, data.scale, data.zero_point, values=values)


def torch_dequantize(data: Affine) -> list[Entry]:
    def arithmetic(torch: Any, codes: Any, scale: Any, zero_point: Any) -> Callable[[], Any]:
        return lambda: codes.float().sub_(zero_point).mul_(scale)

    def native(torch: Any, codes: Any, scale: Any, zero_point: Any) -> Callable[[], Any]:
        if data.axis is None:
            q = torch._make_per_tensor_quantized_tensor(codes, float(scale), int(zero_point))
        else:
            params = scale.flatten().double(), zero_point.flatten().long()
            q = torch._make_per_channel_quantized_tensor(codes, *params, data.axis)
        return q.dequantize

    ways = [arithmetic, native] if data.codes.dtype.name in TORCH_TYPES else [arithmetic]
    return [on_torch(way, data.codes, *data.broadcastable()) for way in ways]


def torch_quantize(data: Affine) -> list[Entry]:
    dtype, limits = data.codes.dtype.name, np.iinfo(data.codes.dtype)

    def arithmetic(torch: Any, x: Any, scale: Any, zero_point: Any) -> Callable[[], Any]:
        target = getattr(torch, dtype)
        return lambda: (
            (x / scale).round_().add_(zero_point).clamp_(limits.min, limits.max).to(target)
        )

    def native(torch: Any, x: Any, scale: Any, zero_point: Any) -> Callable[[], Any]:
        target = getattr(torch, TORCH_TYPES[dtype])
        if data.axis is None:
            return partial(torch.quantize_per_tensor, x, float(scale), int(zero_point), target)
        params = scale.flatten().double(), zero_point.flatten().long()
        return partial(torch.quantize_per_channel, x, *params, data.axis, target)

    ways = [arithmetic, native] if dtype in TORCH_TYPES else [arithmetic]
    return [on_torch(way, data.x, *data.broadcastable()) for way in ways]


def affine_contest(operation: str, dtype: str, axis: int | None, size: int) -> Contest:
    data = affine(dtype, axis, size)
    if operation == "quantize":
        ours, plain, torch_ways = our_quantize, plain_quantize, torch_quantize
        operator, source, result = "QuantizeLinear", data.x, data.codes
    else:
        ours, plain, torch_ways = our_dequantize, plain_dequantize, torch_dequantize
        operator, source, result = "DequantizeLinear", data.codes, data.x
    moved = source.nbytes + result.nbytes
    entries = {
        OURS: ours(data),
        "jnp": jitted(plain, source, *data.broadcastable()),
        "onnxruntime": data.on_onnxruntime(operator, source, result.dtype),
        "torch": torch_ways(data),
        COPY: memory_copy(moved),
    }
    if axis is not None:
        entries["ours per tensor"] = ours(affine(dtype, None, size), values=None)
    return Contest(entries, bytes_moved=moved, figures=over_the_faster_runtime)


def over_the_faster_runtime(seconds: Mapping[str, float]) -> dict[str, float]:
    times = [seconds[name] for name in ("onnxruntime", "torch") if name in seconds]
    return {"the faster of the two": min(times) / seconds[OURS]} if times else {}


def neighbours_contest(size: int) -> Contest:
    """XLA fuses the jnp version into one loop, but cannot fuse anything into a kernel."""
    data = affine("int8", None, size)

    def ours(x: jax.Array, *params: jax.Array) -> jax.Array:
        return jq.quantize(jnp.maximum(x + 0.5, 0), "int8", *params).codes >> 1

    def plain(x: jax.Array, *params: jax.Array) -> jax.Array:
        return plain_quantize(jnp.maximum(x + 0.5, 0), *params) >> 1

    arguments = data.x, data.scale, data.zero_point
    return Contest({OURS: jitted(ours, *arguments), "jnp": jitted(plain, *arguments)})


def cases(scope: Scope) -> Iterator[Case]:
    for size in scope.sizes or (12, 20, 22, 24):
        for operation in ("dequantize", "quantize"):
            for dtype, grouping in GROUPINGS:
                contest = partial(affine_contest, operation, dtype, AXES[grouping], size)
                yield Case(f"{operation} {dtype} {grouping}", size, contest)
        yield Case("between fusable neighbours: quantize", size, partial(neighbours_contest, size))
