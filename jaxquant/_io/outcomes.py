"""Tells which tensors did not get the scheme that they were meant to."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from jaxquant._io.text import shown
from jaxquant._types.suspect import warn

_MOST_IN_FULL = 8


def report(outcomes: Mapping[str, str]) -> None:
    """One warning for each outcome, with all of its tensors."""
    names = defaultdict(list)
    for name, outcome in outcomes.items():
        names[outcome].append(name)
    for outcome, own in names.items():
        warn(f"{outcome}: {_by_kind(own)}.")


def _by_kind(names: list[str]) -> str:
    """In a long list, those that differ only in the number of a layer stand together."""
    if len(names) <= _MOST_IN_FULL:
        return ", ".join(map(shown, names))
    kinds = {name: re.sub(r"(?<=[./])\d+(?=[./])", "*", name) for name in names}
    counts = Counter(kinds.values())
    parts = (
        shown(name) if counts[kind] == 1 else f"{counts[kind]} of {shown(kind)}"
        for name, kind in kinds.items()
    )
    return ", ".join(dict.fromkeys(parts))
