"""Results as Markdown, which also reads well in a terminal, and as JSON."""

import importlib.metadata
import json
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.cases import COPY, OURS, Result
from benchmarks.contenders import THREADS

_LEGEND = (
    "Times are medians. Under each peer is its time divided by ours, so above 1x jaxquant is "
    "faster. GB/s counts the bytes read and written."
)


def describe_setup(backend: str) -> str:
    versions = [
        f"{package} {importlib.metadata.version(package)}"
        for package in ("jax", "onnxruntime", "torch", "qwix")
        if package in sys.modules
    ]
    return ", ".join([_processor(), f"{THREADS} threads", f"backend {backend}", *versions])


def progress_line(result: Result) -> str:
    cells = _cells(result)
    return ", ".join(f"{name} {cell}" for name, cell in cells.items() if name != "Case")


def as_markdown(setup: str, results: Mapping[str, Sequence[Result]]) -> str:
    sections = [f"{setup}.\n\n{_LEGEND}"]
    for suite, rows in results.items():
        sections.append(f"### {suite}\n\n{_table([_cells(result) for result in rows])}")
    return "\n\n".join(sections) + "\n"


def as_json(setup: str, results: Mapping[str, Sequence[Result]]) -> str:
    cases = [
        {"suite": suite, "name": r.case.name, "size": r.case.size, "seconds": r.seconds}
        | {"bytes_moved": r.bytes_moved, "facts": r.facts}
        for suite, rows in results.items()
        for r in rows
    ]
    return json.dumps({"setup": setup, "cases": cases}, indent=1) + "\n"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return named[1] if named else platform.processor() or platform.machine()


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    return f"{_number(seconds * 1e6)} µs" if seconds < 1e-3 else f"{_number(seconds * 1e3)} ms"


def _cells(result: Result) -> dict[str, str]:
    cells = {"Case": result.case.label}
    for name, seconds in result.seconds.items():
        if seconds is None:
            cells[name] = "missing"
        else:
            cells[name] = _duration(seconds) if name == OURS else f"{result.speedup(name):.2f}x"
    if result.bytes_moved:
        for heading, name in (("GB/s", OURS), ("copy GB/s", COPY)):
            cells[heading] = _number(result.bytes_moved / result.seconds[name] / 1e9)
    return cells | {name: _number(value) for name, value in result.facts.items()}


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, *([row.get(heading, "") for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
