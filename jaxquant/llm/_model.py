"""`load`, and the model that it returns."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import jaxquant as jq
from jaxquant.llm import _gguf
from jaxquant.llm._config import decoder_of, read_config, tensor_shapes
from jaxquant.llm._decoder import EMBEDDING, HEAD
from jaxquant.llm._generate import Sampler, texts_after, tokens_after
from jaxquant.llm._text import chat_tokens, streamed

_ROTARY_STRETCH = "rope_freqs.weight"
# Buffers that the config determines, and the ranges of activations and caches, which stay floats.
_IGNORED = re.compile(
    r"(inv_freq|(cos|sin)_cached|input_(global_)?scale|input_zero_point|\.(k|v|kv)_scale)$"
)
# A base model, such as `LlamaModel`, saves these without "model." before them.
_BASE = "embed_tokens.", "layers.", "norm."
_TABLE, _HEAD = f"{EMBEDDING}.weight", f"{HEAD}.weight"


def load(
    path: str | os.PathLike[str],
    *,
    file: str | None = None,
    revision: str | None = None,
    dtype: DTypeLike = "float32",
) -> LanguageModel:
    """Opens a Llama, Mistral, Qwen2, Qwen3 or SmolLM model. Quantized weights stay packed.

    Args:
      path: A GGUF file, or a folder or Hub name in any format that `load_checkpoint` reads.
      file: Which file of the folder or Hub repository, if it holds several checkpoints.
      revision: A branch, tag or commit on the Hub.
      dtype: float32 or bfloat16, for the activations, the cache and the weights that are floats.

    Returns:
      A `LanguageModel`, which reads its weights and its tokenizer at their first use.

    Example:
      >>> from jaxquant import llm
      >>> lm = llm.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
      >>> answer = "".join(lm.generate("Why is the sky blue?"))  # doctest: +SKIP
    """
    checkpoint = jq.load_checkpoint(path, file=file, revision=revision, names="transformers")
    local = Path(path).expanduser().absolute()
    folder = local.parent if local.is_file() else local if local.exists() else path
    within = {"subfolder": os.path.dirname(file or ""), "revision": revision}

    def read_beside(read: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return read(os.fspath(folder), *args, **within, **options)

    return LanguageModel(checkpoint, read_beside, dtype)


class LanguageModel:
    """Holds a decoder with its weights and its tokenizer. `load` makes one.

    Attributes:
      params: A dict from transformers' names to arrays and `QArray`s. Assign other weights, such
        as those from `quantize_model`, to generate with them.
      tokenizer: A tokenizer of transformers, for a GGUF file too.
      decoder: The `Decoder`, for loops of your own.
      checkpoint: The `Checkpoint` that the weights come from.
      context: The most tokens that a text may have.
      vocabulary_size: The number of tokens that the model has logits for.

    Example:
      >>> lm = llm.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
      >>> logits = lm.apply(lm.params, np.array(lm.tokenizer.encode("Hello")))  # doctest: +SKIP
    """

    def __init__(
        self, checkpoint: jq.Checkpoint, read_beside: Callable[..., Any], dtype: DTypeLike
    ) -> None:
        self.checkpoint, self._read_beside = checkpoint, read_beside
        metadata = checkpoint.metadata
        self._is_gguf = "general.architecture" in metadata
        self._config = read_config(_gguf.settings_of(metadata) if self._is_gguf else metadata)
        self.context: int = self._config.max_position_embeddings
        self.vocabulary_size: int = self._config.vocab_size
        stretch = np.asarray(checkpoint.get(_ROTARY_STRETCH, 1.0))
        self.decoder = decoder_of(self._config, dtype, stretch)
        self._full_names = self._find_tensors()

    def _find_tensors(self) -> dict[str, str]:
        """The decoder's name for each tensor of the checkpoint that it uses."""
        config, stored, sources = self._config, self.checkpoint.shapes, dict[str, str]()
        for name in stored:
            if name != _ROTARY_STRETCH and not _IGNORED.search(name):
                full = f"model.{name}" if name.startswith(_BASE) else name
                if sources.setdefault(full, name) != name:
                    raise ValueError(f"The checkpoint has {full!r:.200} under two names.")
        # Of two tied tables, a file may keep either.
        if config.tie_word_embeddings and _TABLE not in sources and _HEAD in sources:
            sources[_TABLE] = sources.pop(_HEAD)

        shapes, required = tensor_shapes(config, has_any_biases=self._is_gguf)
        if missing := required - sources.keys():
            raise ValueError(
                f"The checkpoint lacks {min(missing)!r}, which this {config.model_type} needs."
            )
        for full, name in sources.items():
            if full in shapes and (shape := stored[name].shape) != shapes[full]:
                raise ValueError(f"{name!r} is {shape}, but the config says {shapes[full]}.")
            # GPTQ's packers give every layer a bias, of zeros where it had none.
            if full not in shapes and (not name.endswith(".bias") or np.any(self.checkpoint[name])):
                raise ValueError(
                    f"This {config.model_type} has no place for the checkpoint's {name!r:.200}."
                )
        return {sources[full]: full for full in sorted(sources) if full in shapes}

    def _renamed(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Weights that come straight from `checkpoint` have its names."""
        if not isinstance(params, Mapping):
            raise TypeError(
                f"`params` must be a dict like `.params`, not a {type(params).__name__}."
            )
        return {self._full_names.get(name, name): weight for name, weight in params.items()}

    @cached_property
    def params(self) -> dict[str, Any]:
        """The weights. A head that is a copy of the embedding is left out."""
        dtype, names = self.decoder.dtype, self._full_names
        params = {full: self.checkpoint[name].astype(dtype) for name, full in names.items()}
        if self._config.tie_word_embeddings and _are_same(params[_TABLE], params.get(_HEAD)):
            del params[_HEAD]
        return params

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, with the model's chat template if it has one."""
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        source = "in the file" if self._is_gguf else "in tokenizer.json or tokenizer.model"
        failure = f"The model has no tokenizer that can be read {source}."
        try:
            if self._is_gguf:
                return _gguf.tokenizer_of(self.checkpoint.metadata)
            # A model's own class would drop steps of this file, such as SmolLM2's split of digits.
            if self._file_beside("tokenizer.json"):
                return self._read_beside(PreTrainedTokenizerFast.from_pretrained)
            # tokenizer.model alone does not say that texts start with the BOS, as all of these do.
            options = {} if self._file_beside("tokenizer_config.json") else {"add_bos_token": True}
            tokenizer = self._read_beside(
                AutoTokenizer.from_pretrained, trust_remote_code=False, **options
            )
        except Exception as error:  # tokenizers has no narrower class.
            reason = f"It lacks {error}." if isinstance(error, KeyError) else str(error)
            raise ValueError(f"{failure} {reason:.400}") from error
        # For some architectures, transformers makes one of the special tokens alone.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ValueError(failure)
        return tokenizer

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end a text or a turn."""
        if self._is_gguf:
            return frozenset(_gguf.stop_tokens(self.checkpoint.metadata))
        stated = [self.tokenizer.eos_token_id, self.checkpoint.metadata.get("eos_token_id")]
        if file := self._file_beside("generation_config.json"):
            try:
                stated.append(json.loads(file.read_bytes()).get("eos_token_id"))
            except (AttributeError, ValueError) as error:
                raise ValueError(f"{str(file)!r} holds no JSON object.") from error
        return frozenset(int(i) for ids in stated if ids is not None for i in np.ravel(ids))

    def _file_beside(self, name: str) -> Path | None:
        from transformers.utils import cached_file

        try:
            found = self._read_beside(cached_file, name)
        except OSError:
            return None
        return Path(found) if found else None

    def apply(
        self, params: Mapping[str, Any], tokens: ArrayLike, attention_mask: ArrayLike | None = None
    ) -> jax.Array:
        """Scores the token that follows each position. It is the `fn` for `quantize_model`.

        Args:
          params: Float arrays or `QArray`s, as in `.params`.
          tokens: Integers of the shape (length,) or (batch, length).
          attention_mask: Of that shape too, and 0 for padding, which no other token then sees.

        Returns:
          Logits, with one more axis than `tokens`.

        Example:
          >>> tokens = np.array(lm.tokenizer.encode("Hello"))  # doctest: +SKIP
          >>> lm.params = jq.quantize_model(lm.apply, lm.params, tokens)  # doctest: +SKIP
        """
        return self.decoder.apply(self._renamed(params), tokens, attention_mask)

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, str]],
        *,
        max_tokens: int = 512,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = True,
        activations: Any = "int8",
    ) -> Iterator[str]:
        """Writes an answer, until the model ends it or reaches `max_tokens` or its context's end.

        Args:
          prompt: A user's message, or a conversation of dicts with "role" and "content". Without a
            chat template, or with `chat=False`, a string is a text to continue.
          max_tokens: The most tokens to write.
          temperature: 0 takes the likeliest token. Higher values draw less likely ones more often.
          top_k: Draws only among this many of the likeliest tokens.
          top_p: Draws only among the likeliest of those that together have this probability.
          seed: Makes the draws repeat.
          chat: Whether a string goes through the chat template.
          activations: As for `quantized`. It applies to the products of quantized weights.

        Returns:
          An iterator over the text of each token as it is made. A token that ends within a
          character gives "", and the character comes with the next.

        Example:
          >>> pieces = lm.generate("Why is the sky blue?", max_tokens=4)  # doctest: +SKIP
          >>> len(list(pieces))  # doctest: +SKIP
          4
        """
        if seed is not None and seed < 0:
            raise ValueError(f"`seed` must be None or at least 0, but is {seed!r}.")
        sample = Sampler(temperature, top_k, top_p, np.random.default_rng(seed))
        if max_tokens < 1:
            raise ValueError(f"`max_tokens` must be at least 1, but is {max_tokens!r}.")
        given, stops = self._encode(prompt, chat), self.stop_tokens
        count, params = min(max_tokens, self.context - len(given)), self._renamed(self.params)
        drawn = tokens_after(given, count, self.decoder, params, sample, activations)
        answer = itertools.takewhile(lambda token: token not in stops, drawn)
        return streamed(self.tokenizer, given, answer)

    def sample(self, count: int, length: int, *, seed: int = 0) -> np.ndarray:
        """Writes texts of the model's own, to calibrate on where there is no data.

        Each starts from a random token, and draws the rest by the model's probabilities.

        Args:
          count: The number of texts.
          length: The number of tokens in each.
          seed: The same one gives the same texts.

        Returns:
          Tokens of the shape (count, length).

        Example:
          >>> data = list(lm.sample(8, 64))  # doctest: +SKIP
        """
        if count < 1 or not 1 < length <= self.context:
            raise ValueError(
                f"`count` must be at least 1 and `length` from 2 to {self.context:,}, but they are "
                f"{count} and {length}."
            )
        random = np.random.default_rng(seed)
        first = random.integers(min(len(self.tokenizer), self.vocabulary_size), size=(count, 1))
        if self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]:
            first = np.insert(first, 0, self.tokenizer.bos_token_id, axis=1)
        sample = Sampler(1, None, 1, random)
        return texts_after(first, length, self.decoder, self._renamed(self.params), sample)

    def _encode(self, prompt: str | Sequence[Mapping[str, str]], chat: bool) -> list[int]:
        if isinstance(prompt, str) and not (chat and self.tokenizer.chat_template):
            tokens = self.tokenizer.encode(prompt, verbose=False)
        elif not self.tokenizer.chat_template:
            raise ValueError("The model has no chat template, so `prompt` must be a string.")
        else:
            messages = (
                [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
            )
            if not messages or not all(map(_is_message, messages)):
                raise TypeError("`prompt` must be a string, or dicts with 'role' and 'content'.")
            tokens = chat_tokens(self.tokenizer, messages)
        if not 0 < len(tokens) < self.context:
            raise ValueError(
                f"The prompt has {len(tokens):,} tokens, but must have 1 to {self.context - 1:,}."
            )
        if max(tokens) >= self.vocabulary_size:
            raise ValueError(f"The tokenizer gives the token {max(tokens)}, which the model lacks.")
        return tokens


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and {"role", "content"} <= message.keys()


def _are_same(first: Any, second: Any) -> bool:
    structures: list[Any] = [jax.tree.structure(x) for x in (first, second)]
    leaves = map(jax.tree.leaves, (first, second))
    return structures[0] == structures[1] and all(map(np.array_equal, *leaves))
