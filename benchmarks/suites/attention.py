"""Attention over prompts and for one token, beside jax.nn and torch."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.cases import OURS, Case, Contest, Scope
from benchmarks.contenders import jitted, on_torch, tree_bytes
from benchmarks.data import normal


class Heads(NamedTuple):
    queries: int
    keys: int
    depth: int


MODELS = {"135M": Heads(9, 3, 64), "1B": Heads(32, 8, 64), "8B": Heads(32, 8, 128)}
PROMPTS, CACHE = (256, 2048), 4096
PER_TOKEN = 0, 1, 2
# How each cache is stored, and how far its results may lie from those of float32.
CACHES: dict[str, tuple[Callable[..., Any], float]] = {
    "float32": (np.asarray, 0.01),
    "bfloat16": (partial(jnp.asarray, dtype=jnp.bfloat16), 0.01),
    "int8": (partial(jq.quantize, scheme=jq.Scheme("int8", axis=PER_TOKEN)), 0.03),
    "fp8": (partial(jq.quantize, scheme=jq.Scheme("float8_e4m3fn", axis=PER_TOKEN)), 0.1),
    "q4_0": (partial(jq.quantize, scheme="q4_0"), 0.3),
}


def in_torch(torch: Any, *tensors: Any, is_causal: bool) -> Any:
    """With the heads first, which it prefers."""
    query, key, value = (x.transpose(1, 2).contiguous() for x in tensors[:3])
    attention = torch.nn.functional.scaled_dot_product_attention
    options = {"is_causal": is_causal, "enable_gqa": True}
    return lambda: attention(query, key, value, *tensors[3:], **options).transpose(1, 2)


def contest(heads: Heads, length: int, positions: int, filled: int, cache: str) -> Contest:
    """The peers have no quantized caches, so they always read float32."""
    query = normal(1, length, heads.queries, heads.depth)
    floats = [normal(1, positions, heads.keys, heads.depth, seed=seed) for seed in (1, 2)]
    store, tolerance = CACHES[cache]
    stored, is_causal = [store(x) for x in floats], length > 1
    masks = [np.arange(positions).reshape(1, -1) < filled] if filled < positions else []

    def in_jax(attention: Any, *caches: Any) -> Any:
        def run(query: Any, key: Any, value: Any, mask: Any = None) -> Any:
            return attention(query, key, value, mask=mask, is_causal=is_causal)

        return jitted(run, query, *caches, *masks)

    def figures(seconds: Mapping[str, float]) -> dict[str, float]:
        if is_causal:
            return {"GFLOP/s": 2 * query.size * (length + 1) / seconds[OURS] / 1e9}
        return {"GB/s": tree_bytes(stored) * filled / positions / seconds[OURS] / 1e9}

    entries = {
        OURS: in_jax(jq.dot_product_attention, *stored),
        "jax.nn": in_jax(jax.nn.dot_product_attention, *floats),
        "torch": on_torch(partial(in_torch, is_causal=is_causal), query, *floats, *masks),
    }
    return Contest(entries, tolerance, figures=figures)


def cases(scope: Scope) -> Iterator[Case]:
    models = dict([next(iter(MODELS.items()))]) if scope.quick else MODELS
    prompts, positions = ((32,), 128) if scope.quick else (PROMPTS, CACHE)
    works = {f"a prompt of {n:,}": (n, n, n, "float32") for n in prompts}
    works[f"position 64 of {positions:,}"] = 1, positions, 65, "float32"
    for cache in ["int8"] if scope.quick else CACHES:
        works[f"{positions:,} positions in {cache}"] = 1, positions, positions, cache
    for (model, heads), (name, work) in product(models.items(), works.items()):
        yield Case(f"{model}, {name}", None, partial(contest, heads, *work), fused=True)
