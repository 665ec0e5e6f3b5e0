"""The language model of the examples reads a prompt and decodes, beside llama.cpp."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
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
# llama.cpp's Q4_0, Q8_0 and Q4_K_M, which is a mixture of types.
MIXTURE = "q4_k_m"
PRESETS = {"4 bits": "q4_0", "8 bits": "q8_0", "Q4_K_M": MIXTURE}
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

Options = dict[str, str]  # For XLA's compiler.


class Model:
    def __init__(self, config: llama.Config, preset: str) -> None:
        is_real = config == llama.SMOLLM2_135M
        self.weights = smollm2_weights(preset) if is_real else random_weights(config, preset)
        self.config = config
        self._folder = tempfile.TemporaryDirectory()

    def compile(self, function: Callable[..., Any], *arguments: Any, options: Options) -> Any:
        """One of the model's functions. The first of `arguments` is the cache."""
        run = jq.quantized(partial(function, self.config), activations="int8", strict=True)
        return jax.jit(run, donate_argnums=1).lower(self.weights, *arguments).compile(options)

    @cached_property
    def gguf(self) -> Path:
        path = Path(self._folder.name, "model.gguf")
        write_gguf(path, self.config, self.weights)
        return path


model_for = lru_cache(maxsize=1)(Model)


def scheme_of(preset: str, config: llama.Config, name: str, index: int, inputs: int) -> str:
    """What llama-quantize gives a matrix of layer `index`."""
    if preset != MIXTURE:
        return preset
    first, last = config.depth // 8, 7 * config.depth // 8
    is_favoured = not first <= index < last or (index - first) % 3 == 2
    has_more_bits = name == "embedding" or (name in ("value", "down") and is_favoured)
    if inputs % 256:
        return "q8_0" if has_more_bits else "q5_0"
    return "q6_k" if has_more_bits else "q4_k"


def quantize(config: llama.Config, weights: llama.Weights, preset: str) -> llama.Weights:
    def quantized(name: str, index: int, w: Any) -> Any:
        if w.ndim == 1:
            return jnp.copy(w)
        return jq.quantize(w, scheme_of(preset, config, name, index, w.shape[-1]))

    layers = [
        {name: quantized(name, index, w) for name, w in layer.items()}
        for index, layer in enumerate(weights["layers"])
    ]
    return weights | {
        "embedding": quantized("embedding", 0, weights["embedding"]),
        "layers": layers,
    }


def smollm2_weights(preset: str) -> llama.Weights:
    config = llama.SMOLLM2_135M
    tensors = jq.load_checkpoint(llama.SMOLLM2_REPOSITORY, revision=llama.SMOLLM2_REVISION)
    return quantize(config, llama.from_checkpoint(config, tensors), preset)


def random_weights(config: llama.Config, preset: str) -> llama.Weights:
    """One layer and a few rows of the embedding repeat, so that no large float model is made."""

    def matrix(outputs: int, inputs: int) -> jax.Array:
        return jnp.asarray(normal(outputs, inputs) * np.float32(0.02))

    width, kv_width, rows = config.width, config.kv_heads * config.head_width, 512
    layer = {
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
    floats = {"embedding": matrix(rows, width), "final_norm": jnp.ones(width)}
    small = quantize(config, floats | {"layers": [layer] * config.depth}, preset)
    return small | {"embedding": small["embedding"][np.arange(config.vocabulary) % rows]}


def random_tokens(model: Model, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(model.config.vocabulary, size=count, dtype=np.int32)


def reading(model: Model, count: int, options: Options) -> Contender:
    cache, tokens = llama.empty_cache(model.config, count), random_tokens(model, count)
    read = model.compile(llama.read_prompt, cache, tokens, options=options)

    def run() -> jax.Array:
        nonlocal cache
        logits, cache = read(model.weights, cache, tokens)
        return logits.block_until_ready()

    return Contender(run, values=None, repeats=count)


def decoding(model: Model, count: int, options: Options) -> Contender:
    """Like llama-bench, it feeds random tokens, and waits for the logits of each."""
    cache, tokens = llama.empty_cache(model.config, count), random_tokens(model, count).tolist()
    decode = model.compile(llama.decode, cache, 0, 0, options=options)

    def run() -> None:
        nonlocal cache
        for position, token in enumerate(tokens):
            logits, cache = decode(model.weights, cache, token, position)
            logits.block_until_ready()

    return Contender(run, values=None, repeats=count)


def generating(model: Model, count: int, options: Options) -> Contender:
    """All tokens in one call. Unlike llama-bench, it also picks each of them."""
    cache, tokens = llama.empty_cache(model.config, count), random_tokens(model, count + 1)
    generate = model.compile(llama.generate, cache, tokens, 1, options=options)

    def run() -> None:
        nonlocal cache
        text, cache = generate(model.weights, cache, tokens, 1)
        text.block_until_ready()

    return Contender(run, values=None, repeats=count)


def compiler_options(scope: Scope) -> Options:
    """YNNPACK uses AVX-512 wherever it finds it. Under AVX2 alone, attention must do without."""
    if scope.backend == "avx2" and "avx512" in jq.available_backends():
        return {"xla_cpu_experimental_ynn_fusion_type": ""}
    return {}


def contest(config: llama.Config, preset: str, job: str, count: int, scope: Scope) -> Contest:
    model, is_prompt = model_for(config, preset), job == "prompt"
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
    for (name, (config, decoded)), (bits, preset) in product(models.items(), PRESETS.items()):
        for job, count in ("prompt", 8 if scope.quick else PROMPT_TOKENS), ("decode", decoded):
            prepare = partial(contest, config, preset, job, count, scope)
            yield Case(f"{name}, {bits}, {job}", None, prepare, fused=True)
