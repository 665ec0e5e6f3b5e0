"""Other people's text: JSON within limits, and messages that are safe to print."""

import contextlib
import json
import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxquant._types.suspect import warn

# A tokenizer.json with 262,144 tokens has a third of the bytes, and a quarter of the values.
MOST_JSON_BYTES = 100_000_000
MOST_JSON_VALUES = 8_000_000
DEEPEST_JSON = 64

_LONGEST_SHOWN, _LONGEST_MESSAGE = 200, 1800
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxother, _BRIEF.maxlevel = _LONGEST_SHOWN, _LONGEST_SHOWN, 2
_MOST_IN_FULL = 8


def shown(value: Any) -> str:
    """`repr(value)` for a message: one short line, with control characters escaped."""
    text = " ".join(_BRIEF.repr(value).splitlines())
    return text if len(text) <= _LONGEST_SHOWN else f"{text[: _LONGEST_SHOWN - 3]}..."


@contextlib.contextmanager
def refusing_in_one_line() -> Iterator[None]:
    """A file's names get into many messages, other packages' too, and may be anything."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        if len(error.args) == 1:
            error.args = (_one_line(str(error)),)
        raise


def _one_line(text: str) -> str:
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in _shortened(text))
    return _shortened(escaped)


def _shortened(text: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[: half - 3]}...{text[-half:]}"


def read_json(path: Path, subject: str | None = None) -> dict[str, Any]:
    """The object in a JSON file. A `ValueError` calls the file `subject`, by default its path."""
    subject = subject or repr(str(path))
    check_json_size(size := path.stat().st_size, subject)
    with path.open("rb") as file:
        return parse_json(file.read(size), subject)


def parse_json(text: bytes, subject: str) -> dict[str, Any]:
    check_json_size(len(text), subject)
    # Parsed, the three bytes of "[]," take seventy. Counting in strings too only errs upward.
    if sum(map(text.count, b",[{")) > MOST_JSON_VALUES:
        raise ValueError(f"{subject} has more than the {MOST_JSON_VALUES:,} values JSON may have.")
    too_deep = ValueError(f"{subject} nests more than the {DEEPEST_JSON} levels JSON may have.")
    try:
        # Given bytes, it finds the encoding and skips a BOM.
        values = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{subject} is not JSON: {error}.") from None
    if _depth(values) > DEEPEST_JSON:
        raise too_deep
    if not isinstance(values, dict):
        raise ValueError(f"{subject} must hold a JSON object, but holds {shown(values)}.")
    return values


def check_json_size(size: int, subject: str) -> None:
    if size > MOST_JSON_BYTES:
        raise ValueError(f"{subject} has {size:,} bytes, and JSON may have {MOST_JSON_BYTES:,}.")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        level = [item for one in level for item in (one.values() if isinstance(one, dict) else one)]
        depth += 1
    return depth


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
