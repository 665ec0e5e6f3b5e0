"""How a `QArray` and a quantizer show in a notebook."""

import html
from typing import Any

import jax
import numpy as np

from jaxquant._arguments.paths import is_variable, unboxed
from jaxquant._ops.calibrate.grid import for_each_value, grid_of
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ops.moves.codes import has_transposed_words
from jaxquant._ops.moves.transpose import as_stored
from jaxquant._report.tables import Table
from jaxquant._training.learned.quantizer import Quantizer
from jaxquant._types.extend import extends
from jaxquant._types.formats import word_length
from jaxquant._types.frozen import is_readable
from jaxquant._types.qarray import QArray, untransformed, without_activations

_MOST_VALUES = 6


@extends(QArray)
class _OfQArray:
    def _repr_html_(self: Any) -> str | None:
        return _summary(self, self) if _holds_values(self) else None


@extends(Quantizer)
class _OfQuantizer:
    def _repr_html_(self: Any) -> str | None:
        bare = jax.tree.map(unboxed, self, is_leaf=is_variable)
        return _summary(self, bare.merged()) if _holds_values(bare) else None


def _holds_values(tree: Any) -> bool:
    """Tree utilities put anything in the leaves. The notebook then shows the plain repr."""
    return all(is_readable(leaf) and leaf.size for leaf in jax.tree.leaves(tree))


def _summary(shown: Any, q: QArray) -> str:
    bits, rows, is_transposed = q._layout.format.bits, [], has_transposed_words(q)
    q = as_stored(q) if is_transposed else q
    codes, *floats = jax.device_get(_first_values(without_activations(untransformed(q))))
    for i, code in enumerate(codes.view(f"u{codes.itemsize}").tolist()):
        index = [0] * (q.ndim - 1) + [i] * bool(q.ndim)
        rows.append([str(index), f"{code % 2**bits:0{bits}b}", *(f"{x[i]:.5g}" for x in floats)])
    note = f"{8 * q.nbytes / q.size:.3g} bits a value, with the scales."
    if is_transposed:
        note += " The indices are along the stored axes."
    if q._input.transform:
        note += f" These are the columns as {q._input.transform}."
    header = ["index", "code", "value", "scale", "shift"][: 2 + len(floats)]
    return f"<pre>{html.escape(repr(shown))}</pre>{Table(header, rows, 1, note).html()}"


@jax.jit
def _first_values(q: QArray) -> list[jax.Array]:
    """The start of the first row: codes, values, scales, and what a zero point or offset adds."""
    for axis, length in enumerate(q.shape):
        if axis < q.ndim - 1:
            q = q.take(np.arange(1), axis)
        elif (word := word_length(q._layout.format)) > 1:
            q = q[..., :word]
        else:
            q = q.take(np.arange(min(length, _MOST_VALUES)), axis)
    grid = grid_of(q.params, q.scheme)[: 1 if q.zero_point is None else 2]
    per_value = (for_each_value(part, q.scheme, q.shape) for part in grid)
    return [x.ravel()[:_MOST_VALUES] for x in (q.codes, dequantize(q, np.float32), *per_value)]
