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

import jaxquant as jq
from benchmarks.contenders import THREADS
from jaxquant import llm

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# llama-perplexity scores the second half of each chunk.
CHUNK, CHUNKS = 512, 8
# Python's reference manual, with single spaces, since tokenizers disagree about runs of them.
TEXT = " ".join(" ".join(topics.values()).split())[:30_000]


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


def in_jaxquant(model: Path, chunks: np.ndarray, activations: str | None) -> float:
    lm = llm.load(model)

    def mean_loss(params: Any, tokens: jax.Array) -> jax.Array:
        scores = jax.nn.log_softmax(lm.apply(params, tokens)[CHUNK // 2 : -1])
        return -jnp.take_along_axis(scores, tokens[CHUNK // 2 + 1 :, None], axis=1).mean()

    loss = jax.jit(jq.quantized(mean_loss, activations=activations, strict=True))
    return float(np.exp(np.mean([loss(lm.params, chunk) for chunk in chunks])))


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
    tokens = llm.load(REPOSITORY).tokenizer.encode(TEXT)
    chunks = np.int32(tokens[: CHUNKS * CHUNK]).reshape(CHUNKS, CHUNK)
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
