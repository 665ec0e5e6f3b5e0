"""Each rule gives what the function gives on the dequantized values, and keeps weights packed."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.interpreters import mlir
from models import assert_close, assert_runs_as_on_floats, floats, temporary_bytes

import jaxquant as jq
from jaxquant._interpret.interpreter import RULES, Interpreter, Rule
from jaxquant._types.qarray import with_activations

BLOCKS = jq.Scheme("int4", block_size=16)
ROWS = jq.Scheme("int8", axis=(0, 1), symmetric=False)
X = floats(3, 32)
W = jq.quantize(floats(32, 32), BLOCKS)
STACK = floats(4, 32, 32) / 4
PICKS = np.int32([[0, 3], [2, 2], [1, 0]])


def branch(w, x):
    return lax.cond(x[0, 0] > 0, lambda w: x @ w, lambda w: x @ w.T, w)


ON_A_MATRIX = {
    "right": lambda w, x: x @ w,
    "left": lambda w, x: w @ x.T,
    "vector": lambda w, x: jnp.dot(w, x[0]),
    "heads": lambda w, x: jnp.einsum("td,hkd->htk", x, w.reshape(4, 8, 32)),
    "summed heads": lambda w, x: jnp.tensordot(x.reshape(3, 2, 16), w.T.reshape(2, 16, 32), 2),
    "broadcast": lambda w, x: x[:, None] @ w[None],
    "repeated": lambda w, x: x[:, None] @ jnp.broadcast_to(w, (3, 32, 32)),
    "reversed": lambda w, x: x @ w[::-1].T,
    "split": lambda w, x: [x @ part.T for part in jnp.split(w, [8, 12])],
    "joined": lambda w, x: x @ jnp.concatenate([w, w[:4]]).T,
    "stacked": lambda w, x: x @ jnp.stack([w, w[::-1]]),
    "window": lambda w, x: x @ lax.dynamic_slice_in_dim(w, x.argmax(), 4).T,
    "marked": lambda w, x: x @ checkpoint_name(lax.stop_gradient(jnp.copy(w)), "w"),
    "barrier": lambda w, x: jnp.dot(*lax.optimization_barrier((x, w))),
    "placed": lambda w, x: x @ jax.device_put(w),
    "tied": lambda w, x: w[PICKS] @ w.T,
    "row": lambda w, x: w[x.argmax() % 32] + 1,
    "first row": lambda w, x: w[0][None] + x,
    "columns": lambda w, x: w[:, PICKS],
    "mapped rows": lambda w, x: jax.vmap(lambda i: w[i])(jnp.asarray(PICKS[0])),
    "missing rows": lambda w, x: jnp.take(w, np.int32([-1, 32, -33, 5]), axis=0),
    "filled rows": lambda w, x: jnp.take(w, np.int32([40, 5]), axis=0, fill_value=7),
    "clipped rows": lambda w, x: jnp.take(w, np.int32([40, -5]), axis=0, mode="clip"),
    "jit": lambda w, x: x @ jax.jit(jnp.transpose)(w),
    "remat": lambda w, x: jax.checkpoint(jnp.dot)(x, w),
    "cond": branch,
    "chosen by cond": lambda w, x: x @ lax.cond(x[0, 0] > 0, lambda: w, lambda: w[::-1]),
    "while": lambda w, x: lax.while_loop(lambda x: abs(x).max() < 99, lambda x: x @ w, x),
    "carried": lambda w, x: lax.fori_loop(0, 3, lambda _, c: (c[0] @ c[1], c[1][::-1]), (x, w))[0],
    "vmap": lambda w, x: jax.vmap(lambda x: w @ x)(x),
    "grad": lambda w, x: jax.grad(lambda x: jnp.tanh(x @ w / 8).sum())(x),
    "convolution": lambda w, x: lax.conv(x[..., None], w[..., None], [1], "SAME"),
}
ON_A_STACK = {
    "layer": lambda w, x: x @ w[2].T @ w[-1],
    "unstacked": lambda w, x: [x @ layer for layer in w],
    "indexed in a loop": lambda w, x: lax.fori_loop(0, 4, lambda i, x: x @ w[i], x),
    "scan": lambda w, x: lax.scan(lambda x, w: (x @ w.T, w @ x.T), x, w),
    "scan backwards": lambda w, x: lax.scan(lambda x, w: (x @ w, None), x, w, reverse=True),
    "scan of scans": lambda w, x: lax.scan(
        lambda x, w: lax.scan(lambda x, w: (x @ w, None), x, w), x, w.reshape(2, 2, 32, 32)
    ),
    "scan with heads": lambda w, x: lax.scan(
        lambda x, w: (x, jnp.einsum("td,hkd->thk", x, w.reshape(4, 8, 32))), x, w
    ),
    "scan with a lookup": lambda w, x: lax.scan(lambda x, w: (x + w[PICKS[:, 0]], None), x, w),
    "grad of scan": lambda w, x: jax.grad(
        lambda x: lax.scan(jax.checkpoint(lambda x, w: (jnp.sin(x @ w), None)), x, w)[0].sum()
    )(x),
    "all experts": lambda w, x: jnp.einsum("td,efd->tef", x, w),
    "experts": lambda w, x: jnp.einsum("td,tkfd->tkf", x, w[PICKS]),
    "experts on the left": lambda w, x: jnp.einsum("tkfd,td->tkf", w[PICKS], x),
    "experts summed": lambda w, x: jnp.einsum("tkd,tkfd->tf", jnp.stack([x, -x], 1), w[PICKS]),
    "experts for all": lambda w, x: jnp.einsum("td,fkd->tfk", x, w[PICKS[0]].swapaxes(0, 1)),
    "mapped experts": lambda w, x: jax.vmap(lambda i, x: w[i] @ x)(PICKS[:, 0], x),
    "missing experts": lambda w, x: x @ jnp.take(w, np.int32([1, 4]), axis=0),
    "missing, then cut": lambda w, x: x @ jnp.take(w, np.int32([1, 4]), axis=0)[:, :8].mT,
    "ragged": lambda w, x: lax.ragged_dot(x, w.mT, np.int32([1, 0, 2, 0])),
}


@pytest.mark.parametrize("name", ON_A_MATRIX)
def test_rules_on_a_matrix(name):
    assert_runs_as_on_floats(ON_A_MATRIX[name], W, X)


@pytest.mark.parametrize("scheme", [BLOCKS, ROWS], ids=["blocks", "rows"])
@pytest.mark.parametrize("name", ON_A_STACK)
def test_rules_on_a_stack(name, scheme):
    assert_runs_as_on_floats(ON_A_STACK[name], jq.quantize(STACK, scheme), X)


@pytest.mark.parametrize(
    "name", ["scan", "indexed in a loop", "layer", "experts", "mapped experts"]
)
def test_no_layer_is_copied_out_of_its_stack(name, on_the_fastest_kernel):
    stack = jax.eval_shape(lambda: jq.quantize(jnp.zeros((4, 512, 512)), ROWS))
    assert temporary_bytes(jq.quantized(ON_A_STACK[name]), stack, floats(3, 512)) < 512 * 512 / 2


MOVES = [
    lambda w, n: jnp.moveaxis(w, n % w.ndim, 0),
    lambda w, n: w.reshape(-1, w.shape[-1]),
    lambda w, n: w.reshape(w.shape[0], -1),
    lambda w, n: w.reshape(*w.shape[:-1], np.gcd(w.shape[-1], 2), -1),
    lambda w, n: jnp.expand_dims(w, n % (w.ndim + 1)),
    lambda w, n: jnp.flip(w, n % w.ndim),
    lambda w, n: w[..., n % w.shape[-1] :],
    lambda w, n: w[n % len(w)] if w.ndim > 1 else w,
    lambda w, n: lax.dynamic_index_in_dim(w, jnp.int32(n), n % w.ndim),
    lambda w, n: jnp.take(w, np.int32([0, n, -1]), n % w.ndim),
    lambda w, n: jnp.concatenate([w, w], n % w.ndim),
    lambda w, n: lax.scan(lambda _, row: (None, row.T), None, w)[1],
]


@settings(max_examples=25)
@given(
    st.sampled_from([BLOCKS, ROWS, "nvfp4", jq.Scheme("uint3", axis=1, block_size=4)]),
    st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 5)), min_size=1, max_size=4),
)
def test_any_chain_of_moves_keeps_the_values(scheme, moves):
    def fn(w):
        for move, n in moves:
            w = move(w, n)
        return w * 1, w @ floats(w.shape[-1], 2)

    assert_runs_as_on_floats(fn, jq.quantize(floats(3, 6, 32), scheme), strict=False)


DEQUANTIZED = {
    "`mul` needs its values": lambda w, x: x @ (w * 2),
    "cut its groups": lambda w, x: x @ jnp.concatenate([w, w, w], 1).reshape(-1, 24)[:32],
    "`add` needs its values": lambda w, x: w[:3] + x,
    "cast to int32": lambda w, x: w.astype(jnp.int32),
    "joined with a float": lambda w, x: jnp.concatenate([w, x]),
    "more than whole rows": lambda w, x: w[PICKS, PICKS],
    "replaces it": lambda w, x: lax.fori_loop(0, 2, lambda _, w: w @ w, w),
    "another kind of array": lambda w, x: lax.cond(x[0, 0] > 0, lambda: w, lambda: w @ w),
    "returned in another shape": lambda w, x: w.T,
    "a function is applied": lambda w, x: w.at[1].apply(jnp.negative),
}


@pytest.mark.parametrize("reason", DEQUANTIZED)
def test_without_a_rule_it_dequantizes_and_says_why(reason):
    assert_runs_as_on_floats(DEQUANTIZED[reason], W, X, strict=False)
    with pytest.raises(ValueError, match=f"(?s)`strict` is set.*{reason}"):
        jax.eval_shape(jq.quantized(DEQUANTIZED[reason], strict=True), W, X)


@pytest.mark.parametrize(
    ("parameters", "shape"),
    [
        ({"permutation": (1, 0), "negate": True}, (32, 32)),
        ({}, (32, 32)),
        ({"permutation": (1, 0)}, (1024,)),
    ],
    ids=["a new parameter", "a lost parameter", "another result"],
)
def test_a_primitive_that_has_changed_gets_floats(parameters, shape):
    def negated(w, **_):
        return -w.reshape(shape)

    changed = core.Primitive("transpose")
    changed.def_abstract_eval(lambda w, **_: jax.core.ShapedArray(shape, w.dtype))
    mlir.register_lowering(changed, mlir.lower_fun(negated, multiple_results=False))
    assert changed.name in RULES
    result = jax.jit(jq.quantized(lambda w: changed.bind(w, **parameters)))(W)
    assert_close(result, negated(jq.dequantize(W)), 0)


def test_an_error_in_a_rule_is_no_reason_to_dequantize(monkeypatch):
    def broken(site, w, *, permutation):
        raise ValueError("a bug")

    monkeypatch.setitem(RULES, "transpose", Rule(broken))
    with pytest.raises(ValueError, match="a bug"):
        jq.quantized(jnp.transpose)(W)


@pytest.mark.parametrize(
    "pick",
    [
        lambda w: w[..., 3] * 2,
        lambda w: w[..., PICKS[0]] * 2,
        lambda w: lax.map(jnp.negative, jnp.moveaxis(w, 2, 0)),
    ],
    ids=["slice", "gather", "scan"],
)
def test_picks_along_a_permuted_axis_dequantize(pick):
    permuted = jq.quantize(STACK, BLOCKS).permuted(np.roll(np.arange(32), 5))
    assert_runs_as_on_floats(pick, permuted, strict=False)


def test_weights_with_other_activations_are_joined_as_floats():
    def joined(a, b):
        return X @ jnp.concatenate([a, b]).T

    parts = (with_activations(W, name) for name in ("int8", "mxfp8"))
    assert_runs_as_on_floats(joined, *parts, strict=False)


NESTS = {
    "cond": lambda inner, w, x: lax.cond(x[0, 0] > 0, inner, lambda w, x: x, w, x),
    "scan": lambda inner, w, x: lax.scan(lambda c, _: ((c[0], inner(*c)), None), (w, x), length=1)[
        0
    ][1],
    "while": lambda inner, w, x: lax.while_loop(
        lambda c: c[2], lambda c: (c[0], inner(*c[:2]), False), (w, x, True)
    )[1],
    # Each level finds only by a first round that it must carry floats.
    "replaced": lambda inner, w, x: lax.fori_loop(
        0, 1, lambda _, c: (-c[0], inner(w, c[1])), (w, x)
    )[1],
}


@pytest.mark.parametrize("name", NESTS)
def test_nested_control_flow_is_traced_in_linear_time(name, monkeypatch):
    def evaluations(depth):
        fn = functools.reduce(
            lambda f, _: functools.partial(NESTS[name], f), range(depth), ON_A_MATRIX["right"]
        )
        spy.reset_mock()
        jq.explain(fn, W, X)
        return spy.call_count

    spy = mock.create_autospec(Interpreter.evaluate, side_effect=Interpreter.evaluate)
    monkeypatch.setattr(Interpreter, "evaluate", spy)
    assert evaluations(8) <= 4 * evaluations(2)


@pytest.mark.parametrize(("scheme", "dequantized"), [("int8", 0), ("nf4", 1)])
def test_of_two_weights_only_integers_both_stay_packed(scheme, dequantized):
    a, b = jq.quantize(floats(8, 64), scheme), jq.quantize(floats(16, 64), scheme)
    assert_runs_as_on_floats(jnp.inner, a, b, strict=not dequantized)
    assert (
        sum(record["dequantized"] for record in jq.explain(jnp.inner, a, b).records) == dequantized
    )


@jax.custom_jvp
def with_own_jvp(w, x):
    return x @ w


with_own_jvp.defjvps(lambda dw, _, w, x: x @ dw, lambda dx, _, w, x: 3 * dx @ w)


@jax.custom_vjp
def with_own_vjp(w, x):
    return x @ w


with_own_vjp.defvjp(lambda w, x: (x @ w, (w, x)), lambda r, g: (r[1].T @ g, 3 * g @ r[0].T))


@pytest.mark.parametrize(
    "fn", [with_own_jvp, with_own_vjp, branch, ON_A_MATRIX["tied"], ON_A_MATRIX["remat"]]
)
def test_derivatives_from_outside_are_those_of_the_function(fn):
    def gradients(run):
        def loss(scale, x):
            return jnp.sin(run(jq.QArray.from_codes(W.codes, BLOCKS, scale), x) / 8).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(W.scale, X)

    expected = gradients(lambda w, x: fn(jq.dequantize(w), x))
    assert_close(gradients(jq.quantized(fn, strict=True)), expected, 1e-4)


@pytest.mark.parametrize("name", ["scan", "experts"])
def test_grad_and_vmap_go_around_picked_layers(name):
    def gradients(fn, stack):
        return jax.jit(jax.vmap(jax.grad(lambda x: fn(stack, x)[0].sum())))(floats(2, 3, 32))

    stack, fn = jq.quantize(STACK, BLOCKS), ON_A_STACK[name]
    assert_close(gradients(jq.quantized(fn), stack), gradients(fn, jq.dequantize(stack)))
