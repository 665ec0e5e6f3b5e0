"""A conversation as tokens, and tokens as a stream of text."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

# While the template runs, it stands before each special token that a message only spells. Unicode
# sets it aside for such uses.
_QUOTE = "\ufdd0"


def chat_tokens(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """Only the template makes special tokens, so a message cannot end its own turn."""
    ids = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    special = "|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)"
    given = [dict(message) for message in messages]
    for message in given:
        if isinstance(message.get("content"), str):
            message["content"] = re.sub(special, rf"{_QUOTE}\g<0>", message["content"])
    try:
        # transformers renders it in Jinja's immutable sandbox.
        text = tokenizer.apply_chat_template(given, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # A template can raise any.
        reason = str(error) or type(error).__name__
        raise ValueError(f"The model's chat template failed: {reason:.300}") from error
    text = text.removeprefix("\ufeff")  # That of the template's file.

    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    if _QUOTE not in text:
        return encode(text)
    tokens: list[int] = []
    for index, piece in enumerate(re.split(f"(?<!{_QUOTE})({special})", text)):
        plain = piece.replace(_QUOTE, "")
        tokens += [ids[piece]] if index % 2 else encode(plain, split_special_tokens=True)
    return tokens


def streamed(tokenizer: Any, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Each token is decoded behind those before it, which decide whether it starts with a space."""
    decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    before, waiting = prompt, []
    for token in tokens:
        waiting.append(token)
        known, text = decode(before), decode(before + waiting)
        if text == known or text.endswith("\ufffd"):
            yield ""
            continue
        # In SentencePiece, a stray byte spoils the bytes before it too.
        yield text[len(known) :] if text.startswith(known) else decode(waiting)
        before, waiting = waiting, []
