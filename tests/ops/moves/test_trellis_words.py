"""A trellis code has a value only beside its neighbours, wherever the array goes."""

import dataclasses
import pickle
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from bits import assert_same_bits
from jax import lax
from operations import assert_same_tree, normal
from products import assert_within_bound, values_of

import jaxquant as jq
from jaxquant import QArray, Scheme
from jaxquant._types.declined import DeclinedError

P = jax.P
either_choice = pytest.mark.parametrize("choice", ["jax", "auto"])


@cache
def coded(*shape, name="trellis3", block=None):
    """Any codes, with a scale for each row or block."""
    codes = np.random.default_rng(0).integers(0, 2 ** int(name[-1]), shape, np.uint8)
    scheme = Scheme(name, block_size=block or shape[-1])
    scale = 0.01 + np.abs(normal(*shape[:-1], shape[-1] // scheme.block_size)) / 50
    return QArray.from_codes(codes, scheme, scale)


def on_shards(function, spec, out_spec):
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:4])
    return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=out_spec, check_vma=False)


def times(w):
    return w @ normal(w.shape[-1], 2)


def each_layer(w):
    return lax.scan(lambda _, layer: (None, times(layer)), None, w)[1]


ROWS = jnp.array([3, 0, 3])
# Of a (4, 32, 64) stack. Its axes would all pass for words after a wrong move.
PACKED = {
    "rows": lambda w: w[1][ROWS],
    "outputs": lambda w: times(w[0, 5:19]),
    "words": lambda w: times(w[..., 32:]),
    "scan": each_layer,
    "scan of transposes": lambda w: each_layer(w.mT),
    "experts": lambda w: jnp.einsum("enk,ek->en", w[ROWS], normal(3, 64)),
    "ragged": lambda w: lax.ragged_dot(normal(6, 64), w.mT, jnp.array([1, 0, 3, 2])),
    "reshape": lambda w: times(w.reshape(128, 2, 32)),
    "concatenate": lambda w: times(jnp.concatenate([w, w[..., :32]], -1)),
    "broadcast": lambda w: times(jnp.broadcast_to(w[0].T, (2, 64, 32))),
    "row shards": on_shards(lambda w: times(lax.all_gather(w, "i", tiled=True)), P("i"), P()),
}
DEQUANTIZED = {
    "columns": lambda w: w[1].T[ROWS],
    "one column": lambda w: times(w[..., 7]),
    "half a word": lambda w: times(w[..., 16:48]),
    "window": lambda w: times(lax.dynamic_slice_in_dim(w, ROWS[0], 32, 2)),
    "reverse": lambda w: times(w[..., ::-1]),
    "scan of columns": lambda w: each_layer(w.transpose(2, 0, 1)),
    "short rows": lambda w: times(w.reshape(128, 4, 16)),
    "flat transpose": lambda w: times(w.mT.reshape(4, -1)),
    "joined with its transpose": lambda w: times(jnp.concatenate([w[..., :32], w[..., :32].mT])),
    "experts last": lambda w: lax.ragged_dot(normal(64, 4), w.T.mT, jnp.ones(64, jnp.int32)),
    "shards of words": on_shards(times, P(None, None, "i"), P("i")),
}


@pytest.mark.parametrize("name", [*PACKED, *DEQUANTIZED])
def test_a_model_gets_the_values(name):
    q, model = coded(4, 32, 64, block=32), (PACKED | DEQUANTIZED)[name]
    actual, wanted = jax.jit(lambda q: (jq.quantized(model)(q), model(jq.dequantize(q))))(q)
    np.testing.assert_allclose(actual, wanted, atol=1e-5 * np.abs(wanted).max())
    records = jq.explain(model, q).records
    assert any(record["dequantized"] for record in records) == (name in DEQUANTIZED), records


@pytest.mark.parametrize("name", ["trellis2", "trellis3", "trellis4"])
@pytest.mark.parametrize(("rows", "block"), [(1, None), (5, 32)])
@either_choice
def test_products_on_either_side(choice, name, rows, block):
    q, x = coded(256, 256, name=name, block=block), normal(rows, 256)
    with jq.use_backend(choice):
        down, along = jax.jit(lambda x, q: (x @ q, x @ q.T))(x, q)
    assert_within_bound(down, x, values_of(q))
    assert_within_bound(along, x, values_of(q).T)


@pytest.mark.parametrize("shape", [(1100, 2048), (32, 70016)])
def test_panels_hold_whole_words(shape):
    q = coded(*shape)
    x, w = normal(1, shape[0]), values_of(q)
    with jq.use_backend("jax"):
        assert_within_bound(x @ q, x, w)


@either_choice
def test_int8_inputs(choice):
    q, x = coded(48, 128), jq.quantize(normal(3, 128), Scheme("int8", block_size=32))
    with jq.use_backend(choice):
        assert_within_bound(x @ q.T, values_of(x), values_of(q).T)


def test_a_transpose_is_broadcast_along_its_stored_axes():
    q, bias = coded(32, 64).T, normal(2, 1, 1)
    assert_same_bits(jq.dequantize(q, bias=bias), values_of(q) + bias)


def test_whole_words_can_be_set():
    scheme, x = Scheme("trellis2", block_size=32), normal(32, 64)
    q = jq.quantize(x, scheme)
    x[3, 32:] = new = normal(32, seed=1)
    assert_same_tree(q.T.at[32:, 3].set(new).T, jq.quantize(x, scheme))


@pytest.mark.parametrize("order", ["OIW", "OWI", "WIO"])
def test_filters(order):
    q, x = coded(32, 32, 32), normal(1, 32, 34)
    how = (1,), "VALID", None, None, ("NCW", order, "NCW")
    wanted = lax.conv_general_dilated(x, values_of(q), *how)
    np.testing.assert_allclose(jq.conv_general_dilated(x, q, *how), wanted, atol=1e-3)


def test_attention():
    query, cache = normal(1, 2, 4, 64), coded(1, 32, 4, 64)
    wanted = jax.nn.dot_product_attention(query, *[values_of(cache)] * 2)
    np.testing.assert_allclose(jq.dot_product_attention(query, cache, cache), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (lambda q: q.T.codes, "Transpose it back"),
        (lambda q: q[:, 8:40], "multiples of 32"),
        (lambda q: q[:, np.arange(32)], "take apart"),
        (lambda q: q.reshape(32, 4, 16), "words of 32"),
        (lambda q: q.at[:, :16].set(0.0), "share a scale"),
        (lambda q: jq.dequantize(dataclasses.replace(q, data=q.data[:, :8])), "cuts the words"),
    ],
)
def test_words_are_not_taken_apart(move, message):
    q = QArray.from_codes(np.zeros((32, 64), np.uint8), "trellis4", 1.0)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(move, q)


def test_specs_must_leave_words_whole():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("i",))
    with pytest.raises(DeclinedError, match="a multiple of 32"):
        jq.partition_specs(coded(32, 64, block=16), jax.NamedSharding(mesh, P(None, "i")))


def test_files(tmp_path):
    tree = {"q": coded(32, 64).T}
    jq.save(tmp_path / "q", tree)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", tree)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "orbax", jax.tree.map(jnp.zeros_like, tree))
    for each in jq.load(tmp_path / "q"), pickle.loads(pickle.dumps(tree)), restored:
        assert_same_tree(each, tree)


@pytest.mark.parametrize("format", ["gguf", "compressed-tensors"])
def test_exports_are_refused_by_name(tmp_path, format):
    tensors = {"a.weight": coded(32, 64, name="trellis4", block=32)}
    with pytest.raises(ValueError, match="trellis4"):
        jq.save_checkpoint(tmp_path / "model", tensors, format=format)


def test_reports():
    (record,) = jq.analyze(normal(64, 256), "trellis2").records
    assert record["code_use"] == 1
    assert 10.3 < record["sqnr_db"] < 10.7
    q = coded(32, 64)
    assert f"{values_of(q)[0, 5]:.5g}" in q.T._repr_html_()
