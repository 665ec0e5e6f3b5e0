"""Products with 4096 x 4096 quantized weights, beside MatMulNBits, qwix and float32 jnp."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.cases import OURS, Case, Contender, Contest, Entry, Scope
from benchmarks.contenders import jitted, on_onnxruntime
from benchmarks.data import normal

BLOCK = 32
ROWS = {"1 row": 1, "16 rows": 16, "256 rows": 256}
# Which stored axis is summed.
LAYOUTS = {"(out, in)": 1, "(in, out)": 0}
OTHER_FORMATS = ("int8", "float8_e4m3fn", "mxfp4", "nvfp4", "nf4")


@lru_cache(maxsize=2)
def quantized(format: str, summed: int, width: int) -> jq.QArray:
    """The same matrix in either layout. 8-bit formats have one scale for each output."""
    weights = normal(width, width) if summed else normal(width, width).T
    if format in ("int8", "float8_e4m3fn"):
        return jq.quantize(weights, jq.Scheme(format, axis=1 - summed))
    block_size = BLOCK if format == "int4" else None
    return jq.quantize(weights, jq.Scheme(format, axis=summed, block_size=block_size))


def times(summed: int, x: Any, weights: Any) -> jax.Array:
    return x @ (weights.T if summed else weights)


def float32_forms(x: np.ndarray, q: jq.QArray, summed: int) -> list[Entry]:
    in_out = jq.dequantize(q.T if summed else q)
    out_in = in_out.T
    return [
        jitted(partial(times, 0), x, in_out),
        # Not `x @ weights.T`, for which XLA may copy the whole matrix.
        jitted(partial(jnp.einsum, "ri,oi->ro"), x, out_in),
        jitted(lambda x, weights: (weights @ x.T).T, x, out_in),
    ]


def matmul_n_bits(x: np.ndarray, accuracy_level: int) -> Entry:
    """It repacks its weights when the session starts, so it has only its own layout."""
    width = x.shape[1]
    q = quantized("int4", 1, width)
    weights = {
        # Its codes are unsigned, with a zero point of 8.
        "codes": (np.asarray(q.data) ^ 0x88).reshape(width, -1, BLOCK // 2),
        "scales": np.asarray(q.scale),
    }
    attributes = {"domain": "com.microsoft", "K": width, "N": width, "bits": 4}
    attributes |= {"block_size": BLOCK, "accuracy_level": accuracy_level}
    node = "MatMulNBits", ["x", *weights], attributes
    return on_onnxruntime([node], {"x": x}, np.float32, weights)


def with_qwix(x: np.ndarray, summed: int) -> Contender:
    import qwix

    q = quantized("int4", summed, x.shape[1])
    numbers = ((1,), (summed,)), ((), ())
    weights = qwix.QArray(q.codes.astype(jnp.int4), q.scale)
    return jitted(lambda x, weights: qwix.dot_general(x, weights, numbers), x, weights)()


def float_contest(format: str, summed: int, rows: int, width: int) -> Contest:
    x, q = normal(rows, width, seed=1), quantized(format, summed, width)
    entries = {
        OURS: jitted(partial(times, summed), x, q),
        "float32 jnp": float32_forms(x, q, summed),
    }
    if format == "int4":
        entries["onnxruntime"] = matmul_n_bits(x, accuracy_level=1)
        entries["qwix"] = [partial(with_qwix, x, layout) for layout in LAYOUTS.values()]
    return Contest(entries, tolerance=1e-4)


def int8_input_contest(summed: int, rows: int, width: int) -> Contest:
    """Both contenders start from float inputs, and quantize them in blocks within the call."""

    def ours(x: jax.Array, q: jq.QArray) -> jax.Array:
        return times(summed, jq.quantize(x, jq.Scheme("int8", block_size=BLOCK)), q)

    x, q = normal(rows, width, seed=1), quantized("int4", summed, width)
    return Contest({OURS: jitted(ours, x, q), "onnxruntime": matmul_n_bits(x, accuracy_level=4)})


def cases(scope: Scope) -> Iterator[Case]:
    width = 128 if scope.quick else 4096
    for (layout, summed), (count, rows) in product(LAYOUTS.items(), ROWS.items()):
        shape = summed, rows, width
        yield Case(f"int4 {layout}, {count}", None, partial(float_contest, "int4", *shape))
        name = f"int8 inputs on int4 {layout}, {count}"
        yield Case(name, None, partial(int8_input_contest, *shape))
    for format, (layout, summed) in product(OTHER_FORMATS, LAYOUTS.items()):
        contest = partial(float_contest, format, summed, 1, width)
        yield Case(f"{format} {layout}, 1 row", None, contest)
