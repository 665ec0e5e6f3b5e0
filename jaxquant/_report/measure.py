"""One array under one scheme. Sums are taken on the host in float64, where nothing overflows."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._ops.convert.cast import cast
from jaxquant._ops.convert.decode import plain_params
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ops.convert.fake_quantize import fake_quantize
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ptq.trees import calibrate_and_quantize
from jaxquant._types.formats import CodeFormat, FloatFormat, IntFormat, Trellis
from jaxquant._types.levels import code_values
from jaxquant._types.names import VALUE_DTYPES
from jaxquant._types.params import full_scale, without_offset
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme

Index = tuple[Any, ...]

# Histograms have fixed bins, so those of several arrays add up.
_VALUE_BINS = 100
ERROR_EDGES = np.linspace(-8, 2, 101)  # log10(|error| / the array's root mean square)
# A piece takes some twenty times its size while it is measured, so large arrays go in pieces.
_PIECE_SIZE = 1 << 18


class Measurement(NamedTuple):
    """Counts and sums. All but `size`, `nbytes` and `nonfinite` cover the finite values only."""

    size: int
    nbytes: int
    nonfinite: int
    clipped: int
    flushed: int
    signal: float
    noise: float
    max_error: float
    codes: np.ndarray  # The distinct ones in use.
    value_counts: np.ndarray
    error_counts: np.ndarray


class Grid(NamedTuple):
    """The values of a format's finite codes, before any scale."""

    low: float
    high: float
    codes: int
    values: np.ndarray | None  # None if there are too many to list.
    # A float format's axis is linear up to this, and goes on from there as a logarithm.
    smallest_normal: float | None = None

    def positions(self, values: Any) -> np.ndarray:
        """Where these lie along the axis."""
        if self.smallest_normal is None:
            return np.asarray(values)
        size = np.abs(values) / self.smallest_normal
        return np.sign(values) * (np.minimum(size, 1) + np.log(np.maximum(size, 1)))

    @property
    def bins(self) -> np.ndarray:
        """Even positions, with a margin for clipped values. The outer bins take all beyond them."""
        low, high = self.positions([self.low, self.high])
        margin = (high - low) / (5 if self.smallest_normal is None else 10)
        return np.linspace(low - margin, high + margin, _VALUE_BINS + 1)

    @property
    def edges(self) -> np.ndarray:
        """The values at those positions."""
        if self.smallest_normal is None:
            return self.bins
        size = np.abs(self.bins)
        size = np.where(size < 1, size, np.exp(size - 1))
        return np.sign(self.bins) * self.smallest_normal * size


def measure(
    source: Any, scheme: Scheme, method: str, percentile: float, scale: Any = None
) -> Measurement:
    """Without a `scale`, it calibrates."""
    if isinstance(source, QArray) or source.dtype not in VALUE_DTYPES:
        source = cast(source, jnp.float32)
    if scale is None:
        q = calibrate_and_quantize(source, scheme, method, percentile)
    else:
        q = quantize(source, scheme, scale)
    x, q = jax.device_get((source, q))

    def values(piece: Index) -> np.ndarray:
        return np.asarray(x[piece], np.float32)

    rms = _root_mean_square(map(values, _pieces(q)))
    parts = [_measure_piece(values(piece), q[piece], scheme, rms) for piece in _pieces(q)]
    return combined(parts)._replace(nbytes=q.nbytes)


def combined(parts: Sequence[Measurement]) -> Measurement:
    """The measurement of several arrays under one scheme, taken together."""
    columns = dict(zip(Measurement._fields, zip(*parts, strict=True), strict=True))
    max_error, codes = max(columns.pop("max_error")), np.concatenate(columns.pop("codes"))
    sums: Any = {name: sum(column) for name, column in columns.items()}
    return Measurement(max_error=max_error, codes=np.unique(codes), **sums)


@cache
def grid_of(format: CodeFormat) -> Grid:
    if isinstance(format, IntFormat):
        steps = np.arange(format.low, format.high + 1.0) if format.bits <= 16 else None
        return Grid(format.low, format.high, format.high - format.low + 1, steps)
    values = code_values(format)
    values = np.sort(values[np.isfinite(values)]).astype(np.float64)
    smallest_normal = 2.0 ** (1 - format.bias) if isinstance(format, FloatFormat) else None
    codes = 1 << format.bits if isinstance(format, Trellis) else values.size
    return Grid(values[0], values[-1], codes, values, smallest_normal)


def _pieces(q: QArray) -> Iterator[Index]:
    """Indices that cut `q` between blocks and bytes, along the axis that has the most of them."""
    if (size := math.prod(q.shape)) <= _PIECE_SIZE:
        yield (...,)
        return
    units = [q._layout.unit(axis) for axis in range(-q.ndim, 0)]
    axis = max(range(q.ndim), key=lambda axis: q.shape[axis] / units[axis])
    length, unit = q.shape[axis], units[axis]
    step = max(length * _PIECE_SIZE // (size * unit), 1) * unit
    for start in range(0, length, step):
        yield (*[slice(None)] * axis, slice(start, start + step))


def _sum_of_squares(values: np.ndarray) -> float:
    # Not `@`, whose threads cost more than they save on a piece.
    return float(np.square(values).sum())


def _root_mean_square(pieces: Iterable[np.ndarray]) -> float:
    total, count = 0.0, 0
    for piece in pieces:
        values = piece[np.isfinite(piece)].astype(np.float64)
        total, count = total + _sum_of_squares(values), count + values.size
    return math.sqrt(total / max(count, 1))


def _measure_piece(x: np.ndarray, q: QArray, scheme: Scheme, rms: float) -> Measurement:
    finite = np.isfinite(x)

    def kept(array: Any) -> np.ndarray:
        return np.broadcast_to(np.asarray(array), x.shape)[finite]

    values = kept(x).astype(np.float64)
    rounded = kept(dequantize(q, jnp.float32)).astype(np.float64)
    error = np.abs(rounded - values)
    params, offset = without_offset(plain_params(q.params, scheme))
    scale = kept(_spread(q, full_scale(params), 1))
    # A quantized scale may be zero.
    on_grid = (values - kept(_spread(q, offset, 0))) / np.where(scale == 0, np.inf, scale)
    on_grid += kept(_spread(q, params.zero_point, 0))
    relative = error[error > 0] / rms if rms else np.empty(0)
    grid = grid_of(scheme._code_format)
    return Measurement(
        size=x.size,
        nbytes=q.nbytes,
        nonfinite=x.size - values.size,
        clipped=int(np.count_nonzero(kept(_is_clipped(x, q, scheme)))),
        flushed=int(np.count_nonzero((rounded == 0) & (values != 0))),
        signal=_sum_of_squares(values),
        noise=_sum_of_squares(error),
        max_error=float(error.max(initial=0)),
        codes=_distinct(kept(q.codes)),
        value_counts=_histogram(grid.positions(on_grid), grid.bins),
        error_counts=_histogram(np.log10(relative), ERROR_EDGES),
    )


@partial(jax.jit, static_argnums=2)
def _is_clipped(x: jax.Array, q: QArray, scheme: Scheme) -> jax.Array:
    """Clipped values are by definition those where `fake_quantize` has no slope."""
    _, slope = jax.jvp(lambda x: fake_quantize(x, scheme, q.params), (x,), (jnp.ones_like(x),))
    return slope == 0


def _spread(q: QArray, parameter: jax.Array | None, default: float) -> np.ndarray:
    """A parameter that broadcasts against the values, with each block's repeated."""
    spread = np.asarray(default if parameter is None else parameter).astype(np.float64)
    for axis, block in q._layout.blocks.items():
        if spread.ndim and spread.shape[axis] > 1:
            spread = spread.take(np.arange(q.shape[axis]) // block, axis)
    return spread


def _distinct(codes: np.ndarray) -> np.ndarray:
    patterns = codes.view(f"uint{8 * codes.itemsize}")
    return np.unique(patterns) if codes.itemsize > 2 else np.flatnonzero(np.bincount(patterns))


def _histogram(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    ends = edges[0], edges[-1]
    return np.histogram(np.clip(values, *ends), len(edges) - 1, ends)[0]
