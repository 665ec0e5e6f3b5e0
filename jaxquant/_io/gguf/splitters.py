"""How a tokenizer prepares text. llama.cpp does not read that, but knows some ways by name."""

from typing import Any

from jaxquant._io.text import shown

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
