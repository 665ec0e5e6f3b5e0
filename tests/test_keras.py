"""`jaxquant.keras` on models of Keras itself."""

import gc
import pickle

import jax
import numpy as np
import pytest
from keras_models import assert_close, default_promotion, in_new_process, normal, round_like  # noqa: F401

import jaxquant as jq

keras = pytest.importorskip("keras")
from keras import layers  # noqa: E402

from jaxquant.keras import QuantizedModel, quantize  # noqa: E402

X, Y = normal(4, 64), normal(4, 32, seed=1)


def initializer(shape, dtype=None):
    """Keras's own would be compiled for each shape."""
    return normal(*shape, seed=sum(shape)) / 8


keras.saving.register_keras_serializable("tests")(initializer)


def dense(units, **options):
    return layers.Dense(units, kernel_initializer=initializer, **options)


def sequential(*stack, shape=(64,), dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack], name="net")


def mlp(**options):
    return sequential(dense(32, activation="tanh", name="up", **options), dense(32, name="down"))


def predict(model, x=X):
    return model.predict(x, verbose=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "mxfp4"},
        {"weights": "nvfp4", "activations": "int8"},
        {"weights": {"*/up/*": "nf4"}},
        {"activations": jq.Scheme("int8", symmetric=False), "data": [(X, Y), 2 * X]},
        {"weights": "int4", "method": "gptq", "data": [normal(128, 64)]},
    ],
    ids=["default", "mxfp4", "activations", "rules", "static", "gptq"],
)
@pytest.mark.sampled
def test_it_computes_what_quantize_model_gives_and_survives_saving(options, tmp_path):
    def apply(p, x):
        x = jax.numpy.tanh(x @ p["net/up/kernel"] + p["net/up/bias"])
        return x @ p["net/down/kernel"] + p["net/down/bias"]

    model = mlp()
    small = quantize(model, X, **options)
    if "data" in options:
        options = options | {"data": [(x[0] if type(x) is tuple else x,) for x in options["data"]]}
    params = jq.quantize_model(apply, {v.path: v.value for v in model.weights}, X, **options)
    jax.tree.map(np.testing.assert_array_equal, small.get_params(), params)
    assert_close(predict(small), jax.jit(jq.quantized(apply))(params, X))
    small.save(tmp_path / "small.keras")
    loaded = keras.saving.load_model(tmp_path / "small.keras")
    np.testing.assert_array_equal(predict(loaded), predict(small))


def test_the_two_models_share_nothing():
    model = mlp()
    before = predict(model)
    small = quantize(model, X, weights="int4")
    params, first = small.get_params(), predict(small)  # Each `predict` donates its buffers.
    np.testing.assert_array_equal(predict(model), before)
    model.set_weights([0 * w for w in model.get_weights()])
    np.testing.assert_array_equal(predict(small), first)
    assert_close(np.asarray(small(X)), first)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(params))


class FromValues(keras.Layer):
    def build(self, shape):
        self.kernel = keras.Variable(normal(64, 1000))

    def call(self, x):
        return x @ self.kernel.value


@pytest.mark.parametrize("layer", [lambda: dense(1000), FromValues], ids=["dense", "from_values"])
def test_no_float_copy_is_held(layer, tmp_path):
    def float_copies():
        gc.collect()
        return sum(x.shape == (64, 1000) and x.dtype == np.float32 for x in jax.live_arrays())

    small = quantize(sequential(layer()), X, weights="int4")
    small.save(tmp_path / "small.keras")
    loaded = keras.saving.load_model(tmp_path / "small.keras", {"FromValues": FromValues})
    np.testing.assert_array_equal(predict(loaded), predict(small))
    with keras.StatelessScope():
        pass  # Here Keras would fill the variables that have no value.
    assert float_copies() == 0
    assert (tmp_path / "small.keras").stat().st_size < 64 * 1000


def test_loading_makes_no_float_weights(tmp_path):
    calls = []

    @keras.saving.register_keras_serializable("tests")
    def counted(shape, dtype=None):
        calls.append(shape)
        return normal(*shape)

    model = sequential(layers.Dense(32, kernel_initializer=counted))
    quantize(model, X).save(tmp_path / "small.keras")
    calls.clear()
    predict(keras.saving.load_model(tmp_path / "small.keras"))
    assert not calls


def test_evaluate_keeps_losses_metrics_masks_and_output_names():
    def miss(y, predicted):
        return keras.ops.abs(y - predicted).sum(-1)

    tokens = keras.Input((3,), dtype="int32")
    x = layers.Embedding(32, 64, embeddings_initializer=initializer, mask_zero=True)(tokens)
    a = dense(8, kernel_regularizer="l2", name="a")(x)
    model = keras.Model(tokens, [a, dense(8, activity_regularizer="l1", name="b")(x)])
    model.compile(
        loss={"a": "mse", "b": miss}, loss_weights={"a": 1, "b": 3}, metrics={"a": ["mae"]}
    )
    x, y = np.array([[1, 2, 0], [3, 0, 0]]), [normal(2, 3, 8), normal(2, 3, 8, seed=1)]
    small = quantize(model, x, weights="int4")
    round_like(model, small)
    expected = model.evaluate(x, y, verbose=0, return_dict=True)
    assert set(expected) == {"loss", "a_loss", "b_loss", "a_mae"}
    assert_close(small.evaluate(x, y, verbose=0, return_dict=True), expected)


def test_a_residual_network_stays_packed_with_its_statistics():
    def convolution(x, *args, **options):
        x = layers.Conv2D(*args, padding="same", kernel_initializer=initializer, **options)(x)
        return layers.BatchNormalization()(x)

    images, normalization = normal(2, 8, 8, 3) * 5 + 2, layers.Normalization()
    normalization.adapt(images)
    x = convolution(normalization(inputs := keras.Input((8, 8, 3))), 32, 7, strides=2)
    x = x + convolution(layers.ReLU()(convolution(x, 32, 1)), 32, 3)
    model = keras.Model(inputs, dense(8)(layers.GlobalAveragePooling2D()(layers.Dropout(0.5)(x))))
    for variable in model.weights:
        if "moving" in variable.path:
            variable.assign(1 + normal(32) ** 2)
    small = pickle.loads(pickle.dumps(quantize(model, images)))
    round_like(model, small)
    assert "0 of 4 uses are dequantized" in str(small.explain(images))
    assert_close(predict(small, images), predict(model, images))


def test_state_that_a_call_changes_is_kept():
    inputs = keras.Input((64,))
    model = keras.Model(inputs, layers.Dropout(0.5, seed=1)(dense(32)(inputs), training=True))
    small = quantize(model, X)
    round_like(model, small)
    expected = [np.asarray(model(X)), np.asarray(model(X))]
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    assert_close([np.asarray(small(X)), np.asarray(small(X))], expected)


def test_mixed_precision_keeps_its_types():
    model = sequential(dense(32, dtype="mixed_bfloat16"))
    small = quantize(model, X, weights="int4")
    round_like(model, small)
    y, expected = predict(small), predict(model)
    assert y.dtype == expected.dtype == "bfloat16"
    np.testing.assert_allclose(y.astype(float), expected.astype(float), atol=0.05)


def cube(x):
    return x**3


class Twice(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.gain, self.a, self.b = 2.0, dense(64, name="same"), dense(64, name="same")

    def call(self, inputs):
        return {"y": self.gain * self.b(self.a(self.a(inputs["x"])))}


def test_a_subclass_with_a_shared_layer_and_equal_paths():
    model, x = Twice(), {"x": X}
    model(x)
    small = quantize(model, x)
    params = small.get_params()
    assert len(params) == 4
    path = model.a.kernel.path
    model.a.kernel.assign(jq.dequantize(params[path]))
    model.b.kernel.assign(jq.dequantize(params[f"{path}#2"]))
    assert_close(predict(small, x), predict(model, x))


def test_unregistered_functions_need_no_scope():
    model = sequential(dense(32, activation=cube), layers.Lambda(lambda x: x + 1))
    small = quantize(model, X)
    round_like(model, small)
    assert_close(predict(small), predict(model))


def test_a_file_with_a_lambda_keeps_to_safe_mode(tmp_path):
    small = quantize(sequential(dense(32), layers.Lambda(lambda x: x + 1)), X)
    small.save(tmp_path / "small.keras")
    with pytest.raises(ValueError, match="safe_mode"):
        keras.saving.load_model(tmp_path / "small.keras")
    keras.saving.load_model(tmp_path / "small.keras", safe_mode=False)


@pytest.mark.parametrize("activation", ["tanh", cube])
def test_it_serves_as_a_frozen_base(activation, tmp_path):
    model = sequential(quantize(sequential(dense(32, activation=activation)), X), dense(32))
    model.compile("sgd", "mse")
    first, last = model.fit(X, Y, epochs=2, verbose=0).history["loss"]
    assert last < first
    model.save(tmp_path / "outer.keras")
    loaded = keras.saving.load_model(tmp_path / "outer.keras", {"cube": cube})
    np.testing.assert_array_equal(predict(loaded), predict(model))


def test_weights_alone_load_only_into_the_same_schemes(tmp_path):
    path, model = tmp_path / "small.weights.h5", mlp()
    small = quantize(model, X, weights="int4")
    small.save_weights(path)
    empty = QuantizedModel.from_config(small.get_config())
    with pytest.raises(ValueError, match="no weights yet"):
        empty(X)
    for target in empty, small:
        target.load_weights(path)
    np.testing.assert_array_equal(predict(empty), predict(small))
    with pytest.raises(ValueError, match="not those of this model"):
        quantize(model, X, weights="nf4").load_weights(path)


def test_it_loads_in_a_new_process(tmp_path):
    model = sequential(layers.Dense(32))
    model.compile(loss="mse")
    small = quantize(model, X, weights="mxfp4")
    small.save(tmp_path / "small.keras")
    np.savez(tmp_path / "data", x=X, y=Y)
    code = """if True:
        import jaxquant.keras, keras, numpy as np
        print(keras.saving.load_model("small.keras").evaluate(**np.load("data.npz"), verbose=0))
    """
    result = in_new_process(code, tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == pytest.approx(small.evaluate(X, Y, verbose=0))


def test_a_model_that_its_config_does_not_describe_is_refused():
    model = Twice()
    model({"x": X})
    model.gain = 3.0
    with pytest.raises(ValueError, match="computes something else"):
        quantize(model, {"x": X})


def test_steps_of_the_models_own_are_refused():
    class Custom(Twice):
        def compute_loss(self, *args, **kwargs):
            return 0.0

        def predict_step(self, state, data):
            return 0.0

    model, x = Custom(), {"x": X}
    model(x)
    small = quantize(model, x)
    with pytest.raises(NotImplementedError, match="its own `compute_loss`"):
        small.evaluate(x, X)
    with pytest.raises(NotImplementedError, match="its own `predict_step`"):
        small.predict(x)


def test_what_cannot_work_is_refused():
    small = quantize(model := mlp(), X)
    for train in small.fit, small.train_on_batch:
        with pytest.raises(NotImplementedError, match="cannot be trained"):
            train(X, Y)
    with pytest.raises(TypeError, match="no language model"):
        small.generate("Once")
    with pytest.raises(TypeError, match="`sampler` is for language models"):
        small.compile(sampler="greedy")
    for other in small, model.layers[0]:
        with pytest.raises(TypeError, match="must be a float Keras model"):
            quantize(other, X)
    with pytest.raises(ValueError, match="not built"):
        quantize(Twice(), X)
    rnn = layers.SimpleRNN(4, None, True, "zeros", "zeros", stateful=True)
    with pytest.raises(ValueError, match="stateful=True"):
        quantize(keras.Sequential([keras.Input((2, 4), batch_size=1), rnn]), normal(1, 2, 4))
    with pytest.raises(TypeError, match="`data` must be batches"):
        quantize(model, X, method="gptq", data=X)


@pytest.mark.parametrize("name", ["numpy", "tensorflow"])
@pytest.mark.sampled
def test_another_backend_is_told_what_to_do(name, tmp_path):
    code = "import jaxquant.keras; jaxquant.keras.quantize(None, None)"
    result = in_new_process(code, tmp_path, KERAS_BACKEND=name)
    assert "KERAS_BACKEND=jax" in result.stderr.splitlines()[-1]


def test_padding_does_not_count():
    model = keras.Sequential([keras.Input((4, 32)), keras.layers.Dense(8)])
    x, mask = normal(2, 4, 32), np.arange(4) < np.array([[4], [1]])

    def predicted(fill):
        data = [jq.Masked(np.where(mask[..., None], x, np.float32(fill)), mask)]
        return quantize(model, x, activations=jq.Scheme("int8"), data=data).predict(x, verbose=0)

    np.testing.assert_array_equal(predicted(99), predicted(0))
