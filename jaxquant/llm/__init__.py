"""Runs a language model of the Llama family from any checkpoint. It needs `jaxquant[llm]`."""

try:
    from jaxquant.llm._decoder import Decoder
    from jaxquant.llm._model import LanguageModel, load
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"jaxquant.llm needs {error.name}. Install it with `pip install 'jaxquant[llm]'`.",
        name=error.name,
    ) from error

__all__ = ["Decoder", "LanguageModel", "load"]
