"""A byte-level BPE tokenizer of transformers, as GGUF's metadata."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxquant._io.text import MOST_JSON_BYTES, read_json, shown

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# llama.cpp ends a text at these by their spelling, and has two keys for others beside the EOS.
_KNOWN_STOPS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>"),
    "<end_of_turn>",
)
_STOP_KEYS = "eot_token_id", "eom_token_id"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The last step is `ignore_merges`: a word that the vocabulary has is one token, merges or not.
_SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS % "{1,3}", "bytes", "whole words"): "llama-bpe",
    (_WORDS % "{1,3}", "bytes"): "smaug-bpe",
    (_WORDS % "", "bytes"): "qwen2",
}
_NOT_IN_LLAMA_CPP = "dropout", "continuing_subword_prefix", "end_of_word_suffix", "add_prefix_space"


class _Files(NamedTuple):
    tokenizer: dict[str, Any]
    options: dict[str, Any]  # Those of tokenizer_config.json, and of the older files.
    generation: dict[str, Any]
    templates: dict[str, str]  # For chats, by name.


def tokenizer_metadata(folder: Any, size: int, config: Mapping[str, Any]) -> dict[str, Any]:
    if folder is None:
        return {"tokenizer.ggml.model": "none"}
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f'"tokenizer" must be a folder or None, but is a {type(folder).__name__}.')
    path = Path(folder, "tokenizer.json")
    if not path.is_file():
        raise FileNotFoundError(f"llama.cpp needs a tokenizer, but there is no {str(path)!r}.")
    try:
        files = _read_files(path.parent)
        keys = splitting_keys(files.tokenizer, files.options, config.get("tokenizer.ggml.pre"))
        keys |= _vocabulary(files, size)
        keys |= _special_ids(files, keys["tokens"], config)
        return {f"tokenizer.ggml.{k}": v for k, v in keys.items()} | _chat_keys(files.templates)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(
            f"{str(path)!r} or a file beside it is not laid out as a tokenizer: {shown(error)}."
        ) from error


def _read_files(folder: Path) -> _Files:
    """Where two files say the same thing, the one that transformers prefers counts."""

    def read(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    tokenizer, options = read("tokenizer.json"), read("tokenizer_config.json")
    if "added_tokens_decoder" not in options:
        options |= read("special_tokens_map.json")
        known = {token["content"] for token in tokenizer.get("added_tokens") or []}
        added = read("added_tokens.json").items()
        options["added_tokens_decoder"] = {i: {"content": t} for t, i in added if t not in known}

    given = options.get("chat_template") or read("chat_template.json").get("chat_template") or []
    listed = [{"name": "default", "template": given}] if isinstance(given, str) else given
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").is_file():
        paths["default"] = default
    templates = {name: _read_template(path) for name, path in paths.items()}
    templates = templates or {item["name"]: item["template"] for item in listed}
    return _Files(tokenizer, options, read("generation_config.json"), templates)


def _read_template(path: Path) -> str:
    if (size := path.stat().st_size) > MOST_JSON_BYTES:
        raise ValueError(f"{str(path)!r} has {size:,} bytes, and may have {MOST_JSON_BYTES:,}.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise ValueError(f"{str(path)!r} is not UTF-8.") from None


def _chat_keys(templates: dict[str, str]) -> dict[str, Any]:
    names = [name for name in templates if name != "default"]
    keys: dict[str, Any] = {f"tokenizer.chat_template.{name}": templates[name] for name in names}
    if names:
        keys["tokenizer.chat_templates"] = names
    if "default" in templates:
        keys["tokenizer.chat_template"] = templates["default"]
    return keys


def _vocabulary(files: _Files, size: int) -> dict[str, Any]:
    model = files.tokenizer["model"]
    added = [(token["id"], token) for token in files.tokenizer.get("added_tokens") or []]
    added += [(int(i), token) for i, token in files.options["added_tokens_decoder"].items()]
    entries = [(i, text, _NORMAL) for text, i in model["vocab"].items()]
    for i, token in added:
        if flag := next(filter(token.get, ("lstrip", "rstrip", "single_word")), None):
            raise ValueError(
                f"The token {shown(token['content'])} has {flag!r}, which llama.cpp would ignore."
            )
        entries.append((i, token["content"], _CONTROL if token.get("special") else _USER_DEFINED))

    tokens, kinds = [f"[PAD{i}]" for i in range(size)], np.full(size, _UNUSED, np.int32)
    for i, text, kind in entries:
        if not 0 <= i < size:
            raise ValueError(f"The tokenizer has the id {i}, but 'vocab_size' is {size}.")
        if kinds[i] != _UNUSED and tokens[i] != text:
            raise ValueError(
                f"The tokenizer gives the id {i} to {shown(tokens[i])} and to {shown(text)}."
            )
        tokens[i], kinds[i] = text, kind
    ids: dict[str, int] = {}
    for i, text in enumerate(tokens):
        if ids.setdefault(text, i) != i:
            raise ValueError(f"The tokenizer gives {shown(text)} the ids {ids[text]} and {i}.")
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
    return {"tokens": tokens, "token_type": kinds, "merges": merges}


def _special_ids(files: _Files, tokens: list[str], config: Mapping[str, Any]) -> dict[str, Any]:
    ids = {text: i for i, text in enumerate(tokens)}

    def stated(kind: str) -> list[int]:
        """The ids that the files give a kind of token, the tokenizer's own first."""
        token: Any = files.options.get(f"{kind}_token")
        found = [ids.get(token["content"] if isinstance(token, dict) else token)]
        for source in config, files.generation:
            value = source.get(f"{kind}_token_id")
            found += value if isinstance(value, list) else [value]
        return [i for i in found if isinstance(i, int) and 0 <= i < len(tokens)]

    chosen = {kind: found[0] for kind in _SPECIAL_TOKENS if (found := stated(kind))}
    keys: dict[str, Any] = {}
    for kind, added in zip(("bos", "eos"), _added_around_a_text(files.tokenizer), strict=True):
        keys[f"add_{kind}_token"] = bool(added)
        if len(added) > 1:
            raise ValueError(
                f"The tokenizer adds {shown(added)} to a text, but llama.cpp adds one token at "
                f"either end at most."
            )
        if added and chosen.get(kind) != ids[added[0]]:
            # llama.cpp has one key for the token that it adds and the one that templates name.
            if kind in chosen and any(f"{kind}_token" in t for t in files.templates.values()):
                raise ValueError(
                    f"The tokenizer adds {shown(added[0])} to a text, but its chat template takes "
                    f"{shown(tokens[chosen[kind]])} for '{kind}_token'. llama.cpp has one of them."
                )
            chosen[kind] = ids[added[0]]

    # Without one, llama.cpp would stop at GPT-2's comma, the token 11.
    if "eos" not in chosen and "tokenizer.ggml.eos_token_id" not in config:
        raise ValueError(
            "llama.cpp needs a token that ends a text, but neither the tokenizer's 'eos_token' nor "
            "the config's 'eos_token_id' names one."
        )
    others = [i for i in dict.fromkeys(stated("eos")) if i != chosen.get("eos")]
    if len(others := [i for i in others if tokens[i] not in _KNOWN_STOPS]) > len(_STOP_KEYS):
        raise ValueError(
            f"Besides its EOS, the model's 'eos_token_id' lists {shown(others)}, but llama.cpp "
            f"takes {len(_STOP_KEYS)} more at most."
        )
    keys |= {f"{_SPECIAL_TOKENS[kind]}_token_id": i for kind, i in chosen.items()}
    return keys | dict(zip(_STOP_KEYS, others, strict=False))


def _added_around_a_text(tokenizer: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The tokens before it, and those after it."""
    before: list[str] = []
    after: list[str] = []
    for step in steps_of(tokenizer.get("post_processor"), "processors"):
        match step["type"]:
            case "ByteLevel":
                pass
            case "RobertaProcessing" | "BertProcessing":
                before, after = [step["cls"][0], *before], [*after, step["sep"][0]]
            case "TemplateProcessing":
                pieces: list[Any] = [
                    step["special_tokens"][piece["SpecialToken"]["id"]]["tokens"]
                    if "SpecialToken" in piece
                    else None
                    for piece in step["single"]
                ]
                text = pieces.index(None)
                before = [token for piece in pieces[:text] for token in piece] + before
                after += [token for piece in pieces[text + 1 :] for token in piece]
            case other:
                raise ValueError(f"llama.cpp has nothing like the post-processor {shown(other)}.")
    return before, after


def splitting_keys(
    tokenizer: dict[str, Any], options: dict[str, Any], given: str | None
) -> dict[str, Any]:
    """`given` is the caller's name for the way of splitting. It vouches for nothing else."""
    model, steps = tokenizer["model"], steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers")
    if "merges" not in model or all(step["type"] != "ByteLevel" for step in steps):
        raise ValueError("The tokenizer is not byte-level BPE, the only kind that can be written.")
    for settings in model, options, *steps:
        if key := next(filter(settings.get, _NOT_IN_LLAMA_CPP), None):
            raise ValueError(
                f"The tokenizer's {key!r} is {shown(settings[key])}, which llama.cpp would ignore."
            )
    normalizers = [step["type"] for step in steps_of(tokenizer.get("normalizer"), "normalizers")]
    if others := [name for name in normalizers if name != "NFC"]:
        raise ValueError(
            f"The tokenizer has the normalizer {shown(others[0])}, but only 'NFC' can be written."
        )
    way = (*map(_described, steps), *(["whole words"] if model.get("ignore_merges") else []))
    if not (name := given or _SPLITTERS.get(way)):
        raise ValueError(
            f"The tokenizer splits text unlike any of {', '.join(_SPLITTERS.values())}. If "
            f"llama.cpp has a name for its way, add that to the config as 'tokenizer.ggml.pre'."
        )
    return {
        "model": "gpt2",
        "pre": name,
        "normalizer.nfc": bool(normalizers),
        "clean_spaces": bool(options.get("clean_up_tokenization_spaces")),
    }


def steps_of(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """A stage of tokenizer.json is absent, one step, or a sequence of them under `key`."""
    return [] if stage is None else stage.get(key, [stage])


def _described(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        # Isolating the matches and isolating what lies between them come to the same.
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}:
            return regex
    return step["type"]
