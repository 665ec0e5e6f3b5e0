"""`method=` as a function, and `gptq` as one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import assert_close, floats

import jaxquant as jq

SCHEME = jq.Scheme("int4", block_size=16)
PARAMS = {"embed": floats(16, 16), "layers": floats(2, 16, 16) / 4, "filter": floats(2, 16, 8)}
TOKENS = np.random.default_rng(0).integers(0, 16, (4, 24))


def model(params, tokens):
    x = params["embed"][tokens]
    x = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0]
    y = lax.conv_general_dilated(
        x, params["filter"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
    )
    return x @ params["embed"].T, y


def quantize(method, **options):
    options = {"weights": SCHEME, "data": [(TOKENS,)], **options}
    return jq.quantize_model(model, PARAMS, TOKENS, method=method, **options)


def nearest(weight, statistics, scheme):
    return jq.quantize(weight, scheme)


def test_a_function_gets_each_matrix_with_the_inputs_of_the_model_so_far():
    calls = []
    small = quantize(lambda *given: calls.append(given) or nearest(*given))
    assert_close(small, quantize("minmax", data=None), 0)
    (_, first, _), (w, second, scheme), (filters, _, _), (_, tied, _) = calls
    x = PARAMS["embed"][TOKENS.ravel()]
    f, x = (np.tanh(x @ layers[0]) for layers in (PARAMS["layers"], jq.dequantize(small["layers"])))
    np.testing.assert_array_equal(w, PARAMS["layers"][1].T)
    assert_close(second[1:], (x.T @ x, x.T @ (f - x)), 1e-4)
    assert (second.count, scheme, filters.shape) == (96, SCHEME, (8, 32))
    assert tied.drift is None
    assert not first.drift.any()


def test_gptq_is_such_a_function():
    options = {"weights": {"layers": SCHEME}}
    assert_close(
        quantize(lambda *given: jq.gptq(*given), **options), quantize("gptq", **options), 0
    )


def test_gptq_damps_an_indefinite_hessian_under_jit_too():
    w, x = floats(16, 16), floats(64, 16)
    statistics = jq.Statistics(64, np.float64(x.T @ x + 200 * np.eye(16)[::-1]))
    for gptq in jq.gptq, jax.jit(jq.gptq, static_argnums=2):
        assert_close(jq.dequantize(gptq(w, statistics, SCHEME)), w, 0.2)
    with pytest.raises(ValueError, match=r"\(in, in\)"):
        jq.gptq(w[:, :8], statistics, "int8")


def test_a_function_needs_no_data_and_may_choose_its_own_format(tmp_path):
    def by_quantiles(weight, statistics, scheme):
        assert statistics.count == 0
        np.testing.assert_array_equal(statistics.hessian, np.eye(weight.shape[1]))
        table = jq.Codebook(np.quantile(np.asarray(weight), np.linspace(0, 1, 16)))
        return jq.quantize(weight.T, table, scale=1.0).T

    with pytest.raises(ValueError, match="stack 'layers'"):
        quantize(by_quantiles, data=None)
    small = quantize(by_quantiles, data=None, weights={"layers": None, "*": SCHEME})
    assert small["embed"].scheme.format != small["filter"].scheme.format
    jq.save(tmp_path / "small", small)
    actual = jax.jit(jq.quantized(model, strict=True))(jq.load(tmp_path / "small"), TOKENS)
    assert_close(actual, model(jq.dequantize_tree(small), TOKENS))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {"weights": ["int4", "int8"], "bits": 7},
        {"weights": "q4_k", "target": "gguf"},
        {"weights": "int8", "target": "compressed-tensors"},
        {
            "weights": "int4",
            "activations": "int8",
            "spread_outliers": True,
            "data": [floats(300, 256)],
        },
    ],
    ids=["bits", "gguf", "compressed-tensors", "spread_outliers"],
)
def test_a_function_goes_with_the_other_options(options):
    def run(method):
        return jq.quantize_model(
            lambda w, x: x @ jnp.float32(w).T, w, floats(2, 256), method=method, **options
        )

    w = jnp.bfloat16(floats(8, 256))
    assert_close(run(nearest), run("minmax"), 1e-6)
    if "data" not in options:
        with pytest.raises(ValueError, match="must keep the scheme"):
            run(lambda w, *_: jq.quantize(w, "int2"))


def test_only_the_same_function_resumes(tmp_path):
    def run(factor, stops_at=None):
        calls = []

        def method(weight, statistics, scheme):
            if not isinstance(weight, jax.core.Tracer):
                calls.append(1)
                if len(calls) == stops_at:
                    raise KeyboardInterrupt
            return jq.quantize(jax.jit(lambda w: w * np.full(w.shape, factor))(weight), scheme)

        return quantize(method, resume=tmp_path / "progress"), len(calls)

    results = []
    for first in 1.0, 2.0:
        with pytest.raises(KeyboardInterrupt):
            run(first, stops_at=3)
        results.append(run(1.0))
    assert [count for _, count in results] == [2, 4]
    assert_close(results[0][0], results[1][0], 0)
    with pytest.raises(TypeError, match=r"`resume`.*trace"):
        quantize(lambda w, _, s: jq.quantize(np.asarray(w), s), resume=tmp_path)


@pytest.mark.parametrize(
    ("method", "error"),
    [
        (lambda w, *_: w, TypeError),
        (lambda w, _, scheme: jq.quantize(w[:1], scheme), ValueError),
        (lambda w, _, scheme: jq.quantize(w, scheme).permuted(np.arange(16)[::-1]), ValueError),
    ],
)
def test_a_wrong_result_is_refused_by_name(method, error):
    with pytest.raises(error, match=r"(?s)`method` must return.*'embed'"):
        quantize(method, data=None, weights={"embed": SCHEME})
