"""Which leaves `quantize_tree` picks, and what it says when rules are wrong."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

W = np.random.default_rng(0).standard_normal((4, 8), np.float32)
MODEL = {"embed": W, "layers": [{"w": W, "b": W[0]}, {"w": W, "b": W[0]}]}


def formats(tree):
    """The format of each QArray, by path."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, jq.QArray))
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf.scheme.format
        for path, leaf in leaves
        if isinstance(leaf, jq.QArray)
    }


def test_a_bare_scheme_takes_only_float_matrices():
    others = {
        "bias": W[0],
        "ids": np.ones((2, 2), np.int32),
        "key": jax.random.split(jax.random.key(0), (2, 2)),
        "done": jq.quantize(W, "int4"),
        "function": jax.nn.relu,
        "name": "mlp",
        "rate": 0.1,
        "nothing": None,
    }
    result = jq.quantize_tree({"w": W, **others}, "int8")
    assert formats(result) == {"w": "int8", "done": "int4"}
    assert all(result[name] is leaf for name, leaf in others.items())


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"embed": None, "*": "int8"}, {"layers/0/w": "int8", "layers/1/w": "int8"}),
        ({"layers/1/*": "int4", "*/w": "int8"}, {"layers/0/w": "int8", "layers/1/w": "int4"}),
        ({"layers/[0]/b": "int8"}, {"layers/0/b": "int8"}),
        ({"layers/*": None, "embed": "int8", "*": "int4"}, {"embed": "int8"}),
        ({}, {}),
    ],
)
def test_the_first_matching_rule_wins(rules, expected):
    assert formats(jq.quantize_tree(MODEL, rules)) == expected


def test_paths_name_fields_indices_and_keys():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Attention:
        query: np.ndarray
        value: np.ndarray

    pair = collections.namedtuple("Pair", "left right")
    tree = {"a": (pair(W, Attention(W, W)),), "b": {3: W}, "c[0]": W}
    result = jq.quantize_tree(tree, {"a/0/right/value": "int8", "b/3": "int4", "c[0]": "int8"})
    assert formats(result) == {"a/0/right/value": "int8", "b/3": "int4", "c[0]": "int8"}


STACKED = {"layers": {"w": np.stack([W, W]), "b": W[:2]}, "embed": W}
BY_LAYER = jq.Scheme("int8", batch_dims=1)


def test_stacked_biases_are_spared_and_a_matrix_beside_them_is_reported():
    assert formats(jq.quantize_tree(STACKED["layers"], BY_LAYER)) == {"w": "int8"}
    with pytest.warns(UserWarning, match="The matrices at 'embed' stay floats"):
        assert formats(jq.quantize_tree(STACKED, BY_LAYER)) == {"layers/w": "int8"}


@pytest.mark.parametrize("rules", ["int8", {"layers/*": BY_LAYER, "*": "int8"}])
def test_what_may_be_stacked_biases_takes_a_rule_of_its_own(rules):
    with pytest.raises(ValueError, match="The arrays at 'layers/b' may be matrices, or the biases"):
        jq.quantize_tree(STACKED, rules)
    assert len(formats(jq.quantize_tree(STACKED, {"*/b": None, "*": "int8"}))) == 2
    assert len(formats(jq.quantize_tree(STACKED, {"*/b": "int8", "*": "int8"}))) == 3


def test_the_bias_of_a_convolution_is_spared():
    layer = {"weight": W.reshape(4, 2, 2, 2), "bias": W[:, :1, None]}
    assert formats(jq.quantize_tree(layer, "int8")) == {"weight": "int8"}


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"*/weight": "int8"}, ValueError, r"'\*/weight'.*no float array.*'embed', 'layers/0/b'"),
        ({"head": None, "*": "int8"}, ValueError, "'head'.*matches no"),
        ({"*/b*": "int8"}, ValueError, "two or more axes"),
        ({"*": "int8", "embed": None}, ValueError, r"'embed'.*no effect.*before '\*'"),
        ({0: "int8"}, TypeError, "keys of `rules`"),
        ([("*", "int8")], TypeError, "`rules` must be a scheme or a dict"),
        ("int1", ValueError, "'int1'"),
        ({"*/b": jq.Scheme("int8", axis=1)}, ValueError, "(?s)`axis` is 1.*'layers/0/b'"),
    ],
)
def test_wrong_rules_are_explained(rules, error, message):
    with pytest.raises(error, match=message):
        jq.quantize_tree(MODEL, rules)


def test_the_method_reaches_calibration():
    q = jq.quantize_tree([W], "int8", method="percentile", percentile=75)[0]
    assert q.scale.item() == jq.calibrate(W, "int8", "percentile", percentile=75).scale.item()
    assert q.scale.item() < jq.quantize(W, "int8").scale.item()


def test_a_round_trip_under_jit_equals_fake_quantize():
    result = jax.jit(lambda tree: jq.dequantize_tree(jq.quantize_tree(tree, "int8")))(MODEL)
    np.testing.assert_array_equal(result["embed"], jq.fake_quantize(W, "int8"))
    np.testing.assert_array_equal(result["layers"][0]["b"], W[0])


def test_dequantize_tree_converts_only_qarrays():
    shapes = jax.eval_shape(
        lambda: jq.dequantize_tree(jq.quantize_tree(MODEL, "int8"), jnp.bfloat16)
    )
    assert (shapes["embed"].dtype, shapes["layers"][0]["b"].dtype) == (jnp.bfloat16, jnp.float32)


def test_a_shared_array_is_converted_once_for_each_scheme():
    w = jnp.asarray(W)
    small = jq.quantize_tree({"a": w, "b": w, "c": w, "twin": w + 0}, {"c": "int4", "*": "int8"})
    assert small["a"] is small["b"] is not small["twin"]
    assert small["c"].scheme.format == "int4"
    # `jax.tree.map` makes new QArrays around the same leaves.
    values = jq.dequantize_tree(jax.tree.map(lambda leaf: leaf, small | {"t": small["a"].T}))
    assert values["a"] is values["b"] is not values["twin"]
    np.testing.assert_array_equal(values["t"], values["a"].T)


def test_a_dict_used_twice_becomes_two_as_in_jax():
    first, second = jq.quantize_tree([{"w": W}] * 2, "int8")
    assert first is not second


def test_keys_that_do_not_compare():
    small = jq.quantize_tree({"w": W, 0: W}, {"0": "int8"})
    assert (small["w"] is W, type(small[0])) == (True, jq.QArray)


def stack_left():
    try:
        return stack_left() + 1
    except RecursionError:
        return 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    value: object


@pytest.mark.parametrize(
    "call",
    [
        lambda tree, _: jq.quantize_tree(tree, "int8"),
        lambda tree, _: jq.dequantize_tree(tree),
        lambda tree, _: jq.analyze(tree, "int8"),
        lambda tree, _: jq.partition_specs(tree, jax.P()),
        lambda tree, path: jq.save(path, tree),
        lambda tree, path: jq.save(path, 1) or jq.load(path, like=tree),
    ],
    ids=["quantize_tree", "dequantize_tree", "analyze", "partition_specs", "save", "load"],
)
def test_a_cycle_is_refused_and_leaves_the_stack_whole(call, tmp_path):
    mapping, sequence, box = {"w": W}, [], Box(None)
    mapping["self"], box.value = mapping, box
    sequence.append(sequence)
    before = stack_left()
    for tree in mapping, sequence, box:
        with pytest.raises(ValueError, match="contains itself"):
            call(tree, tmp_path / "tree")
    assert stack_left() == before


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(("value", "scheme"), [(np.nan, "mxfp4"), (-np.inf, "int8")])
def test_nonfinite_weights_are_not_covered_up_in_silence(convert, value, scheme):
    tree = {"bad": convert(np.where(W > 1, np.float32(value), W)), "good": convert(W)}
    with pytest.warns(UserWarning, match="The arrays at 'bad' hold NaN or ±inf"):
        small = jq.quantize_tree(tree, scheme)
    assert np.isnan(jq.dequantize(small["bad"]))[W > 1].all()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("scheme", "group"),
    [
        (jq.Scheme("uint8", axis=0), 512),
        ("mxfp4", 32),
        ("nvfp4", 16),
        ("nf4", 64),
        ("q4_1", 32),
        ("q4_k", 256),
    ],
    ids=str,
)
def test_under_jit_they_make_their_own_group_nan(scheme, group):
    w = np.tile(W[:3], 64)
    w[0, 1], w[1, 511] = np.nan, np.inf
    expected = np.zeros(w.shape, bool)
    expected[0, :group] = expected[1, -group:] = True
    q = jax.jit(lambda w: jq.quantize_tree(w, scheme))(w)
    np.testing.assert_array_equal(np.isnan(jq.dequantize(q)), expected)
    assert np.isnan(q @ np.ones(512, np.float32)).tolist() == [True, True, False]


def test_nor_are_weights_beyond_float32():
    with pytest.warns(UserWarning, match="The arrays at '0' hold NaN or ±inf"):
        jq.quantize_tree([np.full((2, 2), 1e300)], "int8")


def test_a_torch_tensor_without_values_passes_through():
    tensor = pytest.importorskip("torch").ones(2, device="meta")
    assert jq.quantize_tree({"w": W, "t": tensor}, {"w": "int8"})["t"] is tensor


def test_nan_that_a_format_keeps_needs_no_warning():
    (q,) = jq.quantize_tree([np.where(W > 1, np.nan, W)], "float8_e4m3fn")
    np.testing.assert_array_equal(np.isnan(jq.dequantize(q)), W > 1)


def test_a_percentile_without_its_method_gives_a_warning():
    for call in jq.quantize_tree, jq.analyze:
        with pytest.warns(UserWarning, match="`percentile`=0.9 has no effect"):
            call([W], "int8", percentile=0.9)


def test_a_mask_is_not_dropped_silently():
    with pytest.warns(UserWarning, match="`layer/w` is a masked array"):
        jq.quantize_tree({"layer": {"w": np.ma.masked_less(W, 0)}}, "int8")


def test_a_torch_state_dict_is_converted_and_stays_tied():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(8, 4, dtype=torch.bfloat16)
    small = jq.quantize_tree(torch.nn.Sequential(layer, layer).state_dict(), "int8")
    assert small["0.weight"] is small["1.weight"]
    assert small["0.weight"].dtype == small["0.bias"].dtype == jnp.bfloat16
    assert small["0.bias"].tolist() == layer.bias.tolist()
    expected = jq.quantize(np.array(layer.weight.tolist(), jnp.bfloat16), "int8")
    assert small["0.weight"].codes.tolist() == expected.codes.tolist()
