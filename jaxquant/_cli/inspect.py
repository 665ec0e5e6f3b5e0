"""`jaxquant inspect`."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from jaxquant._cli.source import open_source
from jaxquant._io.checkpoint import Entry
from jaxquant._io.gguf.read import Unreadable
from jaxquant._report.tables import Table, printable
from jaxquant._types.presets import PRESETS
from jaxquant._types.scheme import spelled

_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel, _BRIEF.maxdict = 80, 4, 16


def inspect(source: str, file: str | None, metadata: bool) -> None:
    """Lists a checkpoint's tensors, with their schemes and sizes."""
    checkpoint = open_source(source, file)
    if metadata:
        for key, value in checkpoint.metadata.items():
            print(f"{printable(key)} = {_brief(value)}")
        return
    rows = [
        [printable(name), str(list(entry.shape)), scheme_name(entry), *_sizes([entry])]
        for name, entry in checkpoint._entries.items()
    ]
    print(Table(["tensor", "shape", "scheme", "bits", "bytes"], rows, 3, "").text())
    print(f"\n{summary(checkpoint._entries.values())}")


def summary(entries: Collection[Entry]) -> str:
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: -entry.nbytes):
        groups[scheme_name(entry)].append(entry)
    rows = [
        [name, str(len(group)), f"{_count(group):,}", *_sizes(group)]
        for name, group in [*groups.items(), ("(all)", entries)]
    ]
    return Table(["scheme", "tensors", "values", "bits", "bytes"], rows, 1, "").text()


def scheme_name(entry: Entry) -> str:
    if isinstance(entry.read, Unreadable):
        return f"{entry.read.type_name} (unreadable)"
    if entry.scheme is None:
        return entry.dtype.name
    call = spelled(entry.scheme, len(entry.shape))
    return next((name for name in PRESETS if call == f"Scheme({name!r})"), call)


def _count(entries: Iterable[Entry]) -> int:
    return sum(math.prod(entry.shape) for entry in entries)


def _sizes(entries: Collection[Entry]) -> list[str]:
    nbytes = sum(entry.nbytes for entry in entries)
    return [f"{8 * nbytes / _count(entries):.2f}" if nbytes else "-", f"{nbytes:,}"]


def _brief(value: Any) -> str:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    is_cut = isinstance(value, list) and len(value) > _BRIEF.maxlist
    return _BRIEF.repr(value) + (f" ({len(value):,} items)" if is_cut else "")
