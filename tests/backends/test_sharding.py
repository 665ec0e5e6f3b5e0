"""Sharded programs give the unsharded bits, and gather nothing."""

# ruff: noqa: E731

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from jax.sharding import AxisType, NamedSharding
from operations import (
    KEYS,
    OPERATIONS,
    PRODUCTS,
    ROWS,
    SCALES,
    X,
    assert_close_tree,
    assert_result,
    assert_same_tree,
    every_operation,
    example,
    expected,
    gradient,
    loss,
    normal,
)

import jaxquant as jq

P = jax.P
either_mode = pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit], ids=str)


def mesh_of(mode, **sizes):
    devices = jax.devices("cpu")
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (mode,) * len(sizes), devices=devices)


def on_each_shard(function, **specs):
    specs = {"in_specs": P("i"), "out_specs": P("i"), **specs}
    return jax.shard_map(function, mesh=mesh_of(AxisType.Auto, i=4), **specs)


def on_each_example(function):
    def body(*shards):
        return jax.tree.map(lambda leaf: leaf[None], function(*(shard[0] for shard in shards)))

    return on_each_shard(body)


def run_without_gathering(function, mesh, arguments, specs):
    with jax.set_mesh(mesh):
        placed = [
            jax.device_put(argument, NamedSharding(mesh, spec))
            for argument, spec in zip(arguments, specs, strict=True)
        ]
        compiled = jax.jit(function).lower(*placed).compile()
        assert "all-gather" not in compiled.as_text()
        assert "all-to-all" not in compiled.as_text()
        return compiled(*placed)


@every_operation
def test_shard_map_and_its_gradient(name, either_backend):
    def both(xs, scales):
        total = lambda *a: on_each_example(loss(name))(*a, KEYS).sum()
        values = on_each_example(OPERATIONS[name])(xs, scales, KEYS)
        return values, jax.grad(total, (0, 1))(xs, scales)

    values, gradients = jax.jit(both)(X, SCALES)
    assert_result(name, values, expected(name))
    assert_close_tree(gradients, expected(name, of_gradient=True))


@pytest.mark.parametrize("estimator", ["clipped", lambda v, inside: jnp.cos(v)])
@pytest.mark.parametrize("split", [0, 1])
@pytest.mark.sampled
def test_a_replicated_operand_sums_its_gradient_over_shards(split, estimator, either_backend):
    def one(x, scale):
        y = jq.fake_quantize(x, ROWS, scale, estimator=estimator)
        return jnp.sum(y @ jq.quantize(X[0], ROWS, scale).T * normal(8, 8))[None]

    arguments, specs, axes = [X[0], SCALES[0]], [P(), P()], [None, None]
    arguments[split], specs[split], axes[split] = (X, SCALES)[split], P("i"), 0
    mapped = jax.vmap(one, axes)

    def gradients(function):
        return jax.jit(jax.grad(lambda *a: function(*a).sum(), (0, 1)))(*arguments)

    assert_close_tree(gradients(on_each_shard(mapped, in_specs=tuple(specs))), gradients(mapped))


@pytest.mark.parametrize("name", ["cast", "fake_quantize_calibrated", "quantize_gradient"])
def test_a_replicated_input_with_a_key_for_each_shard(name):
    def shard(x, keys):
        return loss(name)(x, SCALES[0], keys[0])[None]

    total = lambda x: on_each_shard(shard, in_specs=(P(), P("i")))(x, KEYS).sum()
    wanted = sum(expected(name, X[0], SCALES[0], key, of_gradient=True)[0] for key in KEYS)
    assert_close_tree(jax.jit(jax.grad(total))(X[0]), wanted)


def test_a_qarray_passes_into_shard_map(either_backend):
    q = jq.quantize(normal(8, 128), "mxfp4")
    by_columns = {"in_specs": P(None, "i"), "out_specs": P(None, "i")}
    assert_same_bits(jax.jit(on_each_shard(jq.dequantize, **by_columns))(q), jq.dequantize(q))


@pytest.mark.parametrize(
    ("scheme", "columns", "message"),
    [
        ("mxfp8", 96, "cuts its blocks"),
        ("mxfp8", 64, "sliced or sharded together"),
        ("mxfp4", 128 - 1, "cuts the bytes"),
        ("int6", 8 + 2, "cuts the bytes"),
        (jq.Scheme("int8", axis=1), 64, "sliced or sharded together"),
    ],
)
def test_a_shard_that_cuts_a_block_or_a_byte_is_an_error(scheme, columns, message):
    q = jq.quantize(normal(2, columns), scheme)
    specs = jax.tree.map(lambda leaf: P(None, "i") if leaf is q.data else P(), q)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(on_each_shard(jq.dequantize, in_specs=(specs,)), q)


@either_mode
@every_operation
@pytest.mark.sampled
def test_sharded_operands(name, mode):
    def both(*arguments):
        return OPERATIONS[name](*arguments), gradient(name)(*arguments)

    # An explicit sum over shards needs `out_sharding`, which has a test of its own.
    columns = None if name in PRODUCTS and mode == AxisType.Explicit else "j"
    specs = P("i", columns), P("i"), P()
    values, gradients = run_without_gathering(both, mesh_of(mode, i=2, j=2), example(), specs)
    assert_result(name, values, expected(name, *example()))
    assert_close_tree(gradients, expected(name, *example(), of_gradient=True))


@either_mode
@pytest.mark.parametrize("name", ["quantize", "dequantize", "matmul", "integer_matmul"])
@pytest.mark.sampled
def test_vmap_over_a_sharded_axis(name, mode):
    mapped = jax.vmap(OPERATIONS[name], (0, 0, None))
    specs = P("i"), P("i"), P()
    actual = run_without_gathering(mapped, mesh_of(mode, i=4), (X, SCALES, KEYS[0]), specs)
    assert_result(name, actual, mapped(X, SCALES, KEYS[0]))


@either_mode
@pytest.mark.parametrize("scheme", [jq.Scheme("nf4", block_size=24, axis=0), jq.Scheme("uint2")])
@pytest.mark.sampled
def test_mse_search_and_round_trip_on_sharded_columns(scheme, mode):
    def round_trip(x):
        q = jq.quantize(x, scheme, jq.calibrate(x, scheme, "mse"))
        return jq.dequantize(jq.QArray.from_codes(q.codes, q.scheme, q.params).T)

    x = normal(40, 16)
    actual = run_without_gathering(round_trip, mesh_of(mode, i=4), [x], [P(None, "i")])
    assert_same_bits(actual, round_trip(x))


@either_mode
@pytest.mark.parametrize("spec", [P("i", None), P(None, "i")], ids=["inputs", "outputs"])
def test_sharded_weights(spec, mode):
    x, q = normal(3, 128), jq.quantize(normal(128, 16), jq.Scheme("int4", axis=0, block_size=32))
    out_sharding = P(None, spec[1]) if mode == AxisType.Explicit else None

    def product(x, q):
        return jq.dot_general(x, q, (((1,), (0,)), ((), ())), out_sharding=out_sharding)

    actual = run_without_gathering(product, mesh_of(mode, i=4), (x, q), (P(None, spec[0]), spec))
    assert_close_tree(actual, x @ np.asarray(jq.dequantize(q)))


@either_mode
def test_integer_sums_of_sharded_rows(mode):
    def sums(x, scale):
        weights = jq.quantize(X[1], "uint4", 0.5, 7)
        return jq.matmul(jq.quantize(x, ROWS, scale, 1), weights.T, preferred_element_type="int32")

    actual = run_without_gathering(sums, mesh_of(mode, i=4), example()[:2], (P("i"), P("i")))
    assert_same_bits(actual, sums(*example()[:2]))


def test_results_keep_an_explicit_sharding_outside_jit():
    sharding = NamedSharding(mesh_of(AxisType.Explicit, i=2, j=2), P("i", "j"))
    q = jq.quantize(jax.device_put(X[0], sharding), "mxfp4")
    results = q.data, q.scale, q.codes, jq.dequantize(q), jq.cast(q, "int8")
    assert [jax.typeof(result).sharding.spec for result in results] == [sharding.spec] * 5
    assert_same_tree(q, jq.quantize(X[0], "mxfp4"))


@either_mode
def test_rows_of_a_table_whose_columns_are_sharded(mode):
    q, rows = jq.quantize(normal(6, 128), "mxfp4"), np.array([[5, 0], [2, 2]])
    actual = run_without_gathering(
        lambda q, rows: jq.dequantize(q[rows]), mesh_of(mode, i=4), (q, rows), (P(None, "i"), P())
    )
    assert_same_bits(actual, np.asarray(jq.dequantize(q))[rows])


@pytest.mark.parametrize("specs", [(P(), P("i")), (P("i"), P()), (P("j"), P("i"))], ids=str)
def test_explicitly_sharded_rows_and_indices(specs):
    q, rows = jq.quantize(normal(6, 64), "mxfp4"), np.array([[5, 0], [2, 2]])
    expected = np.asarray(jq.dequantize(q))[rows]
    with jax.set_mesh(mesh_of(AxisType.Explicit, i=2, j=2)):
        q, rows = jax.device_put((q, rows), specs)
        assert_same_bits(jq.dequantize(q[rows]), expected)


@pytest.mark.parametrize("split", [("i", None), (None, "j"), ("i", "j")], ids=str)
@pytest.mark.sampled
def test_explicit_products_and_their_gradients_stay_fused(split, either_backend):
    def both(x, q):
        return x @ q, jax.grad(lambda x: jnp.sin(x @ q).sum())(x), jq.quantize(x, ROWS) @ q

    x, q = normal(4, 64), jq.quantize(normal(64, 16), jq.Scheme("int4", axis=0, block_size=32))
    mesh, specs = mesh_of(AxisType.Explicit, i=2, j=2), (P(split[0]), P(None, split[1]))
    actual = run_without_gathering(both, mesh, (x, q), specs)
    assert jax.typeof(actual[0]).sharding.spec == P(*split)
    assert_close_tree(actual, both(x, q))


def test_parameters_follow_an_explicitly_sharded_array():
    def uses(x, bias):
        stack = jq.quantize(x, jq.Scheme("int8", axis=1, batch_dims=1), np.arange(1, 9) / 8)
        bolt = jq.compat.bolt_dequantize(stack.codes, 4.0, np.float32([1, 2, 3, 4]))
        return jq.dequantize(stack, bias=bias), bolt

    arguments, specs = (normal(4, 2, 8), normal(8)), (P("i", None, "j"), P("j"))
    actual = run_without_gathering(uses, mesh_of(AxisType.Explicit, i=2, j=2), arguments, specs)
    assert_same_tree(actual, uses(*arguments))


@pytest.mark.parametrize(("scheme", "columns"), [("mxfp8", 96), ("int4", 6)])
def test_an_explicit_shard_that_cuts_a_block_or_a_byte_is_an_error(scheme, columns):
    with jax.set_mesh(mesh_of(AxisType.Explicit, i=2)):
        x = jax.device_put(normal(2, columns), P(None, "i"))
        with pytest.raises(ValueError, match=r"sharded 2 ways.*whole blocks and whole bytes"):
            jq.quantize(x, scheme)


@pytest.mark.parametrize("name", ["cast", "dequantize", "fake_quantize", "matmul"])
def test_reduced_operands(name):
    x, scale, key = example()
    with jax.set_mesh(mesh_of(AxisType.Explicit, i=2)):
        operands = [jax.reshard(a, P(None, None, reduced={"i"})) for a in (x, scale)]
        values = jax.jit(OPERATIONS[name])(*operands, key)
        gradients = jax.jit(gradient(name))(*operands, key)
        assert jax.typeof(gradients[0]).sharding.spec.unreduced == {"i"}
        gradients = jax.reshard(gradients, P())
    assert_result(name, values, expected(name, *example()))
    assert_close_tree(gradients, expected(name, *example(), of_gradient=True))


def test_a_reduced_qarray():
    def uses(x, q):
        return x @ q.T, jq.dequantize(q), q.codes, jq.dequantize(q[1:3]), jq.cast(q, "int8")

    x, q = normal(4, 64), jq.quantize(X[0], "mxfp4")
    with jax.set_mesh(mesh_of(AxisType.Explicit, i=2)):
        actual = uses(jax.reshard(x, P("i")), jax.reshard(q, P(None, None, reduced={"i"})))
    assert_close_tree(actual, uses(x, q))


def test_a_reduced_operand_of_shard_map():
    def one(x, w):
        return x @ jq.fake_quantize(w, ROWS).T

    x, w = normal(4, 64), X[0]
    with jax.set_mesh(mesh_of(AxisType.Explicit, i=2)):
        mapped = jax.shard_map(one, out_specs=P("i"))
        placed = jax.reshard(x, P("i")), jax.reshard(w, P(None, None, reduced={"i"}))
        d_w = jax.reshard(jax.jit(jax.grad(lambda *a: mapped(*a).sum(), 1))(*placed), P())
    assert_close_tree(d_w, jax.grad(lambda w: one(x, w).sum())(w))
