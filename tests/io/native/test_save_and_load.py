"""`save` and `load`."""

import collections
import functools
import json
import math
import sys
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import jaxquant as jq
from jaxquant._io.native.settings import decoded, encoded
from jaxquant._types.qarray import with_activations

VERSION_1 = Path(__file__).parents[2] / "data" / "version1.safetensors"
RNG = np.random.default_rng(0)
SCALAR_TYPES = [value for value in vars(jnp).values() if isinstance(value, type(jnp.int8))]
DTYPES = sorted({np.dtype(t) for t in SCALAR_TYPES if "complex32" not in t.__name__}, key=str)


def round_trip(path, tree, **options):
    jq.save(path, tree)
    return jq.load(path, **options)


def fingerprint(tree):
    """Equal for two trees of arrays only if structure, dtypes, shapes and bits are."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.dtype, leaf.shape, np.asarray(leaf).tobytes()) for leaf in leaves]


def random_bits(dtype, shape):
    info = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
    bits = 1 if dtype.kind == "b" else min(info(dtype).bits, 8)
    size = math.prod(shape) * dtype.itemsize
    return RNG.integers(0, 1 << bits, size, np.uint8).view(dtype).reshape(shape)


def from_codes(codes, scheme, scale=0.5, *others, **options):
    return jq.QArray.from_codes(np.array(codes), scheme, scale, *others, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_numpy_arrays_of_every_dtype_keep_their_bits(path, dtype):
    x = random_bits(dtype, (16, 32))
    tree = [x, x.T, x[::-2, 1::3], np.broadcast_to(x[0], (2, 32)), x[:0], x[0, 0, ...]]
    loaded = round_trip(path, tree)
    assert fingerprint(loaded) == fingerprint(tree)
    assert {type(leaf) for leaf in loaded} == {np.ndarray}


def test_jax_arrays_keep_their_bits(path):
    dtypes = [d for d in DTYPES if d.itemsize <= 4 and not d.name.startswith("float6")]
    tree = [jax.device_put(random_bits(d, shape)) for d in dtypes for shape in ((3, 5), (), (0, 2))]
    loaded = round_trip(path, tree)
    assert fingerprint(loaded) == fingerprint(tree)
    assert all(isinstance(leaf, jax.Array) for leaf in loaded)


def test_64_bit_arrays_are_never_narrowed(path):
    with jax.enable_x64():
        jq.save(path, jax.device_put(np.array([2**40 + 1])))
        assert isinstance(jq.load(path), jax.Array)
    assert jq.load(path).tolist() == [2**40 + 1]


def test_big_endian_arrays_and_numpy_scalars_keep_their_values(path):
    swapped, scalar = round_trip(path, [np.array([1.5, 2], ">f4"), ml_dtypes.bfloat16(3)])
    assert (swapped.tolist(), scalar.dtype, float(scalar)) == ([1.5, 2], jnp.bfloat16, 3)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_random_keys(path, impl):
    key = jax.random.key(7, impl=impl)
    loaded = round_trip(path, key)
    assert loaded.dtype == key.dtype
    assert loaded == key


def test_python_containers_and_scalars(path):
    tree = {
        "z": [1, True, 2**70, -0.0, math.nan, -math.inf, 0.1, 1 - 2j, "é\n", None],
        "a": ({}, [], (), {3: "int", 1: None}, {("x", 0): "tuple"}, {0.5: "float"}),
        "params": jq.QParams(0.5, 3),
    }
    assert repr(round_trip(path, tree)) == repr(tree)


def test_paths_that_read_alike_keep_their_own_arrays(path):
    arrays = list(np.arange(5.0).reshape(5, 1))
    tree = dict(zip(["a/b", "a/b#2", "__metadata__", "q.data"], arrays, strict=False))
    tree |= {"a": {"b": arrays[4]}, "q": from_codes([1], "int8")}
    assert fingerprint(round_trip(path, tree)) == fingerprint(tree)


def stacked(*qs):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *qs)


QARRAYS = {
    "0-d": lambda: from_codes(3, "int4"),
    "stack of 0-d": lambda: stacked(from_codes(3, "int4"), from_codes(-2, "int4", 2.0)),
    "stack of transposed": lambda: stacked(*[from_codes([[1, 2, 3]], "int3").T] * 2),
    "empty": lambda: from_codes(np.zeros((0, 3), int), "int4"),
    "batched": lambda: from_codes([[1], [2]], jq.Scheme("int8", batch_dims=1), [1.0, 2.0]),
    "unchecked zero point": lambda: from_codes([1], "uint8", 1.0, jnp.array(300)),
    "row": lambda: from_codes([[1, 2, 3], [4, 5, 6]], jq.Scheme("int4", axis=0), [1.0, 2.0])[1],
    "gathered": lambda: from_codes([[1, 2]] * 3, jq.Scheme("nf4", axis=0))[np.array([2, 0])],
    "int32": lambda: from_codes([-(2**31)], "int32"),
}


@pytest.mark.parametrize("name", QARRAYS)
def test_unusual_qarrays(path, name):
    q = QARRAYS[name]()
    assert fingerprint(round_trip(path, q)) == fingerprint(q)


def test_a_row_that_scan_took_from_its_scheme_s_axis(path):
    q = from_codes([[1, 2], [3, 4]], jq.Scheme("int4", axis=0), [1.0, 2.0])
    row = round_trip(path, jax.tree.map(lambda leaf: leaf[1], q))
    assert jq.dequantize(row).tolist() == [6, 8]


def version_1_tree():
    """What the committed file holds. Neither may ever change."""
    options = {"narrow_range": True, "scale_dtype": "float16", "convention": "tflite"}
    return {
        "blocks": from_codes(
            [[1, 2, 3], [13, 14, 15]],
            jq.Scheme("uint4", block_size=2),
            [[0.5, 1.0], [2.0, 4.0]],
            [[0, 1], [2, 3]],
        ).T,
        "int3": from_codes([-3, 3], jq.Scheme("int3", **options), dtype="bfloat16"),
        "mx": from_codes([[1, 31, 63]], jq.Scheme("mxfp6_e2m3", scale_rule="ceil"), 4.0),
        "nvfp4": from_codes([1, 15], "nvfp4", jq.QParams(2.0, tensor_scale=0.25)),
        "nf4": from_codes([0, 7, 15], "nf4"),
        "e3m3": from_codes([63, 72], jq.FloatFormat(3, 3, bias=2, specials="none")),
        "table": from_codes([0, 2], jq.Codebook([-1, 0, 0.25])),
        "arrays": [jnp.array([1.5], jnp.bfloat16), np.array([-8, 7], ml_dtypes.int4)],
        "others": (None, jq.QParams(np.array([2**40])), {1: np.array(1 - 2j)}),
    }


def test_the_committed_file_of_version_1_loads():
    loaded = jq.load(VERSION_1)
    assert fingerprint(loaded) == fingerprint(version_1_tree())
    assert jq.dequantize(loaded["blocks"]).tolist() == [[0.5, 22], [1, 24], [2, 48]]


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        description = json.loads(file.metadata()["jaxquant"])
    return description, safetensors.numpy.load_file(path)


def test_version_2_adds_only_checksums_to_an_unshared_tree(path):
    jq.save(path, version_1_tree())
    (description, tensors), (old_description, old_tensors) = contents(path), contents(VERSION_1)

    def without_checksum(node):
        if "tensor" in node:
            assert node.pop("crc32") == zlib.crc32(tensors[node["tensor"]].tobytes())
        return node

    tree = json.loads(json.dumps(description["tree"]), object_hook=without_checksum)
    assert tree == old_description["tree"]
    assert description["checksum"] == zlib.crc32(
        json.dumps(description).rpartition(",")[0].encode()
    )
    assert fingerprint(tensors) == fingerprint(old_tensors)
    assert tensors["blocks.data"].tolist() == [[0x21, 0x03], [0xED, 0x0F]]


def test_the_bytes_are_those_that_safetensors_would_write(path):
    jq.save(path, {f"é {d}": random_bits(d, (3,)) for d in DTYPES} | {"empty": np.ones((2, 0))})
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert path.read_bytes() == safetensors.numpy.save(safetensors.numpy.load_file(path), metadata)


def test_a_flipped_bit_in_any_byte_is_refused(path):
    jq.save(path, {"w": np.arange(3.0), "step": 7, "name": "mlp"})
    good = path.read_bytes()
    for position in range(len(good)):
        for bit in 1, 1 << position % 8:
            damaged = bytearray(good)
            damaged[position] ^= bit
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"tree\.safetensors"):
                jq.load(path)


def test_a_shared_array_is_stored_once_and_a_qarray_comes_back_shared(path):
    q = from_codes([[1, 2]], "int4")
    leaves = [q, jnp.ones(2), np.ones(2), jax.random.key(0)]
    first, second, transposed = round_trip(path, [leaves, leaves, q.T])
    assert set(contents(path)[1]) == {"0/0.data", "0/0.scale", "0/1", "0/2", "0/3"}
    assert [a is b for a, b in zip(first, second, strict=True)] == [True, False, False, False]
    assert transposed.data is first[0].data
    assert fingerprint(transposed) == fingerprint(q.T)


def test_arrays_that_were_shared_can_be_donated_and_written_to(path):
    on_device, on_host = round_trip(path, [[jnp.zeros(2)] * 2, [np.zeros(2)] * 2])
    stepped = jax.jit(lambda state: [x + 1 for x in state], donate_argnums=0)(on_device)
    on_host[0][0] = 1
    assert np.array([*stepped, *on_host]).tolist() == [[1, 1], [1, 1], [1, 0], [0, 0]]


def test_arrays_that_are_merely_equal_stay_apart(path):
    scalar = np.float32(1)
    tree = [jnp.zeros(2), jnp.zeros(2), np.zeros(2), np.zeros(2), scalar, scalar]
    assert len(set(map(id, round_trip(path, tree)))) == len(tree)


@pytest.mark.parametrize("container", [dict, functools.partial(collections.defaultdict, int)])
def test_keys_that_do_not_compare(path, container):
    tree = container({"a": 1, 0: 2, None: {(1, "x"): 3, ("x", 1): 4}})
    assert round_trip(path, tree) == tree
    loaded = jq.load(path, like=tree)
    assert (type(loaded), loaded) == (type(tree), tree)


def test_a_tree_may_be_256_levels_deep(path):
    tree = functools.reduce(lambda inner, _: {"a": inner}, range(256), 1)
    assert round_trip(path, tree, like=tree) == tree
    with pytest.raises(ValueError, match=r"more than 256 levels deep, along the path '0/a/a"):
        jq.save(path, [tree])


def test_a_header_that_safetensors_would_not_read_is_refused(path):
    with pytest.raises(ValueError, match="Store long ones as arrays"):
        jq.save(path, "\0" * 15_000_000)


def test_torch_tensors_are_saved_as_numpy_arrays_and_once_if_tied(path):
    torch = pytest.importorskip("torch")
    weight = torch.tensor([1.5, -3.0], dtype=torch.bfloat16, requires_grad=True)
    one, other = round_trip(path, [weight, weight.detach()])
    assert (one.dtype, one.tolist()) == (jnp.bfloat16, [1.5, -3])
    assert (other.tolist(), len(contents(path)[1])) == ([1.5, -3], 1)


def test_a_mask_and_a_weak_type_come_back(path):
    tree = {"w": np.ma.array([1.0, 2.0], mask=[False, True]), "weak": jnp.full(2, -0.0)}
    jq.save(path, tree | {"rate": jnp.asarray(3)})
    loaded = jq.load(path)
    assert loaded["w"].tolist() == [1.0, None] and loaded["w"].data[1] == 2
    assert loaded["weak"].weak_type and np.signbit(loaded["weak"]).all()
    assert loaded["rate"].weak_type and loaded["rate"] == 3


@pytest.mark.parametrize(
    "activations",
    ["int4", jq.Scheme("int4"), jq.FloatFormat(3, 3), jq.Codebook([-1, 0, 2])],
    ids=str,
)
def test_a_name_a_format_and_a_scheme_for_activations_stay_what_they_were(path, activations):
    q = with_activations(jq.QArray.from_codes([[1, 2]], "int8", 1.0), activations)
    jq.save(path, q)
    assert jq.load(path)._input.activations == activations
    assert decoded(json.loads(json.dumps(encoded(activations)))) == activations


def test_a_running_range_keeps_its_scheme_and_decay(path):
    jq.save(path, jq.RunningRange.start("uint8", (2,), decay=0.5))
    loaded = jq.load(path, like=jq.RunningRange.start("int8", (2,)))
    assert (loaded.scheme, loaded.decay) == (jq.Scheme("uint8"), 0.5)


Layer = collections.namedtuple("Layer", "weight activation")
WEIGHT = np.ones((2, 3), np.float32)


def test_other_classes_and_functions_come_from_like(path):
    jq.save(path, Layer(4, jax.nn.relu))
    assert jq.load(path) == {"weight": 4, "activation": None}
    assert repr(jq.load(path, like=Layer(0, abs))) == repr(Layer(4, abs))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (Layer(WEIGHT.T, abs), r"'weight'.*the shape \(3, 2\).*the shape \(2, 3\)"),
        (Layer(WEIGHT, WEIGHT), "'activation'.*the file has a function"),
        (Layer(abs, abs), "'weight', `like` has a function"),
        ({"kernel": WEIGHT}, "Only in `like`: 'kernel'. Only in the file: 'weight'"),
    ],
)
def test_a_like_that_does_not_fit_is_refused(path, like, message):
    with pytest.raises(ValueError, match=message):
        round_trip(path, Layer(WEIGHT, abs), like=like)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: {"a": [{1, 2}]}, TypeError, "(?s)one is a set.*'a/0'"),
        (lambda: np.array(["text"]), TypeError, "A file holds bools.* but not str"),
        (lambda: {b"key": 1}, TypeError, "keys of `tree`"),
        (
            lambda: jax.tree.map(lambda leaf: leaf.astype("float16"), from_codes([1], "int8")),
            TypeError,
            "`data` of this QArray must hold int8",
        ),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(path, make, error, message):
    with pytest.raises(error, match=message):
        jq.save(path, make())
    assert not path.exists()


def test_loaded_arrays_do_not_change_with_the_file(path):
    loaded = round_trip(path, WEIGHT)
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(loaded, WEIGHT)


@pytest.mark.parametrize("length", [0, 4, 100, -1])
def test_a_truncated_file_is_refused(path, length):
    path.write_bytes(VERSION_1.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"tree\.safetensors' is truncated"):
        jq.load(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "`jaxquant.save` did not write"),
        ({"jaxquant": "{"}, "not JSON"),
        ({"jaxquant": "[]"}, "version is None"),
        ({"jaxquant": '{"version": 1}'}, "lacks the field 'tree'"),
        ({"jaxquant": '{"version": 2, "tree": 1}'}, "does not match its checksum"),
        ({"jaxquant": '{"version": 3}'}, "format version 3.*Upgrade"),
    ],
)
def test_foreign_and_newer_files_are_refused(path, metadata, message):
    safetensors.numpy.save_file({"w": WEIGHT}, path, metadata)
    with pytest.raises(ValueError, match=message):
        jq.load(path)


def rewrite(path, description, tensors):
    """As version 1, so that no checksum of the description comes before the other checks."""
    metadata = {"jaxquant": json.dumps(description | {"version": 1})}
    safetensors.numpy.save_file(tensors, path, metadata)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("blocks", {"shape": [2, 5]}, r"`data` of a QArray has shape \(2, 2\)"),
        ("blocks", {"shape": [2, -3]}, "`shape` must be at least 0"),
        ("blocks", {"transpose": [0, 0]}, "no permutation"),
        ("blocks", {"scale": None}, "lacks its `data` or its `scale`"),
        ("blocks", {"zero_point": None}, "Nothing describes the tensors 'blocks.zero_point'"),
        ("blocks", {"scheme": {"block_size": 1}}, r"`scale` of this QArray has shape \(2, 2\)"),
        ("blocks", {"scheme": {"format": "int4"}}, "`zero_point` of a QArray holds uint8"),
        ("blocks", {"scheme": {"format": "int99"}}, "'int99'"),
        ("blocks", {"scheme": {"scale_dtype": "float16"}}, "`scale` of a QArray holds float32"),
        ("blocks", {"scale": {"tensor": "gone"}}, "'gone' is missing"),
        ("blocks", {"scale": {"dtype": "int32"}}, "holds float32.*described as int32"),
        ("blocks", {"data": {"dtype": "uint4"}}, "a byte that is no uint4"),
        ("blocks", {"type": "pickle"}, "unknown type 'pickle'"),
        ("e3m3", {"packed": True}, "cannot be packed"),
        ("nf4", {"scheme": {"format": {"values": [0, 1, 2, 3, 4]}}}, r"lie in \[0, 4\]"),
    ],
)
def test_an_inconsistent_file_is_refused_with_the_cause(path, name, changes, message):
    description, tensors = contents(VERSION_1)
    node = dict(description["tree"]["items"])[name]
    for field, value in changes.items():
        node[field] = node[field] | value if isinstance(value, dict) else value
    rewrite(path, description, tensors)
    with pytest.raises(ValueError, match=f"is inconsistent.*{message}"):
        jq.load(path)


@pytest.mark.parametrize("junk", [[[]], 1.5, {}], ids=str)
def test_junk_in_any_field_is_refused(path, junk):
    jq.save(path, from_codes([[1, 2]], jq.Scheme("uint4", axis=0), 1.0, 1))
    description, tensors = contents(path)
    root = description["tree"]
    for node in root, root["scheme"], root["scale"]:
        for field, value in node.items():
            node[field] = junk
            rewrite(path, description, tensors)
            with pytest.raises(ValueError, match="is inconsistent"):
                jq.load(path)
            node[field] = value


def test_wrong_paths_are_explained(path):
    with pytest.raises(FileNotFoundError, match=r"tree\.safetensors"):
        jq.load(path)
    with pytest.raises(TypeError, match="`path` must be a string or a Path, but is a dict"):
        jq.save({"w": WEIGHT}, path)


def test_a_tilde_is_the_home_folder_unless_a_folder_has_that_name(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(home))
    monkeypatch.chdir(tmp_path)
    assert round_trip("~/tree", 1) == jq.load(home / "tree") == 1
    (tmp_path / "~").mkdir()
    assert round_trip("~/tree", 2) == jq.load(tmp_path / "~/tree") == 2


def test_without_safetensors_the_error_names_the_extra(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"needs safetensors.*jaxquant\[files\]"):
        jq.load(path)
