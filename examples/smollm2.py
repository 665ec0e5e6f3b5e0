"""Generates text with SmolLM2-135M-Instruct from float32 and from quantized weights.

Prints each format's size, decoding speed and perplexity. The first run downloads 270 MB.
Needs `pip install ".[llm]"`, and torch for `--check`.
"""

import argparse
import heapq
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant import llm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = "float32", "int8", "int4", "mxfp4", "nf4", "q8_0", "q4_0"


def perplexity(lm: llm.LanguageModel, tokens: np.ndarray, activations: str | None) -> float:
    logits = jax.jit(jq.quantized(lm.apply, activations=activations))(lm.params, tokens[:-1])
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, None], axis=1)
    return float(jnp.exp(-chosen.mean()))


def check_against_transformers(lm: llm.LanguageModel, tokens: np.ndarray) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    expected = model(torch.tensor(tokens[None])).logits[0].numpy()
    error = np.abs(jax.jit(lm.apply)(lm.params, tokens) - expected).max() / np.abs(expected).max()
    print(f"The logits differ from those of transformers by {error:.1e} of the largest.\n")
    if not error < 1e-4:
        raise SystemExit("That is more than rounding explains.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompt", default="Why is the sky blue?")
    add("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="(default: all)")
    add("--activations", choices=["int8"], help="quantize the inputs of the products too")
    add("--tokens", type=int, default=64, help="the most to generate (default: 64)")
    add("--text-tokens", type=int, default=512, help="how many to score (default: 512)")
    add("--check", action="store_true", help="compare the float32 logits with transformers")
    arguments = parser.parse_args()
    if arguments.tokens < 1 or arguments.text_tokens < 2:
        parser.error("--tokens must be at least 1, and --text-tokens at least 2")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    lm = llm.load(MODEL)
    floats = lm.params
    text = np.array(lm.tokenizer.encode(heapq.__about__)[: arguments.text_tokens])
    if arguments.check:
        check_against_transformers(lm, text[:-1])

    rows = [f"{'weights':<8}{'MB':>8}{'tokens/s':>10}{'perplexity':>12}"]
    for format in arguments.formats:
        lm.params, activations = floats, None
        if format != "float32":
            weights = {"*embed_tokens*": "q8_0", "*": format}
            lm.params = jq.quantize_model(lm.apply, floats, text[:1], weights=weights)
            activations = arguments.activations
        print(f"{format}: ", end="")
        times = []
        for piece in lm.generate(
            arguments.prompt, max_tokens=arguments.tokens, activations=activations
        ):
            print(piece, end="", flush=True)
            times.append(time.perf_counter())
        print("\n")
        # The first two tokens wait for the compiler.
        speed = 1 / np.median(np.diff(times[1:])) if len(times) > 2 else np.nan
        megabytes = sum(weight.nbytes for weight in lm.params.values()) / 1e6
        score = perplexity(lm, text, activations)
        rows.append(f"{format:<8}{megabytes:>8.1f}{speed:>10.1f}{score:>12.2f}")

    print(*rows, sep="\n")
    print(f"\nPerplexity is on the first {len(text)} tokens of Python's `heapq.__about__`.")


if __name__ == "__main__":
    main()
