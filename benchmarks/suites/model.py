"""The plain decoder of `jaxquant.llm` reads a prompt and decodes, beside llama.cpp."""

import dataclasses
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.cases import OURS, Case, Contender, Contest, Scope
from benchmarks.contenders import memory_read, tree_bytes
from benchmarks.data import normal
from benchmarks.llama_cpp import llama_bench
from jaxquant import llm

PEER, READ = "llama.cpp", "reading the weights"
# llama.cpp's Q4_0, Q8_0 and Q4_K_M, which is a mixture of types.
MIXTURE = "q4_k_m"
PRESETS = {"4 bits": "q4_0", "8 bits": "q8_0", "Q4_K_M": MIXTURE}
# llama.cpp gets the faster of these. Its cache is float16.
SETTINGS = "--flash-attn on", "--flash-attn off"


class Sizes(NamedTuple):
    """In the words of transformers' configs."""

    vocab_size: int
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int


SMOLLM2_135M = Sizes(49152, 30, 576, 1536, 9, 3)
LLAMA_3_2_1B = Sizes(128256, 16, 2048, 8192, 32, 8)
TINY = SMOLLM2_135M._replace(num_hidden_layers=1, vocab_size=512)


class Job(NamedTuple):
    tokens: int
    is_prompt: bool = False
    start: int = 0  # The positions that are filled already.
    unused: int = 0  # Those that stay empty.
    cache: str | None = None  # None for float32.


USUAL_JOBS = {"a prompt of 256": Job(256, is_prompt=True), "decoding": Job(32)}
LONG_PROMPT = {"a prompt of 2,048": Job(2048, is_prompt=True)}
# These take long, so they are for Q4_0 alone.
LONG_JOBS = {
    SMOLLM2_135M: LONG_PROMPT | {"decoding at 64 of 4,096": Job(32, start=64, unused=4000)},
    LLAMA_3_2_1B: {
        **LONG_PROMPT,
        # llama.cpp's time includes restoring its cache once, so there must be many tokens.
        "decoding at 4,096": Job(64, start=4032),
        "decoding at 4,096, int8 cache": Job(64, start=4032, cache="int8"),
    },
}
QUICK_JOBS = {"prompt": Job(8, is_prompt=True), "decoding": Job(2, start=2, cache="int8")}


def scheme_of(preset: str, sizes: Sizes, name: str, index: int, inputs: int) -> str:
    """What llama-quantize gives a matrix of layer `index`."""
    if preset != MIXTURE:
        return preset
    first, last = sizes.num_hidden_layers // 8, 7 * sizes.num_hidden_layers // 8
    is_favoured = not first <= index < last or (index - first) % 3 == 2
    has_more_bits = name == "embed_tokens" or (
        name.endswith(("v_proj", "down_proj")) and is_favoured
    )
    if inputs % 256:
        return "q8_0" if has_more_bits else "q5_0"
    return "q6_k" if has_more_bits else "q4_k"


def random_weights(sizes: Sizes, preset: str) -> dict[str, Any]:
    """Layers and rows of the embedding repeat, so that no large float model is made."""
    width, hidden, rows = sizes.hidden_size, sizes.intermediate_size, 512
    keys = width // sizes.num_attention_heads * sizes.num_key_value_heads
    shapes = {
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (width, width)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (keys, width)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (hidden, width)),
        "mlp.down_proj": (width, hidden),
    }

    @lru_cache
    def matrix(shape: tuple[int, int], scheme: str) -> jq.QArray:
        return jq.quantize(normal(*shape) * np.float32(0.02), scheme)

    table = matrix((rows, width), scheme_of(preset, sizes, "embed_tokens", 0, width))
    modules = {"embed_tokens": table[np.arange(sizes.vocab_size) % rows], "norm": jnp.ones(width)}
    for index in range(sizes.num_hidden_layers):
        for name in "input_layernorm", "post_attention_layernorm":
            modules[f"layers.{index}.{name}"] = jnp.ones(width)
        for name, shape in shapes.items():
            scheme = scheme_of(preset, sizes, name, index, shape[1])
            modules[f"layers.{index}.{name}"] = matrix(shape, scheme)
    return {f"model.{name}.weight": weight for name, weight in modules.items()}


class Model:
    """Both sides run the same GGUF file."""

    def __init__(self, sizes: Sizes, preset: str) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.sizes, self.path = sizes, Path(self._folder.name, "model.gguf")
        config = {"model_type": "llama", "tokenizer": None, "max_position_embeddings": 8192}
        weights = random_weights(sizes, preset)
        jq.save_checkpoint(self.path, weights, format="gguf", metadata=config | sizes._asdict())
        lm = llm.load(self.path)
        self.decoder, self.params = lm.decoder, lm.params
        self._peers: dict[tuple[str, str], Contender] = {}
        weakref.finalize(self, _close, self._peers)

    def in_llama_cpp(self, folder: Path, job: Job, setting: str) -> Contender:
        """It takes a minute to fill a long cache, so a process also serves the next case."""
        prompt, generated = (job.tokens, 0) if job.is_prompt else (0, job.tokens)
        test = f"--n-prompt {prompt} --n-gen {generated} --n-depth {job.start}"
        if any(test != earlier for earlier, _ in self._peers):
            _close(self._peers)
        if (test, setting) not in self._peers:
            options = f"{test} {setting}".split()
            self._peers[test, setting] = llama_bench(folder, self.path, options, job.tokens)
        return dataclasses.replace(self._peers[test, setting], close=lambda: None)


def _close(peers: dict[Any, Contender]) -> None:
    while peers:
        peers.popitem()[1].close()


model_for = lru_cache(maxsize=1)(Model)


def ours(model: Model, job: Job) -> Contender:
    """Like llama-bench, it feeds random tokens, and waits for the logits of each call."""
    cache = model.decoder.empty_cache(job.start + job.tokens + job.unused)
    tokens = np.random.default_rng(0).integers(model.sizes.vocab_size, size=job.tokens)
    calls = np.int32(tokens).reshape((1, 1, -1) if job.is_prompt else (-1, 1, 1))
    if job.cache:
        arguments = model.params, cache, calls[0], 0
        cache = jq.quantize_cache(model.decoder.step, *arguments, scheme=job.cache)
    step = jq.quantized(model.decoder.step, activations="int8", strict=True)
    step = jax.jit(step, donate_argnums=1)

    def run() -> None:
        nonlocal cache
        for position, given in enumerate(calls, job.start):
            logits, cache = step(model.params, cache, given, position)
            logits.block_until_ready()

    return Contender(run, values=None, repeats=job.tokens)


def contest(sizes: Sizes, preset: str, job: Job, scope: Scope) -> Contest:
    model = model_for(sizes, preset)
    size = tree_bytes(model.params)
    entries: dict[str, Any] = {OURS: partial(ours, model, job)}
    if folder := scope.llama_cpp:
        entries[PEER] = [partial(model.in_llama_cpp, folder, job, each) for each in SETTINGS]
    if not job.is_prompt:
        entries[READ] = memory_read(size)

    def figures(seconds: Mapping[str, float]) -> dict[str, float]:
        rates = {f"{name} tokens/s": 1 / seconds[name] for name in (OURS, PEER) if name in seconds}
        return rates | ({} if job.is_prompt else {"read GB/s": size / seconds[READ] / 1e9})

    return Contest(entries, figures=figures)


def cases(scope: Scope) -> Iterator[Case]:
    models = {"tiny": TINY} if scope.quick else {"135M": SMOLLM2_135M, "1B": LLAMA_3_2_1B}
    for name, sizes in models.items():
        for bits, preset in PRESETS.items():
            jobs = USUAL_JOBS | (LONG_JOBS.get(sizes, {}) if preset == "q4_0" else {})
            jobs = QUICK_JOBS if scope.quick else jobs
            for work, job in jobs.items():
                prepare = partial(contest, sizes, preset, job, scope)
                yield Case(f"{name}, {bits}, {work}", None, prepare, fused=True)
