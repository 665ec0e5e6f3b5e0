"""llama.cpp as a contender: llama-bench, taking turns."""

import re
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cases import Contender
from benchmarks.contenders import THREADS

# llama-bench prints this as it starts each part of a repetition. "depth" fills the cache.
_STARTS = re.compile(r"benchmark \d+/\d+: (depth|prompt|generation) run \d+/")


def llama_bench(folder: Path, model: Path, options: Sequence[str], repeats: int) -> Contender:
    """One process repeats its test without end, and is stopped between its turns.

    So it loads and repacks the model once, and its spinning threads disturb nobody.
    """
    command = [folder / "llama-bench", "--model", model, "--threads", str(THREADS), *options]
    command += ["--repetitions", "1000000", "--no-warmup", "--progress"]
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    part = None

    def to_next_part() -> None:
        nonlocal part
        process.send_signal(signal.SIGCONT)
        said = []
        for line in process.stderr:
            if started := _STARTS.search(line):
                part = started[1]
                return process.send_signal(signal.SIGSTOP)
            said.append(line)
        raise RuntimeError(f"llama-bench ended with status {process.wait()}:\n{''.join(said)}")

    def fill_cache() -> None:
        if part == "depth":
            to_next_part()

    def close() -> None:
        process.kill()
        process.communicate()

    to_next_part()
    return Contender(to_next_part, values=None, repeats=repeats, prepare=fill_cache, close=close)
