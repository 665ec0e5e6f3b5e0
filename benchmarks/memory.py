"""The peak memory of `quantize_model`, on random weights in the shapes of Llama 3.2 1B.

python -m benchmarks.memory --layers 2 --method gptq
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy

WIDTH, HIDDEN, KEYS, VOCABULARY = 2048, 8192, 512, 128_256
LAYER = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KEYS, WIDTH),
    "self_attn.v_proj": (KEYS, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
}


def write_model(folder: Path, layers: int) -> None:
    shapes = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in LAYER.items()}
    # Drawing a billion values would take longer than rounding them.
    values = np.random.default_rng(0).normal(0, 0.02, 10**7 + 19).astype(ml_dtypes.bfloat16)
    weights = {f"model.{name}.weight": np.resize(values, shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_attention_heads": WIDTH // 64,
        "num_key_value_heads": KEYS // 64,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))


def measure(folder: str, rows: int, **options: Any) -> None:
    import jaxquant as jq
    from jaxquant import llm

    start, lm = time.perf_counter(), llm.load(folder)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(rows, 512), dtype=np.int32)
    data = None if options["method"] == "minmax" and not options["bits"] else list(tokens)
    small = jq.quantize_model(lm.apply, lm.checkpoint, tokens[0], data=data, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB.
    result, seconds = sum(x.nbytes for x in small.values()), time.perf_counter() - start
    print(f"Result {result / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rows", type=int, default=2, help="of 512 tokens, to calibrate on")
    parser.add_argument("--method", default="minmax")
    parser.add_argument("--weights", help="by default q8_0")
    parser.add_argument("--bits", type=float)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, so that its memory does not count.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_model, (Path(folder), options.pop("layers")))
        measure(folder, target="gguf", **options)


if __name__ == "__main__":
    main()
