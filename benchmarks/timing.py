"""Checks that contenders agree, and times them in interleaved rounds."""

import contextlib
import gc
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxquant as jq
from benchmarks.cases import OURS, TEMPORARY_BYTES, Case, Contender, Entry, Result

_CHECKED_VALUES = 1 << 16
_IDLE_WINDOW = 0.01
_LONGEST_PAUSE = 0.5
# A call that is longer than this gains nothing from warm caches or woken threads.
_LONG_CALL = 0.02


class Effort(NamedTuple):
    rounds: int
    turn_seconds: float  # How long each contender runs in a round.
    patience: float = math.inf  # Seconds after which a race skips its later rounds.


def measure(case: Case, backend: str, effort: Effort) -> Result:
    choice = jq.use_backend(case.backend or backend, strict=case.fused and "fused")
    with choice, contextlib.ExitStack() as cleanup:
        contest = case.prepare()
        contenders: dict[str, Contender] = {}
        expected = None
        for name, entries in contest.entries.items():
            formulations = _built(entries, cleanup)
            for contender in formulations:
                sample = _first_run(contender)
                if name == OURS:
                    expected = sample
                elif sample and expected:
                    _check(f"{case.label}: {name}", sample, expected, contest.tolerance)
            if formulations:
                contenders[name] = _fastest(formulations, effort)

        facts = dict(contest.facts)
        if OURS in contenders and contenders[OURS].temporary_bytes:
            facts[TEMPORARY_BYTES] = contenders[OURS].temporary_bytes()
        seconds = _race(contenders, effort)
    facts |= contest.figures(seconds)
    return Result(case, dict.fromkeys(contest.entries) | seconds, contest.bytes_moved, facts)


def _built(entries: Entry | Sequence[Entry], cleanup: contextlib.ExitStack) -> list[Contender]:
    """The contenders whose libraries are installed."""
    contenders = []
    for entry in [entries] if callable(entries) else entries:
        with contextlib.suppress(ModuleNotFoundError):
            contenders.append(entry())
            cleanup.callback(contenders[-1].close)
    return contenders


def _first_run(contender: Contender) -> list[np.ndarray]:
    """Compiles the contender, and samples each of its results."""
    contender.prepare()
    result = contender.run()
    _wait_until_idle(contender)
    if contender.values is None:
        return []
    leaves = [np.asarray(leaf).reshape(-1) for leaf in jax.tree.leaves(contender.values(result))]
    # An odd stride visits every channel and every place in a block.
    return [leaf[:: leaf.size // _CHECKED_VALUES | 1].astype(np.float64) for leaf in leaves]


def _check(who: str, sample: Sequence[Any], expected: Sequence[Any], tolerance: float) -> None:
    for theirs, ours in zip(sample, expected, strict=True):
        # Not `np.linalg.norm`, which would wake the spinning threads of BLAS.
        error = math.sqrt(np.square(theirs - ours).sum() / np.square(ours).sum())
        if not error <= tolerance:
            raise AssertionError(f"{who} differs from {OURS} by {error:.2%}.")


def _fastest(formulations: Sequence[Contender], effort: Effort) -> Contender:
    if len(formulations) == 1:
        return formulations[0]
    heats = Effort(min(effort.rounds, 2), effort.turn_seconds / 2, effort.patience / 4)
    seconds = _race(dict(enumerate(formulations)), heats, least_rounds=1)
    return formulations[min(seconds, key=seconds.get)]


def _race(
    contenders: Mapping[Any, Contender], effort: Effort, least_rounds: int = 2
) -> dict[Any, float]:
    """Median seconds a call. The order rotates, so that nobody always follows the same rival."""
    names = list(contenders)
    turns: dict[Any, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + effort.patience
    with _without_garbage_collection():
        for round in range(effort.rounds if names else 0):
            if round >= least_rounds and time.perf_counter() > deadline:
                break
            first = round % len(names)
            for name in names[first:] + names[:first]:
                turns[name].append(_turn(contenders[name], effort.turn_seconds))
    return {name: statistics.median(turns[name]) / contenders[name].repeats for name in names}


def _turn(contender: Contender, duration: float) -> float:
    seconds = _calls_within(contender, duration / 3)
    if seconds[0] < _LONG_CALL:  # Then those calls were only a warm-up.
        seconds = _calls_within(contender, duration)
    _wait_until_idle(contender)
    return statistics.median(seconds)


def _calls_within(contender: Contender, duration: float) -> list[float]:
    """The times of at least one call."""
    seconds, total = [], 0.0
    while not seconds or total < duration:
        contender.prepare()
        start = time.perf_counter()
        contender.run()
        seconds.append(time.perf_counter() - start)
        total += seconds[-1]
    return seconds


def _wait_until_idle(contender: Contender) -> None:
    """Spinning threads would slow whatever is timed next."""
    end = time.perf_counter() + _LONGEST_PAUSE
    while contender.spins and time.perf_counter() < end:
        used = time.process_time()
        time.sleep(_IDLE_WINDOW)
        if time.process_time() - used < _IDLE_WINDOW / 4:
            break


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
