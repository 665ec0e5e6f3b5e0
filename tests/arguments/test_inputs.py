"""Input as users bring it."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits
from operations import assert_same_tree, normal

import jaxquant as jq

PLAIN = normal(4, 6)
FORMS = {
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "byte_swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "wide": lambda x: x.astype(np.float64 if x.dtype.kind == "f" else np.int64),
    "list": lambda x: x.tolist(),
    "list_of_arrays": lambda x: list(map(jnp.asarray, x)),
}


def every_call(form):
    x, scale, codes = form(PLAIN), form(np.abs(PLAIN[0])), form((PLAIN * 3).astype(np.int32))
    scheme = jq.Scheme("int8", axis=1)
    q = jq.QArray.from_codes(codes, scheme, scale, form(np.arange(6, dtype=np.int8)))
    return (
        q,
        jq.cast(x, "int8"),
        jq.quantize(x, scheme, scale),
        jq.dequantize(q, bias=x),
        jq.fake_quantize(x, scheme, scale),
        jq.quantize_gradient(x, scheme),
        jq.calibrate(x, scheme),
        jq.requantize(codes, "int8", 1 << 30, 0, bias=codes),
        jq.compat.bolt_dequantize(codes, 2.0, scale),
        x @ q.T,
        q[form(np.int32([3, 0]))],
    )


@pytest.mark.parametrize("form", FORMS)
def test_host_arrays_of_any_layout(form):
    assert_same_tree(every_call(FORMS[form]), every_call(jnp.asarray))


def test_a_list_of_traced_values():
    actual = jax.jit(lambda a, b: jq.quantize([a, b], jq.Scheme("int8", axis=0), [b, b]))(3.0, 0.5)
    assert actual.codes.tolist() == [6, 1]


@pytest.mark.parametrize(
    "value",
    [1, 1.0, True, np.float16(1), np.int64(1), np.ones(()), ml_dtypes.bfloat16(1)],
    ids=repr,
)
def test_scalars(value):
    assert_same_bits(jq.cast(value, "uint8"), np.uint8(1))
    q = jq.quantize(value, "int4", 0.25)
    assert (q.shape, q.codes.tolist(), jq.dequantize(q).tolist()) == ((), 4, 1.0)


@pytest.mark.parametrize("scale", [2, 2.0, np.float16(2), np.uint8(2), [2], [[2.0]], "traced"])
def test_a_scale_of_size_one_serves_any_axis(scale):
    scale = jnp.int32(2) if scale == "traced" else scale
    q = jq.quantize([[4.0, 8.0]], jq.Scheme("int8", axis=1), scale)
    assert (q.codes.tolist(), q.scale.dtype) == ([[2, 4]], np.float32)


@pytest.mark.parametrize("dtype", ["int16", "<i2", np.int16, jnp.int16, np.dtype(">i2")], ids=repr)
def test_dtypes_by_name_or_as_objects(dtype):
    assert jq.cast(1.0, dtype).dtype == np.int16
    assert jq.requantize(1, dtype, 1 << 30, 0).dtype == np.int16
    assert jq.Scheme(dtype) == jq.Scheme("int16")


@pytest.mark.parametrize(("dtype", "name"), [(int, "int32"), (float, "float32"), (bool, "bool")])
def test_python_types_mean_what_they_do_in_jax(dtype, name):
    assert jq.cast(1.0, dtype).dtype == name


def test_a_bool_is_one_whatever_byte_holds_it():
    flags = np.uint8([0, 1, 2, 255]).view(bool)
    assert jq.cast(flags, "float32").tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("groups", [{}, {"block_size": 4}])
def test_negative_axes(groups):
    schemes = (jq.Scheme("int4", axis=axis, **groups) for axis in (0, -2, np.int64(0), [0]))
    first, *others = (jq.quantize(PLAIN.T, scheme) for scheme in schemes)
    assert_same_tree(others, [first] * 3)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
@pytest.mark.parametrize("scheme", ["uint8", jq.Scheme("int6", axis=0), "nvfp4"], ids=str)
@pytest.mark.sampled
def test_empty_arrays(scheme, shape):
    @jax.jit
    def run(x):
        q = jq.quantize(x, scheme)
        y, pull_back = jax.vjp(lambda *a: jq.fake_quantize(a[0], scheme, a[1]), x, 1.0)
        params = [jq.calibrate(x, scheme, method) for method in ("minmax", "percentile", "mse")]
        alike = q.codes, jq.dequantize(q), jq.cast(q, "int8"), y, pull_back(y)[0]
        return alike, params, (x.T @ q, q @ x.T, q @ q.T)

    alike, params, products = run(np.zeros(shape, np.float32))
    assert {result.shape for result in alike} == {shape}
    assert all(np.all(np.asarray(each.scale) > 0) for each in params)
    rows, columns = shape
    assert_same_tree(products, tuple(np.zeros((n, n), np.float32) for n in (columns, rows, rows)))


def test_empty_lists():
    assert jq.QArray.from_codes([], "int4", 1.0).shape == (0,)
    assert jq.QArray.from_packed([], (0,), "int4", 1.0).shape == (0,)
    assert jq.requantize([], "int8", 1 << 30, 0).shape == (0,)
    assert jq.quantize(PLAIN, "int4")[[]].shape == (0, 6)


@pytest.mark.parametrize(
    ("dtype", "stands_for"),
    [("float16",) * 2, ("bfloat16",) * 2, ("int4", "float32"), ("float8_e5m2", "float32")],
)
def test_a_qarray_remembers_its_float_type(dtype, stands_for):
    q = jq.quantize(np.int8([1, 2]).astype(getattr(jnp, dtype)), "int8", 0.5)
    assert (q.dtype.name, jq.dequantize(q).dtype.name) == (stands_for, stands_for)
    assert q.codes.tolist() == [2, 4]


def test_64_bit_values_with_x64():
    with jax.enable_x64():
        assert jq.cast(2**40 + 1, "float64").item() == 2**40 + 1
        x = PLAIN.astype(np.float64)
        # This zero point is a tie in float32 alone, and both operations must read it alike.
        arguments = x, "int4", jnp.float64(0.1), 0.5 + 2.0**-40
        q = jq.quantize(*arguments)
        assert (q.dtype, q.scale.dtype, (x @ q.T).dtype) == (np.float64, np.float32, np.float64)
        assert_same_bits(jq.fake_quantize(*arguments), jq.dequantize(q))
        assert jq.requantize(jnp.int64(2**40), "int32", 1 << 30, 0).item() == 2**30
        assert jq.compat.bolt_dequantize([2, 4], 2.0).tolist() == [1.0, 2.0]


def test_host_float6_values():
    x = np.float32([0.125, -7.5]).astype(ml_dtypes.float6_e2m3fn)
    assert jq.dequantize(jq.QArray.from_codes(x, x.dtype, 1.0)).tolist() == [0.125, -7.5]
    try:
        jq.cast(0.0, x.dtype)
    except ValueError:
        with pytest.raises(ValueError, match=r"`x` is float6_e2m3fn.*from_codes"):
            jq.quantize(x, "int8", 0.125)
    else:
        assert jq.quantize(x, "int8", 0.125).codes.tolist() == [1, -60]
