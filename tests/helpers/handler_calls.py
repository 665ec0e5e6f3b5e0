"""Well-formed calls of each handler, recorded so that they can be changed and made directly."""

from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax import lax

import jaxquant as jq
from jaxquant._backends.cpu.backend import CpuBackend
from jaxquant._backends.cpu.handlers import target, why_no_handlers
from jaxquant._types.qarray import with_input

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 40), np.float32)
BLOCKS = jq.Scheme("uint4", block_size=16)
BY_PIXEL = jq.Scheme("uint8", block_size=8)
LAST = "NHWC", "OHWI", "NHWC"
IMAGES = RNG.standard_normal((2, 6, 6, 16), np.float32)


# Their scales end within a run, and their 3- and 5-bit codes within a byte.
WIDE = RNG.standard_normal((11, 300), np.float32)


def times_preset(name, rows, activations=None, axis=1):
    q = jq.quantize(WIDE if axis else WIDE.T, jq.Scheme(name, axis=axis))
    return jq.matmul(WIDE[:rows], q.T if axis else q, activations=activations)


def trellis(bits):
    return jq.quantize(WIDE[:, :288], jq.Scheme(f"trellis{bits}", axis=0), np.ones(11))


def times_bits(rows):
    return jq.quantize(WIDE[:rows], "binary") @ jq.quantize(WIDE, "binary").T


def convolve(outputs, scheme, groups=1, activations=None):
    filters = jq.quantize(np.ones((outputs, 3, 3, 16 // groups), np.float32), scheme)
    geometry = (1, 1), "SAME", None, None, LAST, groups
    return jq.conv_general_dilated(IMAGES, filters, *geometry, activations=activations)


def two_layers():
    def model(w):
        conv = partial(
            lax.conv_general_dilated,
            rhs=w,
            window_strides=(1, 1),
            padding="SAME",
            dimension_numbers=LAST,
        )
        return jax.nn.relu(conv(jax.nn.relu(conv(IMAGES) + IMAGES)))

    low, high = np.float32([-1, 2]).reshape(2, 1, 1, 1, 1)
    filters = jq.quantize(np.ones((16, 3, 3, 16), np.float32), "int8")
    return jq.quantized(model)(
        with_input(filters, activations=jq.Scheme("uint8"), low=low, high=high)
    )


def ragged_dot(activations=None):
    stack = jq.quantize(np.stack([X, X]), BLOCKS).mT
    return jq.ragged_dot(X, stack, [1, 2], activations=activations)


def attend(length, scheme):
    cache = jq.quantize(WIDE.reshape(1, -1, 3, 20), scheme)
    query, mask = np.ones((1, length, 6, 20), np.float32), np.ones((length, 55), bool)
    return jq.dot_product_attention(query, cache, cache, mask=mask, is_causal=True)


# Each name begins with that of the handler.
CALLERS = {
    "cast": lambda: jq.cast(X, "float8_e5m2", rounding="stochastic", key=jax.random.key(0)),
    "quantize": lambda: jq.quantize(X, jq.Scheme("nf4", block_size=8), np.ones((3, 5))),
    "tangent": lambda: jax.grad(lambda x: jq.fake_quantize(x, BLOCKS, np.ones((3, 3))).sum())(X),
    "dequantize": lambda: jq.dequantize(jq.quantize(X, BLOCKS), bias=X[0]),
    "requantize": lambda: jq.requantize(X.view(np.int32), "int8", 1 << 30, [-1] * 40, bias=3),
    "extremes": lambda: jq.RunningRange.start(BLOCKS, X.shape).update(X),
    "calibrate": lambda: jq.quantize(X, BLOCKS),
    "matmul": lambda: X @ jq.quantize(X, BLOCKS).T,
    "integer_matmul": lambda: jq.quantize(X, "uint8") @ jq.quantize(X, BLOCKS).T,
    "quantize dense": lambda: jq.quantize(
        WIDE, jq.Scheme("int3", dense=True), 1.0, rounding="floor"
    ),
    "dequantize dense": lambda: jq.dequantize(jq.quantize(WIDE, jq.Scheme("int5", dense=True))),
    "matmul with offsets": lambda: times_preset("q5_1", 9),
    "matmul with two levels": lambda: times_preset("q3_k", 1, axis=0),
    "integer_matmul with two levels": lambda: times_preset("q5_k", 1, "int8"),
    "dequantize a trellis": lambda: jq.dequantize(trellis(3)),
    "matmul with a trellis": lambda: WIDE[:1, :288] @ trellis(4).T,
    "integer_matmul with a trellis": lambda: jq.matmul(
        WIDE[:, :288], trellis(2).T, activations="int8"
    ),
    "binary_matmul": lambda: times_bits(3),
    "binary_matmul of one row": lambda: times_bits(1),
    "matmul with picks": ragged_dot,
    "integer_matmul with picks": lambda: ragged_dot("uint8"),
    "attention": lambda: attend(1, BLOCKS),
    "attention of many rows": lambda: attend(20, "nf4"),
    "convolution": lambda: convolve(5, BLOCKS),
    "convolution depthwise": lambda: convolve(16, "int8", groups=16),
    "convolution by pixel": lambda: convolve(6, "uint8", groups=2, activations=BY_PIXEL),
    "convolution by image": lambda: convolve(5, "int8", activations=jq.Scheme("uint8")),
    "epilogue of a convolution": two_layers,
}


class HandlerCall(NamedTuple):
    name: str
    operands: list[Any]
    results: list[jax.ShapeDtypeStruct]
    attributes: dict[str, Any]

    def run(self):
        assert why_no_handlers() is None
        call = jax.ffi.ffi_call(target(self.name), self.results)
        return jax.device_get(jax.jit(lambda *xs: call(*xs, **self.attributes))(*self.operands))


def random_bytes(shape, dtype):
    """No value in a buffer may make a handler fail."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return RNG.integers(256, size=size, dtype=np.uint8).view(dtype).reshape(shape)


@cache
def recorded(name):
    return record(name.split()[0], CALLERS[name])


def record(name, caller):
    spying = mock.patch.object(CpuBackend, "code", autospec=True, side_effect=CpuBackend.code)
    with spying as spy, jq.use_backend("auto"):
        jax.jit(lambda: caller()).lower()
    backend, call = next(c.args for c in spy.call_args_list if c.args[1].plan.name == name)
    operands = [random_bytes(x.shape, x.dtype) for x in jax.tree.leaves(call.operands)]
    results = [jax.ShapeDtypeStruct(*y) for y in call.plan.results(call.operands) if y]
    return HandlerCall(name, operands, results, backend.code(call).attributes)
