"""Times `jaxquant.keras.quantize` beside Keras's own `quantize`, on ResNet-50 and GPT-2.

    KERAS_BACKEND=jax python -m benchmarks.keras

It needs KerasHub, which docs/keras.md installs. ResNet-50 has random weights, and GPT-2 its own.
"""

import argparse
import json
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import keras_hub
import numpy as np
from huggingface_hub import hf_hub_download

import jaxquant.keras
from examples.gpt2 import REPOSITORY, REVISION, load_tokenizer

CONTENDERS = {
    "int8": {"weights": "int8"},
    "int8, int8 activations": {"weights": "int8", "activations": "int8"},
    "int4, int8 activations": {"weights": "int4", "activations": "int8"},
}
GPT2_CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 50257,
    "n_layer": 12,
    "n_head": 12,
    "n_embd": 768,
    "n_positions": 1024,
    "resid_pdrop": 0.1,
}
PROMPT = "The capital of France is Paris, and"
NEW_TOKENS = 16

Race = tuple[keras.Model, Any, Callable[[keras.Model], Any]]


def resnet50() -> Race:
    model = keras.applications.ResNet50(weights=None)
    image = np.random.default_rng(0).standard_normal((1, 224, 224, 3), np.float32)
    return model, image, lambda model: f"class {model.predict_on_batch(image).argmax()}"


def gpt2() -> Race:
    with tempfile.TemporaryDirectory() as folder:
        weights = hf_hub_download(REPOSITORY, "model.safetensors", revision=REVISION)
        shutil.copy(weights, folder)
        Path(folder, "config.json").write_text(json.dumps(GPT2_CONFIG))
        model = keras_hub.models.GPT2CausalLM(keras_hub.models.GPT2Backbone.from_preset(folder))
    model.compile(sampler="greedy")
    tokenizer = load_tokenizer()
    ids = tokenizer.encode(PROMPT).ids
    tokens = np.array([ids + [0] * NEW_TOKENS], np.int32)
    prompt = {"token_ids": tokens, "padding_mask": np.arange(tokens.size)[None] < len(ids)}

    def generate(model: keras.Model) -> str:
        tokens = model.generate(prompt, stop_token_ids=None)["token_ids"]
        return repr(tokenizer.decode(tokens[0, len(ids) :].tolist()))

    return model, prompt, generate


def contenders(model: keras.Model, example: Any) -> Iterator[tuple[str, keras.Model]]:
    yield "float32", model
    for name, options in CONTENDERS.items():
        yield f"jaxquant {name}", jaxquant.keras.quantize(model, example, **options)
    model.quantize("int8")  # It works in place, so it comes last.
    yield "Keras int8", model


def timed(run: Callable[[keras.Model], Any], model: keras.Model) -> tuple[float, float]:
    cpu, wall = time.process_time(), time.perf_counter()
    run(model)
    return time.process_time() - cpu, time.perf_counter() - wall


def main() -> None:
    races = {"resnet50": resnet50, "gpt2": gpt2}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=races, help="only this one")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    # Keras names each layer that it cannot quantize, and jaxquant each weight that gets int8.
    warnings.simplefilter("ignore", UserWarning)
    print("| Model | Weights | MB | CPU ms | Wall ms | Result |\n|---|---|---|---|---|---|")
    for race in [arguments.model] if arguments.model else races:
        original, example, run = races[race]()
        for name, model in contenders(original, example):
            result = run(model)
            cpu, wall = 1000 * np.min([timed(run, model) for _ in range(arguments.rounds)], 0)
            size = sum(variable.value.nbytes for variable in model.weights) / 1e6
            print(
                f"| {race} | {name} | {size:.0f} | {cpu:.0f} | {wall:.0f} | {result} |", flush=True
            )


if __name__ == "__main__":
    main()
