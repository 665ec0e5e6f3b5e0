"""Records as a table, in text and in HTML."""

import html
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxquant._report.records import Record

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


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    name_columns: int  # The leading columns, which align left.
    note: str

    def text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

        def padded(column: int, cell: str) -> str:
            return (cell.ljust if column < self.name_columns else cell.rjust)(widths[column])

        text = ["  ".join(map(padded, range(len(line)), line)) for line in lines]
        return "\n".join([*text, self.note] if self.note else text)

    def html(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            sides = ["left"] * self.name_columns + ["right"] * (len(cells) - self.name_columns)
            inner = "".join(
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{inner}</tr>"

        body = "\n".join(row("td", cells) for cells in self.rows)
        note = f"<p>{html.escape(self.note)}</p>" if self.note else ""
        return f"<table><thead>{row('th', self.header)}</thead><tbody>{body}</tbody></table>{note}"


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


def printable(text: str) -> str:
    """A control character in a name would break the table, or command the terminal."""
    return text if text.isprintable() else repr(text)
