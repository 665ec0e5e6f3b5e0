"""The methods of `quantize_model` that learn from data, and its budget of bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from jax import lax
from models import floats

import jaxquant as jq
from jaxquant._ptq.losses import loss_of, probe

INT3 = jq.Scheme("int3", block_size=16)
# Real inputs are correlated, and some are far larger than others.
MIX = floats(32, 32) * np.exp2(floats(32, 1)) * np.exp2(floats(1, 32)) / 8
PARAMS = {"layers": floats(2, 32, 32) / 6, "head": floats(32, 32, seed=1) / 6}
DATA, TEST = [(floats(64, 32, seed=i),) for i in range(8)], floats(512, 32)


def network(params, x):
    x = lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x @ MIX, params["layers"])[0]
    return x @ params["head"]


def error(small):
    return float(loss_of("kl", [network(PARAMS, TEST)], [network(jq.dequantize_tree(small), TEST)]))


def quantize(weights=INT3, data=DATA, params=PARAMS, **options):
    options = {"weights": weights, "data": data, "loss": "kl", **options}
    return jq.quantize_model(network, params, *DATA[0], **options)


def test_each_method_loses_less_than_the_one_before():
    fitted = [error(quantize(method=method)) for method in ("mse", "gptq")]
    errors = [error(quantize(data=None)), *fitted]
    assert errors == sorted(errors, reverse=True)
    assert len(set(errors)) == 3
    assert errors[2] < 0.5 * errors[0]


@pytest.mark.sampled
@pytest.mark.parametrize(
    "weights",
    [
        *("mxfp4", "nvfp4", "nf4", "iq4_nl", "q2_k", "q3_k", "q4_1", "float8_e5m2"),
        jq.Scheme("binary", block_size=16),
        jq.Scheme("uint2", axis=0),
        jq.Scheme("int4", block_size=(8, 24)),
        jq.Scheme("int4"),
    ],
    ids=repr,
)
def test_gptq_serves_every_kind_of_scheme(weights):
    plain, small = quantize(weights, None), quantize(weights, method="gptq")
    assert jax.tree.structure(small) == jax.tree.structure(plain)
    assert error(small) < 0.7 * error(plain)


def test_the_same_data_gives_the_same_result_from_any_iterable():
    def refilled(buffer):
        for (x,) in DATA:
            buffer[:] = x
            yield buffer

    generator = refilled(np.empty_like(DATA[0][0]))
    jax.tree.map(assert_same_bits, quantize(method="gptq"), quantize(data=generator, method="gptq"))


def test_float64_parameters_count_as_float32():
    wide = jax.tree.map(np.float64, PARAMS)
    jax.tree.map(assert_same_bits, quantize(method="mse"), quantize(params=wide, method="mse"))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("x", "doubt"),
    [
        (TEST * np.float32(np.arange(32) > 3), "always zero"),
        (TEST[:2], "fewer rows of data"),
        (TEST * 0, "saw no data"),
        (TEST * np.nan, "saw no data"),
        (np.concatenate([TEST[:2], TEST[:1] * 1e30]), "fewer rows of data"),
    ],
)
def test_poor_data_gives_a_sound_result_and_a_warning(x, doubt):
    def model(w, x):
        return x @ w

    w = PARAMS["head"]
    with pytest.warns(UserWarning, match=doubt):
        small = jq.quantize_model(model, w, x, weights=INT3, method="gptq", data=[(x,)])
    plain = jq.quantize_model(model, w, x, weights=INT3)
    assert (
        np.square(jq.dequantize(small) - w).sum() < 1.5 * np.square(jq.dequantize(plain) - w).sum()
    )


def test_an_expert_that_no_token_reached_is_named():
    def model(experts, x):
        return lax.ragged_dot(x, experts, jnp.array([len(x), 0]))

    with pytest.warns(UserWarning, match=r"\[1\].* saw no data"):
        small = jq.quantize_model(model, PARAMS["layers"], TEST, method="mse", data=[(TEST,)])
    np.testing.assert_allclose(jq.dequantize(small), PARAMS["layers"], atol=0.01)


def test_a_budget_goes_to_the_weight_that_matters():
    def model(params, x):
        return x @ params["loud"] + x @ params["quiet"] / 100

    params = {"loud": floats(32, 32), "quiet": floats(32, 32, seed=1), "unused": floats(8)}
    small = jq.quantize_model(model, params, TEST, weights=["int8", "int2"], bits=6)
    assert (small["loud"].scheme.format, small["quiet"].scheme.format) == ("int8", "int2")
    assert 8 * sum(leaf.nbytes for leaf in small.values()) <= 6 * (2 * 32 * 32 + 8)
    with pytest.raises(ValueError, match=r"take 2\.62 bits"):
        jq.quantize_model(model, params, TEST, weights=["int8", "int2"], bits=2.6)


@pytest.mark.parametrize("loss", ["kl", "mse"])
def test_probes_measure_the_curvature_of_the_loss(loss):
    y, change = jnp.asarray(floats(3, 12)), floats(3, 12, seed=1) / 100

    def slope(key):
        return jax.jvp(lambda y: probe(loss, [y], key), (y,), (change,))[1]

    squares = jnp.square(jax.vmap(slope)(jax.random.split(jax.random.key(0), 4096)))
    np.testing.assert_allclose(squares.mean(), loss_of(loss, [y], [y + change]), rtol=0.1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "gptq", "data": None}, ValueError, "needs `data`"),
        ({"method": "gptq", "data": []}, ValueError, "is empty"),
        ({"method": "distill"}, ValueError, "'gptq'"),
        ({"bits": 4}, ValueError, "list of schemes"),
        ({"weights": ["int4", "int8"]}, TypeError, "only with `bits`"),
        ({"bits": "4", "weights": None}, TypeError, "Python number"),
        ({"bits": float("nan"), "weights": None}, ValueError, "positive and finite"),
        ({"loss": "hinge"}, ValueError, "'kl', 'mse'"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        quantize(**options)
