"""Tunes scales and offsets by gradient, so that a model's output nears the float model's."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ptq.batches import Batch
from jaxquant._ptq.losses import Loss, float_outputs, loss_of
from jaxquant._ptq.model import Model
from jaxquant._ptq.progress import with_progress
from jaxquant._types.names import VALUE_DTYPES
from jaxquant._types.qarray import QArray
from jaxquant._types.suspect import warn

_HELD_OUT = 8  # One batch in so many.
_MOST_PASSES, _CHECKS_IN_A_PASS, _PATIENCE = 3, 2, 2
# Adam's, on the logarithm of each parameter.
_RATE, _MOMENTUM, _DECAY = 1e-3, 0.9, 0.99

Weights = Mapping[int, QArray]


class _Adam(NamedTuple):
    logarithms: Any  # Of the factors on the parameters.
    means: Any
    squares: Any


def distilled(model: Model, weights: Weights, batches: Sequence[Batch], loss: Loss) -> Weights:
    """The codes stay. It gives the weights that did best on the batches that it holds out."""
    held_out = batches[_HELD_OUT - 1 :: _HELD_OUT] or batches[-1:]
    training = [batch for batch in batches if all(batch is not other for other in held_out)]
    zeros = jax.tree.map(
        lambda x: jnp.zeros_like(x, jnp.float32) if _is_tuned(x) else None, weights
    )
    if not training or not jax.tree.leaves(zeros):
        lack = "scales of 16 bits or more" if training else "two batches of `data` or more"
        warn(f"`method='distill'` needs {lack}. The result is that of 'gptq'.")
        return weights

    def loss_at(logarithms: Any, weights: Weights, arrays: Any, batch: Batch) -> jax.Array:
        tuned = arrays | {key: dequantize(q) for key, q in _scaled(weights, logarithms).items()}
        results = (model.run(own, batch) for own in (arrays, tuned))
        return loss_of(loss, *(float_outputs(result, batch.mask) for result in results))

    measure, slope = jax.jit(loss_at), jax.jit(jax.grad(loss_at))

    def held_out_loss(logarithms: Any) -> float:
        return sum(float(measure(logarithms, weights, model.arrays, batch)) for batch in held_out)

    state, best, misses = _Adam(zeros, zeros, zeros), (held_out_loss(zeros), zeros), 0
    random, steps = np.random.default_rng(0), _MOST_PASSES * len(training)
    order = itertools.chain(*(random.permutation(len(training)) for _ in range(_MOST_PASSES)))
    for step, index in enumerate(with_progress(list(order), "Distilling", unit=" steps"), 1):
        gradient = slope(state.logarithms, weights, model.arrays, training[index])
        state = jax.block_until_ready(_stepped(state, gradient, step, steps))
        if step % -(-len(training) // _CHECKS_IN_A_PASS) == 0 or step == steps:
            error = held_out_loss(state.logarithms)
            best, misses = ((error, state.logarithms), 0) if error < best[0] else (best, misses + 1)
            if misses == _PATIENCE:
                break
    return jax.tree.map(_rounded_like, _scaled(weights, best[1]), weights)


def _is_tuned(leaf: jax.Array) -> bool:
    return leaf.dtype in VALUE_DTYPES


def _scaled(weights: Weights, logarithms: Any) -> Weights:
    factors = iter(jax.tree.leaves(logarithms))
    return jax.tree.map(
        lambda x: x.astype(jnp.float32) * jnp.exp(next(factors)) if _is_tuned(x) else x, weights
    )


def _rounded_like(tuned: jax.Array, old: jax.Array) -> jax.Array:
    new = tuned.astype(old.dtype)
    return jnp.where(jnp.isfinite(new), new, old) if _is_tuned(old) else old


@partial(jax.jit, static_argnums=3)
def _stepped(state: _Adam, gradient: Any, step: int, steps: int) -> _Adam:
    gradient = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), gradient)
    means = jax.tree.map(lambda m, g: m + (1 - _MOMENTUM) * (g - m), state.means, gradient)
    squares = jax.tree.map(lambda v, g: v + (1 - _DECAY) * (g * g - v), state.squares, gradient)
    rate = _RATE * (1 - (step - 1) / steps) * jnp.sqrt(1 - _DECAY**step) / (1 - _MOMENTUM**step)

    def moved(x: jax.Array, mean: jax.Array, square: jax.Array) -> jax.Array:
        return x - rate * jnp.where(square > 0, mean / jnp.sqrt(square), 0)

    return _Adam(jax.tree.map(moved, state.logarithms, means, squares), means, squares)
