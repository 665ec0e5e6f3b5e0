"""`ragged_dot`, and products in which each input picks its matrix, against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from products import assert_within, handlers_in, quickly, temporary_bytes, values_of

import jaxquant as jq
from jaxquant import Scheme
from jaxquant._backends.choice import use_build
from jaxquant._ops.products.activations import Activations, check_activations
from jaxquant._ops.products.contract import Contraction
from jaxquant._ops.products.contraction import Axes
from jaxquant._ops.products.gathered import contract_gathered

FLOAT32 = np.dtype(np.float32)
BLOCKS = Scheme("int4", block_size=32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def quantized(array, scheme):
    return quickly(lambda array: jq.quantize(array, scheme), array)


def experts(count=4, k=64, n=24):
    """(count, k, n), stored with K last."""
    return quantized(normal(count, n, k), BLOCKS).mT


def check(y, subscripts, x, w):
    x, w = np.float64(x), np.float64(w)
    size = np.einsum(subscripts, np.abs(x), np.abs(w))
    assert_within(np.asarray(y), np.einsum(subscripts, x, w), size, x.shape[-1])


def check_ragged(y, x, q, sizes):
    x, w = values_of(x), values_of(q)
    with_zeros = np.concatenate([w.repeat(sizes, 0), np.zeros((len(x), *w.shape[1:]))])
    check(y, "mk,mkn->mn", x, with_zeros[: len(x)])


def picked(x, q, picks, activations=None):
    """Each row of `x` meets the matrices in its row of `picks`."""
    how = Contraction(Axes((0,), (), (1,)), Axes((0,), (2,), (1,)), FLOAT32, "highest")
    return contract_gathered(x, q, picks, how, check_activations(activations), False)[0]


@pytest.mark.parametrize("seed", range(64))
def test_any_stack(jax_or_build, seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    count, m, k, n = one_of(1, 2, 5), one_of(1, 3, 9, 40), one_of(5, 64, 200), one_of(1, 16, 75)
    order = one_of((0, 1, 2), (0, 1, 2), (0, 2, 1), (0, 2, 1), tuple(rng.permutation(3)))
    stacking, summed, free = places = np.argsort(order).tolist()
    scheme = one_of(
        Scheme(one_of("int8", "uint4")),
        Scheme(one_of("int8", "uint8", "float8_e4m3fn"), axis=one_of(stacking, free)),
        Scheme(one_of("int4", "uint4", "nf4", "int6"), axis=summed, block_size=32),
        Scheme("int8", block_size=(2, 16, 16)),
    )
    rule = one_of(
        None, None, Scheme("int8", block_size=32), Scheme("uint8", axis=0), Scheme("uint8")
    )
    x = normal(m, k).astype(one_of(np.float32, np.float32, jnp.bfloat16))
    q = quantized(normal(count, k, n).transpose(order), scheme).transpose(places)
    codes = quantized(x, rule) if rule else x
    sizes = rng.multinomial(one_of(m, m, m // 2, m + 2), rng.dirichlet([0.5] * count))
    picks = rng.integers(count, size=(m, one_of(1, 2)), dtype=np.int32)

    def both(x, q, sizes, picks):
        return jq.ragged_dot(x, q, sizes, activations=rule), picked(x, q, picks, rule)

    with (jq.use_backend if jax_or_build == "jax" else use_build)(jax_or_build):
        ragged, gathered = jax.jit(both)(one_of(x, codes), q, sizes, picks)
    check_ragged(ragged, codes, q, sizes)
    check(gathered, "mk,mjkn->mjn", values_of(codes), values_of(q)[picks])


def test_one_input_for_all_picks_and_several_free_axes(either_backend):
    x, q = normal(3, 64), quantized(normal(4, 2, 5, 64), BLOCKS)
    picks = np.int32([3, 0, 3])
    how = Contraction(Axes((), (0,), (1,)), Axes((0,), (1, 2), (3,)), FLOAT32, "highest")
    y, _ = contract_gathered(x, q, picks, how, Activations(), False)
    check(y, "mk,jhdk->jmhd", x, values_of(q)[picks])


def test_the_bare_name_means_blocks_of_32(either_backend):
    x, q, sizes = normal(9, 64), experts(), [1, 0, 6, 2]
    codes = quantized(x, Scheme("int8", block_size=32, convention="torch"))
    check_ragged(jq.ragged_dot(x, q, sizes, activations="int8"), codes, q, sizes)


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [((0, 8, 3), [0, 0]), ((3, 0, 3), [1, 2]), ((3, 8, 0), [1, 2]), ((3, 8, 3), [0, 0])],
    ids=str,
)
def test_empty_arrays_and_groups(either_backend, shape, sizes):
    m, k, n = shape
    x, q = normal(m, k), quantized(normal(len(sizes), k, n), Scheme("int8", axis=0))
    check_ragged(jq.ragged_dot(x, q, sizes), x, q, sizes)


def test_matrices_that_none_picks_do_not_matter(either_backend):
    scale = jnp.array([np.nan, 0.5, np.inf, 2]).reshape(4, 1, 1)
    q = jq.QArray.from_codes(np.ones((4, 8, 1), np.int8), Scheme("int8", axis=0), scale)
    y = jq.ragged_dot(np.ones((6, 8), np.float32), q, [0, 2, 0, 3])
    assert y.ravel().tolist() == [4, 4, 16, 16, 16, 0]


@pytest.mark.parametrize("activations", [None, "int8"])
def test_no_matrix_is_copied(on_the_fastest_kernel, activations):
    x, q = normal(2, 256), experts(4, 256, 256)
    for function, choice in (jq.ragged_dot, [1, 0, 1, 0]), (picked, [[3, 1], [0, 1]]):
        arguments = partial(function, activations=activations), x, q, np.int32(choice)
        assert handlers_in(*arguments) == ["integer_matmul" if activations else "matmul"]
        assert temporary_bytes(*arguments) < q.data[0].nbytes / 2


@pytest.mark.parametrize(
    "axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, None, 0), (0, 0, 0)], ids=str
)
def test_vmap(either_backend, axes):
    arrays = normal(2, 6, 64), normal(2, 3, 10, 64), np.int32([[6, 0, 0], [1, 0, 4]])

    def function(x, w, sizes):
        return jq.ragged_dot(x, jq.quantize(w, BLOCKS).mT, sizes)

    given = [array if axis == 0 else array[1] for array, axis in zip(arrays, axes, strict=True)]
    x, w, sizes = (array[1] for array in arrays)
    check_ragged(jax.jit(jax.vmap(function, axes))(*given)[1], x, quantized(w, BLOCKS).mT, sizes)


@pytest.mark.parametrize("rows", [2, 7])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_gradients_by_the_input_and_the_scales(either_backend, rows, is_ragged):
    x, q = normal(rows, 64), experts().mT
    sizes, picks = np.int32([1, 0, rows - 2, 0]), np.arange(3, 3 + rows, dtype=np.int32) % 4

    def gradients(product):
        def loss(x, scale):
            y = product(x, jq.QArray.from_codes(q.codes, BLOCKS, scale).mT)
            return (y * normal(*y.shape)).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(x, q.scale)

    def fused(x, q):
        return jq.ragged_dot(x, q, sizes) if is_ragged else picked(x, q, picks)

    def in_floats(x, q):
        w = jq.dequantize(q)
        return lax.ragged_dot(x, w, sizes) if is_ragged else jnp.einsum("mk,mkn->mn", x, w[picks])

    for actual, expected in zip(gradients(fused), gradients(in_floats), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"group_sizes": [1, 2]}, ValueError, "must have the shapes"),
        ({"group_sizes": [1.0] * 4}, TypeError, "must hold integers"),
        ({"group_offset": np.int32([1])}, ValueError, "group_offset"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        jq.ragged_dot(normal(4, 64), experts(), **{"group_sizes": [1] * 4} | change)
