"""SmolLM2's perplexity, with its weights quantized by either side and run by either side.

python -m benchmarks.gguf_perplexity FOLDER
"""

import argparse
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jaxquant as jq
from benchmarks.contenders import THREADS
from examples import llama

CONFIG, REPOSITORY = llama.SMOLLM2_135M, llama.SMOLLM2_REPOSITORY
# llama-perplexity scores the second half of each chunk.
CHUNK, CHUNKS = 512, 8
# Python's reference manual, with single spaces, since tokenizers disagree about runs of them.
TEXT = " ".join(" ".join(topics.values()).split())[:30_000]


def load_tokenizer() -> Any:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    # From tokenizers 1.0, only a compiled tokenizer encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def output_of(*command: Any) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{output}")
    return output


def in_llama_cpp(programs: Path, model: Path, text: Path) -> float:
    options = "--ctx-size", CHUNK, "--chunks", CHUNKS, "--threads", THREADS
    output = output_of(programs / "llama-perplexity", "--model", model, "--file", text, *options)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", output)[1])


def mean_loss(weights: llama.Weights, tokens: jax.Array) -> jax.Array:
    cache, scored = llama.empty_cache(CONFIG, CHUNK), np.s_[CHUNK // 2 : -1]
    logits, _ = llama.forward(CONFIG, weights, cache, tokens, 0, scored)
    following = tokens[CHUNK // 2 + 1 :, None]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), following, axis=1).mean()


def in_jaxquant(model: Path, chunks: np.ndarray, activations: str | None) -> float:
    weights = llama.from_checkpoint(CONFIG, jq.load_checkpoint(model, names="transformers"))
    loss = jax.jit(jq.quantized(mean_loss, activations=activations, strict=True))
    return float(np.exp(np.mean([loss(weights, chunk) for chunk in chunks])))


def print_row(*cells: Any) -> None:
    texts = (f"{cell:.3f}" if isinstance(cell, float) else cell for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("programs", type=Path, metavar="FOLDER", help="with llama-quantize and llama-perplexity")
    add("--read", nargs="*", default=["Q8_0", "Q4_K_M"], help="llama-quantize's, for us to run")
    add("--write", nargs="*", default=["q8_0", "q4_k", "q4_0"], help="presets, for both to make")
    arguments = parser.parse_args()
    chunks = np.int32(load_tokenizer().encode(TEXT).ids[: CHUNKS * CHUNK]).reshape(CHUNKS, CHUNK)
    convert = partial(output_of, sys.executable, "-m", "jaxquant", "convert", REPOSITORY)
    quantize = partial(output_of, arguments.programs / "llama-quantize")

    with tempfile.TemporaryDirectory() as folder:
        text, floats, model = (Path(folder, name) for name in ("text", "floats.gguf", "model.gguf"))
        text.write_text(TEXT, encoding="utf-8")
        score = partial(in_llama_cpp, arguments.programs, model, text)
        convert(floats)
        print_row("Made by llama-quantize", "llama.cpp", "jaxquant", "With int8 inputs")
        for kind in arguments.read:
            quantize(floats, model, kind)
            print_row(kind, score(), *(in_jaxquant(model, chunks, a) for a in (None, "int8")))
        print()
        print_row("Run by llama.cpp", "llama-quantize", "jaxquant convert", "With --method mse")
        for preset in arguments.write:
            # Every tensor gets the type that we give it.
            quantize("--pure", "--token-embedding-type", "q8_0", floats, model, preset)
            scores = [score()]
            for method in "minmax", "mse":
                convert(model, "--weights", preset, "--method", method, "--force")
                scores.append(score())
            print_row(preset, *scores)


if __name__ == "__main__":
    main()
