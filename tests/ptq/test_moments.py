"""Each matrix is shown the inputs that it really meets, wherever the model keeps it."""

import os
import subprocess
import sys
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import assert_close, floats

import jaxquant as jq
from jaxquant._interpret import stages
from jaxquant._ptq import layerwise, spill
from jaxquant._ptq.choices import check_weights, find_choices
from jaxquant._ptq.layerwise import Layers, visit_layers
from jaxquant._ptq.model import Model

X = floats(6, 8)
PICKS = np.int32([[0, 2], [2, 0], [0, 0], [2, 2], [0, 2], [2, 2]])


def moments_of(fn, params, batches, replace=lambda w: None):
    model = Model(fn, params, batches[0])
    roles, _ = find_choices(model, *check_weights("int8", has_budget=False))
    found = {}

    def visit(matrix, w, moments):
        found[model.leaves[matrix.key][0], matrix.layer] = moments
        return replace(w)

    visit_layers(Layers(model, roles), model.batches(batches), visit, carries=True)
    return found


def scanned(w, x):
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
    return jax.jit(lambda w, x: lax.scan(layer, x, w, reverse=True)[0])(w, x)


def recurrent(w, x):
    return lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x @ w[0]), x) @ w[0]


def patches(x):
    image = np.pad(x.reshape(6, 4, 2), [(0, 0), (1, 1), (0, 0)])
    return np.stack([image[:, :3:2], image[:, 1:4:2], image[:, 2::2]], 2).reshape(-1, 6)


def convolved(w, x):
    numbers = "NCW", "OIW", "NCW"
    images = x.reshape(6, 4, 2).swapaxes(1, 2)
    return lax.conv_general_dilated(images, w, (2,), [(1, 1)], dimension_numbers=numbers)


W = floats(3, 8, 8) / 3
CASES = {
    "scanned": (scanned, W, {2: X, 1: np.tanh(X @ W[2]), 0: np.tanh(np.tanh(X @ W[2]) @ W[1])}),
    "used again": (
        recurrent,
        W,
        {0: np.concatenate([X, h := np.tanh(X @ W[0]), np.tanh(h @ W[0])])},
    ),
    "batched": (
        lambda w, x: jnp.einsum("bti,bio->bto", x.reshape(3, 2, 8), w),
        W,
        dict(enumerate(X.reshape(3, 2, 8))),
    ),
    "gathered experts": (
        lambda w, x: jnp.einsum("tki,tkio->to", jnp.stack([x, 2 * x], 1), w[PICKS]),
        W,
        {e: np.stack([X, 2 * X], 1)[e == PICKS] for e in (0, 2)},
    ),
    "ragged experts": (
        lambda w, x: lax.ragged_dot(x, w, jnp.array([2, 0, 3])),
        W,
        {0: X[:2], 2: X[2:5]},
    ),
    "inputs in reverse": (lambda w, x: x @ w[::-1], W[0], {0: X[:, ::-1]}),
    "inputs split and swapped": (
        lambda w, x: jnp.tensordot(x.reshape(6, 4, 2), w.reshape(2, 4, 8).swapaxes(0, 1), 2),
        W[0],
        {0: X.reshape(6, 4, 2).swapaxes(1, 2).reshape(6, 8)},
    ),
    "layers joined": (
        lambda w, x: x @ jnp.concatenate([w[0], w[2]], 1),
        W,
        {0: X, 2: X},
    ),
    "repeated": (lambda w, x: x[:, None] @ jnp.broadcast_to(w, (6, 8, 8)), W[0], {0: X}),
    "flipped filter": (
        lambda w, x: convolved(w[..., ::-1], x),
        floats(5, 2, 3),
        {0: patches(X).reshape(-1, 3, 2)[:, ::-1].reshape(-1, 6)},
    ),
    "convolution": (convolved, floats(5, 2, 3), {0: patches(X)}),
}


@pytest.mark.sampled
@pytest.mark.parametrize("case", CASES)
def test_moments_are_those_of_the_rows_that_a_matrix_meets(case):
    fn, w, rows = CASES[case]
    found = moments_of(fn, w, [(X,), (X,)])
    assert {layer for _, layer in found} == set(rows)
    for (_, layer), moments in found.items():
        assert moments.count == 2 * len(rows[layer])
        assert_close(moments.hessian, 2 * rows[layer].T @ rows[layer])


@pytest.mark.sampled
@pytest.mark.parametrize("room", [0, 1 << 20], ids=["on disk", "in memory"])
def test_later_layers_see_the_errors_of_earlier_ones(room):
    batches = [(X,), (X[:4],)]
    with mock.patch.object(spill, "_MOST_IN_MEMORY", room):
        found = moments_of(scanned, W, batches, lambda w: jq.quantize(w, "int2"))
    x = np.concatenate([X, X[:4]])
    exact, rough = (np.tanh(x @ w) for w in (W[2], np.asarray(jq.fake_quantize(W[2], "int2"))))
    assert not found["", 2].drift.any()
    assert_close(found["", 1].hessian, rough.T @ rough)
    assert_close(found["", 1].drift, rough.T @ (exact - rough))


def test_columns_are_in_the_order_of_the_matrix_whichever_axes_make_them():
    def heads(w, x):
        return jnp.einsum("kho,thk->to", w, x.reshape(6, 2, 4))

    w, matrices = floats(4, 2, 5), []
    (moments,) = moments_of(heads, w, [(X,)], matrices.append).values()
    assert_close(matrices[0] @ moments.hessian @ matrices[0].T, heads(w, X).T @ heads(w, X))


def test_parameters_may_pass_through_functions_with_their_own_derivatives():
    @partial(jax.custom_vjp, nondiff_argnums=(0,))
    def scaled(factors, gain):
        return gain * factors[0]

    scaled.defvjp(lambda factors, gain: (gain * factors[0], None), lambda _, __, g: (g,))

    def fn(p, x):
        return (x * scaled([2.0], jax.nn.relu(p["gain"]))) @ p["w"]

    (moments,) = moments_of(fn, {"gain": np.ones((1, 8), np.float32), "w": W[0]}, [(X,)]).values()
    assert_close(moments.hessian, 4 * X.T @ X)


def test_rows_are_paired_within_their_shard():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:3]), ("rows",))
    fn = jax.shard_map(
        scanned, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows")
    )
    found = moments_of(fn, W, [(X,)] * 8)
    assert len(found) == 3
    assert not any(moments.drift.any() for moments in found.values())


def by_gptq(w):
    jq.quantize_model(scanned, w, X, method="gptq", data=[(floats(16, 8),)])


def by_compare(w):
    jq.compare(scanned, w, w + 0.01, [(X,)])


@pytest.mark.sampled
@pytest.mark.parametrize("run", [by_compare, by_gptq])
def test_the_work_for_a_layer_does_not_grow_with_its_stack(run, monkeypatch):
    constants, with_matrix = stages.Stage.constants, layerwise._with_matrix

    def bytes_written(depth):
        """The most that a stage writes to get its weights. Each matrix is replaced only once."""
        written, replaced = [], mock.Mock(side_effect=with_matrix)

        def counted(stage, parameter):
            compiled = stage.prelude.lower(
                *stage.consts, *map(parameter, stage.positions)
            ).compile()
            memory = compiled.memory_analysis()
            written.append(memory.temp_size_in_bytes + memory.output_size_in_bytes)
            return constants(stage, parameter)

        monkeypatch.setattr(stages.Stage, "constants", counted)
        monkeypatch.setattr(layerwise, "_with_matrix", replaced)
        run(floats(depth, 8, 8) / 3)
        assert replaced.call_count <= depth
        assert len(written) <= 3 * depth
        return max(written)

    assert bytes_written(4) < bytes_written(2) + W[0].nbytes


def test_a_huge_row_counts_as_four_usual_ones_in_length():
    x = np.concatenate([np.eye(8, dtype=np.float32)[1:]] * 3 + [1000 * np.eye(1, 8, dtype="f4")])
    (moments,) = moments_of(lambda w, x: x @ w, W[0], [(x,)]).values()
    assert_close(moments.hessian, np.diag(np.float32([16] + [3] * 7)))


def test_layers_that_are_alike_are_compiled_once():
    def layers(weights, x):
        for w in weights:
            x = jax.nn.dot_product_attention(*[jax.nn.silu(x @ w).reshape(1, 6, 2, 4)] * 3)
            x = x.reshape(6, 8)
        return x

    model = Model(layers, list(floats(6, 8, 8)), (X,))
    roles, _ = find_choices(model, *check_weights("int8", has_budget=False))
    program, _ = layerwise.Programs(Layers(model, roles)).started(next(model.batches([X])))
    # The first, the last, and all between.
    assert (len(program.stages), len({stage.body for stage in program.stages})) == (6, 3)


def test_stages_that_differ_in_a_constant_are_kept_apart():
    def layers(weights, x):
        for gain, w in enumerate(weights, 1):
            x = (gain * x) @ w
        return x

    found = moments_of(layers, [np.eye(8, dtype=np.float32) for _ in range(4)], [(X,)])
    assert_close(found["3", 0].hessian, 24**2 * X.T @ X)


def test_a_weight_inside_attention_sees_its_inputs():
    def pooled(queries, x):
        return jax.nn.softmax(queries @ x.T) @ x

    (moments,) = moments_of(pooled, W[0], [(X,)]).values()
    assert_close(moments.hessian, X.T @ X)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_one_core_is_enough():
    """JAX copies large arguments of a callback on the thread pool that runs the callback."""
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy as np, jaxquant as jq
w, x = np.ones((512, 512), "f4"), np.ones((512, 512), "f4")
jq.quantize_model(lambda w, x: x @ w @ w @ w, w, x, method="mse", data=[x] * 8)
"""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300, env=environment)
