"""JAX's checks for NaN, inf and reused keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

X = np.float32([0.3, 1.7])
DRAWS = [jq.cast, jq.quantize, jq.fake_quantize, jq.quantize_gradient]


def draw(operation, x, key):
    return operation(x, "int8", rounding="stochastic", key=key)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("check", "value"), [(jax.debug_nans, "nan"), (jax.debug_infs, "inf")])
def test_a_special_value_names_the_operation(check, value, wrap, either_backend):
    cast, x = wrap(lambda x: jq.cast(x, "float16")), np.float32([value, 1])
    product = wrap(lambda x: x @ jq.QArray.from_codes([[1], [1]], "int8", 1.0))
    with check(True):
        for function, name in (cast, "cast"), (product, "matmul"):
            function(X)
            with pytest.raises(FloatingPointError, match=rf"\({value}\) .* jaxquant_{name}"):
                function(x)


def test_a_new_range_passes_debug_infs():
    with jax.debug_infs(True):
        new = jq.RunningRange.start("uint8", X.shape, decay=0.5)
        assert new.params.scale.tolist() == [1]
        assert new.update(X).high.tolist() == [X[1]]
    assert (new.low.tolist(), new.high.tolist()) == ([np.inf], [-np.inf])


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("operation", DRAWS)
def test_a_key_is_used_once(operation, wrap):
    def twice(key):
        return draw(operation, X, key), draw(operation, X, key)

    with jax.debug_key_reuse(True):
        wrap(lambda key: draw(operation, X, key))(jax.random.key(0))
        with pytest.raises(jax.errors.KeyReuseError):
            wrap(twice)(jax.random.key(0))


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("operation", [jq.fake_quantize, jq.quantize_gradient])
def test_a_backward_pass_is_no_second_use(operation, wrap):
    def gradients(key):
        _, pullback = jax.vjp(lambda x: draw(operation, x, key), jnp.asarray(X))
        return pullback(X), pullback(X)

    with jax.debug_key_reuse(True):
        first, second = wrap(gradients)(jax.random.key(0))
    np.testing.assert_array_equal(first, second)
