"""Makes a `QuantizedModel` of a float one."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import keras
import numpy as np

import jaxquant as jq
from jaxquant.keras._config import compile_config_of, custom_objects, parts_of
from jaxquant.keras._function import Function, Params, inputs_of, is_task
from jaxquant.keras._model import QuantizedModel, check_backend


def quantize(
    model: keras.Model, example: Any, *, data: Iterable[Any] | None = None, **options: Any
) -> QuantizedModel:
    """Makes a quantized copy of a Keras model, and leaves the model as it is.

    The copy is built from the model's config. It takes over the loss and the metrics, and a
    KerasHub task's sampler and preprocessor.

    Args:
      model: A built model that Keras can save.
      example: One batch, as `model.predict` takes it.
      data: Batches like `example`, or `(inputs, targets)` tuples, to calibrate on. Each may be in
        a `jaxquant.Masked`.
      **options: As for `jaxquant.quantize_model`, such as `weights`, `activations`, `bits` and
        `method`. Patterns match the `path` of each variable.

    Returns:
      A Keras model that holds each quantized weight only in packed form.

    Example:
      >>> import keras, jaxquant.keras
      >>> model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(8)])
      >>> small = jaxquant.keras.quantize(model, np.ones((1, 64)), weights="int4")
      >>> small.predict(np.ones((3, 64)), verbose=0).shape
      (3, 8)
    """
    check_backend()
    if not isinstance(model, keras.Model) or isinstance(model, QuantizedModel):
        raise TypeError(f"`model` must be a float Keras model, but is a {type(model).__name__}.")
    if not model.built:
        raise ValueError("`model` is not built, so it has no weights. Call it on a batch first.")
    if any(getattr(part, "stateful", False) is True for part in parts_of(model)):
        raise ValueError(
            "`model` has a layer with `stateful=True`, whose state is none of the model's "
            "variables. Pass the state in and out, with `initial_state` and `return_state`."
        )
    if isinstance(data, (np.ndarray, jax.Array, Mapping, str)):
        raise TypeError(f"`data` must be batches, such as `[x]`, but is a {type(data).__name__}.")
    source = Function(model, _unique_paths(model))
    params = {path: variable.value for path, variable in source.variables.items()}
    inputs = inputs_of(model, example)
    small = _rebuilt(source, params, inputs)
    if data is not None:
        data = (_as_batch(model, batch) for batch in data)
    small._set_params(jq.quantize_model(source.predict, params, inputs, data=data, **options))
    return small


def _as_batch(model: keras.Model, batch: Any) -> Any:
    if isinstance(batch, jq.Masked):
        return jq.Masked(_as_batch(model, batch.arguments), batch.mask)
    return (inputs_of(model, batch[0] if isinstance(batch, tuple) else batch),)


def _rebuilt(source: Function, params: Params, inputs: Any) -> QuantizedModel:
    """A model without weights, once it is known to compute what `source` does."""
    model, expected = source.model, source.program(params, inputs)
    advice = "Each layer's `get_config` must give all that its constructor needs, as for saving."
    try:
        architecture = keras.saving.serialize_keras_object(model) | {"compile_config": None}
        if is_task(model):
            architecture["config"] |= {"preprocessor": None, "compile": False}
        description = {
            "class_name": QuantizedModel.__name__,
            "registered_name": keras.saving.get_registered_name(QuantizedModel),
            "config": {"architecture": architecture, "paths": list(params), "name": model.name},
            "compile_config": compile_config_of(model, model.get_compile_config()),
        }
        # Its lambdas are the caller's own, and come from no file.
        small = keras.saving.deserialize_keras_object(
            description, custom_objects(model), safe_mode=False
        )
        small._function.refresh(params)
        program = small._function.program(params, inputs)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(f"`model` cannot be rebuilt from its config. {advice}") from error
    if program != expected:
        raise ValueError(f"`model` computes something else if rebuilt from its config. {advice}")
    small.preprocessor = model.preprocessor if is_task(model) else None
    return small


def _unique_paths(model: keras.Model) -> list[str]:
    counts: collections.Counter[str] = collections.Counter()
    paths = []
    for variable in model.variables:
        counts[path := variable.path] += 1
        paths.append(path if counts[path] == 1 else f"{path}#{counts[path]}")
    return paths
