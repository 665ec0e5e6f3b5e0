"""The tokenizer of a GGUF file, beside the one that it was made from."""

import heapq
import io
import json

import numpy as np
import pytest

import jaxquant as jq

llm = pytest.importorskip("jaxquant.llm")
streamed = pytest.importorskip("jaxquant.llm._text").streamed
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")
sentencepiece = pytest.importorskip("sentencepiece")

AWKWARD = [
    "  two leading spaces, and three behind   ",
    "tabs\tand\r\nline ends\n\n\n    indented",
    "I'LL say it's 1234567.89, or ½ and ٣",
    "naïve cafe\u0301 中文 👩‍🔬 \x00 \u00a0",
    heapq.__about__[:600],
]
TRAINING = heapq.__about__.splitlines() + AWKWARD[:3] * 9
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def through_gguf(folder, keys):
    checkpoint, path = jq.load_checkpoint(folder), folder.with_name("model.gguf")
    tensors = {
        name: np.zeros((600, 32), np.float32) if len(tensor) == 288 else tensor
        for name, tensor in checkpoint.items()
    }
    config = checkpoint.metadata | {"vocab_size": 600, "eos_token_id": None} | keys
    jq.save_checkpoint(path, tensors, format="gguf", metadata=config)
    return llm.load(path).tokenizer


@pytest.mark.parametrize("way", ["gpt-2", "smollm", "llama-bpe", "qwen2"])
def test_byte_level_bpe(folder, way):
    splitters, pattern = tokenizers.pre_tokenizers, {"llama-bpe": "{1,3}", "qwen2": ""}.get(way)
    steps = [splitters.Digits(individual_digits=True)] if way == "smollm" else []
    if pattern is not None:
        steps.append(splitters.Split(tokenizers.Regex(WORDS % pattern), "isolated"))
    steps.append(splitters.ByteLevel(add_prefix_space=False, use_regex=pattern is None))
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=way == "llama-bpe"))
    made.pre_tokenizer, made.decoder = splitters.Sequence(steps), tokenizers.decoders.ByteLevel()
    if way == "qwen2":
        made.normalizer = tokenizers.normalizers.NFC()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=590,
        initial_alphabet=splitters.ByteLevel.alphabet(),
        special_tokens=["<s>", "<|im_end|>"],
    )
    made.train_from_iterator(TRAINING, trainer)
    made.add_tokens(["<think>"])
    if way == "llama-bpe":
        made.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token="<|im_end|>")
    wrapped.save_pretrained(folder)

    config = folder / "tokenizer_config.json"
    named = json.loads(config.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}
    config.write_text(json.dumps(named))

    read, in_folder = through_gguf(folder, {"tokenizer": folder}), llm.load(folder).tokenizer
    for text in *AWKWARD, "a<think> b <|im_end|>\n":
        tokens = made.encode(text).ids
        assert read.encode(text) == in_folder.encode(text) == tokens
        assert read.decode(tokens, skip_special_tokens=True) == made.decode(tokens)


@pytest.mark.parametrize("container", ["gguf", "tokenizer.model"])
def test_sentencepiece(folder, container):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING),
        model_writer=model,
        vocab_size=600,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    made = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = list(range(600))
    keys = {
        "model": "llama",
        "tokens": made.id_to_piece(ids),
        "scores": np.float32(made.get_score(ids)),
        "token_type": np.int32([2, 3, 3] + [6] * 256 + [1] * 341),
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if container == "gguf":
        read = through_gguf(folder, {"tokenizer": None} | keys)
    else:
        for file in folder.glob("tokenizer*"):
            file.unlink()
        (folder / "tokenizer.model").write_bytes(model.getvalue())
        read = llm.load(folder).tokenizer
    stray = made.piece_to_id(["<0x0A>", "<0xE4>", "a"])
    assert "".join(streamed(read, [1], stray)) == "\n\ufffda"
    pieces = made.encode(AWKWARD[3])
    assert (
        "".join(streamed(read, pieces[:1], pieces[1:])) == AWKWARD[3][len(made.decode(pieces[0])) :]
    )
    for text in AWKWARD:
        tokens = made.encode(text, add_bos=True)
        assert read.encode(text) == tokens
        assert read.decode(tokens, skip_special_tokens=True) == text
