"""Static ranges for the inputs of products, from runs on data."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._interpret.interpreter import Interpreter, Settings
from jaxquant._interpret.tracing import Call
from jaxquant._ptq.models import Model
from jaxquant._ptq.roles import Roles
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme
from jaxquant._types.with_activations import with_activations

Run = Callable[[Mapping[int, QArray], Any], Call]


def with_static_ranges(
    model: Model,
    weights: Mapping[int, tuple[QArray, int]],
    scheme: Scheme,
    run: Run,
    batches: Iterable[Any],
) -> dict[int, QArray]:
    """Each weight comes with its number of stacking axes, and each of its matrices gets a range.

    `run(weights, batch)` is the model's call.
    """
    # A matrix's number stands in for its range, and so follows it through the model.
    numbers, count = {}, 0
    for key, (q, stacked) in weights.items():
        shape = (*q.data.shape[:stacked], *[1] * (q.ndim - stacked))
        numbers[key] = count + np.arange(np.prod(shape)).reshape(shape)
        count += numbers[key].size
    numbered = {
        key: with_activations(q, scheme, *[jnp.asarray(numbers[key], jnp.float32)] * 2)
        for key, (q, _) in weights.items()
    }
    lows, highs = _extremes(model, (run(numbered, batch) for batch in batches), count)

    def ranged(key: int) -> QArray:
        low, high = lows[numbers[key]], highs[numbers[key]]
        if (unseen := np.isnan(low)).all():
            return with_activations(numbered[key], scheme)  # Its range is then found at each call.
        low[unseen], high[unseen] = np.nanmin(low), np.nanmax(high)
        ends = jnp.asarray(low), jnp.asarray(high)
        return dataclasses.replace(numbered[key], input_low=ends[0], input_high=ends[1])

    return {key: ranged(key) for key in weights}


def bytes_of_ranges(model: Model, roles: Mapping[int, Roles]) -> int:
    stacks = (r.as_matrices(model.array(k).shape)[:-2] for k, r in roles.items() if r.is_multiplied)
    return 8 * sum(map(math.prod, stacks))


def _extremes(model: Model, calls: Iterable[Call], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest finite input of each matrix, or NaN if it met only zeros."""
    lows, highs = np.full((2, count), np.nan, np.float32)
    seen: list[tuple[Any, ...]] = []

    def watch(numbers: jax.Array, x: jax.Array) -> None:
        x = jnp.where(jnp.isfinite(x), x, 0).astype(jnp.float32)
        ends = x.min(initial=0), x.max(initial=0)
        jax.debug.callback(lambda *found: seen.append(jax.device_get(found)), numbers, *ends)

    compiled: Any = None
    statics = None
    for call in calls:
        if call.statics != statics:
            statics = call.statics
            compiled = jax.jit(call.for_effects(Interpreter(Settings(watch=watch))))
        compiled(*call.arrays)
        jax.effects_barrier()
        for numbers, low, high in model.seen_by_all(seen):
            np.fmin.at(lows, numbers.astype(int), low)
            np.fmax.at(highs, numbers.astype(int), high)
        seen.clear()
    only_zeros = lows == highs
    lows[only_zeros] = highs[only_zeros] = np.nan
    return lows, highs
