"""Runs a Keras model as a pure function of its weights and a batch."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

import jaxquant as jq
from jaxquant.keras._config import parts_of

Params = dict[str, Any]  # An array or a `QArray` for each variable, by its path.


class Function:
    """A Keras model as pure functions of `Params`. The values of its own variables are not read."""

    def __init__(self, model: keras.Model, paths: list[str], architecture: Any = None) -> None:
        self.model, self.paths, self.architecture = model, paths, architecture

    @functools.cached_property
    def variables(self) -> dict[str, keras.Variable]:
        """Keras builds a model that it deserializes within another only when that one is whole."""
        if (count := len(self.model.variables)) != len(self.paths):
            raise ValueError(f"The model has {count} variables in place of {len(self.paths)}.")
        return dict(zip(self.paths, self.model.variables, strict=True))

    def predict(self, params: Params, inputs: Any) -> Any:
        with self._scope(params):
            return self.model(inputs, training=False)

    def run(self, params: Params, inputs: Any, masks: Any, *, training: bool | None) -> Any:
        """The outputs, their masks, the added losses, and the variables that changed."""
        with self._scope(params) as scope:
            outputs = self.model(with_masks(inputs, masks), training=training)
            losses = self.model.losses
        values = {path: scope.get_current_value(v) for path, v in self.variables.items()}
        changes = {path: x for path, x in values.items() if x is not params[path]}
        return outputs, masks_of(outputs), losses, changes

    def program(self, params: Params, inputs: Any) -> str:
        """What it computes, constants included."""
        return jax.jit(self.predict).lower(params, inputs).as_text()

    def refresh(self, params: Params) -> None:
        """Lets each `Normalization` copy its variables to the constants that it computes with."""
        floats = {path: x for path, x in params.items() if not isinstance(x, jq.QArray)}
        with self._scope(floats):
            for part in parts_of(self.model):
                if isinstance(part, keras.layers.Normalization):
                    part.finalize_state()

    def set_sampler(self, sampler: Any, get_params: Any) -> None:
        """Makes KerasHub's own `generate` run its loop over tokens under `quantized`."""
        model = self.model
        if not hasattr(model, "generate_step"):
            raise TypeError(f"`sampler` is for language models, not a {type(model).__name__}.")
        model.compile(sampler=sampler)
        seeds = model.sampler.variables

        def step(params: Params, state: Any, inputs: Any, stop_token_ids: Any) -> Any:
            with self._scope(params, *zip(seeds, state, strict=True)) as scope:
                outputs = model.generate_step(inputs, stop_token_ids)
            return outputs, [scope.get_current_value(seed) for seed in seeds]

        compiled = jax.jit(jq.quantized(step), static_argnums=3)

        def generate(inputs: Any, stop_token_ids: Any = None) -> Any:
            stops = None if stop_token_ids is None else tuple(stop_token_ids)
            inputs = keras.tree.map_structure(keras.ops.convert_to_tensor, inputs)
            outputs, state = compiled(get_params(), [s.value for s in seeds], inputs, stops)
            for seed, value in zip(seeds, state, strict=True):
                seed.assign(value)
            return outputs

        model.generate_function = generate

    def _scope(self, params: Params, *others: tuple[Any, Any]) -> keras.StatelessScope:
        pairs = [(self.variables[path], x) for path, x in params.items()]
        return keras.StatelessScope([*pairs, *others], collect_losses=True)


class _Masked(keras.Layer):
    """Reads or sets the mask that Keras attaches to an array, and that JAX's transforms drop."""

    def __init__(self) -> None:
        super().__init__(name="masked", autocast=False)
        self.supports_masking = True

    def call(self, x: Any, mask: Any = None) -> Any:
        return x, mask


def masks_of(tree: Any) -> list[Any]:
    return [_Masked()(x)[1] for x in jax.tree.leaves(tree)]


def with_masks(tree: Any, masks: list[Any]) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    masked = [_Masked()(x, mask=mask)[0] for x, mask in zip(leaves, masks, strict=True)]
    return jax.tree.unflatten(structure, masked)


def inputs_of(model: keras.Model, batch: Any) -> Any:
    """What `model.predict(batch)` would call the model with."""
    if is_task(model) and model.preprocessor is not None:
        batch = preprocessed(model, batch)[0]
    return keras.tree.map_structure(jnp.asarray, batch)


def preprocessed(task: keras.Model, *batch: Any) -> tuple[Any, ...]:
    def is_text(x: Any) -> bool:
        return isinstance(x, np.ndarray) and x.dtype.kind in "OU"

    # Tokenizers take texts only in lists.
    result = task.preprocess_samples(
        *jax.tree.map(lambda x: x.tolist() if is_text(x) else x, batch)
    )
    return result if isinstance(result, tuple) else (result,)


def is_task(model: keras.Model) -> bool:
    """Whether it is a task of KerasHub, which need not be installed."""
    return hasattr(model, "preprocess_samples") and hasattr(model, "backbone")
