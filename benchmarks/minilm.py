"""all-MiniLM-L6-v2 in plain JAX, and its ONNX export quantized by onnxruntime's own tool."""

import heapq
import tempfile
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
ONNX_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
ONNX_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
DEPTH, HEADS, TOKENS = 6, 12, 128


def load_params() -> dict[str, np.ndarray]:
    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors", revision=REVISION))
    return {name: w for name, w in tensors.items() if "pooler" not in name and "_ids" not in name}


def sample_tokens(batch: int) -> np.ndarray:
    """Overlapping passages of one text. All are full, so none needs a mask."""
    tokenizer = Tokenizer.from_pretrained(REPOSITORY, revision=REVISION)
    passages = [heapq.__about__[200 * i :] for i in range(batch)]
    tokenizer.enable_truncation(TOKENS)
    return np.int32([passage.ids for passage in tokenizer.encode_batch(passages)])


def embed(params: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=1e-12)
        return x * params[f"{name}.LayerNorm.weight"] + params[f"{name}.LayerNorm.bias"]

    places = {"word": tokens, "position": jnp.arange(tokens.shape[1]), "token_type": 0}
    rows = (params[f"embeddings.{kind}_embeddings.weight"][at] for kind, at in places.items())
    x = norm("embeddings", sum(rows))
    for name in map("encoder.layer.{}".format, range(DEPTH)):
        heads = (
            linear(f"{name}.attention.self.{role}", x).reshape(*tokens.shape, HEADS, -1)
            for role in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(*heads).reshape(x.shape)
        x = norm(f"{name}.attention.output", x + linear(f"{name}.attention.output.dense", mixed))
        hidden = jax.nn.gelu(linear(f"{name}.intermediate.dense", x), approximate=False)
        x = norm(f"{name}.output", x + linear(f"{name}.output.dense", hidden))
    return x.mean(1)


def onnx_inputs(tokens: np.ndarray) -> dict[str, np.ndarray]:
    ids = np.int64(tokens)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


@cache
def int8_model(seven_bits: bool) -> bytes:
    """Dynamic ranges. `onnx_resnet.int8_model` explains the two kinds of weights."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    source = hf_hub_download(ONNX_REPOSITORY, "onnx/model.onnx", revision=ONNX_REVISION)
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(
            source,
            target := Path(folder, "int8.onnx"),
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=seven_bits,
            weight_type=QuantType.QInt8 if seven_bits else QuantType.QUInt8,
        )
        return target.read_bytes()
