"""The three products of a layer, beside the same ones written out with `fake_quantize`."""

import pickle
from contextlib import nullcontext
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import assert_close, floats, temporary_bytes

import jaxquant as jq
from jaxquant import Recipe, Scheme

KEY = jax.random.key(0)
E4M3, ROWS = "float8_e4m3fn", Scheme("int8", axis=0)
MXFP4, MXFP8 = (Scheme(name, scale_rule="ceil") for name in ("mxfp4", "mxfp8"))
NVFP4 = Scheme("nvfp4", scale_rule="search")
# Each preset's schemes for the weights, the activations and the gradients.
PUBLISHED = {
    "int8": (ROWS, ROWS, ROWS),
    "fp8": (Scheme(E4M3), Scheme(E4M3), Scheme("float8_e5m2")),
    "fp8_block": (Scheme(E4M3, block_size=(128, 128)), *[Scheme(E4M3, block_size=128)] * 2),
    "mxfp8": (MXFP8, MXFP8, MXFP8),
    "mxfp4": (Scheme("mxfp4", block_size=(32, 32), scale_rule="ceil"), MXFP4, MXFP4),
    "nvfp4": (NVFP4, NVFP4, Scheme("nvfp4")),
}


def snapped(x, scheme, **options):
    return x if scheme is None else jq.fake_quantize(x, scheme, **options)


def times(a, a_scheme, b, b_scheme):
    return snapped(a, a_scheme) @ snapped(b, b_scheme).T


def written_out(x, w, dy, weights, activations, gradients):
    return (
        times(x, activations, w.T, weights),
        times(dy, gradients, w, weights),
        times(x.T, activations, dy.T, gradients),
    )


def three(layer, recipe, x, w, dy, **options):
    """The result, and the gradients by the input and by the weight."""

    def run(x, w, dy):
        y, back = jax.vjp(lambda x, w: jq.fake_quantized(layer, recipe, **options)(w, x), x, w)
        return y, *back(dy)

    return jax.jit(run)(x, w, dy)


def dense(w, x):
    return x @ w


# No side is a whole number of blocks.
X, W, DY = floats(136, 150), floats(150, 40), floats(136, 40)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_has_its_published_schemes(name):
    recipe = Recipe.preset(name, rounding=None, hadamard=None)
    assert_close(three(dense, recipe, X, W, DY), written_out(X, W, DY, *PUBLISHED[name]))


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["int8", "int4", "mxfp4", "mxfp8", "nvfp4", "nf4", E4M3])
def test_a_name_deploys_as_it_trained(name):
    x, w = floats(8, 128), floats(128, 16)
    small = jq.quantize_model(dense, w, x, weights=name)
    assert_close(jq.fake_quantized(dense, Recipe(name))(w, x), jq.quantized(dense)(small, x))


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["int8", "int4", "mxfp4", "mxfp8", "nvfp4", E4M3])
def test_a_name_for_activations_deploys_as_it_trained(name):
    x, small = floats(8, 128), jq.quantize_model(dense, floats(128, 16), floats(8, 128))
    trained = jq.fake_quantized(dense, Recipe(activations=name))(jq.dequantize(small), x)
    assert_close(trained, jq.quantized(dense, activations=name)(small, x))


@pytest.mark.sampled
@pytest.mark.parametrize("channels", [16, 64])
def test_int8_pixels_deploy_as_they_trained(channels):
    x = floats(4, channels)
    small = jq.quantize_model(convolved, floats(channels, 8), x)
    trained = jq.fake_quantized(convolved, Recipe(activations="int8"))(jq.dequantize(small), x)
    assert_close(trained, jq.quantized(convolved, activations="int8")(small, x))


# With the shapes of the weight and of the input, and what `quantize_model` has to say.
UNUSUAL = {
    "heads": (partial(jnp.einsum, "hdo,bhd->bo"), (2, 64, 8), (4, 2, 64), None),
    "heads that cut blocks": (partial(jnp.einsum, "hdo,bhd->bo"), (4, 80, 8), (4, 4, 80), "'w'"),
    "few inputs": (dense, (6, 64), (4, 6), "'w'"),
    "tied": (lambda w, x: (x @ w.T) + 0 * w[x.argmax(1)].sum(), (48, 64), (4, 64), "'w': int8"),
    "filters": (lambda w, x: lax.conv(x, w, (1, 1), "SAME"), (8, 32, 3, 3), (1, 32, 4, 4), None),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_weight_deploys_as_it_trained(name):
    layer, w_shape, x_shape, warning = UNUSUAL[name]
    params, x = {"w": jnp.asarray(floats(*w_shape))}, floats(*x_shape)

    def model(params, x):
        return layer(params["w"], x)

    with pytest.warns(UserWarning, match=warning) if warning else nullcontext():
        small = jq.quantize_model(model, params, x, weights="int4")
    with pytest.warns(UserWarning, match=warning) if warning else nullcontext():
        trained = jax.jit(jq.fake_quantized(model, Recipe("int4")))(params, x)
    assert_close(trained, jq.quantized(model)(small, x))


def test_only_the_forward_pass_of_mxfp4_clips():
    expected = times(X, "mxfp4", W.T, "mxfp4"), *written_out(X, W, DY, *[MXFP4] * 3)[1:]
    assert_close(three(dense, Recipe(*["mxfp4"] * 3), X, W, DY), expected)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["int4", "q8_0", "q4_k"])
def test_small_gradients_do_not_underflow_their_scales(name):
    x, w, dy, tiny = floats(8, 8), floats(8, 256), floats(8, 256), np.float32(2**-40)
    usual, small = (three(dense, Recipe(gradients=name), x, w, dy * s)[1] for s in (1, tiny))
    assert_close(small / tiny, usual)


def test_all_six_schemes_and_their_rounding():
    a, b, c = Scheme("int4", block_size=16), Scheme("uint8", axis=0), Scheme("q4_1")
    recipe = Recipe(
        "int8",
        forward=(a, None),
        input_gradient=(b, "nf4"),
        weight_gradient=(c, "int3"),
        rounding={"activations": "floor", "weight_gradient": (None, "ceil")},
    )
    expected = (
        snapped(X, a, rounding="floor") @ W,
        times(DY, b, W, "nf4"),
        snapped(X.T, c) @ snapped(DY.T, Scheme("int3", block_size=32), rounding="ceil").T,
    )
    assert_close(three(dense, recipe, X, W, DY), expected)


def test_the_hadamard_rotation_has_random_signs_and_turns_both_operands():
    signs = np.random.RandomState(0).choice([-1, 1], 16)
    turn = np.float32(reduce(np.kron, [[[1, 1], [1, -1]]] * 4) * signs / 4)
    # Whole numbers, whose rotation is exact in any order of summation.
    x, dy = np.round(X * 9), np.round(DY * 9)

    def turned(a):
        return (np.pad(a.T, [(0, 0), (0, 8)]).reshape(-1, 9, 16) @ turn.T).reshape(-1, 144)

    actual = three(dense, Recipe.preset("nvfp4", rounding=None), x, W, dy)
    plain = written_out(x, W, dy, *PUBLISHED["nvfp4"])
    assert_close(actual, (*plain[:2], times(turned(x), NVFP4, turned(dy), "nvfp4")))


def test_a_rotation_of_any_product_cancels():
    sizes = {"forward": 8, "input_gradient": 64, "weight_gradient": 16}
    actual = three(dense, Recipe("int16", "int16", "int16", hadamard=sizes), X, W, DY)
    assert_close(actual, (X @ W, DY @ W.T, X.T @ DY), 2e-4)


LAYOUTS = {
    "stored (out, in)": lambda w, x: x @ w.T.copy().T,
    "on the left": lambda w, x: (w.T @ x.T).T,
    "with heads": lambda w, x: jnp.einsum(
        "bthd,ohd->tob", x.reshape(2, -1, 3, 50), w.T.reshape(-1, 3, 50)
    ).transpose(2, 0, 1).reshape(-1, 40),
    "under vmap": lambda w, x: jax.vmap(lambda row: w.T @ row)(x),
    "after arithmetic": lambda w, x: x @ (w * 2 - w),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_follow_the_summed_axis_in_any_layout(layout):
    # `einsum` may order the summed axes as it likes, which changes no row's scale.
    name = "int8" if layout == "with heads" else "mxfp8"
    actual = three(LAYOUTS[layout], name, X, W, DY)
    assert_close(actual, written_out(X, W, DY, *PUBLISHED[name]))


FP4 = "float4_e2m1fn"


@pytest.mark.sampled
@pytest.mark.parametrize(
    "schemes",
    [
        PUBLISHED["fp8"],
        PUBLISHED["nvfp4"],
        (Scheme("nvfp4", block_size=(16, 16)), Scheme("nvfp4"), Scheme("nvfp4")),
        (Scheme(FP4), Scheme(FP4, axis=0), Scheme(FP4, axis=1)),
        (Scheme("uint4", block_size=8), Scheme("mxfp4", block_size=(2, 4)), Scheme("int8")),
        (Scheme("q4_k"), Scheme("nvfp4", divide_by_tensor_scale=True), Scheme("ternary")),
    ],
)
def test_each_expert_has_its_own_scales(schemes):
    x, w, dy = floats(2, 8, 32), floats(2, 32, 6) * np.float32([[[1]], [[1e4]]]), floats(2, 8, 6)
    actual = three(dense, Recipe(*schemes), x, w, dy)
    for i in range(2):
        expected = written_out(x[i], w[i], dy[i], *schemes)
        assert_close(tuple(a[i] for a in actual), expected)


def test_bfloat16_operands_are_multiplied_in_float32():
    x, w, dy = (jnp.asarray(a, jnp.bfloat16) for a in (X, W, DY))
    expected = written_out(*(a.astype(jnp.float32) for a in (x, w, dy)), *PUBLISHED["mxfp8"])
    expected = tuple(a.astype(jnp.bfloat16) for a in expected)
    assert_close(three(dense, "mxfp8", x, w, dy), expected, 2**-7)


def in_rows(x, rows, scheme):
    """`x`, quantized as a matrix that has these axes as its rows, and the others in order."""
    moved = jnp.moveaxis(x, rows, range(len(rows)))
    matrix = moved.reshape(np.prod(moved.shape[: len(rows)]), -1)
    return jnp.moveaxis(snapped(matrix, scheme).reshape(moved.shape), range(len(rows)), rows)


@pytest.mark.sampled
@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution(groups):
    def layer(w, x):
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), numbers, groups)

    x, w, dy = floats(2, 6, 5, 40), floats(3, 2, 40 // groups, 36), floats(2, 3, 5, 36)
    snap, pixels = partial(in_rows, scheme=MXFP4), (0, 1, 2)
    expected = (
        layer(snap(w, (3,)), snap(x, pixels)),
        jax.vjp(partial(layer, snap(w, (2,))), x)[1](snap(dy, pixels))[0],
        jax.vjp(lambda w: layer(w, snap(x, (3,))), w)[1](snap(dy, (3,)))[0],
    )
    assert_close(three(layer, Recipe(*[MXFP4] * 3, hadamard=16), x, w, dy), expected)


def test_a_ragged_product():
    def layer(w, x):
        return lax.ragged_dot(x, w, jnp.array([5, 0, 35], jnp.int32))

    x, w, dy = floats(40, 48), floats(3, 48, 34), floats(40, 34)
    snap = partial(in_rows, scheme=MXFP4)
    expected = (
        layer(snap(w, (0, 2)), snap(x, (0,))),
        jax.vjp(partial(layer, snap(w, (0, 1))), x)[1](snap(dy, (0,)))[0],
        jax.vjp(lambda w: layer(w, snap(x, (1,))), w)[1](snap(dy, (1,)))[0],
    )
    assert_close(three(layer, Recipe(*[MXFP4] * 3), x, w, dy), expected)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_no_gradient_is_lost_and_stochastic_rounding_is_unbiased(name):
    # The floor rule would clip 7.9 to 6, and the nearest e4m3 scale 6.3 to 6.
    dy = np.full((32, 32), 7.9 if name == "mxfp4" else 6.3, np.float32)
    dy[0, 0] = 2688
    w, x = np.eye(32, dtype=np.float32) * 4, np.ones((32, 32), np.float32)

    def gradient(key):
        return three(dense, name, x, w, dy, key=key)[1][1:]

    draws = jax.vmap(gradient)(jax.random.split(KEY, 16))
    assert len(np.unique(draws)) == 2
    assert float(draws.mean()) == pytest.approx(4 * dy[1, 1], rel=0.005)
    assert np.all(three(dense, name, x, np.full_like(w, 7.9), x, key=KEY)[2].sum(1) > 0)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_backward_pass_keeps_codes_alone(name):
    x, w = (
        jax.ShapeDtypeStruct((512, 256), np.float32),
        jax.ShapeDtypeStruct((256, 256), np.float32),
    )
    kept = jax.eval_shape(lambda *a: jax.vjp(jq.fake_quantized(dense, name, key=KEY), *a)[1], w, x)
    arrays = [leaf for leaf in jax.tree.leaves(kept) if leaf.ndim > 1]
    share = sum(a.size * a.dtype.itemsize for a in arrays) / (4 * (x.size + w.size))
    assert share < (0.15 if "fp4" in name else 0.26)


def test_xla_keeps_no_float_copy_of_them():
    def chain(weights, x):
        return jnp.sum(reduce(jnp.matmul, weights, x) ** 2)

    arguments = [floats(32, 32)] * 16, floats(2048, 32)
    low, full = (
        temporary_bytes(jax.grad(f), *arguments) for f in (jq.fake_quantized(chain, "fp8"), chain)
    )
    assert low < full / 2


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["int8", "fp8", "nvfp4"])
def test_an_overflow_shows(name):
    x, w, dy = floats(4, 16), floats(16, 4), floats(4, 4)
    dy[1, 2] = np.inf
    y, dx, dw = three(dense, name, x, w, dy, key=KEY)
    assert np.isfinite(y).all() and np.isnan(dx[1]).all() and np.isnan(dw[:, 2]).all()
    x[0, 0] = np.nan
    y, _, dw = three(dense, name, x, w, floats(4, 4), key=KEY)
    assert np.isnan(y[0]).all() and np.isnan(dw[0]).all()


def convolved(w, x):
    return lax.conv(x[..., None], w.T[..., None], (1,), "SAME")[..., 0]


def in_groups(w, x):
    return lax.ragged_dot(x, w[None], jnp.array([len(x)], jnp.int32))


@pytest.mark.sampled
@pytest.mark.parametrize("layer", [dense, convolved, in_groups])
@pytest.mark.parametrize("name", ["uint4", "nf4", "q4_1", "mxfp4", None])
def test_any_operand_that_is_not_finite_shows_in_its_products(layer, name):
    scheme = name and Scheme(name)
    run = jax.jit(partial(three, layer, Recipe(scheme, scheme, scheme or "int8")))
    for spoiled, products in enumerate([(0, 2), (0, 1), (1, 2)]):
        for value in np.nan, -np.inf:
            operands = floats(4, 32), floats(32, 4), floats(4, 4)
            operands[spoiled][1, 2] = value
            results = run(*operands)
            assert all(np.isnan(results[i]).all() for i in products)


def test_a_recipe_is_a_value():
    rounding = {"gradients": "stochastic"}
    recipe = Recipe(MXFP8, MXFP8, MXFP8, rounding=rounding, rules={"head": "fp8"})
    rounding.clear()
    same = Recipe.preset("mxfp8", rounding={"gradients": "stochastic"}, rules={"head": "fp8"})
    assert len({recipe, same, pickle.loads(pickle.dumps(recipe)), Recipe.preset("mxfp8")}) == 2
    assert eval(repr(recipe)) == recipe


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "fp8"}, "`weights` must be None or a scheme"),
        ({"gradients": Scheme("int8", axis=2)}, "`gradients` must be None or a scheme"),
        ({"weights": Scheme("int8", batch_dims=1)}, "`batch_dims`"),
        ({"forward": "int8"}, "`forward` must be a pair"),
        ({"rounding": "stochastic"}, "`rounding` must be a dict"),
        ({"rounding": {"gradient": "floor"}}, "the key 'gradient'"),
        ({"rounding": {"gradients": "random"}}, "`rounding` must be one of"),
        ({"weights": "nf4", "rounding": {"weights": "floor"}}, "codebook"),
        ({"hadamard": 24}, "power of two"),
        ({"hadamard": True}, "must be an integer"),
        ({"rules": ["head"]}, "`rules` must be a dict"),
        ({"rules": {"head": "int4"}}, "`recipe` must be one of"),
        ({"rules": {"a": {"b": "fp8"}}}, "no rules of its own"),
    ],
)
def test_a_bad_recipe_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Recipe(**options)
