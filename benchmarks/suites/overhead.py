"""The JAX backend, compile time and eager calls, each beside plain jnp."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.cases import OURS, Case, Contender, Contest, Scope
from benchmarks.contenders import eager
from benchmarks.data import normal
from benchmarks.suites import affine, casts, formats, training

ON_JAX_BACKEND = {
    "dequantize int8 per tensor",
    "dequantize int8 per axis NHWC",
    "quantize int8 per tensor",
    "quantize int8 per axis NHWC",
    "cast float32 to bfloat16",
    "cast float16 to float32",
    "cast float32 to int8 rounded",
    "cast int32 to uint8 saturated",
    "cast float32 to float8_e4m3fn",
    "dequantize int4 blocks, last axis",
    "calibrate and quantize int8 blocks, last axis",
    "fake_quantize int8 per tensor, forward",
}


def beside_naive_jnp(case: Case) -> Contest:
    """Another suite's contest, with only the first and most obvious of its jnp forms."""
    contest = case.prepare()
    forms = contest.entries["jnp"]
    entries = {OURS: contest.entries[OURS], "jnp": forms if callable(forms) else forms[0]}
    return dataclasses.replace(contest, entries=entries, bytes_moved=None)


def compile_contest(depth: int) -> Contest:
    """Tracing, lowering and compiling, with every cache emptied first."""
    x, weights = normal(8, 256), normal(256, 256)

    def model(layers: Any, x: jax.Array) -> jax.Array:
        for weights, bias in layers:
            x = jax.nn.relu(x @ weights + bias)
        return x

    def compiling(weights: Any) -> Contender:
        def run() -> None:
            jax.clear_caches()
            jax.jit(model).lower([(weights, x[0])] * depth, x).compile()

        return Contender(run, values=None)

    q = jq.quantize(weights, jq.Scheme("int4", axis=0, block_size=32))
    return Contest({OURS: partial(compiling, q), "jnp": partial(compiling, weights)})


def eager_calls() -> dict[str, tuple[Any, Any]]:
    """Our call and the jnp lines that it replaces, each as a function and its arguments."""
    x, scale, zero_point = normal(16, 16) * 16, np.float32(0.37), np.int8(3)
    q = jq.quantize(x, "int8", scale, zero_point)
    params = scale, zero_point

    def quantize(x: jax.Array, *params: Any) -> jq.QArray:
        return jq.quantize(x, "int8", *params)

    return {
        "quantize": ((quantize, x, *params), (affine.plain_quantize, x, *params)),
        "quantize with Python scalars": (
            (quantize, x, 0.37, 3),
            (lambda x: jnp.clip(jnp.round(x / 0.37) + 3, -128, 127).astype(jnp.int8), x),
        ),
        "dequantize": ((jq.dequantize, q), (affine.plain_dequantize, q.codes, *params)),
        "cast": (
            (lambda x: jq.cast(x, jnp.int8, rounding="nearest_even"), x),
            (lambda x: jnp.clip(jnp.round(x), -128, 127).astype(jnp.int8), x),
        ),
        "fake_quantize": (
            (lambda x, scale: jq.fake_quantize(x, "int8", scale), x, scale),
            (partial(training.straight_through, 8), x, scale),
        ),
        "matmul": (
            (lambda x, q: x @ q, x, q),
            (lambda x, *q: x @ affine.plain_dequantize(*q), x, q.codes, *params),
        ),
    }


EAGER = (
    "quantize",
    "quantize with Python scalars",
    "dequantize",
    "cast",
    "fake_quantize",
    "matmul",
)


def eager_contest(name: str) -> Contest:
    ours, plain = eager_calls()[name]
    return Contest(
        {OURS: eager(*ours, values=lambda y: getattr(y, "codes", y)), "jnp": eager(*plain)}
    )


def cases(scope: Scope) -> Iterator[Case]:
    for suite in (affine, casts, formats, training):
        for case in suite.cases(Scope(scope.sizes or [24])):
            if case.name in ON_JAX_BACKEND:
                contest = partial(beside_naive_jnp, case)
                yield Case(f"JAX backend: {case.name}", case.size, contest, backend="jax")
    for name in EAGER:
        yield Case(f"eager {name}, 256 values", None, partial(eager_contest, name))
    depth = 2 if scope.quick else 50
    yield Case(f"compile {depth} int4 layers", None, partial(compile_contest, depth))
