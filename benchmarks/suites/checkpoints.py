"""Loading 1 GB of each format, beside reading its file, and the memory that takes."""

import atexit
import functools
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

import jaxquant as jq
from benchmarks.cases import OURS, Case, Contender, Contest, Scope

# The feed-forward matrices of Llama 3 8B, as (out, in).
SHAPES = (14336, 4096), (4096, 14336)
READ = "read"
PIECE_BYTES = 1 << 25

# Given a random generator and (out, in), the tensors of one module, by what each adds to its name.
Module = Callable[[np.random.Generator, int, int], dict[str, np.ndarray]]

# In a process of its own, since the system only reports the highest mark so far.
PEAK_MEMORY = """
import re, sys, jax, jaxquant
def memory(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
checkpoint = jaxquant.load_checkpoint(sys.argv[1])
jax.device_put(0)
before = memory("VmRSS")
sizes = [tensor.nbytes for tensor in jax.block_until_ready(list(checkpoint.values()))]
print((memory("VmHWM") - before - sum(sizes)) / max(sizes))
"""


def noise(random: np.random.Generator, dtype: Any, *shape: int) -> np.ndarray:
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(random.bytes(count), dtype).reshape(shape)


def plain(random: np.random.Generator, rows: int, columns: int) -> dict[str, np.ndarray]:
    return {"weight": noise(random, ml_dtypes.bfloat16, rows, columns)}


def fp8(random: np.random.Generator, rows: int, columns: int) -> dict[str, np.ndarray]:
    return {
        "weight": noise(random, ml_dtypes.float8_e4m3fn, rows, columns),
        "weight_scale_inv": np.ones((rows // 128, columns // 128), np.float32),
    }


def mxfp4(random: np.random.Generator, rows: int, columns: int) -> dict[str, np.ndarray]:
    return {
        "down_proj_blocks": noise(random, np.uint8, 1, rows, columns // 32, 16),
        "down_proj_scales": noise(random, np.uint8, 1, rows, columns // 32),
    }


def mlx(random: np.random.Generator, rows: int, columns: int) -> dict[str, np.ndarray]:
    groups = np.ones((rows, columns // 64), np.float16)
    words = noise(random, np.uint32, rows, columns // 8)
    return {"weight": words, "scales": groups, "biases": groups}


def compressed(random: np.random.Generator, rows: int, columns: int) -> dict[str, np.ndarray]:
    return {
        "weight_packed": noise(random, np.int32, rows, columns // 8),
        "weight_scale": np.ones((rows, columns // 128), np.float16),
        "weight_shape": np.array([rows, columns]),
    }


def awq(random: np.random.Generator, rows: int, columns: int) -> dict[str, np.ndarray]:
    return {
        "qweight": noise(random, np.int32, columns, rows // 8),
        "qzeros": noise(random, np.int32, columns // 128, rows // 8),
        "scales": np.ones((columns // 128, rows), np.float16),
    }


def gptq(
    random: np.random.Generator, rows: int, columns: int, bits: int = 4, act_order: bool = False
) -> dict[str, np.ndarray]:
    groups = np.arange(columns, dtype=np.int32) // 128
    return {
        "qweight": noise(random, np.int32, columns * bits // 32, rows),
        "qzeros": noise(random, np.int32, columns // 128, rows * bits // 32),
        "scales": np.ones((columns // 128, rows), np.float16),
        "g_idx": random.permutation(groups) if act_order else groups,
    }


def nf4(random: np.random.Generator, rows: int, columns: int) -> dict[str, np.ndarray]:
    state = {"quant_type": "nf4", "dtype": "bfloat16", "shape": [rows, columns], "blocksize": 64}
    state |= {"nested_blocksize": 256, "nested_offset": 0.5}
    table = jq.dequantize(jq.QArray.from_codes(np.arange(16), "nf4", 1.0))
    return {
        "weight": noise(random, np.uint8, rows * columns // 2, 1),
        "weight.quant_map": np.asarray(table),
        "weight.absmax": noise(random, np.uint8, rows * columns // 64),
        "weight.nested_quant_map": np.linspace(-1, 1, 256, dtype=np.float32),
        "weight.nested_absmax": np.ones(rows * columns // 64 // 256, np.float32),
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), np.uint8),
    }


def method(name: str, **settings: Any) -> dict[str, Any]:
    return {"quantization_config": {"quant_method": name, **settings}}


INT4_GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}
SAFETENSORS: dict[str, tuple[Module, dict[str, Any]]] = {
    "bfloat16": (plain, {}),
    "block FP8": (fp8, method("fp8", weight_block_size=[128, 128])),
    "MXFP4": (mxfp4, method("mxfp4")),
    "MLX 4-bit": (mlx, {"quantization": {"bits": 4, "group_size": 64}}),
    "compressed-tensors int4": (
        compressed,
        method("compressed-tensors", format="pack-quantized", config_groups={"0": INT4_GROUP}),
    ),
    "bitsandbytes NF4, nested": (nf4, method("bitsandbytes")),
    "AWQ": (awq, method("awq")),
    "GPTQ 4-bit": (gptq, method("gptq", bits=4, group_size=128)),
    "GPTQ 4-bit, act-order": (
        partial(gptq, act_order=True),
        method("gptq", bits=4, group_size=128),
    ),
    "GPTQ 3-bit, act-order": (
        partial(gptq, bits=3, act_order=True),
        method("gptq", bits=3, group_size=128),
    ),
}
GGUF = "q8_0", "q4_0", "q4_k", "q6_k"


def write_safetensors(module: Module, config: dict[str, Any], folder: Path, quick: bool) -> Path:
    from safetensors.numpy import save_file

    random = np.random.default_rng(0)
    modules = [module(random, *shape) for shape in ([(128, 256)] if quick else SHAPES)]
    tensors = {
        f"{layer}.{number}.{suffix}": tensor
        for layer in range(layers(modules, quick))
        for number, parts in enumerate(modules)
        for suffix, tensor in parts.items()
    }
    save_file(tensors, path := folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return path


def write_gguf(scheme: str, folder: Path, quick: bool) -> Path:
    shapes = [(128, 256)] if quick else SHAPES
    weights = [jq.quantize(jax.random.normal(jax.random.key(0), shape), scheme) for shape in shapes]
    tensors = {f"{i}.weight": q for i, q in enumerate(weights * layers(weights, quick))}
    metadata = {"general.architecture": "none"}
    jq.save_checkpoint(path := folder / "model.gguf", tensors, format="gguf", metadata=metadata)
    return path


def layers(layer: Any, quick: bool) -> int:
    return 2 if quick else round(1e9 / sum(leaf.nbytes for leaf in jax.tree.leaves(layer)))


@functools.cache
def scratch_folder() -> Path:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    return Path(folder)


def contest(write: Callable[[Path, bool], Path], quick: bool) -> Contest:
    for old in scratch_folder().iterdir():
        old.unlink()
    path = write(scratch_folder(), quick)
    facts = {"GB": path.stat().st_size / 1e9}
    if sys.platform == "linux" and not quick:
        peak = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, path])
        facts["peak beyond the model, in largest tensors"] = max(round(float(peak), 2), 0)

    def load() -> Any:
        return jax.block_until_ready(dict(jq.load_checkpoint(path)))

    def read() -> Any:
        # Into new memory, as loading must. Some processors copy far faster to an aligned address.
        size, pieces = path.stat().st_size, []
        with path.open("rb") as file:
            for _ in range(0, size, PIECE_BYTES):
                memory = np.empty(min(size, PIECE_BYTES) + 64, np.uint8)
                pieces.append(memory[-memory.ctypes.data % 64 :][:PIECE_BYTES])
                file.readinto(pieces[-1].data)
        return pieces

    return Contest(
        {
            OURS: lambda: Contender(load, values=None),
            READ: lambda: Contender(read, values=None),
        },
        facts=facts,
        figures=lambda seconds: {"seconds more": round(seconds[OURS] - seconds[READ], 2)},
    )


def cases(scope: Scope) -> Iterator[Case]:
    writers = {name: partial(write_safetensors, *format) for name, format in SAFETENSORS.items()}
    writers |= {f"GGUF {scheme.upper()}": partial(write_gguf, scheme) for scheme in GGUF}
    for name, write in writers.items():
        yield Case(f"load {name}", None, partial(contest, write, scope.quick))
