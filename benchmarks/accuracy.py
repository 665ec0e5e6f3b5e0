"""What each method of `quantize_model` loses, as the KL divergence from the float model.

python -m benchmarks.accuracy smollm2 gptq:q4_0 gptq:4.35t IQ4_NL --llama-cpp FOLDER --test TEXT...

A recipe is METHOD:WEIGHTS, where WEIGHTS is a scheme's name or a number of bits, with a "t" for a
budget of trellis codes. `:ACTIVATIONS` may follow, and `:spread` after that. A recipe without a
colon is a type of `llama-quantize`.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks import llama_quantize, texts
from benchmarks.gguf_perplexity import REPOSITORY, print_row
from examples import gpt2, resnet18
from jaxquant import llm

TEST_BATCHES, BATCHES_OF_A_FILE = 8, 4
# Besides the presets. As a `Scheme`, "all-int4" holds for a tied embedding too.
SCHEMES = {
    "all-int4": jq.Scheme("int4", block_size=32, scale_dtype="float16"),
    "static": jq.Scheme("int8", symmetric=False),
    "rows": jq.Scheme("int8", axis=-2),
}
WITH_TRELLISES = ["trellis2", "trellis3", "trellis4", "q5_0", "q6_k", "q8_0"]


class Subject(NamedTuple):
    fn: Callable[..., jax.Array]
    params: Any
    data: Any  # Batches to calibrate on.
    tests: dict[str, Any]  # Other batches, by the name of their source.
    decode: Any = None  # From tokens to text.


def language_model(
    fn: Any, params: Any, encode: texts.Encode, decode: Any, batches: int, files: list[Path]
) -> Subject:
    data = texts.calibration_tokens(encode, batches)
    tests = {file.name: texts.first_rows(encode, file, BATCHES_OF_A_FILE) for file in files}
    tests = tests or {"KL": texts.test_tokens(encode, TEST_BATCHES)}
    return Subject(fn, params, data, tests, decode)


def load_smollm2(batches: int, files: list[Path]) -> Subject:
    lm = llm.load(REPOSITORY)
    encode = partial(lm.tokenizer.encode, verbose=False)
    return language_model(lm.apply, lm.params, encode, lm.tokenizer.decode, batches, files)


def load_gpt2(batches: int, files: list[Path]) -> Subject:
    model, tokenizer = gpt2.GPT2(), gpt2.load_tokenizer()
    fn, params = partial(gpt2.all_logits, model), gpt2.load_params(model)
    return language_model(
        fn, params, lambda text: tokenizer.encode(text).ids, tokenizer.decode, batches, files
    )


def load_resnet18(batches: int, files: list[Path]) -> Subject:
    data = [images for (images,) in resnet18.calibration_batches()[:batches]]
    files = files or [resnet18.PHOTOGRAPHS / name for name in resnet18.TEST]
    tests = {"KL": list(map(resnet18.views, files))}
    return Subject(resnet18.classify, resnet18.load_model(), data, tests)


SUBJECTS = {"smollm2": load_smollm2, "gpt2": load_gpt2, "resnet18": load_resnet18}


def with_own_text(subject: Subject, folder: Path) -> Subject:
    """SmolLM2 writes half of the data, as `jaxquant convert` has it write."""
    if not (file := folder / "own.npy").exists():
        lm = llm.load(REPOSITORY)
        lm.params = jq.quantize_model(lm.apply, lm.params, subject.data[0], weights="q8_0")
        np.save(file, lm.sample(*subject.data.shape))
    is_own = np.arange(len(subject.data)) % 4 >= 2
    return subject._replace(data=np.where(is_own[:, None], np.load(file), subject.data))


def by_llama_cpp(subject: Subject, kind: str, model: str, programs: Path, folder: Path) -> Any:
    # A few tokens more, since they may merge where two rows meet.
    text = subject.decode([*subject.data.ravel().tolist(), *subject.data[0, :64].tolist()])
    return llama_quantize.quantized(model, kind, text, programs, folder)


class Judge:
    """Keeps the float model's answers."""

    def __init__(self, subject: Subject) -> None:
        self._tests = subject.tests.values()
        self._answer = jax.jit(lambda *args: jax.nn.log_softmax(jq.quantized(subject.fn)(*args)))
        self._exact = [[self._answer(subject.params, x) for x in test] for test in self._tests]

    def divergences(self, small: Any) -> list[float]:
        return [
            np.mean([_divergence(p, self._answer(small, x)) for p, x in zip(*pairs, strict=True)])
            for pairs in zip(self._exact, self._tests, strict=True)
        ]


@jax.jit
def _divergence(p: jax.Array, q: jax.Array) -> jax.Array:
    return (jnp.exp(p) * (p - q)).sum(-1).mean()


def by_recipe(subject: Subject, recipe: str) -> Any:
    method, size, *inputs = (SCHEMES.get(part, part) for part in recipe.split(":"))
    options: dict[str, Any] = {"weights": size}
    if str(size)[0].isdigit():
        bits, has_trellises = size.removesuffix("t"), size.endswith("t")
        options = {"bits": float(bits), "weights": WITH_TRELLISES if has_trellises else None}
    if inputs:
        options |= {"activations": inputs[0], "spread_outliers": inputs[1:] == ["spread"]}
    if method != "minmax" or "bits" in options or "spread" in inputs or ":static" in recipe:
        options["data"] = list(subject.data)
    fn, params, (example, *_), *_ = subject
    return jq.quantize_model(fn, params, example, method=method, loss="kl", **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", choices=SUBJECTS)
    add("recipes", nargs="*", help="see above")
    add("--batches", type=int, default=32, help="of data: 512 tokens or 8 images each")
    add("--own-text", action="store_true", help="smollm2 writes half of the data itself")
    add("--test", type=Path, nargs="+", default=[], metavar="FILE", help="texts or photographs")
    add("--llama-cpp", type=Path, default=Path(), metavar="FOLDER", help="with its programs")
    add("--keep", type=Path, metavar="FOLDER", help="for results on this data, to reuse")
    arguments = parser.parse_intermixed_args()
    subject = SUBJECTS[arguments.model](arguments.batches, arguments.test)
    if not subject.decode and not all(":" in recipe for recipe in arguments.recipes):
        parser.error("the types of llama-quantize are for language models")
    if arguments.own_text and arguments.model != "smollm2":
        parser.error("--own-text is for smollm2")
    count, results = sum(leaf.size for leaf in jax.tree.leaves(subject.params)), []

    with tempfile.TemporaryDirectory() as temporary:
        (folder := arguments.keep or Path(temporary)).mkdir(exist_ok=True)
        subject = with_own_text(subject, folder) if arguments.own_text else subject
        for recipe in arguments.recipes:
            kept, costs = folder / f"{arguments.model} {recipe}.safetensors", ["", ""]
            if ":" not in recipe:
                theirs = by_llama_cpp(subject, recipe, arguments.model, arguments.llama_cpp, folder)
                results.append((recipe, *theirs, costs))
                continue
            if not kept.exists():
                start = time.process_time()
                jq.save(kept, by_recipe(subject, recipe))
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                costs = [f"{time.process_time() - start:.0f}", f"{peak / 2**20:.1f}"]
            small = jq.load(kept, like=subject.params)
            results.append((recipe, small, sum(x.nbytes for x in jax.tree.leaves(small)), costs))

    judge = Judge(subject)
    print_row("Weights", "Bits", *subject.tests, "CPU seconds", "Peak GB so far")
    for recipe, small, size, costs in results:
        losses = map("{:.4f}".format, judge.divergences(small))
        print_row(recipe, f"{8 * size / count:.2f}", *losses, *costs)


if __name__ == "__main__":
    main()
