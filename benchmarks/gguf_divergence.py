"""SmolLM2's KL in llama.cpp, from `jaxquant convert` and from `llama-quantize`, at one file size.

python -m benchmarks.gguf_divergence FOLDER TEXT...

llama.cpp's programs must be on the PATH. What FOLDER holds from an earlier run is not made again.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.gguf_perplexity import REPOSITORY, output_of, print_row
from benchmarks.texts import LENGTH, calibration_tokens

ROWS, CHUNKS, BITS = 32, 4, 5.34
# The last also spends fewer bits on the embedding, as `--bits` may.
THEIRS = "Q4_0", "IQ4_NL", "--token-embedding-type q5_0 Q4_K_S"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("texts", type=Path, nargs="+", metavar="TEXT", help="to test on")
    parser.add_argument("--threads", type=int, default=1, help="of llama.cpp")
    arguments = parser.parse_args()
    (folder := arguments.folder).mkdir(exist_ok=True)
    sizes = "--ctx-size", LENGTH, "--batch-size", LENGTH, "--threads", arguments.threads

    def make(file: Path, *command: Any) -> Path:
        if not file.exists():
            output_of(*command)
        return file

    names = "calibration.txt", "float.gguf", "imatrix.gguf", "ours.gguf"
    data, floats, imatrix, ours = (folder / name for name in names)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    # A few tokens more, since they may merge where two rows meet.
    rows = calibration_tokens(lambda text: tokenizer.encode(text).ids, ROWS + 1)
    tokens = rows.ravel()[: ROWS * LENGTH + 64].tolist()
    data.write_text(tokenizer.decode(tokens), encoding="utf-8")

    convert = sys.executable, "-m", "jaxquant", "convert", REPOSITORY
    make(floats, *convert, floats)
    make(imatrix, "llama-imatrix", "-m", floats, "-f", data, "-o", imatrix, "--no-ppl", *sizes)

    def scoring(model: Path, text: Path) -> tuple[Any, ...]:
        logits = "--kl-divergence-base", folder / f"{text.name}.logits"
        return "llama-perplexity", "-m", model, "-f", text, "--chunks", CHUNKS, *sizes, *logits

    def report(name: str, model: Path) -> None:
        outputs = (output_of(*scoring(model, text), "--kl-divergence") for text in arguments.texts)
        losses = (re.search(r"Mean +KLD: +([\d.]+)", output)[1] for output in outputs)
        print_row(name, f"{model.stat().st_size / 1e6:.2f}", *losses)

    for text in arguments.texts:
        make(folder / f"{text.name}.logits", *scoring(floats, text))
    print_row("File", "MB", *(text.name for text in arguments.texts))
    for name in THEIRS:
        *options, kind = name.split()
        file = folder / f"{kind}.gguf"
        make(file, "llama-quantize", "--imatrix", imatrix, *options, floats, file, kind)
        report(name, file)
    report(f"--bits {BITS}", make(ours, *convert, ours, "--bits", BITS, "--data", data))


if __name__ == "__main__":
    main()
