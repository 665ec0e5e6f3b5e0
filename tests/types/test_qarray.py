"""`Scheme`, `QParams` and `QArray` as containers."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from operations import assert_same_tree, normal
from qarray_samples import W, every_scheme, values

import jaxquant as jq
from jaxquant import FloatFormat, QArray, Scheme


def traced(scheme, shape, *params):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    return jax.eval_shape(lambda x: jq.quantize(x, scheme, *params), x)


@every_scheme
def test_a_scheme_is_a_value(scheme):
    printed = eval(repr(scheme), vars(jq).copy())
    for twin in printed, pickle.loads(pickle.dumps(scheme)), copy.deepcopy(scheme):
        assert (twin, hash(twin)) == (scheme, hash(scheme))
    assert dataclasses.replace(scheme, convention="torch") != scheme
    with pytest.raises(dataclasses.FrozenInstanceError):
        scheme.axis = 1


def test_spellings_of_one_scheme_are_equal():
    spelled_out = Scheme(
        FloatFormat(2, 1, specials="none"),
        axis=(-1,),
        block_size=[32],
        scale_dtype="float8_e8m0fnu",
    )
    assert Scheme("mxfp4") == spelled_out
    assert (Scheme("int8").symmetric, Scheme("uint8").symmetric) == (True, False)


@pytest.mark.parametrize(
    ("groups", "scale_shape"),
    [
        ({}, (1, 1, 1)),
        ({"axis": 1}, (1, 5, 1)),
        ({"axis": (2, 0)}, (3, 1, 33)),
        ({"block_size": 32}, (3, 5, 2)),
        ({"block_size": 64}, (3, 5, 1)),
        ({"axis": 1, "block_size": 2}, (3, 3, 33)),
        ({"block_size": (2, 16)}, (3, 3, 3)),
        ({"axis": (2, 0), "block_size": (16, 2)}, (2, 5, 3)),
        ({"batch_dims": 1}, (3, 1, 1)),
        ({"batch_dims": 1, "axis": 1}, (3, 1, 33)),
    ],
)
def test_calibration_gives_one_scale_a_group(groups, scale_shape):
    q = traced(Scheme("uint4", **groups), (3, 5, 33))
    assert (q.shape, q.scale.shape, q.zero_point.shape) == ((3, 5, 33), scale_shape, scale_shape)


@pytest.mark.parametrize(
    ("groups", "given", "stored"),
    [
        ({"axis": 1}, (5,), (1, 5, 1)),
        ({"axis": 1}, (3, 5, 1), (3, 5, 1)),
        ({}, (3, 1, 1), (3, 1, 1)),
        ({"axis": (0, 2)}, (3, 33), (3, 1, 33)),
        ({"block_size": 32}, (2,), (1, 1, 2)),
        ({"block_size": 32}, (3, 1, 2), (3, 1, 2)),
        ({"batch_dims": 1}, (3,), (3, 1, 1)),
        ({"batch_dims": 1, "axis": 0}, (3, 5), (3, 5, 1)),
        ({"batch_dims": 1, "axis": 0}, (5,), (3, 5, 1)),
    ],
)
def test_shapes_of_given_parameters(groups, given, stored):
    q = traced(Scheme("uint4", **groups), (3, 5, 33), np.ones(given), np.ones(given, int))
    assert (q.scale.shape, q.zero_point.shape) == (stored, stored)


@pytest.mark.parametrize(
    ("scheme", "codes", "data", "row_bytes", "other_bytes"),
    [
        ("int2", "int8", "uint8", 9, 4),
        ("uint3", "uint8", "uint8", 18, 5),
        ("int5", "int8", "uint8", 27, 4),
        ("int7", "int8", "int8", 35, 4),
        ("int9", "int16", "int16", 70, 4),
        ("int32", "int32", "int32", 140, 4),
        ("bfloat16", "bfloat16", "uint16", 70, 4),
        ("mxfp8", "float8_e4m3fn", "uint8", 35, 20),
        ("nvfp4", "uint8", "uint8", 18, 34),
        ("nf4", "uint8", "uint8", 18, 40),
        (FloatFormat(5, 4), "uint16", "uint16", 70, 4),
    ],
)
def test_storage(scheme, codes, data, row_bytes, other_bytes):
    q = traced(scheme, W.shape)
    assert (jax.eval_shape(lambda q: q.codes, q).dtype.name, q.data.dtype.name) == (codes, data)
    assert q.nbytes == 10 * row_bytes + other_bytes


@pytest.mark.parametrize(
    ("format", "codes", "data"),
    [
        ("uint2", [1, 2, 3, 0, 1], [0b00_11_10_01, 0b01]),
        ("int4", [-8, 7, -1], [0x78, 0x0F]),
        ("uint6", [63, 1, 2], [0b01_111111, 0b0010_0000, 0]),
    ],
)
def test_codes_are_a_little_endian_bit_stream_in_padded_rows(format, codes, data):
    assert QArray.from_codes([codes] * 2, format, 1.0).data.tolist() == [data] * 2
    assert (
        QArray.from_packed([data] * 2, (2, len(codes)), format, 1.0).codes.tolist() == [codes] * 2
    )


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("format", ["int4", "uint2", "float4_e2m1fn", "float8_e5m2", "float16"])
def test_codes_in_the_formats_own_dtype(format, place):
    codes = place(np.int8([0, 1, 3]).astype(getattr(jnp, format)))
    assert values(QArray.from_codes(codes, format, 2.0)).tolist() == [0, 2, 6]


@every_scheme
def test_round_trips(scheme):
    q = jq.quantize(W, scheme)
    on_host = jax.device_get(q)
    twins = [
        QArray.from_codes(q.codes, q.scheme, q.params),
        QArray.from_codes(np.asarray(q.codes), scheme, on_host.params),
        QArray.from_packed(q.data, q.shape, q.scheme, q.params),
        QArray.from_packed(on_host.data.tobytes(), q.shape, scheme, on_host.params),
        pickle.loads(pickle.dumps(q)),
        q.T.T,
    ]
    assert_same_tree(twins, [q] * len(twins))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(twins))


@pytest.mark.parametrize(
    ("scheme", "data", "code"),
    [
        ("int3", b"\x41", 4),
        (jq.Scheme("int8", narrow_range=True), b"\x01\x80", -128),
        (jq.Codebook([0, 1, 2]), b"\x0d", 3),
        (jq.FloatFormat(3, 1), b"\x01\x08", 32),
    ],
)
def test_bytes_that_hold_no_code_are_refused(scheme, data, code):
    with pytest.raises(ValueError, match=f"must lie in .* but holds {code}"):
        jax.jit(lambda: QArray.from_packed(data, (2,), scheme, 1.0))()


@pytest.mark.parametrize("dtype", [jnp.float8_e8m0fnu, np.float32])
def test_an_e8m0_scale_of_nan_makes_its_block_nan(dtype, backend):
    scale = np.uint8([255, 128]).view(jnp.float8_e8m0fnu).astype(dtype)
    q = QArray.from_packed(b"\x20" * 32, (64,), "mxfp4", scale)
    assert np.asarray(q.scale).view(np.uint8).tolist() == [255, 128]
    assert_same_bits(jq.dequantize(q), np.float32([np.nan] * 32 + [0, 2] * 16))
    with pytest.raises(ValueError, match="`scale` must be finite"):
        jq.quantize(np.ones(64), "mxfp4", scale)


def test_a_qarray_does_not_follow_the_buffer_it_was_read_from():
    # JAX shares memory that is aligned to 64 bytes.
    memory = np.zeros(128, np.uint8)
    data = memory[-memory.ctypes.data % 64 :][:64]
    q = jax.block_until_ready(QArray.from_packed(data, (64,), "uint8", 1.0))
    data[:] = 1
    assert not np.asarray(q.data).any()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(35,), (10, 1), (2, 10, 35)])
def test_bias_broadcasts_both_ways(shape, transposed):
    q = jq.quantize(W[:1].T if transposed else W[:1], Scheme("int4", block_size=(4, 4)))
    q, bias = q.T if transposed else q, normal(*shape)
    assert_same_bits(jq.dequantize(q, bias=bias), values(q) + bias)


def test_leaves_joined_within_a_block_are_refused():
    q = jq.quantize(W, Scheme("int8", axis=0, block_size=4))
    with pytest.raises(ValueError, match="whole blocks"):
        jq.dequantize(jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), q))


@pytest.mark.parametrize(
    "use", [np.asarray, jnp.asarray, np.sin, jnp.sin, lambda q: W - q, lambda q: jnp.ones(1) * q]
)
def test_nothing_densifies_silently(use):
    with pytest.raises(TypeError, match="QArray"):
        use(jq.quantize(W, "int8"))


def test_repr():
    q = traced(Scheme("int4", axis=0), (100, 64))
    assert repr(q) == "QArray(float32[100,64], Scheme('int4', axis=0), 3,600 bytes)"
    assert repr(q.T) == "QArray(float32[64,100], Scheme('int4', axis=1), 3,600 bytes)"
    assert "data='label'" in repr(jax.tree.map(lambda _: "label", q))


@pytest.mark.parametrize(
    "spelling",
    [
        "Scheme('mxfp4')",
        "Scheme('mxfp8', axis=0, block_size=16, scale_rule='ceil')",
        "Scheme('nvfp4', axis=1)",
        "Scheme('nf4', block_size=32, scale_dtype='float16')",
        "Scheme('float4_e2m1fn', block_size=32)",
        "Scheme('float8_e4m3fn', scale_dtype='float8_e8m0fnu')",
        "Scheme('int8', block_size=(4, 8))",
        "Scheme('int8', axis=(0, 2), symmetric=False)",
    ],
)
def test_the_repr_spells_a_scheme_as_it_was_written(spelling):
    assert f", {spelling}, " in repr(traced(eval(spelling), (32, 32, 64)))


def test_leaves_have_names():
    paths = [path for path, _ in jax.tree.leaves_with_path(traced("nvfp4", (2, 16)))]
    assert list(map(jax.tree_util.keystr, paths)) == [".data", ".scale", ".tensor_scale"]
