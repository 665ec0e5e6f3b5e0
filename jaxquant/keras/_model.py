"""The Keras model that holds packed weights."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import keras
import numpy as np

import jaxquant as jq
from jaxquant.keras._config import compile_config_of, delete_matrices, skeleton
from jaxquant.keras._function import (
    Function,
    Params,
    inputs_of,
    is_task,
    masks_of,
    preprocessed,
    with_masks,
)


@keras.saving.register_keras_serializable(package="jaxquant")
class QuantizedModel(keras.Model):
    """Runs a Keras model on quantized weights. `quantize` and `keras.saving.load_model` make one.

    Its variables are the codes, the scales and the arrays that stayed floats. None is trainable.

    Args:
      architecture: The float model, as `keras.saving.serialize_keras_object` describes it.
      paths: A name for each of that model's variables.
      preprocessor: A KerasHub task's preprocessor.
      name: As for any Keras model.

    Example:
      >>> import keras, jaxquant.keras
      >>> model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(8)])
      >>> jaxquant.keras.quantize(model, np.ones((1, 64))).save("small.keras")
      >>> keras.saving.load_model("small.keras")(np.ones((3, 64))).shape
      (3, 8)
    """

    def __init__(
        self,
        architecture: dict[str, Any],
        paths: list[str],
        preprocessor: keras.Layer | None = None,
        name: str | None = None,
    ) -> None:
        check_backend()
        super().__init__(name=name, autocast=False)
        self.preprocessor = preprocessor
        # The skeleton has the layers but no weights. As an attribute, Keras would try to save them.
        model, self._holds_floats = skeleton(architecture)
        self._function = Function(model, paths, architecture)
        self._store = _Store()
        self.built = True  # Its variables come with the weights, which Keras loads only if it is.
        if hasattr(model, "output_names"):
            self.output_names = model.output_names

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Generates text or tokens, with the sampler that `compile` was given.

        Args:
          *args, **kwargs: As for the `generate` of a KerasHub language model.

        Returns:
          What that returns.

        Example:
          >>> import keras_hub, jaxquant.keras
          >>> backbone = keras_hub.models.GPT2Backbone(64, 1, 1, 32, 32, max_sequence_length=8)
          >>> prompt = {"token_ids": np.ones((1, 8), int), "padding_mask": np.eye(1, 8, dtype=bool)}
          >>> small = jaxquant.keras.quantize(keras_hub.models.GPT2CausalLM(backbone), prompt)
          >>> small.compile(sampler="greedy")
          >>> small.generate(prompt, stop_token_ids=None)["token_ids"].shape
          (1, 8)
        """
        task = self._task()
        if not hasattr(task, "sampler"):
            raise TypeError(f"A {type(task).__name__} is no language model with a sampler.")
        return task.generate(*args, **kwargs)

    def explain(self, example: Any) -> jq.Explanation:
        """Shows how each weight runs, and why any stayed float.

        Args:
          example: One batch, as `predict` takes it.

        Returns:
          The table of `jaxquant.explain`.

        Example:
          >>> import keras, jaxquant.keras
          >>> model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(8)])
          >>> print(jaxquant.keras.quantize(model, np.ones((1, 64))).explain(np.ones((1, 64))))
          array ...
          0 of 1 uses are dequantized.
        """
        inputs = inputs_of(self._task(), example)
        return jq.explain(self._function.predict, self._store.read(), inputs)

    def get_params(self) -> Params:
        """Copies the weights out.

        Returns:
          A `QArray` or an array for each variable of the float model, by its path.

        Example:
          >>> import keras, jaxquant.keras
          >>> model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(8)])
          >>> small = jaxquant.keras.quantize(model, np.ones((1, 64)))
          >>> small.get_params()[model.weights[0].path].nbytes
          544
        """
        return jax.tree.map(jnp.copy, self._store.read())

    # What follows overrides `keras.Model`, and is documented there.

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        params, masks = self._store.read(), masks_of(inputs)
        outputs, masks, losses, changes = self._run(params, inputs, masks, training=training)
        for loss in losses:
            self.add_loss(loss)
        for path, value in changes.items():
            self._store.variables[path].assign(value)
        return with_masks(outputs, masks)

    def compute_output_spec(self, inputs: Any, **options: Any) -> Any:
        if self._store.shapes is None:  # A model around this one is being loaded.
            return self._function.model.compute_output_spec(inputs)
        return super().compute_output_spec(inputs, **options)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # `call` attaches the masks.

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        self._refuse_overrides("predict", "predict_step")
        return super().predict(self._preprocessed(x)[0], *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        self._refuse_overrides("predict_on_batch", "predict_step")
        return super().predict_on_batch(self._preprocessed(x)[0])

    def evaluate(
        self, x: Any = None, y: Any = None, *args: Any, sample_weight: Any = None, **kwargs: Any
    ) -> Any:
        self._refuse_overrides("evaluate", "test_step", "compute_loss", "compute_metrics")
        x, y, sample_weight = self._preprocessed(x, y, sample_weight)
        return super().evaluate(x, y, *args, sample_weight=sample_weight, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None, **kwargs: Any) -> Any:
        self._refuse_overrides("test_on_batch", "test_step", "compute_loss", "compute_metrics")
        return super().test_on_batch(*self._preprocessed(x, y, sample_weight), **kwargs)

    def fit(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "A quantized model cannot be trained. Train the float model and quantize it again, or "
            "use this one as a frozen layer of another model."
        )

    train_on_batch = fit

    def compile(self, *args: Any, sampler: Any = None, **kwargs: Any) -> None:
        if sampler is not None:
            self._function.set_sampler(sampler, self._store.read)
        if sampler is None or args or kwargs:
            super().compile(*args, **kwargs)

    def get_compile_config(self) -> dict[str, Any]:
        return compile_config_of(self._function.model, super().get_compile_config())

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))

    def get_config(self) -> dict[str, Any]:
        return {
            "architecture": self._function.architecture,
            "paths": list(self._function.paths),
            "preprocessor": keras.saving.serialize_keras_object(self.preprocessor),
            "name": self.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizedModel:
        preprocessor = keras.saving.deserialize_keras_object(config.get("preprocessor"))
        return cls(**config | {"preprocessor": preprocessor})

    def get_build_config(self) -> None:
        return None  # The stored weights decide which variables there are.

    def save_own_variables(self, store: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            jq.save(path := Path(folder, "weights"), self._store.read())
            store["safetensors"] = np.fromfile(path, np.uint8)

    def load_own_variables(self, store: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            np.asarray(store["safetensors"]).tofile(path := Path(folder, "weights"))
            self._set_params(jq.load(path))

    def _set_params(self, params: Params) -> None:
        self._store.write(params, self)
        if self._holds_floats:
            delete_matrices(self._function.model)
            self._holds_floats = False
        self._function.refresh(params)
        # A compiled program would keep the constants of earlier weights.
        self._run = jax.jit(jq.quantized(self._function.run), static_argnames="training")
        self.predict_function = self.test_function = None

    def _task(self) -> keras.Model:
        model = self._function.model
        if is_task(model):
            model.preprocessor = self.preprocessor
        return model

    def _preprocessed(self, x: Any, y: Any = None, sample_weight: Any = None) -> tuple[Any, ...]:
        if self.preprocessor is None:
            return x, y, sample_weight
        preprocess = functools.partial(preprocessed, self._task())
        if hasattr(x, "shape") or not hasattr(x, "map"):
            return keras.utils.unpack_x_y_sample_weight(preprocess(x, y, sample_weight))
        # tf.data spreads a tuple over the arguments, and grain does not.
        batches = x.map(lambda *b: preprocess(*(b[0] if isinstance(b[0], tuple) else b)))
        return batches, y, sample_weight

    def _refuse_overrides(self, method: str, *steps: str) -> None:
        cls = type(self._function.model)
        for step in steps:
            if getattr(cls, step) is not getattr(keras.Model, step):
                raise NotImplementedError(
                    f"{cls.__name__} has its own `{step}`, which a quantized model's `{method}` "
                    f"cannot run. Call the model on each batch instead."
                )


class _Store:
    """Keeps each array of `Params` in a Keras variable, which its steps take as an argument."""

    def __init__(self) -> None:
        self.shapes: Params | None = None
        self.variables: Params = {}

    def read(self) -> Params:
        if self.shapes is None:
            raise ValueError("The model has no weights yet. Call `load_weights`.")
        return jax.tree.map(lambda v, x: v.value.view(x.dtype), self.variables, self.shapes)

    def write(self, params: Params, owner: keras.Layer) -> None:
        def add(x: jax.Array) -> keras.Variable:
            # Keras lacks most floats of 8 bits.
            dtype = "uint8" if x.dtype.name.startswith("float8") else x.dtype.name
            return owner.add_weight(x.shape, np.zeros, dtype, trainable=False, autocast=False)

        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
        if self.shapes is None:
            self.shapes, self.variables = shapes, jax.tree.map(add, params)
        elif jax.tree.flatten(shapes) != jax.tree.flatten(self.shapes):
            raise ValueError("The file's variables or schemes are not those of this model.")
        # These are copies, since `predict` donates the buffer of every variable.
        jax.tree.map(lambda v, x: v.assign(np.array(x).view(v.dtype)), self.variables, params)


def check_backend() -> None:
    if (backend := keras.config.backend()) != "jax":
        raise RuntimeError(
            f"Keras runs on {backend!r}, but jaxquant needs 'jax'. Set the environment variable "
            f"KERAS_BACKEND=jax before Keras is imported."
        )
