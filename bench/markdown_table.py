"""Markdown tables: what the benchmarks print, and what the manual keeps their figures in."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

Rows = Iterable[Sequence[object]]  # The first row is the header.
# Keyed by a row's first cell and the number of earlier rows that share it, then by column.
Cells = dict[tuple[str, int], dict[str, str]]


def cells_of(rows: Rows) -> Cells:
    texts = [[str(cell) for cell in row] for row in rows]
    cells, seen = {}, Counter[str]()
    for row in texts[1:]:
        cells[row[0], seen[row[0]]] = dict(zip(texts[0], row, strict=True))
        seen[row[0]] += 1
    return cells


def parse(text: str) -> Cells:
    """Return the one table in a text. Other lines are ignored."""
    return cells_of(line.split(" | ") for line in re.findall(r"^\| (.*) \|$", text, re.MULTILINE))


def joined_rows(*tables: Cells) -> Rows:
    """Return the rows and columns of all the tables. Where two have a cell, the later one wins."""
    cells: Cells = {}
    for table in tables:
        for key, row in table.items():
            cells.setdefault(key, {}).update(row)
    header = list(dict.fromkeys(column for row in cells.values() for column in row))
    return [header, *([row.get(column, "") for column in header] for row in cells.values())]


def text_of(rows: Rows) -> str:
    header, *body = rows
    first, *lines = (f"| {' | '.join(map(str, row))} |" for row in (header, *body))
    return "\n".join([first, "|---" * len(header) + "|", *lines])
