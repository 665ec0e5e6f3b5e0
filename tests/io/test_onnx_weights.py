"""The weights of ONNX models, against onnxruntime."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits

import jaxquant as jq
from jaxquant._io import folders
from jaxquant._types.qarray import with_activations

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")
helper, from_array = onnx.helper, onnx.numpy_helper.from_array

# The last block is short, and so is the last byte of a row of zero points.
K, N, BLOCK, BLOCKS = 71, 5, 32, 3


def model_of(node, constants, dtype=np.float32):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = (helper.make_tensor_value_info(name, kind, None) for name in "xy")
    tensors = [from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph([node], "g", [x] if "x" in node.input else [], [y], tensors)
    versions = [helper.make_opsetid("", 25), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=versions, ir_version=13)


def run(model, **inputs):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


def loaded(model, folder, **options):
    onnx.save(model, folder / "model.onnx", **options)
    return jq.load_checkpoint(folder / "model.onnx")


def assert_same_weights(model, q):
    """A product with the identity loses the signs of zeros."""
    zero = np.zeros((), q.dtype)
    expected = run(model, x=np.eye(q.shape[0], dtype=q.dtype))
    assert_same_bits(np.asarray(jq.dequantize(q)) + zero, expected + zero)


def nbits_model(bits=4, zero_points=None, dtype=np.float32, g_idx=None, flat=False, **changes):
    rng = np.random.default_rng(bits)
    constants = {
        "w_Q4": rng.integers(256, size=(N, BLOCKS, BLOCK * bits // 8), dtype=np.uint8),
        "s": rng.standard_normal(N * BLOCKS if flat else (N, BLOCKS)).astype(dtype),
        "z": {
            "packed": rng.integers(256, size=(N, -(-BLOCKS * bits // 8)), dtype=np.uint8),
            "float": rng.uniform(0, 15, (N, BLOCKS)).astype(dtype),
        }.get(zero_points),
        "g": g_idx,
    }
    inputs = ["x", *("" if value is None else name for name, value in constants.items())]
    attributes = {"K": K, "N": N, "bits": bits, "block_size": BLOCK} | changes
    node = helper.make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", **attributes)
    return model_of(node, {k: v for k, v in constants.items() if v is not None}, dtype)


SHUFFLED = np.random.default_rng(0).permutation(np.arange(K, dtype=np.int32) // BLOCK)
NBITS = {
    **{f"{bits} bits": {"bits": bits} for bits in (2, 4, 8)},
    **{f"{bits} bits, zero points": {"bits": bits, "zero_points": "packed"} for bits in (2, 4, 8)},
    "float zero points": {"zero_points": "float"},
    "flat scales": {"flat": True},
    "float16": {"dtype": np.float16, "zero_points": "packed"},
    "float16, float zero points": {"dtype": np.float16, "zero_points": "float"},
    # With g_idx, onnxruntime 1.32 ignores packed zero points.
    "g_idx": {"g_idx": SHUFFLED, "zero_points": "float"},
}


@pytest.mark.parametrize("case", NBITS)
def test_matmul_nbits(case, tmp_path):
    model = nbits_model(**NBITS[case])
    checkpoint = loaded(model, tmp_path)
    assert list(checkpoint) == ["w"]
    assert checkpoint["w"].shape == (K, N)
    assert_same_weights(model, checkpoint["w"])


def linear_model(name, scale_shape, has_zero_point, dtype=np.float32, shape=(6, 7), **attributes):
    rng, codes = np.random.default_rng(0), np.dtype(getattr(ml_dtypes, name, name))

    def random_codes(shape):
        if "float" in name:
            return rng.standard_normal(shape).astype(codes)
        limits = ml_dtypes.iinfo(codes)
        return np.asarray(rng.integers(limits.min, limits.max, shape, endpoint=True)).astype(codes)

    constants = {"w_quantized": random_codes(shape), "s": dtype(rng.normal(size=scale_shape))}
    if has_zero_point:
        must_be_zero = "float" in name or name == "int32"
        constants["z"] = np.zeros(scale_shape, codes) if must_be_zero else random_codes(scale_shape)
    node = helper.make_node("DequantizeLinear", list(constants), ["y"], **attributes)
    return model_of(node, constants, dtype)


LINEAR = {
    "per tensor": (("uint8", (), True), {}),
    "the default axis": (("int8", (7,), False), {}),
    "axis 0, 16 bits": (("int16", (6,), True), {"axis": 0}),
    "a bias": (("int32", (7,), True), {"axis": -1, "shape": (7,)}),
    "blocks of int4": (("int4", (2, 7), True), {"axis": 0, "block_size": 4}),
    "even rows of uint4": (("uint4", (3, 2), True), {"block_size": 4, "shape": (3, 8)}),
    "int2": (("int2", (6,), True), {"axis": 0}),
    "fp8": (("float8_e4m3fn", (1,), True), {}),
    "float16": (("int8", (3,), True, np.float16), {"axis": 0, "shape": (3, 2, 2, 2)}),
}


@pytest.mark.parametrize("case", LINEAR)
def test_dequantize_linear(case, tmp_path):
    arguments, options = LINEAR[case]
    model = linear_model(*arguments, **options)
    checkpoint = loaded(model, tmp_path)
    assert list(checkpoint) == ["w"]
    assert_same_bits(jq.dequantize(checkpoint["w"]), run(model))


def test_constants_as_nodes_as_lists_and_in_branches(tmp_path):
    inner = linear_model("int4", (2, 7), True, axis=0, block_size=4)
    expected, (codes, scale, zero_point) = run(inner), inner.graph.initializer
    listed = helper.make_tensor(
        "z",
        zero_point.data_type,
        (2, 7),
        onnx.numpy_helper.to_array(zero_point).astype(int).ravel(),
    )
    nodes = [helper.make_node("Constant", [], ["w_quantized"], value=codes), *inner.graph.node]
    branch = helper.make_graph(nodes, "branch", [], inner.graph.output, [listed])
    choice = helper.make_node("If", ["w"], ["y"], then_branch=branch, else_branch=branch)
    model = model_of(choice, {"w": True, "s": onnx.numpy_helper.to_array(scale)})
    helper.set_model_props(model, {"author": "me"})
    checkpoint = loaded(model, tmp_path)
    # The float weight's name is taken.
    assert list(checkpoint) == ["w", "w_quantized", "w_quantized#2"]
    assert checkpoint.metadata == {"author": "me"}
    assert_same_bits(jq.dequantize(checkpoint["w_quantized"]), expected)


def with_external_data(folder, **fields):
    folder.mkdir()
    loaded(nbits_model(), folder, save_as_external_data=True, location="data", size_threshold=0)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for field in model.graph.initializer[0].external_data:
        field.value = fields.get(field.key, field.value)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_also_through_the_links_of_a_cache(tmp_path):
    path = with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for file in path.parent.iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    for folder in path.parent, tmp_path / "snapshot":
        assert_same_weights(nbits_model(), jq.load_checkpoint(folder / "model.onnx")["w"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"location": "../outside"}, "within the model's folder"),
        ({"location": "link"}, "within the model's folder"),
        ({"location": "missing"}, "lacks the file 'missing'"),
        ({"offset": str(2**50)}, "'data' is truncated"),
        ({"offset": "-1"}, "the offset '-1'"),
        ({"length": "7"}, "has 7 bytes, but its shape needs 240"),
    ],
)
def test_bad_external_data_is_refused(fields, message, tmp_path):
    path = with_external_data(tmp_path / "model", **fields)
    (tmp_path / "outside").write_bytes(bytes(1000))
    path.with_name("link").symlink_to(tmp_path / "outside")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        jq.load_checkpoint(path)


def with_dims(model, *dims):
    model.graph.initializer[0].dims[:] = dims
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nbits_model(bits=3), "MatMulNBits of 'w_Q4' is refused. It needs 2, 4 or 8"),
        (lambda: nbits_model(K=2**40), "Its B must be"),
        (lambda: nbits_model(g_idx=np.zeros(K, np.int32)), "'g' does not put 32 inputs in each"),
        (lambda: with_dims(nbits_model(), 2**40), "has 240 bytes, but its shape needs"),
        (lambda: linear_model("int8", (6,), False), r"shape \(6,\), but must have \(7,\)"),
        (lambda: linear_model("int8", (6, 1), False, block_size=4), r"must have \(6, 2\)"),
        (onnx.ModelProto, "is no ONNX model"),
    ],
)
def test_an_inconsistent_model_is_refused(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dict(loaded(make(), tmp_path))


WEIGHTS = np.random.default_rng(0).standard_normal((K, N), np.float32)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("scheme", "bits", "count"),
    [
        (jq.Scheme("int4", axis=0, block_size=32), 4, 2),
        (jq.Scheme("uint4", axis=0, block_size=48, scale_dtype="bfloat16"), 4, 3),
        (jq.Scheme("int3", axis=0, block_size=16, symmetric=False), 4, 3),
        (jq.Scheme("int2", axis=0, block_size=32), 2, 2),
        (jq.Scheme("int8", axis=1), 8, 2),
        (jq.Scheme("uint8"), 8, 3),
        (jq.Scheme("int8", block_size=(32, 2)), 8, 2),
        (jq.Scheme("q6_k", axis=0), 8, 2),
    ],
    ids=str,
)
def test_to_matmul_nbits(scheme, bits, count):
    q = jq.quantize(WEIGHTS, scheme)
    inputs, attributes = jq.to_matmul_nbits(q)
    assert (attributes["bits"], len(inputs)) == (bits, count)
    node = helper.make_node(
        "MatMulNBits", ["x", *inputs], ["y"], "", "", "com.microsoft", **attributes
    )
    assert_same_weights(model_of(node, inputs), q)


def test_to_matmul_nbits_undoes_loading(tmp_path):
    model = nbits_model(zero_points="packed", dtype=np.float16, K=BLOCKS * BLOCK)
    inputs, attributes = jq.to_matmul_nbits(loaded(model, tmp_path)["w"])
    codes, scales, zero_points = map(onnx.numpy_helper.to_array, model.graph.initializer)
    assert attributes == {a.name: a.i for a in model.graph.node[0].attribute}
    assert_same_bits(inputs["B"], codes)
    assert_same_bits(inputs["scales"], scales)
    assert_same_bits(inputs["zero_points"], zero_points & np.uint8([[0xFF, 0x0F]]))


def test_to_matmul_nbits_says_what_it_cannot_hold(tmp_path):
    def weight(model):
        return loaded(model, tmp_path)["w"]

    for q, message in [
        (weight(nbits_model()).T, "blocks must run along axis 0"),
        (weight(nbits_model(zero_points="float")), "rotation, offset"),
        (weight(linear_model("float8_e4m3fn", (), False)), "integer codes"),
        (weight(linear_model("int8", (), False, shape=(4,))), "a matrix"),
    ]:
        with pytest.raises(ValueError, match=message):
            jq.to_matmul_nbits(q)


def test_branches_keep_their_own_constants_of_one_name(tmp_path):
    def branch(scale):
        node = helper.make_node("DequantizeLinear", ["w_quantized", "s"], ["y"])
        return model_of(node, {"w_quantized": np.int8([1, 2]), "s": np.float32(scale)}).graph

    choice = helper.make_node("If", ["c"], ["y"], else_branch=branch(2), then_branch=branch(3))
    checkpoint = loaded(model_of(choice, {}), tmp_path)
    values = {name: jq.dequantize(q).tolist() for name, q in checkpoint.items()}
    assert values == {"w": [2, 4], "w_quantized#2": [3, 6]}


def test_codes_that_are_prepacked_for_cuda_are_refused(tmp_path):
    with pytest.raises(ValueError, match="`weight_prepacked`"):
        loaded(nbits_model(weight_prepacked=1), tmp_path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nbits_model(interleaved=1), "attribute 'interleaved'"),
        (lambda: nbits_model(block_size=32.0), "attribute 'block_size', but only the integers"),
        (lambda: linear_model("int8", (), False, output_dtype=11), "`output_dtype` is 11"),
    ],
)
def test_an_attribute_that_is_not_understood_is_refused(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        loaded(make(), tmp_path)


def test_a_sparse_initializer_is_not_left_out_in_silence(tmp_path):
    model = nbits_model(accuracy_level=4)
    assert "w" in loaded(model, tmp_path)
    model.graph.sparse_initializer.add().dims.append(3)
    with pytest.raises(ValueError, match="sparse_initializer"):
        loaded(model, tmp_path)


def test_to_matmul_nbits_drops_no_setting_for_activations():
    q = with_activations(jq.quantize(np.ones((32, 2), "f4"), jq.Scheme("int8", axis=1)), "int8")
    with pytest.raises(ValueError, match="no setting for activations"):
        jq.to_matmul_nbits(q)


def test_external_data_of_any_name_is_downloaded(tmp_path, monkeypatch):
    remote = with_external_data(tmp_path / "remote").parent

    def fetch(name):
        return Path(shutil.copy(remote / name, tmp_path))

    hub = folders.Folder("owner/model", ["model.onnx", "data"], fetch)
    monkeypatch.setattr(folders, "_on_hub", lambda name, revision: hub)
    assert_same_weights(nbits_model(), jq.load_checkpoint("owner/model")["w"])


@pytest.mark.parametrize("name", [b"w_Q4", b"bits"])
def test_a_name_that_is_no_text_is_refused(name, tmp_path):
    content = nbits_model().SerializeToString().replace(name, b"\xff" * 4)
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ValueError, match="is not UTF-8"):
        jq.load_checkpoint(tmp_path)
