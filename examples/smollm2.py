"""Generates text with SmolLM2-135M-Instruct from float32 and from quantized weights.

Prints each format's size, decoding speed and perplexity. The first run downloads 270 MB.
With `--gguf`, it runs this model's GGUF files, as llama-quantize or `jaxquant convert` wrote them.
Needs `pip install ".[examples]"`, and torch and transformers for `--check`.
"""

import argparse
import heapq
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import llama
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tqdm import tqdm

import jaxquant as jq

REPOSITORY, REVISION = llama.SMOLLM2_REPOSITORY, llama.SMOLLM2_REVISION
CONFIG = llama.SMOLLM2_135M
SCHEMES = {
    "int8": jq.Scheme("int8", axis=0),
    "int4": jq.Scheme("int4", block_size=32),
    "mxfp4": jq.Scheme("mxfp4"),
    "nf4": jq.Scheme("nf4"),
    "q8_0": jq.Scheme("q8_0"),
    "q4_0": jq.Scheme("q4_0"),
}
FORMATS = ("float32", *SCHEMES)
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END_OF_TURN = "<|im_end|>"
# An essay on heaps, in the standard library.
FIXED_TEXT = heapq.__about__


class Generation(NamedTuple):
    tokens_per_second: float
    tokens: list[int]


def compiled(function: Callable[..., Any], activations: str | None, **options: Any) -> Any:
    """One of the model's functions, for weights of either kind. None of them is dequantized."""
    run = jq.quantized(partial(function, CONFIG), activations=activations, strict=True)
    return jax.jit(run, **options)


def generate(
    weights: llama.Weights, activations: str | None, prompt: list[int], count: int, label: str
) -> Generation:
    """Makes all `count` tokens even if the answer ends, so that every format does the same work."""
    tokens = np.int32(prompt + [0] * count)
    write = compiled(llama.generate, activations, donate_argnums=1)
    seconds = []
    # For a prompt as short as a question, compiling `read_prompt` takes longer than it saves.
    for _ in tqdm(range(2), f"{label}: compiling, then timing", leave=False):
        cache, start = llama.empty_cache(CONFIG, len(tokens)), time.perf_counter()
        text = write(weights, cache, tokens, len(prompt))[0].tolist()
        seconds.append(time.perf_counter() - start)
    return Generation((len(tokens) - 1) / seconds[-1], text[len(prompt) :])


def perplexity(weights: llama.Weights, activations: str | None, tokens: np.ndarray) -> float:
    log_shares = jax.nn.log_softmax(compiled(llama.all_logits, activations)(weights, tokens[:-1]))
    return float(jnp.exp(-jnp.take_along_axis(log_shares, tokens[1:, None], axis=1).mean()))


def check_against_transformers(weights: llama.Weights, tokens: np.ndarray) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(REPOSITORY, revision=REVISION, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor(tokens[None])).logits[0].numpy()
    difference = np.abs(
        jax.jit(partial(llama.all_logits, CONFIG))(weights, tokens) - expected
    ).max()
    largest = np.abs(expected).max()
    print(
        f"Over {len(tokens)} tokens, the float32 logits differ from those of transformers by at "
        f"most {difference:.1e}. The largest is {largest:.1f}.\n"
    )
    if not difference < 1e-4 * largest:
        raise SystemExit("That is more than rounding explains.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompt", default="Why is the sky blue?")
    add("--formats", nargs="+", choices=FORMATS, help="(default: all, or none with --gguf)")
    add("--gguf", nargs="+", type=Path, default=[], metavar="FILE")
    add("--activations", choices=["int8"], help="quantize the inputs of the products too")
    add("--tokens", type=int, default=64, help="how many to generate (default: 64)")
    add("--text-tokens", type=int, default=512, help="how many to score (default: 512)")
    add("--check", action="store_true", help="compare the float32 logits with transformers")
    arguments = parser.parse_args()
    if arguments.tokens < 1 or arguments.text_tokens < 2:
        parser.error("--tokens must be at least 1, and --text-tokens at least 2")
    arguments.formats = arguments.formats or ([] if arguments.gguf else FORMATS)
    return arguments


def main() -> None:
    arguments = parse_arguments()
    tokenizer_file, weights_file = (
        hf_hub_download(REPOSITORY, name, revision=REVISION)
        for name in ("tokenizer.json", "model.safetensors")
    )
    tokenizer = Tokenizer.from_file(tokenizer_file)
    # From tokenizers 1.0, only a compiled tokenizer encodes. transformers needs an older release.
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
    float_weights = llama.from_checkpoint(CONFIG, jq.load_checkpoint(weights_file))
    prompt = tokenizer.encode(CHAT.format(arguments.prompt)).ids
    text = np.array(tokenizer.encode(FIXED_TEXT).ids[: arguments.text_tokens])
    if arguments.check:
        check_against_transformers(float_weights, text[:-1])

    logits, activations = partial(llama.all_logits, CONFIG), arguments.activations
    names = [*arguments.formats, *(file.name for file in arguments.gguf)]
    width = max(map(len, ["weights", *names])) + 1
    heading = f"{'weights':<{width}}{'MB':>8}{'tokens/s':>10}{'perplexity':>12}"
    rows = [heading + (f"{'float inputs':>14}{'change':>8}" if activations else "")]
    for format, source in zip(names, [*arguments.formats, *arguments.gguf], strict=True):
        if isinstance(source, Path):
            weights = llama.from_checkpoint(
                CONFIG, jq.load_checkpoint(source, names="transformers")
            )
            layouts = [weights]
        elif format == "float32":
            # For a fair comparison, float32 gets whichever layout is faster here.
            weights = float_weights
            layouts = [weights, llama.transposed(weights)]
        else:
            weights = jq.quantize_model(logits, float_weights, text[:1], weights=SCHEMES[format])
            layouts = [weights]
        speed, tokens = max(
            generate(w, activations, prompt, arguments.tokens, format) for w in layouts
        )
        answer = tokenizer.decode(tokens, skip_special_tokens=False).partition(END_OF_TURN)[0]
        print(f"{format}: {answer}\n", flush=True)
        megabytes = sum(leaf.nbytes for leaf in jax.tree.leaves(weights)) / 1e6
        score = perplexity(weights, activations, text)
        rows.append(f"{format:<{width}}{megabytes:>8.1f}{speed:>10.1f}{score:>12.2f}")
        if activations and format != "float32":
            with_floats = perplexity(weights, None, text)
            rows[-1] += f"{with_floats:>14.2f}{score / with_floats - 1:>+8.2%}"

    print(*rows, sep="\n")
    print(f"\nPerplexity is on the first {len(text)} tokens of Python's `heapq.__about__`.")


if __name__ == "__main__":
    main()
