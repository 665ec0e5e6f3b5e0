"""What a suite describes, and what measuring it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

OURS = "jaxquant"
COPY = "copy"
TEMPORARY_BYTES = "temporary bytes"


class Scope(NamedTuple):
    """What the command line asks of a suite."""

    sizes: Sequence[int] | None = None  # None leaves them to the suite.
    quick: bool = False  # Shrink the cases that have no size.
    backend: str = "auto"
    llama_cpp: Path | None = None  # The folder that holds llama-bench.


@dataclass(frozen=True)
class Contender:
    """One way to do a case's work."""

    run: Callable[[], Any]  # Returns once the result is complete.
    # Makes a result comparable with ours. None for a yardstick, which does other work.
    values: Callable[[Any], Any] | None = lambda result: result
    spins: bool = False  # Whether its idle threads keep cores busy after a call.
    temporary_bytes: Callable[[], int] | None = None
    repeats: int = 1  # How many times a run does the work. Times are for once.
    prepare: Callable[[], None] = lambda: None  # Comes before each run, and is not timed.
    close: Callable[[], None] = lambda: None


# Called only when its case runs, so that a peer is imported when it is needed.
Entry = Callable[[], Contender]


@dataclass(frozen=True)
class Contest:
    """The contenders of one case, ours first. Of a list of formulations, the fastest counts."""

    entries: Mapping[str, Entry | Sequence[Entry]]
    tolerance: float = 0.01  # On the norm of the difference from our result, relative to ours.
    bytes_moved: int | None = None
    facts: Mapping[str, float] = field(default_factory=dict)
    # More facts, from the seconds of the contenders that ran.
    figures: Callable[[Mapping[str, float]], Mapping[str, float]] = lambda seconds: {}


@dataclass(frozen=True)
class Case:
    name: str
    size: int | None  # The base-2 logarithm of the number of values, where that varies.
    prepare: Callable[[], Contest]
    backend: str | None = None  # None leaves it to the command line.
    fused: bool = False  # Whether its products must run as fused kernels.

    @property
    def label(self) -> str:
        return self.name if self.size is None else f"{self.name}, 2^{self.size}"


@dataclass(frozen=True)
class Result:
    case: Case
    seconds: Mapping[str, float | None]  # None for a peer that is not installed.
    bytes_moved: int | None
    facts: Mapping[str, float]

    def speedup(self, peer: str) -> float:
        """How many times faster we are than `peer`."""
        return self.seconds[peer] / self.seconds[OURS]
