"""`quantized` runs the products that share an input as one call, with the bits of several."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from matches import assert_same, random

import jaxquant as jq
from jaxquant._backends.cpu.handlers import target
from jaxquant._interpret.patterns import siblings

pytestmark = pytest.mark.usefixtures("on_the_fastest_kernel")

K = 256
(X,) = random((2, K))


def weights(schemes="q4_0 q4_0 q4_0"):
    floats = random(*[(n, K) for n in (24, 8, 16, 8, 8)])
    return [
        w if scheme == "float" else jq.quantize(w, scheme)
        for w, scheme in zip(floats, schemes.split(), strict=False)
    ]


def layers(ws, x):
    return [jnp.tanh(x @ w.T) for w in ws]


def products_by_call(compiled):
    calls = re.findall(r"= (.*) custom-call\(.*jaxquant_(?:integer_)?matmul", compiled.as_text())
    return sorted(types.count("[") for types in calls)


@pytest.fixture
def check(monkeypatch):
    def check(fn, *args, calls, transform=lambda fn: fn, activations="int8"):
        def compiled():
            return (
                jax.jit(transform(jq.quantized(fn, activations=activations))).lower(*args).compile()
            )

        jointly = compiled()
        assert products_by_call(jointly) == calls
        monkeypatch.setattr(siblings.Fused, "joint_key", lambda *_: None)
        apart = compiled()
        assert set(products_by_call(apart)) == {1}
        jax.tree.map(assert_same_bits, jointly(*args), apart(*args))
        return jointly(*args)

    return check


@pytest.mark.sampled
@pytest.mark.parametrize("activations", [None, "int8", "int4"])
@pytest.mark.parametrize(
    ("schemes", "calls"),
    [("q4_0 q4_0 q4_0", [3]), ("q4_k q6_k float q4_k", [1, 2]), ("q8_0 " * 5, [1, 4])],
)
def test_weights_of_one_format_are_one_call(check, schemes, calls, activations):
    check(layers, weights(schemes), X, calls=calls, activations=activations)


def chained(ws, x):
    y = x @ ws[0].T
    return (x + y.sum()) @ ws[1].T, x @ ws[2].T, x @ (ws[2].T * y[0, 0])


MODELS = {
    "on the left": (lambda ws, x: [ws[0] @ x.T, x @ ws[1].T, jax.vmap(ws[2].dot)(x)], [1, 2]),
    "heads": (lambda ws, x: [jnp.einsum("bk,hdk->bhd", x, w.reshape(2, -1, K)) for w in ws], [3]),
    "cast for each": (lambda ws, x: [jnp.bfloat16(x) @ jnp.bfloat16(w).T for w in ws], [3]),
    "other inputs": (lambda ws, x: [x @ ws[0].T, (2 * x) @ ws[0].T, -x @ ws[1].T], [1, 1, 1]),
    "other axes": (lambda ws, x: [x @ ws[0].T, x.T @ ws[1][:2], x @ ws[2].T], [1, 2]),
    "chained": (chained, [1, 2]),
    "in a loop": (lambda ws, x: jax.lax.map(partial(layers, ws), x), [3]),
    "in remat": (jax.checkpoint(layers), [3]),
    "unused": (lambda ws, x: layers(ws, x)[1:], [2]),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", MODELS)
def test_however_it_is_written(check, name):
    fn, calls = MODELS[name]
    got = check(fn, weights(), X, calls=calls, activations=None)
    expected = jax.jit(fn)(jq.dequantize_tree(weights()), X)
    assert_same(got, expected, 0.3 if name == "cast for each" else 1e-3)


def gradient(fn, argnums=1):
    return jax.grad(lambda *args: sum(y.sum() for y in fn(*args)), argnums)


def by_first_scale(fn):
    def of_scale(scale, ws, x):
        return fn([jax.tree.unflatten(jax.tree.structure(ws[0]), (ws[0].data, scale)), *ws[1:]], x)

    return of_scale


TRANSFORMS = {
    "grad": (gradient, [1, 1, 1, 3]),
    "grad by one scale": (
        lambda fn: lambda ws, x: gradient(by_first_scale(fn), 0)(ws[0].scale, ws, x),
        [1],
    ),
    "vmap": (partial(jax.vmap, in_axes=(None, 0)), [3]),
    "vmap of one scale": (
        lambda fn: (
            lambda ws, x: jax.vmap(by_first_scale(fn), (0, None, None))(
                jnp.stack([ws[0].scale, -ws[0].scale]), ws, x
            )
        ),
        [1, 1, 1],
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_a_transform(check, name):
    transform, calls = TRANSFORMS[name]
    check(layers, weights(), X, calls=calls, transform=transform)


def test_it_can_be_transposed():
    def transposed(fn, ws):
        linear = partial(fn(lambda ws, x: [x @ w.T for w in ws]), ws)
        return jax.linear_transpose(linear, X)(random((2, 24), (2, 8), (2, 16)))

    got = jax.jit(partial(transposed, jq.quantized))(weights())
    assert_same(got, jax.jit(partial(transposed, jax.jit))(jq.dequantize_tree(weights())), 1e-4)


def test_the_layers_of_a_stack_are_not_copied_to_be_joined(check):
    def model(ws, x):
        return jax.lax.scan(lambda x, layer: (x, layers(layer, x)), x, ws)[1]

    stacks = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf[::-1]]), weights())
    got = check(model, stacks, X, calls=[1, 1, 1], activations=None)
    assert_same(got, jax.jit(model)(jq.dequantize_tree(stacks), X), 1e-4)


@pytest.mark.parametrize("export_kernels", [False, True])
def test_it_is_exported_for_any_number_of_rows(export_kernels):
    ws, rows = weights(), jax.export.symbolic_shape("n")
    checks = [jax.export.DisabledSafetyCheck.custom_call(target("matmul"))]
    with jq.use_backend("auto", export_kernels=export_kernels):
        run = jax.jit(partial(jq.quantized(layers), ws))
        exported = jax.export.export(run, disabled_checks=checks)(
            jax.ShapeDtypeStruct((*rows, K), X.dtype)
        )
    assert exported.mlir_module().count("@jaxquant_matmul") == export_kernels
    assert_same(exported.call(X), jq.quantized(layers)(ws, X), 1e-4)


def test_adapters_are_added_to_each(check):
    adapted = jq.add_adapters(weights(), 2, jax.random.key(0))
    adapted = jax.tree.map(lambda x: x + 0.01 if x.dtype == np.float32 else x, adapted)
    got = check(layers, adapted, X / 16, calls=[3], activations=None)
    assert_same(got, jax.jit(layers)(jq.merge_adapters(adapted), X / 16), 1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_sharded_outputs(kind):
    types = (jax.sharding.AxisType["Auto" if kind == "Auto" else "Explicit"],)
    mesh = jax.make_mesh((2,), ("n",), types, devices=jax.devices()[:2])
    specs = jq.partition_specs(weights(), [jax.P("n"), jax.P(), jax.P("n")])
    placed = jax.device_put(weights(), jax.tree.map(partial(jax.NamedSharding, mesh), specs))
    expected, fn = jax.jit(jq.quantized(layers))(weights(), X), jq.quantized(layers)
    if kind == "Manual":
        results = [jax.P(None, "n"), jax.P(), jax.P(None, "n")]
        fn = jax.shard_map(fn, in_specs=(specs, jax.P()), out_specs=results)
    with jax.set_mesh(mesh):
        compiled = jax.jit(fn).lower(placed, X).compile()
        assert "all-gather" not in compiled.as_text()
        assert_same(compiled(placed, X), expected)


def test_without_kernels_and_in_explain():
    with jq.use_backend("jax"):
        got = jax.jit(jq.quantized(layers))(weights(), X)
        records = jq.explain(layers, weights(), X).records
    assert_same(got, jax.jit(layers)(jq.dequantize_tree(weights()), X), 1e-4)
    assert [record["kernel"] for record in records] == ["matmul on jax"] * 3
