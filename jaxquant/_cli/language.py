"""The commands that run a language model."""

import heapq
import os
import re
import sys
import time
from collections.abc import Iterable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant
from jaxquant._cli.texts import ROW_LENGTH, read_text, token_rows

_WORST_LAYERS = 10
# A model's text could command the terminal with these.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _load(source: str, file: str | None = None) -> Any:
    # On standard error it would warn that torch is missing, and of settings that are not used here.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from jaxquant import llm

    return llm.load(source, file=file)


def run(source: str, file: str | None, prompt: str | None, **options: Any) -> None:
    """Answers a prompt with a language model, or chats if there is none."""
    lm = _load(source, file)
    if prompt is not None:
        _show(lm.generate(prompt, **options))
        return
    is_conversation = options["chat"] and lm.tokenizer.chat_template
    messages = []
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        # Input that is piped from a file keeps that file's byte-order mark and line ends.
        if (line := line.removeprefix("\ufeff").removesuffix("\r")).strip():
            messages.append({"role": "user", "content": line})
            answer = _show(lm.generate(messages if is_conversation else line, **options))
            messages.append({"role": "assistant", "content": answer})


def _show(pieces: Iterable[str]) -> str:
    answer, times = "", []
    for piece in pieces:
        print(_CONTROLS.sub(lambda found: repr(found[0])[1:-1], piece), end="", flush=True)
        answer += piece
        times.append(time.perf_counter())
    print(flush=True)
    # The first token waits for the prompt, and the second for the compiler.
    speed = f", {1 / np.diff(times[1:]).mean():.1f} a second" if len(times) > 2 else ""
    print(f"({len(times)} tokens{speed})", file=sys.stderr)
    return answer


def compare(
    source: str,
    file: str | None,
    quantized: str,
    quantized_file: str | None,
    data: str,
    tokens: int,
) -> None:
    """Measures what a quantized language model loses on a text, and in which layers."""
    text, exact = read_text(data), _load(source, file)
    try:
        small = _load(quantized, quantized_file)
    except ValueError as error:
        raise ValueError(str(error).replace("`file=`", "--quantized-file")) from error
    rows = token_rows(exact, text, tokens)
    if not _computes_alike(exact.decoder, small.decoder):
        raise ValueError("FLOAT and QUANTIZED must be the same model, but their settings differ.")
    # One of them may store a head that the other takes from its embedding.
    names = exact.params.keys() | small.params.keys()
    trees = [
        _with_head(lm.params) if "lm_head.weight" in names else lm.params for lm in (exact, small)
    ]
    comparison = jaxquant.compare(exact.apply, trees[0], trees[1], list(rows), loss="kl")

    @jax.jit
    def surprise(params: Any, row: jax.Array) -> jax.Array:
        scores = jax.nn.log_softmax(jaxquant.quantized(exact.apply)(params, row)[:-1])
        return -jnp.take_along_axis(scores, row[1:, None], axis=1).mean()

    before, after = (np.exp(np.mean([surprise(tree, row) for row in rows])) for tree in trees)
    print(f"On {rows.size:,} tokens:")
    print(f"  KL divergence       {comparison.loss:.4f}")
    print(f"  perplexity          {after:.3f}, against {before:.3f} ({after / before - 1:+.1%})")
    print(f"  the same top token  {comparison.agreement:.1%}")
    if comparison.loss:
        print("\nshare of KL   bits  layer")
        for layer in heapq.nlargest(_WORST_LAYERS, comparison.records, itemgetter("share")):
            print(f"{layer['share']:11.1%}  {layer['bits_per_value']:5.2f}  {layer['layer']}")


def _computes_alike(first: Any, second: Any) -> bool:
    """GGUF rounds the numbers of a config to float32."""
    numbers = [
        (d.depth, d.kv_heads, d.epsilon, d.rotary_gain, *d.frequencies) for d in (first, second)
    ]
    return first.head_dim == second.head_dim and np.allclose(numbers[0], numbers[1], atol=0)


def _with_head(params: dict[str, Any]) -> dict[str, Any]:
    return {"lm_head.weight": params["model.embed_tokens.weight"]} | params


def calibrated(
    source: str,
    file: str | None,
    text: str | None,
    tokens: int,
    progress: Path,
    floats: jaxquant.Checkpoint,
    **options: Any,
) -> Mapping[str, Any]:
    """`quantize_model` on the text, or else on one that the model writes."""
    lm = _load(source, file)
    if "general.architecture" in floats.metadata:
        floats = lm.checkpoint  # The same tensors, under transformers' names.
    example = np.zeros(2, np.int32)
    if text is None:
        length = min(ROW_LENGTH, lm.context, tokens)
        lm.params = jaxquant.quantize_model(lm.apply, floats, example, weights="q8_0")
        rows = lm.sample(tokens // length, length, seed=0)
        del lm.params
    else:
        rows = token_rows(lm, text, tokens)
    return jaxquant.quantize_model(
        lm.apply, floats, rows[0], data=list(rows), loss="kl", resume=progress, **options
    )
