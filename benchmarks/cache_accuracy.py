"""What a quantized KV cache costs SmolLM2, as the KL divergence from a float cache.

python -m benchmarks.cache_accuracy int8 uint4 int8:uint4

Each argument is a scheme's name, or KEYS:VALUES. The weights stay floats.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from benchmarks import texts
from benchmarks.gguf_perplexity import REPOSITORY, print_row
from jaxquant import llm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="+", help="see above")
    names = parser.parse_args().schemes
    lm = llm.load(REPOSITORY)
    tokens = texts.test_tokens(lm.tokenizer.encode, 2)
    empty = lm.decoder.empty_cache(texts.LENGTH, len(tokens))

    def predict(params: Any, cache: Any) -> jax.Array:
        """Every position reads the keys and values from the cache, its own too."""
        logits = jax.vmap(lambda last: lm.decoder.step(params, cache, tokens, 0, last)[0])
        return jax.nn.log_softmax(logits(jnp.arange(texts.LENGTH)))

    run = jax.jit(jq.quantized(predict))
    p = run(lm.params, empty)

    def measured(name: str, rotate: bool) -> tuple[str, str]:
        keys, _, values = name.partition(":")
        arguments = lm.decoder.step, lm.params, empty, tokens[:, :1], 0
        cache = jq.quantize_cache(*arguments, scheme=keys, values=values or None, rotate=rotate)
        bits = 8 * sum(q.nbytes for q in cache[0]) / sum(q.size for q in cache[0])
        divergence = (jnp.exp(p) * (p - run(lm.params, cache))).sum(-1).mean()
        return f"{bits:.2f}", f"{divergence:.4f}"

    print_row("Cache", "Bits", "KL", "KL with rotated keys")
    for name in names:
        print_row(name, *measured(name, rotate=False), measured(name, rotate=True)[1])


if __name__ == "__main__":
    main()
