"""cast between the common types, beside jitted jnp, onnxruntime, torch and a memory copy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.cases import COPY, OURS, Case, Contest, Scope
from benchmarks.contenders import Node, jitted, memory_copy, on_onnxruntime, on_torch
from benchmarks.data import normal, square

# The source, the target, and what every contender does besides converting.
CASTS = [
    ("float32", "bfloat16", ""),
    ("bfloat16", "float32", ""),
    ("float32", "float16", ""),
    ("float16", "float32", ""),
    ("float32", "int32", ""),
    ("float32", "int8", "rounded"),
    ("uint8", "float32", ""),
    ("int32", "uint8", "saturated"),
    ("int8", "int16", ""),
]


def cast_contest(source: str, target: str, extra: str, size: int) -> Contest:
    # In range, except for "saturated": the peers' plain casts wrap, and are not made to clamp.
    x = normal(*square(size))
    x = (x * 16 if "float" in source else (x * 128).astype(np.int32)).astype(jnp.dtype(source))
    inputs = {"x": x}
    nodes: list[Node] = []
    if extra == "rounded":
        nodes.append(("Round", ["x"], {}))
    elif extra == "saturated":
        inputs |= {"low": np.array(0, source), "high": np.array(255, source)}
        nodes.append(("Clip", list(inputs), {}))
    nodes.append(("Cast", ["_" if nodes else "x"], {"to": jnp.dtype(target)}))

    def before(x: Any) -> Any:
        return x.round() if extra == "rounded" else x.clip(0, 255) if extra == "saturated" else x

    def with_torch(torch: Any, x: Any) -> Callable[[], Any]:
        dtype = getattr(torch, target)
        return lambda: before(x).to(dtype)

    rounding = "nearest_even" if extra == "rounded" else None
    moved = x.nbytes + x.size * jnp.dtype(target).itemsize
    entries = {
        OURS: jitted(lambda x: jq.cast(x, target, rounding=rounding), x),
        "jnp": jitted(lambda x: before(x).astype(target), x),
        "onnxruntime": on_onnxruntime(nodes, inputs, jnp.dtype(target)),
        "torch": on_torch(with_torch, x),
        COPY: memory_copy(moved),
    }
    return Contest(entries, bytes_moved=moved)


def cases(scope: Scope) -> Iterator[Case]:
    for size in scope.sizes or (12, 16, 20, 24):
        for source, target, extra in CASTS:
            name = f"cast {source} to {target} {extra}".strip()
            yield Case(name, size, partial(cast_contest, source, target, extra, size))
