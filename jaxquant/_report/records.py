"""What `analyze` and `compare` measured, as the figures that people read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from jaxquant._report.measure import Measurement, grid_of
from jaxquant._report.tables import Table, printable
from jaxquant._types.scheme import Scheme

_MOST_ROWS, _WORST_ROWS = 30, 9
_COLUMNS = {
    "path": ("array", ""),
    "scheme": ("scheme", ""),
    "groups": ("groups", ""),
    "bits_per_value": ("bits", ".2f"),
    "sqnr_db": ("SQNR dB", ".1f"),
    "max_error": ("max error", ".3g"),
    "clipped": ("clipped", ".2%"),
    "flushed": ("flushed", ".2%"),
    "code_use": ("code use", ".0%"),
    "nonfinite": ("non-finite", ".2%"),
}
_OPTIONAL = ("path", "nonfinite")  # Shown only if some row has one.


class Record(TypedDict):
    path: str | None
    scheme: str
    size: int
    bits_per_value: float
    sqnr_db: float
    max_error: float
    clipped: float
    flushed: float
    code_use: float
    nonfinite: float


class Entry(NamedTuple):
    path: str | None  # None for all arrays together.
    name: str
    scheme: Scheme
    measured: Measurement

    @property
    def record(self) -> Record:
        measured = self.measured
        finite = max(measured.size - measured.nonfinite, 1)
        return Record(
            path=self.path,
            scheme=self.name,
            size=measured.size,
            bits_per_value=8 * measured.nbytes / measured.size if measured.size else math.nan,
            sqnr_db=decibels(measured.signal, measured.noise),
            max_error=measured.max_error,
            clipped=measured.clipped / finite,
            flushed=measured.flushed / finite,
            code_use=measured.codes.size / grid_of(self.scheme._code_format).codes,
            nonfinite=measured.nonfinite / max(measured.size, 1),
        )


class LayerRecord(TypedDict):
    layer: str
    path: str
    index: tuple[int, ...]
    scheme: str
    size: int
    bits_per_value: float
    sqnr_db: float
    input_peak: float
    loss: float
    share: float
    method: str


class Channels(TypedDict):
    input_rms: np.ndarray
    weight_error: np.ndarray
    output_error: np.ndarray


class Layer(NamedTuple):
    record: LayerRecord
    channels: Channels | None


class Part(NamedTuple):
    """A row of the table and a bar of the plot. Together they make up the loss."""

    name: str
    loss: float
    record: LayerRecord | None = None


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(ratio) if (ratio := signal / noise) else -math.inf


def table_of(
    records: Sequence[Record], totals: Sequence[Record], groups: Mapping[str, str]
) -> Table:
    """`groups` describes each scheme, by its name."""
    shown, note = list(records), ""
    if len(records) > len(totals):
        if len(records) > _MOST_ROWS:
            shown = [row for total in totals for row in _worst(records, total, len(totals))]
            note = f"Those with the most weight error are shown. `.records` has all {len(records)}."
        shown = [*totals, *shown]
    lines = [dict(record, groups=groups[record["scheme"]]) for record in shown]
    keys = [key for key in _COLUMNS if key not in _OPTIONAL or any(line[key] for line in lines)]
    rows = [[_cell(key, line[key]) for key in keys] for line in lines]
    return Table([_COLUMNS[key][0] for key in keys], rows, keys.index("groups") + 1, note)


def _worst(records: Sequence[Record], total: Record, schemes: int) -> list[Record]:
    own = [record for record in records if record["scheme"] == total["scheme"]]
    return sorted(own, key=lambda record: record["sqnr_db"])[: max(_WORST_ROWS // schemes, 1)]


def _cell(key: str, value: Any) -> str:
    if value is None:
        return "(all)"
    text = format(value, _COLUMNS[key][1])
    # A rare event must not read as none.
    if isinstance(value, float) and value and text in ("0%", "0.00%"):
        return "<1%" if text == "0%" else "<0.01%"
    return printable(text)
