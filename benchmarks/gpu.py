"""Times products, a decoding step and conversions on a GPU, beside bfloat16 and torch.

    python -m benchmarks.gpu [--filter TEXT] [--backend NAME] [--quick]

Copies of the weights take turns within one program, or CUDA graph, so that neither the GPU's cache
nor a call from Python is what is timed.
"""

import argparse
import importlib.metadata
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks import report
from benchmarks.cases import COPY, OURS, Case, Contender, Contest, Entry
from benchmarks.timing import Effort, measure

SCHEMES = {
    "int8": jq.Scheme("int8", axis=0),
    "fp8": jq.Scheme("float8_e4m3fn", axis=0),
    "uint4 in 128s": jq.Scheme("uint4", block_size=128, scale_dtype="float16"),
}
_CALLS = 4  # That are queued at once.
_TORCH_GROUP = 128


class Decoder(NamedTuple):
    vocabulary: int
    depth: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int


DECODERS = {
    "8B": Decoder(128256, 32, 4096, 14336, 32, 8),
    "1B": Decoder(128256, 16, 2048, 8192, 32, 8),
}


@partial(jax.jit, static_argnums=0)
def _normal(shape: tuple[int, ...]) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16) * shape[-1] ** -0.5


def in_turns(function: Callable[..., Any], copies: int, *arguments: Any, **options: Any) -> Entry:
    def build() -> Contender:
        each = [jax.tree.map(jnp.copy, arguments) for _ in range(copies)]
        once = jax.jit(function)
        program = jax.jit(lambda each: [once(*own) for own in each])

        def run() -> Any:
            results = [program(each) for _ in range(_CALLS)]
            return jax.block_until_ready(results[-1][0])

        return Contender(run, repeats=copies * _CALLS, **options)

    return build


def on_torch(bind: Callable[..., Callable[[], Any]], copies: int) -> Entry:
    """`bind(torch)` makes operands of its own, and gives the call to time."""

    def build() -> Contender:
        import torch

        if not torch.cuda.is_available():
            raise ModuleNotFoundError("torch for CUDA")
        calls, graph = [bind(torch) for _ in range(copies)], torch.cuda.CUDAGraph()
        calls[0]()
        with torch.cuda.graph(graph):
            for call in calls:
                call()

        def run() -> Any:
            for _ in range(_CALLS):
                graph.replay()
            torch.cuda.synchronize()
            return calls  # Which hold the operands.

        return Contender(run, None, repeats=copies * _CALLS, close=torch.cuda.empty_cache)

    return build


def torch_int4(m: int, n: int, k: int, torch: Any) -> Callable[[], Any]:
    x = torch.randn(m, k, device="cuda").bfloat16()
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    scales = torch.randn(k // _TORCH_GROUP, n, 2, device="cuda").bfloat16()
    packed = torch._convert_weight_to_int4pack(codes, 8)
    return lambda: torch._weight_int4pack_mm(x, packed, _TORCH_GROUP, scales)


def torch_fp8(m: int, n: int, k: int, torch: Any) -> Callable[[], Any]:
    x, w = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))
    one = torch.ones((), device="cuda")
    return lambda: torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16)


def _copies(size: int, rows: int = 1) -> int:
    """Enough for several times a GPU's cache, and for much longer than a call takes."""
    return int(np.clip((1 << 30) // size // (1 + rows // 256), 2, 48))


def product(name: str, m: int, n: int, k: int, activations: Any = None) -> Contest:
    x, copies = _normal((m, k)), _copies(n * k, m)
    q = jq.quantize(_normal((n, k)), SCHEMES.get(name, name))
    entries = {
        OURS: in_turns(lambda x, q: jq.matmul(x, q.T, activations=activations), copies, x, q),
        "bfloat16": in_turns(lambda x, w: x @ w.T, copies, x, jq.dequantize(q)),
    }
    if name == "uint4 in 128s":
        entries["torch"] = on_torch(partial(torch_int4, m, n, k), copies)
    return Contest(entries, tolerance=0.02)


def fp8_product(m: int, n: int, k: int) -> Contest:
    x, q = (jq.quantize(_normal((rows, k)), "float8_e4m3fn") for rows in (m, n))
    copies, times = _copies(n * k, m), lambda x, w: x @ w.T
    return Contest(
        {
            OURS: in_turns(times, copies, x, q),
            "bfloat16": in_turns(times, copies, jq.dequantize(x), jq.dequantize(q)),
            "torch": on_torch(partial(torch_fp8, m, n, k), copies),
        }
    )


def decode(model: Decoder, weights: Any, cache: Any, token: jax.Array) -> jax.Array:
    """The logits of a Llama's next token, with a full cache that it replaces the last place of."""

    def normed(x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)

    x = weights["embedding"][token]
    for layer, (keys, values) in zip(weights["layers"], cache, strict=True):
        h = normed(x)
        query, key, value = ((h @ layer[name].T).reshape(-1, keys.shape[-1]) for name in "qkv")
        keys, values = keys.at[-1].set(key), values.at[-1].set(value)
        x += jax.nn.dot_product_attention(query[None], keys, values).ravel() @ layer["o"].T
        h = normed(x)
        x += (jax.nn.silu(h @ layer["gate"].T) * (h @ layer["up"].T)) @ layer["down"].T
    return normed(x) @ weights["head"].T


def decoding_step(model: Decoder, name: str) -> Contest:
    width, kv_width = model.width, model.width // model.heads * model.kv_heads
    shapes = dict.fromkeys("qo", (width, width)) | dict.fromkeys("kv", (kv_width, width))
    shapes |= dict.fromkeys(("gate", "up"), (model.mlp_width, width))
    layer = {key: _normal(s) for key, s in (shapes | {"down": (width, model.mlp_width)}).items()}
    table = _normal((model.vocabulary, width))
    cache = [(_normal((1024, model.kv_heads, width // model.heads)),) * 2] * model.depth

    def entry(step: Any, convert: Callable[[jax.Array], Any]) -> Entry:
        layers, head = [jax.tree.map(convert, layer)] * model.depth, convert(table)
        weights = {"embedding": head, "layers": layers, "head": head}
        return in_turns(step, 1, weights, cache, jnp.int32(0), values=None)

    step, quantize = partial(decode, model), partial(jq.quantize, scheme=SCHEMES.get(name, name))
    return Contest({OURS: entry(jq.quantized(step), quantize), "bfloat16": entry(step, jnp.copy)})


def conversion(operation: str, name: str, side: int) -> Contest:
    x, scheme = _normal((side, side)), SCHEMES.get(name, name)
    q, copies = jq.quantize(x, scheme), _copies(2 * x.size)
    moved, quantize = x.nbytes + q.nbytes, partial(jq.quantize, scheme=scheme)
    function, source = (quantize, x) if operation == "quantize" else (jq.dequantize, q)
    entries = {
        OURS: in_turns(function, copies, source, values=None),
        COPY: in_turns(jnp.invert, copies, jnp.zeros(moved // 8, jnp.uint32), values=None),
    }
    return Contest(entries, bytes_moved=moved)


def cases(quick: bool) -> Iterator[tuple[str, Case]]:
    side = 256 if quick else 8192

    def products(names: Sequence[str], rows: Sequence[int], n: int, k: int) -> Iterator[Any]:
        for name in names:
            for m in rows:
                label = f"{name}, {m} x {k} to {n}"
                yield "products", Case(label, None, partial(product, name, m, n, k))

    yield from products(["q4_0", "int8"], [1, 16, 64, 256, 2048], side, side)
    others = "uint4 in 128s", "mxfp4", "nvfp4", "nf4", "q4_k", "q6_k", "q8_0", "fp8"
    yield from products(others, [1, 16], side, side)
    for n, k in (side // 2, side // 2), (7 * side // 4, side // 2), (side // 8, side // 2):
        yield from products(["q4_0"], [1, 16], n, k)
    for m in 1, 2048:
        contest = partial(product, "q4_0", m, side, side, "int8")
        yield "products", Case(f"q4_0 with int8 inputs, {m} x {side} to {side}", None, contest)
    contest = partial(fp8_product, side // 4, side, side)
    yield "products", Case(f"fp8 on both sides, {side // 4} x {side} to {side}", None, contest)
    for size, model in ({"tiny": Decoder(64, 2, 64, 128, 4, 2)} if quick else DECODERS).items():
        yield "decoding", Case(f"{size} in q4_0", None, partial(decoding_step, model, "q4_0"))
    for operation in "quantize", "dequantize":
        for name in "int8", "q8_0", "mxfp4", "nf4", "q4_0", "float8_e4m3fn":
            contest = partial(conversion, operation, name, side)
            yield "conversions", Case(f"{operation} {name}", None, contest)


def main() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch needs memory too.
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--filter", action="append", metavar="TEXT", help="repeatable")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--quick", action="store_true", help="a smoke run, on any device")
    arguments = parser.parse_args()
    results: dict[str, list[Any]] = {}
    for suite, case in cases(arguments.quick):
        if any(text in case.name for text in arguments.filter or [""]):
            result = measure(case, arguments.backend, Effort(3, 0 if arguments.quick else 0.02))
            print(f"{case.name}: {report.progress_line(result)}", flush=True)
            results.setdefault(suite, []).append(result)
    setup = f"{jax.devices()[0].device_kind}, jax {importlib.metadata.version('jax')}"
    print(f"\n{report.as_markdown(f'{setup}, backend {arguments.backend}', results)}", end="")


if __name__ == "__main__":
    main()
