"""Builds a model again from its config, and finds what that needs."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax.numpy as jnp
import keras


def skeleton(architecture: dict[str, Any]) -> tuple[keras.Model, bool]:
    """The layers, and whether their float weights had to be made too."""
    policy, known = keras.config.dtype_policy(), dict(keras.saving.get_custom_objects())

    def build() -> keras.Model:
        return keras.saving.deserialize_keras_object(copy.deepcopy(architecture), known)

    def build_without_values() -> keras.Model:
        keras.config.set_dtype_policy(policy)
        with keras.StatelessScope(initialize_variables=False):
            return build()

    try:
        # Keras fills such variables when their thread next leaves a scope. This thread never does.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(build_without_values).result(), False
    except (TypeError, ValueError):
        # It needs the caller's `custom_objects` or `safe_mode`, or makes variables from values.
        return build(), True


def delete_matrices(model: keras.Model) -> None:
    for variable in model.weights:
        if variable.ndim > 1:
            variable.assign(jnp.copy(variable.value))  # The constructor may have kept the array.
            variable.value.delete()


def compile_config_of(model: keras.Model, config: dict[str, Any]) -> dict[str, Any]:
    """Adds the model's sampler, and drops the optimizer, which has nothing to train."""
    config = config and config | {"optimizer": None}
    if hasattr(model, "sampler"):
        return config | {"sampler": keras.saving.serialize_keras_object(model.sampler)}
    return config


def custom_objects(model: keras.Model) -> dict[str, Any]:
    """The classes and functions that the model holds, so that none needs to be registered."""
    found = (part if inspect.isfunction(part) else type(part) for part in parts_of(model))
    return {x.__name__: x for x in found if str(x.__module__).partition(".")[0] != "keras"}


def parts_of(model: keras.Model) -> Iterator[Any]:
    """The model, and the layers, other objects with a config, and functions within it."""
    pending, seen = [model], set()
    while pending:
        if id(part := pending.pop()) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, (list, tuple, Mapping)):
            pending += part.values() if isinstance(part, Mapping) else part
        elif inspect.isfunction(part):
            yield part
        elif hasattr(type(part), "get_config"):
            yield part
            pending += vars(part).values()
