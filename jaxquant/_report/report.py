"""`analyze` and `Report`."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxquant._arguments.arrays import as_given, from_torch
from jaxquant._arguments.paths import is_qarray, listed
from jaxquant._arguments.ties import once_per_array
from jaxquant._extras import needs_extra
from jaxquant._ptq.rules import holds_floats, is_matrix
from jaxquant._ptq.stacked_vectors import beside_stacks, like_stacked_vectors
from jaxquant._ptq.trees import leaves_with_paths, noting_array
from jaxquant._report.measure import combined, measure
from jaxquant._report.records import Entry, Record, table_of
from jaxquant._report.scales import scales_by_scheme
from jaxquant._report.tables import Table, Tabular
from jaxquant._types.scheme import Scheme, SchemeLike, as_scheme, as_tuple
from jaxquant._types.suspect import warn

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def analyze(
    array_or_tree: Any,
    schemes: SchemeLike | Sequence[SchemeLike] | Mapping[str, SchemeLike],
    *,
    method: str = "minmax",
    percentile: float = 99.99,
    scales: Any = None,
) -> Report:
    """Measures what each scheme would do to an array, or to the weights of a tree.

    It sees the weights alone, so it orders them by their own error. That says little about which
    of them harm a model's output: `compare` measures that.

    NaN and ±inf are counted and otherwise left out. It reads results back, so it cannot be jitted.

    Args:
      array_or_tree: Of a tree it takes the float arrays of two or more axes, as `quantize_tree`
        does, or all its float arrays if there are no such.
      schemes: One scheme, a list of them, or a dict that names them. A name means what it does in
        `quantize`, so `"int4"` has one scale. The table shows the groups of each.
      method, percentile: As for `calibrate`.
      scales: Learned parameters, to use in place of calibration. For an array, a `QParams` or a
        scale. For a tree, those at the arrays' paths, in a like tree or a dict by path. With a list
        or dict of schemes, a dict of such by the scheme's name. What has none is calibrated.

    Returns:
      A `Report`, which prints as a table.

    Example:
      >>> jq.analyze(jnp.linspace(-1, 1, 1024), ["int8", "mxfp4"])
      scheme  groups        bits  SQNR dB  max error  clipped  flushed  code use
      int8    one           8.03     48.1    0.00393    0.00%    0.39%      100%
      mxfp4   blocks of 32  4.25     18.7      0.187   17.97%    0.20%      100%
    """
    named = _named_schemes(schemes)
    is_one_scheme = not isinstance(schemes, Mapping | list | tuple)
    given = scales_by_scheme(scales, list(named), is_one_scheme, _is_array(array_or_tree))
    scaled = dict.fromkeys(path for own in given.values() for path in own)
    entries = []
    # Tied arrays share a measurement, unless they have scales of their own.
    calibrated = once_per_array(partial(measure, method=method, percentile=percentile))
    for path, array in _arrays(array_or_tree, list(named.values()), scaled):
        with noting_array(path, array):
            source = array if is_qarray(array) else as_given(path or "array_or_tree", array)
            for name, scheme in named.items():
                if (scale := given[name].get(path)) is None:
                    measured = calibrated(source, scheme)
                else:
                    measured = measure(source, scheme, method, percentile, scale)
                entries.append(Entry(path, name, scheme, measured))
    return Report(entries)


class Report(Tabular):
    """Holds what `analyze` measured, and shows as a table in a terminal and in a notebook.

    A record is a dict of Python values:

    - `path`, `scheme`, `size`: The array's path, the scheme's name and the number of values.
    - `bits_per_value`: Codes, scales and zero points together. NaN for an empty array.
    - `sqnr_db`: `10 log10(sum(x²) / sum(error²))`, which is inf when there is no error.
    - `max_error`: The largest absolute error.
    - `clipped`: The share of finite values whose code was out of range before it was clamped.
    - `flushed`: The share of finite values that were not zero and became zero.
    - `code_use`: The share of the format's finite codes that occur.
    - `nonfinite`: The share of values that are NaN or ±inf.

    Example:
      >>> report = jq.analyze([0.0, 0.25, 7.0, float("nan")], "int4")
      >>> [(record["max_error"], record["nonfinite"]) for record in report.records]
      [(0.25, 0.25)]
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = list(entries)
        distinct = {(entry.name, id(entry.measured)): entry for entry in entries}.values()
        self._totals = [
            Entry(None, name, scheme, combined([e.measured for e in distinct if e.name == name]))
            for name, scheme in {entry.name: entry.scheme for entry in entries}.items()
        ]

    @property
    def records(self) -> list[Record]:
        """A record for each array and scheme."""
        return [entry.record for entry in self._entries]

    @property
    def totals(self) -> list[Record]:
        """A record for each scheme, over all arrays, and tied ones once. Its `path` is None."""
        return [total.record for total in self._totals]

    def plot(self, *, ax: Any = None) -> Figure:
        """Draws the values over each grid, the errors, and the arrays with the lowest SQNR.

        That order is by weight error, not by harm to a model, which `compare` shows. It needs
        `jaxquant[plot]`.

        Args:
          ax: A matplotlib `Axes`, to draw only the SQNR in. Or a dict of them for any of the panels
            `"sqnr"`, `"errors"` and `"values of NAME"`, with a scheme's name.

        Returns:
          A matplotlib figure.

        Example:
          >>> figure = jq.analyze(jnp.linspace(-1, 1, 64), "int4").plot()
        """
        with needs_extra("plot", "`Report.plot`"):
            from jaxquant._report.plots import draw_report

        return draw_report(self._entries, self._totals, ax)

    def _table(self) -> Table:
        groups = {total.name: _groups_of(total.scheme) for total in self._totals}
        return table_of(self.records, self.totals, groups)


def _groups_of(scheme: Scheme) -> str:
    """Which values share a scale."""
    axes = ", ".join(map(str, as_tuple(scheme.axis)))
    if scheme.block_size is None:
        groups = f"by axis {axes}" if axes else "one"
    else:
        sizes = as_tuple(scheme.block_size)
        are_last = as_tuple(scheme.axis) == tuple(range(-len(sizes), 0))
        groups = f"blocks of {'x'.join(map(str, sizes))}" + ("" if are_last else f" on axis {axes}")
    return f"{groups} a layer" if scheme.batch_dims else groups


def _named_schemes(schemes: Any) -> dict[str, Scheme]:
    if isinstance(schemes, Mapping):
        pairs = [(str(name), as_scheme(scheme)) for name, scheme in schemes.items()]
    else:
        given = schemes if isinstance(schemes, list | tuple) else [schemes]
        pairs = [(_name_of(scheme), as_scheme(scheme)) for scheme in given]
    if not pairs:
        raise ValueError(f"`schemes` must hold at least one scheme, but is {schemes!r}.")
    named: dict[str, Scheme] = {}
    for name, scheme in pairs:
        # Different schemes can print alike, as long codebooks with the same ends do.
        unique, count = name, 1
        while named.setdefault(unique, scheme) != scheme:
            count += 1
            unique = f"{name} #{count}"
    return named


def _name_of(scheme: Any) -> str:
    if isinstance(scheme, str):
        return scheme
    return repr(as_scheme(scheme)).removeprefix("Scheme(").removesuffix(")").replace("'", "")


def _arrays(tree: Any, schemes: list[Scheme], scaled: Collection[str]) -> list[tuple[str, Any]]:
    leaves = leaves_with_paths(tree)
    flat = jax.tree.leaves([leaf for _, leaf in leaves])
    if any(isinstance(leaf, jax.core.Tracer) for leaf in flat):
        raise TypeError(
            "`array_or_tree` is traced, but is read on the host. Call this outside `jax.jit`."
        )
    if _is_array(tree):
        return [("", tree)]
    floats = [(path, leaf) for path, leaf in leaves if holds_floats(leaf)]
    if not floats:
        raise ValueError(
            f"`array_or_tree` must be an array or hold a float array, but is a "
            f"{type(tree).__name__} without any."
        )
    paths = dict(floats)
    if strays := [path for path in scaled if path not in paths]:
        raise ValueError(
            f"`scales` has parameters at {listed(strays)}, but the paths of the float arrays are "
            f"{listed(paths)}."
        )
    matrices = {path for path, x in floats if all(is_matrix(x, scheme) for scheme in schemes)}
    taken = {path: x for path, x in floats if path in matrices or path in scaled or not matrices}
    if any(scheme.batch_dims for scheme in schemes):
        left = {path: x for path, x in floats if path not in taken}
        if missed := beside_stacks(left, map(paths.get, matrices)):
            warn(
                f"The matrices at {listed(missed)} are no stacks, so `batch_dims` leaves them out."
            )
    elif doubtful := like_stacked_vectors(taken):
        warn(
            f"The arrays at {listed(doubtful)} count as matrices. If they are the biases or gains "
            f"of stacked layers, give each `Scheme` `batch_dims=1`."
        )
    return list(taken.items())


def _is_array(value: Any) -> bool:
    return isinstance(from_torch(value), jax.Array | np.ndarray) or _is_numbers(value)


def _is_numbers(value: Any, axes_left: int = 64) -> bool:
    """NumPy's limit on axes also stops at a list that contains itself."""
    if isinstance(value, list | tuple):
        return axes_left > 0 and all(_is_numbers(item, axes_left - 1) for item in value)
    return isinstance(value, numbers.Real | np.generic)
