"""GGUF's tensor types and its container, against the `gguf` package."""

import struct
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits

import jaxquant as jq
from jaxquant._io.gguf import blocks, types

gguf = pytest.importorskip("gguf")
TYPES, VALUES = gguf.GGMLQuantizationType, gguf.GGUFValueType

SAME_NAME = "q4_0 q4_1 q5_0 q5_1 q8_0 iq4_nl mxfp4 q2_k q3_k q4_k q5_k q6_k iq4_xs".split()  # noqa: SIM905
PRESETS = {name.upper(): name for name in SAME_NAME} | {"TQ2_0": "ternary", "Q1_0": "binary"}
EXPERTS = 2, 3, 512
WEIGHTS = np.random.default_rng(0).standard_normal((4, 256), np.float32)


def write(path, tensors, add=lambda writer: None, **options):
    """A tensor is an array, or a pair of a type's name and its bytes."""
    writer = gguf.GGUFWriter(path, "test", **options)
    add(writer)
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind and TYPES[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, shape):
    """Every pattern occurs, so scales may be negative, subnormal, infinite or NaN."""
    rng = np.random.default_rng(TYPES[kind])
    data = rng.integers(256, size=gguf.quant_shape_to_byte_shape(shape, TYPES[kind]), dtype="u1")
    if kind == "TQ2_0":
        data &= ~(data >> 1 & 0x55)
    return data


def their_values(kind, data):
    if kind == "Q1_0":  # The package has no decoder for it.
        each = data.reshape(-1, 18)
        signs = np.unpackbits(each[:, 2:], axis=1, bitorder="little") * np.float32(2) - 1
        values = signs * each[:, :2].copy().view(np.float16).astype(np.float32)
        return values.reshape(*data.shape[:-1], -1)
    return gguf.dequantize(data, TYPES[kind])


def assert_same_values(actual, expected):
    assert_same_bits(*(np.where(np.isnan(x), np.float32("nan"), x) for x in (actual, expected)))


@pytest.mark.parametrize("kind", PRESETS)
def test_a_type_is_read_to_the_bit_and_written_back(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_BAND", 2048)
    monkeypatch.setattr(blocks, "_CHUNK", 1280)
    data = random_blocks(kind, EXPERTS)
    checkpoint = jq.load_checkpoint(write(tmp_path / "a.gguf", {"w": (kind, data)}))
    q = checkpoint["w"]
    assert (q.shape, q.scheme, q.nbytes) == (EXPERTS, jq.Scheme(PRESETS[kind]), data.size)
    with np.errstate(all="ignore"):
        actual, expected = np.asarray(jq.dequantize(q)), their_values(kind, data)
        if kind == "MXFP4":
            # The package has no -0, and takes e8m0's NaN for 2^128.
            is_nan = np.repeat(data.reshape(*EXPERTS[:2], -1, 17)[..., 0] == 255, 32, axis=-1)
            actual, expected = actual + np.float32(0), np.where(is_nan, np.float32("nan"), expected)
    assert_same_values(actual, expected)
    jq.save_checkpoint(tmp_path / "b.gguf", {"w": q}, format="gguf", metadata=checkpoint.metadata)
    assert (tmp_path / "b.gguf").read_bytes() == (tmp_path / "a.gguf").read_bytes()


@pytest.mark.parametrize("kind", ["TQ1_0", "NVFP4"])
def test_a_type_that_is_only_read(kind, tmp_path):
    data = random_blocks(kind, EXPERTS)
    if kind == "NVFP4":
        # llama.cpp takes the scale 0xFF for 480, but never sets a sign.
        data[data == 255] = 127
    q = jq.load_checkpoint(write(tmp_path / "a.gguf", {"w": (kind, data)}))["w"]
    with np.errstate(all="ignore"):
        assert_same_values(np.asarray(jq.dequantize(q)) + 0, their_values(kind, data) + 0)


def with_type(path, number):
    """Gives the matrix "w.weight" a type that the package lacks, in place of one of its size."""
    data = bytearray(path.read_bytes())
    start = data.index(b"w.weight") + 8
    data[start + 4 + 8 * data[start]] = number
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("factors", [[], [0.3], [0.3, 7.1]])
@pytest.mark.parametrize("kind", ["NVFP4", "F8_E4M3"])
def test_a_matrix_takes_the_scale_beside_it(kind, factors, tmp_path):
    factor = np.float32(factors or [1]).reshape(-1, 1, 1)
    beside = {"w.scale": factor.ravel()} if factors else {}
    if kind == "NVFP4":
        data = random_blocks(kind, EXPERTS) & 0x7F
        path = write(tmp_path / "a.gguf", {"w.weight": (kind, data)} | beside)
        values = their_values(kind, data)
    else:
        codes = WEIGHTS.reshape(2, 2, 256).astype(ml_dtypes.float8_e4m3fn)
        path = with_type(write(tmp_path / "a.gguf", {"w.weight": codes.view("i1")} | beside), 43)
        values = np.float32(codes)
    checkpoint = jq.load_checkpoint(path)
    assert list(checkpoint) == ["w.weight"]
    q = checkpoint["w.weight"]
    # llama.cpp multiplies the product, and so rounds in another place.
    np.testing.assert_allclose(jq.dequantize(q), values * factor, rtol=2**-22)
    np.testing.assert_allclose(jq.dequantize(q[1]), (values * factor)[1], rtol=2**-22)


def test_a_scale_of_another_shape_is_refused(tmp_path):
    tensors = {"w.weight": ("NVFP4", random_blocks("NVFP4", (4, 64))), "w.scale": WEIGHTS[:, 0]}
    with pytest.raises(ValueError, match="one float32 for each matrix"):
        jq.load_checkpoint(write(tmp_path / "a.gguf", tensors))


def test_q2_0_is_read_and_written_back(tmp_path):
    # As `dequantize_row_q2_0` of llama.cpp has it. Eighteen bytes are a block of Q4_0 too.
    data = random_blocks("Q4_0", (4, 32))
    path = with_type(write(tmp_path / "a.gguf", {"w.weight": ("Q4_0", data)}), 42)
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<QQ", 32, 4), struct.pack("<QQ", 64, 4))
    )
    levels = (data[:, 2:, None] >> np.arange(0, 8, 2)[None, None] & 3).reshape(4, 64) - 1
    checkpoint = jq.load_checkpoint(path)
    with np.errstate(all="ignore"):
        expected = np.float32(levels) * np.float32(data[:, :2].copy().view("f2"))
    assert_same_values(np.asarray(jq.dequantize(checkpoint["w.weight"])), expected)
    jq.save_checkpoint(tmp_path / "b.gguf", checkpoint, format="gguf")
    assert (tmp_path / "b.gguf").read_bytes() == path.read_bytes()


def test_shards_are_read_in_part(tmp_path):
    data = random_blocks("Q4_K", (2, 4, 512))
    path = write(tmp_path / "a.gguf", {"w": ("Q4_K", data)})
    whole, mesh = jq.load_checkpoint(path)["w"], jax.make_mesh((2, 2), ("a", "b"))
    for spec in jax.P("a", "b"), jax.P(None, "a", "b"):
        q = jq.load_checkpoint(path, shardings=jax.NamedSharding(mesh, spec))["w"]
        assert q.data.addressable_shards[0].data.size == whole.data.size // 4
        jax.tree.map(assert_same_bits, q, whole)


@pytest.mark.parametrize("shape", [(256,), (0, 256), (2, 0)])
def test_vectors_and_empty_tensors(shape, tmp_path):
    q = on_host("q4_k", shape)
    jq.save_checkpoint(tmp_path / "a.gguf", {"w": q}, format="gguf")
    jax.tree.map(assert_same_bits, jq.load_checkpoint(tmp_path / "a.gguf")["w"], q)


def test_the_table_agrees_with_the_package():
    ours = {
        kind.number: kind for kind in types.BLOCK_TYPES + types.READ_ONLY_TYPES
    } | types.OTHER_TYPES
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind in types.PLAIN_TYPES:
            assert (1, types.PLAIN_TYPES[kind].itemsize) == sizes
        elif kind.name != "Q8_1" and kind in ours:  # It has Q8_1's size of long ago.
            assert (ours[kind].name, ours[kind].length, ours[kind].size) == (kind.name, *sizes)


def test_plain_tensors_and_metadata_keep_their_types(tmp_path):
    def add(writer):
        writer.add_custom_alignment(64)
        for kind in VALUES:
            if kind.name not in ("STRING", "ARRAY"):
                writer.add_key_value(f"one.{kind.name}", 1, kind)
                writer.add_key_value(f"many.{kind.name}", [1, 0], VALUES.ARRAY, kind)
        writer.add_array("tokens", ["é", "", "a b"])
        writer.add_key_value("bytes", b"\xff\x00", VALUES.STRING)
        writer.add_array("nested", [[1, 2], [3]])

    names = "float32", "float16", "float64", "int8", "int16", "int32", "int64"
    tensors = {name: (WEIGHTS[:3, :5] * 9).astype(name) for name in names}
    halves = WEIGHTS.astype(ml_dtypes.bfloat16)
    source = write(tmp_path / "a.gguf", tensors | {"bfloat16": ("BF16", halves.view("u1"))}, add)
    checkpoint = jq.load_checkpoint(source)
    for name, tensor in (tensors | {"bfloat16": halves}).items():
        assert_same_bits(checkpoint[name], tensor)
    kinds = [type(checkpoint.metadata[f"one.{name}"]) for name in ("UINT32", "FLOAT32", "INT32")]
    assert kinds == [int, float, np.int32]
    assert checkpoint.metadata["tokens"] == ["é", "", "a b"]
    jq.save_checkpoint(tmp_path / "b.gguf", checkpoint, format="gguf")
    assert (tmp_path / "b.gguf").read_bytes() == source.read_bytes()


def test_python_values_take_the_types_that_llama_cpp_expects(tmp_path):
    cases = {
        "UINT32": 7, "INT32": -7, "INT64": 2**40, "UINT64": 2**63, "FLOAT32": 0.5, "BOOL": True,
        "FLOAT64": 1e300, "ARRAY INT32": [1, 2], "ARRAY FLOAT32": [0.5, 1], "ARRAY STRING": ["a"],
    }  # fmt: skip
    jq.save_checkpoint(tmp_path / "a.gguf", {}, format="gguf", metadata=cases)
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    for key, value in cases.items():
        assert (" ".join(t.name for t in fields[key].types), fields[key].contents()) == (key, value)


def quantized(*arguments, **options):
    return jq.quantize(WEIGHTS, jq.Scheme(*arguments, **{"scale_dtype": "float16"} | options))


def stored_transposed(name, **options):
    return jq.quantize(WEIGHTS.T, jq.Scheme(name, axis=0, **options)).T


HELD = {
    "int4": ("Q4_0", lambda: quantized("int4", block_size=32)),
    "transposed": ("Q4_0", lambda: stored_transposed("q4_0")),
    "two levels transposed": ("Q4_K", lambda: stored_transposed("q4_k")),
    "padded codes": ("Q5_0", lambda: quantized("int5", block_size=32)),
    "narrower codes": ("Q4_0", lambda: quantized("int3", block_size=64)),
    "a central zero point": ("Q4_0", lambda: quantized("uint4", block_size=128, symmetric=True)),
    "any zero points": ("Q5_0", lambda: quantized("uint4", block_size=32)),
    "offsets": ("Q4_1", lambda: quantized("uint3", block_size=96, offset=True)),
    "a scale a row": ("Q8_0", lambda: quantized("int8", axis=0)),
    "one scale": ("Q8_0", lambda: quantized("int6")),
    "tiles": ("Q8_0", lambda: quantized("int8", block_size=(3, 64))),
    "bfloat16": ("Q4_0", lambda: quantized("int4", block_size=32, scale_dtype="bfloat16")),
    **{name: (kind, partial(jq.quantize, WEIGHTS, name)) for kind, name in PRESETS.items()},
}


@pytest.mark.sampled
@pytest.mark.parametrize("case", HELD)
def test_quantized_arrays_are_written_exactly(case, tmp_path):
    kind, make = HELD[case]
    q = make()
    jq.save_checkpoint(tmp_path / "a.gguf", {"w": q}, format="gguf")
    (tensor,) = gguf.GGUFReader(tmp_path / "a.gguf").tensors
    assert tensor.tensor_type.name == kind
    values = np.asarray(jq.dequantize(q))
    assert_same_bits(their_values(kind, tensor.data), values + 0 if kind == "MXFP4" else values)


def on_host(scheme, shape=(2, 256), scale=1):
    """Without compiling anything."""
    abstract = jax.eval_shape(lambda: jq.quantize(jnp.zeros(shape), scheme))
    return jax.tree.map(lambda leaf: np.full(leaf.shape, scale, leaf.dtype), abstract)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: on_host("nf4"), r"'w', which has Scheme\('nf4'\).*its types are binary, "),
        (lambda: on_host("nvfp4"), "its types are"),
        (lambda: on_host("q4_0", (2, 48)), "multiple of 32 long"),
        (lambda: on_host("q4_k", (2, 288)), "multiple of 256 long"),
        (lambda: on_host("q4_0", (64, 64)).T, "each 32 neighbours along its last axis"),
        (lambda: on_host(jq.Scheme("q4_0", block_size=16)), "each 32 neighbours"),
        (lambda: on_host(jq.Scheme("q6_k", block_size=32)), "grouped like those of q6_k"),
        (lambda: on_host("int4", scale=0.1), "scales are not exact in float16"),
        (lambda: on_host("q8_0").permuted(np.arange(256)[::-1]), "stored in another order"),
        (lambda: np.zeros(3, np.uint8), "'w', which is of uint8"),
        (lambda: np.zeros((1,) * 5), "4 axes"),
    ],
)
def test_what_no_type_holds_is_refused_and_the_old_file_stays(make, message, tmp_path):
    path = tmp_path / "a.gguf"
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        jq.save_checkpoint(path, {"first": WEIGHTS, "w": make()}, format="gguf")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("value", [None, {"a": 1}, [1, "a"], 2**64, np.ones((2, 2)), [1, [2]]])
def test_other_metadata_is_refused(value, tmp_path):
    with pytest.raises(TypeError, match="but 'key' is"):
        jq.save_checkpoint(tmp_path / "a.gguf", {}, format="gguf", metadata={"key": value})


def test_another_type_is_refused_by_name_and_the_rest_is_read(tmp_path):
    tensors = {"w": ("IQ2_XXS", random_blocks("IQ2_XXS", (2, 256))), "b": WEIGHTS}
    tensors["bad"] = "TQ2_0", np.full((1, 66), 255, np.uint8)
    checkpoint = jq.load_checkpoint(write(tmp_path / "a.gguf", tensors))
    with pytest.raises(ValueError, match="'w' has the GGUF type IQ2_XXS"):
        checkpoint["w"]
    with pytest.raises(ValueError, match="damaged TQ2_0 tensor holds the code 3"):
        checkpoint["bad"]
    assert_same_bits(checkpoint["b"], WEIGHTS)


def test_split_files(tmp_path):
    tensors = {name: WEIGHTS + i for i, name in enumerate("abc")}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    for path in tmp_path, parts[0], parts[2]:
        checkpoint = jq.load_checkpoint(path)
        assert checkpoint.metadata == {"general.architecture": "test"}
        for name, tensor in tensors.items():
            assert_same_bits(checkpoint[name], tensor)
    parts[0].rename(tmp_path / "alone.gguf")
    with pytest.raises(FileNotFoundError, match="m-00001-of-00003"):
        jq.load_checkpoint(parts[1])
    with pytest.raises(ValueError, match=r"split\.count = 3, where 1"):
        jq.load_checkpoint(tmp_path / "alone.gguf")


HUGE = struct.pack("<Q", 2**60)
# What to replace, from how far past it, with what.
DAMAGE = {
    "starts with b'PK": (b"GGUF", 0, b"PK"),
    "version 4": (b"GGUF", 4, b"\4"),
    "big-endian": (b"GGUF", 4, b"\0\0\0\3"),
    "declares 1,152,921,504,606,846,976 tensors": (b"GGUF", 8, HUGE),
    "declares .* keys": (b"GGUF", 16, HUGE),
    "declares .* bytes of a name": (b"GGUF", 24, HUGE),
    "header needs 1,152": (b"list", 20, HUGE),
    "offset 4, but that is no multiple": (b"weight", 30, b"\4"),
    "offset 64, but the tensors before it end at 96": (b"second", 22, b"\x40"),
    "offset 96, but the tensors before it end at 64": (b"weight", 18, b"\1"),
    "'list' has the unknown type 99": (b"list", 4, b"\x63"),
    "declares .* items in 'list'": (b"list", 12, HUGE),
    "'weight' has 9 axes": (b"weight", 6, b"\x09"),
    "'weight' ends at byte": (b"weight", 18, HUGE),
    "but no such bytes": (b"weight", 10, bytes(8) + HUGE),
    "truncated": (b"weight", 30, HUGE),
    "rows of Q8_0 are a multiple of 32": (b"weight", 10, b"\x21"),
    "repeats the tensor 'weight'": (b"second", 0, b"weight"),
}


@pytest.fixture
def small(tmp_path):
    tensors = {"weight": ("Q8_0", random_blocks("Q8_0", (2, 32))), "second": WEIGHTS[0, :8]}
    return write(tmp_path / "a.gguf", tensors, lambda writer: writer.add_array("list", ["a"]))


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_header_is_refused(message, small):
    data, (anchor, distance, patch) = bytearray(small.read_bytes()), DAMAGE[message]
    start = data.index(anchor) + distance
    data[start : start + len(patch)] = patch
    small.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        jq.load_checkpoint(small)


def test_every_truncation_is_refused(small):
    data = small.read_bytes()
    for length in range(0, len(data), 3):
        small.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"a\.gguf"):
            jq.load_checkpoint(small)
