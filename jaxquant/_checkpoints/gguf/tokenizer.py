"""A byte-level BPE tokenizer of transformers, as GGUF's metadata."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp does not read how text is split before merging. It knows some ways by name.
_SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS % "{1,3}", "bytes"): "llama-bpe",
    (_WORDS % "", "bytes"): "qwen2",
}


def tokenizer_metadata(folder: Any, size: int, config: Mapping[str, Any]) -> dict[str, Any]:
    if folder is None:
        return {"tokenizer.ggml.model": "none"}
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f'"tokenizer" must be a folder or None, but is a {type(folder).__name__}.')
    path = Path(folder, "tokenizer.json")
    if not path.is_file():
        raise FileNotFoundError(f"llama.cpp needs a tokenizer, but there is no {str(path)!r}.")
    options = _read(path.with_name("special_tokens_map.json"))
    options |= _read(path.with_name("tokenizer_config.json"))
    try:
        metadata = _vocabulary(_read(path), options, size, config)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"{str(path)!r} is not laid out as a tokenizer: {error!r}.") from error
    template = options.get("chat_template")
    if (file := path.with_name("chat_template.jinja")).is_file():
        template = file.read_text(encoding="utf-8-sig")
    elif isinstance(template, list):
        named = (item for item in template if isinstance(item, dict))
        template = next((t.get("template") for t in named if t.get("name") == "default"), None)
    return metadata | ({"tokenizer.chat_template": template} if template else {})


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (TypeError, ValueError) as error:
        raise ValueError(f"{str(path)!r} is not a JSON object: {error}.") from None


def _vocabulary(
    tokenizer: dict[str, Any], options: dict[str, Any], size: int, config: Mapping[str, Any]
) -> dict[str, Any]:
    model, added = tokenizer["model"], tokenizer.get("added_tokens") or []
    splitter = config.get("tokenizer.ggml.pre") or _splitter(tokenizer)
    ids = model["vocab"] | {token["content"]: token["id"] for token in added}
    if max(ids.values()) >= size:
        raise ValueError(
            f"The tokenizer has the id {max(ids.values())}, but 'vocab_size' is {size}."
        )
    tokens, kinds = [f"[PAD{i}]" for i in range(size)], np.full(size, _UNUSED, np.int32)
    for token, i in ids.items():
        tokens[i], kinds[i] = token, _NORMAL
    for token in added:
        kinds[token["id"]] = _CONTROL if token["special"] else _USER_DEFINED
    keys = {
        "model": "gpt2",
        "pre": splitter,
        "tokens": tokens,
        "token_type": kinds,
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]],
    }
    for short, name in _SPECIAL_TOKENS.items():
        token = options.get(f"{short}_token")
        token = token["content"] if isinstance(token, dict) else token
        if isinstance(i := ids.get(token, config.get(f"{short}_token_id")), int) and 0 <= i < size:
            keys[f"{name}_token_id"] = i
    processors = _steps(tokenizer.get("post_processor"), "processors")
    template: Any = next((step["single"] for step in processors if "single" in step), [{}])
    keys["add_bos_token"] = "SpecialToken" in template[0]
    keys["add_eos_token"] = "SpecialToken" in template[-1]
    keys["clean_spaces"] = bool(options.get("clean_up_tokenization_spaces"))
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _splitter(tokenizer: dict[str, Any]) -> str:
    steps = _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    if "merges" not in tokenizer["model"] or all(step["type"] != "ByteLevel" for step in steps):
        raise ValueError("The tokenizer is not byte-level BPE, the only kind that can be written.")
    normalizers = {step["type"] for step in _steps(tokenizer.get("normalizer"), "normalizers")}
    if normalizers <= {"NFC"} and (name := _SPLITTERS.get(tuple(map(_described, steps)))):
        return name
    raise ValueError(
        f"The tokenizer prepares text unlike any of {', '.join(_SPLITTERS.values())}. If llama.cpp "
        f"has a name for its way, add that to the config as 'tokenizer.ggml.pre'."
    )


def _described(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}:
            return regex
    return step["type"]


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if stage is None else stage.get(key, [stage])
