"""Tunes SmolLM2-135M-Instruct on Python's language reference, with adapters on an NF4 base.

It takes a few minutes on two cores. The first run downloads 270 MB.
Needs `pip install ".[examples]"`.
"""

import argparse
import hashlib
import time
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jaxquant as jq
from jaxquant import llm


def cross_entropy(lm: llm.LanguageModel, weights: Any, tokens: jax.Array) -> jax.Array:
    logits = lm.apply(weights, tokens[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


def passages(tokenizer: Any, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of tokens to train on, and others from the last tenth of the text."""
    # Topics repeat each other, which would put training text among the held-out.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    tokens = np.int32(tokenizer.encode("\n\n".join(paragraphs), verbose=False))
    rows = tokens[: len(tokens) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    shuffled = np.random.default_rng(0).permutation
    return shuffled(rows[: len(rows) * 9 // 10]), shuffled(rows[len(rows) * 9 // 10 :])


def digest(weights: Any) -> str:
    """Of all but the adapters."""
    nodes = jax.tree.leaves(weights, is_leaf=lambda node: hasattr(node, "shape"))
    bases = [node if isinstance(node, jax.Array | jq.QArray) else node.base for node in nodes]
    return hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(bases))).hexdigest()[:16]


def megabytes(tree: Any) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) / 1e6


def report_memory(loss: Any, params: Any) -> None:
    """With one token there are hardly any activations, so float weights would be all there is."""
    for backend in "auto", "jax":
        with jq.use_backend(backend):
            compiled = jax.jit(jax.grad(loss)).lower(params, np.zeros(2, np.int32)).compile()
        size = compiled.memory_analysis().temp_size_in_bytes / 1e6
        print(f"A gradient on the backend {backend!r} needs {size:.1f} MB of temporary memory.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--steps", type=int, default=60, help="one passage each (default: 60)")
    add("--length", type=int, default=128, help="tokens in a passage (default: 128)")
    add("--held-out", type=int, default=16, help="passages to score (default: 16)")
    add("--rank", type=int, default=8, help="(default: 8)")
    add("--memory", action="store_true", help="show the temporary memory on both backends")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.length, arguments.held_out, arguments.rank) < 1:
        parser.error("every number must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    lm = llm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    training, held_out = passages(lm.tokenizer, arguments.length)
    rules = {"*embed_tokens*": "int8", "*": "nf4"}
    small = jq.quantize_model(lm.apply, lm.params, training[0], weights=rules)
    params = jq.add_adapters(
        small, {"model.layers.*": arguments.rank}, jax.random.key(0), freeze_rest=True
    )
    print(
        f"{megabytes(lm.params):.0f} MB of float32 weights became {megabytes(small):.0f} MB, and "
        f"{megabytes(params):.0f} MB to train."
    )
    del lm.params
    loss = jq.quantized(lambda params, tokens: cross_entropy(lm, params, tokens), strict=True)
    if arguments.memory:
        report_memory(loss, params)

    rate = optax.warmup_cosine_decay_schedule(0, 1e-3, arguments.steps // 10, arguments.steps)
    optimizer = optax.adamw(rate, weight_decay=0.1)

    @jax.jit
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def score(params: Any, rows: jax.Array) -> jax.Array:
        return jnp.mean(jax.lax.map(partial(loss, params), rows))

    held_out = held_out[: arguments.held_out]
    before, bytes_before = score(params, held_out), digest(small)
    state, seconds = optimizer.init(params), []
    for index in tqdm(range(arguments.steps), "Tuning", leave=False):
        start = time.perf_counter()
        params, state = jax.block_until_ready(step(params, state, training[index % len(training)]))
        seconds.append(time.perf_counter() - start)
    print(f"The first step took {seconds[0]:.0f} s, and the median {np.median(seconds):.2f} s.")
    print(f"The held-out loss went from {before:.3f} to {score(params, held_out):.3f}.")
    print(f"The base's bytes had the hash {bytes_before}, and have {digest(params)}.")
    if digest(params) != bytes_before:
        raise SystemExit("The base has changed.")


if __name__ == "__main__":
    main()
