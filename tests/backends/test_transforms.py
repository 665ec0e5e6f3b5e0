"""Every operation gives the same result under each of JAX's transformations."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from operations import (
    KEYS,
    OPERATIONS,
    ROWS,
    SCALES,
    WITHOUT_DERIVATIVE,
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
    stack,
)

import jaxquant as jq


@every_operation
def test_eagerly(name, either_backend):
    assert_result(name, OPERATIONS[name](*example()), expected(name, *example()))


@every_operation
@pytest.mark.sampled
def test_with_jit_disabled(name):
    with jax.disable_jit():
        actual = OPERATIONS[name](*example())
    assert_result(name, actual, expected(name, *example()))


@every_operation
def test_nested_vmap_over_inner_axes_parameters_and_keys(name, either_backend):
    mapped = jax.vmap(OPERATIONS[name], (None, None, 0))
    mapped = jax.vmap(jax.vmap(mapped, (None, 2, None)), (1, None, None))
    actual = jax.jit(mapped)(X[:2].swapaxes(0, 1), np.moveaxis(SCALES[:3], 0, 2), KEYS[:2])
    wanted = stack(
        [
            stack([stack([expected(name, x, s, k) for k in KEYS[:2]]) for s in SCALES[:3]])
            for x in X[:2]
        ]
    )
    assert_result(name, actual, wanted)


@pytest.mark.parametrize("name", WITHOUT_DERIVATIVE)
def test_a_result_without_a_derivative_is_a_constant(name):
    x, scale, key = example()
    leaves = jax.device_get(jax.tree.leaves(expected(name, x, scale, key)))
    total = sum(np.sum(leaf.astype(np.float64) * normal(*leaf.shape)) for leaf in leaves)
    wanted = np.float32(total) * normal(*x.shape), np.zeros_like(scale)
    assert_close_tree(expected(name, x, scale, key, of_gradient=True), wanted)


@every_operation
def test_gradient_through_scan_and_remat(name, either_backend):
    def total(xs, scales):
        step = jax.remat(lambda total, arguments: (total + loss(name)(*arguments), None))
        return jax.lax.scan(step, 0.0, (xs, scales, KEYS))[0]

    actual = jax.jit(jax.grad(total, (0, 1)))(X, SCALES)
    assert_close_tree(actual, expected(name, of_gradient=True))


@pytest.mark.parametrize("name", ["cast", "dequantize", "fake_quantize", "matmul", "dot_general"])
def test_gradient_for_each_example(name, either_backend):
    actual = jax.jit(jax.vmap(gradient(name)))(X, SCALES, KEYS)
    assert_close_tree(actual, expected(name, of_gradient=True))


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {"quantize_gradient", "cast"}))
@pytest.mark.sampled
def test_forward_mode_agrees_with_reverse_mode(name):
    x, scale, key = example()
    tangents = normal(*x.shape, seed=1), normal(*scale.shape, seed=1)
    forward = jax.jit(lambda *primals: jax.jvp(lambda *a: loss(name)(*a, key), primals, tangents))
    reverse = expected(name, x, scale, key, of_gradient=True)
    wanted = sum(np.vdot(*pair) for pair in zip(reverse, tangents, strict=True))
    np.testing.assert_allclose(forward(x, scale)[1], wanted, rtol=1e-4)


@every_operation
@pytest.mark.sampled
def test_x64_changes_nothing(name):
    with jax.enable_x64():
        actual = jax.jit(OPERATIONS[name])(*example())
    assert_result(name, actual, expected(name, *example()))


@every_operation
@pytest.mark.sampled
def test_export_is_plain_stablehlo(name):
    exported = jax.export.export(
        jax.jit(lambda *a: jax.tree.leaves((OPERATIONS[name](*a), gradient(name)(*a)))),
        platforms=("cpu", "cuda", "tpu"),
    )(*example())
    text = exported.mlir_module()
    assert "custom_call" not in text
    assert "callback" not in text
    assert "f64" not in text


@pytest.mark.parametrize("name", ["quantize", "fake_quantize"])
def test_an_exported_program_runs(name):
    exported = jax.export.export(jax.jit(lambda *a: jax.tree.leaves(OPERATIONS[name](*a))))
    actual = exported(*example()).call(*example())
    assert_same_tree(actual, jax.tree.leaves(expected(name, *example())))


def test_an_exported_program_with_our_pytrees_is_serialized():
    def step(q, params, seen):
        x = jq.dequantize(q).T
        return jq.quantize(x, ROWS, params), seen.update(x)

    x = X[0]
    q = jq.quantize(x[:, :41], jq.Scheme(jq.Codebook([-1, 0, 2]), block_size=8)).T
    arguments = q, jq.calibrate(x, ROWS), jq.RunningRange.start(ROWS, (len(x), 41))
    stored = jax.export.export(jax.jit(step))(*arguments).serialize()
    assert_same_tree(jax.export.deserialize(stored).call(*arguments), step(*arguments))


def test_an_exported_integer_product_with_a_symbolic_batch():
    def layer(x):
        return jq.quantize(x, ROWS) @ jq.quantize(X[1], ROWS).T

    shape = jax.export.symbolic_shape(f"batch, {X.shape[-1]}")
    exported = jax.export.export(jax.jit(layer))(jax.ShapeDtypeStruct(shape, X.dtype))
    assert_close_tree(exported.call(X[0, :3]), layer(X[0, :3]))


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("scheme", ["int4", "float6_e3m2fn"])
def test_packed_scalars_under_vmap(scheme, calibrated, either_backend):
    def one(x, key):
        scale = None if calibrated else 0.5
        q = jq.quantize(x, scheme, scale, rounding="stochastic", key=key)
        return q, q.codes, jq.dequantize(q, bias=x)

    xs = X[:3, 0, 0]
    actual = jax.vmap(one)(xs, KEYS[:3])
    assert_same_tree(actual, stack(list(map(one, xs, KEYS))))
    assert actual[0].shape == (3,)
    assert_same_bits(actual[0][1:].codes, actual[1][1:])


@pytest.mark.parametrize(
    ("format", "groups", "scale"),
    [
        ("int4", {"axis": 0, "block_size": 3}, None),
        ("nvfp4", {}, None),
        ("uint8", {}, None),
        ("int8", {}, 0.1),
        ("int4", {"axis": 1}, np.abs(normal(64))),
    ],
)
def test_batch_dims_stacks_layers_for_scan(format, groups, scale):
    stacked = jq.quantize(X, jq.Scheme(format, batch_dims=1, **groups), scale)
    layers = [jq.quantize(x, jq.Scheme(format, **groups), scale) for x in X]
    assert_same_tree(stacked, stack(layers))

    def layer(h, q):
        return h @ q @ q.T / 100

    h = wanted = normal(2, 8)
    for q in layers:
        wanted = layer(wanted, q)
    assert_close_tree(jax.lax.scan(lambda h, q: (layer(h, q), None), h, stacked)[0], wanted)


def test_a_qarray_is_a_loop_carry_whatever_its_scale_was():
    def run(scale):
        first = jq.quantize(X[0], "int8", scale)
        assert not jax.typeof(first.scale).weak_type
        return jax.lax.fori_loop(0, 2, lambda _, q: jq.quantize(q, "int8", 2 * q.scale), first)

    assert jax.jit(run)(0.25).scale.item() == 1


@pytest.mark.parametrize(
    ("implementation", "partitionable"), [("rbg", True), ("threefry2x32", False)]
)
def test_other_generators_give_their_own_bits(implementation, partitionable, either_backend):
    key = jax.random.key(3, impl=implementation)
    with jax.threefry_partitionable(partitionable):
        actual = jq.cast(np.full((3, 11), 0.5), "int8", rounding="stochastic", key=key)
        bits = jax.random.bits(key, (3, 11), jnp.uint32)
    assert_same_bits(actual, (np.asarray(bits) >> 31).astype(np.int8))


def test_typed_and_raw_keys_agree():
    typed = jax.random.wrap_key_data(KEYS[0])
    assert_same_tree(
        OPERATIONS["quantize"](X[0], SCALES[0], typed), expected("quantize", *example())
    )


def test_new_parameters_and_keys_do_not_trace_again():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def forward(x, scale, zero_point, key):
        return jq.quantize(x, ROWS, scale, zero_point, rounding="stochastic", key=key)

    @jax.jit
    @chex.assert_max_traces(n=1)
    def back(q):
        return jq.dequantize(q)

    chex.clear_trace_counter()
    results = [back(forward(X[0], SCALES[i], i, KEYS[i])) for i in range(3)]
    assert not any(np.array_equal(*pair) for pair in itertools.combinations(results, 2))


def test_new_host_parameters_do_not_compile_again(caplog):
    def run(scale, zero_point):
        jq.dequantize(jq.quantize(X[0, :7], jq.Scheme("uint8"), scale, zero_point), bias=scale)
        jq.fake_quantize(X[0, :7], "uint8", scale, zero_point)

    with jax.log_compiles():
        run(0.5, 1)
        assert "Compiling" in caplog.text
        caplog.clear()
        run(0.25, 2)
    assert "Compiling" not in caplog.text


class TestChexVariants(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_quantize(self):
        actual = self.variant(lambda *a: OPERATIONS["quantize"](*a))(*example())
        assert_same_tree(actual, expected("quantize", *example()))

    @chex.variants(with_pmap=True)
    def test_fake_quantize_under_pmap(self):
        actual = self.variant(OPERATIONS["fake_quantize"])(*example())
        assert_same_tree(actual, expected("fake_quantize", *example()))
