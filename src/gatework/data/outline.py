"""Where the table is on a sheet that also holds titles, units, totals and footnotes."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gatework.data.columns import NO_VALUE, as_text, count, fold, quote, words

SAMPLE_ROWS = 300
MAX_FOOTER_ROWS = 50

# A number or a date in any spelling: "-.18", "$1,200", "12 kg", "2020-01-31T00:00Z", "Jan 2020", "Q1 2020".
_VALUE = re.compile(r"\W{0,3}\d.{0,40}|(?:q|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W+)\d.{0,30}")
_TOTAL = re.compile(r"(?:(?:grand |sub)?totals?|sum|average|mean|summe|gesamt)\W*")


@dataclass(frozen=True)
class Outline:
    header: int | None  # position of the row of names
    body: int  # position of the first row of data
    typed: tuple[int, ...]  # columns of numbers or dates


def _is_value(cell: str) -> bool:
    return _VALUE.fullmatch(cell) is not None


def _is_label(cell: str) -> bool:
    return not _is_value(cell) and re.fullmatch(NO_VALUE, cell) is None


def _folded(row: Sequence[object], width: int = 0) -> list[str]:
    return [fold(cell) if cell is not None else "" for cell in row] + [""] * (width - len(row))


def find_outline(sample: Sequence[Sequence[object]], header: bool, wanted: str | None) -> Outline:
    """Find the names and the data among a sheet's first rows, of which at least one is not empty."""
    width = max(map(len, sample))
    rows = {position: cells for position, row in enumerate(sample) if any(cells := _folded(row, width))}
    lower = list(rows.values())[len(rows) // 2 :]  # taken to be mostly data
    typed = tuple(j for j in range(width) if sum(_is_value(r[j]) for r in lower) > sum(_is_label(r[j]) for r in lower))
    if not header:
        return Outline(None, min(rows), typed)

    def filled(position: int) -> int:
        return sum(map(bool, rows[position]))

    def is_data(position: int) -> bool:
        cells = [rows[position][j] for j in typed]
        return not typed or (any(map(_is_value, cells)) and not any(map(_is_label, cells)))

    def merit(position: int) -> tuple[bool, int, bool, bool]:
        cells = (rows[position][j] for j in in_use)
        names = {cell for cell in cells if _is_label(cell) and cell[0] not in "([#" and cell[-1] != ":"}
        names_time = any(words(name) & {"date", "time", "timestamp", "year", "month"} for name in names)
        is_last_block = all(later in rows for later in range(position, above[-1]))
        return wanted is not None and fold(wanted) in rows[position], len(names), names_time, is_last_block

    in_use = [j for j in range(width) if any(row[j] for row in lower)]
    usual = Counter(sum(map(bool, row)) for row in lower).most_common(1)[0][0]
    wide = [position for position in rows if 2 * filled(position) > usual] or list(rows)
    # Two rows of data together, since a lone one may be a detail of the export, such as its date.
    start = next((a for a, b in zip(wide, [*wide[1:], wide[-1]], strict=True) if is_data(a) and is_data(b)), wide[-1])
    # pandas and R leave the first column without a name, which in a table of two looks like a title.
    above = [p for p in rows if p < start and (p in wide or (p == start - 1 and not rows[p][0]))] or [start]
    names = max(above, key=merit)
    below = rows.get(names + 1, [""] * width)
    has_units = names + 1 < start and not any(map(_is_value, below)) and any(_is_label(below[j]) for j in typed)
    return Outline(names, names + 1 + has_units, typed)


def cut_table(body: pd.DataFrame, sample: Sequence[Sequence[object]], outline: Outline) -> pd.DataFrame:
    """Name the columns of `body`, which holds the rows from `outline.body` on, and drop all that is not data.

    The rows that look like a footer stay, counted in `attrs["footer"]`, for `drop_footer`.
    """
    notes = []
    above = [row for i, row in enumerate(sample[: outline.body]) if i != outline.header and any(_folded(row))]
    if above:
        notes.append(f"Left out {count(len(above), 'row')} above the data, starting with {_show(above[0])}.")
    heading = sample[outline.header] if outline.header is not None else []
    names = ["" if name is None else str(name).strip() for name in heading]
    names += [""] * (body.shape[1] - len(names))

    used = np.zeros(len(body), bool)
    repeats = np.full(len(body), any(names))
    kept = []
    for position, name in enumerate(names[: body.shape[1]]):
        text = as_text(body[position])
        used |= (filled := (text != "").to_numpy(bool))
        repeats &= (text == name).to_numpy(bool)
        if name or filled.any():
            kept.append(position)
    if len(kept) == 1 and used.any():
        used[used.argmax() : len(used) - used[::-1].argmax()] = True  # in a lone column, an empty row is an empty cell
    if repeats.any():
        notes.append(f"Left out {count(repeats.sum(), 'repeat')} of the header.")
    if not (used & ~repeats).all():
        body = body[used & ~repeats]

    end = len(body)
    while end > max(1, len(body) - MAX_FOOTER_ROWS) and _is_footer(body, end - 1, outline.typed):
        end -= 1
    table = body.iloc[:, kept].set_axis([names[j] or f"column {j + 1}" for j in kept], axis="columns")
    table.attrs.update(notes=notes, footer=len(body) - end)
    return table


def drop_footer(table: pd.DataFrame, rows: int) -> pd.DataFrame:
    footer = _show(table.iloc[-rows].dropna().tolist())
    table.attrs["notes"].append(f"Left out {count(rows, 'row')} below the data, starting with {footer}.")
    return table.iloc[:-rows]


def _is_footer(body: pd.DataFrame, position: int, typed: tuple[int, ...]) -> bool:
    cells = _folded(body.iloc[position].tolist(), max(typed, default=0) + 1)
    column = next((j for j, cell in enumerate(cells) if cell), 0)
    if _TOTAL.fullmatch(cells[column]):
        return bool((body[column] == body[column].iloc[position]).sum() == 1)  # or else it names a series
    if not _is_label(cells[column]):
        return False
    if column in typed or (body.shape[1] > 1 and not any(cells[1:])):
        return True
    return any(_is_label(cells[j]) for j in typed) and not any(_is_value(cells[j]) for j in typed)


def _show(row: Sequence[object]) -> str:
    return quote(" ".join(str(cell).strip() for cell in row if cell is not None).strip())
