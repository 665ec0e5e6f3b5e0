"""A text file as rows of tokens."""

from pathlib import Path
from typing import Any

import numpy as np

ROW_LENGTH = 512
# Far more than a token has, so a piece of this many characters for each fills a row.
_CHARACTERS_A_TOKEN = 16


def read_text(file: str) -> str:
    try:
        text = Path(file).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    # UTF-16 without a byte-order mark can pass for UTF-8, with zeros between its letters.
    if "\0" in text:
        raise ValueError(f"--data must be a text in UTF-8, but {file!r} is not. Save it as UTF-8.")
    return text


def token_rows(lm: Any, text: str, most_tokens: int) -> np.ndarray:
    """Rows of one length, spread evenly over the text. Each starts as the model's texts do."""
    length = min(ROW_LENGTH, lm.context, most_tokens)
    count = most_tokens // length
    pieces = _spread(text, count, length * _CHARACTERS_A_TOKEN)
    # A text that spells a special token, as WikiText does "<unk>", still means those characters.
    tokens = lm.tokenizer.encode(
        "".join(pieces), add_special_tokens=False, split_special_tokens=True, verbose=False
    )
    if len(tokens) < 2:
        raise ValueError(f"--data needs at least two tokens, but has {len(tokens)}.")
    if max(tokens) >= lm.vocabulary_size:
        raise ValueError(f"The tokenizer gives the token {max(tokens)}, which the model lacks.")
    start = [token for token in lm.tokenizer.encode("")[:1] if token == lm.tokenizer.bos_token_id]
    length = min(length - len(start), len(tokens))
    rows = _spread(tokens, min(count, len(tokens) // length), length)
    return np.array([start + row for row in rows], np.int32)


def _spread(items: Any, count: int, length: int) -> list[Any]:
    stride = max(length, len(items) // count)
    return [items[index * stride :][:length] for index in range(count)]
