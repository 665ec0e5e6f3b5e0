"""Speed targets, and whether a run met them."""

import statistics
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from benchmarks.cases import Case, Result

Figure = Callable[[Result], float | None]


@dataclass(frozen=True)
class Target:
    """A bound on the worst figure of some cases, or on their geometric mean."""

    claim: str
    patterns: Sequence[str]  # Globs on the names of cases.
    figure: Figure
    at_least: float | None = None
    at_most: float | None = None
    sizes: Container[int] | None = None
    mean: bool = False
    unit: str = "x"

    def covers(self, case: Case) -> bool:
        named = any(fnmatchcase(case.name, pattern) for pattern in self.patterns)
        return named and (self.sizes is None or case.size in self.sizes)


class Verdict(NamedTuple):
    target: Target
    value: float | None
    outcome: str
    worst_case: str


def speedup(*peers: str) -> Figure:
    return lambda result: result.speedup(*peers)


def slowdown(peer: str) -> Figure:
    return lambda result: (ratio := result.speedup(peer)) and 1 / ratio


def fact(name: str) -> Figure:
    return lambda result: result.facts.get(name)


def from_size(smallest: int) -> range:
    return range(smallest, 64)


def judge(target: Target, results: Sequence[Result], full_run: Sequence[Case]) -> Verdict:
    covered = {r.case.label: target.figure(r) for r in results if target.covers(r.case)}
    figures = {label: figure for label, figure in covered.items() if figure is not None}
    if not figures:
        return Verdict(target, None, "peer missing" if covered else "not run", "")

    worst = (max if target.at_least is None else min)(figures, key=figures.get)
    value = statistics.geometric_mean(figures.values()) if target.mean else figures[worst]
    met = value <= target.at_most if target.at_least is None else value >= target.at_least
    outcome = "met" if met else "MISSED"
    wanted = {case.label for case in full_run if target.covers(case)}
    if not wanted <= figures.keys():
        outcome += f" on {len(wanted & figures.keys())} of {len(wanted)} cases"
    return Verdict(target, value, outcome, worst if len(figures) > 1 else "")
