"""What each method of `quantize_model` loses, as the KL divergence from the float model.

python -m benchmarks.accuracy smollm2 --llama-cpp FOLDER minmax:q4_0 gptq:q4_0 distill:4.35

A recipe is METHOD:WEIGHTS, where WEIGHTS is a scheme's name or a number of bits. `:ACTIVATIONS` may
follow, and `:spread` after that.
"""

import argparse
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxquant as jq
from benchmarks import texts
from benchmarks.contenders import THREADS
from benchmarks.gguf_perplexity import REPOSITORY, output_of, print_row
from jaxquant import llm

TEST_BATCHES = 8
# llama-quantize's types, and whether each gets an importance matrix.
THEIRS = ("Q4_0", False), ("Q4_0", True), ("IQ4_NL", True)
# Besides the presets. As a `Scheme`, "all-int4" holds for a tied embedding too.
SCHEMES = {
    "all-int4": jq.Scheme("int4", block_size=32, scale_dtype="float16"),
    "static": jq.Scheme("int8", symmetric=False),
    "rows": jq.Scheme("int8", axis=-2),
}


class Subject(NamedTuple):
    fn: Callable[..., jax.Array]
    params: Any
    data: Any  # Batches to calibrate on, and others to test on.
    tests: Any


def language_model(fn: Any, params: Any, encode: texts.Encode, batches: int) -> Subject:
    data = texts.calibration_tokens(encode, batches)
    return Subject(fn, params, data, texts.test_tokens(encode, TEST_BATCHES))


def smollm2(batches: int) -> Subject:
    lm = llm.load(REPOSITORY)
    return language_model(lm.apply, lm.params, lm.tokenizer.encode, batches)


def gpt2(batches: int) -> Subject:
    from examples import gpt2

    model, tokenizer = gpt2.GPT2(), gpt2.load_tokenizer()
    fn = partial(gpt2.all_logits, model)
    return language_model(
        fn, gpt2.load_params(model), lambda text: tokenizer.encode(text).ids, batches
    )


def resnet18(batches: int) -> Subject:
    from examples import resnet18

    data = [images for (images,) in resnet18.calibration_batches()[:batches]]
    tests = [resnet18.views(resnet18.PHOTOGRAPHS / name) for name in resnet18.TEST]
    return Subject(resnet18.classify, resnet18.load_model(), data, tests)


SUBJECTS = {subject.__name__: subject for subject in (smollm2, gpt2, resnet18)}


def bits_and_divergence(subject: Subject, small: Any) -> tuple[str, str]:
    @jax.jit
    def divergence(floats: Any, small: Any, x: jax.Array) -> jax.Array:
        p = jax.nn.log_softmax(subject.fn(floats, x))
        q = jax.nn.log_softmax(jq.quantized(subject.fn)(small, x))
        return (jax.numpy.exp(p) * (p - q)).sum(-1).mean()

    mean = np.mean([divergence(subject.params, small, x) for x in subject.tests])
    count = sum(leaf.size for leaf in jax.tree.leaves(subject.params))
    return f"{8 * sum(leaf.nbytes for leaf in jax.tree.leaves(small)) / count:.2f}", f"{mean:.4f}"


class LlamaCpp:
    """llama.cpp's programs, with SmolLM2 and the same texts."""

    def __init__(self, programs: Path, folder: Path, subject: Subject) -> None:
        self._programs, self._folder = programs, folder
        for name, rows in ("data", subject.data), ("tests", subject.tests):
            text = llm.load(REPOSITORY).tokenizer.decode(rows.ravel().tolist())
            (folder / name).write_text(text, encoding="utf-8")
        self._floats, self._model = folder / "floats.gguf", folder / "model.gguf"
        output_of(sys.executable, "-m", "jaxquant", "convert", REPOSITORY, self._floats)
        self._read("llama-imatrix", self._floats, "data", "--output", folder / "imatrix.gguf")
        self._read(
            "llama-perplexity", self._floats, "tests", "--save-all-logits", folder / "logits"
        )

    def quantized(self, kind: str, by_importance: bool) -> dict[str, Any]:
        options = ["--imatrix", self._folder / "imatrix.gguf"] if by_importance else []
        options += ["--pure", "--token-embedding-type", "q8_0"]
        output_of(self._programs / "llama-quantize", *options, self._floats, self._model, kind)
        return llm.load(self._model).params

    def divergence(self, tensors: dict[str, Any]) -> str:
        """As llama.cpp finds it, on the second half of each chunk and with int8 inputs."""
        metadata = jq.load_checkpoint(self._floats, names="transformers").metadata
        exported = self._folder / "exported.gguf"
        try:
            jq.save_checkpoint(exported, tensors, format="gguf", metadata=metadata)
        except ValueError:
            return "no GGUF"
        logits = "--kl-divergence", "--kl-divergence-base", self._folder / "logits"
        output = self._read("llama-perplexity", exported, "tests", *logits)
        return f"{float(re.search(r'Mean +KLD: +([0-9.]+)', output)[1]):.4f}"

    def _read(self, program: str, model: Path, text: str, *options: Any) -> str:
        common = "--model", model, "--file", self._folder / text, "--threads", THREADS
        return output_of(self._programs / program, *common, "--ctx-size", texts.LENGTH, *options)


def by_recipe(subject: Subject, recipe: str) -> Any:
    method, size, *inputs = (SCHEMES.get(part, part) for part in recipe.split(":"))
    options = {"bits": float(size)} if str(size)[0].isdigit() else {"weights": size}
    if inputs:
        options |= {"activations": inputs[0], "spread_outliers": inputs[1:] == ["spread"]}
    if method != "minmax" or "bits" in options or "spread" in inputs or ":static" in recipe:
        options["data"] = list(subject.data)
    fn, params, (example, *_), _ = subject
    return jq.quantize_model(fn, params, example, method=method, loss="kl", **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", choices=SUBJECTS)
    add("recipes", nargs="*", help="see above")
    add("--batches", type=int, default=32, help="of data: 512 tokens or 8 images each")
    add("--llama-cpp", type=Path, metavar="FOLDER", help="with its programs, for smollm2")
    add("--keep", type=Path, metavar="FOLDER", help="saves each result, and reuses those it finds")
    arguments = parser.parse_intermixed_args()
    if arguments.llama_cpp and arguments.model != "smollm2":
        parser.error("--llama-cpp is for smollm2")
    subject = SUBJECTS[arguments.model](arguments.batches)

    with tempfile.TemporaryDirectory() as folder:
        peer = arguments.llama_cpp and LlamaCpp(arguments.llama_cpp, Path(folder), subject)

        def report(name: str, small: Any, *costs: str) -> None:
            in_peer = peer.divergence(small) if peer else ""
            print_row(name, *bits_and_divergence(subject, small), in_peer, *costs)

        print_row("Weights", "Bits", "KL", "KL in llama.cpp", "Seconds", "Peak GB so far")
        for recipe in arguments.recipes:
            kept = (arguments.keep or Path(folder)) / f"{arguments.model} {recipe}.safetensors"
            if kept.exists():
                report(recipe, jq.load(kept, like=subject.params))
                continue
            start = time.perf_counter()
            small = jax.block_until_ready(by_recipe(subject, recipe))
            seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
            jq.save(kept, small)
            report(recipe, small, f"{seconds:.0f}", f"{usage.ru_maxrss / 2**20:.1f}")
        for kind, by_importance in THEIRS if peer else ():
            name = f"llama.cpp {kind}{', with an importance matrix' * by_importance}"
            report(name, peer.quantized(kind, by_importance))


if __name__ == "__main__":
    main()
