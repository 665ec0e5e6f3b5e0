"""A product of a few rows, which multiplies each code as it reads it and builds no float weights.

K is dealt out into strands: of `count` strands, the i-th has every k with `k % count == i`. Adding
up their products is elementwise, so it becomes one loop of whole vectors, which reads each word
and each scale once for `count` codes. That leaves a sum over K / count.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxquant._backends.xla.dot import dot
from jaxquant._backends.xla.levels import is_looked_up
from jaxquant._backends.xla.packing import (
    as_words,
    field,
    fields,
    fields_by_iota,
    in_runs,
    joined,
    lane_count,
)
from jaxquant._backends.xla.panels import by_inputs, by_outputs
from jaxquant._backends.xla.precision import headroom, times_in_place
from jaxquant._backends.xla.weights import Decoder, as_matrices
from jaxquant._types.formats import Codebook, is_packed, storage_bits, word_length
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import QParams, full_scale, map_params, present

# On a CPU, a loop over the strands is a fifth of the code to compile. Only for more weights than
# these does it pay to write them out.
MOST_ROLLED = 1 << 22


def strand_count(w: Decoder) -> int | None:
    """None if the codes do not fall into strands. The counts are those that XLA does best with."""
    bits, is_cpu = storage_bits(w.format), w.target.platform == "cpu"
    if not (w.contracting and w.free) or bits > 8 or word_length(w.format) > 1:
        return None
    axis = w.contracting[-1]
    block = w.block_along(axis)
    if _can_roll(w) and (math.prod(w.shape) <= MOST_ROLLED or isinstance(w.format, Codebook)):
        return 32 // bits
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


def times_few_rows(x: jax.Array, w: Decoder) -> jax.Array:
    """The product in float32."""
    count = strand_count(w)
    assert count is not None
    # On a CPU, a panel's codes are a copy too.
    floats = math.prod(w.shape) * w.rows_of(x) // count + w.data.size // 4
    times = partial(_times, count)
    if w.weights.sums_rows:
        return by_inputs(times, x, w, floats)
    axis, k = w.data.ndim - 1, x.shape[-1]
    whole = k - k % math.lcm(count, w.block_along(axis), 8)
    if w.target.is_one_cpu and w.contracting == (axis,) and 0 < whole < k:
        # A CPU takes ten times as long to pad the rows as to cut off their ends.
        end = as_matrices(w.weights, w.part(axis, whole, k - whole).values())
        y = dot(x[..., whole:].astype(FLOAT32), end, FLOAT32, "highest")
        return y + times_few_rows(x[..., :whole], w.part(axis, 0, whole))
    return by_outputs(partial(times, x), w, floats)


def _times(count: int, x: jax.Array, w: Decoder) -> jax.Array:
    axis, rows = w.contracting[-1] + 1, x.shape[:-1]
    if all(w.shape[axis] == 1 for axis in w.batch):
        # Batches that share one matrix, as under `vmap`, are rows too.
        x = x.reshape(*(1 for _ in w.batch), -1, x.shape[-1])
    inputs = in_runs(_along_stored_axes(x.astype(FLOAT32), w), axis, count)
    y = _down_columns(_by_strands(inputs, w), w) if w.weights.sums_rows else _along_rows(inputs, w)
    places = 1 + np.argsort(np.argsort(w.batch + w.free))
    y = y.transpose(np.insert(places, len(w.batch), 0))
    return y.reshape(*rows, math.prod(w.shape[axis] for axis in w.free))


def _by_strands(runs: jax.Array, w: Decoder) -> jax.Array:
    """The inputs with a leading axis for the strands."""
    inputs = jnp.moveaxis(runs, w.contracting[-1] + 2, 0)
    return w.target.computed_once(inputs) if w.target.platform == "cpu" else inputs


def _along_rows(runs: jax.Array, w: Decoder) -> jax.Array:
    """Where K is the last stored axis, so that the strands share their words."""
    count = runs.shape[-1]
    words = as_words(w.data, count, w.format)
    if _can_roll(w) and count * storage_bits(w.format) == 32:
        sums = _sums_of_words(runs, words, w)
    else:
        strands = [field(words, i, w.format) for i in range(count)]
        sums = _partial_sums(_by_strands(runs, w), strands, w)
    contracting = tuple(axis + 1 for axis in w.contracting)
    if w.target.platform != "cpu":
        return sums.sum(contracting)
    # On a CPU a sum would take the loop apart, and store each array in it. A dot leaves it be.
    ones = jnp.ones(sums.shape[contracting[0] :], FLOAT32)
    return lax.dot_general(sums, ones, ((contracting, range(ones.ndim)), ((), ())), "highest")


def _can_roll(w: Decoder) -> bool:
    """Whether a CPU can loop over the codes of each word, which share their parameters."""
    if not w.target.is_one_cpu or w.weights.sums_rows or storage_bits(w.format) not in (4, 8):
        return False
    is_constant = all(parameter.shape[-1] == 1 for parameter in present(w.params))
    return is_constant or w.block_along(-1) % 8 == 0


def _sums_of_words(runs: jax.Array, words: jax.Array, w: Decoder) -> jax.Array:
    """`_partial_sums` as a reduction over each word's codes."""

    def per_word(parameter: jax.Array) -> jax.Array:
        for axis in range(parameter.ndim - 1):
            parameter = _repeated(parameter, axis, w.block_along(axis), w.shape[axis])
        parameter = _repeated(parameter, -1, w.block_along(-1) // runs.shape[-1], words.shape[-2])
        is_float = parameter.dtype == FLOAT32
        return (w.target.computed_once(parameter) if is_float else parameter)[..., None]

    params = map_params(per_word, QParams(full_scale(w.params), w.params.zero_point))
    terms = w.decode(fields_by_iota(words, w.format), params)[None] * runs
    # XLA would hand a plain sum to a library, and store the terms for it.
    return lax.reduce(terms, np.float32(0), lambda a, b: a - -b, [terms.ndim - 1])


def _down_columns(inputs: jax.Array, w: Decoder) -> jax.Array:
    """Where the last stored axis has outputs, each of which is in one lane of its run."""
    axis, format = w.contracting[-1], w.format
    lanes, contracting = lane_count(format), tuple(axis + 1 for axis in w.contracting)
    # A GPU fuses no look-up with a broadcast, and no strand with one to lanes and one to rows.
    is_by_lanes = w.target.platform == "cpu" or is_looked_up(format, w.target) or len(inputs[0]) > 1
    if not is_by_lanes and is_packed(format) and lanes * storage_bits(format) == 8:
        lanes *= math.gcd(w.data.shape[-1], 8 // lanes)
    words = as_words(in_runs(w.data, axis, len(inputs)), lanes, format)
    strands = _each(words, axis)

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
        ones, outer = jnp.ones(sums.shape[: axis + 2], FLOAT32), range(contracting[0])
        return lax.dot_general(ones, sums, ((contracting, contracting), (outer, outer)), "highest")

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
    return joined(lax.optimization_barrier(sums).sum(contracting), w.shape[-1])


def _partial_sums(
    inputs: jax.Array,
    strands: list[jax.Array],
    w: Decoder,
    like_codes: Callable[[jax.Array], jax.Array] = lambda parameter: parameter,
) -> jax.Array:
    """The sum of the strands' products, with a leading axis for the rows."""
    count, axis = len(inputs), w.contracting[-1]
    is_slow = w.had_coded_params or w.params.scale.dtype.itemsize == 1  # To decode.

    def for_each_strand(parameter: jax.Array | None) -> list[Any]:
        if parameter is None:
            return [None] * count
        if w.target.platform == "cpu" and is_slow and parameter.dtype == FLOAT32:
            parameter = w.target.computed_once(parameter)
        for other in set(range(parameter.ndim - 1)) - {axis}:
            parameter = _repeated(parameter, other, w.block_along(other), w.shape[other])
        block = w.block_along(axis)
        if parameter.shape[axis] > 1 and block < count:
            parts = _each(in_runs(parameter, axis, count // block), axis)
        else:
            parts = [_repeated(parameter, axis, block // count, strands[0].shape[axis])]
        return [part for part in map(like_codes, parts) for _ in range(count // len(parts))]

    scales, zeros = map(for_each_strand, (full_scale(w.params), w.params.zero_point))
    if w.target.platform == "cpu" or not w.had_coded_params:
        # Scaling each code, and not their sum, takes no longer and cannot overflow on the way.
        values = map(w.decode, strands, map(QParams, scales, zeros))
        return _sum(v[None] * x for v, x in zip(values, inputs, strict=True))

    # A GPU would store a decoded parameter that it uses twice, so each multiplies a block's sum.
    room, xs = headroom(w.format, count), list(inputs)
    shrink = np.float32(1 / room)

    def block(start: int, stop: int) -> jax.Array:
        unscaled = QParams(shrink, None if w.offset is not None else zeros[start])
        sums = _sum(w.decode(strands[i], unscaled)[None] * xs[i] for i in range(start, stop))
        if w.offset is None:
            return sums * scales[start][None]
        total = _sum(times_in_place(x, 1 / room) for x in xs[start:stop])
        return sums * scales[start][None] + total * zeros[start].astype(FLOAT32)[None]

    length = math.gcd(count, w.block_along(axis)) if w.has_blocks_along_k else count
    return times_in_place(_sum(block(i, i + length) for i in range(0, count, length)), room)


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
    lengths = *(w.shape[axis] for axis in w.contracting), *(1 for _ in w.free)
    x = jnp.moveaxis(x.reshape(*x.shape[: len(w.batch)], -1, *lengths), len(w.batch), 0)
    return x.transpose(0, *(1 + np.argsort(w.batch + w.contracting + w.free)))
