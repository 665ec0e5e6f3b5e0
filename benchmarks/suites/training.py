"""fake_quantize, its gradient and a training step, beside the straight-through form in jnp."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxquant as jq
from benchmarks.cases import OURS, Case, Contest, Scope
from benchmarks.contenders import jitted, tree_bytes
from benchmarks.data import normal, square

# Takes the width of the codes, the values and a scale that broadcasts to them.
Snap = Callable[[int, jax.Array, jax.Array], jax.Array]

KEPT = "kept over input"
GROUPINGS = {"int8 per tensor": (8, False), "int4 per axis": (4, True)}


def exact(bits: int, x: jax.Array, scale: jax.Array) -> jax.Array:
    return jq.fake_quantize(x, jq.Scheme(f"int{bits}", axis=0 if scale.ndim else None), scale)


def straight_through(bits: int, x: jax.Array, scale: jax.Array) -> jax.Array:
    # Clipping just short of half a step outside gives the same gradients as ours, at no cost.
    v = jnp.clip(x / scale, -(2 ** (bits - 1)) - 0.4999, 2 ** (bits - 1) - 0.5001)
    return (v + lax.stop_gradient(jnp.round(v) - v)) * scale


def forward(snap: Any, x: jax.Array, scale: jax.Array, _: jax.Array) -> jax.Array:
    return snap(x, scale)


def both_ways(snap: Any, x: jax.Array, scale: jax.Array, cotangent: jax.Array) -> Any:
    y, backward = jax.vjp(lambda x: snap(x, scale), x)
    return y, backward(cotangent)


def both_ways_learned(snap: Any, x: jax.Array, scale: jax.Array, cotangent: jax.Array) -> Any:
    y, backward = jax.vjp(snap, x, scale)
    return y, backward(cotangent)


PASSES = {
    "forward": forward,
    "forward and backward": both_ways,
    "forward and backward, learned scale": both_ways_learned,
}


def kept_over_input(bits: int, x: np.ndarray, scale: np.ndarray) -> float:
    """What the backward pass keeps, besides arrays of the parameters' size."""
    kept = jax.eval_shape(lambda *primals: jax.vjp(partial(exact, bits), *primals)[1], x, scale)
    return tree_bytes([leaf for leaf in jax.tree.leaves(kept) if leaf.size > scale.size]) / x.nbytes


def pass_contest(run: Any, bits: int, per_axis: bool, size: int) -> Contest:
    x = normal(*square(size))
    scale = np.full((len(x), 1) if per_axis else (), 3.1 / 2 ** (bits - 1), np.float32)
    arguments = x, scale, normal(*x.shape, seed=1)
    entries = {
        name: jitted(partial(run, partial(snap, bits)), *arguments)
        for name, snap in ((OURS, exact), ("jnp", straight_through))
    }
    facts = {KEPT: kept_over_input(bits, x, scale)} if run is both_ways_learned else {}
    return Contest(entries, tolerance=0.1, facts=facts)


def training_step(snap: Snap, layers: Any, x: jax.Array, labels: jax.Array) -> Any:
    """One SGD step with int4 weights and int8 activations, whose scales are all learned."""

    def loss(layers: Any) -> jax.Array:
        hidden = x
        for weights, bias, weight_scale, input_scale in layers:
            operands = snap(8, hidden, input_scale), snap(4, weights, weight_scale)
            logits = jnp.einsum("bi,oi->bo", *operands) + bias
            hidden = jax.nn.relu(logits)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    value, gradients = jax.value_and_grad(loss)(layers)
    return value, jax.tree.map(lambda leaf, gradient: leaf - 1e-4 * gradient, layers, gradients)


def step_contest(width: int, batch: int) -> Contest:
    layers = [
        (
            normal(outputs, inputs, seed=index) / np.float32(inputs**0.5),
            np.ones(outputs, np.float32),
            np.full((outputs, 1), 0.4 / inputs**0.5, np.float32),
            np.float32(0.05),
        )
        for index, (inputs, outputs) in enumerate(pairwise([width] * 4 + [10]))
    ]
    arguments = layers, normal(batch, width, seed=9), np.arange(batch, dtype=np.int32) % 10
    entries = {
        name: jitted(partial(training_step, snap), *arguments)
        for name, snap in ((OURS, exact), ("jnp", straight_through))
    }
    return Contest(entries)


def cases(scope: Scope) -> Iterator[Case]:
    for size, grouping, passes in product(scope.sizes or (20, 24), GROUPINGS, PASSES):
        contest = partial(pass_contest, PASSES[passes], *GROUPINGS[grouping], size)
        yield Case(f"fake_quantize {grouping}, {passes}", size, contest)
    width, batch = (64, 8) if scope.quick else (1024, 128)
    name = f"training step of an MLP, width {width}, batch {batch}"
    yield Case(name, None, partial(step_contest, width, batch))
