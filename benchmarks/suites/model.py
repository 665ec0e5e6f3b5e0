"""The language model of the examples reads a prompt and decodes, beside llama.cpp."""

import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.cases import OURS, Case, Contender, Contest, Scope
from benchmarks.contenders import memory_read, tree_bytes
from benchmarks.data import normal
from benchmarks.llama_cpp import llama_bench, write_gguf
from examples import llama

PEER, STEPPED, READ = "llama.cpp", "a call a token", "reading the weights"
FORMATS = {"4 bits": "q4_0", "8 bits": "q8_0"}
LLAMA_3_2_1B = llama.Config(
    vocabulary=128256,
    depth=16,
    width=2048,
    mlp_width=8192,
    heads=32,
    kv_heads=8,
    rope_base=5e5,
    norm_epsilon=1e-5,
)
TINY = llama.SMOLLM2_135M._replace(depth=1, vocabulary=256)
PROMPT_TOKENS = 256
# Each model, and how many tokens it decodes. The cache holds just the tokens of the test.
MODELS = {"135M": (llama.SMOLLM2_135M, 128), "1B": (LLAMA_3_2_1B, 16)}
# llama.cpp gets the faster of these. Its cache is float16, and ours float32.
SETTINGS = [["--flash-attn", "on"], ["--flash-attn", "off"]]


class Model:
    def __init__(self, config: llama.Config, format: str) -> None:
        is_real = config == llama.SMOLLM2_135M
        self.weights = smollm2_weights(format) if is_real else random_weights(config, format)
        self.config = config._replace(activations="int8")
        self._folder = tempfile.TemporaryDirectory()

    @cached_property
    def gguf(self) -> Path:
        path = Path(self._folder.name, "model.gguf")
        write_gguf(path, self.config, self.weights)
        return path


model_for = lru_cache(maxsize=1)(Model)


def smollm2_weights(format: str) -> llama.Weights:
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file

    revision = llama.SMOLLM2_REVISION
    file = hf_hub_download(llama.SMOLLM2_REPOSITORY, "model.safetensors", revision=revision)
    return llama.quantized(llama.from_checkpoint(llama.SMOLLM2_135M, load_file(file)), format)


def random_weights(config: llama.Config, format: str) -> llama.Weights:
    def matrix(outputs: int, inputs: int) -> jq.QArray:
        # A few rows repeat, so that no large float matrix is made. Each copy has its own memory.
        rows = jq.quantize(normal(512, inputs) * np.float32(0.02), llama.SCHEMES[format])
        return rows[np.arange(outputs) % 512]

    width, kv_width = config.width, config.kv_heads * config.head_width
    layers = [
        {
            "attention_norm": jnp.ones(width),
            "query": matrix(width, width),
            "key": matrix(kv_width, width),
            "value": matrix(kv_width, width),
            "attention_out": matrix(width, width),
            "mlp_norm": jnp.ones(width),
            "gate": matrix(config.mlp_width, width),
            "up": matrix(config.mlp_width, width),
            "down": matrix(width, config.mlp_width),
        }
        for _ in range(config.depth)
    ]
    embedding = matrix(config.vocabulary, width)
    return {"embedding": embedding, "layers": layers, "final_norm": jnp.ones(width)}


def random_tokens(model: Model, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(model.config.vocabulary, size=count, dtype=np.int32)


def reading(model: Model, count: int, options: dict[str, str]) -> Contender:
    cache, tokens = llama.empty_cache(model.config, count), random_tokens(model, count)
    read = llama.read_prompt.lower(model.config, model.weights, cache, tokens).compile(options)

    def run() -> jax.Array:
        nonlocal cache
        logits, cache = read(model.weights, cache, tokens)
        return logits.block_until_ready()

    return Contender(run, values=None, repeats=count)


def decoding(model: Model, count: int, options: dict[str, str]) -> Contender:
    """Like llama-bench, it feeds random tokens, and waits for the logits of each."""
    cache, tokens = llama.empty_cache(model.config, count), random_tokens(model, count).tolist()
    decode = llama.decode.lower(model.config, model.weights, cache, 0, 0).compile(options)

    def run() -> None:
        nonlocal cache
        for position, token in enumerate(tokens):
            logits, cache = decode(model.weights, cache, token, position)
            logits.block_until_ready()

    return Contender(run, values=None, repeats=count)


def generating(model: Model, count: int, options: dict[str, str]) -> Contender:
    """All tokens in one call. Unlike llama-bench, it also picks each of them."""
    cache, tokens = llama.empty_cache(model.config, count), random_tokens(model, count + 1)
    generate = llama.generate.lower(model.config, model.weights, cache, tokens, 1).compile(options)

    def run() -> None:
        nonlocal cache
        text, cache = generate(model.weights, cache, tokens, 1)
        text.block_until_ready()

    return Contender(run, values=None, repeats=count)


def compiler_options(scope: Scope) -> dict[str, str]:
    """YNNPACK uses AVX-512 wherever it finds it. Under AVX2 alone, attention must do without."""
    if scope.backend == "avx2" and "avx512" in jq.available_backends():
        return {"xla_cpu_experimental_ynn_fusion_type": ""}
    return {}


def contest(config: llama.Config, format: str, job: str, count: int, scope: Scope) -> Contest:
    model, is_prompt = model_for(config, format), job == "prompt"
    size = tree_bytes(model.weights)
    work = model, count, compiler_options(scope)
    entries: dict[str, Any] = {OURS: partial(reading if is_prompt else generating, *work)}
    if folder := scope.llama_cpp:
        test = ["--n-prompt", str(count * is_prompt), "--n-gen", str(count * (not is_prompt))]
        entries[PEER] = [
            partial(llama_bench, folder, model.gguf, test + setting, count) for setting in SETTINGS
        ]
    if not is_prompt:
        entries[STEPPED] = partial(decoding, *work)
        entries[READ] = memory_read(size)

    def figures(seconds: Mapping[str, float]) -> dict[str, float]:
        rates = {f"{name} tokens/s": 1 / seconds[name] for name in (OURS, PEER) if name in seconds}
        return rates | ({} if is_prompt else {"read GB/s": size / seconds[READ] / 1e9})

    return Contest(entries, figures=figures)


def cases(scope: Scope) -> Iterator[Case]:
    models = {"tiny": (TINY, 2)} if scope.quick else MODELS
    for (name, (config, decoded)), (bits, format) in product(models.items(), FORMATS.items()):
        for job, count in ("prompt", 8 if scope.quick else PROMPT_TOKENS), ("decode", decoded):
            prepare = partial(contest, config, format, job, count, scope)
            yield Case(f"{name}, {bits}, {job}", None, prepare, fused=True)
