"""A product of a few rows, which multiplies each code as it reads it and builds no float weights.

K is dealt out into strands: of `count` strands, the i-th has every k with `k % count == i`. Adding
up their products is elementwise, so it becomes one loop of whole vectors, which reads each word
once and scales once for `count` codes. That leaves a sum over K / count.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxquant._backends.xla.levels import is_looked_up
from jaxquant._backends.xla.packing import as_words, field, fields, in_runs, joined, lane_count
from jaxquant._backends.xla.panels import by_inputs, by_outputs
from jaxquant._backends.xla.weights import Decoder
from jaxquant._types.formats import IntFormat, is_packed, storage_bits
from jaxquant._types.names import FLOAT32


def strand_count(w: Decoder) -> int | None:
    """None if the codes do not fall into strands. The counts are those that XLA does best with."""
    bits, is_cpu = storage_bits(w.weights.stored.format), w.target.platform == "cpu"
    if not (w.summed and w.free) or bits > 8:
        return None
    axis = w.summed[-1]
    block = w.block_along(axis)
    if w.weights.sums_rows and is_cpu:
        scales = w.params.scale.shape
        if block == 1 and scales[axis] > 1 and scales[-1] > 1:
            return None
        count = 8 if w.params.zero_point is None else 4
    elif w.weights.sums_rows or (w.had_coded_params and not is_cpu):
        # A GPU stores the sums down columns, and any decoded scale that it would use twice.
        count = 32
    else:
        count = max(16 if is_cpu else 8, 32 // math.gcd(bits, 32))
    if count % block and block < w.shape[axis]:
        count = math.gcd(count, block)
    return count if w.weights.sums_rows or count * bits % 8 == 0 else None


def times_few_rows(x: jax.Array, w: Decoder, count: int, takes_any_size: bool) -> jax.Array:
    """The sums in float32. Huge inputs may overflow them, unless it `takes_any_size`."""
    if takes_any_size:
        x = x.astype(FLOAT32)
        is_huge = jnp.abs(x).max(-1, keepdims=True) > 2.0**96
        sums = times_few_rows(jnp.where(is_huge, x * 2.0**-32, x), w, count, takes_any_size=False)
        return jnp.where(is_huge, sums * 2.0**32, sums)
    rows = math.prod(x.shape[:-1]) // math.prod(w.shape[axis] for axis in w.batch)
    floats, times = math.prod(w.shape) * rows // count, partial(_times, count)
    if w.weights.sums_rows:
        y = by_inputs(times, x, w, floats)
    else:
        # On a CPU, words are a copy of the bytes.
        y = by_outputs(partial(times, x), w, floats + w.data.size // 4)
    return times(x, w) if y is None else y


def _times(count: int, x: jax.Array, w: Decoder) -> jax.Array:
    axis, rows = w.summed[-1] + 1, x.shape[:-1]
    if all(w.shape[axis] == 1 for axis in w.batch):
        # Batches that share one matrix, as under `vmap`, are rows too.
        x = x.reshape(*(1 for _ in w.batch), -1, x.shape[-1])
    inputs = in_runs(_along_stored_axes(x.astype(FLOAT32), w), axis, count)
    inputs = jnp.moveaxis(inputs, axis + 1, 0)
    if w.target.platform == "cpu":
        inputs = w.target.computed_once(inputs)
    y = _down_columns(inputs, w) if w.weights.sums_rows else _along_rows(inputs, w)
    places = 1 + np.argsort(np.argsort(w.batch + w.free))
    y = y.transpose(np.insert(places, len(w.batch), 0))
    return y.reshape(*rows, math.prod(w.shape[axis] for axis in w.free))


def _along_rows(inputs: jax.Array, w: Decoder) -> jax.Array:
    """Where K is the last stored axis, so that the strands share their words."""
    count, format = len(inputs), w.weights.stored.format
    words = w.target.after(inputs, as_words(w.data, count, format))
    sums = _partial_sums(inputs, [field(words, i, format) for i in range(count)], w)
    summed = tuple(axis + 1 for axis in w.summed)
    if w.target.platform != "cpu":
        return sums.sum(summed)
    # On a CPU a sum would take the loop apart, and store each array in it. A dot leaves it be.
    ones = jnp.ones(sums.shape[summed[0] :], FLOAT32)
    return lax.dot_general(sums, ones, ((summed, range(ones.ndim)), ((), ())), "highest")


def _down_columns(inputs: jax.Array, w: Decoder) -> jax.Array:
    """Where the last stored axis has outputs, each of which is in one lane of its run."""
    axis, format = w.summed[-1], w.weights.stored.format
    lanes, summed = lane_count(format), tuple(axis + 1 for axis in w.summed)
    # A GPU fuses no look-up with a broadcast, and no strand with one to lanes and one to rows.
    is_by_lanes = w.target.platform == "cpu" or is_looked_up(format, w.target) or len(inputs[0]) > 1
    if not is_by_lanes and is_packed(format) and lanes * storage_bits(format) == 8:
        lanes *= math.gcd(w.data.shape[-1], 8 // lanes)
    words = as_words(in_runs(w.data, axis, len(inputs)), lanes, format)
    strands = _each(w.target.after(inputs, words), axis)

    def in_lanes(parameter: jax.Array) -> jax.Array:
        block, runs = w.block_along(-1), words.shape[-2]
        if parameter.shape[-1] == 1 or block % lanes == 0:
            return _repeated(parameter, -1, block // lanes, runs)[..., None]
        return in_runs(_repeated(parameter, -1, block, w.shape[-1]), parameter.ndim - 1, lanes)

    def lane(i: int) -> jax.Array:
        def own(parameter: jax.Array) -> jax.Array:
            runs = in_lanes(parameter)
            return runs[..., i % runs.shape[-1]]

        return _partial_sums(inputs, [field(each, i, format) for each in strands], w, own)

    def total(sums: jax.Array) -> jax.Array:
        ones, outer = jnp.ones(sums.shape[: axis + 2], FLOAT32), range(summed[0])
        return lax.dot_general(ones, sums, ((summed, summed), (outer, outer)), "highest")

    if w.target.platform == "cpu":
        return joined(jnp.stack([total(lane(i)) for i in range(lanes)], -1), w.shape[-1])
    if is_by_lanes:
        sums = jnp.stack([lane(i) for i in range(lanes)], -1)
    else:
        codes = [fields(each, format) for each in strands]
        sums = _partial_sums(inputs[..., None], codes, w, in_lanes)
    if w.target.is_local:
        # Or XLA would transpose the codes, to sum along rows.
        sums = with_layout_constraint(sums, Layout(tuple(range(sums.ndim))))
    return joined(lax.optimization_barrier(sums).sum(summed), w.shape[-1])


def _partial_sums(
    inputs: jax.Array,
    strands: list[jax.Array],
    w: Decoder,
    like_codes: Callable[[jax.Array], jax.Array] = lambda parameter: parameter,
) -> jax.Array:
    """The sum of the strands' products, with a leading axis for the rows."""
    count, axis, xs = len(inputs), w.summed[-1], list(inputs)

    def by_blocks(parameter: jax.Array) -> list[jax.Array]:
        """An array for each block that the strands span."""
        for other in set(range(parameter.ndim - 1)) - {axis}:
            parameter = _repeated(parameter, other, w.block_along(other), w.shape[other])
        block = w.block_along(axis)
        if parameter.shape[axis] > 1 and block < count:
            parts = _each(in_runs(parameter, axis, count // block), axis)
        else:
            parts = [_repeated(parameter, axis, block // count, strands[0].shape[axis])]
        return list(map(like_codes, parts))

    def weighted(terms: list[jax.Array], parameter: jax.Array) -> jax.Array:
        parameter = parameter.astype(FLOAT32)
        if w.target.platform == "cpu" and w.had_coded_params:
            parameter = w.target.computed_once(parameter)
        factors = by_blocks(parameter)
        n = count // len(factors)
        return _sum(_sum(terms[i * n : (i + 1) * n]) * f[None] for i, f in enumerate(factors))

    if not isinstance(w.weights.stored.format, IntFormat):
        strands = [w.decoded(codes) for codes in strands]
    elif w.zero_point is not None:
        zeros = by_blocks(w.zero_point.astype(jnp.int32))
        strands = [codes - zeros[i * len(zeros) // count] for i, codes in enumerate(strands)]
    terms = [levels.astype(FLOAT32)[None] * x for levels, x in zip(strands, xs, strict=True)]
    sums = weighted(terms, w.scale())
    return sums if w.offset is None else sums + weighted(xs, w.offset)


def _sum(terms: Iterable[jax.Array]) -> jax.Array:
    return reduce(jnp.add, terms)


def _each(runs: jax.Array, axis: int) -> list[jax.Array]:
    """The strands of `in_runs(array, axis, count)`."""
    return [lax.index_in_dim(runs, i, axis + 1, False) for i in range(runs.shape[axis + 1])]


def _repeated(parameter: jax.Array, axis: int, block: int, length: int) -> jax.Array:
    if parameter.shape[axis] in (1, length):
        return parameter
    return lax.slice_in_dim(jnp.repeat(parameter, block, axis), 0, length, axis=axis)


def _along_stored_axes(x: jax.Array, w: Decoder) -> jax.Array:
    """From (*batch, *rows, K) to (rows, *stored axes), with a length of 1 along the outputs."""
    lengths = *(w.shape[axis] for axis in w.summed), *(1 for _ in w.free)
    x = jnp.moveaxis(x.reshape(*x.shape[: len(w.batch)], -1, *lengths), len(w.batch), 0)
    return x.transpose(0, *(1 + np.argsort(w.batch + w.summed + w.free)))
