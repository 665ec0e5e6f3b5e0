"""Quantizes GPT-2, written in stock Flax layers, in one line, and generates text with it.

Prints what runs each product, then the size, decoding speed and perplexity with float32 and with
quantized weights. The first run downloads 550 MB. Needs `pip install ".[examples]"`.
"""

import argparse
import heapq
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import jaxquant as jq

REPOSITORY = "openai-community/gpt2"
REVISION = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
# An essay on heaps, in the standard library.
FIXED_TEXT = heapq.__about__

Params = dict[str, Any]
LayerNorm = partial(nn.LayerNorm, epsilon=1e-5)


class Block(nn.Module):
    heads: int
    decode: bool

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, None]:
        width = x.shape[-1]
        attention = nn.MultiHeadAttention(self.heads, decode=self.decode, name="attention")
        x += attention(LayerNorm(name="attention_norm")(x), mask=mask)
        hidden = nn.Dense(4 * width, name="up")(LayerNorm(name="mlp_norm")(x))
        return x + nn.Dense(width, name="down")(nn.gelu(hidden)), None


class GPT2(nn.Module):
    vocabulary: int = 50257
    context: int = 1024
    depth: int = 12
    width: int = 768
    heads: int = 12

    @nn.compact
    def __call__(self, tokens: jax.Array, positions: jax.Array, decode: bool = False) -> jax.Array:
        """With `decode`, it takes one token, and attends to the others through its cache."""
        embedding = nn.Embed(self.vocabulary, self.width, name="embedding")
        x = embedding(tokens) + nn.Embed(self.context, self.width, name="positions")(positions)
        blocks = nn.scan(
            Block,
            variable_axes={"params": 0, "cache": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.depth,
        )
        mask = None if decode else nn.make_causal_mask(tokens)
        x, _ = blocks(self.heads, decode, name="blocks")(x, mask)
        return embedding.attend(LayerNorm(name="final_norm")(x))


def all_logits(model: GPT2, params: Params, tokens: jax.Array) -> jax.Array:
    return model.apply({"params": params}, tokens, jnp.arange(len(tokens)))


def generate(model: GPT2, params: Params, tokens: jax.Array, given: Any) -> jax.Array:
    """Keeps the first `given` of `tokens`, and fills in the rest with the likeliest ones."""

    def step(position: jax.Array, state: tuple[jax.Array, Params]) -> tuple[jax.Array, Params]:
        tokens, cache = state
        inputs = tokens[position][None], position[None]
        logits, cache = model.apply({"params": params, **cache}, *inputs, True, mutable="cache")
        following = jnp.where(position + 1 < given, tokens[position + 1], logits.argmax())
        return tokens.at[position + 1].set(following), cache

    shapes = jax.eval_shape(partial(model.init, decode=True), jax.random.key(0), tokens, tokens)
    cache = {"cache": jax.tree.map(jnp.zeros_like, shapes["cache"])}
    return lax.fori_loop(0, len(tokens) - 1, step, (tokens, cache))[0]


def load_params(model: GPT2) -> Params:
    file = hf_hub_download(REPOSITORY, "model.safetensors", revision=REVISION)
    return as_params(model, load_file(file))


def as_params(model: GPT2, tensors: dict[str, np.ndarray]) -> Params:
    def stacked(name: str, weight: str = "kernel") -> Params:
        return {
            ours: np.stack([tensors[f"h.{index}.{name}.{theirs}"] for index in range(model.depth)])
            for ours, theirs in ((weight, "weight"), ("bias", "bias"))
        }

    def projection(index: int) -> Params:
        """The checkpoint joins the query, key and value, and Flax gives the heads an axis."""
        return {
            name: joined.reshape(*joined.shape[:-1], 3, model.heads, -1)[..., index, :, :]
            for name, joined in stacked("attn.c_attn").items()
        }

    out = stacked("attn.c_proj")
    out["kernel"] = out["kernel"].reshape(model.depth, model.heads, -1, model.width)
    attention = {"query": projection(0), "key": projection(1), "value": projection(2), "out": out}
    params = {
        "embedding": {"embedding": tensors["wte.weight"]},
        "positions": {"embedding": tensors["wpe.weight"]},
        "blocks": {
            "attention_norm": stacked("ln_1", "scale"),
            "attention": attention,
            "mlp_norm": stacked("ln_2", "scale"),
            "up": stacked("mlp.c_fc"),
            "down": stacked("mlp.c_proj"),
        },
        "final_norm": {"scale": tensors["ln_f.weight"], "bias": tensors["ln_f.bias"]},
    }
    return jax.tree.map(jnp.asarray, params)


def load_tokenizer() -> Any:
    tokenizer = Tokenizer.from_file(
        hf_hub_download(REPOSITORY, "tokenizer.json", revision=REVISION)
    )
    # From tokenizers 1.0, only a compiled tokenizer encodes. transformers needs an older release.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def perplexity(logits: Callable[..., jax.Array], params: Params, tokens: np.ndarray) -> float:
    log_shares = jax.nn.log_softmax(jax.jit(logits)(params, tokens[:-1]))
    return float(jnp.exp(-jnp.take_along_axis(log_shares, tokens[1:, None], axis=1).mean()))


def timed(
    write: Callable[..., jax.Array], params: Params, prompt: list[int], count: int
) -> tuple[list[int], float]:
    """The prompt with `count` more tokens, and the tokens a second."""
    write, tokens = jax.jit(write), np.int32(prompt + [0] * count)
    for _ in tqdm(range(2), "Compiling, then timing", leave=False):
        start = time.perf_counter()
        text = write(params, tokens, len(prompt)).tolist()
    return text, (len(tokens) - 1) / (time.perf_counter() - start)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompt", default="The best way to make a large model small is")
    add("--weights", default="int8", help="the name of a scheme, such as nf4 (default: int8)")
    add("--activations", choices=["int8"], help="quantize the inputs of the products too")
    add("--tokens", type=int, default=32, help="how many to generate (default: 32)")
    add("--text-tokens", type=int, default=512, help="how many to score (default: 512)")
    arguments = parser.parse_args()
    if not arguments.prompt or arguments.tokens < 1 or arguments.text_tokens < 2:
        parser.error("give a --prompt, at least 1 for --tokens, and at least 2 for --text-tokens")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    model, tokenizer = GPT2(), load_tokenizer()
    prompt = tokenizer.encode(arguments.prompt).ids
    if len(prompt) + arguments.tokens > model.context:
        raise SystemExit(f"The prompt and --tokens pass GPT-2's {model.context} positions.")
    text = np.int32(tokenizer.encode(FIXED_TEXT).ids[: min(arguments.text_tokens, model.context)])
    logits, write = partial(all_logits, model), partial(generate, model)
    params = load_params(model)

    weights = {"positions/*": None, "*": arguments.weights}
    small = jq.quantize_model(logits, params, text, weights=weights)
    print(jq.explain(logits, small, text, activations=arguments.activations), end="\n\n")
    # Strict, so that a weight that would be dequantized is an error.
    on_kernels = partial(jq.quantized, activations=arguments.activations, strict=True)

    rows = [f"{'weights':<8}{'MB':>8}{'tokens/s':>10}{'perplexity':>12}"]
    for name, weights, score, complete in (
        ("float32", params, logits, write),
        (arguments.weights, small, on_kernels(logits), on_kernels(write)),
    ):
        tokens, speed = timed(complete, weights, prompt, arguments.tokens)
        print(f"{name}: {tokenizer.decode(tokens)}\n", flush=True)
        megabytes = sum(leaf.nbytes for leaf in jax.tree.leaves(weights)) / 1e6
        rows.append(
            f"{name:<8}{megabytes:>8.1f}{speed:>10.1f}{perplexity(score, weights, text):>12.2f}"
        )
    print(*rows, sep="\n")
    print(f"\nPerplexity is on the first {len(text)} tokens of Python's `heapq.__about__`.")


if __name__ == "__main__":
    main()
