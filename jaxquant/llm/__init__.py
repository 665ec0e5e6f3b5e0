"""Runs a language model of the Llama family from any checkpoint. It needs `jaxquant[llm]`."""

from jaxquant.llm._decoder import Decoder
from jaxquant.llm._model import LanguageModel, load

__all__ = ["Decoder", "LanguageModel", "load"]
