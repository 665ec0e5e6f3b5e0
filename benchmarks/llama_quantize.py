"""The weights that `llama-quantize` makes of SmolLM2 and GPT-2, for JAX to run."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from benchmarks.gguf_perplexity import REPOSITORY, output_of
from benchmarks.texts import LENGTH
from examples import gpt2
from jaxquant import llm

_GPT2_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, gpt2.GPT2.depth)


def quantized(model: str, kind: str, text: str, programs: Path, folder: Path) -> tuple[Any, int]:
    """Parameters and their bytes, with an importance matrix from `text`. Files are made once."""
    data, floats, imatrix, result = (
        folder / f"{model} {name}"
        for name in ("data", "floats.gguf", "imatrix.gguf", f"{kind}.gguf")
    )
    write, read = {"smollm2": (_write_smollm2, _read_smollm2), "gpt2": (_write_gpt2, _read_gpt2)}[
        model
    ]
    if not imatrix.exists():
        write(floats)
        data.write_text(text, encoding="utf-8")
        sizes = "--ctx-size", LENGTH, "--batch-size", LENGTH, "--threads", 1
        files = "--model", floats, "--file", data, "--output", imatrix
        output_of(programs / "llama-imatrix", *files, *sizes, "--no-ppl")
    if not result.exists():
        output_of(programs / "llama-quantize", "--imatrix", imatrix, floats, result, kind)
    return read(result), sum(tensor.n_bytes for tensor in gguf.GGUFReader(result).tensors)


def _write_smollm2(file: Path) -> None:
    output_of(sys.executable, "-m", "jaxquant", "convert", REPOSITORY, file, "--force")


def _read_smollm2(file: Path) -> Any:
    return llm.load(file).params


def _gpt2_file(name: str) -> Path:
    return Path(hf_hub_download(gpt2.REPOSITORY, name, revision=gpt2.REVISION))


def _gpt2_tensors() -> dict[str, np.ndarray]:
    tensors = load_file(_gpt2_file("model.safetensors"))
    return {name: x for name, x in tensors.items() if not name.endswith(".attn.bias")}


def _in_gguf(name: str) -> Any:
    return _GPT2_NAMES.get_name(name, try_suffixes=(".weight", ".bias"))


def _as_the_other_has_it(name: str, x: np.ndarray) -> np.ndarray:
    """The checkpoint's layers are (in, out), and GGUF's (out, in)."""
    return np.ascontiguousarray(x.T) if name.startswith("h.") else x


def _write_gpt2(file: Path) -> None:
    model, writer = gpt2.GPT2(), gguf.GGUFWriter(file, "gpt2")
    writer.add_block_count(model.depth)
    writer.add_context_length(model.context)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(4 * model.width)
    writer.add_head_count(model.heads)
    writer.add_layer_norm_eps(1e-5)
    tokenizer = json.loads(_gpt2_file("tokenizer.json").read_bytes())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges(tokenizer["merges"])
    writer.add_bos_token_id(model.vocabulary - 1)
    writer.add_eos_token_id(model.vocabulary - 1)
    for name, x in _gpt2_tensors().items():
        writer.add_tensor(_in_gguf(name), _as_the_other_has_it(name, x))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _read_gpt2(file: Path) -> Any:
    found = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(file).tensors}
    tensors = {name: _as_the_other_has_it(name, found[_in_gguf(name)]) for name in _gpt2_tensors()}
    return gpt2.as_params(gpt2.GPT2(), tensors)
