"""llama.cpp as a contender: our weights as a GGUF file, and llama-bench taking turns."""

import re
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import jaxquant as jq
from benchmarks.cases import Contender
from benchmarks.contenders import THREADS
from examples import llama

# llama-bench prints this as it starts each repetition.
_STARTS = re.compile(r"benchmark \d+/\d+: (prompt|generation) run \d+/")
_LAYER_NAMES = {
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "attention_out": "attn_output",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}


def gguf_blocks(q: jq.QArray) -> np.ndarray:
    """The rows of Q8_0 or Q4_0 blocks that hold the very codes and scales of `q`.

    Q8_0   | float16 scale | code 0 | code 1 | ... | code 31 |
    Q4_0   | float16 scale | codes 0 and 16 | ... | codes 15 and 31 |    plus 8, low half first
    """
    codes = np.asarray(q.codes).view(np.uint8).reshape(q.shape[0], -1, 32)
    if q.scheme.format == "int4":
        codes = codes + 8
        codes = codes[..., :16] | codes[..., 16:] << 4
    scales = np.asarray(q.scale)[..., None].view(np.uint8)
    return np.concatenate([scales, codes], axis=-1).reshape(q.shape[0], -1)


def write_gguf(path: Path, config: llama.Config, weights: llama.Weights) -> None:
    """A file for timing only. It has no tokenizer, and llama.cpp rotates other pairs of rows."""
    import gguf

    file = gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("none")
    file.add_vocab_size(config.vocabulary)
    file.add_context_length(2048)
    file.add_block_count(config.depth)
    file.add_embedding_length(config.width)
    file.add_feed_forward_length(config.mlp_width)
    file.add_head_count(config.heads)
    file.add_head_count_kv(config.kv_heads)
    file.add_rope_dimension_count(config.head_width)
    file.add_rope_freq_base(config.rope_base)
    file.add_layer_norm_rms_eps(config.norm_epsilon)
    types = {"int4": gguf.GGMLQuantizationType.Q4_0, "int8": gguf.GGMLQuantizationType.Q8_0}
    for name, w in _named(weights):
        if isinstance(w, jq.QArray):
            file.add_tensor(f"{name}.weight", gguf_blocks(w), raw_dtype=types[w.scheme.format])
        else:
            file.add_tensor(f"{name}.weight", np.asarray(w))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def _named(weights: llama.Weights) -> Iterator[tuple[str, object]]:
    # With no tensor called "output", the embedding serves as the output layer, as ours does.
    yield "token_embd", weights["embedding"]
    yield "output_norm", weights["final_norm"]
    for index, layer in enumerate(weights["layers"]):
        yield from ((f"blk.{index}.{_LAYER_NAMES[name]}", w) for name, w in layer.items())


def llama_bench(folder: Path, model: Path, options: Sequence[str], repeats: int) -> Contender:
    """One process repeats its test without end, and is stopped between its turns.

    So it loads and repacks the model once, and its spinning threads disturb nobody.
    """
    command = [folder / "llama-bench", "--model", model, "--threads", str(THREADS), *options]
    command += ["--repetitions", "1000000", "--no-warmup", "--progress"]
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )

    def to_next_start() -> None:
        process.send_signal(signal.SIGCONT)
        said = []
        for line in process.stderr:
            if _STARTS.search(line):
                return process.send_signal(signal.SIGSTOP)
            said.append(line)
        raise RuntimeError(f"llama-bench ended with status {process.wait()}:\n{''.join(said)}")

    def close() -> None:
        process.kill()
        process.communicate()

    to_next_start()
    return Contender(to_next_start, values=None, repeats=repeats, close=close)
