"""Products with 4096 x 4096 quantized weights, beside onnxruntime, qwix and XLA's own dots.

Also a vector search: binary queries times a large binary table, beside the same in float32.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxquant as jq
from benchmarks.cases import OURS, Case, Contender, Contest, Entry, Scope
from benchmarks.contenders import jitted, on_onnxruntime
from benchmarks.data import normal

BLOCK = 32
ROWS = {"1 row": 1, "16 rows": 16, "256 rows": 256}
# Which stored axis is summed.
LAYOUTS = {"(out, in)": 1, "(in, out)": 0}
# The bits and the block of the weights that int8 inputs meet.
INTEGER_WEIGHTS = {"int4": (4, BLOCK), "int8 blocks": (8, BLOCK), "int8 per output": (8, None)}
QUERIES = {"1 query": 1, "256 queries": 256}
TABLE, QUICK_TABLE = (200_000, 768), (500, 256)
# Both operands' schemes.
BINARY = {
    "binary": jq.Scheme("binary"),
    "binary per row": jq.Scheme(jq.Codebook([-1, 1]), axis=0, dense=True),
}


@lru_cache(maxsize=4)
def quantized(bits: int, block: int | None, summed: int, width: int) -> jq.QArray:
    """The same matrix in either layout. Without blocks, it has a scale for each output."""
    weights = normal(width, width) if summed else normal(width, width).T
    axis = summed if block else 1 - summed
    return jq.quantize(weights, jq.Scheme(f"int{bits}", axis=axis, block_size=block))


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


def matmul_n_bits(x: np.ndarray, bits: int, accuracy_level: int) -> Entry:
    """It repacks its weights when the session starts, so it has only its own layout."""
    width = x.shape[1]
    q = quantized(bits, BLOCK, 1, width)
    # Its codes are unsigned, with the zero point in the middle.
    codes = np.asarray(q.data).view(np.uint8) ^ (0x88 if bits == 4 else 0x80)
    weights = {"codes": codes.reshape(width, width // BLOCK, -1), "scales": np.asarray(q.scale)}
    attributes = {"domain": "com.microsoft", "K": width, "N": width, "bits": bits}
    attributes |= {"block_size": BLOCK, "accuracy_level": accuracy_level}
    node = "MatMulNBits", ["x", *weights], attributes
    return on_onnxruntime([node], {"x": x}, np.float32, weights)


def dynamic_quantize_matmul(x: np.ndarray) -> Entry:
    """onnxruntime's product for int8 weights with a scale for each output. It repacks them too."""
    q = quantized(8, None, 0, x.shape[1])
    weights = {"codes": np.asarray(q.codes), "scales": np.asarray(q.scale)[0]}
    node = "DynamicQuantizeMatMul", ["x", *weights], {"domain": "com.microsoft"}
    return on_onnxruntime([node], {"x": x}, np.float32, weights)


def xla_int8_dot(x: np.ndarray, summed: int, *, is_same_work: bool) -> Entry:
    """It has no blocks: a scale for each row of the input, and one for each output."""

    def plain(x: jax.Array, codes: jax.Array, scale: jax.Array) -> jax.Array:
        x_scale = jnp.abs(x).max(-1, keepdims=True) / 127
        steps = jnp.round(x / x_scale).astype(jnp.int8)
        numbers = ((1,), (summed,)), ((), ())
        sums = lax.dot_general(steps, codes, numbers, preferred_element_type=jnp.int32)
        return sums * x_scale * scale.reshape(-1)

    q = quantized(8, None, summed, x.shape[1])
    return jitted(plain, x, q.codes, q.scale, values=np.asarray if is_same_work else None)


def with_qwix(x: np.ndarray, summed: int) -> Contender:
    import qwix

    q = quantized(4, BLOCK, summed, x.shape[1])
    numbers = ((1,), (summed,)), ((), ())
    weights = qwix.QArray(q.codes.astype(jnp.int4), q.scale)
    return jitted(lambda x, weights: qwix.dot_general(x, weights, numbers), x, weights)()


def rate(rows: int, width: int, seconds: Mapping[str, float]) -> dict[str, float]:
    return {"GOP/s": 2 * rows * width * width / seconds[OURS] / 1e9}


def float_contest(summed: int, rows: int, width: int) -> Contest:
    x, q = normal(rows, width, seed=1), quantized(4, BLOCK, summed, width)
    entries = {
        OURS: jitted(partial(times, summed), x, q),
        "float32 jnp": float32_forms(x, q, summed),
        "onnxruntime": matmul_n_bits(x, 4, accuracy_level=1),
        "qwix": [partial(with_qwix, x, layout) for layout in LAYOUTS.values()],
    }
    return Contest(entries, tolerance=1e-4, figures=partial(rate, rows, width))


def int8_input_contest(bits: int, block: int | None, summed: int, rows: int, width: int) -> Contest:
    """All contenders start from float inputs, and quantize them within the call."""

    # Where the peers have no blocks, nor do we.
    activations = "int8" if block else jq.Scheme("int8", axis=0)

    def ours(x: jax.Array, q: jq.QArray) -> jax.Array:
        return jq.matmul(x, q.T if summed else q, activations=activations)

    x = normal(rows, width, seed=1)
    entries: dict[str, Any] = {
        OURS: jitted(ours, x, quantized(bits, block, summed, width)),
        "onnxruntime": matmul_n_bits(x, bits, 4) if block else dynamic_quantize_matmul(x),
    }
    if rows == max(ROWS.values()):
        forms = [xla_int8_dot(x, layout, is_same_work=not block) for layout in LAYOUTS.values()]
        entries["XLA int8 dot"] = forms
    # Each groups the inputs in its own way.
    return Contest(entries, tolerance=0.03, figures=partial(rate, rows, width))


def search_contest(scheme: jq.Scheme, queries: int, shape: tuple[int, int]) -> Contest:
    """The floats are the values that the bits stand for."""
    x, table = jq.quantize(normal(queries, shape[1], seed=1), scheme), binary_table(scheme, shape)
    entries = {
        OURS: jitted(partial(times, 1), x, table),
        "float32 jnp": float32_forms(np.asarray(jq.dequantize(x)), table, 1),
    }
    operations = 2 * queries * table.size
    return Contest(
        entries, tolerance=1e-4, figures=lambda seconds: {"GOP/s": operations / seconds[OURS] / 1e9}
    )


@lru_cache(maxsize=1)
def binary_table(scheme: jq.Scheme, shape: tuple[int, int]) -> jq.QArray:
    # Not `normal`, whose cache would keep all these floats.
    return jq.quantize(np.random.default_rng(0).standard_normal(shape, np.float32), scheme)


def cases(scope: Scope) -> Iterator[Case]:
    width = 128 if scope.quick else 4096
    for (layout, summed), (count, rows) in product(LAYOUTS.items(), ROWS.items()):
        is_longest = rows == max(ROWS.values())
        if scope.quick and not (is_longest and summed):
            continue
        shape = summed, rows, width
        yield Case(f"int4 {layout}, {count}", None, partial(float_contest, *shape), fused=True)
        for name in INTEGER_WEIGHTS if is_longest else ["int4"]:
            contest = partial(int8_input_contest, *INTEGER_WEIGHTS[name], *shape)
            yield Case(f"int8 inputs on {name} {layout}, {count}", None, contest, fused=True)
    for name, (count, queries) in product(["binary"] if scope.quick else BINARY, QUERIES.items()):
        search = partial(
            search_contest, BINARY[name], queries, QUICK_TABLE if scope.quick else TABLE
        )
        yield Case(f"search in {name}, {count}", None, search, fused=True)
