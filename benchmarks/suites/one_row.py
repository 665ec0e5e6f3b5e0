"""One row times each kind of weights, read from memory, beside the same with int4."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.cases import OURS, Case, Contender, Contest, Scope
from benchmarks.contenders import jitted
from benchmarks.data import normal

BASELINE = "int4"
ACTIVATIONS = {"float inputs": None, "int8 inputs": "int8"}
HEADS, HEAD_WIDTH = 8, 128


class Size(NamedTuple):
    weights: int  # In one product.
    bytes: int  # That a call reads: more than the processor's caches hold.


FULL, QUICK = Size(1 << 24, 128 << 20), Size(1 << 18, 1)


class Kind(NamedTuple):
    format: str | jq.Codebook
    block: int | tuple[int, int] | str = 32  # Or "preset", or "tensor" or "output" for one scale.
    scale_dtype: str | None = "float16"
    inputs: int = 4096
    input_dtype: str = "float32"
    is_permuted: bool = False  # Along K, which must then be stored last.

    def scheme(self, summed: int) -> jq.Scheme:
        if self.block == "preset":
            return jq.Scheme(self.format, axis=summed)
        groups: dict[str, Any] = {"axis": summed, "block_size": self.block}
        if isinstance(self.block, str):
            groups = {"axis": None if self.block == "tensor" else 1 - summed}
        elif isinstance(self.block, tuple):
            groups["axis"] = 0, 1
        return jq.Scheme(self.format, scale_dtype=self.scale_dtype, **groups)


PRESETS = "q4_1", "q5_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "binary", "ternary"
# Unsigned formats have zero points.
KINDS = {
    **{f"int{bits}": Kind(f"int{bits}") for bits in range(2, 9)},
    "int8 per output": Kind("int8", "output", "float32"),
    "int4, float32 scales": Kind("int4", scale_dtype="float32"),
    "int4, bfloat16 scales": Kind("int4", scale_dtype="bfloat16"),
    "uint4 with zero points": Kind("uint4"),
    "uint8 with one zero point": Kind("uint8", "tensor", "float32"),
    "mxfp4": Kind("mxfp4", scale_dtype=None),
    "nvfp4": Kind("nvfp4", 16, None),
    "nf4": Kind("nf4", 64, None),
    "a codebook of 8": Kind(jq.Codebook([-1, -0.55, -0.3, -0.1, 0.1, 0.3, 0.55, 1])),
    **{f"trellis{bits}": Kind(f"trellis{bits}", "output") for bits in range(2, 5)},
    "fp8 per output": Kind("float8_e4m3fn", "output", "float32"),
    "fp8 tiles": Kind("float8_e4m3fn", (128, 128), "float32"),
    "int4, K = 576": Kind("int4", inputs=576),
    "int4, K = 4001": Kind("int4", inputs=4001),
    "int4, bfloat16 row": Kind("int4", input_dtype="bfloat16"),
    "int4, permuted": Kind("int4", is_permuted=True),
    **{name: Kind(name, "preset") for name in PRESETS},
    "q5_0, K = 576": Kind("q5_0", "preset", inputs=576),
    "trellis3, K = 576": Kind("trellis3", "output", inputs=576),
}
# Which stored axis is summed.
LAYOUTS = {"(out, in)": 1, "(in, out)": 0}
# Which axis of a (time, heads, dim) cache is summed.
CACHES = {"keys": 2, "values": 0}


class Work(NamedTuple):
    """Products of the same input with equal weights, each at an address of its own."""

    x: np.ndarray
    copies: list[jq.QArray]
    numbers: jax.lax.DotDimensionNumbers

    @property
    def bytes_per_weight(self) -> float:
        return self.copies[0].nbytes / math.prod(self.copies[0].shape)

    def contender(self, activations: str | None) -> Contender:
        def in_turn(x: jax.Array, copies: list[jq.QArray]) -> list[jax.Array]:
            results = []
            for q in copies:
                results.append(jq.dot_general(x, q, self.numbers, activations=activations))
                # As in a model, each product waits for the one before.
                x += 0 * results[-1].reshape(-1)[0]
            return results

        contender = jitted(in_turn, self.x, self.copies, values=None)()
        return replace(contender, repeats=len(self.copies), temporary_bytes=None)


def copies_of(q: jq.QArray, size: Size) -> list[jq.QArray]:
    return [jax.device_put(q, may_alias=False) for _ in range(math.ceil(size.bytes / q.nbytes))]


@lru_cache(maxsize=1)
def matrices(kind: Kind, summed: int, size: Size) -> Work:
    outputs = size.weights // kind.inputs // 64 * 64
    shape = (outputs, kind.inputs) if summed else (kind.inputs, outputs)
    values = normal(size.weights)[: math.prod(shape)].reshape(shape)
    with jq.use_backend("auto"):  # Not strictly, since no kernel encodes a trellis.
        q = jq.quantize(values, kind.scheme(summed))
    if kind.is_permuted:
        q = q.permuted(np.random.default_rng(0).permutation(kind.inputs))
    x = normal(1, kind.inputs, seed=1).astype(jnp.dtype(kind.input_dtype))
    return Work(x, copies_of(q, size), (((1,), (summed,)), ((), ())))


@lru_cache(maxsize=1)
def caches(summed: int, size: Size) -> Work:
    """int8, with a scale for each head at each time."""
    values = normal(size.weights).reshape(-1, HEADS, HEAD_WIDTH)
    q = jq.quantize(values, jq.Scheme("int8", axis=(0, 1)))
    x = normal(HEADS, q.shape[summed], seed=1)
    return Work(x, copies_of(q, size), (((1,), (summed,)), ((0,), (1,))))


@lru_cache(maxsize=2)
def baseline(activations: str | None, size: Size) -> tuple[Work, Contender]:
    work = matrices.__wrapped__(KINDS[BASELINE], LAYOUTS["(out, in)"], size)
    return work, work.contender(activations)


def contest(make: partial[Work], activations: str | None, size: Size) -> Contest:
    work, (int4, yardstick) = make(size), baseline(activations, size)

    def figures(seconds: Mapping[str, float]) -> dict[str, float]:
        weights, int4_weights = (math.prod(w.copies[0].shape) for w in (work, int4))
        ratio = seconds[OURS] / weights / (seconds[BASELINE] / int4_weights)
        larger = max(work.bytes_per_weight / int4.bytes_per_weight, 1)
        rate = work.copies[0].nbytes / seconds[OURS] / 1e9
        return {"time over int4's, by bytes": ratio / larger, "GB/s": rate}

    entries = {OURS: partial(work.contender, activations), BASELINE: lambda: yardstick}
    return Contest(entries, figures=figures)


def cases(scope: Scope) -> Iterator[Case]:
    works = {
        f"{name} {layout}": partial(matrices, KINDS[name], summed)
        for name, (layout, summed) in product(["nf4"] if scope.quick else KINDS, LAYOUTS.items())
        if summed or not KINDS[name].is_permuted
    }
    works |= {f"int8 cache of {name}": partial(caches, summed) for name, summed in CACHES.items()}
    size = QUICK if scope.quick else FULL
    for (name, make), (inputs, activations) in product(works.items(), ACTIVATIONS.items()):
        if activations and name.startswith("fp8"):
            continue  # It has no integer levels, so its inputs stay floats.
        yield Case(f"{name}, {inputs}", None, partial(contest, make, activations, size), fused=True)
