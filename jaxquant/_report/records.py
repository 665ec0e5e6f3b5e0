"""Measurements as the figures that people read."""

import math
from typing import NamedTuple, TypedDict

from jaxquant._report.measure import Measurement, grid_of
from jaxquant._types.scheme import Scheme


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


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(ratio) if (ratio := signal / noise) else -math.inf
