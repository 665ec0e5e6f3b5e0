"""A GGUF file's metadata, as the config and the tokenizer that transformers would have."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

_SETTINGS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "vocab_size": "vocab_size",
    "attention.causal": "is_causal",
}
_ROTARY = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_HEAD_WIDTHS = "attention.value_length", "rope.dimension_count"
_WITHOUT_EFFECT = "rope.scaling.finetuned", "tensor_data_layout"
# Files state these, though they mean nothing at such values.
_NEUTRAL = {"expert_count": 0, "expert_used_count": 0, "rope.scaling.attn_factor": 1}

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
# Files often name only one token that ends a turn, so llama.cpp knows these by their spelling.
_STOPS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>"),
    *("<|end|>", "<end_of_turn>"),
)
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LOWER, _UPPER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
# How byte-level BPE cuts text into words. None is GPT-2's way.
_WORD_PATTERNS = {
    **dict.fromkeys(["gpt-2", "smollm"]),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3", "smaug-bpe"], _WORDS % "{1,3}"),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _WORDS % ""),
    "tekken": (
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}
# Here a word that is in the vocabulary is one token, and a text starts with the BOS by default.
_LIKE_LLAMA_3 = "llama-bpe", "llama3", "llama-v3", "tekken"


def settings_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    architecture = metadata["general.architecture"]
    own = _section(metadata, f"{architecture}.")
    rotates = own.pop("attention.rope_pattern", None) if architecture == "smollm3" else None
    neutral = [key for key, value in _NEUTRAL.items() if np.array_equal(own.get(key, ()), value)]
    if unknown := own.keys() - {*_SETTINGS, *_ROTARY, *_HEAD_WIDTHS, *_WITHOUT_EFFECT, *neutral}:
        raise ValueError(f"The file has the setting {min(unknown)!r:.80}, which is not known.")
    settings = {name: own[key] for key, name in _SETTINGS.items() if key in own}
    if missing := [key for key in list(_SETTINGS)[:5] if key not in own]:
        raise ValueError(f"The file lacks the setting '{architecture}.{missing[0]}'.")
    if lists := [key for key, value in own.items() if np.ndim(value)]:
        raise ValueError(f"The file's {lists[0]!r} is a list, but all layers must be alike.")
    if rotates is not None:
        settings["no_rope_layers"] = [int(flag) for flag in np.ravel(rotates)]
    heads = settings["num_attention_heads"]
    settings.setdefault("num_key_value_heads", heads)
    settings.setdefault("head_dim", settings["hidden_size"] // max(heads, 1))
    settings.setdefault("vocab_size", len(metadata.get("tokenizer.ggml.tokens", ())))
    for key in _HEAD_WIDTHS:
        if own.get(key, settings["head_dim"]) != settings["head_dim"]:
            raise ValueError(f"The file's {key!r} is {own[key]}, which is not a head's width.")

    rotary = {name: own[key] for key, name in _ROTARY.items() if key in own}
    kind = rotary.get("rope_type", "linear") if rotary.get("factor") else "none"
    rotary = {"rope_theta": 1e4, **rotary, "rope_type": kind}
    if kind == "none":
        rotary = {"rope_theta": rotary["rope_theta"], "rope_type": "default"}
    # A file without a head uses the embedding. Its tokenizer has the ids of the special tokens.
    implied = {"tie_word_embeddings": True} | {f"{k}_token_id": None for k in ("bos", "eos", "pad")}
    return settings | implied | {"model_type": architecture, "rope_parameters": rotary}


def stop_tokens(metadata: Mapping[str, Any]) -> set[int]:
    keys = _section(metadata, "tokenizer.ggml.")
    named = {keys[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in keys}
    return named | {i for i, text in enumerate(keys["tokens"]) if text in _STOPS}


def tokenizer_of(metadata: Mapping[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast

    keys = _section(metadata, "tokenizer.ggml.")
    if keys.get("model") not in ("gpt2", "llama"):
        raise ValueError(
            f"Its kind is {keys.get('model')!r:.80}, but only byte-level BPE ('gpt2') "
            f"and SentencePiece ('llama') are read."
        )
    tokens = keys["tokens"]
    kinds = keys.get("token_type", np.full(len(tokens), _NORMAL))
    tokenizer = _byte_level(keys) if keys["model"] == "gpt2" else _sentencepiece(keys, kinds)
    added = np.flatnonzero(np.isin(kinds, [_UNKNOWN, _CONTROL, _USER_DEFINED]))
    tokenizer.add_tokens(
        [
            AddedToken(tokens[i], special=bool(kinds[i] != _USER_DEFINED), normalized=False)
            for i in added
        ]
    )

    ids = {end: keys[f"{end}_token_id"] for end in ("bos", "eos") if f"{end}_token_id" in keys}
    usual = {"bos": keys["model"] == "llama" or keys.get("pre") in _LIKE_LLAMA_3, "eos": False}
    ends = {end: i for end, i in ids.items() if keys.get(f"add_{end}_token", usual[end])}
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=metadata.get("tokenizer.chat_template"),
        **{f"{end}_token": tokens[i] for end, i in ids.items()},
    )
    wrapped.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[piece for piece in ("bos", "$A", "eos") if piece in ("$A", *ends)],
        special_tokens=[{"id": end, "ids": [i], "tokens": [tokens[i]]} for end, i in ends.items()],
    )
    return wrapped


def _byte_level(keys: Mapping[str, Any]) -> Tokenizer:
    if (name := keys.get("pre")) not in _WORD_PATTERNS:
        raise ValueError(
            f"The file's 'tokenizer.ggml.pre' is {name!r:.80}, but the known ways to split are "
            f"{', '.join(_WORD_PATTERNS)}."
        )
    vocabulary = {text: i for i, text in enumerate(keys["tokens"])}
    merges = [tuple(pair.split(" ")) for pair in keys["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in _LIKE_LLAMA_3))
    steps: list[Any] = [splitters.Digits(individual_digits=True)] if name == "smollm" else []
    if pattern := _WORD_PATTERNS[name]:
        steps.append(splitters.Split(Regex(pattern), "isolated"))
    steps.append(splitters.ByteLevel(add_prefix_space=False, use_regex=not pattern))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitters.Sequence(steps), decoders.ByteLevel()
    # Qwen was trained on NFC, though older files do not say so.
    if keys.get("normalizer.nfc", "qwen" in name):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(keys: Mapping[str, Any], kinds: np.ndarray) -> Tokenizer:
    """Any two neighbours merge whose text is a piece, those of the highest score first."""
    tokens = keys["tokens"]
    vocabulary = {text: i for i, text in enumerate(tokens)}
    by_score = np.argsort(-keys["scores"], kind="stable")
    merges = [
        (piece[:cut], piece[cut:])
        for piece in (tokens[i] for i in by_score if kinds[i] == _NORMAL)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = tokens[keys.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", True):
        encoding.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _section(metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {
        key.removeprefix(prefix): value.item() if isinstance(value, np.generic) else value
        for key, value in metadata.items()
        if key.startswith(prefix)
    }
