"""`load`, and the model that it returns."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jinja2
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from tokenizers.decoders import DecodeStream

import jaxquant as jq
from jaxquant.llm import _gguf
from jaxquant.llm._config import decoder_of, read_config, tensor_shapes
from jaxquant.llm._generate import Sampler, texts_after, tokens_after

_ROTARY_STRETCH = "rope_freqs.weight"
# Buffers that the config determines, and the ranges of activations and caches, which stay floats.
_IGNORED = re.compile(r"\.(inv_freq|input_(global_)?scale|input_zero_point|[kv]_scale|kv_scale)$")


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
      dtype: The float type of the activations, the cache and the weights that are not quantized.

    Returns:
      A `LanguageModel`, which reads its weights and its tokenizer at their first use.

    Example:
      >>> from jaxquant import llm
      >>> lm = llm.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
      >>> print(*lm.generate("Why is the sky blue?"), sep="")  # doctest: +SKIP
    """
    checkpoint = jq.load_checkpoint(path, file=file, revision=revision, names="transformers")
    local = Path(path).expanduser().absolute()
    folder = local.parent if local.is_file() else local if local.exists() else path
    within = {"subfolder": os.path.dirname(file or ""), "revision": revision}

    def read_beside(kind: Any, **options: Any) -> Any:
        return kind.from_pretrained(folder, **within, **options)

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
        stretch = np.asarray(checkpoint.get(_ROTARY_STRETCH, 1.0))
        self.decoder = decoder_of(self._config, np.dtype(dtype), stretch)

        shapes, required = tensor_shapes(self._config)
        names = {name for name in checkpoint if not _IGNORED.search(name)} - {_ROTARY_STRETCH}
        kind = self._config.model_type
        if missing := required - names:
            raise ValueError(f"The checkpoint lacks {min(missing)!r}, which a {kind} needs.")
        if unknown := names - shapes.keys():
            raise ValueError(f"A {kind} has no place for the checkpoint's {min(unknown)!r:.200}.")
        self._names = sorted(names)
        stored = checkpoint.shapes
        for name in self._names:
            if (shape := stored[name].shape) != shapes[name]:
                raise ValueError(f"{name!r} is {shape}, but the config says {shapes[name]}.")

    @cached_property
    def params(self) -> dict[str, Any]:
        """The weights."""
        return {name: self.checkpoint[name].astype(self.decoder.dtype) for name in self._names}

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, with the model's chat template if it has one."""
        from transformers import AutoTokenizer

        if self._is_gguf:
            return _gguf.tokenizer_of(self.checkpoint.metadata)
        failure = "No tokenizer.json or tokenizer.model beside the model could be read."
        try:
            tokenizer = self._read_beside(AutoTokenizer, trust_remote_code=False)
        except ValueError as error:
            raise ValueError(failure) from error
        # For some architectures, transformers makes one of the special tokens alone.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ValueError(failure)
        return tokenizer

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end a text or a turn."""
        from transformers import GenerationConfig

        if self._is_gguf:
            return frozenset(_gguf.stop_tokens(self.checkpoint.metadata))
        stated = [self.tokenizer.eos_token_id, self.checkpoint.metadata.get("eos_token_id")]
        with contextlib.suppress(OSError):  # Many models have no generation_config.json.
            stated.append(self._read_beside(GenerationConfig).eos_token_id)
        return frozenset(int(i) for ids in stated if ids is not None for i in np.ravel(ids))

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
        return self.decoder.apply(params, tokens, attention_mask)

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
          >>> for text in lm.generate("Why is the sky blue?"):  # doctest: +SKIP
          ...     print(text, end="", flush=True)
        """
        sample = Sampler(temperature, top_k, top_p, np.random.default_rng(seed))
        if max_tokens < 1:
            raise ValueError(f"`max_tokens` must be at least 1, but is {max_tokens!r}.")
        given = self._encode(prompt, chat)
        count = min(max_tokens, self.context - len(given))
        drawn = tokens_after(given, count, self.decoder, self.params, sample, activations)
        answer = itertools.takewhile(lambda token: token not in self.stop_tokens, drawn)
        # Whether a token starts with a space can depend on those before it.
        stream = DecodeStream(ids=given, skip_special_tokens=True)
        return (stream.step(self.tokenizer.backend_tokenizer, token) or "" for token in answer)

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
          >>> data = list(lm.sample(32, 512))  # doctest: +SKIP
        """
        if count < 1 or not 1 < length <= self.context:
            raise ValueError(
                f"`count` must be at least 1 and `length` from 2 to {self.context:,}, but they are "
                f"{count} and {length}."
            )
        random = np.random.default_rng(seed)
        first = random.integers(min(len(self.tokenizer), self._config.vocab_size), size=(count, 1))
        if self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]:
            first = np.insert(first, 0, self.tokenizer.bos_token_id, axis=1)
        return texts_after(first, length, self.decoder, self.params, Sampler(1, None, 1, random))

    def _encode(self, prompt: str | Sequence[Mapping[str, str]], chat: bool) -> list[int]:
        if isinstance(prompt, str) and not (chat and self.tokenizer.chat_template):
            tokens = self.tokenizer.encode(prompt)
        elif not self.tokenizer.chat_template:
            raise ValueError("The model has no chat template, so `prompt` must be a string.")
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            if not all(isinstance(message, Mapping) for message in messages):
                raise TypeError("`prompt` must be a string, or dicts with 'role' and 'content'.")
            try:
                # transformers renders it in Jinja's immutable sandbox.
                tokens = self.tokenizer.apply_chat_template(
                    list(messages), add_generation_prompt=True, return_dict=False
                )
            except jinja2.TemplateError as error:
                raise ValueError(f"The model's chat template failed: {error}") from error
        if not 0 < len(tokens) < self.context:
            raise ValueError(
                f"The prompt has {len(tokens):,} tokens, but must have 1 to {self.context - 1:,}."
            )
        if max(tokens) >= self._config.vocab_size:
            raise ValueError(f"The tokenizer gives the token {max(tokens)}, which the model lacks.")
        return tokens
