"""A table, in text and in HTML."""

import abc
import html
from typing import NamedTuple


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


class Tabular(abc.ABC):
    """Shows as a table, in a terminal and in a notebook."""

    @abc.abstractmethod
    def _table(self) -> Table: ...

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def printable(text: str) -> str:
    """A control character in a name would break the table, or command the terminal."""
    return text if text.isprintable() else repr(text)
