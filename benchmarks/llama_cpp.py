"""llama.cpp as a contender: our weights as a GGUF file, and llama-bench taking turns."""

import re
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

import jaxquant as jq
from benchmarks.cases import Contender
from benchmarks.contenders import THREADS
from examples import llama

# llama-bench prints this as it starts each repetition.
_STARTS = re.compile(r"benchmark \d+/\d+: (prompt|generation) run \d+/")


def write_gguf(path: Path, config: llama.Config, weights: llama.Weights) -> None:
    """A file for timing only, as it has no tokenizer."""
    metadata = {
        "model_type": "llama",
        "tokenizer": None,
        "vocab_size": config.vocabulary,
        "max_position_embeddings": 2048,
        "num_hidden_layers": config.depth,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "rope_theta": config.rope_base,
        "rms_norm_eps": config.norm_epsilon,
    }
    jq.save_checkpoint(path, llama.as_checkpoint(weights), format="gguf", metadata=metadata)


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
