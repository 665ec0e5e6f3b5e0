"""Quantizes Keras models, on Keras's JAX backend. It needs `jaxquant[keras]`."""

try:
    from jaxquant.keras._model import QuantizedModel
    from jaxquant.keras._quantize import quantize
except ModuleNotFoundError as error:
    # Keras's default backend is TensorFlow.
    raise ModuleNotFoundError(
        f"jaxquant.keras cannot import Keras: {error}. Run `pip install 'jaxquant[keras]'`, and "
        f"set the environment variable KERAS_BACKEND=jax before Keras is imported.",
        name=error.name,
    ) from error

__all__ = ["QuantizedModel", "quantize"]

# Saved models and pickles name it.
QuantizedModel.__module__ = __name__
